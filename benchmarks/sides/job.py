"""What a trainer is asked to do. A turn is one step, and its report is the same for both."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path

from benchmarks.measuring import MODEL


@dataclass(frozen=True)
class Job:
    rows: list[dict]
    steps: int
    groups: int
    group_size: int
    new_tokens: int  # in each turn
    model: str = MODEL
    device: str = "cpu"
    lr: float = 1e-6
    seed: int = 0
    scored: bool = False  # against each row's answer, leaving out what is cut off; otherwise at random, keeping all
    full_length: bool = False  # no token ends an answer; for rollwise only
    weights_to: str | None = None  # a folder, for the weights after each step
    settings: dict = field(default_factory=dict)  # the trainer's own
    lora_rank: int = 0  # of an adapter on every linear layer; with 0, all weights are trained
    turns: int = 1  # with more, each row has `replies`, one to follow each turn

    def message(self) -> dict:
        """For a side's process. An older commit's side knows neither adapters nor turns, so they go only if used."""
        unused = {"lora_rank": 0, "turns": 1}
        return {name: value for name, value in asdict(self).items() if (name, value) not in unused.items()}


def save_weights(weights: Iterable, folder: str) -> None:
    from safetensors.torch import save_file

    apart = {name: weight.detach().contiguous().clone() for name, weight in weights}  # the format has no tied weights
    save_file(apart, Path(folder, "model.safetensors"), {"format": "pt"})
