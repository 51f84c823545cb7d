"""The learner's current weights, in each form that a sampler may ask for."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from rollwise.episodes import Episode, Sample
from rollwise.learner.micro_batches import MicroBatch
from rollwise.models.distribution import Distribution
from rollwise.models.policy import Policy
from rollwise.models.weight_files import write_adapter, write_model


@dataclass(frozen=True)
class PolicyWeights:
    policy: Policy
    dtype: torch.dtype

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        return self.policy.sampling_weights(self.dtype)

    def adapter(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, weight.detach()) for name, weight in self.policy.trained.items())

    def write(self, folder: Path) -> None:
        if self.policy.adapter is None:
            write_model(folder, self.tensors(), self.policy.network.model, self.dtype)
        else:
            write_adapter(folder, self.policy.trained.items(), self.policy.adapter, self.dtype)

    @torch.no_grad()
    def logprobs(self, episodes: Sequence[Episode], distribution: Distribution) -> list[list[float]]:
        network = self.policy.network
        batch = MicroBatch([Sample.of(episode, 0.0, 0, 0) for episode in episodes], network.device)
        return [own.tolist() for own in batch.logprobs(network, distribution, self.dtype).filtered.split(batch.lengths)]
