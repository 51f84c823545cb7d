"""Bad input is refused before any weights are loaded, and leaves nothing behind."""

import json
import shutil
from types import SimpleNamespace

import pytest

import rollwise
from rollwise.config.schema import ModelSettings
from rollwise.models import loading
from rollwise.trainer import local_engines
from tests.runs import ROWS, groups_of, train


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr(loading, "load_weights", lambda *_: pytest.fail("the weights were loaded"))


@pytest.fixture
def long_row(tmp_path):
    """Row 900 has 18 tokens, and is over 20 only with the chat template."""
    rows = [{"prompt": "1" * 18 if line == 900 else "12"} for line in range(1, 1001)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return tmp_path / "rows.jsonl"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sampling.group_size": 1}, "group_size"),
        ({"optimizer.learning_rat": 1e-5}, r"optimizer\.lr"),
        ({"sampling.max_new_tokens": 512}, "context of 512"),
        ({"model.device": "cuda:99"}, r"model\.device"),
        ({"model.overrides": {"rms_norm_epsilon": 1}}, "Did you mean 'rms_norm_eps'"),
        ({"model.lora.targets": ["q_proj", "lm_head"]}, "'lm_head' is not a linear layer to adapt"),
        ({"data.chat_template_args": {"nonsense": 1}}, "does not use 'nonsense'"),
        ({"batch.filter": "nonsense"}, "nonsense"),
    ],
)
def test_bad_settings(tiny, tmp_path, no_weights, settings, message):
    with pytest.raises(rollwise.InputError, match=message):
        train(tiny, tmp_path / "run", settings)
    assert not (tmp_path / "run").exists()


def test_a_model_that_is_not_there(tmp_path):
    for folder in (tmp_path / "missing", tmp_path):
        with pytest.raises(rollwise.InputError, match=r"model\.name"):
            train(folder, tmp_path / "run")


def test_a_run_that_cannot_fit_in_memory(tiny, tmp_path, no_weights, monkeypatch):
    monkeypatch.setattr(local_engines, "usable_memory", lambda device: 100_000)
    with pytest.raises(rollwise.InputError, match=r"needs about .*model\.lora"):
        train(tiny, tmp_path)


def test_a_long_prompt_is_refused_by_its_line(tiny, tmp_path, no_weights, long_row):
    with pytest.raises(rollwise.InputError, match=r"rows.jsonl, line 900: .*data.long_prompts=drop"):
        train(tiny, tmp_path / "run", {"data.max_prompt_tokens": 20}, rows=long_row)


def test_or_it_is_dropped_and_counted(tiny, tmp_path, capsys):
    rows = [{"prompt": "12"}, {"prompt": "1" * 18}, {"prompt": "34"}]
    train(tiny, tmp_path, {"data": {"max_prompt_tokens": 20, "long_prompts": "drop"}}, rows=rows)
    assert "Dropped 1 of 3 prompts" in capsys.readouterr().err
    assert {group["row"] for group in groups_of(tmp_path)} == {0, 2}


def test_a_row_with_no_answer_for_the_only_reward(tiny, tmp_path, no_weights):
    with pytest.raises(rollwise.InputError, match="row 3"):
        train(tiny, tmp_path, rewards=["math"], rows=[*ROWS[:2], {"prompt": "1?", "answer": None}])


def test_overrides_reach_the_model(tiny, tmp_path):
    result = train(tiny, tmp_path, {"model.overrides": {"rms_norm_eps": 0.01}})
    assert json.loads((result.model_dir / "config.json").read_text())["rms_norm_eps"] == 0.01


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_overriding_the_rotary_scaling_keeps_its_base(model_of, key):
    settings = ModelSettings(
        name=model_of("qwen3", rope_theta=1e6), overrides={key: {"rope_type": "yarn", "factor": 4.0}}
    )
    rope = loading.load_config(settings).rope_parameters
    assert (rope["rope_type"], rope["factor"], rope["rope_theta"]) == ("yarn", 4, 1e6)


def test_a_quantised_model(tiny, tmp_path, no_weights):
    config = shutil.copytree(tiny, tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": {"quant_method": "fp8"}}))
    with pytest.raises(rollwise.InputError, match="unquantised"):
        train(config.parent, tmp_path / "run")


def test_a_key_among_a_rewards_arguments(tiny, tmp_path):
    with pytest.raises(rollwise.InputError, match="environment variable") as refused:
        train(tiny, tmp_path, rewards=[{"name": lambda completions, api_key: [], "args": {"api_key": "sk-1"}}])
    assert "sk-1" not in str(refused.value)


def test_a_disk_with_no_room_for_a_checkpoint(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(rollwise.InputError, match="A checkpoint takes"):
        train(tiny, tmp_path)
