"""Data parallelism with FSDP2: each rank holds a slice of dim 0 of every weight."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import is_dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from rollwise.config.schema import Config, ModelSettings
from rollwise.distributed.collectives import CollectiveCounter, CountedAllGather, CountedReduceScatter
from rollwise.distributed.fsdp_compat import reduce_unused_params, reset_iter_state
from rollwise.distributed.shard_rounding import RoundingAllGather
from rollwise.learner.data_parallel import DataParallelGroup, Value
from rollwise.learner.reference import Reference
from rollwise.models.compute_config import DTYPES, ComputeConfig
from rollwise.models.fast_path import Fallback
from rollwise.models.lazy_model import LazyModel
from rollwise.models.loading import Model
from rollwise.models.network import Network
from rollwise.models.policy import Policy


class _Root(torch.nn.Module):
    """Keeps the embedding and the head gathered during `work`, as the learner uses them outside `model.forward`."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], Value]) -> tuple[Value, list[object]]:
        # A hook on the outputs gathers the weights for the backward pass, and torch 2.11 finds none in a dataclass.
        result = work()
        return result, list(vars(result).values()) if is_dataclass(result) else []


class FsdpGroup(DataParallelGroup):
    def __init__(self, config: Config, compute: ComputeConfig) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.config, self.dtype, self.device = config, DTYPES[compute.dtype], torch.device(compute.device)
        self.mesh = init_device_mesh(self.device.type, (self.size,))
        self.collectives = CollectiveCounter()
        self.roots: dict[Network, Any] = {}
        self.entered: set[Any] = set()  # the roots of this micro-batch's passes
        self.trained: list[Tensor] = []

    def load_policy(self) -> tuple[Policy, Fallback | None]:
        """Also returns why the model cannot take the fast path, if it cannot."""
        settings = self.config.model
        lazy_model = LazyModel(settings, self.dtype if settings.lora else torch.float32, self.device)
        policy = Policy.of(lazy_model.network, self.config)
        self._shard(lazy_model)
        shards = dict(policy.network.model.named_parameters())
        policy.trained = {name: shards[name] for name in policy.trained}
        self.trained = list(policy.trained.values())
        return policy, lazy_model.fallback

    def reference_of(self, policy: Policy, dtype: torch.dtype) -> Reference:
        if policy.adapter is not None:
            return super().reference_of(policy, dtype)
        return Reference(self.load_frozen(self.config.model, torch.float32, self.device), nullcontext)

    def load_frozen(self, settings: ModelSettings, dtype: torch.dtype, device: torch.device) -> Network:
        lazy_model = LazyModel(settings, dtype, device)
        lazy_model.network.model.requires_grad_(False)
        self._shard(lazy_model)
        return lazy_model.network

    def all_gather(self, value: Value) -> list[Value]:
        values = [value] * self.size
        dist.all_gather_object(values, value)
        return values

    def with_weights(self, network: Network, work: Callable[[], Value]) -> Value:
        self.entered.add(root := self.roots[network])
        result: Value = root(work)[0]
        return result

    def in_lockstep(self, work: Callable[[], object], idle: Callable[[], object]) -> None:
        self.entered.clear()
        self.collectives.begin(again=False)
        failed = False
        try:
            work()
        except torch.OutOfMemoryError:
            failed = True  # the failed pass's memory is freed only once the handler has ended
        if failed:
            self._finish_collectives(idle)
        if any(self.all_gather(failed)):
            raise torch.OutOfMemoryError

    def _finish_collectives(self, idle: Callable[[], object]) -> None:
        for root in self.entered:
            reset_iter_state(root)
        for weight in self.trained:  # the reference's pass may have stopped with the adapter frozen
            weight.requires_grad_()
        self.collectives.begin(again=True)
        try:
            idle()
        except torch.OutOfMemoryError as error:  # the others are still waiting, so this must not be tried again
            raise MemoryError from error

    def _shard(self, lazy_model: LazyModel) -> None:
        def shard(module: torch.nn.Module, param_dtype: torch.dtype | None) -> Any:
            precision = MixedPrecisionPolicy(param_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
            unit = fully_shard(module, mesh=self.mesh, mp_policy=precision, reshard_after_forward=True)
            # Each rank's loss is already its share of the whole step's, so gradients are added and not averaged.
            unit.set_gradient_divide_factor(1)
            unit.set_force_sum_reduction_for_comms(True)
            reduce_unused_params(unit)  # another rank's tokens may use an expert
            rounds = param_dtype == torch.bfloat16
            unit.set_custom_all_gather(
                RoundingAllGather(self.collectives, unit) if rounds else CountedAllGather(self.collectives)
            )
            unit.set_custom_reduce_scatter(CountedReduceScatter(self.collectives))
            return unit

        # torch's CPU norms do not take bfloat16 weights with float32 input.
        narrow = self.dtype if lazy_model.network.fused or self.device.type != "cpu" else None
        for layer in lazy_model.materialized_layers():
            shard(layer, narrow)
        # The gradients of the embedding and the head are sums of many parts, so they stay in float32.
        self.roots[lazy_model.network] = shard(_Root(lazy_model.network.model), None)
