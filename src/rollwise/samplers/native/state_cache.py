"""A hybrid model's recurrent states: one slot for each sequence, and the passes that update them."""

from collections import OrderedDict
from collections.abc import Iterable
from functools import cached_property
from itertools import count

import numpy as np
import torch
from torch import Tensor

from rollwise.episodes import TokenIds
from rollwise.kernels.delta_rule import DeltaInputs, Segments, decode_step
from rollwise.kernels.packing import Indices
from rollwise.kernels.recurrence import convolve
from rollwise.samplers.native.batch import ranges
from rollwise.samplers.sequence import Sequence

GROWTH_SLOTS = 8  # at least


class StateCache:
    """Unlike keys and values, a state cannot be cut back to a prefix. So only a whole ended sequence can be reused."""

    def __init__(self, max_slots: int, keep_finished: bool, device: torch.device) -> None:
        self.max_slots, self.keep_finished, self.device = max_slots, keep_finished, device
        self.tensors: list[Tensor] = []  # [slots, ...] in float32, in the order that the layers use them
        self.slots: dict[Sequence, int] = {}
        self.finished: OrderedDict[TokenIds, int] = OrderedDict()  # by the tokens that the state has read
        self.free_slots: list[int] = []
        self.to_zero: list[int] = []
        self.size = self.capacity = 0  # slots that were ever given out, and slots in the tensors

    @property
    def room(self) -> int:
        return self.max_slots - len(self.slots)

    def longest_prefix(self, sequence: Sequence, limit: int) -> int:
        """The most of its first `limit` tokens that a kept state has read."""
        ids = sequence.ids(0, limit) if self.finished else ()
        lengths = {len(kept) for kept in self.finished if len(kept) <= limit and kept[-1] == ids[len(kept) - 1]}
        return max((length for length in lengths if ids[:length] in self.finished), default=0)

    def allocate(self, sequence: Sequence, reused: int) -> None:
        """It takes over the kept state of its first `reused` tokens, or starts from zeros."""
        if reused:
            self.slots[sequence] = self.finished.pop(sequence.ids(0, reused))
            return
        if not self.free_slots and self.size < self.max_slots:
            self.free_slots.append(self.size)
            self.size += 1
        self.slots[sequence] = self.free_slots.pop() if self.free_slots else self.finished.popitem(last=False)[1]
        self.to_zero.append(self.slots[sequence])

    def free(self, sequence: Sequence, computed: int) -> None:
        slot = self.slots.pop(sequence)
        if not self.keep_finished or self.finished.setdefault(sequence.ids(0, computed), slot) != slot:
            self.free_slots.append(slot)

    def prepare(self) -> None:
        """Call it between `allocate` and the forward pass."""
        if self.size > self.capacity:
            self.capacity = min(self.size + max(self.size // 8, GROWTH_SLOTS), self.max_slots)
            for index, old in enumerate(self.tensors):  # one at a time, so that the cache is never in memory twice
                self.tensors[index] = old.new_empty(self.capacity, *old.shape[1:])
                self.tensors[index][: len(old)] = old
        if self.to_zero:
            slots, self.to_zero = torch.tensor(self.to_zero, device=self.device), []
            for tensor in self.tensors:
                tensor.index_fill_(0, slots, 0)

    def copy(self, pairs: Iterable[tuple[Sequence, Sequence]]) -> None:
        """Gives the first sequence of each pair the second's state."""
        if slots := [(self.slots[target], self.slots[source]) for target, source in pairs]:
            targets, sources = torch.tensor(slots, device=self.device).T
            for tensor in self.tensors:
                tensor[targets] = tensor[sources]

    def tensor(self, index: int, *shape: int) -> Tensor:
        """Allocated on first use."""
        if index == len(self.tensors):
            self.tensors.append(torch.zeros(self.capacity, *shape, dtype=torch.float32, device=self.device))
        return self.tensors[index]


class CachedRecurrence:
    """The `Recurrence` of a pass in which each sequence computes `counts` tokens."""

    def __init__(self, cache: StateCache, slots: Indices, counts: Indices) -> None:
        self.cache, self.counts, self.index = cache, counts, count()
        self.slots = torch.from_numpy(slots).to(cache.device)
        self._windows: dict[int, tuple[Tensor, Tensor]] = {}

    def conv(self, rows: Tensor, weight: Tensor) -> Tensor:
        history = self.cache.tensor(next(self.index), weight.shape[1] - 1, rows.shape[1])
        table = torch.cat([history.index_select(0, self.slots).flatten(0, 1), rows])
        windows, last = self._window(history.shape[1])
        history.index_copy_(0, self.slots, torch.embedding(table, last))
        return convolve(table, weight, windows)

    def delta_rule(self, inputs: DeltaInputs) -> Tensor:
        return self._segments.update_(inputs, self.cache.tensor(next(self.index), *inputs.state_shape), self.slots)

    @cached_property
    def _segments(self) -> Segments:
        return Segments(self.counts.tolist(), self.cache.device)

    def _window(self, size: int) -> tuple[Tensor, Tensor]:
        """Table rows: each token's window [size + 1, tokens], and each sequence's last [sequences, size]."""
        if size not in self._windows:
            counts, sequences, back = self.counts, np.arange(len(self.counts)), np.arange(-size, 1)[:, None]
            first_new = len(counts) * size + counts.cumsum() - counts

            def row(sequence: Indices, offset: Indices) -> Tensor:
                rows = offset + np.where(offset < 0, (sequence + 1) * size, first_new[sequence])
                return torch.from_numpy(rows).to(self.cache.device)

            windows = row(sequences.repeat(counts), ranges(0 * counts, counts) + back)
            self._windows[size] = windows, row(sequences, counts + back[:-1]).T
        return self._windows[size]


class DecodeRecurrence:
    """The same for one token each, with no CPU-GPU sync. A slot may be listed twice, as padding."""

    def __init__(self, cache: StateCache, slots: Tensor) -> None:
        self.cache, self.slots, self.index = cache, slots, count()

    def conv(self, rows: Tensor, weight: Tensor) -> Tensor:
        history = self.cache.tensor(next(self.index), weight.shape[1] - 1, rows.shape[1])
        window = torch.cat([history[self.slots], rows[:, None]], 1)
        history[self.slots] = window[:, 1:]
        return (window * weight.T).sum(1)

    def delta_rule(self, inputs: DeltaInputs) -> Tensor:
        states = self.cache.tensor(next(self.index), *inputs.state_shape)
        out, states[self.slots] = decode_step(inputs, states[self.slots])
        return out
