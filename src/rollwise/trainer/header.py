"""Compares a run's header with the data and the code that it is resumed with, and makes the new header."""

from importlib.metadata import version

from rollwise.config.changes import changed
from rollwise.config.schema import Config
from rollwise.diagnosis.legacy import legacy_ranges
from rollwise.errors import InputError
from rollwise.learner.checkpoints import Position
from rollwise.models.fingerprint import weights_fingerprint
from rollwise.records.format import FORMAT, Header
from rollwise.records.reading import Run, best_step
from rollwise.rewards.ranges import SeenValues
from rollwise.trainer.inputs import reward_code_names
from rollwise.trainer.job import Job
from rollwise.trainer.logger import ProgressLogger
from rollwise.trainer.plugins import plugin_names
from rollwise.trainer.resuming import date_of, require_same_prompts
from rollwise.trainer.task import Task
from rollwise.user_code.fingerprint import changed_values, code_digest, uncompared_values

_NO_CODE = code_digest([], {})
_LIBRARIES = ("rollwise", "torch", "transformers", "peft")
_AFFECT_EVALUATION = ("eval.", "data.", "reward.functions", "sampling.", "environment.")


def header_for(earlier: Run | None, job: Job, task: Task, step: int, logger: ProgressLogger) -> Header:
    """The header of config.yaml, except for its `plan`. Refuses data or code that the run cannot go on with."""
    config, fingerprint = job.config, task.train.fingerprint
    code, compared_from = code_digest(reward_code_names(config), job.functions), 0
    plugins = code_digest(plugin_names(config), job.functions)
    if earlier is not None:
        require_same_prompts(earlier, task.train)
    earlier_best: list[int] = []
    model_step = None
    if earlier is not None and step:
        saved = earlier.header
        has_model = earlier.paths.model.exists()
        model_step = step if has_model and saved.get("model_step") == step else None
        # Older run folders do not say which step their model is from.
        finished = has_model and saved.get("model_step", step) == step == task.config.run.steps
        edited = _edits(saved["code"] != code, saved.get("code_values"), task.reward_values)
        plugin_edits = _edits(saved.get("plugins", _NO_CODE) != plugins, saved.get("plugin_values"), task.plugin_values)
        uncompared = uncompared_values(saved.get("code_values", {}), task.reward_values)
        uncompared += uncompared_values(saved.get("plugin_values", {}), task.plugin_values)
        if uncompared:
            logger.notice(
                f"The run may have begun under another version of Python, so an edit to {', '.join(uncompared[:5])} "
                "cannot be noticed. If you have edited code since, choose another run.dir."
            )
        if edited or plugin_edits:
            scored_by = "agent or rewards" if config.environment.has_agent else "rewards, tools or environment"
            what = scored_by if edited else "loss, advantage, group filter or callbacks"
            what += f" ({', '.join((edited or plugin_edits)[:5])} changed)"
            if finished:
                raise InputError(
                    f"{earlier.paths.root} has finished, and was trained with other code for its {what}. "
                    "Choose another run.dir to train with this code, or raise run.steps to go on with it."
                )
            logger.notice(f"Changed: the code of the {what}.")
        rescored = bool(edited) or any(
            change.key.startswith(_AFFECT_EVALUATION) and not (change.is_placement or change.key.endswith("concurrent"))
            for change in changed(earlier.config, config)
        )
        earlier_best = saved.get("earlier_best", [])
        steps = [each for each in earlier.checkpoint_steps() if each <= step]
        if rescored and (best := best_step(earlier.recovered_metrics()[0], steps, saved["compared_from"])):
            earlier_best = [*earlier_best, best]
            logger.notice(
                f"Later evaluations may not be comparable, so the search for the best checkpoint starts again. The "
                f"best so far, step-{best}, is kept."
            )
        compared_from = step + 1 if rescored else min(earlier.header["compared_from"], step + 1)
    starting_weights = earlier.header.get("starting_weights") if earlier is not None and step else None
    teacher_weights = weights_fingerprint(task.teacher.model)["base"] if task.teacher and task.teacher.model else None
    same_teacher = earlier is not None and step and earlier.config.teacher.name == config.teacher.name
    if earlier is not None and same_teacher and earlier.header.get("teacher_weights") != teacher_weights:
        logger.notice(f"Changed: the weights of the teacher, {config.teacher.name}.")
    return Header(
        format=FORMAT,
        versions={name: version(name) for name in _LIBRARIES},
        data=fingerprint,
        code=code,
        code_values=task.reward_values,
        plugins=plugins,
        plugin_values=task.plugin_values,
        began=date_of(earlier).isoformat(),
        compared_from=compared_from,
        earlier_best=earlier_best,
        model_step=model_step,
        starting_weights=starting_weights or weights_fingerprint(config.model),
        teacher_weights=teacher_weights,
        images=task.train.has_images,
        plan={},
    )


def _edits(digest_differs: bool, saved_values: dict[str, str] | None, values: dict[str, str]) -> list[str]:
    """What has changed in the user's code. Older run folders have only the digest."""
    if saved_values is None:
        return ["the code"] if digest_differs else []
    return changed_values(saved_values, values)


def seen_rewards(run: Run, position: Position, job: Job, task: Task) -> SeenValues:
    """Empty if the job's rewards are not the run's, as the old values then say nothing of the new ranges."""
    code = code_digest(reward_code_names(job.config), job.functions)
    edited = _edits(run.header["code"] != code, run.header.get("code_values"), task.reward_values)
    if edited or _calls(job.config) != _calls(run.config):
        return {}
    if "seen_rewards" in position.model_fields_set:
        return position.seen_rewards
    # rollwise 0.1 did not save them, but its rollouts have them.
    return legacy_ranges(run, [step for step in run.rollout_steps() if step <= position.step]).seen


def _calls(config: Config) -> list[object]:
    return [(function.name, function.args) for function in config.reward.functions]
