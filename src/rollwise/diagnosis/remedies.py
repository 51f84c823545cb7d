"""The settings to change for each fault, worked out from the run's own. Each remedy changes at least one."""

import json
import shlex
from collections.abc import Mapping

from rollwise.config.schema import BatchSettings, Config, OptimizerSettings, RewardFunction, usual_buffer
from rollwise.diagnosis import thresholds
from rollwise.episodes import Stop

_LORA_LR_FACTOR = 10  # adapters need about this much more than whole models


def longer_answers(config: Config, limit: int) -> str:
    return _settings(config, {"sampling.max_new_tokens": limit})


def more_room(config: Config, stop: Stop) -> str:
    """More of what episodes ran out of."""
    if stop is Stop.TURNS:
        return _settings(config, {"environment.max_turns": 2 * config.environment.max_turns})
    if stop is Stop.TIME:
        return _settings(config, {"environment.timeout_s": 4 * config.environment.timeout_s})
    return longer_answers(config, 4 * config.sampling.max_new_tokens)


def discourage_rambling(config: Config) -> str:
    overlong = config.reward.overlong
    changes = {
        "reward.overlong.buffer_tokens": overlong.buffer_tokens
        if overlong
        else usual_buffer(config.sampling.max_new_tokens),
        "reward.overlong.penalty": 2 * overlong.penalty if overlong else 1.0,
    }
    return _settings(config, changes | ({"sampling.truncated": "auto"} if config.sampling.truncated == "drop" else {}))


def more_time_to_score(config: Config) -> str:
    return _settings(config, {"reward.timeout_s": 4 * config.reward.timeout_s})


def less_shaping(config: Config) -> str:
    """The filter comes first: without it, shaping alone ranks the answers of a group that is all wrong."""
    if config.batch.keeps_flat_groups:
        return _filter_on_score(config)
    changes: dict[str, object] = {}
    if config.reward.overlong:
        changes["reward.overlong.penalty"] = config.reward.overlong.penalty / 4
    # The list can only be set whole, and arguments may hold a key that a shared report must not show.
    if any(map(_is_shaping, config.reward.functions)) and not any(each.args for each in config.reward.functions):
        changes["reward.functions"] = [
            function.model_dump(exclude_defaults=True)
            | ({"weight": function.weight / 4} if _is_shaping(function) else {})
            for function in config.reward.functions
        ]
    return _settings(config, changes) or _filter_on_score(config) or smaller_steps(config)


def no_gain_from_silence(config: Config) -> str:
    return less_shaping(config) if config.reward.overlong else stay_near_start(config)


def more_variety(config: Config) -> str:
    sampling = config.sampling
    wider = {"sampling.temperature": max(1.0, sampling.temperature), "sampling.top_p": 1.0, "sampling.top_k": 0}
    if config.batch.filter == "none":
        return _settings(config, wider | {"batch.filter": "score"})
    return _settings(config, wider) or _settings(config, {"sampling.group_size": max(8, 2 * sampling.group_size)})


def more_tries(config: Config) -> str:
    return _settings(config, {"sampling.group_size": 4 * config.sampling.group_size})


def more_mistakes(config: Config) -> str:
    return _settings(config, {"sampling.temperature": max(1.0, config.sampling.temperature + 0.2)})


def fewer_wasted_samples(config: Config) -> str:
    """A sentence to add to a cause, or nothing. It is no remedy, as it saves time and leaves the fault."""
    if config.batch.revisit_flat < 1 or config.batch.keeps_flat_groups:
        return ""
    return (
        " If the run passes over its prompts several times, batch.revisit_flat=0.1 wastes fewer samples on flat ones."
    )


def same_probabilities(config: Config, dtype: str) -> str:
    exact = {"sampling.top_p": 1.0, "sampling.top_k": 0} | ({"model.dtype": "float32"} if dtype != "float32" else {})
    correction = "token" if config.algorithm.correction == "none" else "token_mask"
    return _settings(config, exact) or _settings(config, {"algorithm.correction": correction}) or smaller_steps(config)


def less_lag(config: Config) -> str:
    return _settings(config, {"run.max_staleness": config.run.max_staleness // 4}) or smaller_steps(config)


def larger_steps(config: Config, update_norm: float) -> str:
    usual = OptimizerSettings().lr * (_LORA_LR_FACTOR if config.model.lora else 1)
    factor = min(thresholds.USEFUL_UPDATE_NORM / update_norm, 100) if update_norm else 10
    return _settings(config, {"optimizer.lr": float(f"{max(usual, factor * config.optimizer.lr):.0e}")})


def smaller_steps(config: Config) -> str:
    changes = {"optimizer.lr": config.optimizer.lr / 5, "batch.passes": 1}
    clipped = {"optimizer.max_grad_norm": config.optimizer.max_grad_norm or 1.0}
    return _settings(config, changes | clipped) or _settings(config, {"batch.groups": 2 * config.batch.groups})


def stay_near_start(config: Config) -> str:
    changes = {"algorithm.kl_coef": max(0.02, 2 * config.algorithm.kl_coef), "optimizer.lr": config.optimizer.lr / 2}
    return _settings(config, changes)


def stop_sooner(config: Config, best_step: int) -> str:
    return (_settings(config, {"run.steps": best_step}) if best_step else "") or stay_near_start(config)


def _is_shaping(function: RewardFunction) -> bool:
    return function.name == "think_format" if function.shaping is None else function.shaping


def _filter_on_score(config: Config) -> str:
    return _settings(
        config, {"batch.filter": "score", "batch.min_std": config.batch.min_std or BatchSettings().min_std}
    )


def _settings(config: Config, changes: Mapping[str, object]) -> str:
    """Those of the changes that differ from the run's settings, as words for a shell."""
    return " ".join(
        f"{key}={shlex.quote(_written(value))}" for key, value in changes.items() if value != _setting(config, key)
    )


def _setting(section: object, key: str) -> object:
    for name in key.split("."):
        section = getattr(section, name, None)
    return section


def _written(value: object) -> str:
    if isinstance(value, float):
        digits, _, exponent = f"{value:.3g}".partition("e")
        # YAML 1.1 reads 1e-06 as text, and 1.0e-06 as a number.
        return f"{float(digits)}e{exponent}" if exponent else digits
    return json.dumps(value, default=str) if isinstance(value, list) else str(value)
