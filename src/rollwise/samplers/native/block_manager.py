"""Decides which blocks of the KV cache hold which tokens, with prefix caching. It holds no tensors."""

import hashlib
from array import array
from bisect import bisect_left, insort
from collections import OrderedDict
from dataclasses import dataclass, field
from operator import attrgetter

from rollwise.episodes import TokenIds
from rollwise.samplers.sequence import Sequence

BLOCK_SIZE = 16  # tokens
_tokens_of = attrgetter("tokens")


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


def hash_block(parent_hash: bytes, tokens: TokenIds) -> bytes:
    """Stands for a block's tokens and all before them. Unlike Python's `hash`, SHA-256 has no known collision."""
    return hashlib.sha256(parent_hash + array("q", tokens).tobytes()).digest()


@dataclass(eq=False, slots=True)
class Block:
    id: int
    ref_count: int = 0
    tokens: TokenIds = ()  # those that other sequences may reuse; its owner may have stored more since
    parent_hash: bytes = b""
    hash: bytes = b""


@dataclass(eq=False, slots=True)
class BlockTable:
    """A sequence's blocks. Position p is in slot `ids[p // BLOCK_SIZE] * BLOCK_SIZE + p % BLOCK_SIZE`."""

    ids: "array[int]" = field(default_factory=lambda: array("q"))
    computed: int = 0  # tokens that need no forward pass
    cached: int = 0  # tokens that other sequences can find
    copy_from: Block | None = None  # holds the computed tokens of a partly matched block, until they are copied


class BlockManager:
    """Only full blocks are shared, and a block is only ever appended to.

    A free block keeps its tokens until it is evicted, least recently used first. With `keep_finished` that happens only
    once all `max_blocks` exist. Without it, eviction comes before growth, so memory follows the blocks in use.
    """

    def __init__(self, max_blocks: int, keep_finished: bool) -> None:
        self.max_blocks, self.keep_finished = max_blocks, keep_finished
        self.blocks: list[Block] = []
        self.free_blocks: OrderedDict[Block, None] = OrderedDict()
        self.children: dict[bytes, list[Block]] = {}  # by parent hash, sorted by tokens
        self.tables: dict[Sequence, BlockTable] = {}

    @property
    def blocks_in_use(self) -> int:
        return len(self.blocks) - len(self.free_blocks)

    def allocate(self, sequence: Sequence, max_reused: int, force: bool = False, exact: bool = False) -> bool:
        """Gives a sequence blocks for all its tokens. If they do not fit, changes nothing and returns False.

        One that has no blocks yet takes up to `max_reused` tokens from the cache; with `exact`, that many or none.
        `force` lets it exceed `max_blocks`.
        """
        wanted, room = blocks_for(sequence.length), self.max_blocks - self.blocks_in_use
        if (table := self.tables.get(sequence)) is None:
            hits, partial, count = self._longest_prefix(sequence, max_reused)
            if exact and len(hits) * BLOCK_SIZE + count < max_reused:
                hits, partial, count = [], None, 0
            room -= wanted - sum(block.ref_count > 0 for block in hits)
            if room < 0 and not force:
                return False
            table = self.tables[sequence] = BlockTable(computed=len(hits) * BLOCK_SIZE, cached=len(hits) * BLOCK_SIZE)
            if partial and not partial.ref_count and count == len(partial.tokens):
                hits.append(partial)  # its owner has ended, so this sequence can go on filling it
                table.computed += count
            elif partial and (partial.ref_count or room > 0 or exact):
                table.copy_from = self._hold(partial)
                table.computed += count
            table.ids.extend(self._hold(block).id for block in hits)
        elif wanted - len(table.ids) > max(room, 0) and not force:
            return False
        while len(table.ids) < wanted:
            table.ids.append(self._hold(self._empty_block()).id)
        return True

    def cache(self, sequence: Sequence, length: int) -> None:
        """Lets other sequences find this one's first `length` tokens."""
        table = self.tables[sequence]
        if length <= table.cached:
            return
        for index in range(table.cached // BLOCK_SIZE, blocks_for(length)):
            block = self.blocks[table.ids[index]]
            self._uncache(block)
            block.tokens = sequence.ids(index * BLOCK_SIZE, min((index + 1) * BLOCK_SIZE, length))
            block.parent_hash = self.blocks[table.ids[index - 1]].hash if index else b""
            block.hash = hash_block(block.parent_hash, block.tokens)
            insort(self.children.setdefault(block.parent_hash, []), block, key=_tokens_of)
        table.cached = length

    def mark_computed(self, sequence: Sequence) -> None:
        """Call it after the forward pass that stored the rest of the sequence's tokens."""
        table = self.tables[sequence]
        table.computed = length = sequence.length
        if table.copy_from:
            self._release(table.copy_from)
            table.copy_from = None
        if length % BLOCK_SIZE == 0:
            self.cache(sequence, length)

    def free(self, sequence: Sequence) -> None:
        if sequence in self.tables:
            self.cache(sequence, self.tables[sequence].computed)
            for block_id in reversed(self.tables.pop(sequence).ids):  # so that a prefix is evicted after what follows
                self._release(self.blocks[block_id])

    def shared_blocks(self, sequence: Sequence) -> int:
        """How many of its leading computed blocks another sequence holds too."""
        table = self.tables[sequence]
        return bisect_left(table.ids, True, hi=table.computed // BLOCK_SIZE, key=lambda i: self.blocks[i].ref_count < 2)

    def _longest_prefix(self, sequence: Sequence, limit: int) -> tuple[list[Block], Block | None, int]:
        """The full blocks that match, then a block that matches in part, and how many of its tokens do."""
        hits: list[Block] = []
        while siblings := self.children.get(hits[-1].hash if hits else b""):
            start = len(hits) * BLOCK_SIZE
            tokens = sequence.ids(start, min(start + BLOCK_SIZE, limit))
            at = bisect_left(siblings, tokens, key=_tokens_of)
            if len(tokens) == BLOCK_SIZE and at < len(siblings) and siblings[at].tokens == tokens:
                hits.append(siblings[at])
                continue
            # In sorted order, the longest match is a neighbour.
            counts = {block: _common_length(block.tokens, tokens) for block in siblings[max(at - 1, 0) : at + 1]}
            best = max(counts, key=counts.__getitem__)
            return hits, best if counts[best] else None, counts[best]
        return hits, None, 0

    def _empty_block(self) -> Block:
        if not self.free_blocks or (self.keep_finished and len(self.blocks) < self.max_blocks):
            self.blocks.append(Block(len(self.blocks)))
            return self.blocks[-1]
        self._uncache(block := next(iter(self.free_blocks)))
        return block

    def _uncache(self, block: Block) -> None:
        if block.tokens:
            siblings = self.children[block.parent_hash]
            del siblings[siblings.index(block, bisect_left(siblings, block.tokens, key=_tokens_of))]
            if not siblings:
                del self.children[block.parent_hash]
            block.tokens = ()

    def _hold(self, block: Block) -> Block:
        self.free_blocks.pop(block, None)
        block.ref_count += 1
        return block

    def _release(self, block: Block) -> None:
        block.ref_count -= 1
        if not block.ref_count:
            self.free_blocks[block] = None


def _common_length(first: TokenIds, second: TokenIds) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(first), len(second)))
