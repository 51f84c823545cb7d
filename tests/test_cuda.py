"""The sampler and the learner on a GPU, against plain transformers on the CPU."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch

from rollwise.algorithms.losses import LOSSES
from rollwise.kernels import delta_rule, varlen_attention
from rollwise.kernels.cuda import library, logprobs
from rollwise.kernels.tree_attention import FlashTreeAttention, MaskedTreeAttention
from rollwise.samplers.native import decode_attention
from tests.families import test_less_memory, test_vision
from tests.kernels.cuda.cases import *  # noqa: F403
from tests.kernels.test_tree_attention import random_pack
from tests.learner.test_syncs import EVERY_TERM, learn_watched
from tests.runs import train
from tests.samplers.native.test_prefix_caching import check_logprobs, rig_of, run_agents
from tests.test_parity import PROMPTS, check
from tests.tiny import FAMILIES, FUSED, OTHERS, Rig, assert_close, episode_of, plain_logprobs, plain_model, samples_of
from tests.tiny_vision import VISION_FAMILIES, save_vision_model

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
CUDA = torch.device("cuda")


@pytest.fixture
def device():
    """For the tests of the Triton kernels that come from `cases`."""
    torch.manual_seed(0)
    return CUDA


@pytest.fixture(autouse=True)
def no_triton_kernel_is_rejected():
    """torch would take its place, and the test would pass without it."""
    known = set(library._verdicts)
    yield
    assert all(passed for trial, passed in library._verdicts.items() if trial not in known)


@pytest.mark.parametrize("native", ["1", "0"])
def test_triton_kernels_run_unless_they_are_turned_off(model_of, monkeypatch, native):
    names, kernel = set(), library._kernel
    monkeypatch.setenv("ROLLWISE_NATIVE", native)
    monkeypatch.setattr(library, "_verdicts", {})
    monkeypatch.setattr(library, "_kernel", lambda name: (names.add(name), kernel(name))[1])
    check(Rig(model_of("qwen3"), device="cuda"), plain_model(model_of("qwen3")))
    assert len(names) == 9 * int(native) and all(library._verdicts.values())


@pytest.mark.parametrize("sizes", [(16, 8, 128, 128), (8, 2, 256, 256), (64, 8, 64, 64)])
def test_paged_attention_at_the_sizes_of_real_heads(sizes):
    got, wanted = decode_attention._try_paged_attention(CUDA, sizes, torch.bfloat16, torch.bfloat16, True)
    torch.testing.assert_close(got, wanted, atol=0.03, rtol=0)


def test_logprobs_beyond_the_reach_of_32_bit_offsets():
    vocab, count = 151936, 15000
    logits = torch.zeros(count, vocab, dtype=torch.bfloat16, device=CUDA)
    logits[-1].normal_()
    options, tokens = logprobs.Options(torch.bfloat16, 1.0, None, 1.0, count, 0), torch.tensor([7], device=CUDA)
    got, _ = logprobs.HeadLogProbs.apply(logits, None, None, np.array([count - 1]), tokens, options)
    assert_close(got[0], logits[-1].float().log_softmax(0)[7])


@pytest.mark.parametrize("loss", sorted(LOSSES.keys() - {"sft"}))
@pytest.mark.parametrize("settings", [{}, {"model.lora": True, "sampling.top_k": 5}])
def test_no_sync_between_micro_batches(model_of, loss, settings):
    @contextmanager
    def refusing_syncs():
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")

    settings = settings | EVERY_TERM | {"algorithm.loss": loss}
    learn_watched(Rig(model_of("qwen3"), settings, dtype="bfloat16", device="cuda", micro=45), refusing_syncs)


@pytest.mark.parametrize("family", [*FUSED, *OTHERS])
def test_logprobs_and_gradients_equal_plain_transformers(model_of, family):
    rig = Rig(model_of(family), device="cuda")
    assert rig.network.fused == (family in FUSED), rig.fallback
    check(rig, plain_model(model_of(family)))


@pytest.mark.parametrize("family", FUSED)
def test_so_do_a_small_cache_recomputed_activations_and_top_p(model_of, family):
    rig = Rig(model_of(family), {"sampling.top_p": 0.8}, device="cuda", cache=150, micro=40, recompute=True)
    check(rig, plain_model(model_of(family)), top_p=0.8)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.3)])
@pytest.mark.parametrize("family", [*FAMILIES, "qwen3_5_text", "lfm2"])
def test_cache_hits_are_right_and_the_cache_is_in_the_compute_dtype(model_of, family, dtype, tolerance):
    rig = rig_of(model_of(family), dtype=dtype, device="cuda")
    check_logprobs(run_agents(rig, turns=3), plain_model(model_of(family)), tolerance)
    assert {stored.dtype for layer in rig.sampler.runner.cache.layers for stored in layer} == {getattr(torch, dtype)}


@pytest.mark.parametrize("dynamic", [False, True])
def test_graphs_are_replayed_where_they_can_be(model_of, monkeypatch, dynamic):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: (replays.append(id(graph)), replay(graph)))
    folder = model_of()
    rig = Rig(
        folder,
        {"model.overrides": {"rope_scaling": {"type": "dynamic", "factor": 2.0}} if dynamic else {}},
        device="cuda",
    )
    for _ in range(2):
        for episode in rig.sample(PROMPTS, size=20, limit=150):
            assert_close(episode.logprobs, plain_logprobs(plain_model(folder), episode).detach())
    assert not replays if dynamic else len(replays) > 40


@pytest.mark.parametrize("window", [None, 4, 70])
def test_flash_attention_equals_the_masked_calls(window):
    packed = random_pack(3)
    inputs = [torch.randn(1, n, len(packed.tokens), 64, device=CUDA).bfloat16().requires_grad_() for n in (4, 2, 2)]
    assert varlen_attention.supports_flash(inputs[0], inputs[2]) == (torch.cuda.get_device_capability() >= (8, 0))
    outs = [way(packed, CUDA)(*inputs, 0.125, window) for way in (FlashTreeAttention, MaskedTreeAttention)]
    got, expected = ([out, *torch.autograd.grad(out.square().sum(), inputs)] for out in outs)
    assert all(torch.dist(one, other) < 0.02 * other.norm() for one, other in zip(got, expected, strict=True))


@pytest.mark.parametrize("lora", [None, True])
@pytest.mark.parametrize("family", FUSED)
def test_bfloat16_stays_close(model_of, family, lora):
    settings = {"model.lora": lora, "algorithm.kl_coef": 0.1}
    long = samples_of([episode_of([1, 5, 6], [4 + (index * turn) % 20 for index in range(150)]) for turn in (1, 3, 7)])
    rig = Rig(model_of(family), settings, dtype="bfloat16", device="cuda", micro=320)
    wide, narrow = (
        torch.cat([each.flatten().cpu() for each in one.gradients(long).values()])
        for one in (Rig(model_of(family), settings), rig)
    )
    assert torch.dist(wide, narrow) < 0.15 * wide.norm()

    rig.submit(PROMPTS, size=8)
    ended = dict(pair for _ in range(4) for pair in rig.sampler.step())
    rig.sampler.update(rig.learner.weights, 1)  # the unfinished are read again
    assert 0 <= rig.learn(samples_of(list((ended | rig.finish()).values())))["mismatch/kl"] < 0.002


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_images_equal_plain_transformers(tmp_path, monkeypatch, family):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # for the tower's patch embedding
    folder = save_vision_model(tmp_path, family)
    test_vision.check(test_vision.rig_of(folder, device="cuda"), folder)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_text", "gpt_oss"])
def test_the_sampler_and_the_learner_agree_in_nf4(model_of, tmp_path, family):
    pytest.importorskip("bitsandbytes")
    rig = Rig(model_of(family), test_less_memory.NF4, dtype="bfloat16", device="cuda")
    test_less_memory.after_a_step(rig, tmp_path)
    assert rig.learn(samples_of(rig.sample(PROMPTS)))["mismatch/kl"] < 0.002


def test_flash_linear_attention_agrees_with_torch():
    pytest.importorskip("fla")
    assert delta_rule.fla_problem(torch.device("cuda:0"), (16, 128, 128)) is None


def test_waits_for_the_gpu_do_not_grow_with_the_episodes(tiny):
    def waits(size):
        rig = Rig(tiny, dtype="bfloat16", device="cuda")
        rig.chat.end_tokens = frozenset()
        rig.learn(samples_of(rig.sample(PROMPTS, limit=3)))
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with pytest.warns(UserWarning, match="synchroniz") as caught:
                rig.learn(samples_of(rig.sample(PROMPTS, size=size, limit=6), size))
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return len(caught)

    assert waits(40) <= waits(2) + 5


@pytest.mark.parametrize("settings", [{}, {"run.max_staleness": 2}, {"model.lora": True, "algorithm.kl_coef": 0.01}])
def test_a_whole_run_in_bfloat16(tiny, tmp_path, settings):
    result = train(tiny, tmp_path, settings | {"model.device": "cuda", "model.dtype": "bfloat16", "run.steps": 6})
    assert result.ok and all(row["update_norm"] > 0 for row in result.metrics)
    plain_model(result.model_dir)
