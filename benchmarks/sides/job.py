"""What a trainer is asked to do. A turn is one step, and its report is the same for both."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.measuring import MODEL


@dataclass(frozen=True)
class Job:
    rows: list[dict]
    steps: int
    groups: int
    group_size: int
    new_tokens: int
    model: str = MODEL
    device: str = "cpu"
    lr: float = 1e-6
    seed: int = 0
    scored: bool = False  # against each row's answer, leaving out what is cut off; otherwise at random, keeping all
    full_length: bool = False  # no token ends an answer; for rollwise only
    weights_to: str | None = None  # a folder, for the weights after each step
    settings: dict = field(default_factory=dict)  # the trainer's own


def save_weights(weights: Iterable, folder: str) -> None:
    from safetensors.torch import save_file

    apart = {name: weight.detach().contiguous().clone() for name, weight in weights}  # the format has no tied weights
    save_file(apart, Path(folder, "model.safetensors"), {"format": "pt"})
