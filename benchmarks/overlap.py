"""Steps per minute at run.max_staleness 0 and 2, with a reward that waits as long as a learning step takes."""

import random
import time
from statistics import median

from benchmarks.ratios import ratio_text, with_range
from benchmarks.watching import watch

WARM_UP, MEASURED = 3, 8
PAIRS = 3  # of runs
# Enough workers for every group in flight to wait at once, as requests to a judge or a sandbox would.
SETTINGS = {"optimizer.lr": 1e-7, "sampling.truncated": "keep", "reward.workers": 24}


def run(staleness: int, wait_s: float, steps: int) -> list[dict]:
    def waiting(completions):
        time.sleep(wait_s)
        return [random.random() for _ in completions]

    rows = []
    settings = SETTINGS | {"run.max_staleness": staleness}
    watch("quickstart", settings, steps, lambda row: rows.append(row | {"clock": time.monotonic()}), rewards=waiting)
    return rows


def main() -> None:
    wait_s = median(row["time/learn"] for row in run(0, 0, 4)[1:])
    print(f"A learning step takes {wait_s:.2f} s, and so does the reward.")
    ratios = []
    for _ in range(PAIRS):
        rates = {}
        for staleness in (0, 2):
            rows = run(staleness, wait_s, WARM_UP + MEASURED)
            rates[staleness] = 60 * MEASURED / (rows[-1]["clock"] - rows[WARM_UP - 1]["clock"])
            print(f"run.max_staleness={staleness}: {rates[staleness]:.1f} steps a minute", flush=True)
        ratios.append(rates[2] / rates[0])
    print(f"{ratio_text(with_range('speedup', ratios), 'speedup')} times as many")


if __name__ == "__main__":
    main()
