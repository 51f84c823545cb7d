"""The benchmarks' counts, against what plain transformers is seen to do."""

import copy

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import DynamicCache

from benchmarks.arithmetic import Arithmetic, Group
from tests.tiny import plain_model

# Two prompts that begin alike, and one that does not.
GROUPS = [Group([1, 5, 6, 7, 8], [4, 2]), Group([9, 5], [1, 3]), Group([1, 5, 6, 9], [5])]


@pytest.fixture(scope="module", params=[True, False], ids=["tied", "untied"])
def model(request, model_of):
    return plain_model(model_of("llama", tie_word_embeddings=request.param))


def cache_bytes(cache):
    return sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)


def walk(model, groups=GROUPS):
    """Reads every distinct token once, one at a time, so that attention meets no mask. Gives logits and a count."""
    states, logits = {(): []}, []
    for group in groups:
        for member, mask in enumerate(group.sampled or [[1] * length for length in group.lengths]):
            tokens = (*group.prompt, *[10 + member] * (len(mask) - 1))
            for end in range(1, len(tokens) + 1):
                if tokens[:end] not in states:
                    cache = DynamicCache(states[tokens[: end - 1]] or None)
                    hidden = model.model(torch.tensor([[tokens[end - 1]]]), cache=cache).last_hidden_state
                    states[tokens[:end]] = [(layer.keys, layer.values) for layer in cache.layers]
                    if end >= len(group.prompt) and mask[end - len(group.prompt)]:
                        logits.append(model.lm_head(hidden))
    return torch.cat(logits), len(states) - 1


def test_flops_are_those_of_reading_each_distinct_token_once(model):
    """The backward pass visits only what the logits depend on, at twice its forward cost."""
    need, (logits, tokens) = Arithmetic(model.config, GROUPS, 4), walk(model)
    backward = backward_flops(logits)
    assert (need.tokens, need.sample.flops, need.learn.flops) == (tokens, backward / 2, backward * 3 / 2)


def backward_flops(logits):
    with FlopCounterMode(display=False) as counter:
        logits.sum().backward()
    return counter.get_total_flops()


def test_a_reply_between_turns_is_read_but_not_predicted(model):
    groups = [Group([1, 5], [3, 2], sampled=[[1, 1, 0, 0, 1], [1, 0, 1]])]
    need, (logits, tokens) = Arithmetic(model.config, groups, 4), walk(model, groups)
    backward = backward_flops(logits)
    assert (need.tokens, need.sample.flops, need.learn.flops) == (tokens, backward / 2, backward * 3 / 2)


class Adapted(torch.nn.Module):
    def __init__(self, base, rank):
        super().__init__()
        self.base = base
        self.a, self.b = torch.nn.Linear(base.in_features, rank, False), torch.nn.Linear(rank, base.out_features, False)

    def forward(self, rows):
        return self.base(rows) + self.b(self.a(rows))


def test_with_lora_only_adapters_have_gradients_and_a_sampler_may_merge_them(model):
    groups, adapted = [Group([1, 5, 6], [3])], copy.deepcopy(model)
    for name, layer in list(adapted.requires_grad_(False).model.named_modules()):
        if isinstance(layer, torch.nn.Linear):
            adapted.model.set_submodule(name, Adapted(layer, 2))
    need = Arithmetic(model.config, groups, 4, lora_rank=2)
    assert need.trained == adapted.num_parameters(only_trainable=True)
    assert need.learn.flops - need.forward_flops == backward_flops(walk(adapted, groups)[0])
    assert need.forward_flops == backward_flops(walk(adapted.requires_grad_(True), groups)[0]) / 2
    assert need.sample.flops == need.forward_flops

    plain, merged = (Arithmetic(model.config, [Group([1], [999])], 4, rank) for rank in (0, 2))
    assert merged.sample.flops - plain.sample.flops == 2 * 2 * plain.body


def test_sizes_are_those_of_the_weights_the_cache_and_the_activations(model):
    made = []
    layers = [(name, layer) for name, layer in model.model.named_modules() if isinstance(layer, torch.nn.Linear)]
    hooks = [
        layer.register_forward_hook(lambda _, given, output, name=name: made.extend([output, *given[: "o_" in name]]))
        for name, layer in layers
    ]
    cache = model(torch.ones(1, 7, dtype=torch.long)).past_key_values
    for hook in hooks:
        hook.remove()
    need = Arithmetic(model.config, GROUPS, 4)
    assert need.weights == model.num_parameters()
    assert 7 * need.cached_bytes == cache_bytes(cache)
    assert 7 * need.activation_bytes == sum(tensor.nbytes for tensor in made)


@torch.no_grad()
def test_sampling_one_answer_reads_the_matrices_and_the_cache_at_each_token(model):
    matrices = sum(layer.weight.nbytes for layer in model.modules() if isinstance(layer, torch.nn.Linear))
    cache = model(torch.tensor([[1, 5, 6]])).past_key_values
    read = matrices
    for _ in range(4):
        model(torch.tensor([[7]]), cache=cache)
        read += matrices + cache_bytes(cache)
    written = cache_bytes(cache)
    assert Arithmetic(model.config, [Group([1, 5, 6], [5])], 4).sample.bytes == read + written
