"""Finds the supervised rows that are too long, or that the chat template rejects, without tokenising them all."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from rollwise.chat.demonstrations import DemonstrationEncoder
from rollwise.chat.template import Chat
from rollwise.config.schema import DataSettings
from rollwise.data.prompts import PromptSet
from rollwise.data.validation import BYTES_PER_MESSAGE
from rollwise.errors import InputError
from rollwise.trainer.prompt_lengths import LARGEST_MEASURED, image_bounds

SPREAD_MEASURED = 256  # this many evenly spaced rows are always tokenised, so that the notices see typical ones


@dataclass(frozen=True)
class _Lengths:
    """Of one row, in tokens."""

    prompt: int  # before its first trained turn
    turn: int  # of its longest trained turn
    whole: int  # of its longest sequence
    drops_reasoning: bool


def fit_demonstrations(
    rows: PromptSet,
    chat: Chat,
    encoder: DemonstrationEncoder,
    settings: DataSettings,
    context: int | None,
    new_tokens: int | None,
    notify: Callable[[str], None],
) -> tuple[PromptSet, int]:
    """The rows that fit, and about how long the longest is. `new_tokens` is evaluation's limit, if it samples."""
    # No token is shorter than a byte, so only a row of enough bytes can have too many tokens.
    prompt_bounds = rows.size_bounds() + image_bounds(rows, chat) + len(chat.encode("?")) + BYTES_PER_MESSAGE
    bounds = prompt_bounds + rows.completion_size_bounds()
    limit = min(filter(None, (context, settings.max_prompt_tokens)), default=np.inf)
    indexes = {
        *np.flatnonzero(bounds > limit).tolist(),
        *np.argsort(bounds)[-LARGEST_MEASURED:].tolist(),
        *np.unique(rows.shapes(), return_index=True)[1].tolist(),
        *range(0, len(rows), max(1, len(rows) // SPREAD_MEASURED)),
    }
    measured, rejected = _measure(rows, sorted(indexes), encoder, settings)
    if rejected:
        measured, rejected = _measure(rows, range(len(rows)), encoder, settings)
        first = min(rejected)
        notify(f"Dropped {len(rejected)} of {len(rows)} rows as bad rows, first {rows.where(first)}: {rejected[first]}")

    too_long = {index: why for index, each in measured.items() if (why := _excess(each, settings, context))}
    if too_long:
        first = min(too_long)
        if settings.long_prompts == "refuse":
            raise InputError(
                f"{rows.where(first)}: {too_long[first]} ({len(too_long):,} such rows in all). A row is never cut: "
                "shorten it, or set data.long_prompts=drop."
            )
        notify(
            f"Dropped {len(too_long)} of {len(rows)} rows as too long, first {rows.where(first)}: {too_long[first]}."
        )

    kept = {index: each for index, each in measured.items() if index not in too_long}
    fitting = rows.without([*rejected, *too_long], "Shorten its rows" if too_long else "Change data.chat_template")
    if dropping := [index for index, each in kept.items() if each.drops_reasoning]:
        notify(
            f"The chat template has thinking turned off, so the reasoning in rows such as {rows.where(dropping[0])} "
            "is not trained on. To train on it, turn thinking on in data.chat_template_args."
        )
    if new_tokens and (over := [index for index, each in kept.items() if each.turn > new_tokens]):
        notify(
            f"Completions such as that of {rows.where(over[0])} are longer than the {new_tokens} tokens that "
            "evaluation may sample, so answers like them will be cut off and lower eval/score. They are trained on "
            f"whole. Raise sampling.max_new_tokens, or eval.max_new_tokens, to {max(kept[i].turn for i in over)}."
        )
    longest = max((each.whole for each in kept.values()), default=1)
    return fitting, max(longest, int(limit)) if too_long else longest


def _measure(
    rows: PromptSet, indexes: Iterable[int], encoder: DemonstrationEncoder, settings: DataSettings
) -> tuple[dict[int, _Lengths], dict[int, str]]:
    """Each row's lengths, or else why the chat template rejects it."""
    measured, rejected = {}, {}
    for index in indexes:
        try:
            sequences = encoder.encode(rows.demonstration(index))
        except InputError as error:
            if settings.bad_rows == "refuse":
                raise InputError(f"{rows.where(index)}: {error} To skip it, set data.bad_rows=drop.") from None
            rejected[index] = str(error)
            continue
        measured[index] = _Lengths(
            prompt=sequences[0].mask.index(True),
            turn=max(sum(run) for each in sequences for _, run in groupby(each.mask)),
            whole=max(len(each.token_ids) for each in sequences),
            drops_reasoning=any(each.drops_reasoning for each in sequences),
        )
    return measured, rejected


def _excess(lengths: _Lengths, settings: DataSettings, context: int | None) -> str | None:
    if settings.max_prompt_tokens is not None and lengths.prompt > settings.max_prompt_tokens:
        return f"the prompt has {lengths.prompt} tokens, over data.max_prompt_tokens={settings.max_prompt_tokens}"
    if context is not None and lengths.whole > context:
        return f"the prompt and its completion have {lengths.whole} tokens, over the model's context of {context}"
    return None
