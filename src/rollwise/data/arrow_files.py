"""Parquet files and Hugging Face datasets. Their rows are kept in a temporary file, so memory stays flat."""

import hashlib
import tempfile
import threading
import weakref
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rollwise.data.rows import MAX_ROW_BYTES, Column, ReadLog, Records, Rows
from rollwise.errors import InputError, RunError
from rollwise.extras import install_advice

PAGE_ROWS = 2048
PAGE_BYTES = 2_000_000
IN_MEMORY_BYTES = 32_000_000


class ArrowRows(Rows):
    def __init__(self, log: ReadLog, batches: Iterable[pa.RecordBatch], digest: str | None = None) -> None:
        self.log, self.names = log, []
        self._file = tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES)  # noqa: SIM115 - it lives as long as the rows
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        self._first_rows, self._offsets = [0], [0]
        self._latest: tuple[int, pa.RecordBatch] | None = None
        self.too_large: list[int] = []
        content = hashlib.sha256()
        for batch in map(_without_dictionaries, batches):
            self.names = batch.schema.names
            if len(set(self.names)) < len(self.names):
                twice = max(self.names, key=self.names.count)
                raise InputError(f"{log.label} has two columns named {twice!r}. Rename one.")
            batch.validate(full=True)  # finds text that is not UTF-8
            if batch.nbytes > MAX_ROW_BYTES:
                self.too_large += [len(self) + n for n in range(len(batch)) if batch.slice(n, 1).nbytes > MAX_ROW_BYTES]
            page = _serialized(batch)
            if page.size <= IN_MEMORY_BYTES // 4:
                self._write(page, len(batch))
            else:  # a row is read with its whole page, and rows with images are large
                step = max(PAGE_BYTES * len(batch) // page.size, 1)
                for part in (batch.slice(start, step) for start in range(0, len(batch), step)):
                    self._write(_serialized(part), len(part))
            if digest is None:
                content.update(page)
        self.digest = digest or content.hexdigest()

    def __len__(self) -> int:
        return self._first_rows[-1]

    def row(self, index: int) -> dict[str, Any]:
        number = bisect_right(self._first_rows, index) - 1
        line = self._page(number).slice(index - self._first_rows[number], 1)
        return {name: to_python(cell)[0] for name, cell in zip(self.names, line.columns, strict=True)}

    def pages(self, columns: Sequence[Column]) -> Iterator[list[Any]]:
        for number in range(len(self._offsets) - 1):
            page = self._page(number)
            yield [pc.struct_field(page[name], keys) if keys else page[name] for name, *keys in columns]

    def _write(self, page: pa.Buffer, rows: int) -> None:
        try:
            self._file.write(page)
        except OSError as error:
            raise RunError(
                f"{self.log.label} could not be unpacked in {tempfile.gettempdir()} ({error.strerror}). "
                "Set TMPDIR to a folder with more room."
            ) from None
        self._first_rows.append(len(self) + rows)
        self._offsets.append(self._offsets[-1] + page.size)

    def _page(self, number: int) -> pa.RecordBatch:
        with self._lock:
            if self._latest is None or self._latest[0] != number:
                self._file.seek(self._offsets[number])
                page = self._file.read(self._offsets[number + 1] - self._offsets[number])
                self._latest = number, pa.ipc.open_stream(page).read_next_batch()
            return self._latest[1]


def _without_dictionaries(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Decodes categorical columns, so that pages do not each repeat the dictionary. Also drops the metadata."""
    columns = [array.dictionary_decode() if pa.types.is_dictionary(array.type) else array for array in batch.columns]
    return pa.RecordBatch.from_arrays(columns, names=batch.schema.names)


def _serialized(batch: pa.RecordBatch) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as stream:
        stream.write_batch(batch)
    return sink.getvalue()


def to_python(values: Any) -> list[Any]:
    """One column of a page, as Python objects."""
    if not isinstance(values, list) and pa.types.is_float32(values.type):
        values = values.cast(pa.string()).cast(pa.float64())  # 0.1, not 0.10000000149
    return values if isinstance(values, list) else values.to_pylist()


def read_parquet(path: Path, log: ReadLog) -> ArrowRows:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
        try:
            # Without a buffer, a whole row group is read at once, and that may be the whole file.
            parquet = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            layout = parquet.metadata
            size = sum(layout.row_group(group).total_byte_size for group in range(layout.num_row_groups))
            page_rows = min(max(PAGE_BYTES * layout.num_rows // max(size, 1), 1), PAGE_ROWS)
            return ArrowRows(log, parquet.iter_batches(page_rows, use_threads=False), digest)
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"{log.label} is not a whole Parquet file ({error}). Export or copy it again.") from None


def dataset_rows(dataset: Any, log: ReadLog) -> Rows:
    # A transform, and features such as Json, take effect only when rows are read as Python objects.
    if dataset.format["type"] == "custom":
        return Records(log, dataset)
    if "extension<" in str(dataset.data.schema):
        return Records(log, dataset.with_format(None))
    tables = dataset.with_format("arrow").iter(PAGE_ROWS)
    return ArrowRows(log, (batch for table in tables for batch in table.combine_chunks().to_batches()))


def read_dataset(location: str, subset: str, split: str, log: ReadLog, *, for_eval: bool) -> Rows:
    """`location` is a hub name or a folder. `subset` and `split` may be empty."""
    label, notices = log.label, log.notices
    loaded = _load_dataset(location, subset, label)
    if not isinstance(loaded, dict):
        if split:
            raise InputError(f"{location} is one data set, with no splits. Leave {split!r} out.")
        return dataset_rows(loaded, log)
    splits = [str(name) for name in loaded]
    if not split:
        usual = ("test", "validation") if for_eval else ("train",)
        split = splits[0] if len(splits) == 1 else next((name for name in usual if name in splits), usual[0])
        notices.append(f"{label}: using the split {split!r}.")
    if split not in splits:
        raise InputError(
            f"{label} has no split {split!r}. Its splits are {', '.join(map(repr, splits))}; "
            f"name one as {location}:{subset}:SPLIT."
        )
    if loaded[split].info.builder_name == "csv":
        notices.append(
            f"{label}: datasets guesses the types in a CSV, so 007 may be 7. Name the file to keep it as typed."
        )
    return dataset_rows(loaded[split], log)


def _load_dataset(location: str, subset: str, label: str) -> Any:
    try:
        import datasets
    except ImportError:
        raise InputError(
            f"{label} is a folder or a hub name, which needs the datasets library. If you meant a file, give its path. "
            + install_advice("datasets")
        ) from None
    saved = any((Path(location) / name).is_file() for name in ("state.json", "dataset_dict.json"))
    if saved and subset:
        raise InputError(f"{location} has no subsets. Name a split as {location}::SPLIT.")
    try:
        return datasets.load_from_disk(location) if saved else datasets.load_dataset(location, subset or None)
    except Exception as error:  # datasets and its HTTP client raise errors with no common base class
        raise InputError(
            f"{label} could not be loaded: {error.__cause__ or error}\n"
            "Give a file's path, or a folder or hub name as NAME, NAME:SUBSET or NAME:SUBSET:SPLIT."
        ) from None
