"""Checkpoints: tensors in safetensors and the rest in JSON, so that loading one never runs code."""

from collections.abc import Mapping
from pathlib import Path

import torch
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from rollwise.errors import InputError
from rollwise.records.files import replacing

WEIGHTS, OPTIMIZER, POSITION = "weights.safetensors", "optimizer.safetensors", "position.json"


class Position(BaseModel):
    """Where a run stands. The learning rate and every random stream follow from this and the settings."""

    step: int = 0
    next_serial: int = 0  # the first prompt that was never issued
    unsettled: list[int] = []  # issued, but still in flight, waiting in a batch, or queued again
    recent_kept: float = 0.0  # groups that passed the filter lately, and all that were tried
    recent_tried: float = 0.0
    empty_steps: int = 0  # in a row
    flat_streaks: dict[str, int] = {}  # by source and row: how many of a prompt's groups in a row were flat


def save(folder: Path, weights: Mapping[str, Tensor], optimizer: Mapping[str, Tensor], position: Position) -> None:
    with replacing(folder) as partial:
        partial.mkdir()
        for name, tensors in ((WEIGHTS, weights), (OPTIMIZER, optimizer)):
            save_file({key: tensor.detach().contiguous() for key, tensor in tensors.items()}, partial / name)
        (partial / POSITION).write_text(position.model_dump_json())


def read_position(folder: Path) -> Position:
    for name in (WEIGHTS, OPTIMIZER, POSITION):
        if not (folder / name).is_file():
            raise _damaged(folder / name, "is missing")
    try:
        return Position.model_validate_json((folder / POSITION).read_bytes())
    except (OSError, ValidationError) as error:
        raise _damaged(folder / POSITION, "cannot be read") from error


@torch.no_grad()
def load_into(tensors: Mapping[str, Tensor], file: Path) -> None:
    try:
        with safe_open(file, "pt") as stored:
            shapes = {name: tuple(stored.get_slice(name).get_shape()) for name in stored.keys()}  # noqa: SIM118
            if shapes != {name: tuple(tensor.shape) for name, tensor in tensors.items()}:
                raise _damaged(file, "holds other tensors than this model has")
            for name, tensor in tensors.items():
                tensor.copy_(stored.get_tensor(name))
    except (OSError, SafetensorError) as error:
        raise _damaged(file, f"cannot be read ({error})") from error


def _damaged(file: Path, fault: str) -> InputError:
    return InputError(f"{file} {fault}. Restore it, or delete {file.parent} to go back to the checkpoint before.")
