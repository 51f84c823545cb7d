"""What the sampler does only with the C kernels: all layers in one call, and equal answers decoded once."""

import pytest
import torch

from rollwise.kernels.cpu import library
from rollwise.samplers.native import c_layers
from tests.samplers.native.test_engine import PROMPTS
from tests.tiny import Rig, assert_close, plain_logprobs, plain_model, save_model

pytestmark = pytest.mark.skipif(library.load() is None, reason="needs the C kernels")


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


def test_equal_sequences_with_other_distributions_each_get_their_own(tiny):
    rig, model = Rig(tiny, prepacked=True), plain_model(tiny)
    requests = {each: rig.submit(PROMPTS[:1], temperature=each) for each in (1.0, 0.5)}
    ended = rig.finish()
    for temperature, own in requests.items():
        for request in own:
            assert_close(ended[request].logprobs, plain_logprobs(model, ended[request], temperature))
