import json
from dataclasses import replace

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from rollwise.errors import InputError
from rollwise.kernels import experts
from rollwise.models.blocks.experts import _hash_of_sets
from rollwise.models.lora import store_frozen_in_bfloat16
from tests.runs import train
from tests.test_parity import PROMPTS, check, disturbed
from tests.tiny import Rig, plain_model, samples_of


@pytest.mark.parametrize(
    ("family", "lora"),
    [("qwen3_moe", {"rank": 4}), ("qwen3_5_moe_text", {"rank": 3}), ("gpt_oss", {"rank": 4, "targets": ["experts"]})],
)
def test_adapters_on_experts_equal_plain_peft(model_of, tmp_path, family, lora):
    folder = disturbed(model_of(family), tmp_path / "base", torch.bfloat16)
    rig = Rig(folder, {"model.lora": lora, "optimizer.lr": 3e-3})
    assert store_frozen_in_bfloat16(rig.network)
    assert sum(".experts." in name for name in rig.policy.trained) == 4 * len(rig.network.model.model.layers)
    rig.learn(samples_of(rig.sample(PROMPTS)))
    rig.sampler.update(rig.learner.weights, 1)
    rig.learner.save_adapter(tmp_path / "adapter")
    adapted = peft.PeftModel.from_pretrained(plain_model(folder).float(), tmp_path / "adapter", is_trainable=True)
    check(rig, adapted.get_base_model())
    check(
        Rig(str(tmp_path / "adapter"), {"model.lora": True}),
        adapted.get_base_model().requires_grad_(False),
        grads=False,
    )


def test_the_loop_over_experts_serves_where_torch_has_no_grouped_matmul(model_of, monkeypatch, no_compiler):
    monkeypatch.setattr("rollwise.kernels.tree_attention.TILE_TOKENS", 9)  # and sinks span several tiles
    monkeypatch.setattr(experts, "_has_grouped_mm", lambda *_: False)
    check(Rig(model_of("gpt_oss")), plain_model(model_of("gpt_oss")))


def test_the_routing_mismatch_is_the_share_of_choices_that_differ(model_of):
    def choices(model, episode):
        ids = torch.tensor([episode.prompt_ids + episode.token_ids[:-1]])
        logits = torch.stack(model(input_ids=ids, output_router_logits=True).router_logits, 1)
        return logits[len(episode.prompt_ids) - 1 :].topk(2).indices.sort().values

    rig, before, after = Rig(model_of("qwen3_moe")), *(plain_model(model_of("qwen3_moe")) for _ in range(2))
    episodes = rig.sample(PROMPTS)
    rig.gradients(samples_of(episodes))
    assert rig.metrics["mismatch/routing"] == 0
    for model in (rig.network.model, after):
        model.model.layers[0].mlp.gate.weight.data[0] *= 0.5
    differs = torch.cat([(choices(before, each) != choices(after, each)).any(2) for each in episodes])
    rig.gradients(samples_of(episodes))
    assert rig.metrics["mismatch/routing"] == pytest.approx(float(differs.float().mean())) and differs.any()
    assert "mismatch/routing" not in rig.learn(samples_of([replace(each, routes=b"") for each in episodes]))


def test_a_checkpoint_with_adapters_on_experts_is_not_called_damaged_where_there_are_none(model_of, tmp_path):
    Rig(model_of("qwen3_moe"), {"model.lora": True}).learner.save(tmp_path)
    with pytest.raises(InputError, match=r"Set sampling\.engine=native"):
        Rig(model_of("qwen3_moe"), {"model.lora": {"targets": ["q_proj"]}}).learner.load_weights(tmp_path)


def test_swapping_one_expert_nearly_always_changes_the_hash():
    order = torch.rand(20_000, 512, generator=torch.Generator().manual_seed(0)).argsort(1)
    assert (_hash_of_sets(order[:, :10]) == _hash_of_sets(order[:, 1:11])).float().mean() < 1e-3
    assert (_hash_of_sets(order[:, :10]) == _hash_of_sets(order[:, 2:12])).float().mean() < 1e-3
    assert _hash_of_sets(order[:, :10]).equal(_hash_of_sets(order[:, :10].flip(1)))


def test_gpt_oss_trains_from_its_published_mxfp4_form(model_of, tmp_path):
    import shutil

    folder = shutil.copytree(model_of("gpt_oss", intermediate_size=64), tmp_path / "base")
    weights, numbers = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0)
    values, expected = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]), {}
    for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
        count, inputs, outputs = weights.pop(name).shape
        codes = torch.randint(16, (count, outputs, inputs // 32, 32), generator=numbers, dtype=torch.uint8)
        weights[f"{name}_blocks"] = codes[..., ::2] | codes[..., 1::2] << 4
        weights[f"{name}_scales"] = torch.full(codes.shape[:3], 127 - 4, dtype=torch.uint8)
        expected[name] = (torch.cat([values, -values])[codes.long()] / 16).flatten(2).mT
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))
    result = train(str(folder), tmp_path / "run", {"model.lora": {"targets": ["q_proj"]}, "run.steps": 1})
    assert result.metrics[-1]["mismatch/kl"] < 1e-8
    saved = plain_model(tmp_path / "run" / "model")
    assert all(saved.get_parameter(name).equal(weight) for name, weight in expected.items())
