"""Replayed decoding. A tape of torch's operations stands in for the CUDA graph."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rollwise.samplers.native import batched_runner, cuda_graphs, decode_attention, kv_cache
from tests.samplers.native.test_prefix_caching import check_logprobs, rig_of, run_agents
from tests.tiny import Rig, assert_close, plain_logprobs, plain_model

PROMPTS = ["0123456789 today 1?", "0123456789 today 22?", "d"]
SYNCING_OPS = ("item", "_local_scalar_dense", "is_nonzero", "nonzero", "masked_select", "equal", "lift_fresh")


class Tape(TorchDispatchMode):
    """Like a CUDA graph, a replay runs no Python, reuses the captured memory, and allows no CPU-GPU sync."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        if function.overloadpacket.__name__ in SYNCING_OPS:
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


def check(rig, folder):
    episodes = rig.sample(PROMPTS, size=6, limit=60)
    assert len({episode.length for episode in episodes}) > 5
    for episode in episodes:
        assert_close(episode.logprobs, plain_logprobs(plain_model(folder), episode).detach())


@pytest.fixture
def replays(monkeypatch, no_compiler):
    """Makes samplers work as on a GPU, with small buckets. Gives the tape of each replayed step."""
    replays = []

    def capture(step, table):
        with Tape() as tape:
            result = step(table)

        def replay():
            if tape in replays:  # unlike a capture, recording has run the step once, and a state must not move twice
                tape.replay()
            replays.append(tape)
            return result

        return replay

    monkeypatch.setattr(kv_cache, "MIN_GROWTH_BLOCKS", {"cpu": 0})
    monkeypatch.setattr(decode_attention, "GRAPH_BUCKET_TOKENS", 4)
    monkeypatch.setattr(decode_attention, "CHUNK_TOKENS", 4)
    monkeypatch.setattr(
        batched_runner, "graph_runner_for", lambda network: cuda_graphs.CudaGraphRunner(network.device, capture)
    )
    return replays


@pytest.mark.parametrize("cache_tokens", [2**16, 300])
@pytest.mark.parametrize("family", ["qwen2", "qwen3_5_text"])
def test_replayed_steps_are_right_as_episodes_end_begin_and_grow(model_of, replays, family, cache_tokens):
    check(Rig(model_of(family), cache=cache_tokens), model_of(family))
    assert len(replays) > 2 * len(set(replays)) > 4


def test_so_are_those_of_agents_that_come_and_go(model_of, replays):
    check_logprobs(run_agents(rig_of(model_of("qwen2")), turns=3), plain_model(model_of("qwen2")))
    assert len(replays) > 2 * len(set(replays)) > 4


def test_a_replayed_bfloat16_step_stays_close(model_of, replays):
    rig = rig_of(model_of("qwen2"), dtype="bfloat16")
    check_logprobs(run_agents(rig, turns=2), plain_model(model_of("qwen2")), 0.15)
    assert replays and rig.sampler.runner.cache.layers[0][0].dtype == torch.bfloat16


def test_a_decode_step_keeps_to_its_device():
    """Like a GPU's, a meta tensor has no values that Python could read."""
    shape, cache = decode_attention.DecodeShape(4, 9, 6, 2, 3, 5), kv_cache.KVCache(64, torch.device("meta"))
    cache.reserve(9)
    table = torch.empty(5 * 4 + 9 + 4 * 6 + 4 * 2 + 4 * 5, dtype=torch.int64, device="meta")
    query, key, value = (torch.empty(1, heads, 4, 8, dtype=torch.bfloat16, device="meta") for heads in (6, 2, 2))
    with Tape() as tape:
        out = decode_attention.DecodeAttention(table, shape, cache)(query, key, value, 1.0, 5)
    assert (out.shape, out.dtype) == (query.shape, query.dtype)
    assert all(each.is_meta for each in tree_leaves(tape.operations) if torch.is_tensor(each))


def test_a_cache_that_grows_gets_a_new_graph(tiny, replays, monkeypatch):
    monkeypatch.setattr(decode_attention, "GRAPH_BUCKET_TOKENS", 128)  # so that no other shape changes
    rig = rig_of(tiny)
    check_logprobs(rig.sample(["d"], size=1, limit=90), plain_model(tiny))
    assert len(set(replays)) == 2


def test_a_replayed_step_gathers_a_prompt_once_for_its_group(tiny, replays):
    rig = rig_of(tiny)
    (request, *_) = rig.submit(["0123456789" * 40], size=8, limit=4)
    rig.finish()
    keys = rig.sampler.runner.cache.layers[0][0]
    reads = [result for _, arguments, _, result in replays[-1].operations if arguments and arguments[0] is keys]
    gathered = sum(each[0, ..., 0].numel() for each in reads if each.data_ptr() != keys.data_ptr())
    assert len(request.prompt_ids) < gathered < 2 * len(request.prompt_ids)
