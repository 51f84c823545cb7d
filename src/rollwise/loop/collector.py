"""Fills batches with groups that pass the filter, no further ahead of the learner than staleness allows."""

import math
from collections import deque
from dataclasses import dataclass, field, replace

from rollwise.algorithm.selection import Selection, select
from rollwise.config.schema import Config
from rollwise.episodes import Fate, Group
from rollwise.learning.checkpoints import Position
from rollwise.loop.prompt_queue import PromptQueue
from rollwise.loop.rollouts import Pending, Rollouts, require_some_score, seed_of, training_options
from rollwise.loop.turns import Turn, Turns
from rollwise.tasks.data.prompts import PromptSet

MEMORY = 0.7  # how much of the past steps' keep rate carries over to the next


@dataclass
class Batch:
    """All that was generated for one step, trained on or not."""

    step: int
    selections: list[Selection] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)  # one for each selection
    skipped: list[Turn] = field(default_factory=list)

    def count(self, *fates: Fate) -> int:
        return sum(selection.fate in fates for selection in self.selections)

    @property
    def tried(self) -> int:
        return len(self.selections) - self.count(Fate.STALE)


class Collector:
    """Groups are admitted in the order they were issued, so a long answer is never overtaken by short ones."""

    def __init__(self, rollouts: Rollouts, prompts: PromptSet, config: Config, position: Position) -> None:
        self.rollouts, self.prompts, self.config = rollouts, prompts, config
        self.queue = PromptQueue(position.next_serial, position.unsettled)
        self.recent_kept, self.recent_tried = position.recent_kept, position.recent_tried
        self.turns = Turns(prompts, config, position.flat_streaks)
        self._first_unmeasured = self._first_undrawn = position.first_unmeasured
        self.pending: deque[tuple[Pending, list[Turn]]] = deque()  # with the turns skipped before it, and its own
        self.filling = Batch(position.step + 1)
        self.ready: deque[Batch] = deque()
        self.in_waves = config.run.max_staleness == 0
        if caveat := self.turns.caveat():
            rollouts.notify(caveat)

    def work(self) -> bool:
        """Does a little. Returns False if all that is left is to wait."""
        while self.pending and self.pending[0][0].done and self.filling.step <= self.config.run.steps:
            pending, turns = self.pending.popleft()
            self._admit(self.rollouts.result(pending), turns)
        # In waves, what shares a decoding step never depends on how quickly scores come, so a run repeats exactly.
        if not (self.in_waves and self.pending):
            for _ in range(self._wanted() - len(self.pending)):
                self._issue()
        return self.filling.step <= self.config.run.steps and self.rollouts.advance()

    def settle(self, batch: Batch, unreached: frozenset[int]) -> Batch:
        """Ends a step. Groups that the learner did not reach have their prompts queued again."""
        for serial in unreached:
            self.queue.put_back(serial)
        batch = replace(
            batch, selections=[s.as_stale() if s.group.serial in unreached else s for s in batch.selections]
        )
        for turn, selection in zip(batch.turns, batch.selections, strict=True):
            self.turns.remember(turn, selection)
            if selection.fate is not Fate.STALE:
                self.queue.settle(turn.serial)
        for turn in batch.skipped:
            self.queue.settle(turn.serial)
        self._first_unmeasured = max(self._first_unmeasured, *(turn.serial + 1 for turn in batch.turns))
        self.recent_kept = MEMORY * self.recent_kept + batch.count(Fate.TRAINED, Fate.STALE)
        self.recent_tried = MEMORY * self.recent_tried + len(batch.selections)
        return batch

    def position(self, step: int, empty_steps: int) -> Position:
        return Position(
            step=step,
            next_serial=self.queue.next_serial,
            unsettled=sorted(self.queue.unsettled),
            recent_kept=self.recent_kept,
            recent_tried=self.recent_tried,
            empty_steps=empty_steps,
            first_unmeasured=self._first_unmeasured,
            flat_streaks=self.turns.streaks,
        )

    def _wanted(self) -> int:
        """How many groups should be on their way: those that today's weights can still be trained on in time."""
        run, settings, batch = self.config.run, self.config.batch, self.filling
        open_steps = min(self.rollouts.sampler.version + run.max_staleness + 1, run.steps) - batch.step + 1
        missing = open_steps * settings.groups - batch.count(Fate.TRAINED)
        kept = self.recent_kept + batch.count(Fate.TRAINED, Fate.STALE)
        keep_rate = (kept + 1) / (self.recent_tried + len(batch.selections) + 1)
        return min(math.floor(missing / keep_rate + 0.5), open_steps * settings.tries - batch.tried)

    def _issue(self) -> None:
        sampling, version = self.config.sampling, self.rollouts.sampler.version
        turns: list[Turn] = []
        while not (turns and turns[-1].sampled):
            serial = self.queue.take()
            turns.append(self.turns.draw(serial, version, again=serial < self._first_undrawn))
            self._first_undrawn = max(self._first_undrawn, serial + 1)
        prompt = self.prompts[turns[-1].index]
        # With the version, a prompt that was queued again draws afresh.
        seed = seed_of(self.config.run.seed, serial, version)
        pending = self.rollouts.start(serial, prompt, sampling.group_size, training_options(sampling), seed)
        self.pending.append((pending, turns))

    def _admit(self, group: Group, turns: list[Turn]) -> None:
        batch, settings = self.filling, self.config.batch
        selection = select(group, self.config)
        too_old = batch.step - 1 - group.oldest_version > self.config.run.max_staleness
        if selection.fate is Fate.TRAINED and (too_old or batch.count(Fate.TRAINED) == settings.groups):
            selection = selection.as_stale()
            self.queue.put_back(group.serial)
        batch.selections.append(selection)
        batch.turns.append(turns[-1])
        batch.skipped += turns[:-1]

        complete = batch.count(Fate.TRAINED) == settings.groups or batch.tried >= settings.tries
        if complete and not (self.in_waves and self.pending):  # the rest of a wave can serve no later step
            require_some_score([selection.group for selection in batch.selections])
            self.ready.append(batch)
            self.filling = Batch(batch.step + 1)
