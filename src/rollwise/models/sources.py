"""Finds the files behind `model.name`: a model, a run folder, or a peft adapter and its base.

Only a name on the hub makes it import transformers.
"""

import functools
import json
import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from rollwise.config.schema import ModelSettings
from rollwise.errors import InputError
from rollwise.models.out_of_memory import is_torch_out_of_memory
from rollwise.records.format import RunPaths
from rollwise.records.reading import Run, open_run

ADAPTER_CONFIG = "adapter_config.json"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


@dataclass(frozen=True)
class Location:
    name: str  # an absolute path, or a hub name
    revision: str | None = None

    @classmethod
    def of(cls, name: str, revision: str | None = None) -> "Location":
        path = os.path.expanduser(name)  # noqa: PTH111 (Path's own raises on odd names)
        return cls(os.path.abspath(path)) if os.path.isdir(path) else cls(path, revision)  # noqa: PTH100, PTH112

    @property
    def is_local(self) -> bool:
        return Path(self.name).is_absolute()

    def file(self, name: str) -> Path | None:
        """Downloads it if it is on the hub."""
        if self.is_local:
            return path if (path := Path(self.name, name)).is_file() else None
        return _hub_file(self, name)


@functools.cache
def _hub_file(location: Location, name: str) -> Path | None:
    from transformers.utils import hub, logging

    logging.disable_progress_bar()
    with reading(location.name, "config"):
        file = hub.cached_file(
            location.name,
            name,
            revision=location.revision,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,  # offline, a model's cache need not know of this file
        )
    return Path(file) if file else None


@dataclass(frozen=True)
class ModelSource:
    """Where each part of a model is read from."""

    weights: Location
    config: Location
    generation_config: Location
    tokenizer: Location
    merged: tuple[Location, ...] = ()  # adapters to merge into the weights, in order
    continued: Location | None = None  # the adapter that goes on training

    @property
    def base(self) -> Location:
        """What an adapter that is trained on this model names as its base."""
        return self.merged[-1] if self.merged else self.weights


class _Resolved(ModelSettings):
    source: ModelSource


def resolved(settings: ModelSettings) -> ModelSettings:
    """Settings that name the same files from any working directory."""
    return _Resolved(**dict(settings) | {"source": find_source(settings)})


@contextmanager
def reading(name: str, part: str) -> Iterator[None]:
    """Reports what goes wrong as bad input."""
    try:
        yield
    except Exception as error:  # the hub, the file formats and each model raise types of their own
        if isinstance(error, InputError) or is_torch_out_of_memory(error):
            raise
        cause = " ".join(str(error).split())[:500].replace("`trust_remote_code=True`", "model.trust_remote_code=true")
        owner, slash, _ = name.partition("/")
        if slash and os.path.isdir(owner) and not os.path.exists(name):  # noqa: PTH110, PTH112 (Path's own may raise)
            cause = f"there is no such folder in {owner}/, and as a hub name it failed: {cause}"
        raise InputError(f"model.name: could not load the {part} of {name}: {cause}") from error


def find_source(settings: ModelSettings) -> ModelSource:
    if isinstance(settings, _Resolved):
        return settings.source
    name = str(settings.name)
    location = Location.of(name, settings.revision)
    require_folder(name)
    source = _source_at(location, continues=settings.lora is not None, seen=())
    if settings.revision and location.is_local and source.weights != location:
        raise InputError(f"model.revision is for a hub name, and {name} is a folder. Remove model.revision.")
    return source


def require_folder(name: str, setting: str = "model.name") -> None:
    """Passes anything that may be a hub name."""
    if _is_missing_folder(name):
        raise InputError(f"{setting}: there is no folder {name}. Give a model's folder or its hub name.")


def run_at(location: Location) -> Run | None:
    """The run whose folder this is, or whose model/ or adapter/."""
    folder = Path(location.name)
    for root in (folder, folder.parent) if folder.name in ("model", "adapter") else (folder,):
        if location.is_local and _is_run(root):
            return open_run(root)
    return None


def as_named_by(run: Run, name: str) -> str:
    """A relative path is taken from where the run was started, if its run.dir shows that and the folder is there."""
    typed, root = Path(os.path.normpath(run.config.run.dir or "/")).parts, run.paths.root.resolve()
    if typed and root.parts[-len(typed) :] == typed and not Path(*typed).is_absolute():
        there = root.parents[len(typed) - 1] / name
        return str(there) if os.path.isdir(there) else name  # noqa: PTH112
    return name


def _is_missing_folder(name: str) -> bool:
    looks_local = name.startswith((".", "/", "~")) or name.count("/") > 1
    return looks_local and not os.path.isdir(os.path.expanduser(name))  # noqa: PTH111, PTH112


def _is_run(folder: Path) -> bool:
    has_own_weights = any((folder / name).exists() for name in ("config.json", ADAPTER_CONFIG))
    return RunPaths(folder).config.is_file() and not has_own_weights


def _source_at(location: Location, continues: bool, seen: tuple[Path | Location, ...]) -> ModelSource:
    folder = Path(location.name)
    if location.is_local:
        if folder.parent.name == "checkpoints" and _is_run(folder.parent.parent):
            raise InputError(f"model.name: {folder} is a checkpoint, and not a model. {_export_advice(folder)}")
        if _is_run(folder):
            return _run_source(open_run(folder), continues, seen)
        if folder.name == "adapter" and _is_run(folder.parent) and RunPaths(folder.parent).model.is_dir():
            return _run_source(open_run(folder.parent), continues, seen)
    if location.file(ADAPTER_CONFIG):
        return _adapter_source(location, continues, seen)
    return ModelSource(location, location, location, location)


def _run_source(run: Run, continues: bool, seen: tuple[Path | Location, ...]) -> ModelSource:
    """model/ has the run's chat template, end tokens and config overrides, also if only its adapter is used."""
    paths, steps = run.paths, run.checkpoint_steps()
    saved_step = run.header.get("model_step", max(steps, default=0))  # older run folders do not record it
    if not paths.model.is_dir() and not steps:
        raise InputError(f"model.name: the run {paths.root} has no model and no checkpoint yet. Train it first.")
    if steps and (not paths.model.is_dir() or saved_step is None or saved_step < steps[-1]):
        state = "a model/ that is older than its last checkpoint" if paths.model.is_dir() else "no model/"
        raise InputError(
            f"model.name: the run {paths.root} has {state}, step-{steps[-1]}. Let the run finish, or use that "
            f"checkpoint. {_export_advice(paths.root)}"
        )
    model = Location.of(str(paths.model))
    if not (continues and run.config.model.lora):
        return ModelSource(model, model, model, model)
    if not (paths.adapter / ADAPTER_CONFIG).is_file():
        raise InputError(
            f"model.name: the run {paths.root} has no adapter/ to go on training. Run its command again to write "
            f"it, or set model.name={paths.model} to train a new adapter."
        )
    source = _adapter_source(Location.of(str(paths.adapter)), continues, seen, run)
    return replace(source, config=model, generation_config=model, tokenizer=model)


def _export_advice(folder: Path) -> str:
    return (
        f"Write it out with `rollwise export {shlex.quote(str(folder))} OUT`, and name OUT. "
        "With --adapter, a LoRA run's adapter can go on training."
    )


def _adapter_source(
    adapter: Location, continues: bool, seen: tuple[Path | Location, ...], run: Run | None = None
) -> ModelSource:
    identity = Path(adapter.name).resolve() if adapter.is_local else adapter
    if identity in seen:
        raise InputError(
            f"model.name: the adapter {adapter.name} is its own base, directly or through other adapters. "
            f"Set base_model_name_or_path in its {ADAPTER_CONFIG} to the model that it was trained on."
        )
    if adapter.is_local and adapter.file("config.json") and any(Path(adapter.name).glob("model*.safetensors")):
        raise InputError(
            f"model.name: {adapter.name} holds both a model and an adapter, which may be merged into it already. "
            "Move the adapter_* files to a folder of their own, and name the one that you mean."
        )
    base = _source_at(base_of(adapter, run), False, (*seen, identity))
    return replace(
        base,
        generation_config=adapter if adapter.file("generation_config.json") else base.generation_config,
        tokenizer=adapter if any(map(adapter.file, TOKENIZER_FILES)) else base.tokenizer,
        merged=base.merged if continues else (*base.merged, adapter),
        continued=adapter if continues else None,
    )


def base_of(adapter: Location, run: Run | None = None) -> Location:
    """`run` is the one that trained the adapter, if any."""
    with reading(adapter.name, ADAPTER_CONFIG):
        values = json.loads(Path(str(adapter.file(ADAPTER_CONFIG))).read_bytes())
        name, revision = values.get("base_model_name_or_path"), values.get("revision")
    fix = f"Set base_model_name_or_path in its {ADAPTER_CONFIG} to the base model's folder or hub name."
    if not name or not isinstance(name, str):
        raise InputError(f"model.name: the adapter {adapter.name} does not name its base model. {fix}")
    if run is not None:
        if name == run.config.model.name:  # older adapters do not record the revision
            revision = revision or run.config.model.revision
        name = as_named_by(run, name)
        fix += f" Or set model.name={run.paths.model}, which has the adapter merged in."
    base = Location.of(name, revision)
    try:
        found = not _is_missing_folder(name) and (
            base.is_local or base.file("config.json") or base.file(ADAPTER_CONFIG)
        )
    except InputError as error:
        found, fix = False, f"{fix} ({str(error).removeprefix('model.name: ')})"
    if not found:
        where = "" if Path(name).is_absolute() else f" in {Path.cwd()} or on the hub"
        raise InputError(
            f"model.name: the adapter {adapter.name} was trained on {name}, which is not found{where}. {fix}"
        )
    return base
