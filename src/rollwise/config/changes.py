"""How two sets of settings differ, and which run folder a set belongs to."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from rollwise.config.keys import is_under
from rollwise.config.schema import Config, Lora, Overlong, RewardFunction, Source

# The saved weights and optimizer state belong to the model, and the position in the data to the seed.
_BREAKS_RESUME = (
    *("model.name", "model.revision", "model.overrides", "model.lora", "model.quantization", "model.train_vision"),
    "run.seed",
)
_PLACEMENT = (
    *("cluster", "sampling.engine", "sampling.urls", "sampling.vllm_args"),
    *("sampling.timeout_s", "sampling.weights_dir"),
)
_NOT_COMPARED = ("run.dir", "sampling.fit_context")  # the second only decides whether a run can start
_NOT_HASHED = (
    *_PLACEMENT,
    *_NOT_COMPARED,
    *("model.trust_remote_code", "model.device", "reward.timeout_s", "reward.isolate", "reward.workers"),
    *("environment.max_concurrent", "environment.isolate", "reward.audit"),
    *("batch.max_empty_steps", "eval", "run.eval_every", "run.trackers"),
    *("run.steps", "run.epochs", "run.checkpoint_every", "run.keep_checkpoints", "run.stop_on_collapse"),
    "algorithm.preset",  # the values that it sets are hashed
)
# The first release hashed these even at their defaults. Never add to them.
_ALWAYS_HASHED: dict[type, tuple[str, ...]] = {
    Lora: ("rank", "alpha", "targets"),
    Overlong: ("penalty",),
    RewardFunction: ("weight", "args", "shaping"),
    Source: ("weight", "name"),
}


@dataclass(frozen=True)
class Change:
    key: str
    old: Any
    new: Any

    @property
    def breaks_resume(self) -> bool:
        return is_under(self.key, *_BREAKS_RESUME)

    @property
    def is_placement(self) -> bool:
        """Whether it changes only where the work runs."""
        return is_under(self.key, *_PLACEMENT)

    def __str__(self) -> str:
        return f"{self.key}: {json.dumps(self.old)} -> {json.dumps(self.new)}"


def changed(old: Config, new: Config) -> list[Change]:
    same_model = set(_spellings(old.model.name)) & set(_spellings(new.model.name))
    ignored = (*_NOT_COMPARED, "model.name") if same_model else _NOT_COMPARED
    return [change for change in _differences(_without_ranges(old), _without_ranges(new)) if change.key not in ignored]


def _differences(old: BaseModel, new: BaseModel, prefix: str = "") -> Iterator[Change]:
    """A section that is switched on or off is one change, not one for each of its settings."""
    before, after = old.model_dump(mode="json"), new.model_dump(mode="json")
    for (name, one), (_, other) in zip(old, new, strict=True):
        if isinstance(one, BaseModel) and isinstance(other, BaseModel):
            yield from _differences(one, other, f"{prefix}{name}.")
        elif before[name] != after[name]:
            yield Change(prefix + name, before[name], after[name])


def _without_ranges(config: Config) -> Config:
    """A reward's range changes how scores are described, and never a score or a gradient."""
    return Config.model_validate(config.model_dump(exclude={"reward": {"functions": {"__all__": {"range"}}}}))


def default_run_dir(config: Config) -> Path:
    """Depends only on settings that affect learning, so the same command resumes a run, and more steps extend it.

    `model.name` is hashed as it was typed. A run that began under another spelling of that model is found too.
    """
    settings = _non_default(_without_ranges(config))
    hashed = {key: value for key, value in settings.items() if not is_under(key, *_NOT_HASHED)}

    def folder(name: str) -> Path:
        spelled = hashed | {"model.name": name} if name else hashed
        digest = hashlib.sha256(json.dumps(spelled, sort_keys=True).encode()).hexdigest()
        short_name = re.sub(r"[^\w.-]+", "-", Path(name).name).strip(".-")[:64]
        return Path("runs") / f"{short_name or 'model'}-{digest[:8]}"

    folders = [folder(name) for name in _spellings(config.model.name)]
    return next((each for each in folders if each.is_dir()), folders[0])


def _spellings(name: str | None) -> list[str]:
    """The name, and then the other usual ways to write it. `./x` is `x` only if `x` is a folder, and no hub name."""
    name = name or ""
    forms = [name.rstrip("/")]
    if os.path.isdir(path := os.path.expanduser(name)):  # noqa: PTH111, PTH112 (Path's own raise on odd names)
        for full in (os.path.abspath(path), os.path.realpath(path)):  # noqa: PTH100
            relative = os.path.relpath(full)
            forms += [full, relative, f"./{relative}", f"~/{os.path.relpath(full, Path.home())}"]
    return [name, *(form + slash for form in forms for slash in ("", "/"))]


def _non_default(section: BaseModel, prefix: str = "") -> dict[str, Any]:
    """The settings that are not at their defaults, by dotted key. So a new setting renames no run's folder."""
    found: dict[str, Any] = {}
    as_json = section.model_dump(mode="json")
    for name, field in type(section).model_fields.items():
        value = getattr(section, name)
        if isinstance(value, BaseModel):
            found |= _non_default(value, f"{prefix}{name}.")
        elif value != field.default or name in _ALWAYS_HASHED.get(type(section), ()):
            has_entries = isinstance(value, list) and all(isinstance(each, BaseModel) for each in value)
            found[prefix + name] = list(map(_non_default, value)) if has_entries else as_json[name]
    return found
