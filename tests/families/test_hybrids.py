"""Recurrent layers in the sampler and the learner. tests/test_parity.py has every family's plain comparison."""

import random

import pytest
import torch

from rollwise.kernels import delta_rule
from rollwise.kernels.delta_rule import DeltaInputs, Segments
from rollwise.learner.micro_batches import split
from rollwise.samplers.native import batched_runner
from tests.samplers.native.test_prefix_caching import check_logprobs, rig_of, run_agents, sample, submit, text
from tests.tiny import Rig, assert_close, episode_of, plain_logprobs, plain_model, samples_of, save_model


def random_inputs(tokens, key_dim=8, value_dim=43):
    numbers = torch.Generator().manual_seed(0)
    query, key = torch.nn.functional.normalize(torch.randn(2, tokens, 2, key_dim, generator=numbers), dim=3)
    log_decay, beta = torch.rand(2, tokens, 4, generator=numbers)
    log_decay = -log_decay * torch.tensor([0.01, 0.1, 1, 30])
    return DeltaInputs(query, key, torch.randn(tokens, 4, value_dim, generator=numbers), log_decay, beta)


def by_definition(inputs, lengths, initial):
    outputs, finals, tokens = [], [], zip(*inputs.with_a_key_for_each_head(), strict=True)
    for state, length in zip(initial, lengths, strict=True):
        for query, key, value, log_decay, beta in (next(tokens) for _ in range(length)):
            state = state * log_decay.exp()[:, None, None]
            error = beta[:, None] * (value - torch.einsum("hk,hkv->hv", key, state))
            state = state + torch.einsum("hk,hv->hkv", key, error)
            outputs.append(torch.einsum("hk,hkv->hv", query, state))
        finals.append(state)
    return torch.stack(outputs), torch.stack(finals)


@pytest.mark.parametrize("lengths", [[1], [3, 130, 1, 64, 65], [7, 7]])
def test_the_delta_rule_and_its_gradients_follow_the_definition(lengths, either_kernels):
    inputs, segments = random_inputs(sum(lengths)), Segments(lengths, torch.device("cpu"))
    initial = torch.randn(len(lengths), *inputs.state_shape, generator=torch.Generator().manual_seed(1))
    leaves, results = [each.requires_grad_() for each in (*inputs, initial)], []
    for out, final in (segments(inputs, initial), by_definition(inputs, lengths, initial)):
        results.append([out, final, *torch.autograd.grad(out.sin().sum() + final.sin().sum(), leaves)])
    torch.testing.assert_close(*results, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize(("fault", "problem"), [(1.0, None), (1.2, "off by"), (None, "failed")])
def test_flash_linear_attention_is_used_only_if_it_agrees(monkeypatch, fault, problem):
    """transformers' own functions take the same arguments, and stand in for it."""
    import sys
    from types import SimpleNamespace

    from transformers.models.qwen3_next import modeling_qwen3_next as plain

    def call(function, q, k, v, g, beta, scale, initial_state):
        q = q.float() * scale * q.shape[-1] ** 0.5 * fault
        return function(q, k.float(), v.float(), g=g, beta=beta, initial_state=initial_state, output_final_state=True)

    def chunked(q, k, v, g, beta, scale, initial_state, output_final_state, cu_seqlens):
        pieces = zip(*(each.tensor_split(cu_seqlens[1:-1], 1) for each in (q, k, v, g, beta)), strict=True)
        outs = [
            call(plain.torch_chunk_gated_delta_rule, *piece, scale, state[None])
            for piece, state in zip(pieces, initial_state, strict=True)
        ]
        return torch.cat([out for out, _ in outs], 1), torch.cat([final for _, final in outs])

    def recurrent(output_final_state, **arguments):
        return call(plain.torch_recurrent_gated_delta_rule, **arguments)

    stand_in = SimpleNamespace(chunk_gated_delta_rule=chunked, fused_recurrent_gated_delta_rule=recurrent)
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", stand_in)
    monkeypatch.setattr(delta_rule, "find_spec", lambda name: True)
    found = delta_rule.fla_problem.__wrapped__(torch.device("cpu"), (2, 16, 16))
    assert problem in found if problem else found is None


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2"])
def test_no_state_leaks_in_a_deep_tree_of_long_episodes(model_of, family, either_kernels):
    numbers, sequences = random.Random(0), []
    for _ in range(9):  # each forks from an earlier one, at any token
        stem = numbers.choice(sequences)[: numbers.choice([0, 1, 2, 5, 6, 70, 200])] if sequences else ()
        sequences.append(stem + text(numbers, numbers.choice([3, 4, 75])))
    episodes = [episode_of(ids[:1], ids[1:]) for ids in sequences]
    rig, model = Rig(model_of(family)), plain_model(model_of(family))
    (batch,) = split(samples_of(episodes, size=9), rig.network, 4096)
    got = batch.logprobs(rig.network, rig.learner.distribution, torch.float32).filtered
    expected = torch.cat([plain_logprobs(model, episode) for episode in episodes])
    assert_close(got.detach(), expected.detach())
    got.mean().backward()
    expected.mean().backward()
    for name, weight in model.named_parameters():
        assert_close(rig.policy.trained[name].grad, weight.grad)


@pytest.mark.parametrize("max_num_seqs", [256, 6])
def test_a_prompt_is_computed_once_and_its_group_is_one_batch(model_of, monkeypatch, max_num_seqs):
    monkeypatch.setitem(batched_runner.MAX_NUM_SEQS, "cpu", max_num_seqs)
    rig, numbers, requests = rig_of(model_of("qwen3_5_text"), keep_finished=False), random.Random(0), []
    for prompt in [text(numbers, length) for length in (16, 35, 1)]:
        requests += [submit(rig, prompt, 3 + 2 * member, seed=member) for member in range(4)]
    rig.sampler.step()
    assert sum(bool(each.tokens) for each in rig.sampler.sequences.values()) == (12 if max_num_seqs > 12 else 4)
    check_logprobs(rig.finish().values(), plain_model(model_of("qwen3_5_text")))
    assert rig.sampler.prefilled_tokens == 16 + 35 + 1


def test_a_deep_model_is_not_failed_for_its_own_rounding_in_bfloat16(tmp_path):
    kinds = ["linear_attention", "full_attention"] * 6
    folder = save_model(tmp_path, "qwen3_5_text", num_hidden_layers=12, layer_types=kinds)
    wide, narrow, ids = plain_model(folder), plain_model(folder).bfloat16(), torch.arange(20)[None]
    assert torch.dist(wide(ids).logits, narrow(ids).logits.float()) > 0.05 * wide(ids).logits.norm()
    rig = Rig(folder, {"model.lora": True}, dtype="bfloat16")
    assert rig.network.fused, rig.fallback
    assert {weight.dtype for weight in rig.network.model.parameters() if not weight.requires_grad} == {torch.bfloat16}


def test_an_agents_next_call_goes_on_from_the_kept_state(model_of):
    rig, numbers = rig_of(model_of("qwen3_5_text")), random.Random(0)
    first = sample(rig, text(numbers, 40), 10)
    second = sample(rig, first.prompt_ids + first.token_ids + text(numbers, 7), 5)
    assert rig.sampler.prefilled_tokens == 40 + 1 + 7
    cut_back = sample(rig, first.prompt_ids + text(numbers, 3), 5)  # its keys are cached, but no state is
    check_logprobs([first, second, cut_back], plain_model(model_of("qwen3_5_text")))


@pytest.mark.parametrize("cache", [8, 700, 2**16])
def test_agents_are_right_with_eviction_and_preemption(model_of, monkeypatch, either_kernels, cache):
    monkeypatch.setitem(batched_runner.MAX_PREFILL_TOKENS, "cpu", 20)
    rig = rig_of(model_of("qwen3_5_text"), cache)
    check_logprobs(run_agents(rig, turns=2, size=2), plain_model(model_of("qwen3_5_text")))
    assert not rig.sampler.runner.states.slots
