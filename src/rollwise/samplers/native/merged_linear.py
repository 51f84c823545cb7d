"""The sampler's linear layers."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rollwise.kernels.cpu.library import has_c_kernels
from rollwise.kernels.cpu.linear import PrepackedLinear
from rollwise.kernels.cpu_memory import empty_temporary
from rollwise.kernels.frozen_linear import LinearFn, plain_linear, prepacked_linear
from rollwise.kernels.projections import InputFn
from rollwise.kernels.stochastic_rounding import cast_weight, stochastic_round
from rollwise.models.compute_config import DTYPES, ComputeConfig


class MergedLinear(torch.nn.Module):
    """Frozen linear layers that share an input, such as q, k and v, merged into one matmul."""

    def __init__(self, parts: Sequence[torch.nn.Linear], compute: ComputeConfig) -> None:
        super().__init__()
        self.dtype, self.device = DTYPES[compute.dtype], parts[0].weight.device
        self.uses_c_kernel = compute.prepacked and self.dtype == torch.float32 and has_c_kernels(parts[0].weight)
        self.make_linear = prepacked_linear if compute.prepacked else plain_linear
        self.sizes, self.inputs = [part.out_features for part in parts], parts[0].in_features
        biases = [stochastic_round(part.bias, self.dtype) for part in parts if part.bias is not None]
        self.bias = torch.cat(biases) if biases else None
        self.release()
        for index, part in enumerate(parts):
            self.load(index, part.weight)

    def release(self) -> None:
        self.linear_fn: LinearFn | None = None
        self.merged: Tensor | None = None
        self.missing = set(range(len(self.sizes)))

    def load(self, index: int, weight: Tensor) -> None:
        """Loads the weight of one part. The layer is usable again once all parts are loaded."""
        if self.uses_c_kernel:  # in place, as fresh memory would take longer than the packing
            if not isinstance(self.linear_fn, PrepackedLinear):
                self.linear_fn = PrepackedLinear(sum(self.sizes), self.inputs, self.bias)
            self.linear_fn.load(cast_weight(weight.detach(), self.dtype), sum(self.sizes[:index]))
            self.missing.discard(index)
            return
        if self.merged is None:
            self.release()
            if self.make_linear is prepacked_linear and len(self.sizes) == 1:  # prepacking copies the weight anyway
                self.linear_fn = prepacked_linear(cast_weight(weight.detach(), self.dtype), self.bias)
                self.missing.clear()
                return
            self.merged = empty_temporary((sum(self.sizes), self.inputs), self.dtype, self.device)
        stochastic_round(weight, self.dtype, out=self.merged.split(self.sizes)[index])
        self.missing.discard(index)
        if not self.missing:
            self.linear_fn, self.merged = self.make_linear(self.merged, self.bias), None

    @property
    def prepacked(self) -> PrepackedLinear:
        """Only with `uses_c_kernel`."""
        assert isinstance(self.linear_fn, PrepackedLinear) and not self.missing, (
            "the sampler is waiting for new weights"
        )
        return self.linear_fn

    def forward(self, rows: Tensor) -> Tensor:
        """From [tokens, in_features] to [tokens, all the parts' out_features]."""
        assert self.linear_fn is not None and not self.missing, "the sampler is waiting for new weights"
        return self.linear_fn(rows.to(self.dtype))

    def project(self, input_fn: InputFn, *inputs: Tensor) -> Sequence[Tensor]:
        out = self.forward(input_fn(*inputs, self.dtype))
        return (out,) if len(self.sizes) == 1 else out.split_with_sizes(self.sizes, 1)
