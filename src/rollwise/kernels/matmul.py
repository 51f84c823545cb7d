"""The learner's matmuls: the C kernel on CPUs where it is quicker, and torch's otherwise."""

import torch
from torch import Tensor

from rollwise.kernels.cpu import matmul as c_matmul
from rollwise.kernels.cpu_memory import empty_temporary
from rollwise.kernels.nf4 import is_quantized
from rollwise.kernels.stochastic_rounding import cast_weight

MIN_C_SIZE = 64  # with a smaller dimension, such as LoRA's rank, packing the operands costs more than it gains


def operand(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """`cast_weight` for a matmul in `dtype`. The C kernel reads frozen bfloat16 weights as they are."""
    if weight.dtype == torch.bfloat16 and not is_quantized(weight) and _uses_c_kernel(dtype, weight):
        return weight
    return cast_weight(weight, dtype)


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """Has no gradient. `right` has the dtype of `left`, or comes from `operand`."""
    out = empty_temporary((len(left), right.shape[1]), left.dtype, left.device)
    if _uses_c_kernel(left.dtype, right):
        return c_matmul.matmul(left, right, out)
    return torch.mm(left, right, out=out)


def add_matmul_(out: Tensor, left: Tensor, right: Tensor) -> Tensor:
    if _uses_c_kernel(left.dtype, right) and out.is_contiguous():
        return c_matmul.matmul(left, right, out, accumulate=True)
    return out.addmm_(left, right.to(left.dtype))


def _uses_c_kernel(dtype: torch.dtype, right: Tensor) -> bool:
    return dtype == torch.float32 and min(right.shape) >= MIN_C_SIZE and c_matmul.is_quicker(right)
