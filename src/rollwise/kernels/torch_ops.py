"""The operations of fused_ops.py in plain torch: the fallback, and what the Triton kernels are checked against."""

import torch
from torch import Tensor
from torch.nn.functional import silu


def rms_norm(rows: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    return torch.nn.functional.rms_norm(rows.float(), weight.shape, weight.float(), eps).to(dtype)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return silu(gate) * up


def apply_rope(rows: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    heads = rows.unflatten(1, (-1, cos.shape[1]))
    first, second = heads.chunk(2, -1)
    rotated: Tensor = (heads * cos[:, None]).addcmul_(torch.cat([-second, first], -1), sin[:, None])
    return rotated.to(rows.dtype).flatten(1)
