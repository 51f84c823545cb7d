"""Stochastic rounding of FSDP's shards, with the noise that their elements have in the whole weight."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rollwise.distributed.collectives import CollectiveCounter, CountedAllGather
from rollwise.distributed.fsdp_compat import param_groups
from rollwise.kernels.stochastic_rounding import stochastic_round
from rollwise.learner.data_parallel import local_shard


def round_shard(weight: Any, dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
    """This rank's part of `stochastic_round` of the whole DTensor."""
    mesh = weight.device_mesh
    return stochastic_round(local_shard(weight), dtype, mesh.get_local_rank() * -(-len(weight) // mesh.size()), out)


class RoundingAllGather(CountedAllGather):
    """FSDP casts the shards to the nearest bfloat16 as it fills its send buffer. This writes over that cast."""

    def __init__(self, collectives: CollectiveCounter, unit: Any) -> None:
        super().__init__(collectives)
        # FSDP has no public list of a unit's weights in the buffer's order.
        groups = param_groups(unit._get_fsdp_state())
        self.params: Sequence[Any] = [param for group in groups for param in group.fsdp_params]

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, *arguments: Any, **keywords: Any) -> Any:
        slots = input_tensor.detach().split([math.prod(param.padded_sharded_param_size) for param in self.params])
        for param, slot in zip(self.params, slots, strict=True):
            if param.sharded_param.dtype != slot.dtype:
                unpadded = slot[: param.sharded_size.numel()].view(param.sharded_size)
                round_shard(param.sharded_param, slot.dtype, unpadded)
        return super().__call__(output_tensor, input_tensor, *arguments, **keywords)
