"""The types that pass from the data, through the sampler and the scorer, to the learner."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from itertools import accumulate, compress, islice, pairwise
from statistics import fmean
from typing import Any, NamedTuple

Message = dict[str, Any]
TokenIds = tuple[int, ...]

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")  # where a message may hold its reasoning


@dataclass(frozen=True)
class Prompt:
    """One row of the data."""

    content: str | list[Message]
    columns: Mapping[str, Any] = field(default_factory=dict)  # every other column, by its own name
    answer: Any = None  # the reference answer, for the built-in rewards
    source: str = "data"
    row: int = 0  # counted from 0 within the source


@dataclass(frozen=True)
class Demonstration:
    """One row of supervised data: a prompt, and what the assistant should say after it."""

    messages: list[Message]  # the prompt's too
    trained_turns: list[int]  # indexes into `messages`
    text_prompt: str | None = None  # the prompt, if it is a string and not a chat
    tools: list[dict[str, Any]] = field(default_factory=list)  # JSON schemas


class Stop(StrEnum):
    """Why an episode ended."""

    EOS = "eos"
    STRING = "stop_string"
    LENGTH = "length"
    TURNS = "turns"
    TIME = "time"  # its tools or its environment took too long

    @property
    def cut_off(self) -> bool:
        return self not in (Stop.EOS, Stop.STRING)


@dataclass(frozen=True)
class Episode:
    """One sampled completion. `logprobs`, `versions` and `sampled` have one entry per token.

    An agent's episode is a tree. These fields then hold its first branch, though `stop` and `text` are the whole
    episode's. Each sampled token is `sampled` in one branch, and is part of the context in any that fork after it.
    """

    prompt_ids: tuple[int, ...]
    token_ids: tuple[int, ...]
    logprobs: tuple[float, ...]  # under the distribution that each token was sampled from
    versions: tuple[int, ...]  # the version of the weights that sampled each token
    sampled: tuple[bool, ...]  # False for tokens that the model did not write, such as a tool's reply
    stop: Stop
    text: str  # of the model's last turn; `rollwise.reasoning` splits it into reasoning and answer
    messages: tuple[Message, ...] = ()  # with tools or an environment, every message after the prompt
    observation: str = ""  # what its environment's `reset` added to the prompt
    reasoning_opened: bool = False  # the prompt or the template opened the reasoning of the last turn
    other_branches: tuple["Episode", ...] = ()
    token_calls: tuple[int, ...] = ()  # with an agent, the index of the call that sampled each token, over all branches
    routes: bytes = b""  # with a mixture of experts, a 16-bit hash of each layer's experts for each sampled token

    def __post_init__(self) -> None:
        if not self.prompt_ids or not any(self.sampled):
            raise ValueError("an episode needs a prompt and at least one sampled token")
        if not len(self.token_ids) == len(self.logprobs) == len(self.versions) == len(self.sampled):
            raise ValueError("an episode needs a log-prob and a weight version for every token")

    @property
    def length(self) -> int:
        """The number of tokens that the model wrote, in all branches."""
        return sum(self.sampled) + sum(branch.length for branch in self.other_branches)

    @property
    def is_agents(self) -> bool:
        return bool(self.token_calls)

    @property
    def branches(self) -> tuple["Episode", ...]:
        """Each on its own. Whatever has one entry for each sampled token follows their order."""
        if not self.other_branches:
            return (self,)
        return (replace(self, other_branches=(), token_calls=()), *self.other_branches)

    @property
    def token_turns(self) -> tuple[int, ...]:
        """The index of each sampled token's turn. An agent's turns are its calls, in the order that it made them."""
        starts = (now and not before for before, now in pairwise((False, *self.sampled)))
        return self.token_calls or tuple(count - 1 for count in compress(accumulate(starts), self.sampled))

    @property
    def turn_count(self) -> int:
        return 1 if all(self.sampled) and not self.token_calls else max(self.token_turns) + 1

    @property
    def oldest_version(self) -> int:
        return min(branch.versions[0] for branch in (self, *self.other_branches))

    @property
    def newest_version(self) -> int:
        return max(branch.versions[-1] for branch in (self, *self.other_branches))


@dataclass(frozen=True)
class Score:
    """The task score: what the reward functions other than shaping returned. The group filter sees only this."""

    total: float  # the weighted sum of the functions that are not shaping
    right: bool | None  # every function gave its best value; None until the step ends, or if that is not known
    parts: Mapping[str, float] = field(default_factory=dict)  # unweighted, by function name or returned key


@dataclass(frozen=True)
class Grade:
    """A score, together with what the shaping functions add to the reward."""

    score: Score
    shaping: float = 0.0  # the weighted sum of the shaping functions
    notes: Mapping[str, float] = field(default_factory=dict)  # their unweighted values, and logged metrics
    weights: Mapping[str, float] = field(default_factory=dict)  # the weight of each function that gave a value
    monitored: Mapping[str, float] = field(default_factory=dict)  # the monitors' figures, which training must not read
    monitor_errors: Mapping[str, str] = field(default_factory=dict)  # why a monitor gave no value, by its name
    extras: Mapping[str, str] = field(default_factory=dict)  # text from `log_extra`, by column
    turn_rewards: tuple[float, ...] = ()  # if the `environment` reward gave one for each turn; unweighted

    @property
    def figures(self) -> dict[str, float]:
        """Every number that the functions gave, for metrics and records."""
        return {**self.notes, **self.score.parts, **self.monitored}


@dataclass(frozen=True)
class Failure:
    """Scoring failed. A failure has no number, so it cannot be mistaken for a zero."""

    reason: str
    extras: Mapping[str, str] = field(default_factory=dict, compare=False)  # as in `Grade`
    in_rollout: bool = field(default=False, compare=False)  # so scoring the episode again would not help


@dataclass(frozen=True)
class EnvResult:
    """What the scorer needs from an episode's environment, or from its agent."""

    prompt: str | list[Message]  # with what `reset` added
    environment: Any
    reward: float | tuple[float, ...] | Failure | None  # a tuple has one for each turn; a Failure if it broke
    broke_early: bool = False  # it broke before `get_reward`, so the episode itself is incomplete
    error_after_cut_off: str | None = None  # why an agent gave no result, once its episode had reached a limit


@dataclass(frozen=True)
class Group:
    """The episodes of one prompt, each with its grade."""

    serial: int  # the prompt's index in the order in which the run draws prompts
    prompt: Prompt
    episodes: tuple[Episode, ...]
    grades: tuple[Grade | Failure, ...]

    @property
    def oldest_version(self) -> int:
        return min(episode.oldest_version for episode in self.episodes)


class SampleBranch(NamedTuple):
    token_ids: TokenIds
    mask: tuple[bool, ...]


@dataclass(frozen=True)
class Sample:
    """One sequence for the learner, from any batch source.

    A tree is one sequence too. `token_ids` and `mask` are then its first branch, and its trained tokens are those of
    all its branches, in order.
    """

    token_ids: TokenIds  # the prompt's too
    mask: tuple[bool, ...]  # True for the tokens to train on
    advantages: tuple[float, ...]  # one for each trained token
    sampler_logprobs: tuple[float, ...] | None  # one for each too; None for fixed text, as in SFT
    group: int  # the group's serial; its samples share their prompt's forward pass, and are in one minibatch
    member: int  # its index in that group
    teacher_logprobs: tuple[float, ...] | None = None  # one for each trained token, in distillation
    other_branches: tuple[SampleBranch, ...] = ()
    sampler_routes: bytes = b""  # as `Episode.routes`, over all branches

    def __post_init__(self) -> None:
        if any(len(mask) != len(ids) or not any(mask) or mask[0] for ids, mask in self.branches):
            raise ValueError("a sample needs a mask over its tokens, with a prompt and at least one trained token")
        trained = sum(sum(branch.mask) for branch in self.branches)
        if not trained == len(self.advantages) == len(self.sampler_logprobs or self.advantages):
            raise ValueError("a sample needs an advantage, and a log-prob if it has any, for each trained token")

    @classmethod
    def of(cls, episode: Episode, advantages: Sequence[float] | float, group: int, member: int) -> "Sample":
        """With one number, every sampled token has that advantage."""
        first, *others = (
            SampleBranch(branch.prompt_ids + branch.token_ids, (False,) * len(branch.prompt_ids) + branch.sampled)
            for branch in episode.branches
        )
        return cls(
            first.token_ids,
            first.mask,
            tuple(advantages) if isinstance(advantages, Sequence) else (advantages,) * episode.length,
            tuple(value for branch in episode.branches for value in compress(branch.logprobs, branch.sampled)),
            group,
            member,
            other_branches=tuple(others),
            sampler_routes=b"".join(branch.routes for branch in episode.branches),
        )

    @property
    def branches(self) -> tuple[SampleBranch, ...]:
        return (SampleBranch(self.token_ids, self.mask), *self.other_branches)

    def by_branch(self) -> list["Sample"]:
        """A sample for each branch, to find log-probs with. It has no log-probs of its own."""
        advantages = iter(self.advantages)
        return [
            Sample(ids, mask, tuple(islice(advantages, sum(mask))), None, self.group, self.member)
            for ids, mask in self.branches
        ]

    @property
    def length(self) -> int:
        """The number of trained tokens."""
        return len(self.advantages)

    @property
    def prompt_ids(self) -> TokenIds:
        return self.token_ids[: self.mask.index(True)]

    @property
    def mean_advantage(self) -> float:
        return self.advantages[0] if len(set(self.advantages)) == 1 else fmean(self.advantages)


def by_group(samples: Sequence[Sample]) -> list[list[Sample]]:
    groups: dict[int, list[Sample]] = {}
    for sample in samples:
        groups.setdefault(sample.group, []).append(sample)
    return list(groups.values())


class Fate(StrEnum):
    """Whether a generated group or episode was trained on, or why it was not."""

    TRAINED = "trained"
    FLAT = "flat"  # the scores did not differ, or a user's group filter rejected the group
    CUT_OFF = "cut_off"
    FAILED = "failed"  # scoring failed
    STALE = "stale"  # passed the filter, but was too old or found no room in a batch; its prompt is queued again
