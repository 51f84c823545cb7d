"""`rollwise.train`, `rollwise.evaluate` and `rollwise.probe`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rollwise.diagnosis.probe import Probe
from rollwise.errors import InputError
from rollwise.trainer.export import find_checkpoint
from rollwise.trainer.job import Code, Overrides, PathLike, Reward, Settings, job_from_python
from rollwise.trainer.logger import ProgressLogger
from rollwise.trainer.probing import run_probe
from rollwise.trainer.standalone_evaluation import run_evaluation
from rollwise.trainer.train_result import TrainResult
from rollwise.trainer.training import run_training


def train(
    model: PathLike | None = None,
    data: Any = None,
    rewards: Reward | Sequence[Reward] | None = None,
    config: Settings = None,
    *,
    eval_data: Any = None,
    tools: Sequence[Code] = (),
    environment: Code | None = None,
    agent: Code | None = None,
    overrides: Overrides = None,
    waive: Sequence[str] = (),
    loss: Code | None = None,
    advantage: Code | None = None,
    callbacks: Code | Sequence[Code] | None = None,
) -> TrainResult:
    """Trains a model, or resumes the run that the same call began.

    Args:
        model: A hub name or a folder.
        data: A file, a hub name, a list of dicts or a `datasets.Dataset`.
        rewards: Functions, built-in names, `file.py:name`, or dicts of `name` and any other keys of
            `reward.functions`, such as `weight`, `args`, `shaping` and `monitor`.
        config: Nested settings, a YAML file or a recipe's name. The other arguments override it.
        eval_data: Held-out prompts, in any form that `data` takes.
        tools: Typed functions that the model may call.
        environment: A class that is made once for each episode.
        agent: A function of `base_url`, `api_key`, `model`, `prompt` and the row's columns, which plays an episode by
            calling that endpoint. It returns the score, a reward for each call, or None to leave that to `rewards`.
        overrides: Settings on top of `config`, such as `{"run.steps": 5}` or `["run.steps=5"]`.
        waive: Keys of a NeMo-RL or torchforge file to go on without.
        loss: A built-in policy loss's name, or a function of `rollwise.Tokens`.
        advantage: A built-in estimator's name, or a function of a `rollwise.ScoredGroup`.
        callbacks: Functions that are called with each row of metrics. One that returns True ends the run.
    """
    logger = ProgressLogger()
    plugins = {"algorithm.loss": loss, "algorithm.advantage": advantage, "run.callbacks": callbacks}
    plugins = {key: value for key, value in plugins.items() if value is not None}
    job = job_from_python(
        config,
        model,
        {"train": data, "eval": eval_data},
        rewards,
        overrides,
        waive,
        logger,
        tools,
        environment,
        plugins,
        agent,
    )
    result = run_training(job, logger)
    logger.notice(result.message)
    return result


def evaluate(
    model: PathLike | None = None,
    data: Any = None,
    rewards: Reward | Sequence[Reward] | None = None,
    config: Settings = None,
    *,
    run: PathLike | None = None,
    step: int | str | None = None,
    tools: Sequence[Code] = (),
    environment: Code | None = None,
    agent: Code | None = None,
    overrides: Overrides = None,
    out: PathLike | None = None,
) -> dict[str, float]:
    """Returns the `eval/*` metrics on all of `data`, or on the held-out prompts of the settings.

    With `run`, a run folder gives the settings and the weights: its last checkpoint, or `step`, which may be "best".
    `out` is a .jsonl, .json or .csv file to save every answer in. The other arguments are as in `train`.
    """
    if run is None and step is not None:
        raise InputError("step names a checkpoint of a run. Give run too.")
    if run is not None and config is not None:
        raise InputError("A run has its own settings. Give changes to them as overrides, not as config.")
    logger, saved = ProgressLogger(), None if run is None else find_checkpoint(Path(run), step)
    settings = saved[0].paths.config if saved else config
    job = job_from_python(
        settings, model, {"eval": data}, rewards, overrides, (), logger, tools, environment, agent=agent
    )
    return run_evaluation(job, saved, logger, None if out is None else Path(out))


def probe(
    model: PathLike | None = None,
    data: Any = None,
    rewards: Reward | Sequence[Reward] | None = None,
    config: Settings = None,
    *,
    groups: int = 32,
    seconds: float | None = None,
    rescore: bool | None = None,
    tools: Sequence[Code] = (),
    environment: Code | None = None,
    agent: Code | None = None,
    overrides: Overrides = None,
) -> Probe:
    """Says from a few groups whether this model can learn this task.

    `seconds` and `rescore` are the command's `--seconds` and `--rescore`. The other arguments are as in `train`.
    """
    logger = ProgressLogger()
    return run_probe(
        job_from_python(
            config, model, {"train": data}, rewards, overrides, (), logger, tools, environment, agent=agent
        ),
        groups,
        logger,
        seconds,
        rescore,
    )
