"""How two sets of settings differ, and which run folder a set belongs to."""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollwise.config.keys import dotted
from rollwise.config.schema import Config

# The saved weights and optimizer belong to this model, and the place in the data to this seed.
_BREAK_RESUME = ("model.name", "model.revision", "model.overrides", "model.lora", "run.seed")
_PLACEMENT = ("cluster", "sampling.engine", "sampling.urls", "sampling.timeout_s", "sampling.weights_dir")
_NOT_IN_FOLDER_NAME = (
    *_PLACEMENT,
    "model.trust_remote_code",
    "model.device",
    "reward.timeout_s",
    "reward.isolate",
    "reward.workers",
    "environment.max_concurrent",
    "batch.max_empty_steps",
    "algorithm.preset",  # the values that it chose are in
    "eval",
    "run.dir",
    "run.steps",
    "run.eval_every",
    "run.checkpoint_every",
    "run.keep_checkpoints",
    "run.stop_on_collapse",
    "run.trackers",
)


@dataclass(frozen=True)
class Change:
    key: str
    old: Any
    new: Any
    breaks_resume: bool

    @property
    def is_placement(self) -> bool:
        """Whether it changes only where the work runs."""
        return _is_under(self.key, _PLACEMENT)

    def __str__(self) -> str:
        return f"{self.key}: {json.dumps(self.old)} -> {json.dumps(self.new)}"


def changed(old: Config, new: Config) -> list[Change]:
    before, after = dotted(old), dotted(new)
    for one, other in ((before, after), (after, before)):
        # A section that is switched on or off is one change, not one for each of its settings.
        for section in [key for key, value in one.items() if value is None and key not in other]:
            inside = [key for key in other if key.startswith(f"{section}.")]
            other[section] = {key.removeprefix(f"{section}."): other.pop(key) for key in inside}
    return [
        Change(key, value, after[key], _is_under(key, _BREAK_RESUME))
        for key, value in before.items()
        if value != after[key] and key != "run.dir"
    ]


def default_run_dir(config: Config) -> Path:
    """The same for the same learning, so that repeating a command resumes it and more steps extend it."""
    defaults = dotted(Config())
    # Defaults stay out, so that a setting added in a later version does not move the folder.
    learning = {
        key: value
        for key, value in dotted(config).items()
        if not _is_under(key, _NOT_IN_FOLDER_NAME) and (key not in defaults or value != defaults[key])
    }
    digest = hashlib.sha256(json.dumps(learning, sort_keys=True).encode()).hexdigest()
    short_name = re.sub(r"[^\w.-]+", "-", Path(config.model.name or "").name).strip(".-")[:64]
    return Path("runs") / f"{short_name or 'model'}-{digest[:8]}"


def _is_under(key: str, prefixes: tuple[str, ...]) -> bool:
    return any(key == prefix or key.startswith(f"{prefix}.") for prefix in prefixes)
