"""NeMo-RL's `policy`: the model and the optimizer, under DTensor or Megatron."""

from typing import Any

from rollwise.config.importers.conversion import Conversion, unquoted
from rollwise.config.values import shown

_MEGATRON = "policy.megatron_cfg"
_PLAIN_TEXT_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
_INFRASTRUCTURE = (
    *("dtensor_cfg", "megatron_cfg", "draft", "dynamic_batching", "sequence_packing", "tokenizer.use_fastokens"),
    *("train_micro_batch_size", "generation_batch_size", "logprob_*", "offload_optimizer_for_logprob"),
    *("make_sequence_length_divisible_by", "refit_buffer_size_gb", "activation_checkpointing_enabled"),
    *("optimizer.kwargs.foreach", "optimizer.kwargs.fused"),
)


def convert_policy(nemo: Conversion) -> None:
    _model(nemo)
    if nemo.get("policy.max_grad_norm", 1.0) in (None, 0):
        nemo.set("optimizer.max_grad_norm", None)
    else:
        nemo.copy("policy.max_grad_norm", "optimizer.max_grad_norm")
    if nemo.is_on(_MEGATRON):
        nemo.skip("off", "policy.dtensor_cfg", "policy.optimizer", "policy.scheduler")
        _megatron_optimizer(nemo)
        _megatron_model(nemo)
        _lora(nemo, f"{_MEGATRON}.peft")
    else:
        _torch_optimizer(nemo)
        _lora(nemo, "policy.dtensor_cfg.lora_cfg")
    nemo.skip("infrastructure", *(f"policy.{name}" for name in _INFRASTRUCTURE))


def _model(nemo: Conversion) -> None:
    nemo.copy("policy.model_name", "model.name")
    nemo.copy("policy.hf_config_overrides", "model.overrides")
    if "model.name" in nemo.chosen:
        nemo.skip("read", "policy.tokenizer.name")
        if nemo.settings.get("model.overrides") and "model.overrides" not in nemo.chosen:
            nemo.note("policy.hf_config_overrides also applies to your model.name. model.overrides=null removes it.")
    else:
        reason = "rollwise uses the model's own tokenizer"
        nemo.lack("policy.tokenizer.name", reason, "model.name", harmless=(nemo.ours("model.name"),))
    nemo.copy("policy.tokenizer.chat_template_kwargs", "data.chat_template_args")
    template = nemo.get("policy.tokenizer.chat_template", "default")
    if str(template).endswith(".jinja"):
        nemo.set("data.chat_template", nemo.text_of("policy.tokenizer.chat_template", "data.chat_template"))
    elif str(template).lower() != "default":
        nemo.copy("policy.tokenizer.chat_template", "data.chat_template", _PLAIN_TEXT_TEMPLATE)
    if nemo.get("policy.precision") == "float16":
        nemo.block("policy.precision", "rollwise computes in bfloat16 or float32", "model.dtype")
    else:
        nemo.copy("policy.precision", "model.dtype")
    nemo.lack("policy.is_vlm", "rollwise trains on text only")
    for key in ("policy.quant_cfg", "policy.generation.quant_cfg"):
        nemo.lack(key, "rollwise does not quantise the model")


def _lora(nemo: Conversion, key: str) -> None:
    if not nemo.is_on(key):
        return
    nemo.set("model.lora", True)
    nemo.copy(f"{key}.dim", "model.lora.rank", 8)
    nemo.copy(f"{key}.alpha", "model.lora.alpha")
    targets = None if nemo.flag(f"{key}.match_all_linear") else nemo.get(f"{key}.target_modules")
    if targets and (key.startswith(_MEGATRON) or "*" in str(targets)):
        nemo.block(f"{key}.target_modules", "rollwise needs transformers' own names of layers", "model.lora.targets")
    elif targets:
        nemo.copy(f"{key}.target_modules", "model.lora.targets")
    nemo.lack(f"{key}.exclude_modules", "rollwise lists the layers to adapt, not those to skip", "model.lora.targets")
    nemo.lack(f"{key}.dropout", "rollwise trains without dropout, so that ratios are exact", harmless=(0,))
    nemo.note(f"{key} differs: adapters start from peft's initial weights, whatever the file's method.")


def _torch_optimizer(nemo: Conversion) -> None:
    key = "policy.optimizer"
    nemo.lack(f"{key}.name", "rollwise trains with AdamW", harmless=("torch.optim.AdamW",))
    nemo.copy(f"{key}.kwargs.lr", "optimizer.lr", 1e-3)
    nemo.copy(f"{key}.kwargs.weight_decay", "optimizer.weight_decay", 0.01)
    nemo.copy(f"{key}.kwargs.betas", "optimizer.betas")
    nemo.lack(f"{key}.kwargs.eps", "AdamW's epsilon is always 1e-8 here", harmless=(1e-8,))
    stages = nemo.get("policy.scheduler") or []
    stages = stages if isinstance(stages, list) else [stages]
    if stages and (steps := _warmup_steps(stages[0])):
        nemo.set("optimizer.warmup_steps", steps)
        _note_warmup(nemo)
        stages = stages[1:]
    if not all(_is_constant(stage) for stage in stages):
        reason = "only a linear warm-up and then a constant rate are converted"
        nemo.block("policy.scheduler", reason, "optimizer.schedule")


def _stage_arguments(stage: Any, scheduler: str) -> dict[str, Any]:
    matches = isinstance(stage, dict) and stage.get("name") == f"torch.optim.lr_scheduler.{scheduler}"
    arguments = stage["kwargs"] if matches and isinstance(stage.get("kwargs"), dict) else {}
    return {name: unquoted(value) for name, value in arguments.items()}


def _warmup_steps(stage: Any) -> Any:
    arguments = _stage_arguments(stage, "LinearLR")
    return (
        arguments.get("total_iters") if arguments.get("end_factor", 1) == 1 != arguments.get("start_factor") else None
    )


def _is_constant(stage: Any) -> bool:
    linear = _stage_arguments(stage, "LinearLR")
    flat = linear.get("start_factor") == 1 == linear.get("end_factor", 1)
    is_milestone = isinstance(stage, dict) and stage.keys() == {"milestones"}
    return flat or is_milestone or _stage_arguments(stage, "ConstantLR").get("factor") == 1


def _note_warmup(nemo: Conversion) -> None:
    if nemo.ours("optimizer.warmup_steps"):
        nemo.note("The warm-up differs: the rate starts at lr / warmup_steps, whatever the file's starting rate.")


def _megatron_optimizer(nemo: Conversion) -> None:
    key, schedule = f"{_MEGATRON}.optimizer", f"{_MEGATRON}.scheduler"
    nemo.lack(f"{key}.optimizer", "rollwise trains with AdamW", harmless=("adam",))
    nemo.copy(f"{key}.lr", "optimizer.lr")
    nemo.copy(f"{key}.weight_decay", "optimizer.weight_decay", 0.01)
    nemo.copy(f"{schedule}.end_weight_decay", "optimizer.weight_decay")  # the scheduler's value is the one applied
    nemo.set("optimizer.betas", [nemo.number(f"{key}.adam_beta1", 0.9), nemo.number(f"{key}.adam_beta2", 0.999)])
    nemo.lack(f"{key}.adam_eps", "AdamW's epsilon is always 1e-8 here", harmless=(1e-8,))
    if (norm := nemo.get(f"{key}.clip_grad")) is not None:
        nemo.set("optimizer.max_grad_norm", norm or None)
    nemo.copy(f"{schedule}.lr_warmup_iters", "optimizer.warmup_steps")
    _note_warmup(nemo)
    style = nemo.get(f"{schedule}.lr_decay_style", "constant")
    if style != "constant" and nemo.get(f"{key}.min_lr") != nemo.get(f"{key}.lr"):
        reason = f"{shown(style)} decay is not converted, as rollwise's decays to zero at run.steps"
        nemo.block(f"{schedule}.lr_decay_style", reason, "optimizer.schedule")
    nemo.lack(f"{schedule}.weight_decay_incr_style", "weight decay is constant here", harmless=("constant",))
    nemo.skip("read", f"{schedule}.lr_warmup_init", f"{schedule}.start_weight_decay")
    nemo.skip("off", f"{schedule}.lr_decay_iters", f"{key}.min_lr", f"{key}.sgd_momentum")


def _megatron_model(nemo: Conversion) -> None:
    """What Megatron does to the model's training, beside how it spreads the work."""
    nemo.lack(f"{_MEGATRON}.model_overrides", "these are Megatron's names, not transformers'", "model.overrides")
    nemo.lack(f"{_MEGATRON}.mtp_loss_scaling_factor", "rollwise has no multi-token prediction loss", harmless=(0,))
    nemo.lack(f"{_MEGATRON}.fp8_cfg.enabled", "rollwise computes in bfloat16 or float32", "model.dtype")
    balancing = "rollwise does not balance the experts of a mixture-of-experts model"
    for name in ("moe_router_bias_update_rate", "moe_aux_loss_coeff", "moe_router_load_balancing_type"):
        nemo.lack(f"{_MEGATRON}.{name}", balancing, "model.name", harmless=(0, "none"))
    if nemo.flag(f"{_MEGATRON}.freeze_moe_router"):
        nemo.note(f"{_MEGATRON}.freeze_moe_router differs: if the model has a router, it is trained with the rest.")
