"""`rollwise export`: finds a run's checkpoint, refuses all that it can without torch, and then writes it out."""

import os
from collections.abc import Callable
from pathlib import Path

from rollwise.errors import InputError
from rollwise.records.reading import Run, best_step, open_run
from rollwise.trainer import hub
from rollwise.trainer.heavy_imports import gc_paused


def find_checkpoint(folder: Path, step: int | str | None) -> tuple[Run, Path]:
    """`folder` is a run or one of its checkpoints. `step` is a number, `best`, or None for the last.

    The caller verifies the weights, which reads them all.
    """
    as_typed = Path(os.path.abspath(folder))  # noqa: PTH100 (`resolve` would follow a link to another disk)
    if as_typed.parent.name == "checkpoints" and folder.name.startswith("step-"):
        if step is not None:
            raise InputError(f"{folder} is one checkpoint already. Give the run's folder with a step, or no step.")
        folder, step = as_typed.parent.parent, folder.name.removeprefix("step-")
    run = open_run(folder)
    if not (steps := run.checkpoint_steps()):
        raise InputError(f"{folder} has no checkpoint yet.")
    if step == "best":
        chosen: int | str | None = best_step(run.recovered_metrics()[0], steps, run.header["compared_from"])
    else:
        chosen = steps[-1] if step is None else step
    if chosen is None:
        raise InputError(f"No checkpoint of {folder} was evaluated, so none is the best. Give a step's number.")
    if str(chosen) not in map(str, steps):
        raise InputError(f"{folder} has no checkpoint at step {chosen}. It has {', '.join(map(str, steps))}.")
    return run, run.paths.checkpoint(int(chosen))


def export_checkpoint(
    folder: Path,
    out: Path,
    step: int | str | None,
    dtype: str = "float32",
    adapter: bool = False,
    push: str | None = None,
    public: bool = False,
    notify: Callable[[str], None] = lambda _: None,
) -> Path:
    """Returns the checkpoint that was written to `out`. `push` is a repository on the hub."""
    if public and push is None:
        raise InputError("--public is for --push. Add --push USER/NAME, or leave it out.")
    run, checkpoint = find_checkpoint(folder, step)
    if adapter and not run.config.model.lora:
        raise InputError(f"--adapter: {run.paths.root} trained the full weights, so it has no adapter. Leave it out.")
    out = out.resolve()
    if push is None:  # with it, `out` may hold this very export already
        require_empty(out)
    else:
        hub.require_name_and_token(push)
    with gc_paused():
        from rollwise.trainer.export_files import write_export

    write_export(run, checkpoint, out, dtype, adapter, push, public, notify)
    return checkpoint


def require_empty(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists and is not an empty folder. Choose another.")
