"""What to change for each fault: `key=value` settings worked out from the run's own, wherever a setting can help."""

import json
import shlex
from collections.abc import Mapping

from rollwise.algorithms.plugins import PluginFinder, names_user_code
from rollwise.config.schema import BatchSettings, Config, OptimizerSettings, RewardFunction, usual_buffer
from rollwise.diagnosis import thresholds
from rollwise.episodes import Stop

LORA_LR_FACTOR = 10  # LoRA needs about this many times the learning rate of full fine-tuning

# Sentences for a run with a reward function that declares no range.
INFERRED_RANGE = "If a higher reward is possible, this is not mastery: declare reward.functions[].range."
IF_BEST = "If no higher score is possible, the model has nothing left to learn from these prompts."
IF_BEST_OR_NOT = f"{IF_BEST} Otherwise, check that the reward can give more, and that the model can earn it."
UNKNOWN_RANGE = "Whether these answers are right is not known: declare reward.functions[].range as [worst, best]."
DECLARE_RANGE = "declare the range of each reward function, and run again"

ROOM_OR_FORMAT = "`rollwise probe` tests whether more room would raise the score, or the model lacks the format."


def longer_answers(config: Config, limit: int) -> str:
    return _settings(config, {"sampling.max_new_tokens": limit})


def keep_cut_off(config: Config) -> str:
    return _settings(config, {"sampling.truncated": "keep"})


def raise_limit(config: Config, stop: Stop) -> str:
    """Raises whichever limit cut the episodes off."""
    if stop is Stop.TURNS:
        return _settings(config, {"environment.max_turns": 2 * config.environment.max_turns})
    if stop is Stop.TIME:
        return _settings(config, {"environment.timeout_s": 4 * config.environment.timeout_s})
    return longer_answers(config, 4 * config.sampling.max_new_tokens)


def penalize_length(config: Config) -> str:
    overlong = config.reward.overlong
    changes = {
        "reward.overlong.buffer_tokens": overlong.buffer_tokens
        if overlong
        else usual_buffer(config.sampling.max_new_tokens),
        "reward.overlong.penalty": 2 * overlong.penalty if overlong else 1.0,
    }
    return _settings(config, changes | ({"sampling.truncated": "auto"} if config.sampling.truncated == "drop" else {}))


def fix_scoring(config: Config, error: str | None) -> tuple[str, str]:
    """The cause and the remedy for an episode's scoring error, which is None if no rollouts are at hand."""
    error = error or ""
    timeouts = {"reward.timeout_s": config.reward.timeout_s, "environment.timeout_s": config.environment.timeout_s}
    for key, seconds in timeouts.items():
        if f"({key})" in error or (key == "reward.timeout_s" and error.startswith("math timed out")):
            return "It runs out of time", _settings(config, {key: 4 * seconds})
    if "raised SystemExit" in error:
        cause, fix = "The code calls sys.exit()", "return a score in place of calling sys.exit(), or catch SystemExit"
    elif " raised " in error:
        cause, fix = "The code raises an exception", "fix or catch that exception"
    elif error.startswith("the process running"):
        cause, fix = "A scoring process crashes or is killed", "check the function's memory use and native libraries"
    elif error.startswith(("judge ", "the judge")):
        cause, fix = "The judge gives no score", "check the judge's args and its server"
    elif " returned " in error:
        cause, fix = "The code returns something that cannot be used", "correct what it returns"
    else:
        cause, fix = "A reward function or the environment fails", "fix the error"
    return cause, f"{fix} (`rollwise show RUN --fate failed` prints the answers)"


def fix_zero_gradient(config: Config) -> str:
    if names_user_code(config.algorithm.loss):
        return _settings(config, {"algorithm.loss": "clip", "algorithm.loss_args": {}})
    return "check that the loss does not mask every token, and that model.lora.targets names layers that are used"


def fix_zero_advantages(config: Config) -> str:
    return _settings(config, {"algorithm.advantage": "grpo"}) or "check that shaping does not cancel the score"


def filter_on_score(config: Config) -> str:
    return _settings(
        config, {"batch.filter": "score", "batch.min_std": config.batch.min_std or BatchSettings().min_std}
    )


def less_shaping(config: Config, factor: float = 1 / 4) -> str:
    """The filter comes first: without it, shaping alone ranks the answers of a group that is all wrong."""
    if config.batch.keeps_flat_groups:
        return filter_on_score(config)
    changes: dict[str, object] = {}
    if config.reward.overlong:
        changes["reward.overlong.penalty"] = config.reward.overlong.penalty * factor
    # The list can only be set as a whole, and `args` may hold an API key, which must not appear in a report.
    if any(map(is_shaping, config.reward.functions)) and not any(each.args for each in config.reward.functions):
        changes["reward.functions"] = [
            function.model_dump(exclude_defaults=True)
            | ({"weight": float(f"{function.weight * factor:.3g}")} if is_shaping(function) else {})
            for function in config.reward.functions
        ]
    return _settings(config, changes) or filter_on_score(config) or smaller_updates(config)


def discourage_blank_answers(config: Config) -> str:
    return less_shaping(config) if config.reward.overlong else add_kl_penalty(config)


def sample_more_widely(config: Config, flat_share: float) -> str:
    sampling = config.sampling
    wider = {"sampling.temperature": max(1.0, sampling.temperature), "sampling.top_p": 1.0, "sampling.top_k": 0}
    if config.batch.filter == "none":
        return _settings(config, wider | {"batch.filter": "score"})
    size = max(8, 2 * sampling.group_size)
    # Even if all prompts were equally hard, a group of that size would be flat this often.
    if flat_share ** (size / sampling.group_size) > thresholds.FLAT.normal:
        return _settings(config, wider) or "use prompts that the model solves some of the time"
    return _settings(config, wider) or _settings(config, {"sampling.group_size": size})


def larger_groups(config: Config) -> str:
    return _settings(config, {"sampling.group_size": 4 * config.sampling.group_size})


def make_harder(config: Config) -> str:
    return _settings(config, {"sampling.temperature": max(1.0, config.sampling.temperature)}) or "use harder prompts"


def revisit_flat_hint(config: Config) -> str:
    """A sentence to add to a finding's cause, or nothing. The setting saves time, but does not fix the fault."""
    if config.batch.revisit_flat < 1 or config.batch.keeps_flat_groups:
        return ""
    return (
        " If the run passes over its prompts several times, batch.revisit_flat=0.1 wastes fewer samples on flat ones."
    )


def reduce_mismatch(config: Config, dtype: str) -> str:
    exact = {"sampling.top_p": 1.0, "sampling.top_k": 0} | ({"model.dtype": "float32"} if dtype != "float32" else {})
    return _settings(config, exact) or (
        "check that the sampler gets every update, and has the learner's model, tokenizer and precision, unquantised"
    )


def correction_hint(config: Config) -> str:
    """A sentence to add to a finding's cause, or nothing. The setting limits the harm, and leaves the mismatch."""
    algorithm = config.algorithm
    # Whether a user's loss takes a correction is known only to its code, which the doctor never runs.
    if names_user_code(algorithm.loss) or not PluginFinder().loss(algorithm).needs.correction:
        return ""
    stronger = _settings(config, {"algorithm.correction": "token" if algorithm.correction == "none" else "token_mask"})
    return stronger and f" Meanwhile, {stronger} limits the harm."


def reduce_staleness(config: Config, share: float = 1.0) -> str:
    """`share` is how much of the present lag would be harmless."""
    lag = int(config.run.max_staleness * min(share, 1 / 4))
    return _settings(config, {"run.max_staleness": lag}) or smaller_updates(config)


def larger_updates(config: Config, update_norm: float) -> str:
    usual = OptimizerSettings().lr * (LORA_LR_FACTOR if config.model.lora else 1)
    factor = min(thresholds.USEFUL_UPDATE_NORM / update_norm, 1000) if update_norm else 10
    return _settings(config, {"optimizer.lr": float(f"{max(usual, factor * config.optimizer.lr):.0e}")})


def smaller_updates(config: Config, divisor: int = 5) -> str:
    changes = {"optimizer.lr": config.optimizer.lr / divisor, "batch.passes": 1}
    clipped = {"optimizer.max_grad_norm": config.optimizer.max_grad_norm or 1.0}
    return _settings(config, changes | clipped) or _settings(config, {"batch.groups": 2 * config.batch.groups})


def add_kl_penalty(config: Config) -> str:
    changes = {"algorithm.kl_coef": max(0.02, 2 * config.algorithm.kl_coef), "optimizer.lr": config.optimizer.lr / 2}
    return _settings(config, changes)


def stop_sooner(config: Config, best_step: int) -> str:
    return (_settings(config, {"run.steps": best_step}) if best_step else "") or "train on more prompts"


def is_shaping(function: RewardFunction) -> bool:
    by_default = function.name == "think_format" and not function.monitor
    return by_default if function.shaping is None else function.shaping


def _settings(config: Config, changes: Mapping[str, object]) -> str:
    """The changes that differ from the run's settings, as shell arguments."""
    return " ".join(
        f"{key}={shlex.quote(_as_yaml(value))}" for key, value in changes.items() if value != _setting(config, key)
    )


def _setting(section: object, key: str) -> object:
    for name in key.split("."):
        section = getattr(section, name, None)
    return section


def _as_yaml(value: object) -> str:
    if isinstance(value, float):
        digits, _, exponent = f"{value:.4g}".partition("e")
        # YAML 1.1 reads 1e-06 as text, and 1.0e-06 as a number.
        return f"{float(digits)}e{exponent}" if exponent else digits
    return json.dumps(value, default=str) if isinstance(value, list | dict) else str(value)
