"""The LM head's matmuls. On a CPU its backward pass skips the tokens of negligible probability."""

import torch
from torch import Tensor

from rollwise.kernels.cpu import matmul as c_matmul
from rollwise.kernels.matmul import matmul
from rollwise.kernels.projections import accumulate_grad_mm

# The most that a row's skipped entries can add up to, as a share of the largest entry. With this, SmolLM2's gradient
# changes by less than it does when float32 sums are made in another order.
MAX_SKIPPED = 2.0**-16


def head_forward(states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Float32 logits [rows, vocab]. `weight` [vocab, hidden] is an `operand` for the dtype of `states`."""
    if bias is not None and weight.dtype == states.dtype:  # the sum is then rounded only once, as in the sampler
        return torch.nn.functional.linear(states, weight, bias).float()
    logits = matmul(states, weight.T).float()
    return logits if bias is None else logits.add_(bias)


def head_backward(d_logits: Tensor, states: Tensor, weight: Tensor, trained: Tensor | None) -> Tensor:
    """Returns the gradient w.r.t. `states` [rows, hidden], and adds the head's to `trained.grad`.

    `d_logits` is [rows, vocab], in the dtype of the matmuls.
    """
    states, threshold = states.to(d_logits.dtype).contiguous(), None
    if d_logits.dtype == torch.float32 and c_matmul.fits_sparse_matmul(weight):
        threshold = c_matmul.negligible_below(d_logits, MAX_SKIPPED / len(weight))
    if threshold is None:
        if trained is not None:
            accumulate_grad_mm(trained, d_logits.T, states)
        return matmul(d_logits, weight)
    if trained is not None:
        if trained.grad is None:
            trained.grad = torch.zeros_like(trained)
        c_matmul.sparse_matmul(d_logits.T, states, trained.grad, threshold)
    return c_matmul.sparse_matmul(d_logits, weight, torch.zeros_like(states), threshold)
