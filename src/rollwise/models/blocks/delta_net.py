"""Gated DeltaNet, the linear attention of Qwen3-Next and Qwen3.5."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from rollwise.kernels.delta_rule import DeltaInputs, fla_problem
from rollwise.kernels.fused_ops import rms_norm, swiglu
from rollwise.kernels.projections import TrainableProjection
from rollwise.kernels.recurrence import Recurrence
from rollwise.kernels.stochastic_rounding import rounded_under_autocast
from rollwise.models.blocks.block import Block, Footprint, ForwardPass, Norm

L2_EPS = 1e-6


class GatedDeltaNet(Block):
    """All that lies between its two projections is computed again in the backward pass, so no state is saved."""

    input_layers: tuple[str, ...] = ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")

    def __init__(self, module: Any, norm: Norm) -> None:
        self.module, self.norm = module, norm
        self.projections = {
            "input": TrainableProjection(module, self.input_layers),
            "output": TrainableProjection(module, ("out_proj",)),
        }

    def __call__(self, hidden: Tensor, inputs: ForwardPass) -> Tensor:
        module = self.module
        assert inputs.recur is not None
        projected = self.projections["input"](self.norm, hidden, self.norm.weight())
        weights = map(rounded_under_autocast, (module.conv1d.weight, module.A_log, module.dt_bias, module.norm.weight))
        out: Tensor = self.projections["output"](partial(self._mix, inputs.recur), *weights, *projected)[0]
        return out

    def separate(self, projected: Sequence[Tensor]) -> Sequence[Tensor]:
        """The queries, keys and values together; the output gate; and the inputs of beta and of the decay."""
        return projected

    def _mix(
        self, recur: Recurrence, conv: Tensor, a_log: Tensor, dt_bias: Tensor, scale: Tensor, *rest: Any
    ) -> Tensor:
        *projected, dtype = rest
        module, (qkv, gate, beta, rate) = self.module, self.separate(projected)
        tokens, key_dim, value_dim = len(qkv), module.head_k_dim, module.head_v_dim
        query_key, value = silu(recur.conv(qkv, conv[:, 0])).split([2 * module.key_dim, module.value_dim], 1)
        # An L2 norm is an RMSNorm with a constant weight.
        unit = query_key.new_full([key_dim], key_dim**-0.5)
        query_key = rms_norm(query_key.reshape(-1, key_dim), unit, L2_EPS / key_dim, dtype)
        query, key = query_key.view(tokens, 2, -1, key_dim).unbind(1)
        log_decay = -a_log.float().exp() * softplus(rate.float() + dt_bias.float())
        value = value.unflatten(1, (-1, value_dim)).to(dtype)
        out = recur.delta_rule(DeltaInputs(query * key_dim**-0.5, key, value, log_decay, beta.sigmoid()))
        out = rms_norm(out.reshape(-1, value_dim), scale, module.layer_norm_epsilon, dtype)
        return swiglu(gate, out.view(tokens, -1))

    def advice(self, device: torch.device, dtype: torch.dtype) -> str | None:
        state_shape = self.module.num_v_heads, self.module.head_k_dim, self.module.head_v_dim
        if device.type != "cuda" or dtype != torch.bfloat16 or not (problem := fla_problem(device, state_shape)):
            return None
        return f"Linear attention runs in torch, and not with the quicker flash-linear-attention, as {problem}."

    def footprint(self) -> Footprint:
        module = self.module
        heads, key_dim, value_dim = module.num_v_heads, module.head_k_dim, module.head_v_dim
        return Footprint(
            saved=module.conv_dim + module.value_dim + 2 * heads,
            saved_float32=self.norm.size,
            backward=10 * module.conv_dim + heads * (12 * (key_dim + value_dim) + key_dim * value_dim // 16),
            state=heads * key_dim * value_dim + module.conv_dim * (module.conv_kernel_size - 1),
        )
