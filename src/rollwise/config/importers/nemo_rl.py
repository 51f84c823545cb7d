"""NeMo-RL's GRPO files. A default given here is the one NeMo-RL uses where the file has no value."""

import math

from rollwise.config.importers.conversion import Conversion
from rollwise.config.importers.nemo_rl_data import convert_data
from rollwise.config.importers.nemo_rl_loss import convert_loss
from rollwise.config.importers.nemo_rl_policy import convert_policy
from rollwise.config.importers.scale import note_scale, written_count
from rollwise.errors import InputError

_LACKING = {
    "grpo.invalid_tool_call_advantage": "rollwise does not replace the advantage of invalid tool calls",
    "grpo.malformed_thinking_advantage": "rollwise does not replace the advantage of malformed think tags",
    "grpo.stop_at_validation_metric": "rollwise does not stop at a held-out score",
    "reward_penalties.penalize_duplicated_reasoning": "rollwise does not zero the reward for repeated reasoning",
    "reward_penalties.penalize_empty_final_answer": "rollwise does not zero the reward for an empty answer",
    "reward_penalties.penalize_unwanted_tokens": "rollwise does not zero the reward for certain tokens",
    "reward_penalties.penalize_malformed_think_tag": "rollwise does not zero the reward for malformed think tags",
    "policy.generation.stop_token_ids": "rollwise stops at the model's EOS tokens and at sampling.stop, not at ids",
}
_INFRASTRUCTURE = (
    *("checkpointing", "logger", "cluster", "data_plane"),
    *("grpo.val_batch_size", "grpo.calculate_advantages_on_gpu", "grpo.debug_payload_metrics", "grpo.async_grpo"),
    "grpo.skip_reference_policy_logprobs_calculation",
    *(f"policy.generation.{name}" for name in ("backend", "port_range_*", "colocated", "refit_*", "*_cfg", "*_kwargs")),
    *(f"policy.generation.{name}" for name in ("mcore_generation_config", "real_quant_export_*", "use_async_rollouts")),
)


def convert(nemo: Conversion) -> None:
    if not any(key.startswith("grpo.") for key in nemo.file.written):
        raise InputError("there is no `grpo` section. Of NeMo-RL's files, only those for GRPO can be read.")
    _run(nemo)
    _batch(nemo)
    _sampling(nemo)
    _evaluation(nemo)
    convert_loss(nemo)
    _shaping(nemo)
    convert_policy(nemo)
    convert_data(nemo)
    _scale(nemo)
    for key, reason in _LACKING.items():
        nemo.lack(key, reason)
    nemo.skip("off", "grpo.stop_at_validation_threshold", "reward_penalties.token_ids")
    nemo.skip("infrastructure", *_INFRASTRUCTURE)


def _run(nemo: Conversion) -> None:
    nemo.copy("grpo.max_num_steps", "run.steps", 1_000_000)
    nemo.copy("grpo.seed", "run.seed", 42)
    nemo.lack(
        "grpo.max_num_epochs", "rollwise counts steps, and does not stop when the data has been seen", "run.steps"
    )
    if nemo.is_on("grpo.async_grpo"):
        nemo.copy("grpo.async_grpo.max_trajectory_age_steps", "run.max_staleness", 1)
    if any(key.startswith("async_rl.") for key in nemo.file.written):
        nemo.block("async_rl", "the single controller's staleness rules are not converted", "run.max_staleness")
    if nemo.is_on("checkpointing"):
        nemo.copy("checkpointing.save_period", "run.checkpoint_every")
    nemo.set("run.trackers", [name for name in ("tensorboard", "wandb") if nemo.flag(f"logger.{name}_enabled")])


def _scale(nemo: Conversion) -> None:
    gpus = written_count(nemo, "cluster.gpus_per_node") * written_count(nemo, "cluster.num_nodes")
    key = "policy.generation.colocated"
    colocate = nemo.file.written.get(f"{key}.enabled") is not False
    apart = written_count(nemo, f"{key}.resources.gpus_per_node") * written_count(nemo, f"{key}.resources.num_nodes")
    learners, samplers = (gpus, gpus) if colocate else (max(1, gpus - apart), apart)
    note_scale(nemo, learners, samplers, colocate, nemo.file.written.get("policy.generation.backend") == "vllm")


def _batch(nemo: Conversion) -> None:
    groups = nemo.count("grpo.num_prompts_per_step", 32)
    group_size = nemo.count("grpo.num_generations_per_prompt", 16)
    nemo.set("batch.groups", groups)
    nemo.set("sampling.group_size", group_size)
    updates = math.ceil(groups * group_size / nemo.count("policy.train_global_batch_size", groups * group_size))
    nemo.set("batch.minibatches", min(updates, nemo.ours("batch.groups")))
    if updates > nemo.ours("batch.groups") and "batch.minibatches" not in nemo.chosen:
        nemo.note(
            f"policy.train_global_batch_size gives {updates} optimizer steps a batch; here at most one per group."
        )
    if not nemo.flag("grpo.use_dynamic_sampling"):
        nemo.set("batch.filter", "none")
        nemo.skip("off", "grpo.batch_multiplier", "grpo.dynamic_sampling_max_gen_batches")
        return
    rounds = nemo.count("grpo.dynamic_sampling_max_gen_batches", 10) * nemo.number("grpo.batch_multiplier", 1)
    nemo.set("batch.max_groups_tried", math.ceil(max(rounds, 1) * nemo.ours("batch.groups")))
    nemo.note(
        "Dynamic sampling differs: a step that cannot fill its batch trains on what it has, where NeMo-RL stops, and "
        "surplus groups are kept for the next step."
    )


def _sampling(nemo: Conversion) -> None:
    total = nemo.count("policy.max_total_sequence_length", 1024)
    nemo.set("sampling.max_new_tokens", min(total, nemo.count("policy.generation.max_new_tokens", total)))
    prompt_limit = nemo.count("data.max_input_seq_length", total)
    if prompt_limit < total or not {"model.name", "sampling.max_new_tokens"} & nemo.chosen.keys():
        nemo.set("data.max_prompt_tokens", min(prompt_limit, total))  # else it is only the total, which no longer holds
    nemo.set("data.long_prompts", "drop")
    nemo.note(
        "Lengths differ: prompt and answer share policy.max_total_sequence_length in NeMo-RL, and here each has its "
        "own limit. A prompt that is too long is dropped, not masked."
    )
    nemo.copy("policy.generation.temperature", "sampling.temperature")
    nemo.copy("policy.generation.top_p", "sampling.top_p")
    nemo.set("sampling.top_k", max(0, nemo.count("policy.generation.top_k", 0, least=-1)))
    nemo.copy("policy.generation.stop_strings", "sampling.stop")
    filtering = nemo.flag("grpo.overlong_filtering")
    nemo.set("sampling.truncated", "drop" if filtering else "keep")
    if "sampling.truncated" not in nemo.chosen:
        nemo.note(
            "grpo.overlong_filtering differs: a cut-off answer is left out of its group's baseline too."
            if filtering
            else "As in NeMo-RL, a cut-off answer is trained on as if finished. sampling.truncated=auto leaves it out."
        )


def _evaluation(nemo: Conversion) -> None:
    nemo.set("run.eval_every", max(0, nemo.count("grpo.val_period", 10, least=-1)) or None)
    nemo.set("eval.max_prompts", nemo.count("grpo.max_val_samples", 0, least=0) or None)
    nemo.copy("grpo.val_num_generations_per_prompt", "eval.samples")
    nemo.skip("infrastructure", "grpo.val_at_start", "grpo.val_at_end", "grpo.val_start_at")
    for name in ("temperature", "top_p", "top_k"):
        key, in_training = f"policy.generation.val_{name}", nemo.get(f"policy.generation.{name}")
        if nemo.get(key, in_training) == in_training:
            continue
        if name == "temperature":
            nemo.copy(key, "eval.temperature")
        else:
            nemo.note(f"{key} is not used: evaluation samples with sampling.{name}.")


def _shaping(nemo: Conversion) -> None:
    stretch = _reward_stretch(nemo)
    key = "grpo.reward_shaping"
    if not nemo.is_on(key):
        return
    if nemo.get(f"{key}.stop_properly_penalty_coef") is not None:  # NeMo-RL then applies no length penalty
        reason = "rollwise does not scale a cut-off answer's reward"
        nemo.lack(f"{key}.stop_properly_penalty_coef", reason, "sampling.truncated", harmless=(1,))
        nemo.skip("off", key)
        return
    end, width = nemo.count(f"{key}.max_response_length", 0), nemo.count(f"{key}.overlong_buffer_length", 0)
    penalty = nemo.number(f"{key}.overlong_buffer_penalty", 1) / stretch
    limit = min(end, nemo.settings["sampling.max_new_tokens"])
    buffer = min(limit, limit - (end - width))  # the part of their ramp that an answer can reach
    if buffer <= 0 or penalty == 0:
        nemo.note(f"{key} never penalises an answer within the length limit, so reward.overlong is off.")
        return
    nemo.set("sampling.max_new_tokens", limit)
    nemo.set("reward.overlong.penalty", penalty * buffer / width)
    nemo.set("reward.overlong.buffer_tokens", max(1, buffer * nemo.ours("sampling.max_new_tokens") // limit))
    nemo.note(
        f"{key} differs: an answer is cut off where the penalty is full. NeMo-RL samples on past max_response_length, "
        "and its penalty keeps growing."
    )


def _reward_stretch(nemo: Conversion) -> float:
    """How much `reward_scaling` widens scores. Normalised advantages see only its ratio to the length penalty."""
    key = "grpo.reward_scaling"
    if not nemo.is_on(key):
        return 1
    low, high = nemo.number(f"{key}.source_min", 0), nemo.number(f"{key}.source_max", 1)
    span = nemo.number(f"{key}.target_max", 1) - nemo.number(f"{key}.target_min", 0)
    if low > 0 or high < 1 or span <= 0 or (span != high - low and nemo.ours("algorithm.scale") == "none"):
        nemo.block(key, "rollwise does not clamp or rescale scores", "reward.functions")
        return 1
    stretch = span / (high - low)
    nemo.note(
        f"{key} multiplies scores by {stretch:g}. Here they stay as they are, unclamped, and any overlong penalty is "
        f"divided by {stretch:g}, which gives the same advantages for scores from {low:g} to {high:g}."
    )
    return stretch
