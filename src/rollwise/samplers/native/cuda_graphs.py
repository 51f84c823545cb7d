"""Replays a decode step as a CUDA graph, since launching its hundreds of small kernels takes longer than they run."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from rollwise.models.network import Network

Step = Callable[[Tensor], Tensor]


class GraphCapturer:
    """Used in place of torch.cuda.graph, which synchronises the device and empties its cache at each capture."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device)
        self.last: torch.cuda.CUDAGraph | None = None  # the next graph reuses its memory pool

    def __call__(self, step: Step, table: Tensor) -> Callable[[], Tensor]:
        """Returns a function that replays `step` on the current contents of `table`, always into the same output."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(table.device), torch.cuda.stream(self.stream):
            # thread_local, since the learner's thread may use the device during the capture.
            graph.capture_begin(self.last.pool() if self.last else None, capture_error_mode="thread_local")
            try:
                result = step(table)
            finally:
                graph.capture_end()
        self.last = graph

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay


class CudaGraphRunner:
    """Keeps one graph. The key must change whenever a shape changes, or the address of a tensor that the step reads."""

    def __init__(self, device: torch.device, capture: Callable[[Step, Tensor], Callable[[], Tensor]]) -> None:
        self.device, self.capture = device, capture
        self.clear()

    def clear(self) -> None:
        self.key: Hashable = None
        self.captured: tuple[Tensor, Callable[[], Tensor]] | None = None

    def run(self, key: Hashable, step: Step, table: Tensor) -> Tensor:
        """The first step with a new key runs eagerly, so that lazy allocations happen before the capture."""
        if key != self.key:
            self.key, self.captured = key, None
            return step(table.to(self.device))
        if self.captured is None:
            static_table = table.to(self.device, copy=True)
            self.captured = static_table, self.capture(step, static_table)
        self.captured[0].copy_(table)
        return self.captured[1]()


def graph_runner_for(network: Network) -> CudaGraphRunner | None:
    """None where a step may need a CPU-GPU sync, as unfused models, experts and dynamic RoPE scaling do."""
    if (
        network.device.type != "cuda"
        or not network.fused
        or any(block.routes_tokens for block in network.blocks)
        or "dynamic" in str(network.model.get_decoder().rotary_emb.rope_type)
    ):
        return None
    return CudaGraphRunner(network.device, GraphCapturer(network.device))
