"""Takes a prompt through the sampler and the scorer. A group is scored as soon as it is sampled."""

import hashlib
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

from rollwise.config.schema import SamplingSettings
from rollwise.episodes import Episode, Failure, Grade, Group, Prompt
from rollwise.errors import RunError
from rollwise.loop.conversations import Conversations, World
from rollwise.loop.players import Play, Player, SingleTurns
from rollwise.model.chat import Chat
from rollwise.model.distribution import Distribution
from rollwise.sampling.protocol import Options, Sampler
from rollwise.tasks.rewards.scorer import Scorer

NAP_S = 0.05  # no wait is longer, so that signals and errors are seen
HOPELESS_GROUPS = 8  # this many failures before any success mean that scoring is broken
MOST_FAILURE_NOTICES = 3


def seed_of(*parts: object) -> int:
    """Streams are named, not drawn in turn, so that none depends on timing, on evaluation or on a restart."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest())


def training_options(settings: SamplingSettings) -> Options:
    return Options(Distribution.of(settings), settings.max_new_tokens, tuple(settings.stop))


@dataclass
class Pending:
    """A group on its way."""

    serial: int
    prompt: Prompt
    seed: int
    plays: list[Play]
    grades: Future[tuple[Grade | Failure, ...]] | None = None

    @property
    def done(self) -> bool:
        return self.grades is not None and self.grades.done()

    @property
    def episodes(self) -> tuple[Episode, ...]:
        return tuple(play.episode for play in self.plays if play.episode is not None)


class Rollouts:
    def __init__(
        self, sampler: Sampler, chat: Chat, world: World | None, scorer: Scorer, notify: Callable[[str], None]
    ) -> None:
        self.sampler, self.scorer, self.notify = sampler, scorer, notify
        self.news = threading.Event()  # a score or a reply has come, or there may be room for new groups
        self.player: Player = Conversations(sampler, world, self.news.set) if world else SingleTurns(sampler, chat)
        self._groups: dict[Play, Pending] = {}
        self._failed_groups: int | None = 0  # None once anything has been scored
        self._reasons_shown: set[str] = set()

    def start(self, serial: int, prompt: Prompt, size: int, options: Options, seed: int) -> Pending:
        pending = Pending(
            serial, prompt, seed, [Play(prompt, seed_of(seed, member), options) for member in range(size)]
        )
        self._groups.update(dict.fromkeys(pending.plays, pending))
        self.player.begin(pending.plays)
        return pending

    def advance(self) -> bool:
        """One decoding step. Returns False if there was nothing to do but wait."""
        ended, worked = self.player.advance()
        for play in ended:
            pending = self._groups.pop(play)
            if not any(each in self._groups for each in pending.plays):
                outcomes = [each.outcome for each in pending.plays if each.outcome is not None]
                pending.grades = self.scorer.submit(
                    pending.prompt,
                    pending.episodes,
                    step=self.sampler.version,
                    seed=pending.seed % 2**32,
                    outcomes=outcomes,
                )
                for each in pending.plays:
                    each.outcome = None  # so that an environment is freed as soon as it is scored
                pending.grades.add_done_callback(lambda _: self.news.set())
        return worked

    def nap(self) -> None:
        self.news.wait(NAP_S)
        self.news.clear()

    def wait_for(self, pending: Pending, check: Callable[[], None]) -> Group:
        while not pending.done:
            check()
            if not self.advance():
                self.nap()
        return self.result(pending)

    def result(self, pending: Pending) -> Group:
        assert pending.grades is not None
        grades = pending.grades.result()
        reasons = [grade.reason for grade in grades if isinstance(grade, Failure)]
        if reasons and reasons[0] not in self._reasons_shown and len(self._reasons_shown) < MOST_FAILURE_NOTICES:
            self._reasons_shown.add(reasons[0])
            self.notify(f"Scoring failed, and the answer is left out: {reasons[0]}")
        if len(reasons) < len(grades):
            self._failed_groups = None
        elif self._failed_groups is not None:
            self._failed_groups += 1
            if self._failed_groups >= HOPELESS_GROUPS:
                raise scoring_error(reasons[0])
        return Group(pending.serial, pending.prompt, pending.episodes, grades)


def scoring_error(reason: str) -> RunError:
    return RunError(f"Scoring failed on every answer: {reason}. Fix the reward function and run the command again.")


def require_some_score(groups: list[Group]) -> None:
    grades = [grade for group in groups for grade in group.grades]
    if isinstance(grades[0], Failure) and all(isinstance(grade, Failure) for grade in grades):
        raise scoring_error(grades[0].reason)
