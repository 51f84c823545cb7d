"""Requests that reuse the paged KV cache, against plain transformers."""

import random
from types import SimpleNamespace

import psutil
import pytest
import torch

import rollwise
from rollwise.models.distribution import Distribution
from rollwise.models.memory_plan import plan_memory
from rollwise.samplers.native import batched_runner, decode_attention, kv_cache
from rollwise.samplers.native.block_manager import BLOCK_SIZE
from rollwise.samplers.native.engine import NativeSampler
from rollwise.samplers.protocol import Request, SamplingParams
from tests.agents.simple import ask, user
from tests.models.test_memory_plan import H100, H100_BYTES, eight_billion
from tests.runs import ROWS, SMALL, half_flat, train
from tests.samplers.native.test_engine import count_forwarded_tokens
from tests.tiny import FAMILIES, VOCABULARY, Rig, assert_close, episode_of, plain_logprobs, plain_model

PAGED_FAMILIES = [*FAMILIES, "gpt2", "olmo3", "gpt_oss"]


def rig_of(folder, cache=2**16, keep_finished=True, **options):
    """No token ends an answer, so each has the length that it asks for."""
    rig = Rig(folder, **options)
    rig.chat.end_tokens = frozenset()
    rig.sampler = NativeSampler(rig.sampler.inference_model, rig.chat, cache, keep_finished=keep_finished)
    return rig


def text(numbers, length):
    return tuple(numbers.choices(range(4, len(VOCABULARY)), k=length))


def submit(rig, prompt, limit, seed=0):
    rig.sampler.submit(request := Request(prompt, seed, SamplingParams(Distribution(), limit)))
    return request


def sample(rig, prompt, limit):
    request = submit(rig, prompt, limit)
    return rig.finish()[request]


def run_agents(rig, turns, groups=2, size=3, longest_pause=12):
    """Each call is a new request that extends the last, a few steps after it ended. Returns every call's episode."""
    numbers, episodes, calls = random.Random(0), [], {}
    system = text(numbers, 37)
    prompts = [system + text(numbers, numbers.randint(10, 30)) for _ in range(groups)]
    due = [(numbers.randint(0, 1), prompt, 1) for prompt in prompts for _ in range(size)]
    while due or calls:
        for _, prompt, turn in (each for each in due if not each[0]):
            calls[submit(rig, prompt, numbers.randint(10, 30), numbers.getrandbits(32))] = turn
        due = [(pause - 1, prompt, turn) for pause, prompt, turn in due if pause]
        for request, episode in rig.sampler.step() if rig.sampler.busy else ():
            episodes.append(episode)
            if (turn := calls.pop(request)) < turns:
                prompt = episode.prompt_ids + episode.token_ids + text(numbers, numbers.randint(10, 30))
                due.append((numbers.randint(0, longest_pause), prompt, turn + 1))
    return episodes


def check_logprobs(episodes, model, tolerance=1e-4):
    for episode in episodes:
        assert_close(episode.logprobs, plain_logprobs(model, episode).detach(), tolerance)


def prefixes(tokens, start=0):
    return {tokens[: end + 1] for end in range(start, len(tokens))}


def distinct_given_tokens(episodes):
    """The prompts' tokens that the model did not sample. Two differ if they, or any before them, do."""
    sampled = set().union(*(prefixes(each.prompt_ids + each.token_ids, len(each.prompt_ids)) for each in episodes))
    return len(set().union(*(prefixes(each.prompt_ids) for each in episodes)) - sampled)


@pytest.mark.parametrize("family", PAGED_FAMILIES)
def test_logprobs_after_cache_hits_equal_plain_transformers(model_of, family, either_kernels):
    rig = rig_of(model_of(family))
    episodes = run_agents(rig, turns=3)
    check_logprobs(episodes, plain_model(model_of(family)))
    assert 0 < rig.sampler.prefilled_tokens < sum(len(episode.prompt_ids) for episode in episodes) / 4


@pytest.mark.parametrize("cache", [8, 200, 400])
def test_so_do_they_with_eviction_preemption_and_many_passes(model_of, monkeypatch, either_kernels, cache):
    monkeypatch.setitem(batched_runner.MAX_PREFILL_TOKENS, "cpu", 20)
    monkeypatch.setattr(decode_attention, "MAX_GROUP_WIDTH", 2)
    monkeypatch.setattr(decode_attention, "MAX_GATHERED_CHUNKS", 3)
    rig = rig_of(model_of("qwen2"), cache)
    check_logprobs(run_agents(rig, turns=3), plain_model(model_of("qwen2")))
    assert rig.sampler.blocks_in_use == 0


@pytest.mark.parametrize(
    ("family", "cache", "keep_finished"),
    [
        ("qwen2", 160, True),
        ("qwen2", 400, False),
        ("qwen2", 2**16, True),
        ("lfm2", 320, True),
        ("qwen3_5_text", 400, True),
    ],
)
def test_so_do_they_when_groups_turns_and_updates_come_at_random(
    model_of, monkeypatch, either_kernels, family, cache, keep_finished
):
    """Prompts are cut from earlier ones at any token, and episodes wait between turns while others need their room."""
    monkeypatch.setitem(batched_runner.MAX_PREFILL_TOKENS, "cpu", 30)
    monkeypatch.setitem(batched_runner.MAX_NUM_SEQS, "cpu", 7)
    rig, numbers = rig_of(model_of(family), cache, keep_finished), random.Random(cache)
    sampler, stems, episodes = rig.sampler, [text(numbers, 70)], []
    for step in range(100):
        if step % 6 == 0:
            prompt = numbers.choice(stems)[: numbers.choice([1, 16, 17, 32, 45, 80])]
            prompt += text(numbers, numbers.choice([0, 0, 1, 20]))
            for _ in range(numbers.randint(1, 3)):
                options = SamplingParams(Distribution(), numbers.randint(1, 20))
                sampler.submit(Request(prompt, numbers.getrandbits(32), options, numbers.random() < 0.5))
        for request in [each for each in sampler.waiting if numbers.random() < 0.2]:
            if numbers.random() < 0.5:
                sampler.release(request)
            else:
                sampler.resume(request, text(numbers, numbers.choice([0, 1, 15, 20])))
        if step == 50:
            sampler.update(rig.learner.weights, 1)
        for _, episode in sampler.step() if sampler.busy else ():
            episodes.append(episode)
            stems.append(episode.prompt_ids + episode.token_ids)
    model = plain_model(model_of(family))
    assert len(episodes) > 20 and any(not all(episode.sampled) for episode in episodes)
    for episode in episodes:
        expected = plain_logprobs(model, episode_of(episode.prompt_ids, episode.token_ids)).detach()
        assert_close(episode.logprobs, expected * torch.tensor(episode.sampled))


@pytest.mark.parametrize("longest_pause", [0, 200])
def test_with_8_short_turns_little_is_prefilled_twice(tiny, longest_pause):
    rig = rig_of(tiny)
    forwarded = count_forwarded_tokens(rig)
    episodes = run_agents(rig, turns=8, longest_pause=longest_pause)
    assert 1 <= rig.sampler.prefilled_tokens / distinct_given_tokens(episodes) <= 1.1
    assert sum(forwarded) == rig.sampler.prefilled_tokens + sum(episode.length - 1 for episode in episodes)


def test_so_it_is_in_a_run_whose_sampler_is_idle_between_an_agents_calls(tiny, monkeypatch):
    samplers, episodes, step = set(), [], NativeSampler.step

    def recording_step(sampler):
        samplers.add(sampler)
        ended = step(sampler)
        episodes.extend(episode for _, episode in ended)
        return ended

    def agent(base_url, api_key, prompt):
        messages = [user(prompt)]
        for turn in range(8):
            messages += [ask(base_url, api_key, messages), user(f"{turn} abc {prompt} 0123456789 0123456789?")]
        return 1.0

    monkeypatch.setattr(NativeSampler, "step", recording_step)
    settings = {"environment.isolate": False, "environment.max_concurrent": 1, "environment.max_turns": 8}
    settings |= {"sampling.max_new_tokens": 400, "eval.samples": 2}
    rollwise.evaluate(tiny, ROWS[:2], config=SMALL | settings, agent=agent)
    (sampler,) = samplers
    assert len(episodes) == 2 * 2 * 8
    assert 1 <= sampler.prefilled_tokens / distinct_given_tokens(episodes) <= 1.1


def test_prompts_that_part_within_one_block_are_computed_as_a_tree(tiny, either_kernels):
    rig, stem = rig_of(tiny), text(random.Random(0), 30)
    prompts = [stem, (*stem[:20], 1, 1, 1, 1), (*stem[:20], 1, 1, 2), stem, (*stem[:20], 1, 1, 2, 2), stem[:BLOCK_SIZE]]
    for seed, prompt in enumerate(prompts):
        submit(rig, prompt, 5, seed)
    check_logprobs(rig.finish().values(), plain_model(tiny))
    assert rig.sampler.prefilled_tokens == 30 + 4 + 1 + 0 + 1 + 1


@pytest.mark.parametrize("sleeps", [False, True])
def test_what_finished_requests_left_does_not_outlive_its_weights(tiny, either_kernels, sleeps):
    rig, new = rig_of(tiny), plain_model(tiny)
    with torch.no_grad():
        for weight in new.parameters():
            weight.add_(0.05 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(1)))
    first = sample(rig, text(random.Random(0), 40), 10)
    if sleeps:
        rig.sampler.sleep()
    rig.sampler.update(SimpleNamespace(tensors=lambda: new.named_parameters(remove_duplicate=False)), version=1)
    check_logprobs([sample(rig, first.prompt_ids + first.token_ids, 10)], new)
    assert rig.sampler.prefilled_tokens == 40 + 50


@pytest.mark.parametrize("keep_finished", [False, True])
def test_earlier_work_changes_no_bit(tiny, either_kernels, keep_finished):
    """A sampler forgets finished requests at an update, even at one with no new weights."""
    fresh, used = (rig_of(tiny, keep_finished=keep_finished) for _ in range(2))
    prompt = text(random.Random(0), 90)
    sample(used, prompt[:70], 5)
    used.sampler.update(None, 0)
    assert sample(used, prompt, 20) == sample(fresh, prompt, 20)
    assert used.sampler.prefilled_tokens == 70 + 90


def test_a_step_prefills_what_its_rounds_share_once_and_reuses_nothing_of_an_evaluation(tiny, tmp_path, monkeypatch):
    stem, step, counts = "abc " * 25, NativeSampler.step, []

    def counting_step(sampler):
        before = sampler.prefilled_tokens
        ended = step(sampler)
        counts.append(sampler.prefilled_tokens - before)
        return ended

    monkeypatch.setattr(NativeSampler, "step", counting_step)
    rows = [row | {"prompt": stem + row["prompt"]} for row in ROWS]
    settings = {"run.steps": 3, "run.eval_every": 1, "sampling.truncated": "keep"}
    train(tiny, tmp_path, settings, [half_flat], rows, eval_data=rows[:1])
    steps_and_evaluations = 3 + 4
    assert sum(count > 0 for count in counts) > steps_and_evaluations  # so some step had several rounds
    assert sum(count >= len(stem) for count in counts) == steps_and_evaluations


def test_a_failed_step_leaves_no_unwritten_block_in_the_cache(tiny):
    rig, prompt = rig_of(tiny), text(random.Random(0), 40)

    def interrupt(*_):
        raise KeyboardInterrupt

    hook = rig.sampler.inference_model.network.model.get_input_embeddings().register_forward_hook(interrupt)
    for seed in range(2):
        submit(rig, prompt, 5, seed)
    with pytest.raises(KeyboardInterrupt):
        rig.sampler.step()
    hook.remove()
    check_logprobs(rig.finish().values(), plain_model(tiny))


def test_with_lengths_from_10_to_2000_the_cache_holds_little_more_than_is_in_use(tiny):
    rig, numbers, peak = rig_of(tiny, keep_finished=False), random.Random(0), 0
    for seed, length in enumerate([10, 20, 40, 80, 150, 300, 600, 1000, 2000] * 2):
        submit(rig, text(numbers, length - 5), 5 + seed, seed)
    rig.sampler.step()
    while rig.sampler.busy:
        in_use = sum(sequence.length - 1 for sequence in rig.sampler.sequences.values())
        peak = max(peak, in_use)
        assert 0.99 * in_use <= rig.sampler.blocks_in_use * BLOCK_SIZE <= 1.2 * in_use
        keys = rig.sampler.runner.cache.layers[0][0]
        assert keys[0, :, 0].isfinite().nonzero().max() < 1.2 * peak
        rig.sampler.step()


def test_a_cpu_cache_takes_memory_only_where_it_is_written(monkeypatch):
    monkeypatch.undo()  # of filling it with NaN
    cache, new = kv_cache.KVCache(2**15, torch.device("cpu")), torch.ones(1, 2, 1, 64)
    cache.reserve(2**14)
    before = psutil.Process().memory_info().rss
    for stored in cache.layer(0, new, new):
        stored[:, :100] = 1
    assert psutil.Process().memory_info().rss - before < stored.nbytes / 10


def test_only_runs_with_agents_keep_finished_requests():
    for settings, kept in ({}, False), ({"environment.command": "agent"}, True):
        assert plan_memory(*eight_billion(settings), H100, 2048, 4 * H100_BYTES, learns=True).keep_finished == kept


def test_the_plan_counts_two_bytes_for_a_key_on_a_gpu():
    assert eight_billion({})[0].kv_cache_bytes(H100) == 32 * 8 * 128 * (2 + 2)


def test_a_gpu_cache_grows_with_use_in_the_compute_dtype():
    cache = kv_cache.KVCache(20_000, torch.device("meta"))
    new, capacities = torch.empty(1, 2, 1, 64, dtype=torch.bfloat16, device="meta"), set()
    for blocks in range(5000, 20_001, 50):
        cache.reserve(blocks)
        capacities.add(cache.capacity)
        for stored in cache.layer(0, new, new):
            assert stored.dtype == torch.bfloat16
            assert blocks <= stored.shape[1] / BLOCK_SIZE <= min(1.125 * blocks, 20_000)
    assert len(capacities) < 15


def test_a_bfloat16_cache_stays_close(tiny, no_compiler):
    rig = rig_of(tiny, dtype="bfloat16")
    check_logprobs(run_agents(rig, turns=2), plain_model(tiny), 0.15)
    assert {stored.dtype for layer in rig.sampler.runner.cache.layers for stored in layer} == {torch.bfloat16}
