"""Finds the checkpoint, the metrics and the compute settings that a resumed run goes on from."""

import shutil
from collections.abc import Callable

from rollwise.config.changes import changed
from rollwise.config.schema import Config
from rollwise.errors import InputError
from rollwise.learner.checkpoints import CHECKSUMS, DamagedCheckpointError, Position, read_position, verify
from rollwise.models.compute_config import ComputeConfig, choose_compute
from rollwise.models.devices import choose_device
from rollwise.records.files import writing
from rollwise.records.format import Row
from rollwise.records.reading import CHECKPOINT_ROW, Run
from rollwise.trainer.logger import ProgressLogger
from rollwise.trainer.resuming import FIX


def resume_position(earlier: Run | None, config: Config, logger: ProgressLogger) -> Position:
    """`require_resumable` has passed."""
    if earlier is None:
        return Position()
    root, changes = earlier.paths.root, changed(earlier.config, config)
    if not (steps := earlier.checkpoint_steps()):
        logger.notice(f"{root} has no complete checkpoint, so the run starts again from step 0.")
        return Position()

    position = _last_whole_position(earlier, steps, logger)
    if position.step > config.run.steps:
        raise InputError(f"{root} is at step {position.step}, past run.steps={config.run.steps}. {FIX}")
    logger.notice(f"Resuming {root} from step {position.step}.")
    for change in changes:
        logger.notice(f"Changed: {change}")
    # Changed settings may fill a batch again, so the count towards batch.max_empty_steps restarts.
    return position.model_copy(update={"empty_steps": 0}) if changes else position


def _last_whole_position(run: Run, steps: list[int], logger: ProgressLogger) -> Position:
    damage: list[DamagedCheckpointError] = []
    for step in reversed(steps):
        try:
            verify(run.paths.checkpoint(step))
            position = read_position(run.paths.checkpoint(step))
        except DamagedCheckpointError as error:
            damage.append(error)
            continue
        for each in damage:
            logger.notice(f"{each.file} {each.fault}, so the run goes back to step {step}.")
        return position
    faults = "; ".join(f"{each.file} {each.fault}" for each in damage)
    raise InputError(
        f"No checkpoint of {run.paths.root} is whole: {faults}. Restore one, or choose another run.dir. To load one "
        f"without its checksums, delete its {CHECKSUMS} and {CHECKPOINT_ROW}."
    )


def rows_until(earlier: Run | None, step: int, logger: ProgressLogger) -> list[Row]:
    """The metrics that a run resumed at `step` keeps. It says which are lost."""
    if earlier is None or not step:
        return []
    rows, damaged = earlier.recovered_metrics()
    rows, path = [row for row in rows if row["step"] <= step], earlier.paths.metrics
    if damaged:
        with writing(copy := path.with_name(f"damaged-{path.name}")):
            shutil.copyfile(path, copy)
        logger.notice(f"{path}, line {damaged[0]}, is damaged ({len(damaged)} in all). The file is kept as {copy}.")
    lost = set(range(1, step + 1)) - {int(row["step"]) for row in rows}
    if lost or not path.exists():
        unranked = ", ".join(f"step-{each}" for each in earlier.checkpoint_steps() if each in lost)
        kept = f" These checkpoints may be the best, and are never deleted: {unranked}." if unranked else ""
        state = "is incomplete" if path.exists() else "is missing"
        logger.notice(f"{path} {state}: the metrics of {len(lost)} of {step} steps are lost.{kept}")
    return rows


def compute_for(earlier: Run | None, config: Config, notify: Callable[[str], None] | None = None) -> ComputeConfig:
    """The device, dtype and kernels that the run began with, if they are available, so that it repeats exactly."""
    device = choose_device(config.model.device, notify)
    if earlier is not None and earlier.config.model.dtype == config.model.dtype:
        plan = earlier.header["plan"]
        if plan["device"] == device:
            return ComputeConfig(plan["device"], plan["dtype"], plan["prepacked"]).for_this_machine()
    return choose_compute(config.model)
