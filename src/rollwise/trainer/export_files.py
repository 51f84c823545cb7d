"""Writes a checkpoint out as a model or an adapter, with its model card, and uploads it."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path

import torch
from pydantic import BaseModel
from rich.filesize import decimal
from transformers import PreTrainedConfig

from rollwise.config.schema import Config, ModelSettings
from rollwise.errors import InputError
from rollwise.learner import checkpoints
from rollwise.models import loading
from rollwise.models.fingerprint import digest_of
from rollwise.models.network import Network
from rollwise.models.policy import Policy
from rollwise.models.processor import PROCESSOR_FILES, load_chat
from rollwise.models.rounding import Rounding
from rollwise.models.saved_adapter import rename_for_causal_lm
from rollwise.models.sources import as_named_by, find_source
from rollwise.models.weight_files import write_adapter
from rollwise.models.weight_names import has_text_only_class
from rollwise.records.files import replacing
from rollwise.records.reading import Run
from rollwise.trainer import hub
from rollwise.trainer.export import require_empty
from rollwise.trainer.model_card import model_card
from rollwise.trainer.resuming import date_of
from rollwise.trainer.stages import require_same_start

CONTENTS = ".rollwise-export.json"
HALVING = "--dtype bfloat16 halves that, and adds rounding noise."


class _Contents(BaseModel):
    """What a folder was exported from, so that a later `--push` can upload it as it is."""

    weights: str
    dtype: str
    adapter: bool
    files: list[str] = []


def write_export(
    run: Run,
    checkpoint: Path,
    out: Path,
    dtype: str,
    adapter: bool,
    push: str | None,
    public: bool,
    notify: Callable[[str], None],
) -> None:
    checkpoints.verify(checkpoint, [checkpoints.WEIGHTS])
    wanted = _Contents(
        weights=digest_of(checkpoint.glob(f"{checkpoints.WEIGHTS}*.safetensors")), dtype=dtype, adapter=adapter
    )
    files = _exported_files(out, wanted) if push is not None else []
    if not files:
        require_empty(out)

    settings = run.config.model.model_copy(update={"name": as_named_by(run, str(run.config.model.name))})
    require_same_start(run, run.config.model_copy(update={"model": settings}), learns=False)
    if adapter and push is not None and (base := find_source(settings).base).is_local:
        problem = f"The adapter's base is the folder {base.name}, which others cannot load, and its config names it."
        if public:
            raise InputError(f"--public: {problem} Leave out --adapter to publish the merged model.")
        notify(problem)
    repository = None if push is None else hub.open_repository(push, public)

    if files:
        notify(f"{out} holds {checkpoint} already.")
    else:
        with replacing(out) as partial:
            rounding = _write(run, settings, checkpoint, partial, getattr(torch, dtype), adapter)
            text_only = adapter and not run.header.get("images") and has_text_only_class(loading.load_config(settings))
            vision = any((partial / name).exists() for name in PROCESSOR_FILES) and not text_only
            card = model_card(run, int(checkpoint.name.removeprefix("step-")), dtype, adapter, repository, vision)
            (partial / "README.md").write_text(card, encoding="utf-8")
            files = sorted(str(file.relative_to(partial)) for file in partial.rglob("*") if file.is_file())
            (partial / CONTENTS).write_text(wanted.model_copy(update={"files": files}).model_dump_json())
        notify(f"Wrote {checkpoint} to {out}.")
        size = f"It takes {decimal(sum((out / name).stat().st_size for name in files))} in {dtype}."
        notify(f"{size} {HALVING if dtype == 'float32' else rounding}".strip())
        if adapter and (overrides := loading.resolved_overrides(settings)):
            notify(f"An adapter cannot hold model.overrides. Load its base with {json.dumps(overrides)}.")
    if repository is not None:
        notify(f"Uploaded it to {hub.upload(repository, out, files, checkpoint.name)}.")


def _exported_files(out: Path, wanted: _Contents) -> list[str]:
    """Empty unless `out` holds the whole of this very export."""
    try:
        found = _Contents.model_validate_json((out / CONTENTS).read_bytes())
    except (OSError, ValueError):
        return []
    same = found.model_copy(update={"files": []}) == wanted
    return found.files if same and all((out / name).is_file() for name in found.files) else []


def _write(run: Run, settings: ModelSettings, checkpoint: Path, folder: Path, dtype: torch.dtype, adapter: bool) -> str:
    """Returns what rounding did to the training's change."""
    config = loading.load_config(settings)
    chat = load_chat(settings, run.config.data, config, date_of(run))
    write = _write_adapter if adapter else _write_model
    rounding = write(run.config.model_copy(update={"model": settings}), config, checkpoint, folder, dtype)
    if adapter and not run.header.get("images"):
        rename_for_causal_lm(folder, config)
    chat.tokenizer.save_pretrained(folder)
    chat.save_end_tokens(folder)
    chat.save_processor(folder)
    return rounding


def _write_model(
    config: Config, model_config: PreTrainedConfig, checkpoint: Path, folder: Path, dtype: torch.dtype
) -> str:
    model = loading.load_weights(config.model, model_config, torch.float32, torch.device("cpu"))
    policy = Policy.of(Network(model, fast=False), config)
    rounding = Rounding(dtype, policy.sampling_weights(torch.float32), model.num_parameters())
    checkpoints.load_into(policy.trained, checkpoint, checkpoints.WEIGHTS)
    model = policy.merged_model()
    report = rounding.apply(model.named_parameters())
    model.config.dtype = model.config.get_text_config().dtype = dtype
    model.save_pretrained(folder)
    return report


def _write_adapter(
    config: Config, model_config: PreTrainedConfig, checkpoint: Path, folder: Path, dtype: torch.dtype
) -> str:
    """Needs none of the base's weights."""
    model, source = loading.load_meta_model(config.model, model_config), find_source(config.model)
    with torch.device("meta"):
        policy = Policy.of(Network(model, fast=False), config)
    weights = {name: torch.zeros(each.shape, dtype=torch.float32) for name, each in policy.trained.items()}
    checkpoints.load_into(weights, checkpoint, checkpoints.WEIGHTS)
    count = sum(weight.numel() for weight in weights.values())
    report = Rounding(dtype, policy.starting_adapter.items(), count).apply(weights.items())
    write_adapter(folder, weights.items(), policy.adapter, dtype, config.model.quantization)
    if generation := source.generation_config.file("generation_config.json"):
        shutil.copyfile(generation, folder / generation.name)
    else:
        model.generation_config.save_pretrained(folder)
    return report
