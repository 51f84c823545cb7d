"""`model.name` as a run folder or an adapter, against plain transformers and peft."""

import json
import re
import shutil
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from rollwise.config.schema import Lora, ModelSettings
from rollwise.errors import InputError
from rollwise.kernels.stochastic_rounding import stochastic_round
from rollwise.models import loading
from rollwise.models.fingerprint import weights_fingerprint
from rollwise.models.lora import add_adapter
from rollwise.models.sources import find_source, reading, resolved
from tests.adapters import logits, save_adapter, with_peft
from tests.tiny import assert_close, make_tokenizer, plain_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
RELEASE = Path(__file__).parents[1] / "release" / "format-1"


def load(name, dtype=torch.float32, **settings):
    settings = ModelSettings(name=str(name), **settings)
    return loading.load_weights(settings, loading.load_config(settings), dtype, torch.device("cpu"))


def go_on(name, **lora):
    settings = ModelSettings(name=str(name), lora=Lora(**lora))
    return add_adapter(load(name, lora=settings.lora), settings.lora, 0, find_source(settings))


def edit(adapter, **changes):
    file = Path(adapter, "adapter_config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


MERGED_ONLY = {
    "use_dora": {"use_dora": True},
    "modules_to_save": {"modules_to_save": ["lm_head", "norm"]},
    "embed_tokens": {"target_modules": ["embed_tokens", "q_proj"]},
    "lm_head": {"target_modules": ["lm_head"]},
    "bias": {"lora_bias": False, "bias": "all"},
    "pissa": {"init_lora_weights": "pissa"},
    "trainable_token_indices": {"trainable_token_indices": [5, 9]},
    "IA3": {"config": peft.IA3Config(target_modules=["v_proj", "down_proj"], feedforward_modules=["down_proj"])},
}


@pytest.mark.parametrize("kind", MERGED_ONLY)
def test_what_cannot_go_on_training_is_refused_and_can_be_merged(tiny, tmp_path, kind):
    adapter = save_adapter(tiny, tmp_path / "adapter", **MERGED_ONLY[kind])
    merged, expected = load(adapter), logits(with_peft(tiny, adapter))
    assert_close(logits(merged), expected)
    assert all(weight.requires_grad for weight in merged.parameters())
    merged.save_pretrained(tmp_path / "saved")
    assert_close(logits(plain_model(tmp_path / "saved")), expected)
    with pytest.raises(InputError, match=f"cannot go on training.*{kind}.*Remove model.lora"):
        go_on(adapter)


def test_merging_is_in_float32_and_keeps_weights_tied(tiny, tmp_path):
    adapter = save_adapter(tiny, tmp_path)
    expected = with_peft(tiny, adapter).merge_and_unload().state_dict()
    halved, mapped = load(adapter, torch.bfloat16), loading.mmap_weights(ModelSettings(name=adapter), torch.float32)
    for name, weight in expected.items():
        assert halved.state_dict()[name].equal(stochastic_round(weight, torch.bfloat16))
        assert mapped.state_dict()[name].equal(weight)
    assert halved.lm_head.weight is halved.model.embed_tokens.weight
    assert halved.model.rotary_emb.inv_freq.dtype == torch.float32


@pytest.mark.parametrize("family", ["llama", "qwen3"], ids=["tied", "untied"])
def test_an_adapter_that_added_tokens_is_merged(model_of, tmp_path, family):
    models = [plain_model(model_of(family)) for _ in range(2)]
    for model in models:
        model.resize_token_embeddings(32, mean_resizing=False)
    adapter = save_adapter(model_of(family), tmp_path, model=models[0])
    assert loading.load_config(ModelSettings(name=adapter)).vocab_size == 32
    assert_close(logits(load(adapter)), logits(peft.PeftModel.from_pretrained(models[1], adapter)))


def test_an_adapter_on_an_adapter(tiny, tmp_path):
    first = save_adapter(tiny, tmp_path / "first")
    second = save_adapter(first, tmp_path / "second", model=with_peft(tiny, first).merge_and_unload(), r=2)
    expected = logits(peft.PeftModel.from_pretrained(with_peft(tiny, first).merge_and_unload(), second))
    assert_close(logits(load(second)), expected)
    assert_close(logits(go_on(second)), expected)
    edit(first, base_model_name_or_path=second)
    with pytest.raises(InputError, match="is its own base"):
        load(second)


def test_the_tokenizer_is_the_adapters_if_it_has_one(tiny, tmp_path):
    settings = ModelSettings(name=save_adapter(tiny, tmp_path))
    assert loading.load_tokenizer(settings).chat_template == make_tokenizer().chat_template
    make_tokenizer("{{ messages[0].content }}?").save_pretrained(tmp_path)
    tokenizer = loading.load_tokenizer(settings)
    assert tokenizer.chat_template == "{{ messages[0].content }}?"
    assert loading.end_tokens(settings, loading.load_config(settings), tokenizer) == {2, 3}


@pytest.mark.parametrize(
    ("lora", "message"),
    [
        ({"rank": 8}, "model.lora.rank is 8.* has 4"),
        ({"alpha": 3}, "model.lora.alpha is 3.* has 8"),
        ({"targets": ["q_proj"]}, "model.lora.targets is q_proj.* has down_proj, q_proj"),
    ],
)
def test_settings_that_contradict_the_adapter_are_refused(tiny, tmp_path, lora, message):
    adapter = save_adapter(tiny, tmp_path)
    with pytest.raises(InputError, match=message):
        go_on(adapter, **lora)
    assert_close(logits(go_on(adapter, rank=4, alpha=8, targets=["down_proj", "q_proj"])), logits(load(adapter)))


def test_an_adapter_with_a_weight_that_has_no_place_is_not_merged(tiny, tmp_path):
    weights = load_file(file := Path(save_adapter(tiny, tmp_path), "adapter_model.safetensors"))
    name, weight = next(iter(weights.items()))
    save_file(weights | {name.replace("layers.0", "layers.99"): weight.clone()}, file)
    with pytest.raises(InputError, match=r"layers\.99"):
        load(tmp_path)


@pytest.mark.parametrize("start", [load, go_on])
def test_an_adapter_that_lacks_a_weight_is_refused(tiny, tmp_path, start):
    weights = load_file(file := Path(save_adapter(tiny, tmp_path), "adapter_model.safetensors"))
    save_file(dict(list(weights.items())[1:]), file)
    with pytest.raises(InputError, match=r"down_proj\.lora_A"):
        start(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"base_model_name_or_path": None}, "does not name its base model"),
        ({"base_model_name_or_path": "./moved"}, r"trained on \./moved, which is not found in .*base_model_name_or"),
        ({"task_type": "SEQ_CLS"}, "adapter for SEQ_CLS"),
    ],
)
def test_an_unusable_adapter_is_refused_with_its_config(tiny, tmp_path, changes, message):
    edit(save_adapter(tiny, tmp_path), **changes)
    with pytest.raises(InputError, match=message):
        loading.load_config(ModelSettings(name=str(tmp_path)))


@pytest.mark.parametrize("start", [load, go_on])
@pytest.mark.parametrize("changes", [{"r": "4"}, {"target_modules": ["fc1"]}])
def test_a_config_that_peft_cannot_apply_is_bad_input(tiny, tmp_path, start, changes):
    edit(save_adapter(tiny, tmp_path), **changes)
    with pytest.raises(InputError, match="could not load the adapter of"):
        start(tmp_path)


def test_prompt_tuning_is_refused(tiny, tmp_path):
    save_adapter(tiny, tmp_path, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(InputError, match="cannot merge"):
        loading.load_config(ModelSettings(name=str(tmp_path)))


def test_resolved_settings_do_not_depend_on_the_working_directory(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(Path(tiny).parent)
    settings = resolved(ModelSettings(name=save_adapter(f"./{Path(tiny).name}", tmp_path)))
    monkeypatch.chdir(tmp_path)
    assert_close(logits(loading.mmap_weights(settings, torch.float32)), logits(with_peft(tiny, tmp_path)))


@pytest.fixture
def released(tmp_path):
    """A LoRA run of the first release, which names its base by a relative path."""
    run = Path(re.search(r"\n  dir: (.*)", (RELEASE / "trained/lora/config.yaml").read_text())[1])
    shutil.copytree(RELEASE / "base", tmp_path / "base")
    return shutil.copytree(RELEASE / "trained/lora", tmp_path / run)


def test_a_released_run_is_a_model_from_any_working_directory(released):
    expected = logits(plain_model(released / "model"))
    for name in (released, released / "adapter"):
        assert_close(logits(load(name)), expected)
        assert_close(logits(go_on(name)), expected)


def test_what_is_not_a_finished_run_gets_the_export_command(released):
    with pytest.raises(InputError, match=f"is a checkpoint.*`rollwise export {released}/checkpoints/step-3 OUT`"):
        load(released / "checkpoints/step-3")
    config = released / "config.yaml"
    config.write_text(config.read_text().replace("  format: 1\n", "  format: 1\n  model_step: null\n"))
    with pytest.raises(InputError, match=f"older than its last checkpoint, step-3.*`rollwise export {released} OUT`"):
        load(released)
    shutil.rmtree(released / "model")
    with pytest.raises(InputError, match="has no model/"):
        load(released)


def test_the_fingerprint_follows_the_weights_and_not_their_files(tiny, tmp_path):
    model, original = plain_model(tiny), weights_fingerprint(ModelSettings(name=tiny))
    model.save_pretrained(tmp_path / "sharded", max_shard_size="20KB")
    assert weights_fingerprint(ModelSettings(name=str(tmp_path / "sharded"))) == original
    model.model.layers[1].mlp.up_proj.weight.data += 1e-6
    model.save_pretrained(tmp_path / "trained")
    assert weights_fingerprint(ModelSettings(name=str(tmp_path / "trained"))) != original


def test_a_mistyped_run_folder_is_not_blamed_on_the_hub_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    for name, is_blamed in (("runs/wram", True), ("someone/model", False)):
        with pytest.raises(InputError) as refusal, reading(name, "config"):
            raise OSError("not on the hub")
        assert ("no such folder in" in str(refusal.value)) == is_blamed
