"""The backward pass of the LM head, which on a CPU skips the tokens of negligible probability."""

import torch
from torch import Tensor

from rollwise.kernels.cpu import matmul as c_matmul
from rollwise.kernels.matmul import matmul
from rollwise.kernels.projections import accumulate_grad_mm

# The most that a row's skipped entries can add up to, as a share of the largest entry. They come to about a tenth of
# that, which is less than the error that float32 leaves in the logits.
MAX_SKIPPED = 2.0**-14


def head_backward(d_logits: Tensor, states: Tensor, weight: Tensor, trained: Tensor | None) -> Tensor:
    """Returns the gradient w.r.t. `states` [rows, hidden], and adds the head's to `trained.grad`.

    `d_logits` is [rows, vocab], in the dtype of the matmuls. `weight` [vocab, hidden] is an `operand` for it.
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
