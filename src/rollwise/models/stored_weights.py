"""What a model's safetensors files hold, found from their headers alone."""

import json

import torch
from safetensors import safe_open
from transformers.utils.hub import cached_file

from rollwise.config.schema import ModelSettings
from rollwise.models.sources import Location, find_source, reading

INDEX_FILE, SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"


def tensor_names(weights: Location) -> list[str]:
    """Empty if only downloading the weights would tell."""
    with reading(weights.name, "weights"):
        if (files := _index(weights)) or not (weights.is_local and (file := weights.file(SINGLE_FILE))):
            return list(files)
        with safe_open(file, "pt") as stored:
            return list(stored.keys())


def stored_dtype(settings: ModelSettings, min_dims: int = 0) -> torch.dtype:
    """The 16-bit dtype of all weights with `min_dims` or more dimensions, or else float32, which loses nothing."""
    if (found := find_source(settings)).merged:
        return torch.float32
    weights, kinds = found.weights, set()
    with reading(weights.name, "weights"):
        for name in set(_index(weights).values()) or {SINGLE_FILE}:
            file = cached_file(
                weights.name, name, revision=weights.revision, _raise_exceptions_for_missing_entries=False
            )
            if file:
                with safe_open(file, "pt") as stored:
                    tensors = map(stored.get_slice, stored.keys())
                    kinds |= {each.get_dtype() for each in tensors if len(each.get_shape()) >= min_dims}
    floats = "+".join(kind for kind in kinds if "F" in kind)
    return {"BF16": torch.bfloat16, "F16": torch.float16}.get(floats, torch.float32)


def _index(weights: Location) -> dict[str, str]:
    """Each tensor's file. Empty for a model in one file."""
    return dict(json.loads(index.read_bytes())["weight_map"]) if (index := weights.file(INDEX_FILE)) else {}
