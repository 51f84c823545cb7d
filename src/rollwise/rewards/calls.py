"""Calls one reward function on one group in TRL's or verl's convention, and checks what it returns."""

import asyncio
import contextlib
import copy
import inspect
import math
import pickle
import random
import statistics
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from itertools import groupby, islice
from typing import Any

from rollwise.episodes import Failure, Message
from rollwise.errors import RunError
from rollwise.images import for_user_code
from rollwise.rewards.kinds import Function, RewardRequest, RewardResult, Style, Value
from rollwise.user_code.forks import forks_exit
from rollwise.user_code.tracebacks import describe, printable

MAX_EXTRA_COLUMNS, MAX_EXTRA_CHARS = 16, 2000  # of the text that one function logs for one answer
_MAX_COLUMN_CHARS = 100
_SIGNAL_OFF_MAIN_THREAD = "ValueError: signal only works in main thread"


class _ContractError(Exception):
    """The function cannot be used as it is, whatever the completions are, so the run must stop."""


@contextlib.contextmanager
def seeded(function: Function, seed: int) -> Iterator[None]:
    """Seeds the global random generators for a user's function, and restores their state afterwards."""
    if function.style is Style.BUILT_IN:
        yield
        return
    import numpy as np

    states = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


class RewardCaller:
    """Keeps one event loop for all its calls, because async clients are bound to the loop that first used them."""

    def __init__(self) -> None:
        self._asyncio = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._awaiting: asyncio.Future[Any] | None = None

    def call(
        self, function: Function, target: Callable[..., Any], request: RewardRequest
    ) -> list[RewardResult] | RunError:
        """One result for each episode, or the error to stop the run with if the function breaks its contract."""
        try:
            try:
                with forks_exit():
                    if function.style is Style.TRL:
                        return self._call_trl(function, target, request)
                    if function.style is Style.VERL:
                        return self._call_verl(function, target, request)
                    return [RewardResult(value) for value in self._awaited(target(request))]
            except _ContractError:
                raise
            except BaseException as error:  # sys.exit() in a reward is a failure like any other
                failure = _raised(function, error)
                return [RewardResult(failure) for _ in request.texts]
        except _ContractError as error:
            return RunError(f"The reward function {function.name} {error}")

    def cancel(self) -> None:
        """Cancels the async call in progress, if there is one. Safe from any thread."""
        if (awaiting := self._awaiting) is not None:
            with contextlib.suppress(RuntimeError):  # the loop has just been closed
                awaiting.get_loop().call_soon_threadsafe(awaiting.cancel)

    def close(self) -> None:
        self._asyncio.close()

    def _call_trl(self, function: Function, target: Callable[..., Any], request: RewardRequest) -> list[RewardResult]:
        count = len(request.texts)
        metrics: dict[str, list[Any]] = {}
        extras: dict[str, list[Any]] = {}
        lists = {name: [value] * count for name, value in request.prompt.columns.items()} | {
            "prompts": request.prompts,
            "completions": request.completions,
            "completion_ids": request.token_ids,
        }
        offered: dict[str, Any] = {
            "trainer_state": request.state,
            "log_metric": lambda name, value: metrics.setdefault(str(name), []).append(value),
            "log_extra": lambda column, values: extras.setdefault(str(column), []).extend(values),
        }
        if (environments := request.environments) is not None:
            offered["environments"] = pickle.loads(environments) if isinstance(environments, bytes) else environments
        # Copies, so that a function that edits its arguments changes nothing for the others.
        arguments = {name: list(map(_own_copy, values)) for name, values in _accepted(function, lists).items()}
        with forks_exit():
            returned = target(**arguments | _accepted(function, offered) | {**function.args})
        values = _one_for_each(self._awaited(returned), count)
        means = {name: statistics.fmean(kept) for name, logged in metrics.items() if (kept := _finite(logged))}
        results = [RewardResult(_checked(function, value), logged=dict(means)) for value in values]
        for column, logged in extras.items():
            for result, value in zip(results, logged if len(logged) == count else [], strict=False):
                result.logged.update((column, number) for number in _finite([value]))
                if value is not None and _number(value) is None and len(result.extras) < MAX_EXTRA_COLUMNS:
                    result.extras[column[:_MAX_COLUMN_CHARS]] = _bounded(str(value))
        return results

    def _call_verl(self, function: Function, target: Callable[..., Any], request: RewardRequest) -> list[RewardResult]:
        prompt, columns = request.prompt, request.prompt.columns
        reward_model = columns.get("reward_model")
        nested = reward_model if isinstance(reward_model, Mapping) else {}
        truths = (nested.get("ground_truth"), columns.get("ground_truth"), prompt.answer)
        row = {name: for_user_code(value) for name, value in columns.items() if name in function.named} | {
            "data_source": columns.get("data_source") or prompt.source,
            "ground_truth": next((truth for truth in truths if truth is not None), None),
        }
        returned: list[Any] = []
        for text, completion in zip(request.texts, request.completions, strict=True):
            row["extra_info"] = _with_num_turns(columns.get("extra_info") or {}, completion)
            arguments = copy.deepcopy(_accepted(function, row)) | {"solution_str": text, **function.args}
            try:
                with forks_exit():
                    returned.append(target(**arguments))
            except (Exception, SystemExit) as error:
                returned.append(error)
        return [_verl_result(function, value) for value in self._gathered(returned)]

    def _awaited(self, returned: Any) -> Any:
        (value,) = self._gathered([returned])
        if isinstance(value, BaseException):
            raise value
        return value

    def _gathered(self, returned: list[Any]) -> list[Any]:
        """Awaits the awaitable items concurrently. One that raises is replaced by its exception."""
        if not any(map(inspect.isawaitable, returned)):
            return returned

        async def outcome(value: Any) -> Any:
            try:
                with forks_exit():
                    return await value if inspect.isawaitable(value) else value
            except (SystemExit, KeyboardInterrupt) as error:  # asyncio would stop the loop, with the others unfinished
                return error

        async def gather() -> list[Any]:
            self._awaiting = asyncio.gather(*map(outcome, returned), return_exceptions=True)
            return await self._awaiting

        return self._asyncio.get_loop().run_until_complete(gather())


def _own_copy(value: Any) -> Any:
    return for_user_code(copy.deepcopy(value))


def _accepted(function: Function, offered: Mapping[str, Any]) -> dict[str, Any]:
    """The offered arguments that the function has parameters for."""
    return {name: value for name, value in offered.items() if function.takes_kwargs or name in function.named}


def _with_num_turns(extra_info: Any, completion: str | list[Message]) -> Any:
    """As verl counts: the prompt, each turn of the model, and each set of replies between the model's turns."""
    if not isinstance(extra_info, Mapping) or extra_info.get("num_turns") is not None:
        return extra_info
    by_model = [True] if isinstance(completion, str) else [each["role"] == "assistant" for each in completion]
    return {**extra_info, "num_turns": 1 + len(list(groupby(by_model)))}


def _raised(function: Function, error: BaseException) -> Failure:
    in_trainer = threading.current_thread() is not threading.main_thread()
    # The whole traceback is searched, because math-verify raises an error of its own from Python's.
    if in_trainer and _SIGNAL_OFF_MAIN_THREAD in "".join(traceback.format_exception(error)):
        raise _ContractError(
            "sets a signal handler, as math-verify does for its time limits. Python allows that only on the main "
            "thread, and reward.isolate=false runs rewards on another. Set reward.isolate=true, or turn the signals "
            "off (in math-verify, parsing_timeout=None and timeout_seconds=None)."
        )
    cause = ", by a call of sys.exit()" if isinstance(error, SystemExit) else ""
    return Failure(f"{function.name} raised {describe(error)}{cause}")


def _one_for_each(returned: Any, count: int) -> list[Any]:
    returned = returned.tolist() if hasattr(returned, "tolist") else returned
    if isinstance(returned, Iterable) and not isinstance(returned, str | bytes | Mapping | set):
        values = list(returned if isinstance(returned, Sized) else islice(returned, count + 1))  # it may be endless
        if len(values) == count:
            return values
        what = f"{len(values)} value{'s' * (len(values) != 1)}"
        if len(values) > count and not isinstance(returned, Sized):
            what += " or more"
    else:
        what = f"1 value ({_shown(returned)}, not a list)"
    raise _ContractError(f"returned {what} for {count} completions. Return a list with a number or None for each.")


def _verl_result(function: Function, returned: Any) -> RewardResult:
    if isinstance(returned, BaseException):
        return RewardResult(_raised(function, returned))
    if not isinstance(returned, Mapping):
        return RewardResult(_checked(function, returned))
    if "score" not in returned:
        raise _ContractError(f"returned a dict with the keys {_shown(list(returned))}. It needs the key 'score'.")
    keys = {str(key): number for key, value in returned.items() if (number := _number(value)) is not None}
    return RewardResult(_checked(function, returned["score"]), keys)


def _checked(function: Function, value: Any) -> Value:
    if value is None:
        return None
    number = _number(value)
    if number is None:
        raise _ContractError(f"returned {_shown(value)} for a completion. Return a number or None for each.")
    return number if math.isfinite(number) else Failure(f"{function.name} returned {number}")


def _number(value: Any) -> float | None:
    try:
        return float(value) if hasattr(value, "__float__") and not isinstance(value, str) else None
    except OverflowError:
        return math.inf
    except (TypeError, ValueError, RuntimeError):  # an array of several numbers
        return None


def _finite(values: Sequence[Any]) -> list[float]:
    return [number for number in map(_number, values) if number is not None and math.isfinite(number)]


def _bounded(text: str) -> str:
    return text if len(text) <= MAX_EXTRA_CHARS else f"{text[:MAX_EXTRA_CHARS]} [… {len(text):,} characters in all]"


def _shown(value: Any) -> str:
    return printable(repr(value)[:80])
