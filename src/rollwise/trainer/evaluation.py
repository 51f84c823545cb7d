"""Scores the sampler's weights on held-out prompts."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from statistics import fmean

from rollwise.algorithms.group_filter import known_scores
from rollwise.config.schema import Config
from rollwise.data.prompts import PromptSet
from rollwise.diagnosis.statistics import mean_interval, mean_pass_at
from rollwise.episodes import Grade, Group
from rollwise.records.format import Row
from rollwise.rewards.ranges import RewardRanges, SeenValues
from rollwise.rollout.generator import GroupGenerator, derive_seed, training_params
from rollwise.rollout.right_and_wrong import reward_ranges

CHUNK_EPISODES = 2048  # bounds the memory; a chunk ends before the next starts, so results do not depend on timing

OnGroups = Callable[[Sequence[Group]], None]


@dataclass(frozen=True)
class _RowResult:
    source: str
    prompt_key: Hashable  # equal for rows that are copies of one prompt
    grades: list[Grade]  # of the answers that were scored
    cut_off: int
    tokens: int


def evaluate(
    generator: GroupGenerator,
    prompts: PromptSet,
    config: Config,
    seen: SeenValues,
    check: Callable[[], None],
    on_groups: OnGroups | None = None,
) -> Row:
    """`seen` is what the reward functions returned in training, which helps to tell which answers are right.

    `on_groups` is called with each chunk of scored groups, while nothing is being sampled.
    """
    return evaluate_with_ranges(generator, prompts, config, reward_ranges(generator, seen), check, on_groups)


def evaluate_with_ranges(
    generator: GroupGenerator,
    prompts: PromptSet,
    config: Config,
    ranges: RewardRanges,
    check: Callable[[], None],
    on_groups: OnGroups | None,
) -> Row:
    """Each prompt has the same seed at every step, so two evaluations differ only by the weights."""
    settings, options = config.eval, training_params(config.sampling)
    options = replace(options, max_new_tokens=settings.max_new_tokens or options.max_new_tokens)
    if settings.temperature is not None:
        options = replace(options, distribution=replace(options.distribution, temperature=settings.temperature))

    indexes = (index for source in prompts.sources for index in prompts.chosen_from(source, settings.max_prompts))
    results: list[_RowResult] = []
    while chunk := list(islice(indexes, max(1, CHUNK_EPISODES // settings.samples))):
        started = [
            generator.start(
                index, prompts[index], settings.samples, options, derive_seed(config.run.seed, "eval", index)
            )
            for index in chunk
        ]
        groups = generator.wait_for_all(started, check, need_score=not results)
        ranges.observe(score.parts for group in groups for score in known_scores(group, config))
        for index, group in zip(chunk, groups, strict=True):
            # An environment or an agent is given a row's other columns, so they make it another task.
            columns = group.prompt.columns if config.environment.has_instances or config.environment.has_agent else None
            key = prompts.text_hash(index), repr(group.prompt.answer), hash(repr(columns))
            cut_off = sum(episode.stop.cut_off for episode in group.episodes)
            tokens = sum(episode.length for episode in group.episodes)
            grades = [replace(grade, extras={}) for grade in group.grades if isinstance(grade, Grade)]
            results.append(_RowResult(group.prompt.source, key, grades, cut_off, tokens))
        if on_groups is not None:
            on_groups(groups)

    row = _metrics("eval/", results, ranges, settings.samples)
    for source in prompts.sources if len(prompts.sources) > 1 else []:
        own = [result for result in results if result.source == source]
        row |= _metrics(f"eval/source/{source}/", own, ranges, settings.samples)
    return row


def _metrics(prefix: str, results: list[_RowResult], ranges: RewardRanges, samples: int) -> Row:
    """Copies of a prompt count as more samples of it, as benchmarks such as AIME are often repeated 32 times."""
    by_prompt: defaultdict[Hashable, list[_RowResult]] = defaultdict(list)
    for result in results:
        by_prompt[result.prompt_key].append(result)
    graded = [[grade for copy in copies for grade in copy.grades] for copies in by_prompt.values()]
    # A score with no parts comes from a run in which no function counts in the score.
    pooled = ([grade.score for grade in grades if grade.score.parts] for grades in graded)

    row: Row = {}
    if scored := [scores for scores in pooled if scores]:
        interval = mean_interval([fmean(score.total for score in scores) for scores in scored])
        row = {"score": interval.mean, "stderr": interval.stderr, "low": interval.low, "high": interval.high}
    outcomes = [[ranges.is_right(score.parts) for score in scores] for scores in scored]
    # Always report pass@k at k = `eval.samples`, and also at any larger k that copies of the prompts allow.
    for most in (samples, samples * min(map(len, by_prompt.values()))):
        row |= {f"pass@{k}": value for k, value in mean_pass_at(outcomes, most).items()}
    row["truncated"] = fmean(result.cut_off for result in results) / samples
    row["failed"] = 1 - fmean(len(result.grades) for result in results) / samples
    row["length"] = fmean(result.tokens for result in results) / samples
    row["prompts"] = len(by_prompt)
    row |= _function_means(graded)
    errors = Counter(name for grades in graded for grade in grades for name in grade.monitor_errors)
    row |= {f"monitor_failed/{name}": count / sum(map(len, graded)) for name, count in errors.items()}
    return {prefix + name: value for name, value in row.items()}


def _function_means(graded: list[list[Grade]]) -> Row:
    """From each prompt's grades. As in the score, every prompt that has a value counts equally."""
    means: defaultdict[str, list[float]] = defaultdict(list)
    for grades in graded:
        figures = [grade.figures for grade in grades]
        for name in {name for each in figures for name in each}:
            means[name].append(fmean(each[name] for each in figures if name in each))
    return {f"function/{name}": fmean(values) for name, values in sorted(means.items())}
