"""The sampler and the learner against plain transformers, in float32."""

import json
from dataclasses import replace

import pytest
import torch

from rollwise.kernels.cpu import library
from rollwise.kernels.cpu import matmul as c_matmul
from rollwise.kernels.cpu.library import has_c_kernels
from rollwise.models.lora import store_frozen_in_bfloat16
from tests.tiny import (
    FAMILIES,
    FUSED,
    OTHERS,
    Rig,
    assert_close,
    episode_in,
    episode_of,
    make_tokenizer,
    plain_logprobs,
    plain_model,
    samples_of,
    save_model,
)

PROMPTS = ["0123456789 today 1?", "0123456789 today 22 abc?", "d"]
PLAIN_PATH = {"gemma2", "mamba", "bloom"}


def check(rig, model, grads=True, **distribution):
    episodes = rig.sample(PROMPTS, **distribution)
    samples = samples_of(episodes)
    expected = [plain_logprobs(model, episode, **distribution) for episode in episodes]
    for episode, logprobs in zip(episodes, expected, strict=True):
        assert_close(episode.logprobs, logprobs.detach())

    from rollwise.learner.micro_batches import split

    batches = split(samples, rig.network, 4096)
    learned = [batch.logprobs(rig.network, rig.learner.distribution, torch.float32).filtered for batch in batches]
    assert_close(torch.cat(learned).detach(), torch.cat(expected).detach())
    if not grads:
        return

    loss = -sum(sample.mean_advantage * own.sum() for sample, own in zip(samples, expected, strict=True))
    (loss / sum(episode.length for episode in episodes)).backward()
    gradients = rig.gradients(samples)
    assert max(gradient.abs().max() for gradient in gradients.values()) > 0.01
    for name, weight in model.named_parameters():
        if weight.grad is not None:
            assert_close(gradients[name], weight.grad)
    assert rig.metrics["ratio/mean"] == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("family", [*FAMILIES, *OTHERS])  # the test of biases and norms has every fused family
def test_logprobs_and_gradients_equal_plain_transformers(model_of, family, either_kernels):
    rig = Rig(model_of(family))
    assert rig.network.fast == (family not in PLAIN_PATH), rig.fallback
    assert rig.network.fused == (family in FUSED), rig.fallback
    check(rig, plain_model(model_of(family)))


@pytest.mark.parametrize("family", FUSED)
def test_so_do_prepacked_weights_a_small_cache_and_recomputed_activations(model_of, family, either_kernels):
    check(Rig(model_of(family), prepacked=True, cache=150, micro=40, recompute=True), plain_model(model_of(family)))


@pytest.mark.skipif(library.load() is None, reason="needs the C kernels")
def test_so_do_the_c_matmuls_which_take_only_wider_layers(tmp_path, monkeypatch):
    monkeypatch.setattr(c_matmul, "is_quicker", has_c_kernels)  # on any CPU
    folder = save_model(tmp_path, hidden_size=128, intermediate_size=72, initializer_range=0.07)
    plain_model(folder).bfloat16().float().save_pretrained(folder)
    check(Rig(folder), plain_model(folder))

    wide, narrow = (Rig(folder, {"model.lora": True}) for _ in range(2))
    assert store_frozen_in_bfloat16(narrow.network)
    samples = samples_of(wide.sample(PROMPTS))
    with_kernel = narrow.gradients(samples)
    monkeypatch.setattr(c_matmul, "is_quicker", lambda _: False)
    torch.testing.assert_close(with_kernel, wide.gradients(samples), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "bloom"])
@pytest.mark.parametrize(
    "distribution", [{"temperature": 0.6}, {"top_p": 0.8}, {"top_k": 5}, {"temperature": 1.4, "top_p": 0.7, "top_k": 9}]
)
def test_both_sides_of_the_ratio_use_the_same_distribution(model_of, family, distribution):
    settings = {f"sampling.{name}": value for name, value in distribution.items()}
    check(Rig(model_of(family), settings), plain_model(model_of(family)), **distribution)


def test_a_model_whose_packed_logits_differ_takes_the_plain_path(tiny, monkeypatch):
    from transformers import LlamaForCausalLM

    forward = LlamaForCausalLM.forward

    def sharper(self, input_ids, **arguments):
        output = forward(self, input_ids, **arguments)
        output.logits = output.logits * 1.01
        return output

    monkeypatch.setattr(LlamaForCausalLM, "forward", sharper)
    rig = Rig(tiny)
    assert "differ" in rig.fallback.reason
    check(rig, plain_model(tiny))


@pytest.mark.parametrize("lora", [None, True])
def test_bfloat16_stays_close(tiny, lora, either_kernels):
    rig = Rig(tiny, {"model.lora": lora, "algorithm.kl_coef": 0.1}, dtype="bfloat16")
    assert rig.network.fast, rig.fallback
    assert {weight.dtype for weight in rig.policy.trained.values()} == {torch.float32}
    assert rig.network.model.get_input_embeddings().weight.dtype == (torch.bfloat16 if lora else torch.float32)
    episodes = rig.sample(PROMPTS)
    for episode in episodes:
        assert_close(episode.logprobs, plain_logprobs(plain_model(tiny), episode).detach(), 0.15)
    metrics = rig.learn(samples_of(episodes))
    assert 0 < metrics["mismatch/kl"] < 0.002
    assert metrics["kl/reference"] < 1e-6
    assert metrics["update_norm"] > 0


@pytest.mark.parametrize("family", FAMILIES)
def test_bfloat16_gradients_of_long_answers_point_the_same_way(model_of, family):
    samples = samples_of(
        [episode_of([1, 5, 6], [4 + (index * turn) % 20 for index in range(150)]) for turn in (1, 3, 7)]
    )
    wide, narrow = (Rig(model_of(family), dtype=dtype).gradients(samples) for dtype in ("float32", "bfloat16"))
    wide, narrow = (torch.cat([each.flatten() for each in gradients.values()]) for gradients in (wide, narrow))
    assert torch.cosine_similarity(wide, narrow, dim=0) > 0.995


def disturbed(folder, target, dtype=torch.float32):
    """Norms start at one and biases at zero, where leaving one out would not show."""
    model, numbers = plain_model(folder), torch.Generator().manual_seed(0)
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(0.3 * torch.randn(weight.shape, generator=numbers) * (weight.ndim == 1))
    model.to(dtype).save_pretrained(target)
    make_tokenizer().save_pretrained(target)
    return str(target)


@pytest.mark.parametrize("family", FUSED)
def test_fused_layers_keep_biases_norms_padding_and_scaled_angles(model_of, tmp_path, family, either_kernels):
    folder = disturbed(model_of(family, attention_bias=True, mlp_bias=True, pad_token_id=5), tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    rope = config["rope_parameters"].get("full_attention", config["rope_parameters"])
    rope |= {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
    (tmp_path / "config.json").write_text(json.dumps(config))
    rig = Rig(folder, prepacked=True, micro=40)
    assert rig.network.fused
    check(rig, plain_model(folder))


@pytest.mark.parametrize("targets", ["all-linear", ["k_proj", "down_proj"]])
@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_fused_adapters_on_narrowed_weights_equal_plain_peft(model_of, tmp_path, family, targets):
    import peft

    folder = disturbed(model_of(family), tmp_path / "base", torch.bfloat16)
    rig = Rig(folder, {"model.lora": {"rank": 4, "targets": targets}, "optimizer.lr": 1e-2}, micro=40)
    store_frozen_in_bfloat16(rig.network)
    assert rig.network.model.model.layers[0].mlp.up_proj.weight.dtype == torch.bfloat16
    assert {weight.dtype for weight in rig.policy.trained.values()} == {torch.float32}
    rig.sampler.offload_sampler = True
    samples = samples_of(rig.sample(PROMPTS))
    rig.sampler.sleep()
    assert not any(linear.linear_fn for linear in rig.sampler.inference_model.linears)
    rig.learn(samples)
    rig.sampler.update(rig.learner.weights, 1)
    rig.learner.save_adapter(tmp_path / "adapter")
    adapted = peft.PeftModel.from_pretrained(plain_model(folder).float(), tmp_path / "adapter", is_trainable=True)
    check(rig, adapted.get_base_model())


def test_weights_that_bfloat16_would_round_stay_wide(tiny):
    rig = Rig(tiny)
    store_frozen_in_bfloat16(rig.network)
    assert {weight.dtype for weight in rig.network.model.parameters()} == {torch.float32}


def test_a_model_that_our_layers_get_wrong_keeps_its_own(tiny, monkeypatch):
    from transformers.models.llama.modeling_llama import LlamaMLP

    forward = LlamaMLP.forward
    monkeypatch.setattr(LlamaMLP, "forward", lambda self, rows: forward(self, rows) * 1.05)
    rig = Rig(tiny)
    assert rig.network.fast and not rig.network.fused
    check(rig, plain_model(tiny))


@pytest.mark.parametrize("kl_coef", [0, 0.1])
def test_episodes_of_no_advantage_are_not_computed_but_still_count(tiny, kl_coef):
    samples = samples_of([episode_of([1, 5, 6], [4 + length] * length) for length in (2, 5, 9)])
    samples[1] = replace(samples[1], advantages=(0.0,) * samples[1].length)
    rig, model, counts = (
        Rig(tiny, {"algorithm.kl_coef": kl_coef, "algorithm.correction_max": 1e9}),
        plain_model(tiny),
        [],
    )
    rig.network.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: counts.append(ids[0].numel()))
    gradients = rig.gradients(samples)
    assert counts == [3 + 1 + 8 + (4 if kl_coef else 0)]
    (
        -sum(each.mean_advantage * (plain_logprobs(model, episode_in(each)) + 3).exp().sum() for each in samples) / 16
    ).backward()
    for name, weight in model.named_parameters():
        assert_close(gradients[name], weight.grad)


def test_a_young_adapter_reaches_a_bfloat16_sampler(model_of):
    rig = Rig(model_of("llama", intermediate_size=2048), {"model.lora": True, "optimizer.lr": 2e-5}, dtype="bfloat16")
    rig.learn(samples_of(rig.sample(PROMPTS)))
    name = "model.layers.0.mlp.up_proj"
    layer, given = rig.network.model.get_submodule(name), dict(rig.learner.weights.tensors())[f"{name}.weight"]
    wanted = layer.get_delta_weight("default").detach().flatten()
    assert given.dtype == torch.bfloat16
    assert (layer.weight.flatten() + wanted).bfloat16().ne(layer.weight.flatten()).float().mean() < 0.05
    assert (given.float() - layer.weight).flatten() @ wanted / (wanted @ wanted) == pytest.approx(1, abs=0.15)


def test_another_default_dtype_does_not_reach_the_kernels(tiny):
    model = plain_model(tiny)
    torch.set_default_dtype(torch.float64)
    try:
        check(Rig(tiny, prepacked=True), model)
    finally:
        torch.set_default_dtype(torch.float32)
