"""The driver's handle on one sampler actor. If the actor dies, it starts another and submits the requests again."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import ray

from rollwise.config.schema import DataSettings, ModelSettings
from rollwise.distributed.actors import RESUME_ADVICE, START_TIMEOUT_S, ActorLostError, ObjectRef, result_of
from rollwise.distributed.placement import Actor
from rollwise.distributed.sampler_actor import Command
from rollwise.distributed.weight_sync import Buckets
from rollwise.episodes import Episode, TokenIds
from rollwise.errors import RunError
from rollwise.models.compute_config import ComputeConfig
from rollwise.models.memory_plan import MemoryPlan
from rollwise.rollout.collector_thread import SAMPLER_TIMEOUT_S
from rollwise.rollout.generator import derive_seed
from rollwise.samplers.protocol import Request

MAX_RESTARTS = 3  # on one version of the weights; more would be a fault that restarting does not cure
REPLY_TIMEOUT_S = SAMPLER_TIMEOUT_S / 2  # an actor that takes longer counts as dead
MIN_WAIT_S = 5.0  # time to fetch a result that is ready, even if the deadline has passed


@dataclass
class InflightRequest:
    """What the driver remembers of a request, so that a new actor can go on from its last finished turn."""

    request: Request
    key: int
    so_far: Episode | None = None  # its finished turns, and the replies to them
    resubmitted_prefix: Episode | None = None  # the turns that a restarted actor got as part of its prompt
    lost: bool = False  # its actor died, and it has not been submitted to the new one yet

    def add_reply(self, tokens: TokenIds, version: int) -> None:
        assert self.so_far is not None
        count = len(tokens)
        self.so_far = replace(
            self.so_far,
            token_ids=self.so_far.token_ids + tuple(tokens),
            logprobs=self.so_far.logprobs + (0.0,) * count,
            versions=self.so_far.versions + (version,) * count,
            sampled=self.so_far.sampled + (False,) * count,
        )

    def as_new_request(self) -> Request:
        """The request for an actor that has not seen it, with the finished turns as part of the prompt."""
        self.lost, self.resubmitted_prefix, request = False, self.so_far, self.request
        if self.so_far is None:
            return request
        tokens = self.so_far.token_ids
        options = replace(request.options, max_new_tokens=request.options.max_new_tokens - len(tokens))
        # The original seed would repeat the first turn's random numbers.
        return Request(request.prompt_ids + tokens, derive_seed(request.seed, len(tokens)), options, is_multi_turn=True)

    def completed(self, episode: Episode) -> Episode:
        """The whole episode, from what its sampler returned."""
        if (before := self.resubmitted_prefix) is not None:
            per_token = ("token_ids", "logprobs", "versions", "sampled", "routes")
            joined = {name: getattr(before, name) + getattr(episode, name) for name in per_token}
            episode = replace(episode, prompt_ids=before.prompt_ids, **joined)
        self.so_far = episode
        return episode


class SamplerHandle:
    def __init__(self, name: str, start: Callable[[], Actor], notify: Callable[[str], None]) -> None:
        self.name, self.start, self.notify = name, start, notify
        self.actor = start()
        self.inflight_requests: dict[int, InflightRequest] = {}
        self.decoding: set[int] = set()  # the others are between turns
        self.commands: list[Command] = []  # not yet sent
        self.call: ObjectRef | None = None
        self.buckets: Buckets | None = None
        self.version = self.restarts = 0
        self.deadline = 0.0  # of the call

    def open(
        self, settings: ModelSettings, compute: ComputeConfig, memory_plan: MemoryPlan, data: DataSettings | None = None
    ) -> None:
        self.open_arguments = settings, compute, memory_plan, data or DataSettings()
        self.call, self.deadline = self.actor.open.remote(*self.open_arguments), time.monotonic() + REPLY_TIMEOUT_S

    def send(self, method: str, *arguments: object) -> None:
        commands, self.commands = self.commands, []
        self.call = getattr(self.actor, method).remote(commands, *arguments)
        self.deadline = time.monotonic() + REPLY_TIMEOUT_S

    @property
    def seconds_left(self) -> float:
        return max(self.deadline - time.monotonic(), MIN_WAIT_S)

    def update(self, buckets: Buckets | None, version: int) -> None:
        self.buckets, self.version, self.restarts = buckets or self.buckets, version, 0
        self.send("update", buckets, version)

    def submit_to_actor(self, inflight: InflightRequest) -> None:
        self.commands.append((inflight.key, inflight.as_new_request()))

    def result(self) -> Any:
        """The result of the last call, or None if the actor died and a new one has taken its place."""
        call, self.call = self.call, None
        try:
            return result_of(call, self.name, self.seconds_left)
        except ActorLostError as error:
            death = error
        while self.restarts < MAX_RESTARTS:
            self.restarts += 1
            self.notify(f"{_cause(death)}It is restarted, and its {len(self.decoding)} answers are sampled again.")
            try:
                self._restart()
                return None
            except ActorLostError as error:
                death = error
        raise ActorLostError(f"{_cause(death)}Restarting it {MAX_RESTARTS} times did not help. {RESUME_ADVICE}")

    def _restart(self) -> None:
        ray.kill(self.actor)
        self.actor = self.start()
        if not ray.wait([self.actor.memory.remote("cpu")], timeout=START_TIMEOUT_S)[0]:
            raise RunError(f"{self.name} died, and the cluster has no place to restart it. {RESUME_ADVICE}")
        result_of(self.actor.open.remote(*self.open_arguments), self.name, REPLY_TIMEOUT_S)
        if self.buckets is not None:
            result_of(self.actor.update.remote([], self.buckets, self.version), self.name, REPLY_TIMEOUT_S)
        self.commands = []
        for key, inflight in self.inflight_requests.items():
            inflight.lost = True
            if key in self.decoding:
                self.submit_to_actor(inflight)


def _cause(death: ActorLostError) -> str:
    return str(death).removesuffix(RESUME_ADVICE)
