"""Prompts with images in the sampler and the learner, against transformers' own processor and model."""

import functools
import gc

import pytest
import torch

from rollwise.learner.micro_batches import split
from rollwise.models.vision import ImageEncoder, vision_tower
from tests.runs import before_each_call
from tests.tiny import Rig, assert_close, samples_of
from tests.tiny_vision import (
    IMAGE_ID,
    VISION_FAMILIES,
    asking,
    chat_for,
    picture,
    plain_inputs,
    plain_vision_model,
    save_vision_model,
)

PROMPTS = [
    asking("1?", picture(0)),
    asking("1?", picture(1)),
    asking("ab", picture(0), picture(2, (16, 32))),
    asking("d"),
]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda family: save_vision_model(tmp_path_factory.mktemp(family), family))


def rig_of(folder, settings=None, **options):
    rig = Rig(folder, settings, **options)
    assert rig.network.fused, rig.fallback
    rig.chat = chat_for(rig.config)
    return rig


def plain_logprobs(model, folder, prompt, episode):
    """The answer goes in as embeddings, so that an image's placeholder that the model wrote stays a token."""
    inputs, answer = plain_inputs(folder, prompt), torch.tensor([episode.token_ids])
    start = inputs["input_ids"].shape[1]
    for name in inputs.keys() & {"attention_mask", "token_type_ids", "mm_token_type_ids"}:
        inputs[name] = torch.nn.functional.pad(inputs[name], (0, answer.shape[1]), value=name == "attention_mask")
    embeddings = model.get_input_embeddings()
    written = embeddings(answer)
    inputs["input_ids"] = torch.cat([inputs["input_ids"], answer * (answer < IMAGE_ID)], 1)
    with embeddings.register_forward_hook(lambda _, __, rows: torch.cat([rows[:, :start], written], 1)):
        logits = model(**inputs).logits[0, start - 1 : -1]
    return logits.log_softmax(-1).gather(1, answer.T)[:, 0]


def check(rig, folder, model=None):
    model, episodes = model or plain_vision_model(folder), rig.sample(PROMPTS, size=2, limit=8)
    samples = samples_of(episodes, size=2)
    expected = [plain_logprobs(model, folder, PROMPTS[index // 2], each) for index, each in enumerate(episodes)]
    for episode, logprobs in zip(episodes, expected, strict=True):
        assert_close(episode.logprobs, logprobs.detach())
    batches = split(samples, rig.network, 4096)
    learned = [batch.logprobs(rig.network, rig.learner.distribution, torch.float32).filtered for batch in batches]
    assert_close(torch.cat(learned).detach(), torch.cat(expected).detach())
    loss = -sum(sample.mean_advantage * own.sum() for sample, own in zip(samples, expected, strict=True))
    model.zero_grad()
    (loss / sum(episode.length for episode in episodes)).backward()
    gradients = rig.gradients(samples)
    assert gradients.keys() == rig.policy.trained.keys()
    for name, gradient in gradients.items():
        assert_close(gradient, model.get_parameter(name).grad)
    return gradients


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_logprobs_and_gradients_equal_plain_transformers(folder_of, family, either_kernels):
    rig = rig_of(folder_of(family), prepacked=True)
    check(rig, folder_of(family))
    assert not any(weight.requires_grad for part in vision_tower(rig.network.model) for weight in part.parameters())


@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_so_do_they_with_a_trained_tower_and_a_cache_that_evicts_parts_of_images(folder_of, monkeypatch, family):
    monkeypatch.setattr("rollwise.kernels.tree_attention.TILE_TOKENS", 7)
    folder = folder_of(family)
    rig = rig_of(folder, {"model.train_vision": True, "optimizer.lr": 1e-2}, cache=64, micro=40, recompute=True)
    held = rig.sample(PROMPTS, size=2, limit=8)  # so their features would still be cached
    rig.learn(samples_of(held, size=2))
    rig.sampler.update(rig.learner.weights, 1)
    model = plain_vision_model(folder)
    model.load_state_dict(rig.network.model.state_dict())
    assert len(check(rig, folder, model)) == len(list(model.parameters()))


def test_an_image_is_encoded_once_for_sampler_learner_and_reference(folder_of, monkeypatch):
    monkeypatch.setattr("rollwise.models.vision.RECENT_BYTES", 0)
    encoded = []
    before_each_call(monkeypatch, ImageEncoder, "_encode", lambda _, image, device: encoded.append(image.image.digest))
    rig = rig_of(folder_of("qwen2_vl"), {"algorithm.kl_coef": 0.1, "batch.passes": 2})
    assert rig.learn(samples_of(rig.sample(PROMPTS, size=4), size=4))["update_norm"] > 0
    assert len(encoded) == len(set(encoded)) == 3
    rig.learn(samples_of(rig.sample(PROMPTS[-1:])))
    rig.sampler.sleep()  # as in a run
    gc.collect()
    assert not rig.network.image_encoder.cache


def test_the_same_text_with_another_image_shares_only_what_precedes_the_image(folder_of):
    rig = rig_of(folder_of("qwen2_vl"))
    episodes = rig.sample(PROMPTS[:2], size=1, limit=1)
    ids = episodes[0].prompt_ids
    distinct = 2 * len(ids) - next(index for index, token in enumerate(ids) if token < 0)
    (batch,) = split(samples_of(episodes), rig.network, 4096)
    assert rig.sampler.prefilled_tokens == len(batch.pack.tokens) == distinct


@pytest.mark.parametrize("settings", [{}, {"model.lora": True}, {"model.train_vision": True}], ids=str)
@pytest.mark.parametrize("family", ["gemma3", "qwen3_5_moe"])
def test_bfloat16_stays_close(folder_of, family, settings):
    rig = rig_of(folder_of(family), settings | {"algorithm.kl_coef": 0.1}, dtype="bfloat16")
    metrics = rig.learn(samples_of(rig.sample(PROMPTS)))
    assert metrics["mismatch/kl"] < 0.002 and metrics["kl/reference"] < 1e-6 and metrics["update_norm"] > 0
