"""An experiment's figures and its plot, with and without the fault."""

from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure

from benchmarks.lab.experiments import Experiment
from benchmarks.lab.running import Lab
from rollwise.records.format import Row
from rollwise.records.reading import open_run

LAST_STEPS = 10
STYLES = ({"color": "#0072b2"}, {"color": "#d55e00", "linestyle": "--"})


def compare(lab: Lab, experiment: Experiment, seeds: list[int], plots: Path) -> None:
    sides = {
        label: [open_run(lab.folder(trial, seed)).metrics() for seed in seeds]
        for label, trial in (("without the fault", experiment.sound), (experiment.fault, experiment.faulty))
    }
    print(f"\n| at the end, by seed | {' | '.join(sides)} |\n|---|---|---|")
    for metric in experiment.metrics:
        cells = (", ".join(f"{_final(rows, metric):.3g}" for rows in runs) for runs in sides.values())
        print(f"| `{metric}` | {' | '.join(cells)} |")

    figure = Figure(figsize=(10, 2.9), layout="constrained")
    for axes, metric in zip(figure.subplots(1, len(experiment.metrics)), experiment.metrics, strict=True):
        lines = {}
        for (label, runs), style in zip(sides.items(), STYLES, strict=True):
            for rows in runs:
                curve = _curve(rows, metric)
                [lines[label]] = axes.plot(list(curve), list(curve.values()), linewidth=1.2, **style)
        axes.set(title=metric, xlabel="step")
        axes.set_ylim(bottom=-0.02 * axes.get_ylim()[1])
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(lines.values(), lines, loc="outside upper center", ncols=2, frameon=False)
    plots.mkdir(parents=True, exist_ok=True)
    figure.savefig(plots / f"lab-{experiment.sound.name}.png", dpi=80)


def _curve(rows: list[Row], metric: str) -> dict[float, float]:
    return {row["step"]: row[metric] for row in rows if metric in row}


def _final(rows: list[Row], metric: str) -> float:
    """The last evaluation, or the mean of the last steps."""
    return fmean(list(_curve(rows, metric).values())[-1 if metric.startswith("eval/") else -LAST_STEPS :])
