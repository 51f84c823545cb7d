"""The tokens of one forward pass, and where their keys and values are in the KV cache."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np

from rollwise.images import ImageToken
from rollwise.kernels.image_layout import ImageLayout, rope_shifts
from rollwise.kernels.packing import Indices
from rollwise.samplers.native.block_manager import BLOCK_SIZE, BlockManager
from rollwise.samplers.sequence import Sequence


class PrefixGroup(NamedTuple):
    """Sequences whose first `length` tokens are equal. Attention reads those once for all of them."""

    length: int
    sequences: list[Sequence]


def group_by_prefix(sequences: list[Sequence], manager: BlockManager) -> list[PrefixGroup]:
    """Groups decoding sequences by their prompt or, if it is theirs alone, by the last block that they share."""
    uses = Counter(sequence.prompt for sequence in sequences)
    groups: defaultdict[tuple[int, Hashable], list[Sequence]] = defaultdict(list)
    for sequence in sequences:
        if uses[sequence.prompt] > 1:
            groups[len(sequence.prompt), sequence.prompt].append(sequence)
        else:
            shared = manager.shared_blocks(sequence)
            groups[shared * BLOCK_SIZE, shared and manager.tables[sequence].ids[shared - 1]].append(sequence)
    return [PrefixGroup(length if len(members) > 1 else 0, members) for (length, _), members in groups.items()]


def ranges(starts: Indices, counts: Indices) -> Indices:
    """The ranges [start, start + count), concatenated."""
    joined: Indices = np.arange(counts.sum()) + np.repeat(starts - (counts.cumsum() - counts), counts)
    return joined


class Batch:
    """The tokens that sequences have not computed yet: first those of `prefilling`, then one for each that decodes.

    The block tables are concatenated. A token attends to `prefix_length` keys through the table at `prefix_table`,
    together with its neighbours that have the same one. It attends to the rest alone, through its own table.
    """

    def __init__(
        self,
        prefilling: list[Sequence],
        decoding: list[PrefixGroup],
        manager: BlockManager,
        duplicates: Mapping[Sequence, Sequence] | None = None,
    ) -> None:
        """Each of the `duplicates` gets a copy of the new key and value of an equal sequence that decodes."""
        self.copies = _copies(prefilling, duplicates or {}, manager)
        groups = [
            PrefixGroup(sequence.length, [sequence])
            for sequence in prefilling
            if manager.tables[sequence].computed < sequence.length
        ] + decoding
        self.sequences = [sequence for group in groups for sequence in group.sequences]
        tables = [manager.tables[sequence] for sequence in self.sequences]
        self.block_tables = np.frombuffer(bytearray().join(table.ids for table in tables), np.int64)
        tokens: list[int] = []
        for sequence, table in zip(self.sequences, tables, strict=True):
            tokens += sequence.ids(table.computed, sequence.length)

        # For each sequence.
        self.lengths = np.array([sequence.length for sequence in self.sequences])
        self.counts = self.lengths - [table.computed for table in tables]
        self.table_starts = np.cumsum([0, *(len(table.ids) for table in tables[:-1])])
        # For each group.
        self.group_sizes = np.array([len(group.sequences) for group in groups])
        self.group_starts = self.group_sizes.cumsum() - self.group_sizes
        self.prefix_lengths = np.array([group.length for group in groups])
        # For each token.
        self.tokens, self.positions = np.array(tokens), ranges(self.lengths - self.counts, self.counts)
        self.own_table = self.table_starts.repeat(self.counts)
        self.prefix_table, self.prefix_length = (
            each.repeat(self.group_sizes).repeat(self.counts)
            for each in (self.table_starts[self.group_starts], self.prefix_lengths)
        )

    @cached_property
    def images(self) -> ImageLayout | None:
        if not any(sequence.images for sequence in self.sequences):
            return None
        shifts = np.repeat([[sequence.rope_shift for sequence in self.sequences]] * 3, self.counts, axis=1)
        tokens: dict[int, ImageToken] = {}
        for sequence, count, end in zip(self.sequences, self.counts, self.counts.cumsum(), strict=True):
            if (first := sequence.length - count) < len(sequence.prompt):
                shifts[:, end - count : end] = rope_shifts(sequence.images, self.positions[end - count : end])
                tokens |= {int(end + at - sequence.length): each for at, each in sequence.images.items() if at >= first}
        return ImageLayout(tokens, shifts)

    def slots(self, table_starts: Indices, positions: Indices) -> Indices:
        slots: Indices = self.block_tables[table_starts + positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE
        return slots


def _copies(sequences: list[Sequence], duplicates: Mapping[Sequence, Sequence], manager: BlockManager) -> Indices:
    """[2, copies]: source and target slots, for duplicates and partly matched blocks. No slot is in both rows."""

    def last_slot(sequence: Sequence) -> int:
        index, offset = divmod(sequence.length - 1, BLOCK_SIZE)
        return manager.tables[sequence].ids[index] * BLOCK_SIZE + offset

    sources = {last_slot(duplicate): last_slot(leader) for duplicate, leader in duplicates.items()}
    for table in (manager.tables[sequence] for sequence in sequences):
        if table.copy_from:
            index, count = divmod(table.computed, BLOCK_SIZE)
            for offset in range(count):
                source = table.copy_from.id * BLOCK_SIZE + offset
                sources[table.ids[index] * BLOCK_SIZE + offset] = sources.get(source, source)
    return np.array([list(sources.values()), list(sources)], dtype=np.int64)
