"""The Sampler protocol over one or more vLLM servers."""

import random
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from queue import Empty, SimpleQueue

from rollwise.chat.template import Chat
from rollwise.config.schema import Config
from rollwise.episodes import Episode, TokenIds
from rollwise.errors import RunError
from rollwise.models.weights import Weights
from rollwise.samplers.protocol import Request, Sampler
from rollwise.samplers.sequence import Sequence
from rollwise.samplers.vllm.connection import ServerError, UnavailableError
from rollwise.samplers.vllm.generation import NOT_FINITE, GeneratedChunk
from rollwise.samplers.vllm.launch.launcher import LaunchedServer
from rollwise.samplers.vllm.requirements import ServerRequirements
from rollwise.samplers.vllm.router import Router
from rollwise.samplers.vllm.server import VllmServer
from rollwise.samplers.vllm.server_pool import ServerPool
from rollwise.samplers.vllm.startup import open_server_pool

REPLY_WAIT_S = 0.02
MAX_REQUEST_TOKENS = 4096  # bounds how long a request takes, and how much a failed one loses
ATTEMPTS = 4  # of one request, in a row


@dataclass
class _RequestState:
    request: Request
    sequence: Sequence
    server: VllmServer | None = None  # where it was last sent
    version: int = 0  # of the weights that it was last sent to
    failures: int = 0  # consecutive


class VllmSampler:
    def __init__(self, server_pool: ServerPool, chat: Chat, group_size: int) -> None:
        self.server_pool, self.chat, self.router = server_pool, chat, Router(server_pool.servers, group_size)
        self.version = 0
        self.queued: deque[_RequestState] = deque()
        self.sent: dict[Future[GeneratedChunk], _RequestState] = {}
        self.waiting: dict[Request, _RequestState] = {}  # between turns
        self._finished: SimpleQueue[Future[GeneratedChunk]] = SimpleQueue()
        self._warned_of_context = False

    @property
    def busy(self) -> bool:
        return bool(self.queued or self.sent)

    def submit(self, request: Request) -> None:
        self.queued.append(_RequestState(request, Sequence(self._within_context(request))))

    def resume(self, request: Request, tokens: TokenIds) -> None:
        state = self.waiting.pop(request)
        state.sequence.begin_turn(tokens, self.version)
        self.queued.appendleft(state)

    def release(self, request: Request) -> None:
        del self.waiting[request]

    def step(self) -> list[tuple[Request, Episode]]:
        ready, ended = self.server_pool.ready(), []
        while self.queued and (server := self._route(self.queued[0], ready)):
            self._send(self.queued.popleft(), server)
        with suppress(Empty):
            reply = self._finished.get(timeout=REPLY_WAIT_S)
            while True:
                state = self.sent.pop(reply)
                if (episode := self._receive(state, reply)) is None:
                    self.queued.appendleft(state)
                else:
                    ended.append((state.request, episode))
                    if state.request.is_multi_turn:
                        self.waiting[state.request] = state
                reply = self._finished.get_nowait()
        return ended

    def sleep(self) -> None:
        self.server_pool.sleep()

    def update(self, weights: Weights | None, version: int) -> None:
        if weights is not None:
            self.server_pool.publish(weights)
        self.version = version

    def _route(self, state: _RequestState, ready: list[VllmServer]) -> VllmServer | None:
        if state.failures:  # retry elsewhere: a server that fails every request always looks the least busy
            ready = [server for server in ready if server is not state.server] or ready
        return self.router.route(state.request.prompt_ids, state.server, ready)

    def _send(self, state: _RequestState, server: VllmServer) -> None:
        request, written = state.sequence.request, tuple(state.sequence.tokens)
        options = replace(
            request.options,
            max_new_tokens=max(1, min(request.options.max_new_tokens - len(written), MAX_REQUEST_TOKENS)),
        )
        seed = random.Random(f"{request.seed} {len(written)}").getrandbits(63)  # a new seed for each chunk
        work = server.sample(
            self.server_pool.snapshot, request.prompt_ids + written, options, self.chat.end_tokens, seed
        )
        state.server, state.version = server, self.version
        self.sent[reply := self.server_pool.event_loop.start(work)] = state
        reply.add_done_callback(self._finished.put)

    def _receive(self, state: _RequestState, reply: Future[GeneratedChunk]) -> Episode | None:
        """`Sequence` decides where a turn ends, as in the native sampler. The server's stop tokens only save work."""
        assert state.server is not None
        self.router.finish(state.server)
        try:
            chunk = reply.result()
        except UnavailableError as error:
            state.failures += 1
            if state.failures == ATTEMPTS:
                kind = RunError if self.server_pool.process is None else ServerError  # the launcher adds the log's path
                raise kind(f"{error} The same request has failed {ATTEMPTS} times: see the server's log.") from None
            self.server_pool.mark_unavailable(state.server, error)
            return None
        state.failures = 0
        greedy = state.request.options.distribution.temperature == 0
        for token, logprob in zip(chunk.tokens, chunk.logprobs, strict=True):
            if not logprob > NOT_FINITE:
                raise RunError(f"The logits at {state.server.url} are not finite. Lower optimizer.lr.")
            if episode := state.sequence.add(token, 0.0 if greedy else logprob, state.version, self.chat):
                return episode
        return None

    def _within_context(self, request: Request) -> Request:
        """The start-up check cannot foresee a probe's longer responses, or what an environment adds to a prompt."""
        max_model_len = min(server.info.max_model_len for server in self.server_pool.servers)
        if (room := max_model_len - len(request.prompt_ids)) >= request.options.max_new_tokens:
            return request
        if not self._warned_of_context:
            self._warned_of_context = True
            self.server_pool.notify(
                f"Answers are cut off early, at the server's --max-model-len of {max_model_len}. Raise it."
            )
        return replace(request, options=replace(request.options, max_new_tokens=room))


@contextmanager
def open_vllm(
    config: Config,
    chat: Chat,
    weights: Weights,
    dtype: str,
    longest: int,
    notify: Callable[[str], None],
    launched: LaunchedServer | None = None,
) -> Iterator[Sampler]:
    """Samples on the server that rollwise has `launched`, or else on those in sampling.urls."""
    requirements = launched.server.requirements if launched else ServerRequirements(config.model, dtype, longest)
    with open_server_pool(config, chat, weights, requirements, notify, launched) as server_pool:
        yield VllmSampler(server_pool, chat, max(config.sampling.group_size, config.eval.samples))
