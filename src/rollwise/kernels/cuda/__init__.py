"""Triton kernels for GPUs. Only `jit/` imports Triton, and only `library.launch` imports `jit/`."""
