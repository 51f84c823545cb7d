"""What starting a model gives, in this process or on a cluster."""

from dataclasses import dataclass

from rollwise.learning.protocol import Learns
from rollwise.model.kernels import Kernels
from rollwise.model.memory import Sizes
from rollwise.sampling.protocol import Sampler


@dataclass(frozen=True)
class Engines:
    learner: Learns
    sampler: Sampler | None  # None if servers sample
    kernels: Kernels
    sizes: Sizes
    obstacle: str | None  # to the fast path
