"""The sampler's own frozen copy of the model."""

from collections.abc import Iterable

import torch
from torch import Tensor

from rollwise.model.kernels import DTYPES, Kernels, PrepackedLinear
from rollwise.model.network import Network


class Replica:
    """Made before any adapter is added, so that LoRA samples at the speed of merged weights."""

    def __init__(self, source: Network, kernels: Kernels) -> None:
        self.network = source.frozen_copy(DTYPES[kernels.dtype])
        model = self.network.model
        self.prepacked: dict[str, PrepackedLinear] = {}
        if kernels.prepacked and source.fast:
            for name in [name for name, layer in model.named_modules() if type(layer) is torch.nn.Linear]:
                layer = model.get_submodule(name)
                self.prepacked[f"{name}.weight"] = PrepackedLinear(layer.weight, layer.bias)
                model.set_submodule(name, self.prepacked[f"{name}.weight"])
        self.weights = dict(model.named_parameters(remove_duplicate=False))

    @torch.no_grad()
    def load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        for name, weight in weights:
            if name in self.prepacked:
                self.prepacked[name].load(weight)
            else:
                self.weights[name].copy_(weight)
