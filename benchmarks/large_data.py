"""Time and memory to reach the first step from a million-row Parquet file, against a thousand-row one."""

import random
import tempfile
import time
from pathlib import Path

import pyarrow as pa
from pyarrow import parquet

from benchmarks.measuring import MIB, in_fresh_process, peak_bytes


def write(file: Path, rows: int) -> None:
    """Questions and solutions of about GSM8K's lengths."""
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghijklmnop", k=rng.randint(2, 8))) for _ in range(2000)]
    texts = [" ".join(rng.choices(words, k=rng.randint(20, 70))) for _ in range(5000)]
    schema = pa.schema([("question", pa.string()), ("answer", pa.string())])
    with parquet.ParquetWriter(file, schema) as writer:
        for start in range(0, rows, 100_000):
            numbers = range(start, min(start + 100_000, rows))
            questions = [f"{rng.choice(texts)} {number}?" for number in numbers]
            writer.write_table(
                pa.table([questions, [f"{rng.choice(texts)}\n#### {n}" for n in numbers]], schema=schema)
            )


def first_step(file: Path) -> tuple[float, float]:
    """Seconds from before the imports until the first step begins, and the peak MiB by its end."""
    began, reached = time.monotonic(), []
    from benchmarks.watching import watch

    settings = {"batch": {"groups": 1, "max_groups_tried": 1}, "sampling.max_new_tokens": 4}
    watch("quickstart", settings, 1, lambda row: reached.append(time.monotonic() - began - row["time/step"]), file)
    return reached[0], peak_bytes() / MIB


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for rows in (1000, 1_000_000):
            in_fresh_process(write, file := Path(folder, f"{rows}.parquet"), rows)
            seconds, peak = in_fresh_process(first_step, file)
            print(
                f"{rows:,} rows ({file.stat().st_size / MIB:.0f} MiB): {seconds:.1f} s, peak {peak:.0f} MiB",
                flush=True,
            )


if __name__ == "__main__":
    main()
