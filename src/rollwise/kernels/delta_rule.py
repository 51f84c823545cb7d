"""The gated delta rule of linear attention, over segments of any lengths. https://arxiv.org/abs/2412.06464

With a state S [key_dim, value_dim] for each head: S <- decay * S; S <- S + beta * k (v - k S)^T; output q S.
"""

import functools
from collections.abc import Sequence
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from rollwise.kernels.cpu import recurrence as c_recurrence
from rollwise.kernels.cpu.library import has_c_kernels
from rollwise.kernels.transfers import to_device

CHUNK_TOKENS = 64
MIN_LOG_DECAY = -60.0  # a smaller decay counts as 0, since denormal floats are slow


class DeltaInputs(NamedTuple):
    query: Tensor  # [tokens, key_heads, key_dim], normalised and scaled
    key: Tensor  # the same shape, normalised
    value: Tensor  # [tokens, heads, value_dim]
    log_decay: Tensor  # [tokens, heads], in float32
    beta: Tensor  # [tokens, heads]

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.value.shape[1], self.key.shape[2], self.value.shape[2]

    def with_a_key_for_each_head(self) -> "DeltaInputs":
        repeats = self.value.shape[1] // self.key.shape[1]
        query, key = (each.repeat_interleave(repeats, 1) if repeats > 1 else each for each in self[:2])
        return self._replace(query=query, key=key)


class Segments:
    """Consecutive runs of tokens, each with a state of its own. Layers share one, so its indices are built once."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.lengths, self.device = np.asarray(lengths), device
        self.starts = to_device(np.cumsum([0, *lengths]), device)

    def __call__(self, inputs: DeltaInputs, initial: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs [tokens, heads, value_dim], and the final states. States are [segments, *state_shape]."""
        if has_c_kernels(initial):
            out, final = c_recurrence.DeltaRule.apply(self.starts, initial, *inputs)
            return out, final
        return self.with_fla(inputs, initial) if _uses_fla(inputs) else self.chunked(inputs, initial)

    def update_(self, inputs: DeltaInputs, states: Tensor, slots: Tensor) -> Tensor:
        """For inference. Segment i goes on from `states[slots[i]]`, and overwrites it."""
        if has_c_kernels(states):
            return c_recurrence.delta_rule_(inputs, self.starts, states, slots)
        out, states[slots] = self(inputs, states[slots])
        return out

    def with_fla(self, inputs: DeltaInputs, initial: Tensor) -> tuple[Tensor, Tensor]:
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule

        out, final = chunk_gated_delta_rule(
            **_fla_arguments(inputs, 0), initial_state=initial, output_final_state=True, cu_seqlens=self.starts
        )
        return out[0], final

    def chunked(self, inputs: DeltaInputs, initial: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens of a chunk are solved for together, so only the state passes from chunk to chunk."""
        layout = self._chunks
        # [chunks, heads, chunk tokens, dim]. Padding has beta = 0 and no decay, so it leaves the state as it is.
        query, key, value, log_decay, beta = (
            pad(each.float().reshape(*each.shape[:2], -1), (0, 0, 0, 0, 0, 1))[layout.tokens].transpose(1, 2)
            for each in inputs.with_a_key_for_each_head()
        )
        key, size = key.contiguous(), key.shape[2]
        total = log_decay.cumsum(2)
        future = torch.ones(size, size, dtype=torch.bool, device=self.device).triu(1)
        between = _exp((total - total.mT).masked_fill(future, -torch.inf))
        identity = torch.eye(size, device=self.device)
        inverse = torch.linalg.solve_triangular(
            key @ key.mT * (between * beta), identity, upper=False, unitriangular=True
        )
        by_chunk = query, key, value, _exp(total), inverse * beta.mT, query @ key.mT * between, between[:, :, -1:].mT

        state, outputs, finals = initial[layout.order], [], []
        for query, key, value, decay, solver, scores, to_end in zip(
            *(each.split(layout.counts) for each in by_chunk), strict=True
        ):
            if len(key) < len(state):
                state, ended = state.split([len(key), len(state) - len(key)])
                finals.append(ended)
            written = solver @ (value - key @ state * decay)
            outputs.append(query @ state * decay + scores @ written)
            state = state * decay[:, :, -1:] + key.mT @ (written * to_end)
        out = torch.cat(outputs).transpose(1, 2).flatten(0, 1).index_select(0, layout.places)
        return out, torch.cat([state, *reversed(finals)])[layout.order.argsort()]

    @functools.cached_property
    def _chunks(self) -> "_Chunks":
        lengths, order = self.lengths, np.argsort(-self.lengths, kind="stable")
        count = -(-lengths.max() // CHUNK_TOKENS)
        size = -(-lengths.max() // count)
        offsets = np.arange(count * size).reshape(count, 1, size)
        inside = offsets < lengths[order, None]
        tokens = np.where(inside, (lengths.cumsum() - lengths)[order, None] + offsets, lengths.sum())[inside[..., 0]]
        places = tokens.ravel().argsort(kind="stable")[: lengths.sum()]
        on_device = (to_device(each, self.device) for each in (order, tokens, places))
        return _Chunks(inside[..., 0].sum(1).tolist(), *on_device)


class _Chunks(NamedTuple):
    """Every segment's first chunk, then the second chunks, and so on. Longer segments come first."""

    counts: list[int]  # of first chunks, of second chunks, ...
    order: Tensor  # [segments], longest first
    tokens: Tensor  # [chunks, chunk tokens]; padding is one past the last token
    places: Tensor  # [tokens], where each is in the flattened chunks


def _exp(log_decay: Tensor) -> Tensor:
    return log_decay.masked_fill(log_decay < MIN_LOG_DECAY, -torch.inf).exp()


def decode_step(inputs: DeltaInputs, states: Tensor) -> tuple[Tensor, Tensor]:
    """One token for each state, with no CPU-GPU sync. Returns the outputs and the new states."""
    return _fla_step(inputs, states) if _uses_fla(inputs) else _torch_step(inputs, states)


def _torch_step(inputs: DeltaInputs, states: Tensor) -> tuple[Tensor, Tensor]:
    query, key, value, log_decay, beta = (
        each.float().reshape(*each.shape[:2], 1, -1) for each in inputs.with_a_key_for_each_head()
    )
    states = states * log_decay.exp()
    states.addcmul_(key.mT, beta * (value - key @ states))
    return (query @ states)[:, :, 0], states


def _fla_step(inputs: DeltaInputs, states: Tensor) -> tuple[Tensor, Tensor]:
    from fla.ops.gated_delta_rule import fused_recurrent_gated_delta_rule

    out, final = fused_recurrent_gated_delta_rule(
        **_fla_arguments(inputs, 1), initial_state=states, output_final_state=True
    )
    return out[:, 0], final


def _fla_arguments(inputs: DeltaInputs, new_dim: int) -> dict[str, Tensor | float]:
    """flash-linear-attention takes [batch, tokens, heads, ...]."""
    tensors = (each.unsqueeze(new_dim) for each in inputs.with_a_key_for_each_head())
    return {**dict(zip(("q", "k", "v", "g", "beta"), tensors, strict=True)), "scale": 1.0}


def _uses_fla(inputs: DeltaInputs) -> bool:
    value = inputs.value
    return value.is_cuda and value.dtype == torch.bfloat16 and fla_problem(value.device, inputs.state_shape) is None


@functools.cache
def fla_problem(device: torch.device, state_shape: tuple[int, int, int]) -> str | None:
    """Why flash-linear-attention cannot be used. It is tested once against torch, as it is compiled for the GPU."""
    if find_spec("fla") is None:
        return "it is not installed"
    try:
        with torch.inference_mode(False), torch.enable_grad():
            error = _fla_error(device, *state_shape)
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # Triton raises errors of many kinds
        return f"it failed ({type(failure).__name__})"
    return None if error < 0.05 else f"its results are off by {error:.0%}"


def _fla_error(device: torch.device, heads: int, key_dim: int, value_dim: int) -> float:
    """The largest relative error in its outputs, its final states and its gradients."""
    generator, segments = torch.Generator().manual_seed(0), Segments([70, 3], device)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device)

    query, key = (normalize(normal(73, heads, key_dim), dim=2).bfloat16() for _ in range(2))
    gates = -0.1 * normal(73, heads).abs(), normal(73, heads).sigmoid().bfloat16()
    inputs = DeltaInputs(query, key, normal(73, heads, value_dim).bfloat16(), *gates)
    initial = normal(2, heads, key_dim, value_dim)
    leaves, results = [each.requires_grad_() for each in (*inputs, initial)], []
    for rule, step in ((segments.with_fla, _fla_step), (segments.chunked, _torch_step)):
        out, final = rule(inputs, initial)
        gradients = torch.autograd.grad(out.float().square().sum() + final.square().sum(), leaves)
        with torch.no_grad():
            results.append([out, final, *gradients, *step(DeltaInputs(*(each[:2] for each in inputs)), initial)])
    errors = [torch.dist(got.float(), want.float()) / want.float().norm() for got, want in zip(*results, strict=True)]
    return float(torch.stack(errors).detach().max())
