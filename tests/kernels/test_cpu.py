"""The C kernels against torch, built for each SIMD width."""

import os
import shutil
from itertools import product

import pytest
import torch
from torch.nn.functional import linear, scaled_dot_product_attention

from rollwise.kernels import fused_ops
from rollwise.kernels.adamw import AdamW
from rollwise.kernels.cpu import attention, library
from rollwise.kernels.cpu import logits as native_logits
from rollwise.kernels.cpu import matmul as c_matmul
from rollwise.kernels.cpu.linear import PrepackedLinear
from rollwise.kernels.lm_head import head_backward
from rollwise.kernels.tree_attention import TreeAttention
from tests.kernels.test_tree_attention import check_attention

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="needs a C compiler")


@pytest.fixture(scope="module", params=["", "-O1 -DLANES=4", "-O0 -DLANES=16"])
def built(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CC", "gcc")
        # Optimising for vectors that this CPU may lack would take a minute.
        patch.setattr(library, "FLAGS", library.FLAGS + request.param.split())
        patch.delenv("ROLLWISE_NATIVE", raising=False)
        built, why_not = library._load_once.__wrapped__()
        assert built is not None, why_not
        return built


@pytest.fixture(params=[1, 3])
def kernels(built, monkeypatch, request):
    monkeypatch.setattr(library, "load", lambda: built)
    torch.manual_seed(0)
    usual = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(usual)


def test_linear(kernels):
    for outputs, inputs in (1, 1), (29, 7), (96, 130):
        weight, bias = torch.randn(outputs, inputs), torch.randn(outputs)
        layer = PrepackedLinear(outputs, inputs, bias)
        for start in reversed(range(0, outputs, 41)):  # parts that end within a panel
            layer.load(weight[start : start + 41], start)
        torch.testing.assert_close(layer.weight_rows(torch.arange(outputs)), weight)
        for count in [*range(15), 97, 200]:
            rows = torch.randn(inputs, count).T
            torch.testing.assert_close(layer(rows), linear(rows, weight, bias), atol=1e-4, rtol=1e-5)


def transposed_if(transposed, matrix):
    return matrix.T.contiguous().T if transposed else matrix


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_matmul(kernels, dtype):
    """Small whole numbers, whose sums are exact in any order."""
    for rows, depth, columns in (0, 3, 5), (4, 0, 5), (1, 1, 1), (13, 7, 101), (20, 1157, 35), (1543, 6, 33):
        left, right = torch.randint(-9, 9, (rows, depth)).float(), torch.randint(-9, 9, (depth, columns)).float()
        for one, other in product([False, True], repeat=2):
            operands = transposed_if(one, left), transposed_if(other, right.to(dtype))
            out = c_matmul.matmul(*operands, torch.full((rows, columns), torch.nan))
            assert out.equal(left @ right)
            assert c_matmul.matmul(*operands, out, accumulate=True).equal(2 * left @ right)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sparse_matmul_skips_what_is_under_the_threshold(kernels, dtype):
    for rows, depth, columns in (1, 1, 64), (5, 200, 128), (400, 97, 64):
        left, right = torch.randint(-9, 9, (rows, depth)).float(), torch.randint(-9, 9, (depth, columns)).float()
        for transposed in False, True:
            out = c_matmul.sparse_matmul(transposed_if(transposed, left), right.to(dtype), torch.ones(rows, columns), 6)
            assert out.equal(1 + (left * (left.abs() > 6)) @ right)


@pytest.mark.parametrize(("spread", "skips"), [(8, True), (1, False)])
def test_the_heads_gradient_is_within_rounding_whether_or_not_it_skips(kernels, monkeypatch, spread, skips):
    calls, sparse = [], c_matmul.sparse_matmul
    monkeypatch.setattr(c_matmul, "sparse_matmul", lambda *arguments: calls.append(1) or sparse(*arguments))
    weight, states = torch.nn.Parameter(torch.randn(1500, 64) / 8), spread * torch.randn(20, 64)
    tokens, advantages = torch.randint(1500, (20,)), torch.randn(20)
    exact = [each.detach().double().requires_grad_() for each in (states, weight)]
    logits = exact[0] @ exact[1].T
    loss = (logits.log_softmax(1)[range(20), tokens] * advantages).sum()
    d_logits, *expected = torch.autograd.grad(loss, [logits, *exact])
    with torch.no_grad():
        got = head_backward(d_logits.float(), states, weight, weight), weight.grad
        assert bool(calls) == skips
        assert all(torch.dist(one, other) < 2e-6 * other.norm() for one, other in zip(got, expected, strict=True))
        d_logits[3, 7] = torch.nan  # the learner skips an update whose gradient is not finite
        assert head_backward(d_logits.float(), states, weight, None)[3].isnan().all()


def test_adamw(kernels):
    ours = torch.randn(20_001)
    theirs, state = torch.nn.Parameter(ours.clone()), [torch.zeros_like(ours), torch.zeros_like(ours), torch.zeros(())]
    optimizer = torch.optim.AdamW([theirs], lr=0.01, betas=(0.8, 0.9), weight_decay=0.3)
    for shrink in 1, 3, 1:
        gradient, before = torch.randn_like(ours) * 10.0 ** torch.randint(-10, 1, ours.shape), ours.clone()
        moved = AdamW(0.01, (0.8, 0.9), 0.3, shrink).update_(ours, gradient, *state)
        theirs.grad = gradient / shrink
        optimizer.step()
        torch.testing.assert_close(ours, theirs.detach(), atol=1e-7, rtol=1e-6)
        torch.testing.assert_close(moved, torch.dist(before, ours))


@pytest.mark.parametrize(("heads", "size"), [((9, 3), 64), ((2, 2), 10), ((7, 1), 40)])
def test_attention_over_a_pack(kernels, heads, size):
    for seed in range(4):
        check_attention(TreeAttention, seed, heads, size)


@pytest.mark.parametrize(("group", "size", "window"), [(3, 64, None), (1, 128, 80), (7, 10, 5), (100, 8, None)])
def test_attention_to_the_cache(kernels, group, size, window):
    """A prefill after a cached prefix, two tokens that decode after a shared prefix, and one with no prefix."""
    scattered = (20 + torch.randperm(40)).tolist()
    tables = [[*range(9), *scattered[:3]], scattered[3:18], [*scattered[3:12], *scattered[18:20]], scattered[20:30]]
    starts, block_tables = [0, 12, 27, 38], torch.tensor([block for table in tables for block in table])
    places = [*((0, position, 0, 190) for position in range(130, 190)), (1, 230, 1, 140), (2, 146, 1, 140)]
    places.append((3, 150, 3, 0))  # table, position, the prefix's table and its length
    by_token = torch.tensor([(at, starts[own], starts[prefix], length) for own, at, prefix, length in places])
    slots = [(torch.tensor(table)[:, None] * 16 + torch.arange(16)).flatten() for table in tables]
    copies = torch.stack([slots[0][131:133], slots[3][144:146]])  # of keys that the same call writes
    cache = list(torch.randn(2, 2, 60 * 16, size))
    query, key, value = (torch.randn(1, heads, len(places), size) for heads in (2 * group, 2, 2))
    expected_cache = [stored.clone() for stored in cache]
    for stored, new in zip(expected_cache, (key, value), strict=True):
        stored[:, [int(slots[own][at]) for own, at, _, _ in places]] = new[0]
        stored[:, copies[1]] = stored[:, copies[0]]

    arguments = cache, 16, block_tables, by_token.T.contiguous(), copies
    got = attention.paged_attention(query, key, value, 0.2, window, None, *arguments)
    torch.testing.assert_close(cache, expected_cache, atol=0, rtol=0)
    for token, (own, at, _, _) in enumerate(places):
        seen = (stored[:, slots[own][: at + 1][-(window or 999) :]] for stored in cache)
        expected = scaled_dot_product_attention(query[0, :, token, None], *seen, scale=0.2, enable_gqa=True)
        torch.testing.assert_close(got[0, :, token], expected[:, 0], atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 8e-3)])
def test_rms_norm_swiglu_rope_and_their_gradients(kernels, monkeypatch, dtype, tolerance):
    rows, other = ((30 * torch.randn(700, 90)).to(dtype)[:, 3:63].requires_grad_() for _ in range(2))
    weight, angles = torch.randn(60, requires_grad=True), torch.randn(700, 10).repeat(1, 2)
    direction = torch.randn(700, 60).to(dtype).float()

    def results(rows, other, dtype):
        cases = [
            (fused_ops.rms_norm(rows, weight, 0.1, dtype), [rows, weight]),
            (fused_ops.swiglu(rows, other), [rows, other]),
            (fused_ops.apply_rope(rows, angles.cos(), angles.sin()), [rows]),
        ]
        return [[out, *torch.autograd.grad(out, inputs, direction)] for out, inputs in cases]

    got = results(rows, other, dtype)
    monkeypatch.setattr(library, "load", lambda: None)
    expected = results(rows.float(), other.float(), torch.float32)
    torch.testing.assert_close(got, expected, atol=1e-3, rtol=tolerance, check_dtype=False)


def test_softmax(kernels):
    logits = 5 * torch.randn(4, 150_001) + 100
    logits[1, ::2], logits[2, 7], logits[3, 9] = -torch.inf, 300, torch.nan
    exact, given = logits.double()[:3], logits.clone()
    max_logit, shifted_lse, entropy = fused_ops.softmax_(given)
    torch.testing.assert_close(given[:3].double(), exact.softmax(-1), atol=1e-20, rtol=1e-5)
    torch.testing.assert_close((max_logit.double() + shifted_lse)[:3], exact.logsumexp(-1), atol=1e-5, rtol=0)
    torch.testing.assert_close(entropy[:3], torch.special.entr(exact.softmax(-1)).sum(-1).float())
    assert shifted_lse[3].isnan()


def test_sampling_returns_the_token_at_the_quantile_and_never_one_of_zero_weight(kernels):
    weights = torch.rand(5000) * (torch.rand(5000) < 0.3)
    weights[:600] = weights[2000:3100] = weights[-700:] = 0
    running, possible = weights.double().cumsum(0), weights.nonzero()[:, 0]
    quantiles = [0.0, *((running - weights / 2)[possible] / running[-1]).tolist(), 1 - 2**-53]
    tokens, totals = native_logits.sample_inverse_cdf(
        torch.stack([weights.flip(0), weights]), quantiles, torch.ones(len(quantiles), dtype=torch.int64)
    )
    wanted = torch.cat([possible[:1], possible, possible[-1:]])
    assert (weights[tokens] > 0).all() and (tokens[:, 0] == wanted)[weights[wanted] > 1e-3].all()
    assert totals[0].item() == pytest.approx(running[-1].item())


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false", "gcc -fno-such-flag"])
def test_a_failed_build_gives_no_library_and_says_why(monkeypatch, compiler):
    monkeypatch.delenv("ROLLWISE_NATIVE", raising=False)
    monkeypatch.setenv("CC", compiler)
    built, why_not = library._load_once.__wrapped__()
    assert built is None and compiler.split()[-1] in why_not


def test_turning_the_kernels_off_is_no_build_error(monkeypatch):
    monkeypatch.setenv("ROLLWISE_NATIVE", "0")
    assert library._load_once.__wrapped__() == (None, None)


def test_a_build_is_cached_rebuilt_if_damaged_and_needs_no_home(monkeypatch, tmp_path):
    (tmp_path / "one.c").write_text("int answer(void) { return 42; }")
    monkeypatch.setattr(library, "SOURCES", tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "first"))
    assert library._build(["gcc", "-fPIC"]).answer() == 42
    (kept,) = (tmp_path / "first/rollwise").iterdir()
    made = kept.stat().st_ino
    assert library._build(["gcc", "-fPIC"]).answer() == 42 and kept.stat().st_ino == made

    (tmp_path / "damaged/rollwise").mkdir(parents=True)
    (tmp_path / "damaged/rollwise" / kept.name).write_text("half")
    for home in tmp_path / "damaged", os.devnull:
        monkeypatch.setenv("XDG_CACHE_HOME", str(home))
        assert library._build(["gcc", "-fPIC"]).answer() == 42
