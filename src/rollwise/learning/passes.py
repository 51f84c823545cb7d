"""Takes a team through its micro-batches in step, and within memory."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch.utils.checkpoint import checkpoint

from rollwise.algorithm.lessons import Lesson
from rollwise.episodes import Episode, Stop
from rollwise.errors import RunError
from rollwise.learning.micro_batches import MicroBatch, split
from rollwise.learning.team import Team, Value
from rollwise.model.loading import layers_of
from rollwise.model.memory import Sizes
from rollwise.model.network import Network

FILLER = Lesson(Episode((0, 0), (0,), (0.0,), (0,), (True,), Stop.EOS, ""), 0.0, 0.0, 0.0, 0, 0)

Work = Callable[[MicroBatch], object]


class Passes:
    def __init__(self, network: Network, team: Team, sizes: Sizes, notify: Callable[[str], None]) -> None:
        self.network, self.team, self.notify = network, team, notify
        self.token_limit = sizes.micro_batch_tokens
        self.recomputes = False
        self._in_hand: MicroBatch | None = None
        if sizes.recompute:
            self._recompute_activations()

    def run(self, lessons: Sequence[Lesson], pause: Callable[[], None], work: Work, idle: Work) -> None:
        """Works on this rank's share. A rank that has run out keeps step with `idle`, on a filler."""
        own = self.team.share(lessons)
        batches = split(own, self.network, self.token_limit) if own else []

        def keep_step() -> None:
            idle(MicroBatch([FILLER], self.network.device))

        for index in range(max(self.team.gathered(len(batches)))):
            pause()
            self._in_hand = batches[index] if index < len(batches) else None
            self.team.abreast(partial(work, self._in_hand) if self._in_hand else keep_step, keep_step)

    def within_memory(self, work: Callable[[], Value]) -> Value:
        """Tries again with half the micro-batch that failed, and at one episode with recomputed activations."""
        while True:
            try:
                return work()
            except torch.OutOfMemoryError:
                pass  # leaving the handler frees the failed pass
            batch = self._in_hand
            if tokens := max(self.team.gathered(len(batch.pack.tokens) if batch and len(batch.lessons) > 1 else 0)):
                self.token_limit = tokens // 2
                self.notify(f"Out of memory: trying again with micro-batches of {self.token_limit} tokens.")
            elif not self.recomputes:
                self._recompute_activations()
                self.notify("Out of memory: trying again with recomputed activations.")
            else:
                self.network.model.zero_grad()  # room to save the run
                raise RunError(
                    "Out of memory with one episode at a time. Lower sampling.max_new_tokens or use model.lora."
                )

    def _recompute_activations(self) -> None:
        # transformers' own switch works only in training mode, which would turn dropout on.
        self.recomputes = True
        for layer in layers_of(self.network.model):
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
