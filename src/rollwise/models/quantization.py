"""Puts the layers of a loaded model into 4 bits, for QLoRA."""

from collections.abc import Callable, Iterator
from functools import partial, update_wrapper
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from rollwise.errors import InputError
from rollwise.extras import install_advice
from rollwise.kernels import nf4
from rollwise.kernels.projections import TrainableProjection
from rollwise.models.blocks import experts


def quantizable(layers: list[torch.nn.Module], with_experts: bool) -> Iterator[tuple[Any, list[str]]]:
    """Each module that has such weights, with their names. Embeddings, the head, routers and norms stay whole."""
    for name, module in (each for layer in layers for each in layer.named_modules()):
        if type(module) is torch.nn.Linear and ".lora_" not in name:
            yield module, ["weight"]
        elif with_experts and all(each in module._parameters for each in experts.WEIGHTS):
            yield module, list(experts.WEIGHTS)


def require_bitsandbytes() -> None:
    if find_spec("bitsandbytes") is None:
        raise InputError(f"model.quantization=nf4 needs bitsandbytes. {install_advice('nf4')}")


def quantize(
    model: Any, layers: list[torch.nn.Module], with_experts: bool, dtype: torch.dtype, device: torch.device
) -> None:
    """Moves the model to `device` one weight at a time, so that it is never there whole."""
    for module, names in quantizable(layers, with_experts):
        for name in names:
            nf4.quantize_(getattr(module, name), dtype, device)
        if names == ["weight"]:
            module.forward = partial(_linear_forward, module)
        else:
            module.forward = update_wrapper(
                partial(_dequantized_forward, module, names, module.forward), module.forward
            )
    for weight in model.parameters():
        if not nf4.is_quantized(weight):
            weight.data = weight.to(device)
    for buffer in model.buffers():
        buffer.data = buffer.to(device)


@torch.no_grad()
def require_usable(network: Any, name: str) -> None:
    """A model's own layers may read a weight without calling its module, and then get the NaN that stands for it."""
    dims = {weight.ndim for weight in network.model.parameters() if nf4.is_quantized(weight)}
    # The fast path has passed the start-up check, which a NaN fails. Only fused layers can train quantised experts.
    is_finite = network.fast or network.model(input_ids=network.long_tensor([[0, 0]])).logits.isfinite().all()
    if not (network.fused or (dims == {2} and is_finite)):
        raise InputError(f"model.quantization: the layers of {name} cannot run in 4 bits. Set it to null.")


def dequantize(model: Any) -> None:
    """Leaves an ordinary model that computes the same function."""
    for module in model.modules():
        if weights := [weight for weight in module.parameters(recurse=False) if nf4.is_quantized(weight)]:
            del module.forward
            for weight in weights:
                nf4.restore_(weight)


def _linear_forward(linear: torch.nn.Linear, rows: Tensor) -> Tensor:
    """For models without fused layers. The backward pass dequantises again, so no whole weight is saved."""
    dtype = None if torch.is_autocast_enabled(rows.device.type) else rows.dtype
    project = TrainableProjection(torch.nn.ModuleDict({"linear": linear}), ("linear",), dtype)
    return project(Tensor.to, rows.flatten(0, -2))[0].view(*rows.shape[:-1], -1)


def _dequantized_forward(
    module: Any, names: list[str], forward: Callable[..., Any], /, *arguments: Any, **keywords: Any
) -> Any:
    """transformers' own experts, which only the start-up check runs, in float32."""
    stored = {name: module._parameters[name] for name in names}
    try:
        module._parameters.update({name: nf4.dequantize(weight, torch.float32) for name, weight in stored.items()})
        return forward(*arguments, **keywords)
    finally:
        module._parameters.update(stored)
