"""Compiles the kernels for this CPU, once, and loads them."""

import ctypes
import functools
import hashlib
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

import torch  # first, so that the kernels share torch's OpenMP threads
from torch import Tensor

SOURCES = Path(__file__).parent
FLAGS = ["-O3", "-march=native", "-fopenmp", "-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math", "-fPIC"]
COMPILE_TIMEOUT_S = 300

# Each kernel's arguments: the number of int64s (pointers and sizes), then the number of floats.
SIGNATURES = {
    "panel_width": (0, 0),
    "pack_weight": (5, 0),
    "packed_linear": (4, 0),
    "layers_scratch_size": (2, 0),
    "run_layers": (18, 2),
    "matmul_workspace": (0, 0),
    "matmul_beats_blas": (0, 0),
    "matmul_blocked": (14, 0),
    "sparse_strip": (0, 0),
    "largest_by_row": (4, 0),
    "sparse_matmul": (9, 1),
    "rms_norm": (9, 1),
    "rms_norm_backward": (14, 1),
    "swiglu": (11, 0),
    "swiglu_backward": (17, 0),
    "apply_rope": (11, 1),
    "adamw": (7, 8),
    "stochastic_round": (6, 0),
    "softmax": (4, 0),
    "sample_inverse_cdf": (7, 0),
    "tree_attention": (20, 1),
    "tree_attention_backward": (29, 1),
    "paged_attention": (26, 1),
    "delta_rule": (15, 0),
    "delta_rule_backward": (20, 0),
    "convolve": (7, 0),
    "convolve_backward": (9, 0),
}


def load() -> ctypes.CDLL | None:
    """None without a working C compiler, or with ROLLWISE_NATIVE=0."""
    return _load_once()[0]


def build_error() -> str | None:
    """Why the kernels could not be built. None if they were built, or are turned off."""
    return _load_once()[1]


@functools.cache
def _load_once() -> tuple[ctypes.CDLL | None, str | None]:
    if os.environ.get("ROLLWISE_NATIVE") == "0":
        return None, None
    try:
        library = _build([*shlex.split(os.environ.get("CC") or "cc"), *FLAGS])
    except subprocess.CalledProcessError as error:
        printed = " ".join(error.stderr.decode(errors="replace").split())[:200]
        return None, printed or f"{error.cmd[0]} exited with status {error.returncode}"
    except (OSError, ValueError, RuntimeError, subprocess.SubprocessError) as error:
        return None, str(error)
    for name, (integers, floats) in SIGNATURES.items():
        getattr(library, name).argtypes = [ctypes.c_int64] * integers + [ctypes.c_float] * floats
    return library, None


def _build(compiler: list[str]) -> ctypes.CDLL:
    # The predefined macros identify the compiler and the CPU, so machines that share a home get separate builds.
    digest = hashlib.sha256(repr(compiler).encode() + _run([*compiler, "-dM", "-E", "-x", "c", os.devnull]))
    for source in sorted(SOURCES.glob("*.[ch]")):
        digest.update(source.read_bytes())
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rollwise")
    target = folder / f"kernels-{digest.hexdigest()[:16]}.so"
    try:
        return ctypes.CDLL(str(target))
    except OSError:
        pass  # not built yet, or damaged
    try:
        folder.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=folder)
    except OSError:  # with a read-only home, build again at each start
        scratch, target = tempfile.TemporaryDirectory(), Path(os.devnull)
    with scratch:
        built = Path(scratch.name, "kernels.so")
        _run([*compiler, "-shared", *map(str, sorted(SOURCES.glob("*.c"))), "-lm", "-o", str(built)])
        return ctypes.CDLL(str(built.replace(target) if target.parent == folder else built))


def _run(command: list[str]) -> bytes:
    return subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, check=True, timeout=COMPILE_TIMEOUT_S
    ).stdout


def has_c_kernels(tensor: Tensor) -> bool:
    """Whether the C kernels are loaded and can run on this tensor."""
    return tensor.is_cpu and load() is not None


def empty_float32(*shape: int) -> Tensor:
    """A float32 CPU tensor, whatever torch's default dtype and device are."""
    return torch.empty(shape, dtype=torch.float32, device="cpu")


def call(name: str, *arguments: Tensor | float) -> int:
    """Tensors are passed as raw pointers, so the caller must ensure their dtype and layout."""
    values = [_address(each) if isinstance(each, Tensor) else each for each in arguments]
    result: int = getattr(load(), name)(*values)
    return result


def _address(tensor: Tensor) -> int:
    assert tensor.is_cpu
    return tensor.data_ptr()


def matrix_args(tensor: Tensor) -> tuple[Tensor, int, int]:
    """A float32 or bfloat16 matrix as the C arguments MATRIX_ARGS of kernels.h."""
    assert tensor.dtype in (torch.float32, torch.bfloat16) and tensor.ndim == 2
    tensor = tensor if tensor.stride(1) == 1 else tensor.contiguous()
    return tensor, tensor.stride(0), tensor.dtype == torch.bfloat16


def head_args(tensor: Tensor) -> tuple[Tensor, int, int]:
    """A [1, heads, tokens, head_dim] tensor as the C arguments HEAD_ARGS of kernels.h."""
    tensor = tensor.float() if tensor.stride(3) == 1 else tensor.float().contiguous()
    return tensor, tensor.stride(1), tensor.stride(2)
