"""A whole training run, from its checked inputs to its saved model."""

import shutil
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from shlex import quote

from rollwise.config.schema import Config
from rollwise.diagnosis.live import RunMonitor
from rollwise.diagnosis.report import write_report
from rollwise.diagnosis.reward_audit.result import Audit
from rollwise.errors import InputError, InterruptedRunError, RollwiseError
from rollwise.learner.checkpoints import Position
from rollwise.models.memory_plan import GIB
from rollwise.models.saved_adapter import rename_for_causal_lm
from rollwise.records.files import replacing
from rollwise.records.format import Header, RunPaths
from rollwise.records.reading import Run
from rollwise.records.trackers import Trackers
from rollwise.records.writing import Recorder
from rollwise.trainer.auditing import audit_for_training
from rollwise.trainer.checkpoint_manager import CheckpointManager
from rollwise.trainer.header import header_for, seen_rewards
from rollwise.trainer.inputs import Inputs
from rollwise.trainer.job import Job
from rollwise.trainer.logger import ProgressLogger
from rollwise.trainer.loop import Loop
from rollwise.trainer.methods import reinforcement, supervised
from rollwise.trainer.restoring import resume_position, rows_until
from rollwise.trainer.resuming import date_of
from rollwise.trainer.signals import Interrupt
from rollwise.trainer.stopping import StopReason
from rollwise.trainer.task import Task, load_task
from rollwise.trainer.teacher import open_teacher
from rollwise.trainer.train_result import TrainResult
from rollwise.trainer.vision import require_trainable_images
from rollwise.trainer.wiring import Components, load_components, plan_model


def train_model(
    job: Job, inputs: Inputs, earlier: Run | None, root: Path, logger: ProgressLogger
) -> tuple[TrainResult, Interrupt]:
    """The caller passes the interrupt on, once it has closed the inputs."""
    config, recorder, interrupt = inputs.config, Recorder(root), Interrupt()
    position = resume_position(earlier, config, logger)
    task = load_task(inputs, logger, date_of(earlier))
    require_trainable_images(config, task.train.has_images)  # the rows with images may all have been dropped
    task = _with_teacher(task, logger)
    if config.is_supervised and config.reward.functions and task.held_out is None:
        logger.notice("reward.functions has no effect on supervised training. Measure it with run.eval_every.")
    _check_epochs(task, position.step, root, logger)
    planned = plan_model(task, earlier, logger, learns=True, folder=root)
    header = header_for(earlier, job, task, position.step, logger)  # it reads a sample of the weights
    if earlier is not None:
        position.seen_rewards = seen_rewards(earlier, position, job, task)
    audit = audit_for_training(task.config, task.train, task.scorer, task.reply_ids, logger)
    components = load_components(task, planned, logger)
    try:
        reason = _run_loop(config, earlier, task, components, header, audit, position, recorder, logger, interrupt)
    except InterruptedRunError:
        logger.notice(f"Interrupted. {root} is saved, and the same command resumes it.")
        interrupt.pass_on()
        raise
    with interrupt.listening():
        step = int(max([position.step, *(row["step"] for row in recorder.rows)]))
        # The user may have added files to a model that is up to date.
        if header["model_step"] != step or (config.model.lora and not recorder.paths.adapter.exists()):
            _save_model(task, components, recorder.paths)
            header["model_step"] = step
            recorder.write_config(config, header)
        _write_report(recorder.paths, logger)
    return TrainResult(root, recorder.paths.model, recorder.rows, reason.ok, reason.message), interrupt


def _with_teacher(task: Task, logger: ProgressLogger) -> Task:
    if not task.config.has_teacher:
        return task
    teacher = open_teacher(task.config, task.train, task.chat, task.model_config, task.closers, logger.notice)
    return replace(task, teacher=teacher, longest=max(task.longest, 0 if teacher.server else teacher.longest))


def _save_model(task: Task, components: Components, paths: RunPaths) -> None:
    if task.config.model.lora:
        with replacing(paths.adapter) as folder:
            components.learner.save_adapter(folder)
            if not task.train.has_images:
                rename_for_causal_lm(folder, task.model_config)
    with replacing(paths.model) as folder:
        components.learner.save_model(folder, task.chat.tokenizer)
        task.chat.save_end_tokens(folder)
        task.chat.save_processor(folder)


def _check_epochs(task: Task, step: int, root: Path, logger: ProgressLogger) -> None:
    run = task.config.run
    if run.epochs is None:
        return
    ending = f"With run.epochs={run.epochs:g} and {len(task.train):,} prompts, the run ends at step {run.steps:,}."
    if step > run.steps:
        raise InputError(f"{ending} {root} is past that, at step {step}. Raise run.epochs, or set it to null.")
    logger.notice(ending)


def _run_loop(
    as_given: Config,
    earlier: Run | None,
    task: Task,
    components: Components,
    header: Header,
    audit: Audit,
    position: Position,
    recorder: Recorder,
    logger: ProgressLogger,
    interrupt: Interrupt,
) -> StopReason:
    config, learner, step = task.config, components.learner, position.step
    if step:
        learner.load_weights(recorder.paths.checkpoint(step))
        learner.load_optimizer(recorder.paths.checkpoint(step))

    _require_room(recorder.paths, components.shape.trained)
    header["plan"] = components.plan
    checkpoint_manager = CheckpointManager(recorder, learner, config.run)
    for folder in checkpoint_manager.set_aside_after(step):
        logger.notice(f"The damaged checkpoint is kept as {folder}.")
    # Stored as given, so that raising run.epochs on the run's own config.yaml extends the run.
    for name in recorder.begin(as_given, header, step, rows_until(earlier, step, logger)):
        logger.notice(f"The checkpoint {name} was left half written, and is discarded.")
    recorder.write_audit(audit.to_json())
    logger.begin(recorder.rows, config.run.steps)
    method = supervised if config.is_supervised else reinforcement
    source, run_eval = method(task, components, position, interrupt.check)

    with closing(Trackers(config, recorder.paths.root, logger.notice, step)) as trackers, interrupt.listening():
        loop = Loop(
            config=config,
            source=source,
            learner=learner,
            evaluate=run_eval if task.held_out is not None else None,
            callbacks=task.plugins.callbacks,
            recorder=recorder,
            checkpoint_manager=checkpoint_manager,
            monitor=RunMonitor(config, components.compute.dtype, list(recorder.rows)),
            trackers=trackers,
            logger=logger,
            interrupt=interrupt,
            step=step,
            empty_steps=min(position.empty_steps, len(recorder.rows)),
        )
        return loop.run()


def _write_report(paths: RunPaths, logger: ProgressLogger) -> None:
    """The model is saved by now, so no fault here may fail the run."""
    try:
        write_report([paths.root])
    except Exception as error:
        with suppress(OSError):
            paths.report.unlink()  # one from before the run was resumed would mislead
        cause = str(error) if isinstance(error, RollwiseError) else f"{type(error).__name__}: {error}."
        logger.notice(f"The report was not written: {cause} To try again: rollwise report {quote(str(paths.root))}")


def _require_room(paths: RunPaths, trained: int) -> None:
    """Refuses a disk that is too small now, and not at the first checkpoint."""
    needed = 12 * trained  # a weight and its two moments
    if (free := shutil.disk_usage(paths.root).free) < needed:
        raise InputError(
            f"A checkpoint takes {needed / GIB:.1f} GiB, and the disk of {paths.root} has {free / GIB:.1f} GiB free. "
            "Make room, or choose another run.dir."
        )
