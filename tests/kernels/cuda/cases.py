"""Checks of the Triton kernels against float64, for the interpreter and for a GPU. They bypass the start-up trials."""

import numpy as np
import pytest
import torch

from rollwise.kernels.cuda import fused_ops, logprobs

FLOAT, BFLOAT = torch.float32, torch.bfloat16


def normal(device, dtype, *shape):
    return torch.randn(shape).to(device, dtype)


def compare(kernel, exact, leaves, dtype):
    """The outputs of both functions of `leaves`, and their gradients."""
    results = []
    for function, own in ((kernel, leaves), (exact, [each.double() for each in leaves])):
        own = [each.detach().requires_grad_() for each in own]
        outs = function(*own)
        d_outs = [torch.arange(out.numel()).sin().bfloat16().view(out.shape).to(out) for out in outs]
        torch.autograd.backward(outs, d_outs)
        results.append([*outs, *(each.grad for each in own)])
    for got, wanted in zip(*results, strict=True):
        tolerance = (2e-5 if dtype == torch.float32 else 0.02) * float(wanted.detach().abs().max())
        torch.testing.assert_close(got.double(), wanted, atol=tolerance, rtol=0)


@pytest.mark.parametrize(("count", "width", "dtype"), [(1, 8, FLOAT), (40, 100, FLOAT), (3, 2500, BFLOAT)])
def test_rms_norm_and_swiglu_on_columns_of_a_wider_matrix(device, monkeypatch, count, width, dtype):
    monkeypatch.setattr(fused_ops, "WEIGHT_PARTS", 2)

    def kernel(wide, weight):
        rows, up = wide[:, :width], wide[:, -width:]
        return fused_ops.RMSNorm.apply(rows, weight, 0.1, dtype), fused_ops.SwiGLU.apply(rows, up)

    def exact(wide, weight):
        rows, up = wide[:, :width], wide[:, -width:]
        return rows * (rows.square().mean(1, keepdim=True) + 0.1).rsqrt() * weight, rows * rows.sigmoid() * up

    compare(kernel, exact, [normal(device, dtype, count, 2 * width + 3), normal(device, torch.float32, width)], dtype)


@pytest.mark.parametrize(("heads", "head_dim", "dtype"), [(3, 12, FLOAT), (18, 128, BFLOAT)])
def test_rope(device, heads, head_dim, dtype):
    cos, sin = normal(device, torch.float32, 2, 3, head_dim)

    def exact(wide):
        rows = wide[:, 5:].unflatten(1, (heads, head_dim))
        first, second = rows.chunk(2, 2)
        return [(rows * cos[:, None] + torch.cat([-second, first], 2) * sin[:, None]).flatten(1)]

    leaves = [normal(device, dtype, 3, 5 + heads * head_dim)]
    compare(lambda wide: [fused_ops.RoPE.apply(wide[:, 5:], cos, sin)], exact, leaves, dtype)


@pytest.mark.parametrize("cap", [None, 2.0])
def test_logprobs_through_a_head_with_shared_and_unused_rows(device, monkeypatch, cap):
    monkeypatch.setattr(logprobs, "BLOCK", 32)
    rows, tokens = np.array([4, 0, 4, 1, 4, 3]), torch.tensor([69, 0, 69, 32, 5, 31], device=device)
    options = logprobs.Options(torch.float32, scale=1.5, cap=cap, temperature=0.7, chunk_rows=2, saved_chunks=1)

    def exact(states, weight, bias):
        logits = (states @ weight.T + bias)[rows] * 1.5
        plain = torch.distributions.Categorical(logits=(logits if cap is None else (logits / cap).tanh() * cap) / 0.7)
        return plain.log_prob(tokens), plain.entropy()

    leaves = [normal(device, torch.float32, *shape) for shape in ((5, 3), (70, 3), (70,))]
    compare(lambda *own: logprobs.HeadLogProbs.apply(*own, rows, tokens, options), exact, leaves, torch.float32)


def test_logprobs_of_bfloat16_logits_with_a_near_certain_token_and_impossible_ones(device, monkeypatch):
    monkeypatch.setattr(logprobs, "BLOCK", 32)
    logits = normal(device, torch.bfloat16, 1, 70)
    logits[0, :40], logits[0, 50] = -torch.inf, 11
    rows, tokens = np.array([0]), torch.tensor([50], device=device)
    options = logprobs.Options(torch.bfloat16, scale=1.0, cap=None, temperature=1.0, chunk_rows=2, saved_chunks=1)
    logprob, entropy = logprobs.HeadLogProbs.apply(logits.requires_grad_(), None, None, rows, tokens, options)
    logprob.backward()
    exact = logits.detach()[0].double().softmax(0)
    assert 0.998 < exact[50] < 1  # which bfloat16 would round to 1
    wanted = exact[50].log(), torch.special.entr(exact).sum(), torch.eye(70, device=device)[50] - exact
    for got, expected in zip((logprob[0], entropy[0], logits.grad[0]), wanted, strict=True):
        torch.testing.assert_close(got.double(), expected, atol=0, rtol=0.01)


def test_a_nan_logit_gives_a_nan_logprob(device):
    """So that the learner skips the update."""
    logits, tokens = torch.tensor([[0.0, torch.nan, 1.0]], device=device), torch.tensor([0], device=device)
    options = logprobs.Options(torch.float32, scale=1.0, cap=None, temperature=1.0, chunk_rows=2, saved_chunks=1)
    assert logprobs.HeadLogProbs.apply(logits, None, None, np.array([0]), tokens, options)[0].isnan()
