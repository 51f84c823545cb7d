"""A sampler's interface to the learner's current weights."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol, runtime_checkable

from torch import Tensor

from rollwise.episodes import Episode
from rollwise.models.distribution import Distribution


class Weights(Protocol):
    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Every weight, with any adapter merged in. A tied weight is listed under both names."""

    def write(self, folder: Path) -> None:
        """Writes files for a server to load: the adapter if there is one, and otherwise the model."""

    def logprobs(self, episodes: Sequence[Episode], distribution: Distribution) -> list[list[float]]:
        """The learner's log-probs of each episode's sampled tokens, to check a sampler against."""


@runtime_checkable
class LocalWeights(Weights, Protocol):
    """Those of a learner in the sampler's own process."""

    def adapter(self) -> Iterator[tuple[str, Tensor]]:
        """The adapter's weights alone, for a sampler that shares the frozen ones."""
