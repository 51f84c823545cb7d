"""Checkpoints: tensors in safetensors and the rest in JSON, so that loading one never runs code.

With several ranks, each writes its shard of every tensor to a file of its own. Any number of ranks can read them back.
"""

import hashlib
import json
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, TypeAdapter
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.tensor import DTensor

from rollwise.algorithms.revisit_flat import Streak
from rollwise.errors import InputError, RunError
from rollwise.learner.data_parallel import DataParallelGroup, local_shard
from rollwise.models.weight_names import adapts_experts, stored_names
from rollwise.records.files import replacing, sync
from rollwise.records.format import Row
from rollwise.records.reading import CHECKPOINT_ROW

WEIGHTS, OPTIMIZER, POSITION, CHECKSUMS = "weights", "optimizer", "position.json", "checksums.json"

Checksums = dict[str, str]  # each file's SHA-256, by its name


class Position(BaseModel):
    """Where a run stands. The learning rate and every random stream follow from this and the settings."""

    step: int = 0
    next_serial: int = 0  # the first prompt that was never issued
    unsettled: list[int] = []  # issued, but still in flight, waiting in a batch, or queued again
    recent_kept: float = 0.0  # moving sums of the groups that passed the filter, and of all that were tried
    recent_tried: float = 0.0
    empty_steps: int = 0  # in a row
    first_unmeasured: int = 0  # earlier serials were in a step's metrics, so drawing one again counts as a repeat
    flat_streaks: dict[int, Streak] = {}  # by the prompt's index, with batch.revisit_flat
    seen_rewards: dict[str, list[float]] = {}  # by reward function, some values that it returned, with both extremes


class DamagedCheckpointError(InputError):
    def __init__(self, file: Path, fault: str) -> None:
        super().__init__(file, fault)
        self.file, self.fault = file, fault

    def __str__(self) -> str:
        return f"{self.file} {self.fault}. Restore it, or delete {self.file.parent} to go on without that checkpoint."


def save(folder: Path, write_tensors: Callable[[Path], Checksums], position: Position, row: Row) -> None:
    """`row` is the step's metrics, so that the best checkpoint is still known if metrics.jsonl is lost."""
    with replacing(folder) as partial:
        partial.mkdir()
        checksums = write_tensors(partial)
        (partial / POSITION).write_text(position.model_dump_json())
        (partial / CHECKPOINT_ROW).write_text(json.dumps(row))
        checksums[POSITION] = _checksum(partial / POSITION)
        (partial / CHECKSUMS).write_text(json.dumps(checksums, indent=1))


def write(by_kind: Mapping[str, Mapping[str, Tensor]], folder: Path, dp_group: DataParallelGroup) -> Checksums:
    """Writes this rank's files. It refuses a NaN, as a checkpoint that holds one would displace a good one."""
    shards = {kind: {name: local_shard(each) for name, each in tensors.items()} for kind, tensors in by_kind.items()}
    broken = next((name for tensors in shards.values() for name, each in tensors.items() if not _is_finite(each)), None)
    if broken := next(filter(None, dp_group.all_gather(broken)), None):
        raise RunError(
            f"Training has diverged: {broken} is not finite, so this step is not saved. Lower optimizer.lr; with the "
            "same run.dir, the run goes on from its last checkpoint."
        )
    files = [_file(folder, kind, dp_group.rank, dp_group.size) for kind in shards]
    on_cpu = all(tensor.is_cpu for tensors in shards.values() for tensor in tensors.values())
    with ThreadPoolExecutor(len(files) if on_cpu else 1) as threads:  # from a GPU, each file is copied whole to RAM
        return dict(zip((file.name for file in files), threads.map(_write_file, files, shards.values()), strict=True))


def _write_file(file: Path, tensors: Mapping[str, Tensor]) -> str:
    """Returns its checksum, which is computed while the disk writes."""
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, file)
    with ThreadPoolExecutor(1) as thread:
        checksum = thread.submit(_checksum, file)
        sync(file)  # only this machine can flush what it wrote to a shared disk
        return checksum.result()


def verify(folder: Path, kinds: Sequence[str] = (WEIGHTS, OPTIMIZER)) -> None:
    """Raises DamagedCheckpointError, unless these tensor files and the position are as they were written."""
    tensor_files = [file for kind in kinds for file in _files(folder, kind)]
    files = [*tensor_files, folder / POSITION]
    for file in files:
        if not os.path.isfile(file):  # noqa: PTH113 (Path's own raises if the folder cannot be read)
            raise DamagedCheckpointError(file, "is missing or cannot be read")
    if not any((folder / name).exists() for name in (CHECKSUMS, CHECKPOINT_ROW)):  # rollwise 0.1 wrote neither
        for file in tensor_files:
            _require_plausible(file)
        return
    expected = _read_json(folder / CHECKSUMS, Checksums)
    for name, checksum in _checksums(files).items():
        if checksum != expected.get(name):
            raise DamagedCheckpointError(folder / name, "does not match its checksum")


def read_position(folder: Path) -> Position:
    position: Position = _read_json(folder / POSITION, Position)
    if folder.name != f"step-{position.step}":
        raise DamagedCheckpointError(folder / POSITION, f"is that of step {position.step}")
    return position


def _read_json(file: Path, kind: Any) -> Any:
    try:
        return TypeAdapter(kind).validate_json(file.read_bytes())
    except (OSError, ValueError) as error:
        raise DamagedCheckpointError(file, "cannot be read") from error


def _checksums(files: list[Path]) -> Checksums:
    with ThreadPoolExecutor(8) as threads:
        return dict(zip((file.name for file in files), threads.map(_checksum, files), strict=True))


def _checksum(file: Path) -> str:
    try:
        with file.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError as error:
        raise DamagedCheckpointError(file, f"cannot be read ({error.strerror})") from error


def _is_finite(tensor: Tensor) -> bool:
    """Checks only the minimum and the maximum, which needs no temporary of the tensor's size."""
    return not tensor.numel() or bool(torch.stack(list(tensor.aminmax())).isfinite().all())


def _require_plausible(file: Path) -> None:
    """With no checksum, damage shows only as values that training never writes."""
    try:
        with safe_open(file, "pt") as stored:
            for name in stored.keys():  # noqa: SIM118 (it is not a dict)
                tensor = stored.get_tensor(name)
                if not _is_finite(tensor) or (name.endswith(":square") and (tensor < 0).any()):
                    raise DamagedCheckpointError(file, f"holds an impossible value in {name}")
    except (OSError, SafetensorError) as error:
        raise DamagedCheckpointError(file, f"cannot be read ({error})") from error


def load_into(tensors: Mapping[str, Tensor], folder: Path, kind: str) -> None:
    with ExitStack() as stack:
        parts = []
        for file in _files(folder, kind):
            try:
                parts.append(stack.enter_context(safe_open(file, "pt")))
            except (OSError, SafetensorError) as error:
                raise DamagedCheckpointError(file, f"cannot be read ({error})") from error
            if adapts_experts(parts[-1].keys()) and not adapts_experts(tensors):
                raise InputError(
                    f"{folder} has adapters on experts, which are not sent to vLLM. Set sampling.engine=native."
                )
            names = stored_names(tensors.keys(), set(parts[-1].keys()))
            if names is None or parts[-1].keys() != parts[0].keys():
                raise DamagedCheckpointError(file, "holds other tensors than this model has")
        assert names is not None
        for name, stored in names.items():
            if not _fill(tensors[name], [part.get_slice(stored) for part in parts]):
                raise DamagedCheckpointError(file, f"holds a {name} of another shape than this model has")


def _fill(tensor: Tensor, slices: Sequence[Any]) -> bool:
    """Reads only the rows that this rank holds. Returns False if the slices do not make up the tensor."""
    own, shapes = local_shard(tensor), [tuple(each.get_shape()) for each in slices]
    if any(len(shape) != tensor.ndim or shape[1:] != tensor.shape[1:] for shape in shapes):
        return False
    if not tensor.ndim:  # a scalar is the same in every rank's file
        own.copy_(slices[0][...])
        return True
    if sum(shape[0] for shape in shapes) != len(tensor):
        return False
    start = -_first_row(tensor)  # where the slice begins, relative to this rank's first row
    for piece, (rows, *_) in zip(slices, shapes, strict=True):
        low, high = max(start, 0), min(start + rows, len(own))
        if low < high:
            own[low:high].copy_(piece[low - start : high - start])
        start += rows
    return True


def _first_row(tensor: Tensor) -> int:
    if not isinstance(tensor, DTensor):
        return 0
    mesh = tensor.device_mesh
    return mesh.get_local_rank() * -(-len(tensor) // mesh.size())  # as torch.chunk divides


def _file(folder: Path, kind: str, rank: int, ranks: int) -> Path:
    return folder / (f"{kind}.safetensors" if ranks == 1 else f"{kind}-{rank + 1}-of-{ranks}.safetensors")


def _files(folder: Path, kind: str) -> list[Path]:
    counts = [file.stem.rpartition("-")[2] for file in folder.glob("*-of-*.safetensors")]
    ranks = max(map(int, filter(str.isdecimal, counts)), default=1)
    return [_file(folder, kind, rank, ranks) for rank in range(ranks)]
