"""RMSNorm, SwiGLU, RoPE and softmax: C or Triton kernels where available, and PyTorch otherwise."""

import torch
from torch import Tensor

from rollwise.kernels import torch_ops
from rollwise.kernels.cpu import fused_ops as c_ops
from rollwise.kernels.cpu import logits as c_logits
from rollwise.kernels.cpu.library import has_c_kernels
from rollwise.kernels.cuda import fused_ops as triton_ops


def rms_norm(rows: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    """Normalises `rows` [tokens, width] in float32, and returns them in `dtype`."""
    if has_c_kernels(rows):
        out: Tensor = (c_ops.RMSNorm.apply if torch.is_grad_enabled() else c_ops.rms_norm)(rows, weight, eps, dtype)
    elif triton_ops.RMSNorm.works(rows, weight, dtype):
        out = triton_ops.RMSNorm.apply(rows, weight, eps, dtype)
    else:
        out = torch_ops.rms_norm(rows, weight, eps, dtype)
    return out


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`, each [tokens, intermediate]."""
    if has_c_kernels(gate):
        out: Tensor = (c_ops.SwiGLU.apply if torch.is_grad_enabled() else c_ops.swiglu)(gate, up)
    elif triton_ops.SwiGLU.works(gate, up):
        out = triton_ops.SwiGLU.apply(gate, up)
    else:
        out = torch_ops.swiglu(gate, up)
    return out


def apply_rope(rows: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary embedding of `rows` [tokens, heads * head_dim], with `cos` and `sin` [tokens, head_dim].

    The result has the dtype that attention uses: float32 with the C kernels, and that of `rows` otherwise.
    """
    if has_c_kernels(rows):
        out: Tensor = (c_ops.RoPE.apply if torch.is_grad_enabled() else c_ops.apply_rope)(rows, cos, sin)
    elif triton_ops.RoPE.works(rows, cos):
        out = triton_ops.RoPE.apply(rows, cos, sin)
    else:
        out = torch_ops.apply_rope(rows, cos, sin)
    return out


def softmax_(logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """In-place softmax of float32 logits [rows, vocab].

    Returns the maximum logit, logsumexp(logits - maximum) and the entropy, each [rows].
    """
    if has_c_kernels(logits):
        max_logit, shifted_lse, entropy = c_logits.softmax_(logits)
        return max_logit, shifted_lse, entropy
    max_logit, logprobs = logits.amax(-1), logits.log_softmax(-1)
    shifted_lse = -logprobs.amax(-1)
    entropy = -logprobs.mul_(torch.exp(logprobs, out=logits)).nansum(-1)  # a logit of -inf adds nothing
    return max_logit, shifted_lse, entropy
