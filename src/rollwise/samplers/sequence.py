"""An episode while it is being sampled."""

import random
from functools import cached_property

import numpy as np

from rollwise.chat.template import Chat
from rollwise.episodes import Episode, Stop, TokenIds
from rollwise.images import ImageToken, with_placeholders
from rollwise.kernels.image_layout import image_tokens, rope_shifts
from rollwise.reasoning import mark_unfinished
from rollwise.samplers.protocol import Request


class Sequence:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.prompt = request.prompt_ids
        self.random = random.Random(request.seed)
        self.tokens: list[int] = []
        self.logprobs: list[float] = []
        self.versions: list[int] = []
        self.sampled: list[bool] = []
        self.routes = bytearray()  # see Episode
        self.turn_start = 0
        self.turn_prompt = request.prompt_ids  # the tokens that were given just before this turn

    @property
    def length(self) -> int:
        """With the prompt."""
        return len(self.prompt) + len(self.tokens)

    @cached_property
    def images(self) -> dict[int, ImageToken]:
        """By position. Only a prompt has any."""
        return image_tokens(self.prompt)

    @cached_property
    def rope_shift(self) -> int:
        """What multimodal RoPE adds to the positions after the prompt."""
        return int(rope_shifts(self.images, np.array([len(self.prompt)]))[0, 0])

    def ids(self, start: int, end: int) -> TokenIds:
        """The tokens at these positions, where the prompt's first is 0."""
        offset = len(self.prompt)
        return (*self.prompt[start:end], *self.tokens[max(start - offset, 0) : max(end - offset, 0)])

    def begin_turn(self, tokens: TokenIds, version: int) -> None:
        self.tokens += tokens
        self.logprobs += [0.0] * len(tokens)
        self.versions += [version] * len(tokens)
        self.sampled += [False] * len(tokens)
        self.turn_start, self.turn_prompt = len(self.tokens), tuple(tokens)

    def add(self, token: int, logprob: float, version: int, chat: Chat) -> Episode | None:
        """Takes the next token, and returns the episode if that ends the turn."""
        self.tokens.append(token)
        self.logprobs.append(logprob)
        self.versions.append(version)
        self.sampled.append(True)
        stop = self._stop(chat)
        if stop is None:
            return None
        opened = chat.opens_reasoning(tuple(with_placeholders(self.turn_prompt)) if self.images else self.turn_prompt)
        text = chat.decode(self.tokens[self.turn_start :], opened)
        if stop is Stop.STRING:  # the last token may run past the string
            ends = [text.find(string) + len(string) for string in self.request.options.stop if string in text]
            text = text[: min(ends, default=len(text))]
        return Episode(
            self.prompt,
            tuple(self.tokens),
            tuple(self.logprobs),
            tuple(self.versions),
            tuple(self.sampled),
            stop,
            mark_unfinished(text) if opened else text,
            reasoning_opened=opened,
            routes=bytes(self.routes),
        )

    def _stop(self, chat: Chat) -> Stop | None:
        options = self.request.options
        if self.tokens[-1] in chat.end_tokens:
            return Stop.EOS
        if options.stop:
            # A string of n bytes spans at most n tokens. Decode one more, as decoding may drop a leading space.
            reach = max(len(string.encode()) for string in options.stop) + 1
            tail = chat.tokenizer.decode(
                self.tokens[max(self.turn_start, len(self.tokens) - reach) :], clean_up_tokenization_spaces=False
            )
            if any(string in tail for string in options.stop):
                return Stop.STRING
        return Stop.LENGTH if len(self.tokens) >= options.max_new_tokens else None
