"""Whole runs of every family that has more than dense attention, and the names that their weights are saved under."""

from functools import partial
from pathlib import Path
from statistics import fmean

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from rollwise.learner import checkpoints
from rollwise.models import families
from rollwise.trainer.export import export_checkpoint
from tests.runs import ROWS, same_weights, train, weights_of
from tests.test_parity import PROMPTS
from tests.tiny import HYBRIDS, MIXTURES, Rig, assert_close, samples_of
from tests.tiny_vision import VISION_FAMILIES, picture, save_vision_model

QUICK = {"sampling.truncated": "keep", "sampling.max_new_tokens": 3, "sampling.group_size": 48, "optimizer.lr": 1e-2}
PICTURES = [row | {"image": picture(index, 16)} for index, row in enumerate(ROWS[:6])]
IDS = torch.tensor([[1, 5, 6, 7]])


@pytest.mark.parametrize("family", [*HYBRIDS, *MIXTURES, *VISION_FAMILIES])
def test_a_run_learns_resumes_and_reloads(model_of, tmp_path, monkeypatch, family):
    monkeypatch.setattr("rollwise.trainer.training_run._write_report", lambda *_: None)
    sees = family in VISION_FAMILIES
    make, rows = (partial(save_vision_model, tmp_path / "base"), PICTURES) if sees else (model_of, ROWS)
    base = make(family, initializer_range=0.02)  # the usual start; the parity tests' wider one learns slowly
    straight = train(base, tmp_path / "straight", QUICK | {"run.steps": 8, "run.checkpoint_every": 7}, rows=rows)
    scores = [row["score/generated"] for row in straight.metrics]
    assert fmean(scores[-2:]) > fmean(scores[:2]) + 0.2
    assert max(row["mismatch/kl"] for row in straight.metrics) < 1e-8
    assert ("mismatch/routing" in straight.metrics[0]) == ("moe" in family or family in ("qwen3_next", "gpt_oss"))

    saved = weights_of(straight.run_dir)
    (straight.run_dir / "checkpoints/step-8").rename(tmp_path / "step-8")
    straight.model_dir.rename(tmp_path / "model")
    train(base, straight.run_dir, QUICK | {"run.steps": 8, "run.checkpoint_every": 7}, rows=rows)
    assert same_weights(saved, weights_of(straight.run_dir))

    auto_class = AutoModelForImageTextToText if sees else AutoModelForCausalLM
    expected = dict(auto_class.from_pretrained(base).named_parameters()) | load_file(
        tmp_path / "step-8/weights.safetensors"
    )
    assert same_weights(dict(auto_class.from_pretrained(straight.model_dir).named_parameters()), expected)


@pytest.mark.parametrize(
    ("rows", "auto_class"), [(ROWS, AutoModelForCausalLM), (PICTURES, AutoModelForImageTextToText)]
)
def test_a_qwen3_5_adapter_fits_the_class_that_its_data_needs(tmp_path, rows, auto_class):
    base, lora = save_vision_model(tmp_path / "base", "qwen3_5_moe"), {"model.lora": True}
    run = train(base, tmp_path / "run", QUICK | lora, rows=rows).run_dir
    export_checkpoint(run, tmp_path / "exported", None, adapter=True)
    whole = AutoModelForImageTextToText.from_pretrained(run / "model")
    expected = whole(IDS).logits.detach()
    assert not expected.allclose(auto_class.from_pretrained(base)(IDS).logits, atol=1e-2)
    assert same_weights(
        whole.model.visual.state_dict(), AutoModelForImageTextToText.from_pretrained(base).model.visual.state_dict()
    )
    for adapter in (run / "adapter", tmp_path / "exported"):
        assert_close(peft.PeftModel.from_pretrained(auto_class.from_pretrained(base), adapter)(IDS).logits, expected)
    for settings in ({}, lora):  # merged, and continued
        rig = Rig(str(tmp_path / "exported"), settings)
        weights = dict(rig.learner.weights.tensors())
        torch.testing.assert_close(weights, dict(whole.named_parameters(remove_duplicate=False)))


def test_an_adapter_that_also_covers_the_vision_tower_goes_on_training(tmp_path):
    model = AutoModelForImageTextToText.from_pretrained(save_vision_model(tmp_path / "base", "gemma3"))
    peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path / "adapter")
    rig = Rig(str(tmp_path / "adapter"), {"model.lora": True}, shared=True, dtype="bfloat16")
    assert rig.learn(samples_of(rig.sample(PROMPTS)))["update_norm"] > 0
    assert {weight.dtype for weight in rig.policy.trained.values()} == {torch.float32}


@pytest.mark.parametrize(("family", "lora"), [("qwen3_5", None), ("qwen3_5_moe", True), ("gemma3", None)])
def test_the_first_releases_checkpoints_load(tmp_path, family, lora):
    """It trained what AutoModelForCausalLM loads, and gave adapters to linear layers only."""
    base = save_vision_model(tmp_path / "base", family)
    old = AutoModelForCausalLM.from_pretrained(base)
    if lora:
        layers = [name for name, layer in old.model.named_modules(prefix="model") if type(layer) is torch.nn.Linear]
        peft.get_peft_model(old, peft.LoraConfig(r=16, lora_alpha=32, target_modules=layers))
    stored = {name: weight.data.add_(0.01) for name, weight in old.named_parameters() if weight.requires_grad}
    save_file(stored, tmp_path / "weights.safetensors")
    rig = Rig(base, {"model.lora": lora})
    rig.learner.load_weights(tmp_path)
    rig.learner.save_model(tmp_path / "model", rig.chat.tokenizer)
    assert_close(AutoModelForCausalLM.from_pretrained(tmp_path / "model")(IDS).logits, old.eval()(IDS).logits.detach())

    save_file(dict(list(stored.items())[:-1]), tmp_path / "weights.safetensors")
    with pytest.raises(checkpoints.DamagedCheckpointError, match="other tensors"):
        rig.learner.load_weights(tmp_path)


def test_a_qwen3_5_without_its_towers_weights_trains_on_text(tmp_path):
    file = Path(save_vision_model(tmp_path / "base", "qwen3_5"), "model.safetensors")
    save_file({name: each for name, each in load_file(file).items() if "visual" not in name}, file, {"format": "pt"})
    AutoModelForCausalLM.from_pretrained(train(str(file.parent), tmp_path / "run", QUICK).model_dir)


def test_a_vision_model_of_no_known_family_is_not_shown_images(tmp_path, monkeypatch, capsys):
    base = save_vision_model(tmp_path / "base", "gemma3")
    monkeypatch.setattr(families, "_families", lambda kind: {})
    assert train(base, tmp_path / "run", QUICK, rows=PICTURES).ok
    assert "does not see" in capsys.readouterr().err


def test_a_new_family_is_one_new_file(model_of, tmp_path, monkeypatch):
    (tmp_path / "granite.py").write_text(
        "from rollwise.models.families.llama import Llama\nclass Granite(Llama): model_types = {'granite'}"
    )
    monkeypatch.setattr(families, "__path__", [*families.__path__, str(tmp_path)])
    monkeypatch.setattr(families, "_families", families._families.__wrapped__)
    assert Rig(model_of("granite")).network.fused
