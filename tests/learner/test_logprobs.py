import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rollwise.learner import logprobs
from rollwise.learner.logprobs import Targets, token_logprobs
from rollwise.models.distribution import Distribution
from rollwise.models.network import LogitTransform


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **(keywords or {}))
        if isinstance(result, torch.Tensor):
            self.size = max(self.size, result.numel())
        return result


def gradients(loss, *leaves):
    for leaf in leaves:
        leaf.grad = None
    loss.backward()
    return [leaf.grad for leaf in leaves]


def test_a_large_vocabulary_never_has_all_its_logits_at_once():
    """Eight answers of 2,048 tokens share 512 states here, so that the plain computation can check them."""
    torch.manual_seed(0)
    head, states = torch.nn.Linear(4, 150_000, bias=False), torch.randn(512, 4, requires_grad=True)
    rows, tokens, weights = torch.arange(8 * 2048) % 512, torch.randint(150_000, (8 * 2048,)), torch.randn(8 * 2048)
    with LargestTensor() as largest:
        result = token_logprobs(
            states, head, Targets(rows.numpy(), tokens, Distribution(), LogitTransform(), torch.float32)
        )
        got = gradients(result.filtered @ weights, states, head.weight)
    assert largest.size <= logprobs.LOGITS_PER_CHUNK["cpu"] < 512 * 150_000 / 4

    plain = head(states).log_softmax(-1)
    torch.testing.assert_close(result.filtered, plain[rows, tokens], atol=1e-4, rtol=0)
    torch.testing.assert_close(result.entropy, -(plain.exp() * plain).sum(-1)[rows], atol=1e-3, rtol=0)
    torch.testing.assert_close(got, gradients(plain[rows, tokens] @ weights, states, head.weight), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("top_k", [0, 4])
@pytest.mark.parametrize("transform", [LogitTransform(), LogitTransform(scale=3.0, cap=2.0)])
def test_values_and_gradients_also_where_the_sampled_token_is_outside_the_cut(monkeypatch, top_k, transform):
    monkeypatch.setitem(logprobs.LOGITS_PER_CHUNK, "cpu", 40)
    torch.manual_seed(0)
    head, states = torch.nn.Linear(5, 20), torch.randn(8, 5, requires_grad=True)
    rows, tokens, weights = torch.randint(8, (30,)), torch.randint(20, (30,)), torch.randn(2, 30)
    result = token_logprobs(
        states, head, Targets(rows.numpy(), tokens, Distribution(0.7, top_k=top_k), transform, torch.float32)
    )

    logits = head(states)[rows] * transform.scale
    logits = (logits if transform.cap is None else torch.tanh(logits / transform.cap) * transform.cap) / 0.7
    kept = (logits >= logits.topk(top_k or 20).values[:, -1:]).scatter(1, tokens[:, None], True)
    filtered, unfiltered = (
        each.log_softmax(-1)[range(30), tokens] for each in (logits.masked_fill(~kept, -torch.inf), logits)
    )
    torch.testing.assert_close((result.filtered, result.unfiltered), (filtered, unfiltered))
    leaves = states, head.weight, head.bias
    torch.testing.assert_close(
        gradients(result.filtered @ weights[0] + result.unfiltered @ weights[1], *leaves),
        gradients(filtered @ weights[0] + unfiltered @ weights[1], *leaves),
    )


@pytest.mark.parametrize("transform", [LogitTransform(), LogitTransform(scale=3.0, cap=2.0)])
def test_the_entropys_gradient_is_autograds_without_all_the_logits_at_once(monkeypatch, transform):
    monkeypatch.setitem(logprobs.LOGITS_PER_CHUNK, "cpu", 8 * 500)
    torch.manual_seed(0)
    head, states = torch.nn.Linear(5, 500), torch.randn(64, 5, requires_grad=True)
    rows, tokens, weights = torch.randint(64, (200,)), torch.randint(500, (200,)), torch.randn(2, 200)
    leaves = states, head.weight, head.bias
    with LargestTensor() as largest:
        targets = Targets(rows.numpy(), tokens, Distribution(0.7), transform, torch.float32, entropy_grad=True)
        result = token_logprobs(states, head, targets)
        got = gradients(result.entropy @ weights[0] + result.filtered @ weights[1], *leaves)
    assert largest.size == 8 * 500

    logits = head(states)[rows] * transform.scale
    logits = (logits if transform.cap is None else torch.tanh(logits / transform.cap) * transform.cap) / 0.7
    plain = torch.distributions.Categorical(logits=logits)
    expected = gradients(plain.entropy() @ weights[0] + plain.log_prob(tokens) @ weights[1], *leaves)
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)
