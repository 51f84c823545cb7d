"""`rollwise serve`: finds the model or the run, refuses all that it can without torch, and then starts the server."""

import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from rollwise.config.changes import changed
from rollwise.config.keys import is_under
from rollwise.config.loading import load, override_layer
from rollwise.config.schema import Config, ModelSettings
from rollwise.data.chat_template import read_template
from rollwise.errors import InputError
from rollwise.models.sources import Location, as_named_by, find_source, run_at
from rollwise.records.reading import Run
from rollwise.trainer.export import find_checkpoint
from rollwise.trainer.heavy_imports import gc_paused

# The settings that serving reads, by section.
_SETTINGS = {
    "model": ("revision", "trust_remote_code", "overrides", "device", "dtype"),
    "data": ("chat_template", "chat_template_args"),
    "sampling": ("max_new_tokens", "temperature", "top_p", "top_k", "stop"),
}
_KEYS = [f"{section}.{name}" for section, names in _SETTINGS.items() for name in names]


@dataclass(frozen=True)
class Served:
    config: Config
    run: Run | None = None
    checkpoint: Path | None = None  # loaded over the weights that `config` names


def run_server(
    name: str,
    overrides: Sequence[str],
    step: str | None,
    listener: socket.socket,
    api_key: str | None,
    notify: Callable[[str], None],
    announce: Callable[[str], None],
) -> None:
    """Returns when a signal stops it. `announce` gets the base URL once calls can be answered."""
    served = _find(name, overrides, step, notify)
    read_template(served.config.data)
    find_source(served.config.model)
    with gc_paused():
        from rollwise.trainer.server_run import serve_model

    serve_model(served, name, listener, api_key, notify, announce)


def _find(name: str, overrides: Sequence[str], step: str | None, notify: Callable[[str], None]) -> Served:
    given, notices = override_layer(overrides)
    if unused := [key for key in given if not is_under(key, *_KEYS)]:
        raise InputError(f"{unused[0]} has no effect on serving. Leave it out. These do: {', '.join(_KEYS)}.")
    for notice in notices:
        notify(notice)

    location = Location.of(name)
    folder = Path(location.name)
    is_checkpoint = location.is_local and folder.parent.name == "checkpoints"
    run = run_at(Location(str(folder.parent.parent)) if is_checkpoint else location)
    if run is None or not (is_checkpoint or run.paths.root.samefile(folder)):
        if step is not None:
            raise InputError(f"--step names a checkpoint of a run, and {name} is not a run's folder. Leave it out.")
        return Served(load({"model.name": name}, overrides).config)

    for key in ("system_prompt", "prompt_template"):
        if (text := getattr(run.config.data, key)) is not None:
            notify(f"This run's prompts had data.{key}={text!r}. Serving adds nothing, so clients should send it.")
    own = run.config.model_dump(mode="json", include={section: set(names) for section, names in _SETTINGS.items()})
    if step is None and not is_checkpoint and _has_latest_model(folder):
        # model/ has the run's config overrides and its chat template, and needs no other file.
        own["model"] |= {"name": str(run.paths.model), "revision": None, "overrides": {}}
        if own["data"]["chat_template"] != "none":
            own["data"]["chat_template"] = None
        return Served(load(own, overrides).config, run)

    run, checkpoint = find_checkpoint(folder, step)
    own["model"] = run.config.model.model_dump(mode="json") | {"name": as_named_by(run, str(run.config.model.name))}
    config = load(own, overrides).config
    if others := [str(change) for change in changed(load(own).config, config) if change.breaks_resume]:
        raise InputError(f"{checkpoint} does not fit {'; '.join(others)}. Leave those settings as the run had them.")
    return Served(config, run, checkpoint)


def _has_latest_model(folder: Path) -> bool:
    """False while a run is still training."""
    try:
        find_source(ModelSettings(name=str(folder)))
    except InputError:
        return False
    return True
