"""What `rollwise.train` returns."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class TrainResult:
    run_dir: Path
    model_dir: Path
    metrics: list[dict[str, float]]  # the rows of metrics.jsonl
    ok: bool  # False if the run stopped early on a fault; its model is saved all the same
    message: str  # why it ended
