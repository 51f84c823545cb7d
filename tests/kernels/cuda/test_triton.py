"""The Triton kernels without a GPU. Triton changes what torch imports, so it gets processes of its own."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from rollwise.kernels import fused_ops, torch_ops
from rollwise.kernels.cuda import fused_ops as triton_ops
from rollwise.kernels.cuda import library

ROOT = Path(__file__).parents[3]


def run_with_triton(*arguments, **variables):
    """torch's own Triton if it has one, or else the one that `make test` installs."""
    folders = [os.environ.get("PYTHONPATH")]
    if find_spec("triton") is None:
        if not (ROOT / ".venv/triton/triton").is_dir():
            pytest.skip("needs Triton")
        folders.append(str(ROOT / ".venv/triton"))
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    ended = subprocess.run(
        [sys.executable, "-m", *arguments], cwd=ROOT, env=os.environ | variables, capture_output=True, text=True
    )
    assert ended.returncode == 0, ended.stdout[-5000:] + ended.stderr[-5000:]


def test_the_kernels_are_right_in_the_interpreter():
    arguments = "pytest", "-q", "-p", "no:cacheprovider", "tests/kernels/cuda/interpreted.py"
    run_with_triton(*arguments, TRITON_INTERPRET="1", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")


def test_they_compile_for_a_gpu_and_only_once_for_all_batch_sizes(tmp_path):
    run_with_triton("tests.kernels.cuda.compiled", TRITON_CACHE_DIR=str(tmp_path), TRITON_INTERPRET="0")


@pytest.fixture
def launches(monkeypatch, no_compiler):
    """Dispatches CPU tensors as a GPU's are, to kernels that write zeros. Gives their names as they are launched."""
    names = []

    def launch(name, grid, *arguments, **_):
        names.append(name)
        for tensor in arguments[3:]:
            if torch.is_tensor(tensor):
                tensor.data.zero_()

    monkeypatch.delenv("ROLLWISE_NATIVE", raising=False)
    monkeypatch.setattr(library, "DEVICE_TYPE", "cpu")
    monkeypatch.setattr(library, "_verdicts", {})
    monkeypatch.setattr(triton_ops, "launch", launch)
    return names


def check_norms():
    for width in (8, 8, 24):
        rows, weight = torch.randn(3, width, requires_grad=True), torch.randn(width)
        out = checkpoint(fused_ops.rms_norm, rows, weight, 0.1, torch.float32, use_reentrant=False)
        out.sum().backward()
        assert out.equal(torch_ops.rms_norm(rows, weight, 0.1, torch.float32))


def test_a_wrong_kernel_is_tried_once_for_each_size_and_reported_once(launches, caplog):
    check_norms()
    assert launches.count("fused_ops.rms_norm") == 2
    assert len(caplog.messages) == 1 and "rms_norm: its results differ" in caplog.text


def test_so_is_a_missing_triton(launches, monkeypatch, caplog):
    monkeypatch.setattr(triton_ops, "launch", library.launch)
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.delitem(sys.modules, "rollwise.kernels.cuda.jit.fused_ops", raising=False)
    library._kernel.cache_clear()
    check_norms()
    assert len(caplog.messages) == 1 and "ModuleNotFoundError" in caplog.text


def test_nothing_is_tried_when_they_are_turned_off(launches, monkeypatch, caplog):
    monkeypatch.setenv("ROLLWISE_NATIVE", "0")
    check_norms()
    assert not launches and not caplog.messages


def test_a_trial_waits_until_a_graphs_capture_has_ended(launches, monkeypatch):
    with monkeypatch.context() as capturing:
        capturing.setattr(library, "_is_capturing", lambda _: True)
        check_norms()
    assert not launches
    check_norms()
    assert launches
