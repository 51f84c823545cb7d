"""Where the started server goes, on made-up GPUs."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM, Qwen3Config

from rollwise.config.loading import load
from rollwise.errors import InputError
from rollwise.models.compute_config import ComputeConfig
from rollwise.models.memory_plan import GIB, plan_memory
from rollwise.models.shape import ModelShape
from rollwise.samplers.vllm.launch import placement
from rollwise.samplers.vllm.launch.placement import Workload

LONGEST = 2048


@pytest.fixture(scope="module")
def shape():
    """Qwen3 1.7B."""
    sizes = {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28, "num_attention_heads": 16}
    with torch.device("meta"):
        config = Qwen3Config(**sizes, num_key_value_heads=8, tie_word_embeddings=True)
        return ModelShape.of(AutoModelForCausalLM.from_config(config))


@pytest.fixture
def place(shape, monkeypatch):
    def on(free, *overrides, total=80, host=200, learns=True, device="cuda"):
        """`free` has each GPU's free GiB."""
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(free))
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda index: (free[index] * GIB, total * GIB))
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=total * GIB))
        monkeypatch.setattr(placement, "usable_memory", lambda at: int((host if at == "cpu" else 0.9 * total) * GIB))
        config = load(None, ["model.name=org/model", "sampling.engine=vllm", *overrides]).config
        on.work = Workload(config, shape, ComputeConfig(device, "bfloat16", False), learns, LONGEST, 2**20)
        return placement.place(on.work, on_gpu=bool(free))

    return on


def test_on_one_gpu_they_take_turns_unless_sampling_runs_ahead(place):
    evaluating, in_turn, ahead = place([80], learns=False), place([80]), place([80], "run.max_staleness=1")
    assert [each.takes_turns for each in (evaluating, in_turn, ahead)] == [False, True, False]
    assert 0.9 > evaluating.gpu_share > in_turn.gpu_share > ahead.gpu_share > 0.1
    assert in_turn.gpu_share * 80 * GIB + 12 * place.work.shape.weights < 72 * GIB  # float32 weights, and Adam's state
    work, left = place.work, int((0.9 - ahead.gpu_share) * 80 * GIB)
    assert plan_memory(work.shape, work.config, work.compute, LONGEST, left, True).micro_batch_tokens >= LONGEST


@pytest.mark.parametrize(
    ("free", "device", "flags", "gpus", "takes_turns"),
    [
        ([80, 10, 80], "cuda", "", (2,), False),
        ([80, 80], "cuda:1", "", (0,), False),
        ([80, 10], "cuda", "", (0,), True),
        ([80], "cpu", "", (0,), False),
        ([80, 80, 80], "cuda", "-tp=2", (1, 2), False),
        ([80, 80], "cuda", "--tensor-parallel-size,2", (0, 1), True),
    ],
)
def test_idle_gpus_are_preferred(place, free, device, flags, gpus, takes_turns):
    placed = place(free, f"sampling.vllm_args=[{flags}]", device=device)
    assert (placed.gpus, placed.takes_turns) == (gpus, takes_turns)


def test_the_context_is_one_that_the_cache_holds(place):
    placed = place([], device="cpu", host=48)
    assert LONGEST <= placed.max_model_len <= placed.cache_bytes // place.work.token_bytes
    assert placement.place(replace(place.work, wanted_context=3000), on_gpu=False).max_model_len == 3000


@pytest.mark.parametrize(
    ("overrides", "machine", "message"),
    [
        (["run.max_staleness=1"], {"total": 38}, "run.max_staleness=0 lets them take turns"),
        (["sampling.vllm_args=[-tp=2]"], {}, "needs 2 of the GPUs, and 1 can"),
        ([], {"host": 2}, "sleeping server keeps its weights"),
    ],
)
def test_what_cannot_fit_is_refused_before_the_server_starts(place, overrides, machine, message):
    with pytest.raises(InputError, match=message):
        place([38], *overrides, **machine)
