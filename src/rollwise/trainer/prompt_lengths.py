"""Finds the prompts that are too long, before training and without tokenising them all."""

from collections.abc import Callable
from functools import cache

import numpy as np
from transformers import PreTrainedConfig

from rollwise.chat.template import Chat
from rollwise.config.schema import DataSettings
from rollwise.data.prompts import PromptSet
from rollwise.data.validation import BYTES_PER_MESSAGE, Indexes
from rollwise.errors import InputError

LARGEST_MEASURED = 32  # this many of the largest prompts are always tokenised, to give the memory plan a length


def context_of(model_config: PreTrainedConfig) -> int | None:
    """The model's context length in tokens, if its config gives one."""
    config = model_config.get_text_config()
    context: int | None = getattr(config, "max_position_embeddings", None)
    rope = getattr(config, "rope_parameters", None) or {}
    if context and rope.get("rope_type") in ("yarn", "linear"):  # max_position_embeddings may be unscaled
        context = max(context, int(rope.get("original_max_position_embeddings", context) * (rope.get("factor") or 1)))
    return context if context and context > 0 else None


def image_bounds(prompts: PromptSet, chat: Chat) -> Indexes:
    """`[prompts]`: an upper bound on the tokens of each prompt's images."""
    bounds = np.zeros(len(prompts), np.int64)
    if prompts.has_images and chat.processor:
        bound = cache(chat.processor.token_bound)
        bound((64, 64))  # a processor that fails to load is not the fault of a row
        for index, sizes in prompts.image_sizes():
            try:
                bounds[index] = sum(map(bound, sizes))
            except InputError:
                bounds[index] = 2**32  # so it is tokenised, and refused or dropped there
    return bounds


def fit_prompts(
    prompts: PromptSet,
    chat: Chat,
    settings: DataSettings,
    context: int | None,
    new_tokens: int,
    notify: Callable[[str], None],
) -> tuple[PromptSet, int]:
    """The prompts that fit the limit, and an estimate of the longest one's length in tokens."""
    limit, why = settings.max_prompt_tokens, "data.max_prompt_tokens"
    if context is not None and (limit is None or limit > context - new_tokens):
        limit, why = context - new_tokens, f"the model's context of {context} less sampling.max_new_tokens"
        if limit < 1:
            raise InputError(
                f"Answers of up to {new_tokens} tokens leave no room for a prompt in the model's context of {context}. "
                f"Set sampling.max_new_tokens={context // 2} or less."
            )

    # No token is shorter than a byte, so only a prompt of enough bytes can have too many tokens.
    bounds = prompts.size_bounds() + image_bounds(prompts, chat) + len(chat.encode("?")) + BYTES_PER_MESSAGE
    may_be_long = [] if limit is None else np.flatnonzero(bounds > limit).tolist()
    longest, dropped = 1, []
    for index in sorted({*may_be_long, *np.argsort(bounds)[-LARGEST_MEASURED:].tolist()}):
        try:
            tokens = len(chat.encode(prompts[index].content))
        except InputError as error:
            if settings.bad_rows == "refuse":
                raise InputError(f"{prompts.where(index)}: {error} To skip it, set data.bad_rows=drop.") from None
            return fit_prompts(_without_rejected(prompts, chat, notify), chat, settings, context, new_tokens, notify)
        if limit is None or tokens <= limit:
            longest = max(longest, tokens)
        elif settings.long_prompts == "drop":
            dropped.append(index)
        else:
            raise InputError(
                f"{prompts.where(index)}: the prompt has {tokens} tokens with the chat template, over the limit of "
                f"{limit} ({why}). Shorten it, raise the limit, or set data.long_prompts=drop."
            )
    if dropped:
        notify(
            f"Dropped {len(dropped)} of {len(prompts)} prompts over {limit} tokens, first {prompts.where(dropped[0])}."
        )
        return prompts.without(dropped, "Raise data.max_prompt_tokens"), limit or longest
    return prompts, longest


def _without_rejected(prompts: PromptSet, chat: Chat, notify: Callable[[str], None]) -> PromptSet:
    """Drops the prompts that the chat template fails on. It tries them all, so call it only after one has failed."""
    errors: dict[int, str] = {}
    for index in range(len(prompts)):
        try:
            chat.encode(prompts[index].content)
        except InputError as error:
            errors[index] = str(error)
    first = min(errors)
    notify(
        f"Dropped {len(errors)} of {len(prompts)} prompts as bad rows, first {prompts.where(first)}: {errors[first]}"
    )
    return prompts.without(errors, "Change data.chat_template")
