"""NeMo-RL's `data` and `env`."""

from typing import Any

from rollwise.config.importers.conversion import Conversion
from rollwise.config.values import number_value, shown

# The names in NeMo-RL's registry that are just a hub data set whose columns we find unaided: name, subset, split.
_ON_THE_HUB = {
    "OpenMathInstruct-2": ("nvidia/OpenMathInstruct-2", "", "train_1M"),
    "DeepScaler": ("agentica-org/DeepScaleR-Preview-Dataset", "", "train"),
    "DAPOMath17K": ("BytedTsinghua-SIA/DAPO-Math-17k", "", "train"),
    "DAPOMathAIME2024": ("BytedTsinghua-SIA/AIME-2024", "", "train"),
    "AIME2024": ("HuggingFaceH4/aime_2024", "", "train"),
    "GSM8K": ("openai/gsm8k", "main", "train"),
    "gsm8k": ("openai/gsm8k", "main", "train"),
}
_UNDERSTOOD = {
    *("dataset_name", "data_path", "subset", "split", "input_key", "output_key", "repeat", "seed", "processor"),
    *("split_validation_size", "env_name", "prompt_file", "system_prompt_file"),
}
Dataset = dict[str, Any]


def convert_data(nemo: Conversion) -> None:
    train = _datasets(nemo, "data.train")
    if "data.train" in nemo.chosen:
        nemo.skip("read", "data.validation")
        nemo.note("Your data.train replaces the file's training and validation data. data.eval sets held-out prompts.")
    else:
        _sources(nemo, train)
    _wording(nemo, train)
    _environment(nemo, train)
    if not nemo.flag("data.shuffle", True):
        nemo.block("data.shuffle", "rollwise always shuffles the prompts, so their order is lost", "data.train")
    nemo.lack("data.use_multiple_dataloader", "rollwise mixes sources by their weights", "data.train")
    nemo.skip("infrastructure", "data.num_workers")


def _datasets(nemo: Conversion, key: str) -> list[Dataset]:
    resolve = "data.train" not in nemo.chosen  # the paths of replaced data may name variables that are not set here
    given, shared = nemo.get(key, resolve=resolve) or [], nemo.get("data.default", resolve=resolve) or {}
    entries = given if isinstance(given, list) else [given]
    if not all(isinstance(entry, dict) for entry in (shared, *entries)):
        nemo.block(key, "it or data.default is not a mapping of a data set's settings", "data.train")
        return []
    return [shared | entry for entry in entries]


def _sources(nemo: Conversion, train: list[Dataset]) -> None:
    if "data.eval" in nemo.chosen:
        nemo.skip("read", "data.validation")
    held_out = [] if "data.eval" in nemo.chosen else _datasets(nemo, "data.validation")
    for key, setting, datasets in (("data.train", "data.train", train), ("data.validation", "data.eval", held_out)):
        if faults := [fault for dataset in datasets if (fault := _fault(dataset))]:
            nemo.block(key, faults[0], setting)
        elif datasets:
            nemo.set(setting, [_source(dataset) for dataset in datasets])
    for key, setting, default in (("input_key", "prompt_column", "input"), ("output_key", "answer_column", "output")):
        columns = {str(one.get(key, default)) for one in train + held_out if key in one or _is_plain_file(one)}
        if len(columns) > 1:
            nemo.block(f"data.train.{key}", "rollwise takes one column name for all sources", f"data.{setting}")
        elif columns:
            nemo.set(f"data.{setting}", columns.pop())
    if len({_repeat(dataset) for dataset in train}) > 1:
        nemo.block("data.train.repeat", "rollwise mixes sources by their weights, not by repeating them", "data.train")
    if (repeat := max(map(_repeat, held_out), default=1)) > 1:
        nemo.set("eval.samples", repeat * nemo.settings.get("eval.samples", 1))
        if limit := nemo.settings["eval.max_prompts"]:
            nemo.set("eval.max_prompts", max(1, limit // repeat))
    if any(dataset.get("split_validation_size") for dataset in train):
        nemo.note("split_validation_size is not used: with no data.eval, rollwise holds out its own share of prompts.")


def _is_plain_file(dataset: Dataset) -> bool:
    return dataset.get("dataset_name", "ResponseDataset") == "ResponseDataset" and bool(dataset.get("data_path"))


def _fault(dataset: Dataset) -> str | None:
    name = dataset.get("dataset_name")
    if str(name) not in _ON_THE_HUB and not _is_plain_file(dataset):
        return f"{shown(name)} is a data set of NeMo-RL's own code"
    if dataset.get("processor") not in (None, "default", "math_hf_data_processor"):
        return f"its prompts are made by NeMo-RL's {shown(dataset['processor'])}"
    unknown = [key for key, value in dataset.items() if key not in _UNDERSTOOD and value is not None]
    return f"rollwise does not know its key {shown(unknown[0])}" if unknown else None


def _source(dataset: Dataset) -> str:
    name, subset, split = _ON_THE_HUB.get(str(dataset.get("dataset_name"))) or (str(dataset["data_path"]), "", "")
    if name.endswith((".jsonl", ".json", ".parquet", ".csv")):
        return name
    return f"{name}:{dataset.get('subset') or subset}:{dataset.get('split') or split}".rstrip(":")


def _repeat(dataset: Dataset) -> int:
    return int(number_value(dataset.get("repeat") or 1, True, "repeat"))


def _wording(nemo: Conversion, train: list[Dataset]) -> None:
    for name, setting in (("prompt_file", "data.prompt_template"), ("system_prompt_file", "data.system_prompt")):
        key = f"data.train.{name}" if f"data.train.{name}" in nemo.file.written else f"data.default.{name}"
        if any(dataset.get(name) != nemo.get(key) for dataset in train):
            nemo.block(f"data.train.{name}", "rollwise has one wording for all sources", setting, "data.train")
        elif (text := nemo.text_of(key, setting, "data.train")) is not None:
            try:
                nemo.set(setting, text.format("{prompt}") if name == "prompt_file" else text)
            except (LookupError, ValueError, AttributeError):
                nemo.block(key, "its braces do not hold exactly one {} for the prompt", setting)


def _environment(nemo: Conversion, train: list[Dataset]) -> None:
    names = {str(dataset.get("env_name") or "math") for dataset in train}
    if nemo.flag("env.should_use_nemo_gym"):
        names.add("nemo_gym")
    if others := ", ".join(sorted(names - {"math"})):
        nemo.block("env", f"rollwise cannot run NeMo-RL's {others} environment", "reward.functions")
    else:
        reason = "rollwise's math reward compares by value, not as normalised text after `Answer:`"
        nemo.lack("env.math.math_verify_impl", reason, "reward.functions", harmless=("hf_math_verify",))
        if "reward.functions" not in nemo.chosen:
            nemo.note("env.math becomes the math reward, which finds the final answer by its own rules.")
        nemo.skip("infrastructure", "env.math.num_workers")
        nemo.skip("off", *(key for key in nemo.file.written if key.startswith("env.") and "env.math." not in key))
    reason = "the turns belong to NeMo-RL's environment"
    nemo.lack("grpo.max_rollout_turns", reason, "reward.functions", harmless=(1,))
