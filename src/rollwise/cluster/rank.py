"""The actor that is one rank of the learner."""

import socket
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import ray

from rollwise.algorithm.lessons import Lesson
from rollwise.cluster import buckets, gathering, rendezvous, saving
from rollwise.cluster.actor import Worker
from rollwise.cluster.sharding import Ranks
from rollwise.config.schema import Config
from rollwise.episodes import Episode
from rollwise.learning.learner import Learner
from rollwise.learning.protocol import Learned
from rollwise.learning.server_files import write_adapter, write_model
from rollwise.learning.team import Team, Value
from rollwise.loop.interrupt import InterruptedRunError
from rollwise.model.distribution import Distribution
from rollwise.model.kernels import DTYPES, Kernels
from rollwise.model.memory import Sizes

CONTROL = "control"  # the thread that hears the driver while the rank learns


@dataclass
class _AgreedBrake:
    """All ranks stop at the same micro-batch, whenever each hears of it."""

    team: Team
    pulled: bool = False
    late: bool = False

    def check(self) -> None:
        if any(self.team.gathered(self.pulled)):
            raise InterruptedRunError

    @property
    def overdue(self) -> bool:
        return any(self.team.gathered(self.late))


class Rank(Worker):
    listener: socket.socket | None = None

    def arrange(self) -> rendezvous.Meeting:
        meeting, self.listener = rendezvous.arrange()
        return meeting

    def join(self, meeting: rendezvous.Meeting, rank: int, size: int, device: str) -> None:
        self._take_threads()
        rendezvous.join(meeting, self.listener, rank, size, device)

    def run(self, function: Callable[[], Value]) -> Value:
        """For what depends on this rank's machine."""
        return function()

    def open(self, config: Config, kernels: Kernels, sizes: Sizes) -> str | None:
        """Returns what keeps the model from the fast path, if anything."""
        self.team = Ranks(config, kernels)
        self.notices: list[str] = []
        self.brake = _AgreedBrake(self.team)
        self.policy, obstacle = self.team.load_policy()
        self.learner = Learner(self.policy, config, DTYPES[kernels.dtype], sizes, self.notices.append, self.team)
        return obstacle

    def learn(self, lessons: Sequence[Lesson], step: int, pulled: bool) -> tuple[Learned, list[str]]:
        self.brake.pulled |= pulled
        self.notices.clear()
        return self.learner.learn(lessons, step, self.brake), self.notices

    @ray.method(concurrency_group=CONTROL)
    def stop(self, overdue: bool) -> None:
        self.brake.pulled, self.brake.late = True, overdue

    def updates(self) -> int:
        return self.learner.updates

    def publish(self) -> dict[int, Any]:
        published = buckets.publish(gathering.whole_weights(self.policy, self.learner.dtype), self.team)
        self._make_way()
        return published

    def logprobs(self, episodes: Sequence[Episode], distribution: Distribution) -> list[list[float]]:
        work = partial(self.learner.weights.logprobs, episodes, distribution)
        return self.team.with_weights(self.policy.network, work)

    def write_for_servers(self, folder: Path) -> None:
        if self.policy.adapter is not None:
            self.save_adapter(folder)
            return
        model, dtype = self.policy.network.model, self.learner.dtype
        named = ((name, weight) for names, weight in gathering.whole_weights(self.policy, dtype) for name in names)
        self._on_first(named, lambda: write_model(folder, named, model, dtype))

    def save(self, folder: Path) -> None:
        self.learner.save(folder)

    def load_weights(self, folder: Path) -> None:
        self.learner.load_weights(folder)

    def load_optimizer(self, folder: Path) -> None:
        self.learner.load_optimizer(folder)

    def save_adapter(self, folder: Path) -> None:
        whole = gathering.whole_adapter(self.policy)
        if self.team.rank == 0:
            write_adapter(folder, whole.items(), self.policy.adapter)

    def save_model(self, folder: Path) -> None:
        weights = gathering.whole_weights(self.policy, DTYPES["float32"])
        self._on_first(weights, lambda: saving.save_model(weights, self.learner.config.model, folder))

    def _on_first(self, gathers: Iterator[object], write: Callable[[], None]) -> None:
        """One rank writes. All go through the gathers, even if it fails."""
        try:
            if self.team.rank == 0:
                write()
        finally:
            deque(gathers, maxlen=0)
