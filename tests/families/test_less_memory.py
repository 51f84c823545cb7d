"""QLoRA, and a sampler that shares the learner's frozen weights."""

import peft
import pytest
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from rollwise.config.loading import load
from rollwise.errors import InputError
from rollwise.kernels.nf4 import is_quantized
from rollwise.trainer.export import export_checkpoint
from rollwise.trainer.stages import check_stage
from tests.runs import train
from tests.test_parity import PROMPTS, check
from tests.tiny import Rig, plain_model, samples_of

NF4 = {"model.lora": {"rank": 4}, "model.quantization": "nf4", "optimizer.lr": 3e-3}


def after_a_step(rig, folder):
    rig.learn(samples_of(rig.sample(PROMPTS)))
    rig.sampler.update(rig.learner.weights, 1)
    rig.learner.save_adapter(folder)


@pytest.mark.parametrize("family", ["qwen2", "qwen3_5_text", "granite", "gemma2"])
def test_nf4_equals_transformers_with_bitsandbytes(model_of, tmp_path, family):
    folder = model_of(family)
    after_a_step(rig := Rig(folder, NF4), tmp_path)
    four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    base = AutoModelForCausalLM.from_pretrained(folder, quantization_config=four_bits, attn_implementation="eager")
    # In training mode, bitsandbytes keeps to float32 on a CPU.
    check(rig, peft.PeftModel.from_pretrained(base, tmp_path, is_trainable=True).get_base_model().train())


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "qwen3_next"])
def test_the_saved_model_computes_what_was_trained_in_nf4(model_of, tmp_path, monkeypatch, family):
    monkeypatch.setattr("rollwise.kernels.nf4.MAX_SLAB_ELEMENTS", 1536)
    after_a_step(rig := Rig(model_of(family), NF4), tmp_path / "adapter")
    quantized = [name for name, weight in rig.network.model.named_parameters() if is_quantized(weight)]
    assert rig.network.fused and any("experts" in name for name in quantized) == (family != "llama")
    assert all(rig.network.model.get_parameter(name).untyped_storage().nbytes() == 4 for name in quantized)
    twin = Rig(str(tmp_path / "adapter"), NF4)
    twin.learner.save_model(tmp_path / "model", twin.chat.tokenizer)
    check(rig, plain_model(tmp_path / "model"), grads=False)


def test_an_exported_nf4_adapter_says_what_it_was_trained_on(tiny, tmp_path):
    export_checkpoint(train(tiny, tmp_path / "run", NF4).run_dir, tmp_path / "out", None, adapter=True)
    assert "load_in_4bit" in (tmp_path / "out/README.md").read_text()
    for settings, differs in (({}, True), ({"model.lora": True}, True), (NF4, False)):
        notices = []
        check_stage(load(settings | {"model.name": str(tmp_path / "out")}).config, None, True, notices.append)
        assert any("trained on nf4" in notice for notice in notices) == differs


def test_nf4_in_bfloat16_has_little_mismatch(tiny, tmp_path):
    after_a_step(rig := Rig(tiny, NF4, dtype="bfloat16"), tmp_path)
    assert rig.learn(samples_of(rig.sample(PROMPTS)))["mismatch/kl"] < 2e-4


@pytest.mark.parametrize("family", ["qwen3_next", "gpt2", "gemma2"])
def test_a_sampler_on_shared_weights_keeps_its_own_version_of_the_adapter(model_of, tmp_path, family):
    rig = Rig(model_of(family), {"model.lora": True, "optimizer.lr": 3e-3}, shared=True)
    own = {each.data_ptr() for each in rig.sampler.inference_model.network.model.parameters()}
    assert all((each.data_ptr() in own) != each.requires_grad for each in rig.network.model.parameters())
    rig.learn(samples_of(before := rig.sample(PROMPTS)))
    rig.sampler.sleep()  # a cached prompt may round differently
    assert rig.sample(PROMPTS) == before
    after_a_step(rig, tmp_path)
    check(
        rig, peft.PeftModel.from_pretrained(plain_model(model_of(family)), tmp_path, is_trainable=True).get_base_model()
    )


@pytest.mark.parametrize(("family", "target"), [("gpt2", "c_attn"), ("mamba", "in_proj")])
def test_a_model_that_nf4_cannot_serve_is_refused(model_of, tmp_path, family, target):
    with pytest.raises(InputError, match=r"model\.quantization"):
        train(model_of(family), tmp_path, NF4 | {"model.lora": {"targets": [target]}})
