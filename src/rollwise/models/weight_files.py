"""Writes weights as files for other programs: an inference server, or peft."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from rollwise.kernels.stochastic_rounding import stochastic_round
from rollwise.models.loading import Model
from rollwise.models.lora import Adapter
from rollwise.models.saved_adapter import QUANTIZATION, WEIGHTS_FILE, saved_name

SHARD_BYTES = 2**30

NamedTensors = Iterable[tuple[str, Tensor]]


def write_model(folder: Path, tensors: NamedTensors, model: Model, dtype: torch.dtype) -> None:
    """Writes safetensors, holding one shard in memory at a time. `model` only supplies the checkpoint's names.

    `tensors` must include a tied LM head under its own name, or vLLM on a CPU keeps using the old one.
    """
    folder.mkdir(parents=True, exist_ok=True)
    for index, shard in enumerate(_shards(tensors, dtype)):
        # For example, MoE experts are fused in memory, but separate in a checkpoint.
        named = {name: weight.contiguous() for name, weight in revert_weight_conversion(model, shard).items()}
        _save(named, folder / f"model-{index:05d}.safetensors")
        named.clear()
        shard.clear()


def write_adapter(
    folder: Path,
    tensors: NamedTensors,
    adapter: Adapter,
    dtype: torch.dtype = torch.float32,
    quantization: str | None = None,
) -> None:
    """Writes peft's format. `tensors` are named as in `Policy.trained`. `quantization` is the base's."""
    adapter.peft_config["default"].save_pretrained(folder)
    named = {saved_name(name): stochastic_round(weight, dtype).cpu().contiguous() for name, weight in tensors}
    _save(named, folder / WEIGHTS_FILE, **({QUANTIZATION: quantization} if quantization else {}))


def _shards(tensors: NamedTensors, dtype: torch.dtype) -> Iterator[dict[str, Tensor]]:
    """Never splits a decoder layer, since several of its weights may become one tensor in the checkpoint."""
    shard: dict[str, Tensor] = {}
    for _, block in groupby(tensors, lambda named: re.findall(r"^.*?\.\d+\.", named[0]) or named[0]):
        for name, weight in block:
            shard[name] = stochastic_round(weight, dtype).to("cpu", copy=True)  # safetensors refuses shared storage
        if sum(weight.nbytes for weight in shard.values()) >= SHARD_BYTES:
            yield shard
            shard = {}
    if shard:
        yield shard


def _save(tensors: dict[str, Tensor], path: Path, **metadata: str) -> None:
    save_file(tensors, path, metadata={"format": "pt"} | metadata)
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors sets 0600, but a server may run as another user
