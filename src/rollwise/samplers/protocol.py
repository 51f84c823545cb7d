"""The interface between the training loop and a sampler."""

from dataclasses import dataclass
from typing import Protocol

from rollwise.episodes import Episode, TokenIds
from rollwise.models.distribution import Distribution
from rollwise.models.weights import Weights


@dataclass(frozen=True)
class SamplingParams:
    distribution: Distribution
    max_new_tokens: int
    stop: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Request:
    """One episode to sample. Requests with equal prompts share the prefill."""

    prompt_ids: TokenIds
    seed: int  # of this episode's own random stream
    options: SamplingParams
    is_multi_turn: bool = False  # if so, after each turn it stays cached, until `resume` or `release`


class Sampler(Protocol):
    version: int  # of its weights: the number of steps that they have been trained for

    @property
    def busy(self) -> bool:
        """Whether `step` has work to do."""

    def submit(self, request: Request) -> None:
        """Queues a request. Earlier ones go first."""

    def step(self) -> list[tuple[Request, Episode]]:
        """Decodes about one token for each request. Returns those whose turn ended, with their episodes so far."""

    def resume(self, request: Request, tokens: TokenIds) -> None:
        """Appends tokens that the model did not sample, such as a tool's reply, and starts the next turn."""

    def release(self, request: Request) -> None:
        """Ends a multi-turn episode, and frees its cache."""

    def sleep(self) -> None:
        """Nothing will be sampled before the next `update`, so the sampler may free its memory."""

    def update(self, weights: Weights | None, version: int) -> None:
        """Loads new weights between decoding steps; None means unchanged.

        New weights always drop the KV cache. With None, the native sampler drops it only if it is idle.
        """
