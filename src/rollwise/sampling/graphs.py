"""Replays a decoding step as a CUDA graph: launching its hundreds of small kernels takes longer than running them."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

Step = Callable[[Tensor], Tensor]


def record(step: Step, table: Tensor) -> Callable[[], Tensor]:
    """The replay reads `table` as it is then, and overwrites its own result."""
    graph = torch.cuda.CUDAGraph()
    # The learner's thread may be using the device meanwhile.
    with torch.cuda.device(table.device), torch.cuda.graph(graph, capture_error_mode="thread_local"):
        result = step(table)

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


class Replayer:
    """Keeps one graph. Its key must change whenever a shape does, or the address of a tensor that the step reads."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.works = device, True
        self.clear()

    def clear(self) -> None:
        self.key: Hashable = None
        self.recorded: tuple[Tensor, Callable[[], Tensor]] | None = None

    def run(self, key: Hashable, step: Step, table: Tensor) -> Tensor:
        """A key's first step runs plainly, so that what is made on first use is not made while recording."""
        if key != self.key:
            self.key, self.recorded = key, None
        elif self.recorded is None and self.works:
            fixed = table.to(self.device, copy=True)
            try:
                self.recorded = fixed, record(step, fixed)
            except RuntimeError:  # such as a rotary embedding that reads its positions on the host
                self.works = False
        if self.recorded is None:
            return step(table.to(self.device))
        self.recorded[0].copy_(table)
        return self.recorded[1]()
