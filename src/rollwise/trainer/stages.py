"""Checks and notices for a run that starts from an earlier run, or from an adapter."""

from collections.abc import Callable, Iterator
from pathlib import Path

from rollwise.config.schema import Config
from rollwise.errors import InputError
from rollwise.models import saved_adapter
from rollwise.models.fingerprint import weights_fingerprint
from rollwise.models.sources import Location, find_source, run_at
from rollwise.records.reading import Run


def check_stage(config: Config, earlier: Run | None, learns: bool, notify: Callable[[str], None]) -> None:
    """`earlier` is the run that is resumed or evaluated."""
    source = find_source(config.model)
    if earlier is not None and earlier.checkpoint_steps():
        require_same_start(earlier, config, learns)
    if config.sampling.engine == "vllm" and config.model.lora and source.merged:
        raise InputError(
            f"sampling.engine: a vLLM server needs an adapter's base as a whole model, and {source.base.name} is an "
            "adapter itself. Set sampling.engine=native, or remove model.lora to merge them all."
        )
    for adapter in source.merged:
        notify(f"The adapter {adapter.name} is merged into {source.weights.name}.")
    for adapter in filter(None, (*source.merged, source.continued)):
        trained_with = saved_adapter.base_quantization(adapter)
        if trained_with != (config.model.quantization if adapter is source.continued else None):
            notify(
                f"The adapter {adapter.name} was trained on {trained_with or 'unquantised'} weights and is applied to "
                "others here, so this run starts from a somewhat different policy."
            )
    if source.continued:
        stage = run_at(source.continued)
        saved = stage and stage.header.get("starting_weights")
        if stage and saved and saved["base"] != weights_fingerprint(config.model)["base"]:
            raise InputError(
                f"model.name: {source.base.name} has changed since the adapter {source.continued.name} was trained "
                f"on it. Restore it, or set model.name={stage.paths.model}, which has the adapter merged in."
            )
        own = saved_adapter.read_config(source.continued)
        if config.sampling.engine == "vllm" and own.target_parameters:
            raise InputError(
                f"sampling.engine: {source.continued.name} adapts experts, which rollwise does not send to vLLM. "
                "Set sampling.engine=native, or remove model.lora to merge it."
            )
        if config.sampling.engine == "vllm" and (own.rank_pattern or own.alpha_pattern):
            raise InputError(
                f"sampling.engine: vLLM scales all of an adapter's layers alike, and {source.continued.name} has a "
                "rank_pattern or an alpha_pattern. Set sampling.engine=native, or remove model.lora to merge it."
            )
        notify(
            f"The adapter {source.continued.name} goes on training, with its own rank {own.r}, alpha "
            f"{own.lora_alpha:g} and targets{', and without its dropout' if own.lora_dropout else ''}."
        )


def earlier_stage_notices(config: Config, evaluates: bool) -> Iterator[str]:
    """What the run that `model.name` names did differently, and that would make this one's scores mislead."""
    try:
        stage = run_at(Location.of(str(config.model.name)))
    except InputError:  # its model/ is a model even if the rest is damaged
        return
    if stage is None:
        return
    before, now = stage.config.data, config.data
    for name in ("system_prompt", "prompt_template", "chat_template_args"):
        if getattr(before, name) and not getattr(now, name):
            yield (
                f"{config.model.name} was trained with data.{name}, which is not set here, so the model sees other "
                f"prompts now. To keep it, copy it from {stage.paths.config}."
            )
    split_alike = stage.config.run.eval_every is not None and not before.eval and not now.eval
    trained = {Path(each.source) for each in before.train}
    seen = [each.source for each in now.eval or now.train if Path(each.source) in trained]
    if evaluates and seen and not split_alike:
        yield (
            f"{config.model.name} may have trained on the prompts of {seen[0]} that are evaluated here, so the score "
            "is not a held-out one. Give every stage run.eval_every, or the same data.eval."
        )


def require_same_start(run: Run, config: Config, learns: bool) -> None:
    """A checkpoint holds neither an adapter's base nor the reference, so both are read from model.name again."""
    if (saved := run.header.get("starting_weights")) is None:
        return
    has_reference = learns and (config.algorithm.kl_coef > 0 or (config.has_teacher and config.teacher.name == "self"))
    needed = ["base", "adapter"] if has_reference else ["base"] if config.model.lora else []
    if needed and any(saved[part] != weights_fingerprint(config.model)[part] for part in needed):
        use = "the base of its adapter" if config.model.lora and not has_reference else "its starting model"
        raise InputError(
            f"The weights in {config.model.name} have changed since {run.paths.root} began, and it needs them as "
            f"{use}. Restore them (`rollwise export --step` writes out an earlier checkpoint), or start a new "
            "stage in another run.dir."
        )
