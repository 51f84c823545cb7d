"""The native sampler: continuous batching over a model in this process."""

from collections.abc import Collection
from itertools import groupby
from typing import Protocol, Self

import torch

from rollwise.chat.template import Chat
from rollwise.episodes import Episode, TokenIds
from rollwise.kernels.cpu_memory import trim_heap
from rollwise.models.memory_plan import MemoryPlan
from rollwise.models.weights import Weights
from rollwise.samplers.native.batched_runner import BatchedRunner
from rollwise.samplers.native.inference_model import InferenceModel, SharedModel
from rollwise.samplers.native.plain_runner import PlainRunner
from rollwise.samplers.native.token_sampling import Logits, sample
from rollwise.samplers.protocol import Request
from rollwise.samplers.sequence import Sequence


class ModelRunner(Protocol):
    prefilled_tokens: int

    @property
    def blocks_in_use(self) -> int: ...

    def step(self, sequences: Collection[Sequence], waiting: Collection[Sequence]) -> tuple[list[Sequence], Logits]:
        """The first sequences that fit in memory, and their next-token logits.

        Prefills whatever is not cached. To make room, it preempts those that are `waiting`, and then the last ones.
        """

    def free(self, sequence: Sequence) -> None:
        """The sequence has ended."""

    def clear(self) -> None:
        """Frees the KV cache."""


class NativeSampler:
    """The cache lasts until `sleep` or `update`. A cached prefix may round differently from a fresh one.

    With `keep_finished`, the cache grows to keep ended requests, for agents' later calls to extend.
    """

    def __init__(
        self,
        inference_model: InferenceModel | SharedModel,
        chat: Chat,
        cache_tokens: int,
        offload_sampler: bool = False,
        keep_finished: bool = False,
    ) -> None:
        self.inference_model = inference_model
        self.offload_sampler = offload_sampler  # whether `sleep` frees the weights too
        self.chat = chat
        self.version = 0
        network = inference_model.network
        self.runner: ModelRunner = (
            BatchedRunner(network, cache_tokens, keep_finished, inference_model.dtype)
            if network.fast
            else PlainRunner(network)
        )
        self.sequences: dict[Request, Sequence] = {}  # oldest first; the newest are preempted first
        self.waiting: dict[Request, Sequence] = {}  # between turns; cached for as long as there is room

    @classmethod
    def from_plan(cls, inference_model: InferenceModel | SharedModel, chat: Chat, plan: MemoryPlan) -> Self:
        return cls(inference_model, chat, plan.cache_tokens, plan.offload_sampler, plan.keep_finished)

    @property
    def busy(self) -> bool:
        return bool(self.sequences)

    @property
    def prefilled_tokens(self) -> int:
        """Since the sampler was made. Tokens that were found in the cache do not count."""
        return self.runner.prefilled_tokens

    @property
    def blocks_in_use(self) -> int:
        """The KV cache's blocks that unfinished requests hold."""
        return self.runner.blocks_in_use

    def submit(self, request: Request) -> None:
        self.sequences[request] = Sequence(request)

    def resume(self, request: Request, tokens: TokenIds) -> None:
        self.waiting[request].begin_turn(tokens, self.version)
        self.sequences = {request: self.waiting.pop(request)} | self.sequences  # ahead of the queued requests

    def release(self, request: Request) -> None:
        self.runner.free(self.waiting.pop(request))

    def abort(self, request: Request) -> None:
        """Drops a request that is queued or being decoded."""
        self.runner.free(self.sequences.pop(request))

    @torch.inference_mode()
    def step(self) -> list[tuple[Request, Episode]]:
        running, logits = self.runner.step(self.sequences.values(), self.waiting.values())
        ended, start = [], 0
        for distribution, same_distribution in groupby(running, lambda sequence: sequence.request.options.distribution):
            sequences = list(same_distribution)
            draws = [sequence.random.random() for sequence in sequences]
            if len(sequences) == len(running):
                tokens, logprobs = sample(logits.values, distribution, draws, logits.rows)
            else:  # from a copy, since sampling overwrites rows that another distribution may share
                own = logits.values[logits.rows[start : start + len(sequences)]]
                tokens, logprobs = sample(own, distribution, draws)
            start += len(sequences)
            for sequence, token, logprob in zip(sequences, tokens, logprobs, strict=True):
                if episode := sequence.add(token, logprob, self.version, self.chat):
                    del self.sequences[sequence.request]
                    if sequence.request.is_multi_turn:
                        self.waiting[sequence.request] = sequence
                    else:
                        self.runner.free(sequence)
                    ended.append((sequence.request, episode))
        return ended

    def sleep(self) -> None:
        self.runner.clear()
        if self.offload_sampler:
            self.inference_model.release()

    def update(self, weights: Weights | None, version: int) -> None:
        # Unfinished sequences are prefilled again, so that no new token depends on a KV cache from old weights.
        if weights is not None:
            self.runner.clear()
            if self.offload_sampler:
                trim_heap()  # what the learner has freed
            self.inference_model.update(weights)
        elif not self.sequences and not self.waiting:
            self.runner.clear()  # as in a run that resumes here
        self.version = version
