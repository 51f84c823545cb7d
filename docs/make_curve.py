"""Draws the README's learning curve from a run's metrics: `python docs/make_curve.py RUN/metrics.jsonl`."""

import sys
from pathlib import Path

from matplotlib.figure import Figure

from rollwise.records.reading import read_lines

IMAGE = Path(__file__).parent / "images" / "quickstart.png"


def draw(rows: list[dict[str, float]]) -> Figure:
    figure = Figure(figsize=(7, 1.9), dpi=110, layout="constrained")
    axes = figure.subplots()
    trained, held_out = ([row for row in rows if name in row] for name in ("score/generated", "eval/score"))
    steps, scores = ([row[name] for row in trained] for name in ("step", "score/generated"))
    axes.plot(steps, scores, marker=".", label="all answers sampled in the step")
    steps, scores = ([row[name] for row in held_out] for name in ("step", "eval/score"))
    reach = [[abs(row[f"eval/{end}"] - row["eval/score"]) for row in held_out] for end in ("low", "high")]
    axes.errorbar(steps, scores, reach, fmt="D", capsize=3, label="held-out prompts, with the 95% interval")
    axes.set(xlabel="step", ylabel="share right", ylim=(0, 1.05))
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    return figure


if __name__ == "__main__":
    draw(read_lines(Path(sys.argv[1]))).savefig(IMAGE)
