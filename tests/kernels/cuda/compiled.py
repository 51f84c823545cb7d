"""Compiles the kernels for an H100 at Qwen3-1.7B's sizes, which needs no GPU. test_triton.py runs this program."""

import sys
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from rollwise.kernels.cuda import fused_ops, library, logprobs, paged_attention

SHARED_BYTES = 99 * 1024  # for each program, on the GPUs with bfloat16 that have least


def launch_all(count: int, dtype: torch.dtype) -> None:
    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, requires_grad=True)

    def indexes(*shape):  # like the parts of a decode step's table, whose alignment varies
        return torch.zeros(count + np.prod(shape), dtype=torch.int64)[count:].view(shape)

    options = logprobs.Options(dtype, scale=1.0, cap=30.0, temperature=1.0, chunk_rows=7, saved_chunks=0)
    outs = [
        fused_ops.RMSNorm.apply(empty(count, 2048, dtype=torch.float32), torch.empty(2048), 1e-6, dtype),
        fused_ops.SwiGLU.apply(empty(count, 6144), empty(count, 6144)),
        fused_ops.RoPE.apply(empty(count, 2048), *torch.empty(2, count, 128)),
        *logprobs.HeadLogProbs.apply(empty(count, 151936), None, None, np.arange(count), indexes(count), options),
    ]
    torch.autograd.backward(outs, list(map(torch.empty_like, outs)))
    chunks = [(indexes(4, count), 1), (indexes(4, count), count)]
    layout = paged_attention.DecodeLayout(indexes(count), indexes(count), chunks, indexes(count, count), 64, 16)
    cache = empty(2, 8, 16 * count, 128)
    paged_attention.decode_attention(empty(1, 16, count, 128), *cache, 0.1, count, None, layout)


def main(capability: str = "90", dtype: str = "bfloat16") -> None:
    target, builds, kernel_of = GPUTarget("cuda", int(capability), 32), defaultdict(set), library._kernel
    driver = SimpleNamespace(get_current_target=lambda: target, get_current_device=int, get_current_stream=int)
    triton.runtime.driver.set_active(driver)

    class CompileOnly:
        def __init__(self, name):
            self.name = name

        def __getitem__(self, grid):
            return lambda *arguments, **constants: builds[self.name].add(
                kernel_of(self.name).warmup(*arguments, grid=grid, **constants)
            )

    library._kernel = CompileOnly
    for count in (1, 16, 19):  # Triton would otherwise specialise on 1, and on multiples of 16
        launch_all(count, getattr(torch, dtype))
    assert len(builds) == 9
    for name, own in builds.items():
        assert len(own) == 1 + (name == "fused_ops.rope"), f"{name} was compiled {len(own)} times"
        assert all(each.asm["cubin"] and each.metadata.shared <= SHARED_BYTES for each in own), name


if __name__ == "__main__":
    main(*sys.argv[1:])
