"""The names and shapes of what a run folder holds. A new field needs a default; other changes, a new FORMAT."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from rollwise.episodes import Message

FORMAT = 1

Row = dict[str, float]  # one line of metrics.jsonl; a metric with no value is absent


class Header(TypedDict):
    format: int
    versions: dict[str, str]  # of rollwise and its main libraries
    data: str  # a fingerprint of the training prompts
    code: str  # a fingerprint of the reward functions, tools and environment
    plugins: NotRequired[str]  # the same for the user's loss, advantage estimator, group filter and callbacks
    code_values: NotRequired[dict[str, str]]  # a digest of each global, field and helper that `code` reads
    plugin_values: NotRequired[dict[str, str]]  # the same for `plugins`
    began: str  # the date that chat templates are given, however long the run lasts
    compared_from: int  # evaluations before this step had other settings, so they do not count for the best checkpoint
    earlier_best: NotRequired[list[int]]  # the steps that were the best under those settings; their checkpoints stay
    model_step: NotRequired[int | None]  # the step that model/ holds, if the run has not trained since
    starting_weights: NotRequired[dict[str, str]]  # fingerprints of model.name's `base` and `adapter`
    teacher_weights: NotRequired[str | None]  # the fingerprint of a teacher.name other than self
    images: NotRequired[bool]  # the training prompts have some
    plan: dict[str, Any]  # what was chosen for the machine: device, dtype, kernels and sizes


class GradeRecord(TypedDict):
    """What the reward functions made of one episode."""

    score: NotRequired[float]  # absent if scoring failed, or if no function counts in the score
    right: NotRequired[bool | None]  # every function in the score gave its best value; None if not known
    parts: NotRequired[dict[str, float]]  # each reward function's own value, monitors' too
    error: NotRequired[str]  # in place of a score
    monitor_errors: NotRequired[dict[str, str]]  # why a monitor has no value, by its name
    extras: NotRequired[dict[str, str]]  # text from `log_extra`, by column
    turn_rewards: NotRequired[list[float]]  # if the environment or the agent gave one for each turn


class EpisodeRecord(GradeRecord):
    text: str
    length: int  # sampled tokens
    stop: str  # a Stop
    versions: list[int]  # the weight versions of its oldest and newest token
    fate: str  # a Fate
    reward: NotRequired[float]  # if it was trained on
    advantage: NotRequired[float]  # the mean over its tokens
    turn_advantages: NotRequired[list[float]]  # with `turn_rewards`, the mean over each turn's tokens
    calls: NotRequired[int]  # with an agent, the replies that it got from the model
    branches: NotRequired[int]  # and the branches that they form
    teacher_kl: NotRequired[float]  # the KL to the teacher, as the mean over its tokens


class GroupRecord(TypedDict):
    """One line of rollouts/step-N.jsonl."""

    step: int
    serial: int
    source: str
    row: int
    prompt: str | list[Message]  # with `<image>` in the place of each image
    thumbnails: NotRequired[list[str]]  # of its first images, as data: URIs
    answer: NotRequired[str]
    fate: str
    episodes: list[EpisodeRecord]


class ExploitRecord(TypedDict):
    """An entry of `exploits` in audit.json: an answer that knows nothing, and is paid."""

    kind: str  # docs/audit.md lists them
    text: str  # as it was written for the row at `where`
    where: str
    function: str  # the one that pays most for it
    reward: float  # these three are means over `rows` rows, with shaping
    guess_reward: float | None  # None if the answer is itself a wrong guess
    reference_reward: float
    rows: int
    rows_paid: int


class AuditRecord(TypedDict):
    """What the doctor reads of audit.json."""

    verdict: str
    findings: list[dict[str, Any]]
    exploits: list[ExploitRecord]


NO_AUDIT = AuditRecord(verdict="unchecked", findings=[], exploits=[])


@dataclass(frozen=True)
class RunPaths:
    root: Path

    @property
    def config(self) -> Path:
        return self.root / "config.yaml"

    @property
    def metrics(self) -> Path:
        return self.root / "metrics.jsonl"

    @property
    def rollouts(self) -> Path:
        return self.root / "rollouts"

    @property
    def checkpoints(self) -> Path:
        return self.root / "checkpoints"

    @property
    def model(self) -> Path:
        return self.root / "model"

    @property
    def adapter(self) -> Path:
        return self.root / "adapter"

    @property
    def audit(self) -> Path:
        return self.root / "audit.json"

    @property
    def report(self) -> Path:
        return self.root / "report.html"

    def rollouts_of(self, step: int) -> Path:
        return self.rollouts / f"step-{step}.jsonl"

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step}"
