"""A teacher on a vLLM server. It is only read from, so any server will do, with no special flags."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import wait
from itertools import compress
from typing import Any

import tenacity

from rollwise.episodes import Sample
from rollwise.errors import InputError, RunError
from rollwise.samplers.vllm.connection import Connection, Result, ServerError, UnavailableError
from rollwise.samplers.vllm.event_loop import EventLoopThread

MAX_IN_FLIGHT = 64
MAX_RETRY_PAUSE_S = 5.0
POLL_S = 0.05
IDS_PER_COMPARISON = 16384


class VllmTeacher:
    def __init__(self, url: str, timeout_s: float) -> None:
        self.connection, self._thread = Connection(url, timeout_s), EventLoopThread()
        self.name, self.context = "", 0

    def close(self) -> None:
        self._thread.close()

    def connect(self, tokenizer: Any) -> None:
        """Refuses a server that does not answer, or that reads the student's ids as other text."""
        try:
            self._wait_for(self._inspect(tokenizer), lambda: None)
        except ServerError as error:
            raise InputError(f"teacher.url: {error}") from None

    def logprobs(self, samples: Sequence[Sample], check: Callable[[], None]) -> list[tuple[float, ...]]:
        try:
            return self._wait_for(self._score_all(samples), check)
        except ServerError as error:
            raise RunError(f"teacher.url: {error} Once it works, the same command goes on from here.") from None

    def _wait_for(self, coroutine: Coroutine[Any, Any, Result], check: Callable[[], None]) -> Result:
        future = self._thread.start(coroutine)
        try:
            while wait([future], POLL_S).not_done:
                check()
            return future.result()
        finally:
            future.cancel()

    async def _inspect(self, tokenizer: Any) -> None:
        def first_model(reply: Any) -> tuple[str, int]:
            return str(reply["data"][0]["id"]), int(reply["data"][0]["max_model_len"])

        self.name, max_model_len = await self.connection.read("GET", "/v1/models", first_model)
        self.context = max_model_len - 1  # a request must have room to sample a token
        ids = sorted(tokenizer.get_vocab().values())
        for start in range(0, len(ids), IDS_PER_COMPARISON):
            chunk = ids[start : start + IDS_PER_COMPARISON]
            body = {"model": self.name, "tokens": chunk}
            theirs = await self.connection.read("POST", "/detokenize", lambda reply: str(reply["prompt"]), body)
            # Versions of transformers differ in the spaces that they put between tokens.
            if theirs.replace(" ", "") != tokenizer.decode(chunk).replace(" ", ""):
                raise InputError(
                    f"teacher.url: the server's model, {self.name[:200]}, has another vocabulary than the student. The "
                    "teacher scores the student's own token ids, so serve a model with the same tokenizer."
                )

    async def _score_all(self, samples: Sequence[Sample]) -> list[tuple[float, ...]]:
        room = asyncio.Semaphore(MAX_IN_FLIGHT)

        @tenacity.retry(
            retry=tenacity.retry_if_exception_type(UnavailableError),
            wait=tenacity.wait_exponential(0.1, max=MAX_RETRY_PAUSE_S),
            stop=tenacity.stop_after_delay(self.connection.timeout_s),
            reraise=True,
        )
        async def retrying(sample: Sample) -> tuple[float, ...]:
            return await self._score(sample)

        async def in_turn(sample: Sample) -> tuple[float, ...]:
            async with room:
                return await retrying(sample)

        tasks = [asyncio.ensure_future(in_turn(sample)) for sample in samples]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _score(self, sample: Sample) -> tuple[float, ...]:
        def parse(reply: Any) -> tuple[float, ...]:
            positions = zip(reply["choices"][0]["prompt_logprobs"], sample.token_ids, strict=True)
            return tuple(float(listed[str(token)]["logprob"]) for listed, token in compress(positions, sample.mask))

        body = {"model": self.name, "prompt": sample.token_ids, "max_tokens": 1, "prompt_logprobs": 0}
        return await self.connection.read("POST", "/v1/completions", parse, body)
