"""Plays episodes through the sampler."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from rollwise.episodes import Episode, Prompt
from rollwise.errors import InputError
from rollwise.model.chat import Chat
from rollwise.sampling.protocol import Options, Request, Sampler
from rollwise.tasks.environments.session import Outcome


@dataclass(eq=False)
class Play:
    """An episode to make, and then what came of it."""

    prompt: Prompt
    seed: int
    options: Options
    episode: Episode | None = None
    outcome: Outcome | None = None


class Player(Protocol):
    def begin(self, group: Sequence[Play]) -> None:
        """Starts the episodes of one prompt."""

    def advance(self) -> tuple[list[Play], bool]:
        """Takes one decoding step. Returns the plays that ended, and whether there was anything to do."""


class SingleTurns:
    def __init__(self, sampler: Sampler, chat: Chat) -> None:
        self.sampler, self.chat = sampler, chat
        self.plays: dict[Request, Play] = {}

    def begin(self, group: Sequence[Play]) -> None:
        prompt = group[0].prompt
        if not (ids := self.chat.encode(prompt.content)):
            raise InputError(f"Row {prompt.row + 1} of {prompt.source} has a prompt of no tokens. Remove the row.")
        for play in group:
            self.plays[request := Request(ids, play.seed, play.options)] = play
            self.sampler.submit(request)

    def advance(self) -> tuple[list[Play], bool]:
        if not self.sampler.busy:
            return [], False
        ended = []
        for request, episode in self.sampler.step():
            ended.append(self.plays.pop(request))
            ended[-1].episode = episode
        return ended, True
