"""NeMo-RL's advantages and `loss_fn`."""

from rollwise.config.importers.conversion import Conversion
from rollwise.config.values import shown

_NO_BOUND = 1e9  # above exp(20), the largest weight that the loss computes


def convert_loss(nemo: Conversion) -> None:
    _advantages(nemo)
    _policy_loss(nemo)
    _correction(nemo)
    _kl(nemo)


def _advantages(nemo: Conversion) -> None:
    key = "grpo.adv_estimator"
    name = nemo.get(f"{key}.name", "grpo")
    # Only the estimator's own copies count in NeMo-RL. Files from before it had them use the outer ones.
    normalize = nemo.flag(f"{key}.normalize_rewards", nemo.flag("grpo.normalize_rewards", True))
    leave_out = nemo.flag(f"{key}.use_leave_one_out_baseline", nemo.flag("grpo.use_leave_one_out_baseline", True))
    if name == "reinforce_plus_plus":
        nemo.set("algorithm.scale", "batch")
        if not nemo.flag(f"{key}.minus_baseline", True):
            nemo.block(f"{key}.minus_baseline", "rollwise always subtracts a group's baseline", "algorithm.baseline")
    else:
        nemo.set("algorithm.scale", "group" if normalize else "none")
        nemo.set("algorithm.baseline", "leave_one_out" if leave_out else "mean")
        nemo.skip("off", f"{key}.minus_baseline")
        if name != "grpo":
            nemo.block(f"{key}.name", f"rollwise has no {shown(name)} advantages", "algorithm.scale")
    if (nemo.ours("algorithm.baseline"), nemo.ours("algorithm.scale")) == ("leave_one_out", "group"):
        nemo.note(
            "Leave-one-out advantages differ: they are divided by the whole group's spread. NeMo-RL leaves the answer "
            "out of that too, so a group's only success goes unscaled."
        )
    for bound in ("low", "high"):
        nemo.lack(f"grpo.advantage_clip_{bound}", "rollwise does not clip advantages")


def _policy_loss(nemo: Conversion) -> None:
    switches = {"use_cispo": "cispo", "disable_ppo_ratio": "reinforce", "sequence_level_importance_ratios": "gspo"}
    losses = [loss for switch, loss in switches.items() if nemo.flag(f"loss_fn.{switch}")]
    nemo.set("algorithm.loss", losses[0] if losses else "clip")
    nemo.set("algorithm.aggregation", "token" if nemo.flag("loss_fn.token_level_loss", True) else "sequence")
    if nemo.ours("algorithm.loss") == "reinforce":
        nemo.skip("off", "loss_fn.ratio_clip_min", "loss_fn.ratio_clip_max")
        nemo.note("REINFORCE differs: its weight is the current policy over the sampler, not the step's first policy.")
    else:
        nemo.copy("loss_fn.ratio_clip_min", "algorithm.clip_low", 0.2)
        nemo.copy("loss_fn.ratio_clip_max", "algorithm.clip_high", 0.2)
    if nemo.ours("algorithm.loss") == "clip":
        nemo.copy("loss_fn.ratio_clip_c", "algorithm.dual_clip")
    else:
        nemo.lack("loss_fn.ratio_clip_c", "rollwise has a dual clip only with algorithm.loss=clip", "algorithm.loss")
    if nemo.flag("loss_fn.force_on_policy_ratio") and nemo.ours("batch.minibatches") > 1:
        reason = "the ratio is 1 only with one optimizer step a batch"
        nemo.block("loss_fn.force_on_policy_ratio", reason, "batch.minibatches")
    nemo.lack("loss_fn.positive_example_nll_weight", "rollwise has no extra loss on right answers", harmless=(0,))


def _correction(nemo: Conversion) -> None:
    key = "loss_fn.truncated_importance_sampling"
    reason = "rollwise does not mask an answer by its mean log-prob error"
    nemo.lack("grpo.seq_logprob_error_threshold", reason, "algorithm.correction")
    if not nemo.flag("loss_fn.use_importance_sampling_correction"):
        nemo.skip("off", f"{key}_*")
        nemo.note(
            "loss_fn.use_importance_sampling_correction is off, but rollwise always uses the sampler's log-probs. The "
            "weight of algorithm.correction is about 1 for fresh samples, and corrects stale ones."
        )
        return
    kind, high = nemo.get(f"{key}_type"), nemo.get(f"{key}_ratio")
    if kind not in (None, "tis", "icepop"):
        reason = f"rollwise has no {shown(kind)}; its sequence_mask tests the product of the weights, not their mean"
        nemo.block(f"{key}_type", reason, "algorithm.correction")
        nemo.skip("read", f"{key}_*")
        return
    level = "sequence" if nemo.flag("loss_fn.sequence_level_importance_ratios") else "token"
    nemo.set("algorithm.correction", f"{level}_mask" if kind == "icepop" else level)
    if nemo.ours("algorithm.correction") != "none":
        nemo.copy(f"{key}_ratio", "algorithm.correction_max", _NO_BOUND)
        if high is not None:
            nemo.copy(f"{key}_ratio_min", "algorithm.correction_min")
    nemo.skip("off", f"{key}_*")


def _kl(nemo: Conversion) -> None:
    nemo.copy("loss_fn.reference_policy_kl_penalty", "algorithm.kl_coef", 0.01)
    details = ("reference_policy_kl_type", "kl_*_clamp_value", "use_on_policy_kl_approximation", "use_kl_in_reward")
    if nemo.ours("algorithm.kl_coef") == 0:
        nemo.skip("off", *(f"loss_fn.{name}" for name in details))
        nemo.note("The KL penalty is 0, so no reference model is loaded; no skip flag is needed.")
        return
    nemo.copy("loss_fn.reference_policy_kl_type", "algorithm.kl_estimator")
    if nemo.settings.get("algorithm.kl_estimator") == "k1":
        reason = "without NeMo-RL's ratio, k1 has an expected gradient of zero; k2 has the KL's"
        nemo.block("loss_fn.reference_policy_kl_type", reason, "algorithm.kl_estimator")
    nemo.lack("loss_fn.use_kl_in_reward", "rollwise adds the KL to the loss, never to the reward", "algorithm.kl_coef")
    nemo.skip("read", *(f"loss_fn.{name}" for name in details))
    nemo.note(
        "The KL's gradient differs: NeMo-RL multiplies the estimate by a ratio that has a gradient, whatever "
        "loss_fn.use_on_policy_kl_approximation is; algorithm.kl_estimator=k2 comes closest. "
        "loss_fn.kl_input_clamp_value and loss_fn.kl_output_clamp_value are always 20 and 10 here."
    )
