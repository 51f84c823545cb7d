"""The learner's present weights, in each form that a sampler may ask for."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from rollwise.algorithm.lessons import Lesson
from rollwise.episodes import Episode
from rollwise.learning.micro_batches import MicroBatch
from rollwise.learning.server_files import write_adapter, write_model
from rollwise.model.distribution import Distribution
from rollwise.model.policy import Policy


class Weights(Protocol):
    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Every weight, with any adapter merged in. A tied weight comes under both names."""

    def write(self, folder: Path) -> None:
        """As files for a server to load: the adapter if there is one, and otherwise the model."""

    def logprobs(self, episodes: Sequence[Episode], distribution: Distribution) -> list[list[float]]:
        """Of each episode's sampled tokens, to check a sampler against."""


@dataclass(frozen=True)
class PolicyWeights:
    policy: Policy
    dtype: torch.dtype

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        return self.policy.sampling_weights(self.dtype)

    def write(self, folder: Path) -> None:
        if self.policy.adapter is None:
            write_model(folder, self.tensors(), self.policy.network.model, self.dtype)
        else:
            write_adapter(folder, self.policy.trained.items(), self.policy.adapter)

    @torch.no_grad()
    def logprobs(self, episodes: Sequence[Episode], distribution: Distribution) -> list[list[float]]:
        network = self.policy.network
        batch = MicroBatch([Lesson(episode, 0.0, 0.0, 0.0, 0, 0) for episode in episodes], network.device)
        return [own.tolist() for own in batch.logprobs(network, distribution, self.dtype).cut.split(batch.lengths)]
