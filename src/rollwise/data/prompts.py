"""A set of prompts from one or more sources, and the order in which a run draws them. Prompts are built lazily."""

import hashlib
import random
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, lru_cache
from itertools import accumulate, compress, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollwise.data.source import PromptSource
from rollwise.data.validation import Indexes
from rollwise.episodes import Demonstration, Prompt
from rollwise.errors import InputError
from rollwise.images import Size

NO_DATA = "data.train is not set. Give a file, a hub name, or a built-in task such as builtin:largest."


@dataclass(frozen=True)
class Subset:
    """The rows of one source that a `PromptSet` uses."""

    source: PromptSource
    rows: Indexes  # ascending


class PromptSet:
    def __init__(self, subsets: Sequence[Subset], columns: list[str]) -> None:
        self._subsets, self._columns = subsets, columns
        self.sources = [subset.source.name for subset in subsets]
        self.columns = set(columns)
        self.has_answers = all(subset.source.has_answers for subset in subsets)
        self.has_tools = any(each.source.completions and each.source.completions.tools for each in subsets)
        self.has_images = any(subset.source.images.sizes for subset in subsets)
        sizes = [len(subset.rows) for subset in subsets]
        self._starts = [0, *accumulate(sizes)]
        self._order = PromptOrder(sizes, [subset.source.weight or len(subset.rows) for subset in subsets])
        self.draws_before_repeat = self._order.draws_before_repeat  # draws before any source starts its second epoch

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Prompt:
        source, row = self._locate(index)
        return source.prompt(row, self._columns)

    def rows_of(self, source: str) -> Sequence[int]:
        """The indexes of one source's prompts."""
        number = self.sources.index(source)
        return range(self._starts[number], self._starts[number + 1])

    def columns_of(self, source: str) -> list[str]:
        """A prompt has the other sources' columns too, as None."""
        return self._subsets[self.sources.index(source)].source.rows.names

    def chosen_from(self, source: str, limit: int | None) -> Sequence[int]:
        """At most `limit` of `rows_of`. They are random and not the first, as files are often sorted by difficulty."""
        indexes = self.rows_of(source)
        return indexes if limit is None or limit >= len(indexes) else sorted(random.Random(0).sample(indexes, limit))

    def demonstration(self, index: int) -> Demonstration:
        """The prompt with its completion. Only a set that was loaded for supervised training has them."""
        source, row = self._locate(index)
        return source.demonstration(row)

    def at(self, serial: int, seed: int) -> Prompt:
        """The `serial`-th prompt that a run draws, counting across epochs."""
        return self[self.index_at(serial, seed)]

    def index_at(self, serial: int, seed: int) -> int:
        if not self._subsets:
            raise InputError(NO_DATA)
        number, position = self._order.at(serial, seed)
        return self._starts[number] + position

    def source_of(self, index: int) -> str:
        return self._locate(index)[0].name

    def text_hash(self, index: int) -> int:
        """Equal for rows with the same prompt, whatever their source, answer and other columns. Reads no row."""
        source, row = self._locate(index)
        return int(source.stats.hashes[row])

    def answers(self) -> Iterator[Any]:
        """Each prompt's reference answer, in order. Reads only that column."""
        for subset in self._subsets:
            used = np.zeros(len(subset.source.rows), np.bool_)
            used[subset.rows] = True
            yield from compress(subset.source.answers(), used)

    def size_bounds(self) -> Indexes:
        """`[prompts]`: an upper bound on the UTF-8 bytes of each prompt's text, plus 64 for each message."""
        return _joined([subset.source.stats.size_bounds[subset.rows] for subset in self._subsets])

    def image_sizes(self) -> Iterator[tuple[int, list[Size]]]:
        """The index of each prompt that has images, and their sizes. Reads no row."""
        for start, subset in zip(self._starts, self._subsets, strict=False):
            if sizes := subset.source.images.sizes:
                yield from ((start + n, sizes[row]) for n, row in enumerate(subset.rows.tolist()) if row in sizes)

    def completion_size_bounds(self) -> Indexes:
        """The same for what a demonstration adds to its prompt."""
        return _joined(
            [stats.size_bounds[each.rows] for each in self._subsets if (stats := each.source.completion_stats)]
        )

    def shapes(self) -> Indexes:
        """`[prompts]`: equal for demonstrations that have the same roles and fields."""
        return _joined([stats.shapes[each.rows] for each in self._subsets if (stats := each.source.completion_stats)])

    def unanswered(self) -> Indexes:
        """The indexes of the prompts whose answer is None."""
        return np.flatnonzero(_joined([subset.source.stats.unanswered[subset.rows] for subset in self._subsets]))

    def where(self, index: int) -> str:
        """The prompt's place in its source, as in "train.jsonl, line 900"."""
        source, row = self._locate(index)
        return source.where(row)

    def without(self, indexes: Iterable[int], fix: str = "Correct its rows") -> "PromptSet":
        """The set without these prompts. Raises InputError, ending with `fix`, if that would empty a source."""
        kept = np.ones(len(self), np.bool_)
        kept[np.fromiter(indexes, np.int64)] = False
        masks = [kept[start:end] for start, end in pairwise(self._starts)]
        subsets = [Subset(subset.source, subset.rows[mask]) for subset, mask in zip(self._subsets, masks, strict=True)]
        for subset in subsets:
            if not len(subset.rows):
                raise InputError(
                    f"Every prompt of {subset.source.label} would be dropped. {fix}, or leave this source out."
                )
        return PromptSet(subsets, self._columns)

    @cached_property
    def fingerprint(self) -> str:
        """Changes with the content, the template, the weights and the rows in use, but not with a file's path."""
        digest = hashlib.sha256()
        for subset in self._subsets:
            digest.update(repr(subset.source.identity).encode())
            digest.update(subset.rows.astype("<i8").tobytes())
        return digest.hexdigest()[:16]

    def _locate(self, index: int) -> tuple[PromptSource, int]:
        index = range(len(self))[index]
        number = bisect_right(self._starts, index) - 1
        subset = self._subsets[number]
        return subset.source, int(subset.rows[index - self._starts[number]])


def _joined(arrays: list[NDArray[Any]]) -> Indexes:
    return np.concatenate([np.empty(0, np.int64), *arrays])


class PromptOrder:
    """Shuffles and mixes the sources. The n-th draw depends only on n and the seed, so resuming needs no state."""

    def __init__(self, sizes: Sequence[int], weights: Sequence[float]) -> None:
        self._sizes = sizes
        exact = [Fraction(str(weight)) for weight in weights]
        self.draws_before_repeat = int(
            min(size * sum(exact) / each for size, each in zip(sizes, exact, strict=True)) if sizes else 0
        )
        self._shares = [weight / sum(exact[source:]) for source, weight in enumerate(exact)]
        # Two epochs are cached, because a prompt that is queued again may belong to the previous one.
        self._shuffled = [lru_cache(maxsize=2)(_shuffle) for _ in sizes]

    def at(self, serial: int, seed: int) -> tuple[int, int]:
        """The source of the `serial`-th draw, and a position within that source."""
        source, drawn = self._source_at(serial)
        epoch, place = divmod(drawn, self._sizes[source])
        return source, int(self._shuffled[source](self._sizes[source], seed, source, epoch)[place])

    def _source_at(self, serial: int) -> tuple[int, int]:
        """The source of this draw, and how many earlier draws it had.

        The first source takes evenly spaced draws by its weight. The second does so among the rest, and so on.
        """
        for source, share in enumerate(self._shares[:-1]):
            before, after = (int(count * share + Fraction(1, 2)) for count in (serial, serial + 1))
            if after > before:
                return source, before
            serial -= before
        return len(self._shares) - 1, serial


def _shuffle(size: int, seed: int, source: int, epoch: int) -> NDArray[np.int64]:
    # RandomState, unlike Generator, keeps its results from one numpy version to the next.
    return np.random.RandomState(np.random.PCG64([source, epoch, seed])).permutation(size)
