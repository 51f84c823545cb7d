"""How a run's answers changed: early and late answers to like prompts, and the phrases that grew most."""

import math
import re
from collections import Counter
from dataclasses import dataclass

from rollwise.diagnosis.rollouts import last_question, prompt_text, thumbnails_of, words_of
from rollwise.diagnosis.thresholds import EVAL_Z
from rollwise.records.format import EpisodeRecord, GroupRecord
from rollwise.records.reading import Run

_GROUPS_READ = 64  # at each end of the run
_CHARACTERS_READ = 2000  # at each end of an answer
_LONGEST_PHRASE = 4  # in words and marks
_LEAST_GROWTH = 0.1
_PHRASES = 8
_PIECE = re.compile(r" ?(?:\d+|[^\W\d]+|\S)")
_ANY_NUMBER = "#"


@dataclass(frozen=True)
class Answer:
    step: int
    prompt: str
    text: str
    score: float | None
    thumbnails: list[str]


@dataclass(frozen=True)
class Pair:
    early: Answer
    late: Answer


@dataclass(frozen=True)
class Phrase:
    text: str  # with # for any number
    early: float  # the shares of answers that have it
    late: float


@dataclass(frozen=True)
class AnswerChanges:
    early_steps: tuple[int, int]
    late_steps: tuple[int, int]
    pairs: list[Pair]
    phrases: list[Phrase]


def answer_changes(run: Run, pairs: int) -> AnswerChanges | None:
    """None for a supervised run, whose completions are the data's, and for a run of one step."""
    steps = [] if run.config.is_supervised else run.rollout_steps()
    # Answers often change within the first few steps, so fewer of those are read.
    early = _groups_from(run, steps[: math.ceil(len(steps) / 10)])
    late = _groups_from(run, steps[::-1][: math.ceil(len(steps) / 4)])
    if len(steps) < 2 or not early or not late:
        return None
    return AnswerChanges(
        (early[0]["step"], early[-1]["step"]),
        (late[-1]["step"], late[0]["step"]),
        _like_pairs(early, late, pairs),
        _grown_phrases(early, late),
    )


def _groups_from(run: Run, steps: list[int]) -> list[GroupRecord]:
    groups: list[GroupRecord] = []
    for step in steps:
        groups += [group for group in run.groups(step) if group["episodes"]]
        if len(groups) >= _GROUPS_READ:
            break
    return groups[:_GROUPS_READ]


def _like_pairs(early: list[GroupRecord], late: list[GroupRecord], count: int) -> list[Pair]:
    """The prompts that share most of their words, each used once. Scores play no part, so no pair is hand-picked."""
    words = [[set(words_of(last_question(group)[-_CHARACTERS_READ:])) for group in part] for part in (early, late)]
    likeness = {
        (first, second): len(one & other) / max(len(one | other), 1)
        for first, one in enumerate(words[0])
        for second, other in enumerate(words[1])
    }
    chosen: dict[int, int] = {}
    for first, second in sorted(likeness, key=likeness.__getitem__, reverse=True):
        if len(chosen) < count and first not in chosen and second not in chosen.values():
            chosen[first] = second
    return [Pair(_typical(early[first]), _typical(late[second])) for first, second in chosen.items()]


def _typical(group: GroupRecord) -> Answer:
    """The answer with the group's median score."""
    episodes = sorted(group["episodes"], key=lambda episode: episode.get("score", -math.inf))
    episode = episodes[len(episodes) // 2]
    return Answer(group["step"], prompt_text(group), episode["text"], episode.get("score"), thumbnails_of(group))


def _grown_phrases(early: list[GroupRecord], late: list[GroupRecord]) -> list[Phrase]:
    before, after = _phrase_shares(early), _phrase_shares(late)
    growth = {phrase: share - before.get(phrase, 0) for phrase, share in after.items()}
    # A group counts as one trial, as its answers share their prompt's words.
    scale = math.sqrt(1 / len(early) + 1 / len(late)) * EVAL_Z
    found: list[Phrase] = []
    # Of phrases that grew about as much, the longest comes first.
    for phrase in sorted(growth, key=lambda each: (-round(growth[each], 1), -len(each), each)):
        old, new = before.get(phrase, 0.0), after[phrase]
        middle = (old + new) / 2
        if growth[phrase] < max(_LEAST_GROWTH, scale * math.sqrt(max(middle * (1 - middle), 0))):
            continue
        # Overlapping parts of one longer phrase would fill the list.
        if not any(phrase in each.text or _parts(phrase) & _parts(each.text) for each in found):
            found.append(Phrase(phrase, old, new))
        if len(found) == _PHRASES:
            break
    return found


def _parts(phrase: str) -> set[str]:
    return {piece.strip() for piece in _PIECE.findall(phrase)} - {_ANY_NUMBER}


def _phrase_shares(groups: list[GroupRecord]) -> dict[str, float]:
    episodes = [episode for group in groups for episode in group["episodes"]]
    counts = Counter(phrase for episode in episodes for phrase in _phrases_of(episode))
    return {phrase: count / len(episodes) for phrase, count in counts.items()}


def _phrases_of(episode: EpisodeRecord) -> set[str]:
    text = " ".join(episode["text"].split())
    if len(text) > 2 * _CHARACTERS_READ:
        text = f"{text[:_CHARACTERS_READ]} {text[-_CHARACTERS_READ:]}"
    pieces = _PIECE.findall(re.sub(r"\d+", _ANY_NUMBER, text))
    return {
        "".join(pieces[start : start + size]).strip()
        for size in range(1, _LONGEST_PHRASE + 1)
        for start in range(len(pieces) - size + 1)
    }
