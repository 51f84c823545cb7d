import inspect
from functools import partial

import pytest
import torch
import yaml
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.llama.modeling_llama import LlamaForCausalLM, LlamaMLP

from rollwise.models import fast_path
from rollwise.models.blocks.mlp import GatedMLP
from rollwise.models.families.llama import Llama
from tests.runs import train
from tests.tiny import plain_model

MATMULS = ("mm", "addmm", "bmm")


class SimulatedTf32(TorchDispatchMode):
    """Rounds the inputs of float32 matmuls to 10 bits of mantissa, as a GPU does with TF32."""

    def __init__(self, forced):
        super().__init__()
        self.forced = forced

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        is_on = self.forced or torch.backends.cuda.matmul.fp32_precision == "tf32"
        if is_on and function.overloadpacket.__name__ in MATMULS and arguments[0].dtype == torch.float32:
            arguments = [(each.view(torch.int32) + 0x1000 & ~0x1FFF).view(torch.float32) for each in arguments]
        return function(*arguments, **(keywords or {}))


@pytest.fixture(params=["allow_tf32", "fp32_precision"])
def tf32(request):
    """Turned on through torch's older setting, or its newer one."""
    setattr(torch.backends.cuda.matmul, request.param, True if request.param == "allow_tf32" else "tf32")
    yield request.param
    torch.set_float32_matmul_precision("highest")
    torch.backends.cuda.matmul.fp32_precision = torch.backends.mkldnn.matmul.fp32_precision = "none"


@pytest.mark.parametrize("forced", [False, True])
def test_tf32_keeps_the_fast_path_and_stays_on(tiny, tf32, forced):
    model = plain_model(tiny)
    with SimulatedTf32(forced):
        network, fallback = fast_path.choose_path(model)
    assert network.fused and fallback is None
    assert getattr(torch.backends.cuda.matmul, tf32) in (True, "tf32")


def test_tf32_does_not_hide_a_small_error(tiny, tf32, monkeypatch):
    def sharper(self, input_ids, **arguments):
        output = forward(self, input_ids, **arguments)
        output.logits = output.logits * 1.001
        return output

    forward, model = LlamaForCausalLM.forward, plain_model(tiny)
    monkeypatch.setattr(LlamaForCausalLM, "forward", sharper)
    with SimulatedTf32(forced=False):
        network, fallback = fast_path.choose_path(model)
    assert not network.fast and "0.10%" in fallback.reason


def test_a_run_says_that_fusing_failed_and_plans_for_unfused_layers(tiny, tmp_path, monkeypatch, capsys):
    def plan(name):
        train(tiny, tmp_path / name, {"run.steps": 1})
        return yaml.safe_load((tmp_path / name / "config.yaml").read_text())["rollwise"]["plan"]

    monkeypatch.setattr("rollwise.trainer.local_engines.usable_memory", lambda device: 12 * 2**20)
    fused, forward = plan("fused"), LlamaMLP.forward
    assert "fused layers" not in capsys.readouterr().err.replace(str(tmp_path), "")
    monkeypatch.setattr(LlamaMLP, "forward", lambda self, rows: forward(self, rows) * 1.05)
    unfused = plan("unfused")
    assert (
        "without fused layers, which is slower, because its fused layers gave logits that differ"
        in capsys.readouterr().err
    )
    assert unfused["fast_path"] and unfused["micro_batch_tokens"] < fused["micro_batch_tokens"]


@pytest.mark.parametrize("names", [("gate_proj", "up_proj", "renamed"), ("renamed", "up_proj", "down_proj")])
def test_modules_with_other_names_leave_the_model_unfused_but_fast(tiny, monkeypatch, names):
    monkeypatch.setattr(Llama, "mlp", lambda self, module, norm: GatedMLP(module, norm, names))
    network, fallback = fast_path.choose_path(plain_model(tiny))
    assert network.fast and not network.fused and "AttributeError" in fallback.reason
    assert not any(isinstance(inspect.unwrap(module.forward), partial) for module in network.model.modules())
