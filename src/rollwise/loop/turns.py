"""Decides at each prompt's turn whether it is sampled, from how its earlier groups came out."""

from collections.abc import Mapping
from dataclasses import dataclass

from rollwise.algorithm.revisiting import Streak, chance_of_sampling, streak_after
from rollwise.algorithm.selection import Selection
from rollwise.config.schema import Config
from rollwise.loop.rollouts import seed_of
from rollwise.tasks.data.prompts import PromptSet


@dataclass(frozen=True)
class Turn:
    """One place in the run's order of prompts."""

    serial: int
    index: int  # of its prompt
    source: str
    streak: Streak | None  # as it stood at the draw
    chance: float
    sampled: bool
    again: bool  # it passed the filter before and found no room, so it is no fair sample of the prompts


class Turns:
    """Streaks change only as a step ends, so a step that is taken again after a restart skips the same turns."""

    def __init__(self, prompts: PromptSet, config: Config, streaks: Mapping[int, Streak]) -> None:
        self.prompts, self.config = prompts, config
        self.skips = config.batch.revisit_flat < 1
        self.streaks = dict(streaks) if self.skips else {}

    def draw(self, serial: int, version: int, again: bool) -> Turn:
        seed = self.config.run.seed
        index = self.prompts.index_at(serial, seed)
        streak = self.streaks.get(index)
        chance = 1.0 if again else chance_of_sampling(streak, self.config.batch.revisit_flat)
        sampled = seed_of(seed, "revisit", serial, version) < chance * 2**64
        return Turn(serial, index, self.prompts.source_of(index), streak, chance, sampled, again)

    def remember(self, turn: Turn, selection: Selection) -> None:
        if self.skips and (streak := streak_after(self.streaks.pop(turn.index, None), selection, self.config)):
            self.streaks[turn.index] = streak

    def caveat(self) -> str | None:
        """Why the setting may save nothing in this run."""
        steps, batch, unseen = self.config.run.steps, self.config.batch, self.prompts.turns_before_repeat
        if not self.skips or steps * batch.groups > unseen:
            return None
        effect = "has no effect" if steps * batch.tries <= unseen else "may have no effect"
        return (
            f"batch.revisit_flat {effect}: prompts come round again only after {unseen:,} groups, and "
            f"run.steps={steps} samples {steps * batch.groups:,} to {steps * batch.tries:,}."
        )
