"""`rollwise probe`: refuses all that it can without torch, and then starts the probe."""

from collections.abc import Sequence
from dataclasses import replace

from rollwise.algorithms.plugins import PluginFinder
from rollwise.config.checks import require_trainable
from rollwise.config.schema import AlgorithmSettings, Config, SamplingSettings, TeacherSettings
from rollwise.diagnosis.probe import Probe
from rollwise.errors import InputError
from rollwise.models.out_of_memory import explaining_out_of_memory
from rollwise.models.sources import find_source
from rollwise.trainer.heavy_imports import gc_paused
from rollwise.trainer.inputs import open_inputs
from rollwise.trainer.job import Job
from rollwise.trainer.job_data import read_data
from rollwise.trainer.logger import ProgressLogger
from rollwise.trainer.plugins import Plugins

MIN_GROUPS = 2
_MAX_SECONDS = 1_000_000  # a wait overflows on a far larger time-out


def run_probe(
    job: Job,
    count: int,
    logger: ProgressLogger,
    seconds: float | None = None,
    rescore: bool | None = None,
    arguments: Sequence[str] | None = None,
) -> Probe:
    """`arguments` are the command's own, if it was one. By default, `rescore` is true unless a reward is a judge."""
    require_trainable(job.config)
    if count < MIN_GROUPS:
        raise InputError(f"A probe needs at least {MIN_GROUPS} groups, not {count}.")
    if seconds is not None and not 0 < seconds < _MAX_SECONDS:
        raise InputError(f"--seconds must be above 0 and under {_MAX_SECONDS:,}, but is {seconds:g}.")
    data, as_rl = read_data(job, hold_out=False), _as_rl(job.config, logger)
    # Supervised data is opened as such, or a chat's last reply would become part of its prompt.
    opened = job if job.config.is_supervised else replace(job, config=as_rl)
    with open_inputs(opened, data, logger) as inputs, explaining_out_of_memory():
        if job.config.is_supervised:
            inputs = replace(inputs, plugins=Plugins.of(as_rl, PluginFinder(job.functions), logger.notice))
        find_source(job.config.model)
        with gc_paused():
            from rollwise.trainer.probe_run import probe_model

        return probe_model(job, inputs, as_rl, count, logger, seconds, rescore, arguments)


def _as_rl(config: Config, logger: ProgressLogger) -> Config:
    """The probe asks what RL would find, so it leaves out a teacher and supervised training."""
    scores_itself = config.environment.has_instances or config.environment.has_agent
    if not (scores_itself or any(not function.monitor for function in config.reward.functions)):
        raise InputError(
            "The probe judges a model by its rewards, and these settings have none that counts in the score. Name one "
            "in reward.functions, without monitor. Supervised training and distillation need no probe."
        )
    changes: dict[str, object] = {"teacher": TeacherSettings()}
    if config.is_supervised or config.distills_only:
        logger.notice("These settings do not train on the rewards. The probe says whether RL on them could start.")
        size = config.sampling.group_size if config.sampling.group_size > 1 else SamplingSettings().group_size
        sampling = config.sampling.model_copy(update={"group_size": size})
        changes |= {"algorithm": AlgorithmSettings(), "sampling": sampling}
    elif config.has_teacher:
        logger.notice("The probe leaves out the teacher, from the verdict and from the time of a step.")
    return config.model_copy(update=changes)
