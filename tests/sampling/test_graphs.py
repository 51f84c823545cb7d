"""Replayed decoding. On a CPU, a tape of torch's operations stands in for the CUDA graph."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rollwise.sampling import attention, graphs
from tests.tiny import Rig, assert_close, plain_logprobs, plain_model

PROMPTS = ["0123456789 today 1?", "0123456789 today 22?", "d"]
WAITS = ("item", "_local_scalar_dense", "is_nonzero", "nonzero", "masked_select", "equal", "lift_fresh")


class Tape(TorchDispatchMode):
    """As a graph does, it runs no Python again, keeps to the memory that it first saw, and cannot involve the host."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        if function.overloadpacket.__name__ in WAITS:
            raise RuntimeError(f"{function} is not permitted while recording")
        result = function(*arguments, **(keywords or {}))
        self.operations.append((function, arguments, keywords or {}, result))
        return result

    def replay(self):
        for function, arguments, keywords, old in self.operations:
            new = function(*arguments, **keywords)
            for one, other in zip(*([each] if torch.is_tensor(each) else each for each in (old, new)), strict=True):
                if one.data_ptr() != other.data_ptr():
                    one.copy_(other)


@pytest.fixture
def replays(monkeypatch, no_compiler):
    done = []

    def record(step, table):
        with Tape() as tape:
            result = step(table)
        return lambda: (tape.replay(), done.append(tape), result)[-1]

    monkeypatch.setattr(graphs, "record", record)
    monkeypatch.setattr(attention, "STEADY_TOKENS", 8)
    return done


def check(rig, folder):
    episodes = rig.sample(PROMPTS, size=6, limit=60)
    assert len({episode.length for episode in episodes}) > 5
    for episode in episodes:
        assert_close(episode.logprobs, plain_logprobs(plain_model(folder), episode).detach())


def replaying(rig):
    rig.sampler.runner.graphs = graphs.Replayer(torch.device("cpu"))
    return rig


@pytest.mark.parametrize("cache", [2**16, 300])
@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_replayed_steps_are_right_as_episodes_end_begin_and_grow(model_of, replays, family, cache):
    check(replaying(Rig(model_of(family), cache=cache)), model_of(family))
    assert len(replays) > 2 * len(set(replays)) > 4


def test_a_step_that_cannot_be_recorded_runs_plainly(tiny, replays):
    rig = replaying(Rig(tiny))
    rig.sampler.replica.network.model.model.rotary_emb.register_forward_pre_hook(
        lambda _, inputs: None if inputs[1].max() >= 0 else inputs
    )
    check(rig, tiny)
    assert not replays and not rig.sampler.runner.graphs.works


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu(tiny):
    rig = Rig(tiny, device="cuda")
    check(rig, tiny)
    assert rig.sampler.runner.graphs.works
