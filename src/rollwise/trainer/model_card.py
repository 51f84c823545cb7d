"""The README.md of an exported model. It gets shared, so it takes only numbers and public names from the settings."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import ModelCardData

from rollwise.config.schema import Config
from rollwise.errors import InputError
from rollwise.models import saved_adapter
from rollwise.models.sources import ADAPTER_CONFIG, Location, as_named_by, base_of, find_source, run_at
from rollwise.records.format import Row
from rollwise.records.reading import Run

_HUB_MODEL = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_PUBLIC_DATA = re.compile(r"(builtin|\w[\w-]*/\w[\w-]*)(:[\w-]+)*", re.ASCII)
_WORD = re.compile(r"\w[\w.-]*", re.ASCII)
_TEXTS = ("system_prompt", "prompt_template", "chat_template_args")


def model_card(run: Run, step: int, dtype: str, adapter: bool, repository: str | None, vision: bool = False) -> str:
    config = run.config
    stages, base = _lineage(run)
    source = find_source(config.model.model_copy(update={"name": as_named_by(run, str(config.model.name))}))
    if adapter:
        base = source.base
    base_name = _hub_name(base.name) if base else None
    metadata = ModelCardData(
        base_model=base_name,
        library_name="peft" if adapter else "transformers",
        pipeline_tag="image-text-to-text" if vision else "text-generation",
        tags=["rollwise", _method(config)[0], *(["lora"] if adapter else [])],
    )
    settings = _settings(run)
    if config.model.lora:
        own = source.continued and saved_adapter.read_config(source.continued)
        rank, alpha = (own.r, own.lora_alpha) if own else (config.model.lora.rank, config.model.lora.alpha)
        settings["model"] = {"lora": {"rank": rank, "alpha": alpha}}
    origin = f"`{base_name}`" if base_name else "a local model"
    name = f'"{repository}"' if repository else '"."  # this folder, or its name on the hub'
    parts = [
        f"---\n{metadata.to_yaml()}\n---",
        f"# {'A LoRA adapter for' if adapter else 'A fine-tune of'} {origin}",
        f"Trained for {step:,} step{'s' * (step != 1)} by {_method(config)[1]}, with rollwise. Stored in {dtype}.",
        "## Stages",
        "\n".join(f"{number}. {stage}" for number, stage in enumerate(stages, start=1)),
        "## Held-out results",
        _results(run, step, dtype),
        "## Use",
        (_vision_usage if vision else _usage)(name, adapter),
    ]
    if adapter and config.model.quantization:
        parts.append(
            "It was trained on the base in 4 bits. For the same policy, load the base with "
            '`quantization_config=BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")`.'
        )
    if texts := [f"`data.{name}`" for name in _TEXTS if getattr(config.data, name)]:
        parts.append(f"Its prompts were built with {' and '.join(texts)}, whose text is left out here. Use the same.")
    parts += ["## Settings", f"```yaml\n{yaml.safe_dump(settings, sort_keys=False)}```"]
    return "\n\n".join(parts) + "\n"


def _method(config: Config) -> tuple[str, str]:
    """A tag, and the same in words."""
    if config.is_supervised:
        return "sft", "supervised fine-tuning"
    if config.distills_only:
        return "distillation", "on-policy distillation"
    return "reinforcement-learning", "reinforcement learning" + " with on-policy distillation" * config.has_teacher


def _hub_name(name: str) -> str | None:
    """None for what is, or may once have been, a folder."""
    return name if _HUB_MODEL.fullmatch(name) and not _may_be_local(name) else None


def _may_be_local(name: str, run: Run | None = None) -> bool:
    first = name.partition("/")[0]
    return Path(as_named_by(run, first) if run else first).exists()


def _data(run: Run) -> list[str]:
    names = (each.source for each in run.config.data.train)
    public = (name if _PUBLIC_DATA.fullmatch(name) and not _may_be_local(name, run) else None for name in names)
    return list(dict.fromkeys(f"`{name}`" if name else "local data" for name in public))


def _lineage(run: Run) -> tuple[list[str], Location | None]:
    """Each stage in words, from the first, and the model before them all, if that can still be found."""
    stages: list[str] = []
    stage: Run | None = run
    seen: set[Location] = set()
    location = Location.of(str(run.paths.root))
    with suppress(InputError):  # an earlier stage's folder may be gone
        while location not in seen:
            seen.add(location)
            if stage is not None:
                model, data = stage.config.model, " and ".join(_data(stage))
                weights = "a LoRA adapter" if model.lora else "the full weights"
                stages.insert(0, f"{_method(stage.config)[1].capitalize()} of {weights}, on {data}.")
                name = as_named_by(stage, str(model.name))
                if not Path(name).expanduser().is_dir() and _may_be_local(name, stage):
                    break
                location = Location.of(name, model.revision)
            elif location.file(ADAPTER_CONFIG):
                public = _hub_name(location.name)
                stages.insert(0, f"The adapter `{public}`." if public else "A local adapter.")
                location = base_of(location)
            else:
                return stages, location
            stage = run_at(location)
    return stages, None


def _results(run: Run, step: int, dtype: str) -> str:
    rows = {int(row["step"]): row for row in run.recovered_metrics()[0]}
    # Evaluations from either side of a change of settings cannot be compared.
    comparable = not run.header["compared_from"]
    shown = {"before this stage": rows.get(0, {}) if comparable else {}, f"step {step:,}": rows.get(step, {})}
    if not (lines := [f"| {label} | {cells} |" for label, row in shown.items() if (cells := _cells(row))]):
        return "This checkpoint was not evaluated."
    loss = "KL to the teacher" if run.config.has_teacher else "loss"
    table = "\n".join([f"| | mean score | 95% interval | prompts | {loss} |", "|---|---|---|---|---|", *lines])
    if not _cells(rows.get(step, {})):
        return f"{table}\n\nThis checkpoint was not evaluated."
    return table + (f"\n\nMeasured in training, before the weights were rounded to {dtype}." * (dtype != "float32"))


def _cells(row: Row) -> str:
    loss = next((f"{row[name]:z.3f}" for name in ("eval/loss", "eval/kl_teacher") if name in row), "")
    if "eval/score" not in row:
        return loss and f" | | | {loss}"
    interval = f"{row['eval/low']:.3f} to {row['eval/high']:.3f}"
    return f"{row['eval/score']:.3f} | {interval} | {row['eval/prompts']:,.0f} | {loss}"


def _usage(name: str, adapter: bool) -> str:
    if adapter:
        imports = "from peft import AutoPeftModelForCausalLM\nfrom transformers import AutoTokenizer"
    else:
        imports = "from transformers import AutoModelForCausalLM, AutoTokenizer"
    return (
        f"```python\n{imports}\n\nname = {name}\ntokenizer = AutoTokenizer.from_pretrained(name)\n"
        f"model = Auto{'Peft' * adapter}ModelForCausalLM.from_pretrained(name)\n```"
    )


def _vision_usage(name: str, adapter: bool) -> str:
    lines = ["from peft import PeftConfig, PeftModel"] * adapter
    lines += ["from transformers import AutoModelForImageTextToText, AutoProcessor", "", f"name = {name}"]
    lines.append("processor = AutoProcessor.from_pretrained(name)")
    if adapter:
        lines.append("base = PeftConfig.from_pretrained(name).base_model_name_or_path")
        lines.append("model = PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(base), name)")
    else:
        lines.append("model = AutoModelForImageTextToText.from_pretrained(name)")
    return "\n".join(["```python", *lines, "```"])


def _settings(run: Run) -> dict[str, Any]:
    config, values = run.config, run.config.without_secrets()
    keys: dict[str, tuple[str, ...] | None] = {"optimizer": None}  # None for a whole section
    keys |= {"batch": ("groups", "minibatches", "passes"), "run": ("seed",)}
    if config.is_supervised:
        keys["algorithm"] = ("loss", "aggregation", "kl_coef", "entropy_coef")
    else:
        keys |= {"algorithm": None, "sampling": ("group_size", "max_new_tokens", "temperature", "top_p", "top_k")}
    settings = {
        section: dict(_plain_values({key: values[section][key] for key in names or values[section]}))
        for section, names in (keys | {"eval": None}).items()
    }
    if functions := values["reward"]["functions"]:
        settings["reward"] = {"functions": [dict(_plain_values(function)) for function in functions]}
    if config.has_teacher:
        name = config.teacher.name or ""
        public = name and not _may_be_local(name, run) and _hub_name(name)
        settings["teacher"] = {"name": public or "not public", "coef": config.teacher.coef}
    return settings


def _plain_values(values: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Numbers and single words. Of `file.py:name`, only the name is kept."""
    for key, value in values.items():
        if isinstance(value, dict):
            value = dict(_plain_values(value)) or None
        elif isinstance(value, str):
            value = word if _WORD.fullmatch(word := value.rpartition(":")[2]) else "custom"
        if value is not None and _WORD.fullmatch(key):
            yield key, value
