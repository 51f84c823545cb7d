"""The kernels in Triton's interpreter. test_triton.py runs this file, in a process that has TRITON_INTERPRET=1."""

import numpy as np
import pytest
import torch
import triton.language as tl
from triton.runtime import interpreter

from rollwise.kernels.cuda import fused_ops, library, paged_attention
from rollwise.samplers.native import decode_attention
from rollwise.samplers.native.kv_cache import KVCache
from tests.kernels.cuda.cases import *  # noqa: F403
from tests.test_parity import check
from tests.tiny import Rig, plain_model


@pytest.fixture
def device():
    torch.manual_seed(0)
    return torch.device("cpu")


@pytest.fixture
def launched(monkeypatch, no_compiler):
    """Dispatches CPU tensors as a GPU's are, and gives the names of the kernels that ran outside their trials."""
    names, kernel, problem_of = [], library._kernel, library._problem_of

    def unrecorded(*arguments):
        count = len(names)
        assert problem_of(*arguments) is None
        del names[count:]

    monkeypatch.setattr(library, "DEVICE_TYPE", "cpu")
    monkeypatch.setattr(fused_ops, "TRIAL_ROWS", 2)
    monkeypatch.setattr(library, "_problem_of", unrecorded)
    monkeypatch.setattr(library, "_kernel", lambda name: (names.append(name), kernel(name))[1])
    return names


def test_a_whole_model_samples_and_learns_as_in_transformers(model_of, launched, monkeypatch):
    """A shared prompt of several chunks, a sliding window, and trials that fall inside a checkpointed layer."""
    empty = KVCache._empty
    monkeypatch.setattr(KVCache, "_empty", lambda *arguments: empty(*arguments).fill_(torch.nan))
    monkeypatch.setattr(decode_attention, "CHUNK_TOKENS", 8)
    monkeypatch.setattr(paged_attention, "MERGED_PARTS", 2)
    monkeypatch.setattr("tests.test_parity.PROMPTS", ["0123456789 abc 1?"])
    monkeypatch.setattr(library, "DEVICE_TYPE", "cuda")  # the interpreter would take long over the start-up check
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    folder = model_of("qwen3", use_sliding_window=True, sliding_window=7, max_window_layers=1, **heads)
    rig = Rig(folder, recompute=True)
    sample = rig.sample
    monkeypatch.setattr(rig, "sample", lambda prompts: sample(prompts, size=2, limit=2))
    monkeypatch.setattr(library, "DEVICE_TYPE", "cpu")
    check(rig, plain_model(folder))
    assert len(set(launched)) == 9  # all of them


def test_paged_attention_in_bfloat16_with_sinks_and_odd_sizes(device, monkeypatch):
    create_dot = interpreter.InterpreterBuilder.create_dot

    def widened(builder, left, right, *others):  # the interpreter would multiply bfloat16's bits as integers
        wide = ((each.data.astype(np.uint32) << 16).view(np.float32) for each in (left, right))
        return create_dot(builder, *(interpreter.TensorHandle(each, tl.float32) for each in wide), *others)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", widened)
    monkeypatch.setattr(paged_attention, "MIN_TILE", 4)  # so that a shared chunk's queries take two tiles
    got, wanted = decode_attention._try_paged_attention(device, (6, 2, 24, 10), torch.bfloat16, torch.bfloat16, True)
    torch.testing.assert_close(got, wanted, atol=0.03, rtol=0)
