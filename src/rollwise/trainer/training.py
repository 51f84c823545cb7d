"""`rollwise train`: refuses all that it can without torch, and then starts the run."""

from dataclasses import replace
from pathlib import Path

from rollwise.config.changes import default_run_dir
from rollwise.config.checks import require_trainable
from rollwise.data.teacher_prompts import teacher_prompts
from rollwise.errors import InputError
from rollwise.models.out_of_memory import explaining_out_of_memory
from rollwise.models.sources import ModelSource, find_source, require_folder
from rollwise.records.format import RunPaths
from rollwise.records.reading import Run
from rollwise.records.trackers import require_trackers
from rollwise.records.writing import claim
from rollwise.trainer.heavy_imports import gc_paused
from rollwise.trainer.inputs import Inputs, open_inputs
from rollwise.trainer.job import Job
from rollwise.trainer.job_data import read_data
from rollwise.trainer.logger import ProgressLogger
from rollwise.trainer.resuming import has_trained, require_resumable, require_same_prompts
from rollwise.trainer.train_result import TrainResult
from rollwise.trainer.vision import require_trainable_images


def run_training(job: Job, logger: ProgressLogger) -> TrainResult:
    if job.blockers:
        raise InputError("\n".join(["Training cannot start:", *job.blockers]))
    require_trainable(job.config)
    require_trackers(job.config)
    root = Path(job.config.run.dir or default_run_dir(job.config)).expanduser()
    config = job.config.model_copy(update={"run": job.config.run.model_copy(update={"dir": str(root)})})
    data = read_data(job, hold_out=config.run.eval_every is not None)

    with claim(root) as earlier, explaining_out_of_memory():
        if earlier is not None:
            require_resumable(earlier, config)
        resuming = earlier is not None and has_trained(earlier)
        with open_inputs(replace(job, config=config), data, logger, resuming) as inputs:
            _check_training(inputs, earlier, root)
            with gc_paused():
                from rollwise.trainer.training_run import train_model

            result, interrupt = train_model(job, inputs, earlier, root, logger)
    interrupt.pass_on()  # a signal that came during the last save
    return result


def _check_training(inputs: Inputs, earlier: Run | None, root: Path) -> None:
    config, train = inputs.config, inputs.data.train
    may_drop_rows = "drop" in (config.data.long_prompts, config.data.bad_rows)  # once the tokenizer has seen them
    if earlier is not None and not may_drop_rows:
        require_same_prompts(earlier, train)
    require_trainable_images(config, train.has_images)
    if config.has_teacher:
        teacher_prompts(config.teacher.prompt_template, train)
        if config.teacher.url is None:
            require_folder(str(config.teacher.name), "teacher.name")
    _require_own_folder(find_source(config.model), root)  # last, as a name on the hub needs transformers


def _require_own_folder(source: ModelSource, root: Path) -> None:
    paths = RunPaths(root.resolve())
    for location in filter(None, (source.weights, *source.merged, source.continued)):
        if location.is_local and Path(location.name).resolve() in (paths.model, paths.adapter):
            raise InputError(
                f"model.name: this run starts from {location.name}, which it would overwrite. Choose another "
                "run.dir for a new stage, or keep the run's own model.name and raise run.steps to extend it."
            )
