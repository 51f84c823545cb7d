"""What the sampler does only with the C kernels: all layers in one call, equal answers decoded once, 8-bit weights."""

import pytest
import torch

import rollwise
from rollwise.diagnosis import thresholds
from rollwise.kernels.cpu import library
from rollwise.models.compute_config import ComputeConfig
from rollwise.models.distribution import Distribution
from rollwise.records.reading import open_run
from rollwise.samplers.native import c_layers
from tests.samplers.native.test_engine import PROMPTS
from tests.tiny import Rig, assert_close, plain_logprobs, plain_model, save_model

pytestmark = pytest.mark.skipif(library.load() is None, reason="needs the C kernels")
needs_int8 = pytest.mark.skipif(bool(ComputeConfig("cpu", "float32", True).why_not_int8()), reason="needs AVX2")
INT8 = {"sampling.quantization": "int8"}


@pytest.fixture
def forwarded(monkeypatch):
    """The tokens of each call of layers.c."""
    counts, call = [], c_layers.call

    def counting(name, *arguments):
        if name == "run_layers":
            counts.append(len(arguments[2]))
        return call(name, *arguments)

    monkeypatch.setattr(c_layers, "call", counting)
    return counts


def with_random_vectors(folder):
    """Norms start as ones and biases as zeros, which would hide a mix-up."""
    model = plain_model(folder)
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.data += 0.3 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"hidden_size": 40, "intermediate_size": 21, "attention_bias": True, "mlp_bias": True}),
        ("qwen2", {}),
        ("qwen3", {}),
    ],
)
def test_all_layers_in_one_call_agree_with_transformers(tmp_path, forwarded, family, changes):
    model = with_random_vectors(folder := save_model(tmp_path, family, **changes))
    episodes = Rig(folder, prepacked=True).sample([*PROMPTS, "abc" * 70])
    assert forwarded[0] > 200  # more than the feed-forward block takes at once
    for episode in episodes:
        assert_close(episode.logprobs, plain_logprobs(model, episode))


@pytest.mark.parametrize("cache", [2**16, 300])
def test_equal_answers_are_decoded_once_until_they_differ(tiny, forwarded, cache):
    options = {"size": 8, "limit": 40, "temperature": 0.2}
    episodes = Rig(tiny, prepacked=True, cache=cache).sample(PROMPTS[:2], **options)
    prefixes = {(each.prompt_ids, each.token_ids[:end]) for each in episodes for end in range(1, each.length)}
    assert 2 * 40 < len(prefixes) < 0.9 * sum(each.length - 1 for each in episodes)
    if cache > 300:  # with less, some are preempted and prefilled again
        assert sum(forwarded[1:]) == len(prefixes)
    model = plain_model(tiny)
    for episode in episodes:
        assert_close(episode.logprobs, plain_logprobs(model, episode, 0.2))


@needs_int8
def test_the_8_bit_sampler_records_its_own_log_probs_also_after_an_update(tiny):
    rig, rounded = Rig(tiny, INT8, prepacked=True), plain_model(tiny)
    for weight, theirs in zip(rig.network.model.parameters(), rounded.parameters(), strict=True):
        weight.data += 0.05 * torch.randn_like(weight)
        scales = weight.data.abs().amax(-1, keepdim=True) / 127
        theirs.data = (weight.data / scales).round() * scales if weight.ndim == 2 else weight.data
    rig.sampler.update(rig.learner.weights, 1)
    episodes = rig.sample(PROMPTS)
    recorded = torch.cat([torch.tensor(episode.logprobs) for episode in episodes])
    learners = torch.cat([torch.tensor(each) for each in rig.learner.weights.logprobs(episodes, Distribution())])
    assert (recorded - torch.cat([plain_logprobs(rounded, episode) for episode in episodes])).abs().max() < 2e-3
    assert 1e-2 < (recorded - learners).abs().max() < 0.3


@needs_int8
@pytest.mark.parametrize(
    ("dtype", "notice"), [("float32", "The sampler has 8-bit weights."), ("bfloat16", "int8 has no effect: the model")]
)
def test_a_run_says_whether_its_sampler_has_8_bit_weights(tiny, tmp_path, capsys, monkeypatch, dtype, notice):
    monkeypatch.setitem(thresholds.MISMATCH, "float32", thresholds.MismatchLimits(kl=1e-9, probability=1e-4))
    settings = {"model.dtype": dtype, "reward.isolate": False, "sampling.max_new_tokens": 8, "batch.groups": 2}
    settings |= {"sampling.truncated": "keep", "run.steps": 2, "run.dir": str(tmp_path / "run")}

    def digits(completions):
        return [sum(map(str.isdigit, text)) for text in completions]

    result = rollwise.train(tiny, [{"prompt": each} for each in PROMPTS], digits, overrides=settings | INT8)
    printed = capsys.readouterr().err
    assert notice in printed
    run = open_run(result.run_dir)
    assert run.header["plan"]["int8"] == (dtype == "float32")
    if dtype == "float32":  # the mismatch is over float32's limit, and neither the run nor the doctor calls it a fault
        assert min(row["mismatch/prob_gap"] for row in run.metrics()) > 1e-4
        assert "mismatch" not in printed + str(rollwise.diagnose(result.run_dir).findings)


@pytest.mark.parametrize("other", [{"sampling.engine": "vllm"}, {"model.quantization": "nf4", "model.lora": True}])
def test_8_bit_weights_are_refused_with_a_sampler_that_has_no_copy(tiny, other):
    with pytest.raises(rollwise.InputError, match=r"sampling\.quantization"):
        Rig(tiny, INT8 | other)
