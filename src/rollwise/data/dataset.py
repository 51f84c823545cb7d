"""Builds a run's training and evaluation prompts from the `data` settings."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import numpy as np

from rollwise.config.schema import DataSettings, Source
from rollwise.data import gym
from rollwise.data.columns import columns_of, describe_columns, find_column
from rollwise.data.prompts import NO_DATA, PromptSet, Subset
from rollwise.data.readers import read_rows, short_names
from rollwise.data.row_images import SeesImages
from rollwise.data.rows import ReadLog, Rows
from rollwise.data.source import PromptSource
from rollwise.errors import InputError

HELD_OUT_SHARE = 0.1
MAX_HELD_OUT = 256  # for each source


@dataclass(frozen=True)
class Data:
    train: PromptSet
    eval: PromptSet | None
    notices: list[str]  # things to tell the user


def load_data(
    settings: DataSettings,
    *,
    hold_out: bool,
    given: Mapping[str, Any] = MappingProxyType({}),
    supervised: bool = False,
    seeded: bool = False,
    sees_images: SeesImages = None,
) -> Data:
    """Reads and checks every source. `given` holds those passed from Python, by their `Source.source`.

    With only `data.eval`, which is enough to evaluate, `train` is empty.
    With `supervised`, every row needs a completion.
    With `seeded`, an environment makes the task from the column `seed`, so rows with other seeds are other prompts.
    """
    if not settings.train and not settings.eval:
        raise InputError(NO_DATA)
    notices = _check_weights(settings)
    _check_encoding(settings.encoding)
    train_rows = [_read(entry, settings, given, notices, supervised, for_eval=False) for entry in settings.train]
    eval_rows = [_read(entry, settings, given, notices, supervised, for_eval=True) for entry in settings.eval or []]
    _check_named_columns(settings, train_rows + eval_rows)
    train = _sources(settings.train, train_rows, settings, supervised, sees_images)
    evaluation = _sources(settings.eval or [], eval_rows, settings, supervised, sees_images)
    for source in train + evaluation if seeded else ():
        source.hash_with("seed")
    if hold_out and not evaluation:
        train_subsets, eval_subsets = _hold_out(train, notices)
    else:
        train_subsets, eval_subsets = _whole(train), _given_evaluation(train, evaluation, notices)
    return Data(_prompt_set(train_subsets), _prompt_set(eval_subsets) if eval_subsets else None, notices)


def _check_weights(settings: DataSettings) -> list[str]:
    unweighted = [entry.source for entry in settings.train if entry.weight is None]
    if 0 < len(unweighted) < len(settings.train):
        raise InputError(f"In data.train, {unweighted[0]} has no weight. Give every source a weight, or none.")
    if any(entry.weight is not None for entry in settings.eval or []):
        return ["The weights in data.eval have no effect, as each prompt is evaluated once."]
    return []


def _check_encoding(name: str | None) -> None:
    try:
        "a".encode("utf-8" if name is None else name)
    except (LookupError, ValueError):
        raise InputError(
            f"data.encoding is {name!r}, which is not a known text encoding. Use a name such as cp1250, cp1251, "
            "gbk or shift_jis."
        ) from None


def _read(
    entry: Source,
    settings: DataSettings,
    given: Mapping[str, Any],
    notices: list[str],
    supervised: bool,
    for_eval: bool,
) -> Rows:
    log = ReadLog(entry.source, notices, drops_bad_rows=settings.bad_rows == "drop")
    rows = read_rows(entry.source, given, settings, log, for_eval=for_eval, supervised=supervised)
    log.check(len(rows))
    return rows


def _check_named_columns(settings: DataSettings, sources: Sequence[Rows]) -> None:
    """One setting serves all sources, so it is enough that one of them has the column."""
    for setting in ("prompt_column", "answer_column", "completion_column"):
        name = getattr(settings, setting)
        if name is not None and not any(find_column(columns_of(rows), name) for rows in sources):
            raise InputError(
                f"data.{setting} is {name!r}, which {sources[0].log.label} lacks. {describe_columns(sources[0])}"
            )


def _sources(
    entries: Sequence[Source], tables: Sequence[Rows], settings: DataSettings, supervised: bool, sees_images: SeesImages
) -> list[PromptSource]:
    return [
        PromptSource(name, entry.weight, rows, settings, supervised, sees_images)
        for name, entry, rows in zip(_names(entries), entries, tables, strict=True)
    ]


def _names(entries: Sequence[Source]) -> list[str]:
    """A distinct name for each source, for the metrics."""
    chosen = Counter(entry.name for entry in entries if entry.name)
    for name, count in chosen.items():
        if count > 1:
            raise InputError(f"{count} sources of data are named {name!r}. Give each its own name.")
    wanted = Counter(entry.name or short_names(entry.source)[0] for entry in entries)
    names: list[str] = []
    for entry in entries:
        options = short_names(entry.source)
        name = base = entry.name or (options[0] if wanted[options[0]] == 1 else options[-1])
        number = 1
        while not entry.name and (name in names or name in chosen):
            number += 1
            name = f"{base}-{number}"
        names.append(name)
    return names


def _whole(sources: Sequence[PromptSource]) -> list[Subset]:
    return [Subset(source, np.flatnonzero(source.stats.usable)) for source in sources]


def _prompt_set(subsets: Sequence[Subset]) -> PromptSet:
    names = dict.fromkeys(name for subset in subsets for name in subset.source.rows.names if name != "prompt")
    return PromptSet(subsets, list(names))


def _hold_out(sources: Sequence[PromptSource], notices: list[str]) -> tuple[list[Subset], list[Subset]]:
    """The training and held-out rows. The lowest text hashes are held out, so the seed and row order do not matter.

    Nor do the completions, so a supervised stage never trains on a prompt that the RL stage after it holds out.
    """
    held, chosen = [], []
    for source in sources:
        stats = source.stats
        first_rows = np.unique(stats.hashes, return_index=True)[1]
        first_rows = first_rows[stats.has_prompt[first_rows]]
        count = min(max(round(len(first_rows) * HELD_OUT_SHARE), 1), MAX_HELD_OUT)
        chosen.append(stats.hashes[first_rows[:count]])
        rows = np.flatnonzero(stats.usable & np.isin(stats.hashes, chosen[-1]))
        held.append(Subset(source, np.sort(rows[np.unique(stats.hashes[rows], return_index=True)[1]])))
    held_hashes = np.concatenate(chosen)
    train = [
        Subset(each, np.flatnonzero(each.stats.usable & ~np.isin(each.stats.hashes, held_hashes))) for each in sources
    ]
    for kept, out in zip(train, held, strict=True):
        source = kept.source
        if not len(kept.rows):
            raise InputError(
                f"{source.label} has too few different prompts to hold any out. Give data.eval, or more prompts."
            )
        copies = source.stats.usable.sum() - len(kept.rows) - len(out.rows)
        notices.append(
            f"{source.label}: {len(out.rows):,} held out for evaluation, {len(kept.rows):,} left to train on"
            + (f"; {copies:,} more that repeat a held-out prompt are not used." if copies else ".")
        )
    if not (held := [subset for subset in held if len(subset.rows)]):
        raise InputError(f"{sources[0].label}: no held-out prompt has a completion. Give data.eval, or fill them in.")
    return train, held


def _given_evaluation(
    train: Sequence[PromptSource], sources: Sequence[PromptSource], notices: list[str]
) -> list[Subset]:
    """Tells of prompts that are trained on too. Generated ones are left out, as the user cannot remove them."""
    subsets = _whole(sources)
    trained = [each.stats.hashes[each.stats.usable] for each in train]
    for number, subset in enumerate(subsets if train else ()):
        source, shared = subset.source, np.isin(subset.source.stats.hashes[subset.rows], np.concatenate(trained))
        if not shared.any():
            continue
        found = f"{source.label}: {shared.sum():,} of its {len(shared):,} prompts are also in data.train"
        if not source.label.startswith(gym.PREFIX):
            notices.append(f"{found}, so its score is not a held-out one.")
        elif shared.all():
            raise InputError(f"{found}. Give it another seed, or remove data.eval to hold out a part of data.train.")
        else:
            notices.append(f"{found}, and are left out of the evaluation.")
            subsets[number] = Subset(source, subset.rows[~shared])
    return subsets
