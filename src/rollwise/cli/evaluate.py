"""`rollwise eval`."""

import json
import re
from pathlib import Path
from typing import Annotated

import typer

from rollwise.cli.config import Arguments, Step, settings_from
from rollwise.cli.findings import AsJson
from rollwise.errors import InputError
from rollwise.records.format import Row
from rollwise.text import plain
from rollwise.trainer.logger import ProgressLogger, held_out_figures

# The count of all prompts or of one source's, and not a function that is named prompts.
_PROMPT_COUNT = re.compile(r"(eval/(?:source/(?!.*/(?:function|monitor_failed)/).*/)?)prompts", re.DOTALL)

Out = Annotated[
    Path | None, typer.Option("--out", metavar="FILE", help="Save every answer in this .jsonl, .json or .csv file.")
]


def evaluate(arguments: Arguments = None, step: Step = None, as_json: AsJson = False, out: Out = None) -> None:
    """Score a model on held-out prompts. CONFIG may also be a run's folder, or one of its checkpoints."""
    from rollwise.trainer.export import find_checkpoint
    from rollwise.trainer.job import Job
    from rollwise.trainer.standalone_evaluation import run_evaluation

    arguments, saved = list(arguments or ()), None
    if arguments and len(arguments[0]) < 256 and Path(arguments[0]).is_dir():
        saved = find_checkpoint(Path(arguments[0]), step)
        arguments[0] = str(saved[0].paths.config)
    elif step is not None:
        raise InputError("--step names a checkpoint of a run. Give the run's folder first.")
    row = run_evaluation(Job.of(settings_from(arguments, None)), saved, ProgressLogger(), out)
    print(json.dumps(row) if as_json else plain(_evaluation_lines(row)))


def _evaluation_lines(row: Row) -> str:
    lines = []
    for prefix in [match[1] for name in row if (match := _PROMPT_COUNT.fullmatch(name))]:
        label = prefix.removeprefix("eval/").removeprefix("source/").removesuffix("/") or "all"
        figures = [f"{name} {text}" for name, text in held_out_figures(row, prefix).items()]
        figures += [f"{name.removeprefix(prefix)} {row[name]:.3f}" for name in row if name.startswith(f"{prefix}pass@")]
        if f"{prefix}length" in row:  # answers were sampled
            figures += [f"cut off {row[prefix + 'truncated']:.0%}", f"not scored {row[prefix + 'failed']:.0%}"]
            figures.append(f"length {row[prefix + 'length']:.0f}")
        lines.append(f"{label}, {row[prefix + 'prompts']:.0f} prompts: {'  '.join(figures)}")
        lines += _function_lines(_under(row, f"{prefix}function/"), _under(row, f"{prefix}monitor_failed/"))
    return "\n".join(lines)


def _function_lines(means: Row, failed: Row) -> list[str]:
    width = max(map(len, means | failed), default=0)
    lines = []
    for name in means | failed:
        figures = [f"{means[name]:.3f}"] if name in means else []
        figures += [f"failed on {100 * failed[name]:.3g}% of the answers"] if name in failed else []
        lines.append(f"  {name:<{width}}  {'  '.join(figures)}")
    return lines


def _under(row: Row, prefix: str) -> Row:
    return {name.removeprefix(prefix): value for name, value in row.items() if name.startswith(prefix)}
