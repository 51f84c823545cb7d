"""A step's groups, as the run folder records them."""

from collections.abc import Sequence
from typing import cast

import numpy as np

from rollwise.algorithms.distillation import mean_kl
from rollwise.algorithms.group_filter import Selection
from rollwise.algorithms.shaping import shaped_reward
from rollwise.config.schema import Config
from rollwise.episodes import Episode, Failure, Grade, Prompt, Sample
from rollwise.images import as_text, images_in
from rollwise.records.format import EpisodeRecord, GradeRecord, GroupRecord
from rollwise.rollout.collector import GroupBatch
from rollwise.rollout.transcripts import transcript

MAX_THUMBNAILS = 4  # for one group


def group_records(batch: GroupBatch, samples: Sequence[Sample], config: Config) -> list[GroupRecord]:
    by_member = {(sample.group, sample.member): sample for sample in samples}
    return [_group_record(batch.step, selection, by_member, config) for selection in batch.selections]


def _group_record(
    step: int, selection: Selection, samples: dict[tuple[int, int], Sample], config: Config
) -> GroupRecord:
    group, prompt, episodes = selection.group, selection.group.prompt, []
    for member, (episode, grade, fate) in enumerate(zip(group.episodes, group.grades, selection.fates, strict=True)):
        versions = [episode.oldest_version, episode.newest_version]
        record = EpisodeRecord(
            text=transcript(episode), length=episode.length, stop=episode.stop, versions=versions, fate=fate
        )
        cast(GradeRecord, record).update(grade_fields(grade))
        if episode.is_agents and episode.messages:
            record["calls"], record["branches"] = episode.turn_count, len(episode.branches)
        if sample := samples.get((group.serial, member)):
            if member in selection.trained:
                record["reward"] = shaped_reward(episode, selection.trained[member], config)
            record["advantage"] = sample.mean_advantage
            if "turn_rewards" in record:
                record["turn_advantages"] = _turn_means(sample.advantages, episode)
            if sample.teacher_logprobs is not None:
                record["teacher_kl"] = mean_kl([sample])
        episodes.append(record)
    result = GroupRecord(
        step=step,
        serial=group.serial,
        source=prompt.source,
        row=prompt.row,
        prompt=as_text(prompt.content),
        fate=selection.fate,
        episodes=episodes,
    )
    if prompt.answer is not None:
        result["answer"] = str(prompt.answer)
    return with_thumbnails(result, prompt)


def with_thumbnails(record: GroupRecord, prompt: Prompt) -> GroupRecord:
    if images := images_in(prompt.content)[:MAX_THUMBNAILS]:
        record["thumbnails"] = [image.thumbnail() for image in images]
    return record


def grade_fields(grade: Grade | Failure) -> GradeRecord:
    record = GradeRecord()
    if isinstance(grade, Failure):
        record["error"] = grade.reason
    else:
        if grade.score.parts:  # it has none if no function counts in the score
            record["score"], record["right"] = grade.score.total, grade.score.right
        if grade.figures:
            record["parts"] = grade.figures
        if grade.monitor_errors:
            record["monitor_errors"] = dict(grade.monitor_errors)
        if grade.turn_rewards:
            record["turn_rewards"] = list(grade.turn_rewards)
    if grade.extras:
        record["extras"] = dict(grade.extras)
    return record


def _turn_means(values: Sequence[float], episode: Episode) -> list[float]:
    turns = episode.token_turns
    means: list[float] = (np.bincount(turns, values) / np.bincount(turns)).tolist()
    return means
