"""Linear layers with frozen weights, for inference."""

from collections.abc import Callable

import torch
from torch import Tensor

from rollwise.kernels.cpu.library import has_c_kernels
from rollwise.kernels.cpu.linear import PrepackedLinear

DECODE_BATCH_SIZE = 32

LinearFn = Callable[[Tensor], Tensor]


def plain_linear(weight: Tensor, bias: Tensor | None) -> LinearFn:
    return lambda rows: torch.nn.functional.linear(rows, weight, bias)


def prepacked_linear(weight: Tensor, bias: Tensor | None) -> LinearFn:
    """Repacks the weight for our C kernel or oneDNN's, which is far quicker for a small decode batch."""
    if weight.dtype == torch.float32 and has_c_kernels(weight):
        layer = PrepackedLinear(weight.shape[0], weight.shape[1], bias)
        layer.load(weight)
        return layer
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, DECODE_BATCH_SIZE)
    return lambda rows: torch.ops.mkldnn._linear_pointwise(rows, packed, bias, "none", [], "")
