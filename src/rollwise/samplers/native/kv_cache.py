"""The tensors of the paged KV cache. block_manager.py decides what goes where."""

import torch
from torch import Tensor

from rollwise.kernels.cpu.library import has_c_kernels
from rollwise.kernels.cpu_memory import trim_heap_unless_keeping
from rollwise.samplers.native.block_manager import BLOCK_SIZE

# Growing copies the cache, and costs the capture of a new CUDA graph. On a CPU, spare room costs zeroed huge pages.
MIN_GROWTH_BLOCKS = {"cpu": 32, "cuda": 512}


class KVCache:
    """Grows with use. On a CPU, where copying is slow, it doubles."""

    def __init__(self, max_blocks: int, device: torch.device) -> None:
        self.max_blocks, self.device = max_blocks, device
        self.layers: list[list[Tensor]] = []  # each layer's keys and values: [kv_heads, slots, head_dim]
        self.capacity = 0  # in blocks

    def reserve(self, blocks: int) -> None:
        """Makes room for this many blocks, and keeps what is stored."""
        if blocks <= self.capacity:
            return
        on_cpu = self.device.type == "cpu"
        spare = max(blocks if on_cpu else blocks // 8, MIN_GROWTH_BLOCKS["cpu" if on_cpu else "cuda"])
        # Only a sequence that is longer than the whole cache takes it past `max_blocks`.
        self.capacity = min(blocks + spare, self.max_blocks) if blocks <= self.max_blocks else blocks + blocks // 8
        for layer in self.layers:  # one tensor at a time, so that the cache is never in memory twice
            for index, old in enumerate(layer):
                layer[index] = self._empty(len(old), old.shape[2], old.dtype)
                layer[index][:, : old.shape[1]] = old
        if on_cpu and self.layers:
            trim_heap_unless_keeping()  # the gaps that the old tensors leave are too small to reuse

    def layer(self, index: int, key: Tensor, value: Tensor) -> list[Tensor]:
        """A layer's keys and values, allocated on first use to match `key` and `value`."""
        if index == len(self.layers):
            dtype = torch.float32 if has_c_kernels(value) else value.dtype  # the C kernel reads only float32
            self.layers.append([self._empty(new.shape[1], new.shape[3], dtype) for new in (key, value)])
        return self.layers[index]

    def _empty(self, kv_heads: int, head_dim: int, dtype: torch.dtype) -> Tensor:
        """Attention never reads a slot that was not written, not even as padding."""
        return torch.empty(kv_heads, self.capacity * BLOCK_SIZE, head_dim, dtype=dtype, device=self.device)
