"""The sampler's model: a frozen copy of its own, or a view of the learner's."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from rollwise.kernels.cpu_memory import trim_heap
from rollwise.kernels.projections import TrainableProjection
from rollwise.kernels.stochastic_rounding import stochastic_round
from rollwise.models.blocks.block import Block
from rollwise.models.compute_config import DTYPES, ComputeConfig
from rollwise.models.network import Network
from rollwise.models.policy import Policy
from rollwise.models.weights import LocalWeights, Weights
from rollwise.samplers.native.c_layers import CLayers
from rollwise.samplers.native.merged_linear import MergedLinear


class InferenceModel:
    """Built before any adapter is added. With LoRA it loads merged weights, so sampling is no slower."""

    def __init__(self, source: Network, compute: ComputeConfig) -> None:
        self.network, self.compute, self.dtype = source.frozen_view(), compute, DTYPES[compute.dtype]
        model = self.network.model
        self.linears: list[MergedLinear] = []
        self.loaders: dict[str, Callable[[Tensor], object]] = {}
        names = {module: name for name, module in model.named_modules()}
        linears = {block: self._freeze_projections(block, names) for block in self.network.blocks}
        if source.fused and (layers := CLayers.of(model.get_decoder(), linears)):
            model.get_decoder().run_layers = layers
        if source.fast and compute.prepacked:
            encoder = self.network.image_encoder
            tower = set(encoder.tower.modules()) if encoder else set()
            for name, layer in list(model.named_modules()):
                if type(layer) is torch.nn.Linear and layer not in tower:
                    self._merge_linears([name])
        self._share_tied_weights(source)
        self.network.copy_weights_as(self.dtype)
        own = set(self.network.own_weights())
        for name, weight in model.named_parameters(remove_duplicate=False):
            self.loaders[name] = partial(_load_parameter, weight, weight.shape, self.dtype) if weight in own else _skip
        trim_heap()

    def _freeze_projections(self, block: Block, names: dict[torch.nn.Module, str]) -> list[MergedLinear]:
        linears = []
        for role, projection in block.projections.items():
            if isinstance(projection, TrainableProjection):
                linears.append(self._merge_linears([names[each] for each in projection.layers]))
                block.projections[role] = linears[-1].project
            else:
                block.projections[role] = replace(projection, dtype=self.dtype)
        return linears

    def _merge_linears(self, names: list[str]) -> MergedLinear:
        model = self.network.model
        parts = [model.get_submodule(name) for name in names]
        self.linears.append(linear := MergedLinear(parts, self.compute))
        for index, name in enumerate(names):
            self.loaders[f"{name}.weight"] = partial(linear.load, index)
            if linear.bias is not None:
                bias = linear.bias.split(linear.sizes)[index]
                self.loaders[f"{name}.bias"] = partial(stochastic_round, dtype=linear.dtype, out=bias)
            model.set_submodule(name, linear)
        return linear

    def _share_tied_weights(self, source: Network) -> None:
        """Prepacking the LM head would untie it from the embedding. Look embeddings up in the packed head instead."""
        model = self.network.model
        head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
        tied = (
            source.fused and source.model.get_output_embeddings().weight is source.model.get_input_embeddings().weight
        )
        if tied and isinstance(head, MergedLinear) and head.uses_c_kernel:
            name = next(name for name, weight in model.named_parameters() if weight is embedding.weight)
            self.loaders[name] = _skip
            embedding.forward = lambda tokens: head.prepacked.weight_rows(tokens)
            del embedding.weight

    def release(self) -> None:
        """Frees the weights. `update` must then be given all of them."""
        for linear in self.linears:
            linear.release()
        for weight in self.network.own_weights():
            weight.data = weight.new_empty(0)
        trim_heap()

    @torch.no_grad()
    def update(self, weights: Weights) -> None:
        for name, weight in weights.tensors():
            self.loaders[name](weight)
        if (encoder := self.network.image_encoder) and encoder.is_trained:
            encoder.clear()


class SharedModel:
    """Reads the learner's own frozen weights, and applies a copy of its adapter. It is slower than merged weights."""

    def __init__(self, policy: Policy, compute: ComputeConfig) -> None:
        self.network, self.dtype = policy.network.frozen_view(), DTYPES[compute.dtype]
        own = set(self.network.own_weights())
        weights = self.network.model.named_parameters()
        self.adapter = {name: weight for name, weight in weights if name in policy.trained and weight in own}
        for weight in self.adapter.values():
            weight.data = stochastic_round(weight, self.dtype).clone()
        for block in self.network.blocks:
            block.projections.update(
                {role: replace(each, dtype=self.dtype) for role, each in block.projections.items()}
            )

    def release(self) -> None:
        """It holds nothing worth freeing."""

    def update(self, weights: Weights) -> None:
        assert isinstance(weights, LocalWeights)
        for name, weight in weights.adapter():
            if name in self.adapter:
                stochastic_round(weight, self.dtype, out=self.adapter[name].data)


def _skip(_: Tensor) -> None:
    """For a weight that the sampler has no copy of."""


def _load_parameter(weight: Tensor, shape: torch.Size, dtype: torch.dtype, new: Tensor) -> None:
    if weight.shape != shape:
        weight.data = weight.new_empty(shape)
    stochastic_round(new, dtype, out=weight.data)
