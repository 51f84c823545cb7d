"""A mixture of experts."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rollwise.kernels.experts import ExpertProjection, unwrapped
from rollwise.kernels.fused_ops import swiglu
from rollwise.kernels.projections import TrainableProjection
from rollwise.kernels.stochastic_rounding import rounded_under_autocast
from rollwise.models.blocks.block import Block, Footprint, ForwardPass, Norm

WEIGHTS = ("gate_up_proj", "down_proj")  # of `module.experts`, each with one matrix for each expert


class Experts(Block):
    """Each token goes to its top-k experts, which are SwiGLU networks."""

    routes_tokens = True
    inputs_first = False  # see ExpertProjection

    def __init__(self, module: Any, router: Any, norm: Norm) -> None:
        self.module, self.router, self.norm = module, router, norm
        self.size = unwrapped(module.experts).down_proj[0].numel() // norm.size
        self.projections = {name: ExpertProjection(module, name, self.inputs_first) for name in WEIGHTS}

    def __call__(self, hidden: Tensor, inputs: ForwardPass) -> Tensor:
        # The router works in float32, so that rounding seldom makes the sampler and the learner choose differently.
        rows, count, top_k = self.norm.of(hidden), len(self.router.weight), self.router.top_k
        bias = getattr(self.router, "bias", None)
        router = [rounded_under_autocast(each).float() for each in (self.router.weight, bias) if each is not None]
        with torch.autocast(rows.device.type, enabled=False):
            logits = torch.nn.functional.linear(rows, *router)
        top, chosen = logits.topk(top_k)
        renormalized = getattr(self.router, "norm_topk_prob", True)
        shares = top.softmax(1) if renormalized else logits.softmax(1).gather(1, chosen)
        inputs.routes[self] = _hash_of_sets(chosen)

        experts, order = chosen.flatten().sort(stable=True)
        ends = torch.searchsorted(experts, torch.arange(count, device=rows.device), right=True, out_int32=True)
        gate_up = self.projections["gate_up_proj"](ends, partial(_gathered, order // top_k), rows)
        # A share scales the expert's activations and not its output, which then need not be saved.
        out = self.down(ends, experts, gate_up, shares.flatten()[order, None])
        out = out.index_select(0, order.argsort()).unflatten(0, (-1, top_k)).sum(1, dtype=torch.float32)
        return self.finish(out, rows, chosen, shares)

    def down(self, ends: Tensor, experts: Tensor, gate_up: Tensor, shares: Tensor) -> Tensor:
        """The experts' outputs, times their shares. `experts` is the expert of each row."""
        out: Tensor = self.projections["down_proj"](ends, _scaled_swiglu, gate_up, shares)
        return out

    def finish(self, out: Tensor, rows: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        """Adds whatever else the block has to the routed experts' sum `out`."""
        return out

    def footprint(self) -> Footprint:
        top_k, hidden = self.router.top_k, self.norm.size
        return Footprint(
            saved=2 * top_k * self.size,
            saved_float32=2 * hidden + 2 * len(self.router.weight),
            backward=3 * hidden + top_k * (3 * hidden + 5 * self.size),
        )


class ExpertsWithShared(Experts):
    """Every token also goes through a shared expert, which has a gate of its own."""

    def __init__(self, module: Any, router: Any, norm: Norm) -> None:
        super().__init__(module, router, norm)
        self.shared_size = module.shared_expert.down_proj.in_features
        inputs = "shared_expert.gate_proj", "shared_expert.up_proj", "shared_expert_gate"
        self.projections["shared_in"] = TrainableProjection(module, inputs)
        self.projections["shared_out"] = TrainableProjection(module, ("shared_expert.down_proj",))

    def finish(self, out: Tensor, rows: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        shared: Tensor = self.projections["shared_out"](_gated_swiglu, *self.projections["shared_in"](Tensor.to, rows))[
            0
        ]
        return out + shared

    def footprint(self) -> Footprint:
        routed = super().footprint()
        return replace(routed, saved=routed.saved + 2 * self.shared_size)


def _hash_of_sets(chosen: Tensor) -> Tensor:
    """16 bits for each row of expert indices, whatever their order."""
    spread = (chosen + 1) * 2654435761
    return (spread ^ (spread >> 13) ^ (spread >> 23)).sum(1).to(torch.int16)


def _gathered(tokens: Tensor, rows: Tensor, dtype: torch.dtype) -> Tensor:
    return rows.index_select(0, tokens).to(dtype)


def _scaled_swiglu(gate_up: Tensor, shares: Tensor, dtype: torch.dtype) -> Tensor:
    return (swiglu(*gate_up.chunk(2, 1)) * shares).to(dtype)


def _gated_swiglu(gate: Tensor, up: Tensor, share: Tensor, dtype: torch.dtype) -> Tensor:
    return (swiglu(gate, up) * share.float().sigmoid()).to(dtype)
