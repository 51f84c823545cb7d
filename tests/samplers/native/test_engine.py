from collections import Counter
from types import SimpleNamespace

import pytest
import torch

from rollwise.episodes import Stop
from rollwise.errors import RunError
from rollwise.models.distribution import Distribution
from rollwise.samplers.native import batched_runner
from rollwise.samplers.native.batch import group_by_prefix
from rollwise.samplers.native.block_manager import BLOCK_SIZE
from rollwise.samplers.native.token_sampling import sample
from tests.tiny import BOS, EOS, SECOND_EOS, VOCABULARY, Rig, assert_close, plain_logprobs, plain_model

PROMPTS = ["0123456789 today 1?", "0123456789 today 22?", "d"]


def count_forwarded_tokens(rig):
    counts = []
    embedding = rig.sampler.inference_model.network.model.get_input_embeddings()
    embedding.register_forward_hook(lambda _, inputs, __: counts.append(inputs[0].numel()))
    return counts


def cached_tokens(runner):
    return len(runner.manager.blocks) * BLOCK_SIZE


def test_an_episode_depends_on_its_own_seed_alone(tiny):
    together = Rig(tiny).sample(PROMPTS)
    alone = Rig(tiny, cache=64).sample(PROMPTS[1:2], size=1, seed=4)
    assert alone[0].token_ids == together[4].token_ids
    assert len({episode.token_ids for episode in together}) == len(together)


def test_a_prompt_is_prefilled_cached_and_read_once_for_its_group(tiny):
    rig = Rig(tiny)
    counts = count_forwarded_tokens(rig)
    first, *_, last = rig.submit(PROMPTS[:2], size=8)
    rig.sampler.step()
    shared = next(i for i, (a, b) in enumerate(zip(first.prompt_ids, last.prompt_ids, strict=False)) if a != b)
    assert counts == [len(first.prompt_ids) + len(last.prompt_ids) - shared]
    sequences = list(rig.sampler.sequences.values())
    assert shared >= BLOCK_SIZE and rig.sampler.blocks_in_use == 1 + len(sequences)
    groups = group_by_prefix(sequences, rig.sampler.runner.manager)
    assert [group.length for group in groups] == [len(first.prompt_ids), len(last.prompt_ids)]


def test_a_finished_episodes_place_is_refilled_at_once(tiny, monkeypatch):
    monkeypatch.setitem(batched_runner.MAX_NUM_SEQS, "cpu", 4)
    rig = Rig(tiny)
    rig.submit(PROMPTS, size=8)
    while rig.sampler.busy:
        before = {sequence: len(sequence.tokens) for sequence in rig.sampler.sequences.values()}
        rig.sampler.step()
        assert sum(len(sequence.tokens) - length for sequence, length in before.items()) == min(4, len(before))


def test_the_cache_keeps_to_its_bound_and_is_freed(tiny):
    rig = Rig(tiny, cache=200)
    requests, ended, peak = rig.submit(PROMPTS, size=8, limit=60), {}, 0
    while rig.sampler.busy:
        ended.update(rig.sampler.step())
        peak = max(peak, cached_tokens(rig.sampler.runner))
    assert 100 < peak <= 200
    rig.sampler.sleep()
    assert cached_tokens(rig.sampler.runner) == 0
    unbounded = Rig(tiny).sample(PROMPTS, size=8, limit=60)
    assert [ended[request].token_ids for request in requests] == [episode.token_ids for episode in unbounded]


def test_either_eos_ends_an_episode_and_the_limit_cuts_it_off(tiny):
    episodes = Rig(tiny).sample(PROMPTS, size=30, limit=12)
    for episode in episodes:
        assert not {EOS, SECOND_EOS} & set(episode.token_ids[:-1])
        assert (episode.stop is Stop.EOS) == (episode.token_ids[-1] in (EOS, SECOND_EOS))
        assert episode.stop is Stop.EOS or (episode.stop.cut_off and episode.length == 12)
    assert {EOS, SECOND_EOS} < {episode.token_ids[-1] for episode in episodes}


def test_a_stop_string_ends_an_episode_even_inside_a_token(tiny):
    stops = ("od", "11")
    free, stopped = (Rig(tiny).sample(PROMPTS, size=20, limit=40, stop=stop) for stop in ((), stops))
    for whole, episode in zip(free, stopped, strict=True):
        assert whole.token_ids[: episode.length] == episode.token_ids
        if episode.stop is Stop.STRING:
            assert episode.text.endswith(stops) and whole.text.startswith(episode.text)
        assert (
            not any(stop in episode.text[:-1] for stop in stops) or BOS in episode.token_ids or 0 in episode.token_ids
        )
    assert any(each.text.endswith("tod") and VOCABULARY[each.token_ids[-1]] == "today" for each in stopped)


@pytest.mark.parametrize("prepacked", [False, True])
@pytest.mark.parametrize("family", ["llama", "mistral", "bloom"])
def test_nothing_cached_outlives_a_weight_update(model_of, family, prepacked, either_kernels):
    rig, old, new = Rig(model_of(family), prepacked=prepacked), *(plain_model(model_of(family)) for _ in range(2))
    with torch.no_grad():
        for weight in new.parameters():
            weight.add_(0.05 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(1)))
    rig.submit(PROMPTS)
    ended = dict(pair for _ in range(3) for pair in rig.sampler.step())
    rig.sampler.update(SimpleNamespace(tensors=lambda: new.named_parameters(remove_duplicate=False)), version=1)
    rig.submit(PROMPTS[:1], seed=50)
    episodes = (ended | rig.finish()).values()
    assert any(set(episode.versions) == {0, 1} for episode in episodes)
    for episode in episodes:
        versions = torch.tensor(episode.versions)
        expected = torch.where(versions == 0, plain_logprobs(old, episode), plain_logprobs(new, episode))
        assert_close(episode.logprobs, expected.detach())


@pytest.mark.parametrize(
    ("distribution", "expected"),
    [
        (Distribution(), [0.1, 0.4, 0.2, 0.3]),
        (Distribution(temperature=0.5), [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        (Distribution(top_k=2), [0, 4 / 7, 0, 3 / 7]),
        (Distribution(top_p=0.75), [0, 4 / 9, 2 / 9, 3 / 9]),
        (Distribution(temperature=0), [0, 1, 0, 0]),
    ],
)
def test_tokens_come_as_often_as_their_recorded_logprobs_say(distribution, expected, either_kernels):
    draws = [0.0, *((index + 0.5) / 2000 for index in range(2000)), 1 - 1e-12]
    tokens, logprobs = sample(torch.tensor([[0.1, 0.4, 0.2, 0.3]]).log().repeat(len(draws), 1), distribution, draws)
    counts = Counter(tokens)
    assert [counts[token] / len(draws) for token in range(4)] == pytest.approx(expected, abs=2e-3)
    assert_close(logprobs, torch.tensor([float(expected[token]) for token in tokens]).log(), 1e-5)


def test_top_p_reaches_past_the_likeliest_few_hundred_tokens():
    rows = torch.stack([torch.linspace(0, steepness, 3000) for steepness in (300, 1, 200, 2)]).softmax(-1)
    for probabilities, kept in zip(rows, Distribution(top_p=0.9).keep_mask(rows), strict=True):
        assert probabilities[kept].sum() >= 0.9 > probabilities[kept].sum() - probabilities[kept].min()


def test_logits_that_are_not_finite_end_the_run(either_kernels):
    with pytest.raises(RunError, match="diverged"):
        sample(torch.tensor([[0.0, torch.nan]]), Distribution(), [0.5])
