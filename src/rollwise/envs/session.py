"""The environment's side of one episode: its instance and its tools."""

import asyncio
import copy
import inspect
import json
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from rollwise.envs.background import call_cancellable
from rollwise.envs.environment import Environment
from rollwise.envs.servers.tools import ServerDownError, ServerError
from rollwise.episodes import EnvResult, Failure, Message, Prompt
from rollwise.images import for_user_code
from rollwise.sandbox.process import SandboxError
from rollwise.user_code.tracebacks import describe, nearest

_USER_ERRORS = (Exception, SystemExit, asyncio.CancelledError)


class Session:
    """`reset`, `step` and `close` may block, and must run in a `BackgroundCall`.

    A tool's exception is shown to the model. One from the factory, `reset`, `on_message` or `get_reward` fails the
    episode. Any text that they return is cut to `max_chars`.
    """

    def __init__(self, environment: Environment, prompt: Prompt, max_chars: int) -> None:
        self.environment, self.row, self.max_chars = environment, prompt, max_chars
        content = prompt.content
        self._messages: list[Message] = (
            [{"role": "user", "content": content}] if isinstance(content, str) else [*content]
        )
        self.instance: Any = None
        self.observation = ""  # what `reset` returned
        self.failure: Failure | None = None

    @property
    def prompt(self) -> list[Message]:
        """The row's prompt, with the observation added to its last message."""
        if not self.observation:
            return self._messages
        *earlier, last = self._messages
        return [*earlier, last | {"content": f"{last['content']}{self.observation}"}]

    def reset(self) -> None:
        if self.environment.factory is None:
            return
        self.instance = self._call_or_fail("making the environment", self.environment.factory)
        if self.failure:
            return
        row = copy.deepcopy({**self.row.columns, "prompt": self.row.content})
        parameters = inspect.signature(self.instance.reset).parameters
        if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            row = {name: value for name, value in row.items() if name in parameters}
        row = {name: for_user_code(value) for name, value in row.items()}
        if (observation := self._call_or_fail("reset", lambda: self.instance.reset(**row))) is not None:
            self.observation = self._text(observation).encode(errors="replace").decode()

    def step(self, message: Message) -> list[Message]:
        """The replies to the model's turn. An empty list ends the episode."""
        if calls := message.get("tool_calls"):
            try:
                return [self._call_tool(call["function"]) for call in calls]
            except (SandboxError, ServerError) as error:  # not the model's doing, so the model must not see it
                self.failure = Failure(str(error))
                return []
        if hasattr(self.instance, "on_message"):
            reply = self._call_or_fail("on_message", lambda: self.instance.on_message(message.get("content") or ""))
            if reply is not None:
                return [{"role": "user", "content": self._text(reply)}]
        return []

    def close(self) -> EnvResult:
        if self.failure:
            return EnvResult(self.prompt, self.instance, replace(self.failure, in_rollout=True), broke_early=True)
        reward = None
        if hasattr(self.instance, "get_reward"):
            reward = self._call_or_fail("get_reward", lambda: self.instance.get_reward(), _as_reward)
        return EnvResult(self.prompt, self.instance, self.failure or reward)

    def _call_tool(self, function: dict[str, Any]) -> Message:
        name, tools = str(function.get("name")), self.environment.tools_of(self.instance)
        try:
            if "error" in function:
                raise ValueError(function["error"])
            if name not in tools:
                raise ValueError(f"There is no tool {name}.{nearest(name, tools)}")
            arguments = copy.deepcopy(function.get("arguments") or {})
            content = self._text(call_cancellable(lambda: tools[name](**arguments)))
        except (SandboxError, ServerError, ServerDownError):
            raise
        except _USER_ERRORS as error:
            content = json.dumps({"error": self._text(error) or type(error).__name__})
        return {"role": "tool", "name": name, "content": content}

    def _call_or_fail(
        self, what: str, function: Callable[[], Any], convert: Callable[[Any], Any] = lambda value: value
    ) -> Any:
        try:
            return convert(call_cancellable(function))
        except _USER_ERRORS as error:
            self.failure = Failure(f"{what} raised {describe(error)}")
            return None

    def _text(self, value: Any) -> str:
        return str(value)[: self.max_chars]


def start_session(environment: Environment, prompt: Prompt, max_chars: int) -> Session:
    return (environment.session or Session)(environment, prompt, max_chars)


def _as_reward(value: Any) -> float | tuple[float, ...] | None:
    """A number, a list with one for each turn, or None."""
    if hasattr(value, "tolist"):  # an array that holds one number, as a reward model's output does, is that number
        value = value.item() if math.prod(getattr(value, "shape", (0,))) == 1 else value.tolist()
    if isinstance(value, list | tuple):
        return tuple(map(_finite, value))
    return None if value is None else _finite(value)


def _finite(value: Any) -> float:
    if not math.isfinite(value):
        raise ValueError(f"it returned {value}")
    return float(value)
