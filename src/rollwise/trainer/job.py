"""Turns the arguments of the Python functions into settings, and the objects that settings cannot hold."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rollwise.config.loading import Loaded, override_layer
from rollwise.config.schema import FROM_PYTHON, Config
from rollwise.errors import InputError
from rollwise.rewards.functions import BUILT_INS
from rollwise.trainer.logger import ProgressLogger
from rollwise.trainer.settings import load_settings
from rollwise.user_code.importing import free_name, own_name

PathLike = str | os.PathLike[str]
Settings = PathLike | Mapping[str, Any] | None
Overrides = Mapping[str, Any] | Sequence[str] | None
Code = str | Callable[..., Any]
Reward = Code | Mapping[str, Any]

_PLUGIN_SETTINGS = ("algorithm.loss", "algorithm.advantage", "batch.filter", "run.callbacks")
# A callable with one of these names gets a suffix. Never add one: it would rename existing runs' folders.
_RESERVED_NAMES = ("math", "exact", "choice", "regex", "json_schema", "think_format", "judge", "environment")


@dataclass(frozen=True)
class Job:
    """What the user asked for: the settings, and the data and callables that were passed from Python."""

    config: Config
    data: Mapping[str, Any] = field(default_factory=dict)  # by the source's name in the settings
    functions: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    blockers: Sequence[str] = ()  # why settings imported from another trainer cannot be trained with

    @classmethod
    def of(cls, loaded: Loaded) -> "Job":
        return cls(loaded.config, blockers=loaded.blockers)


def job_from_python(
    config: Settings,
    model: PathLike | None,
    data: Mapping[str, Any],
    rewards: Reward | Sequence[Reward] | None,
    overrides: Overrides,
    waive: Sequence[str],
    logger: ProgressLogger,
    tools: Sequence[Code] = (),
    environment: Code | None = None,
    plugins: Mapping[str, Any] | None = None,
    agent: Code | None = None,
) -> Job:
    """`data` holds a value for `train`, for `eval` or for both. `plugins` are by their settings' dotted keys."""
    functions: dict[str, Callable[..., Any]] = {}
    config, overrides = (_with_plugin_names(each, "", functions) for each in (config, overrides))
    chosen, notices = override_layer(overrides or ())
    chosen |= override_layer(_with_plugin_names(plugins or {}, "", functions))[0]
    if model is not None:
        if not isinstance(model, str | os.PathLike):
            raise InputError("model must be a hub name or a folder. Write a loaded model out with save_pretrained.")
        chosen["model.name"] = os.fspath(model)

    objects = {}
    for part, value in data.items():
        if isinstance(value, str | os.PathLike):
            chosen[f"data.{part}"] = os.fspath(value)
        elif value is not None:
            name = chosen[f"data.{part}"] = "<python>" if part == "train" else f"<python {part}>"
            objects[name] = value

    def name_of(code: Any, taken: Collection[str] = ()) -> Any:
        if not callable(code):
            return code
        functions[name := free_name(own_name(code), {*functions, *_RESERVED_NAMES, *taken})] = code
        return name

    if rewards is not None:
        listed = [rewards] if isinstance(rewards, str | Mapping) or callable(rewards) else rewards
        entries = [dict(reward) if isinstance(reward, Mapping) else {"name": reward} for reward in listed]
        # A callable must not hide a built-in reward that is listed beside it.
        built_in = [name for name in BUILT_INS if any(entry.get("name") == name for entry in entries)]
        entries = [entry | {"name": name_of(entry.get("name"), built_in)} for entry in entries]
        # An override that lists the same functions changes their weights, as the doctor's remedies do.
        override = chosen.get("reward.functions")
        if not override or _names_in(override) != _names_in(entries):
            chosen["reward.functions"] = entries
            if override is not None:
                notices.append("The override of reward.functions is not used, as it lists others than `rewards` does.")
    if tools:
        chosen["environment.tools"] = list(
            map(name_of, [tools] if isinstance(tools, str) or callable(tools) else tools)
        )
    if environment is not None:
        chosen["environment.factory"] = name_of(environment)
    if agent is not None:
        chosen["environment.agent"] = name_of(agent)

    loaded = load_settings(os.fspath(config) if isinstance(config, os.PathLike) else config, chosen, waive=waive)
    for notice in notices + loaded.notices:
        logger.notice(notice)
    return Job(loaded.config, objects, functions, loaded.blockers)


def _names_in(functions: Any) -> list[Any]:
    listed = functions if isinstance(functions, list) else []
    return [each.get("name") if isinstance(each, Mapping) else each for each in listed]


def _with_plugin_names(value: Any, key: str, functions: dict[str, Callable[..., Any]]) -> Any:
    """Settings with a name in place of each plug-in that is a callable. The callables are added to `functions`."""
    if key in _PLUGIN_SETTINGS and isinstance(value, list | tuple):
        return [_with_plugin_names(each, key, functions) for each in value]
    if key in _PLUGIN_SETTINGS and callable(value):
        functions[name := free_name(f"{FROM_PYTHON}:{own_name(value)}", functions)] = value
        return name
    if isinstance(value, Mapping) and "." not in key:
        return {
            name: _with_plugin_names(inner, f"{key}.{name}".lstrip("."), functions) for name, inner in value.items()
        }
    return value
