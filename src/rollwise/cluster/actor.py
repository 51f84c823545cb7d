"""What a learner's actor and a sampler's have in common."""

import torch

from rollwise.model.memory import usable_memory

START_S = 600  # for an actor to be placed and to import torch


class Worker:
    def __init__(self, threads: int) -> None:
        self.threads = threads

    def memory(self, device: str) -> int:
        return usable_memory(device)

    def _take_threads(self) -> None:
        """In the thread that will do the work, which is not always the one that made the actor."""
        torch.set_num_threads(self.threads)

    def _make_way(self) -> None:
        """torch keeps the GPU memory that it has freed, which another process on the same GPU cannot use."""
        torch.cuda.empty_cache()
