"""One sampler's place in the cluster, which outlasts the actors that fill it."""

import time
from collections.abc import Callable
from typing import Any

import ray

from rollwise.cluster.actor import START_S
from rollwise.cluster.buckets import Buckets
from rollwise.cluster.calls import AGAIN, Call, DiedError, result_of
from rollwise.cluster.placement import Actor
from rollwise.cluster.replica import Order
from rollwise.cluster.tickets import Ticket
from rollwise.config.schema import ModelSettings
from rollwise.errors import RunError
from rollwise.loop.driver import STUCK_S
from rollwise.model.kernels import Kernels
from rollwise.model.memory import Sizes

MOST_RESTARTS = 3  # on one version of the weights; more would be a fault that restarting does not cure
ANSWER_S = STUCK_S / 2  # a sampler that is silent for so long counts as dead
LEAST_WAIT_S = 5.0  # to fetch an answer that came long ago


class Post:
    def __init__(self, name: str, start: Callable[[], Actor], notify: Callable[[str], None]) -> None:
        self.name, self.start, self.notify = name, start, notify
        self.actor = start()
        self.tickets: dict[int, Ticket] = {}
        self.decoding: set[int] = set()  # the others are between turns
        self.orders: list[Order] = []  # not yet sent
        self.call: Call | None = None
        self.buckets: Buckets | None = None
        self.version = self.restarts = 0
        self.deadline = 0.0  # of the call

    def open(self, settings: ModelSettings, kernels: Kernels, sizes: Sizes) -> None:
        self.opening = settings, kernels, sizes
        self.call, self.deadline = self.actor.open.remote(*self.opening), time.monotonic() + ANSWER_S

    def send(self, method: str, *arguments: object) -> None:
        orders, self.orders = self.orders, []
        self.call = getattr(self.actor, method).remote(orders, *arguments)
        self.deadline = time.monotonic() + ANSWER_S

    @property
    def seconds_left(self) -> float:
        return max(self.deadline - time.monotonic(), LEAST_WAIT_S)

    def update(self, buckets: Buckets | None, version: int) -> None:
        self.buckets, self.version, self.restarts = buckets or self.buckets, version, 0
        self.send("update", buckets, version)

    def hand_over(self, ticket: Ticket) -> None:
        self.orders.append((ticket.key, ticket.hand_over()))

    def answer(self) -> Any:
        """The result of the last call, or None if the actor died and a new one has taken its place."""
        call, self.call = self.call, None
        try:
            return result_of(call, self.name, self.seconds_left)
        except DiedError as error:
            death = error
        while self.restarts < MOST_RESTARTS:
            self.restarts += 1
            self.notify(f"{_cause(death)}It is restarted, and its {len(self.decoding)} answers are sampled again.")
            try:
                self._restart()
                return None
            except DiedError as error:
                death = error
        raise DiedError(f"{_cause(death)}Restarting it {MOST_RESTARTS} times did not help. {AGAIN}")

    def _restart(self) -> None:
        ray.kill(self.actor)
        self.actor = self.start()
        if not ray.wait([self.actor.memory.remote("cpu")], timeout=START_S)[0]:
            raise RunError(f"{self.name} died, and the cluster has no place to restart it. {AGAIN}")
        result_of(self.actor.open.remote(*self.opening), self.name, ANSWER_S)
        if self.buckets is not None:
            result_of(self.actor.update.remote([], self.buckets, self.version), self.name, ANSWER_S)
        self.orders = []
        for key, ticket in self.tickets.items():
            ticket.lost = True
            if key in self.decoding:
                self.hand_over(ticket)


def _cause(death: DiedError) -> str:
    return str(death).removesuffix(AGAIN)
