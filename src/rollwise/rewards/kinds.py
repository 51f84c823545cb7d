"""What passes between the scorer and a reward function."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import compress
from typing import Any

from rollwise.episodes import Episode, Failure, Message, Prompt
from rollwise.images import TextPrompt, as_text

TRL_ARGUMENTS = frozenset({"prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric"})
VERL_ARGUMENTS = frozenset({"data_source", "solution_str", "ground_truth", "extra_info"})

Value = float | Failure | None  # None: the function does not apply


class Style(Enum):
    """A reward function's calling convention."""

    BUILT_IN = auto()  # takes the RewardRequest
    TRL = auto()  # takes lists, once for the group
    VERL = auto()  # takes one completion at a time


@dataclass(frozen=True)
class Function:
    """How a reward function is called and weighted."""

    name: str  # short and unique, for the metrics
    style: Style
    weight: float
    shaping: bool
    args: Mapping[str, Any]
    named: frozenset[str] = frozenset()  # the names of its parameters
    takes_kwargs: bool = False  # it has **kwargs
    range: tuple[float, float] | None = None  # its worst and its best value, if they are known
    monitor: bool = False

    @property
    def in_score(self) -> bool:
        return not (self.shaping or self.monitor)


@dataclass(frozen=True)
class TrainerState:
    """The part of transformers' TrainerState that has a meaning here."""

    global_step: int
    max_steps: int
    is_world_process_zero: bool = True
    is_local_process_zero: bool = True


@dataclass(frozen=True)
class RewardRequest:
    """One group to score. Each list has an entry for each episode."""

    prompt: Prompt
    texts: list[str]
    completions: list[str | list[Message]]
    token_ids: list[list[int]]
    state: TrainerState
    seed: int
    timeout_s: float
    prompts: list[str | list[Message]]  # each with what its environment's `reset` added
    environment_rewards: list[Value]
    environments: list[Any] | bytes | None = None  # pickled, on their way to a worker
    reasoning_opened: Sequence[bool] = ()  # for each episode, whether the prompt or the template opened its reasoning

    @property
    def question(self) -> str:
        content = as_text(self.prompt.content)
        if isinstance(content, str):
            return content
        return next((str(turn.get("content")) for turn in reversed(content) if turn.get("role") == "user"), "")


@dataclass
class RewardResult:
    """What one function returned for one episode."""

    value: Value
    keys: dict[str, float] = field(default_factory=dict)  # the numbers in a returned dict
    logged: dict[str, float] = field(default_factory=dict)  # from log_metric and log_extra
    extras: dict[str, str] = field(default_factory=dict)  # what log_extra was given that is not a number


def completion_of(prompt: Prompt, episode: Episode) -> str | list[Message]:
    """Of an agent's episode, which may be a tree, it is the last reply."""
    if episode.messages and not episode.is_agents:
        return list(episode.messages)
    return (
        episode.text
        if isinstance(prompt.content, str | TextPrompt)
        else [{"role": "assistant", "content": episode.text}]
    )


def completion_ids(episode: Episode) -> list[int]:
    if episode.is_agents:
        return [token for branch in episode.branches for token in compress(branch.token_ids, branch.sampled)]
    return list(episode.token_ids)
