"""The GPU check's own logic, at a tiny size on the CPU."""

import json
from functools import partial

import pytest

from benchmarks import gpu_check
from benchmarks.planned_runs import Case
from benchmarks.random_models import SHAPES
from tests.tiny import LINEAR

TINY = LINEAR | {"model_type": "qwen3_5_text", "vocab_size": 50}
CASE = Case(prompt_tokens=5, new_tokens=6, groups=1, settings={"model.dtype": "float32"})
SOUND = {"estimate_error": 0.1, "mismatch_kl": 1e-4, "update_norm": 1, "answer_tokens": 6, "plan": {"fast_path": True}}


def test_a_check_writes_its_figures_and_goes_on_after_a_failure(tmp_path, monkeypatch):
    within = gpu_check._within  # only the measured run needs a process of its own

    def where(limit_s, function, *arguments):
        return within(limit_s, function, *arguments) if function is gpu_check.measure else function(*arguments)

    monkeypatch.setattr(gpu_check, "_within", where)
    runs = {"broken": (TINY | {"model_type": "none"}, CASE), "tiny": (TINY, CASE)}
    assert not gpu_check.check([partial(gpu_check.models_part, runs, "cpu")], tmp_path / "out.json", 600)
    broken, tiny = json.loads((tmp_path / "out.json").read_text())["results"].values()
    assert "ValueError" in broken["faults"][0] and tiny["faults"] == []
    assert tiny["answer_tokens"] == 6 and tiny["tokens_per_second"] > 0
    assert tiny["estimate_gib"] == pytest.approx(tiny["peak_gib"], rel=0.2)


def test_a_run_is_ended_when_the_time_is_up():
    assert gpu_check.run_model(TINY, CASE, "cpu", lambda: 0) == {"faults": ["the time ran out"]}


@pytest.mark.parametrize(
    ("body", "faults"), [("pass", []), ("assert False", ["test_it"]), ("__import__('pytest').skip()", ["none ran"])]
)
def test_failed_or_skipped_tests_fail_the_check(tmp_path, monkeypatch, body, faults):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    (tmp_path / "test_it.py").write_text(f"def test_it(): {body}")
    assert gpu_check.run_tests([str(tmp_path / "test_it.py")], 600)["faults"] == faults


@pytest.mark.parametrize(
    "change",
    [
        {"estimate_error": -0.21},
        {"mismatch_kl": float("nan")},
        {"update_norm": 0},
        {"answer_tokens": 5},
        {"plan": {"fast_path": False}},
    ],
)
def test_each_fault_is_found(change):
    assert not gpu_check.faults_of(SOUND, CASE) and len(gpu_check.faults_of(SOUND | change, CASE)) == 1


@pytest.mark.parametrize(("name", "billions"), [("qwen3-1.7b", 1.72), ("qwen3-8b", 8.19), ("qwen3.5-100m", 0.108)])
def test_the_shapes_have_the_published_sizes(name, billions):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**SHAPES[name]))
    assert model.num_parameters() / 1e9 == pytest.approx(billions, rel=0.01)
