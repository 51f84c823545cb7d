"""The native sampler: continuous batching over a model in this process."""

from collections.abc import Iterable
from itertools import chain, groupby
from typing import Protocol

import torch
from torch import Tensor

from rollwise.episodes import Episode
from rollwise.learning.weights import Weights
from rollwise.model.chat import Chat
from rollwise.model.heap import return_free_memory
from rollwise.model.packing import Ids
from rollwise.sampling.choice import choose
from rollwise.sampling.draft import Draft
from rollwise.sampling.fast_runner import FastRunner
from rollwise.sampling.plain_runner import PlainRunner
from rollwise.sampling.protocol import Request
from rollwise.sampling.replica import Replica


class Runner(Protocol):
    def admit(self, drafts: Iterable[Draft]) -> list[Draft]:
        """The first drafts that fit in memory. What was cached for any other is dropped."""

    def next_logits(self, drafts: list[Draft]) -> Tensor:
        """For the admitted drafts, computing whatever of them is not cached."""

    def clear(self) -> None:
        """Frees the cache."""


class NativeSampler:
    def __init__(self, replica: Replica, chat: Chat, cache_tokens: int, frugal: bool = False) -> None:
        self.replica = replica
        self.frugal = frugal  # it gives up its weights while it rests, at the cost of allocating them again
        self.chat = chat
        self.version = 0
        network = replica.network
        self.runner: Runner = FastRunner(network, cache_tokens) if network.fast else PlainRunner(network)
        self.drafts: dict[Request, Draft] = {}  # oldest first, so a long episode never loses its place
        self.waiting: dict[Request, Draft] = {}  # between turns; they stay cached while there is room

    @property
    def busy(self) -> bool:
        return bool(self.drafts)

    def submit(self, request: Request) -> None:
        self.drafts[request] = Draft(request)

    def resume(self, request: Request, tokens: Ids) -> None:
        self.waiting[request].begin_turn(tokens, self.version)
        self.drafts = {request: self.waiting.pop(request)} | self.drafts  # ahead of those that have not begun

    def release(self, request: Request) -> None:
        del self.waiting[request]
        self._free_if_idle()

    @torch.inference_mode()
    def step(self) -> list[tuple[Request, Episode]]:
        running = self.runner.admit(chain(self.drafts.values(), self.waiting.values()))[: len(self.drafts)]
        logits = self.runner.next_logits(running)
        ended, start = [], 0
        for distribution, alike in groupby(running, lambda draft: draft.request.options.distribution):
            drafts = list(alike)
            draws = [draft.random.random() for draft in drafts]
            tokens, logprobs = choose(logits[start : start + len(drafts)], distribution, draws)
            start += len(drafts)
            for draft, token, logprob in zip(drafts, tokens, logprobs, strict=True):
                if episode := draft.add(token, logprob, self.version, self.chat):
                    del self.drafts[draft.request]
                    if draft.request.has_turns:
                        self.waiting[draft.request] = draft
                    ended.append((draft.request, episode))
        self._free_if_idle()
        return ended

    def rest(self) -> None:
        self.runner.clear()
        if self.frugal:
            self.replica.release()

    def update(self, weights: Weights | None, version: int) -> None:
        # Unfinished episodes are read again by the new weights, so each token's log-prob is exactly its version's.
        if weights is not None:
            self.runner.clear()
            if self.frugal:
                return_free_memory()  # the learner's
            self.replica.load(weights.tensors())
        self.version = version

    def _free_if_idle(self) -> None:
        if not self.drafts and not self.waiting:
            self.runner.clear()  # the learner gets the memory
