"""Scores replies that the model did not write, to tell whether the reward rejects form or content."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from statistics import fmean, median_low
from typing import Any

from rollwise.data.columns import ANSWER_NAMES, fold
from rollwise.data.content import read_answer
from rollwise.diagnosis import answer_forms
from rollwise.episodes import Prompt, Score
from rollwise.images import as_text
from rollwise.reasoning import without_thinking
from rollwise.rewards.base import accepted_answers

MAX_PROMPTS = 16  # one answer to each is tried, as the answers to one prompt are correlated
MIN_PROMPTS = 3  # no claim rests on fewer
_MAX_COLUMNS = 6
_MOST = 0.75
_RARELY = 0.1
_OFTEN = 0.25
_USUAL_NAMES = {"completion", "response", *(name for group in ANSWER_NAMES for name in group)}

Reply = tuple[Prompt, str]
Rescore = Callable[[list[Reply]], list[Score | None]]  # None where scoring failed, or there was no time for it


@dataclass(frozen=True)
class Attempt:
    """One of the model's answers that is not right."""

    prompt: Prompt
    text: str
    finished: bool


@dataclass(frozen=True)
class Reference:
    """A column of the data, scored as if the model had written it."""

    column: str | None  # None for the answers, if they are lists of alternatives or each source has its own column
    score: float
    earns_reward: bool  # on most prompts it is right, and scores above the model and above an empty answer

    def __str__(self) -> str:
        return "the answer column" if self.column is None else f"the column {self.column!r}"


@dataclass(frozen=True)
class FormatCheck:
    reference: Reference | None = None  # the best column to imitate, even if none earns the reward
    reference_texts: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)  # a sentence for each sign that the form is rejected
    note: str = ""  # if there is none: that the form is accepted, or why that is not known


def check_format(attempts: Sequence[Attempt], rescore: Rescore, floor: float, preferred: str | None) -> FormatCheck:
    """`attempts` are to different prompts. A reply earns the reward if it is right and scores above `floor`."""
    trial = _Trial(rescore, floor)
    reference, texts = _best_column(attempts, trial, preferred)
    faults, note = list(_better_parts(attempts, trial)), ""
    if reference is None:
        note = _not_known("no reference answer could be scored")
    elif not reference.earns_reward:
        note = (
            f"No column of the data earns the reward as a reply (the best, {reference}, scores "
            f"{reference.score:.2f}), so there is nothing to imitate, and the format could not be tested."
        )
    else:
        pairs = [(attempts[index], text) for index, text in texts.items() if attempts[index].finished]
        fault, note = _compare_forms(pairs, trial)
        faults += filter(None, [fault])
    return FormatCheck(reference, list(texts.values()), faults, note)


def not_checked(reason: str) -> FormatCheck:
    return FormatCheck(note=_not_known(reason))


def _not_known(reason: str) -> str:
    return f"Whether the format is at fault is not known: {reason}."


@dataclass(frozen=True)
class _Trial:
    rescore: Rescore
    floor: float

    def earns(self, score: Score | None) -> bool:
        return score is not None and score.right is not False and score.total > self.floor

    def scores(self, batches: Sequence[Sequence[Reply]]) -> list[list[Score | None]]:
        scores = iter(self.rescore([reply for batch in batches for reply in batch]))
        return [[next(scores) for _ in batch] for batch in batches]


def _best_column(
    attempts: Sequence[Attempt], trial: _Trial, preferred: str | None
) -> tuple[Reference | None, dict[int, str]]:
    """The column, and by each attempt's index those of its texts that earn the reward."""
    columns: dict[str, dict[int, str]] = {}
    for index, attempt in enumerate(attempts):
        for name, text in _texts_of(attempt.prompt.columns):
            columns.setdefault(name, {})[index] = text
    answers = {index: first for index, each in enumerate(attempts) if (first := _first_answer(each.prompt))}
    if answers and answers not in columns.values():
        columns[""] = answers

    def rank(name: str) -> tuple[bool, bool, float]:  # the longer of two columns is the one that shows the working
        is_preferred = preferred is not None and fold(name) == fold(preferred)
        is_usual = columns[name] == answers or fold(name) in _USUAL_NAMES
        return is_preferred, is_usual, fmean(map(len, columns[name].values()))

    def is_candidate(name: str) -> bool:
        in_prompt = all(text in _shown(attempts[index].prompt) for index, text in columns[name].items())
        return len(columns[name]) >= _MOST * len(attempts) and (any(rank(name)[:2]) or not in_prompt)

    names = sorted(filter(is_candidate, columns), key=rank, reverse=True)[:_MAX_COLUMNS]
    scored = trial.scores([[(attempts[index].prompt, text) for index, text in columns[name].items()] for name in names])
    found: list[tuple[Reference, dict[int, str]]] = []
    for name, scores in zip(names, scored, strict=True):
        if len(totals := [score.total for score in scores if score]) < _MOST * len(scores):
            continue
        earning = dict(compress(columns[name].items(), map(trial.earns, scores)))
        found.append((Reference(name or None, fmean(totals), len(earning) >= _MOST * len(scores)), earning))
        if found[-1][0].earns_reward:
            return found[-1]
    return (max((each for each, _ in found), key=lambda each: each.score), {}) if found else (None, {})


def _first_answer(prompt: Prompt) -> str | None:
    first = read_answer(next(iter(accepted_answers(prompt.answer)), None))
    return first if isinstance(first, str) else None


def _texts_of(columns: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """The cells that could be a reply: text, a number, or a chat that ends with the assistant's turn."""
    for name, cell in columns.items():
        value = read_answer(cell)
        if isinstance(value, list | tuple) and value and isinstance(last := value[-1], Mapping):
            value = last.get("content") if last.get("role") == "assistant" else None
        if isinstance(value, Mapping) and not prefix:
            yield from _texts_of(value, f"{name}.")
        elif isinstance(value, str):
            yield prefix + name, value


def _shown(prompt: Prompt) -> str:
    content = as_text(prompt.content)
    return content if isinstance(content, str) else "\n".join(str(turn.get("content")) for turn in content)


def _better_parts(attempts: Sequence[Attempt], trial: _Trial) -> Iterator[str]:
    parts = [answer_forms.parts_of(attempt.text) for attempt in attempts]
    scored = trial.scores(
        [[(attempt.prompt, part) for part in each.values()] for attempt, each in zip(attempts, parts, strict=True)]
    )
    earning = Counter(
        name
        for names, scores in zip(parts, scored, strict=True)
        for name, score in zip(names, scores, strict=True)
        if trial.earns(score)
    )
    for name, count in earning.most_common(1):
        if count >= max(MIN_PROMPTS, _OFTEN * len(attempts)):
            yield f"In {count} of {len(attempts)} answers that failed, the {name} alone earns the reward."


def _compare_forms(pairs: list[tuple[Attempt, str]], trial: _Trial) -> tuple[str, str]:
    """A fault or else a note, from finished answers and references that earn the reward."""
    if len(pairs) < MIN_PROMPTS:
        return "", _not_known("too few answers were finished")
    if fault := _missing_marker(pairs, trial):
        return fault, ""
    references = [reference for _, reference in pairs]
    wrapped = [pair for pair in pairs if answer_forms.is_wrapped(pair[0].text, pair[1], references)]
    if len(wrapped) <= _OFTEN * len(pairs):
        return "", "No fault was found in the answers' form."
    scored = trial.scores(
        [[(each.prompt, text) for text in answer_forms.corrected(each.text, reference)] for each, reference in wrapped]
    )
    accepted = sum(any(map(trial.earns, scores)) for scores in scored)
    rejected = sum(None not in scores and not any(map(trial.earns, scores)) for scores in scored)
    if accepted >= _MOST * len(wrapped):
        return "", "With the reference put into them, the answers earn the reward, so their form is not at fault."
    if rejected < max(MIN_PROMPTS, _MOST * len(wrapped), len(pairs) / 2):
        return "", _not_known(f"the reward rejects the form of {rejected} of {len(pairs)} answers")
    written = median_low(len(without_thinking(each.text)) for each, _ in wrapped)
    return (
        f"{len(wrapped)} of {len(pairs)} answers have text that the reference lacks (typically {written:,} characters, "
        f"against {median_low(map(len, references)):,}), and {rejected} of them still fail with the reference put in.",
        "",
    )


def _missing_marker(pairs: list[tuple[Attempt, str]], trial: _Trial) -> str:
    for marker in answer_forms.shared_markers([reference for _, reference in pairs])[:_MAX_COLUMNS]:
        if (having := sum(marker in each.text for each, _ in pairs)) > _RARELY * len(pairs):
            continue
        scores = trial.rescore([(each.prompt, reference.replace(marker, "")) for each, reference in pairs])
        if sum(score is not None and not trial.earns(score) for score in scores) >= _MOST * len(pairs):
            return f"The references fail without their {marker!r}, which {having} of {len(pairs)} answers have."
    return ""
