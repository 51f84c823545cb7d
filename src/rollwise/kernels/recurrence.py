"""What a hybrid model's recurrent layers compute across tokens, and how they do so over a packed prefix tree."""

import functools
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from rollwise.kernels.cpu import recurrence as c_recurrence
from rollwise.kernels.cpu.library import has_c_kernels
from rollwise.kernels.delta_rule import DeltaInputs, Segments
from rollwise.kernels.packing import Indices, Pack
from rollwise.kernels.transfers import to_device


class Recurrence(Protocol):
    """The counterpart of `AttentionFn`. Each method is called once by each layer that needs it."""

    def conv(self, rows: Tensor, weight: Tensor) -> Tensor:
        """A causal depthwise convolution of `rows` [tokens, channels] with `weight` [channels, width], in float32."""

    def delta_rule(self, inputs: DeltaInputs) -> Tensor:
        """[tokens, heads, value_dim]."""


def convolve(table: Tensor, weight: Tensor, windows: Tensor) -> Tensor:
    """`windows` [width, tokens] are the rows of `table` that each token reads: oldest first, and its own last."""
    taps = weight.float().T.contiguous()
    if has_c_kernels(table):
        out: Tensor = c_recurrence.Convolve.apply(table, taps, windows)
        return out
    out = table.index_select(0, windows[0]) * taps[0]
    for tap, rows in zip(taps[1:], windows[1:], strict=True):
        out.addcmul_(table.index_select(0, rows), tap)
    return out


class TreeRecurrence:
    """Cuts the tree at its forks. Each segment starts from its parent's final state, and a root from zeros.

    So a shared prompt is computed once, and no state passes between two answers. Each depth is one batch.
    """

    def __init__(self, pack: Pack, device: torch.device) -> None:
        self.pack, self.device = pack, device
        self._windows: dict[int, Tensor] = {}  # by the convolution's width

    def conv(self, rows: Tensor, weight: Tensor) -> Tensor:
        width = weight.shape[1]
        if width not in self._windows:
            parents, steps = np.append(self._parents, len(rows)), [np.arange(len(rows))]
            for _ in range(width - 1):
                steps.append(parents[steps[-1]])
            self._windows[width] = self._tensor(np.array(steps)[::-1])
        return convolve(pad(rows, (0, 0, 0, 1)), weight, self._windows[width])

    def delta_rule(self, inputs: DeltaInputs) -> Tensor:
        order, depths = self._depths
        sizes = [int(segments.lengths.sum()) for segments, _ in depths]
        by_depth = zip(*(each.index_select(0, order).split(sizes) for each in inputs), strict=True)
        states, outputs = inputs.log_decay.new_zeros(1, *inputs.state_shape), []
        for (segments, parents), own in zip(depths, by_depth, strict=True):
            out, states = segments(DeltaInputs(*own), states.index_select(0, parents))
            outputs.append(out)
        return torch.cat(outputs).index_select(0, order.argsort())

    @functools.cached_property
    def _parents(self) -> Indices:
        """The token before each. For a sequence's first, it is one past the last token."""
        count = len(self.pack.tokens)
        parents = np.arange(-1, count - 1)
        for branch in self.pack.branches:
            parents[branch.start] = branch.ancestors[-1] if len(branch.ancestors) else count
        return parents

    @functools.cached_property
    def _depths(self) -> tuple[Tensor, list[tuple[Segments, Tensor]]]:
        """The tokens by depth. Also each depth's segments, with the index of each one's parent in the depth above."""
        count, firsts = len(self._parents), [branch.start for branch in self.pack.branches]
        starts = np.setdiff1d([*firsts, *(self._parents[firsts] + 1)], [count, count + 1])
        lengths = np.diff(starts, append=count)
        levels: list[list[tuple[int, int]]] = []
        places = {count: (-1, 0)}  # a segment's depth and its index there, by its last token
        for segment, start in enumerate(starts):
            depth, parent = places[self._parents[start]]
            if depth + 1 == len(levels):
                levels.append([])
            places[start + lengths[segment] - 1] = depth + 1, len(levels[depth + 1])
            levels[depth + 1].append((segment, parent))
        order = np.concatenate([starts[each] + np.arange(lengths[each]) for level in levels for each, _ in level])
        columns = [np.array(level).T for level in levels]
        return self._tensor(order), [
            (Segments(lengths[own].tolist(), self.device), self._tensor(up)) for own, up in columns
        ]

    def _tensor(self, indexes: Indices) -> Tensor:
        return to_device(indexes.copy(), self.device)
