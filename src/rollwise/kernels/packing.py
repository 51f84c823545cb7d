"""Packs sequences without padding, storing each shared prefix once."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from rollwise.episodes import TokenIds
from rollwise.images import ImageToken
from rollwise.kernels.image_layout import ImageLayout, image_tokens, rope_shifts

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Branch:
    """The packed tokens [start, end), and the indices of the prefix that they continue."""

    start: int
    end: int
    ancestors: Indices


@dataclass(frozen=True)
class Pack:
    """A prefix tree of tokens, in depth-first order."""

    tokens: Indices  # [tokens], token ids
    positions: Indices  # [tokens], position ids
    branches: list[Branch]
    paths: list[Indices]  # for each input sequence, the indices of its tokens in the pack
    sequences: Sequence[TokenIds]

    @cached_property
    def subtree_end(self) -> Indices:
        """[tokens]. Token j is visible to exactly the tokens in [j, subtree_end[j])."""
        ends = np.empty_like(self.tokens)
        for branch in self.branches:
            ends[branch.ancestors] = ends[branch.start : branch.end] = branch.end
        return ends

    @cached_property
    def images(self) -> ImageLayout | None:
        if self.tokens.min() >= 0:
            return None
        tokens: dict[int, ImageToken] = {}
        shifts = np.zeros((3, len(self.tokens)), np.int64)
        for ids, path in zip(self.sequences, self.paths, strict=True):
            own = image_tokens(ids)
            tokens |= {int(path[position]): token for position, token in own.items()}
            shifts[:, path] = rope_shifts(own, np.arange(len(ids)))
        return ImageLayout(tokens, shifts)


def common_prefix_length(first: Indices, second: Indices) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def pack(sequences: Sequence[TokenIds]) -> Pack:
    """Any common prefix is shared: a group's prompt, few-shot examples, or the start of similar responses."""
    previous = path = np.empty(0, dtype=np.int64)
    tokens, positions, branches = [], [], []
    paths = [path] * len(sequences)
    size = 0
    # In sorted order, each sequence shares its longest prefix with the one before it.
    for index in sorted(range(len(sequences)), key=sequences.__getitem__):
        ids = np.asarray(sequences[index], dtype=np.int64)
        shared = common_prefix_length(previous, ids)
        end = size + len(ids) - shared
        if end > size:
            branches.append(Branch(size, end, path[:shared]))
            tokens.append(ids[shared:])
            positions.append(np.arange(shared, len(ids)))
        paths[index] = path = np.concatenate([path[:shared], np.arange(size, end)])
        previous, size = ids, end
    return Pack(np.concatenate(tokens), np.concatenate(positions), branches, paths, sequences)


def packed_size(sequences: Sequence[TokenIds]) -> int:
    return len(pack(sequences).tokens)
