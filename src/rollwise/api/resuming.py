"""Decides how a run goes on from what its folder holds."""

from datetime import date

from rollwise.config.changes import changed
from rollwise.config.schema import Config
from rollwise.errors import InputError
from rollwise.learning.checkpoints import Position, read_position
from rollwise.loop.listener import Listener
from rollwise.model.kernels import Kernels, can_prepack, choose_device, choose_kernels
from rollwise.records.reading import Run

FIX = "Undo that, or choose another run.dir."


def resume_position(earlier: Run | None, config: Config, listener: Listener) -> Position:
    if earlier is None:
        return Position()
    root, changes = earlier.paths.root, changed(earlier.config, config)
    if (breaking := [str(change) for change in changes if change.breaks_resume]) and has_trained(earlier):
        raise InputError(f"{root} holds a run that cannot go on with {'; '.join(breaking)}. {FIX}")
    if not (steps := earlier.checkpoint_steps()):
        if earlier.paths.model.exists():
            raise InputError(f"{root} holds a trained model but no checkpoint to resume from. Choose another run.dir.")
        listener.notice(f"{root} has no complete checkpoint, so the run starts again from step 0.")
        return Position()

    position = read_position(earlier.paths.checkpoint(steps[-1]))
    if position.step > config.run.steps:
        raise InputError(f"{root} is at step {position.step}, past run.steps={config.run.steps}. {FIX}")
    listener.notice(f"Resuming {root} from step {position.step}.")
    for change in changes:
        listener.notice(f"Changed: {change}")
    # New settings deserve a fresh chance to fill a batch.
    return position.model_copy(update={"empty_steps": 0}) if changes else position


def date_of(run: Run | None) -> date:
    return date.today() if run is None else date.fromisoformat(str(run.header["began"]))


def kernels_for(earlier: Run | None, config: Config) -> Kernels:
    """Those that the run began with, so that it repeats exactly, wherever they can still be had."""
    if earlier is not None and earlier.config.model.dtype == config.model.dtype:
        plan = earlier.header["plan"]
        if plan["device"] == choose_device(config.model.device):
            return Kernels(plan["device"], plan["dtype"], plan["prepacked"] and can_prepack(plan["dtype"]))
    return choose_kernels(config.model)


def has_trained(run: Run) -> bool:
    """A run that failed at start-up has nothing to protect."""
    return bool(run.rollout_steps() or run.checkpoint_steps())
