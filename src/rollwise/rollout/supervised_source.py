"""The batch source of supervised training: rows of the data, whose completions are trained on as they are."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from statistics import fmean

from rollwise.chat.demonstrations import DemonstrationEncoder, MaskedTokens
from rollwise.config.schema import Config
from rollwise.data.prompts import PromptSet
from rollwise.episodes import Fate, Prompt, Sample, Stop
from rollwise.errors import InputError
from rollwise.images import as_text
from rollwise.learner.checkpoints import Position
from rollwise.models.weights import Weights
from rollwise.records.format import EpisodeRecord, GroupRecord
from rollwise.rollout.group_records import with_thumbnails
from rollwise.rollout.prompt_sampler import PromptQueue
from rollwise.rollout.protocol import StepRecord


def encode_row(rows: PromptSet, index: int, encoder: DemonstrationEncoder) -> list[MaskedTokens]:
    try:
        return encoder.encode(rows.demonstration(index))
    except InputError as error:
        raise InputError(f"{rows.where(index)}: {error}") from None


def samples_of(sequences: Sequence[MaskedTokens], group: int) -> list[Sample]:
    """One row's samples. They are one group, so they share their common prefix, and a minibatch."""
    return [
        Sample(tuple(each.token_ids), tuple(each.mask), (1.0,) * sum(each.mask), None, group, member)
        for member, each in enumerate(sequences)
    ]


@dataclass(frozen=True)
class _DrawnRow:
    serial: int
    prompt: Prompt
    sequences: list[MaskedTokens]

    @property
    def length(self) -> int:
        return sum(sum(each.mask) for each in self.sequences)


class SupervisedSource:
    def __init__(self, rows: PromptSet, encoder: DemonstrationEncoder, config: Config, position: Position) -> None:
        self.rows, self.encoder, self.config = rows, encoder, config
        self.queue = PromptQueue(position.next_serial, position.unsettled)
        self.version = position.step  # of the learner's weights
        self._batch: list[_DrawnRow] = []

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        pass

    def next_batch(self, check: Callable[[], None]) -> list[Sample]:
        check()
        self._batch = [self._draw(self.queue.take()) for _ in range(self.config.batch.groups)]
        return [sample for row in self._batch for sample in samples_of(row.sequences, row.serial)]

    def update_weights(self, weights: Weights | None, version: int) -> None:
        self.version = version  # an evaluation that samples fetches the weights itself

    def end_step(self, unreached: frozenset[int]) -> StepRecord:
        for row in self._batch:
            (self.queue.put_back if row.serial in unreached else self.queue.finish)(row.serial)
        trained = [row for row in self._batch if row.serial not in unreached]
        lengths = [row.length for row in trained] or [0]
        metrics = {"tokens/trained": sum(lengths), "length/mean": fmean(lengths), "length/max": max(lengths)}
        return StepRecord(metrics, list(map(self._record, trained)))

    def paused(self) -> AbstractContextManager[object]:
        return nullcontext()

    def position(self, step: int, empty_steps: int) -> Position:
        return Position(step=step, next_serial=self.queue.next_serial, unsettled=sorted(self.queue.unsettled))

    def _draw(self, serial: int) -> _DrawnRow:
        index = self.rows.index_at(serial, self.config.run.seed)
        return _DrawnRow(serial, self.rows[index], encode_row(self.rows, index, self.encoder))

    def _record(self, row: _DrawnRow) -> GroupRecord:
        text = "\n[assistant] ".join(turn for each in row.sequences for turn in each.turns)
        versions = [self.version - 1] * 2
        episode = EpisodeRecord(text=text, length=row.length, stop=Stop.EOS, versions=versions, fate=Fate.TRAINED)
        record = GroupRecord(
            step=self.version,
            serial=row.serial,
            source=row.prompt.source,
            row=row.prompt.row,
            prompt=as_text(row.prompt.content),
            fate=Fate.TRAINED,
            episodes=[episode],
        )
        return with_thumbnails(record, row.prompt)
