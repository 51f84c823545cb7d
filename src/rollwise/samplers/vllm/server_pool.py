"""Keeps the servers on the newest weights, through updates, failures and restarts."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Future

from rollwise.errors import RunError
from rollwise.models.weights import Weights
from rollwise.samplers.vllm.connection import UnavailableError
from rollwise.samplers.vllm.event_loop import EventLoopThread
from rollwise.samplers.vllm.launch.process import ServerProcess
from rollwise.samplers.vllm.logprob_check import ExpectedLogProbs, require_new_weights, require_processed_logprobs
from rollwise.samplers.vllm.server import VllmServer
from rollwise.samplers.vllm.weight_sync import VersionTag, WeightSnapshot, WeightStore

RETRY_S = 1.0
EXIT_WAIT_S = 1.0  # for the news that a started server has exited, once a call to it has failed
NOTICE_INTERVAL_S = 60.0  # between two notices of one server's failures


class ServerPool:
    """Only `wait` and `sleep` block on a server, so a hung server holds up neither the learner nor Ctrl-C."""

    def __init__(
        self,
        servers: list[VllmServer],
        event_loop: EventLoopThread,
        store: WeightStore,
        snapshot: WeightSnapshot,
        expected: ExpectedLogProbs,
        notify: Callable[[str], None],
        process: ServerProcess | None = None,
    ) -> None:
        self.process = process  # of the one server, if rollwise has started it
        self.servers, self.event_loop, self.store, self.notify = list(servers), event_loop, store, notify
        self.snapshot, self.expected = snapshot, expected
        self._assigned = dict.fromkeys(servers, snapshot)  # the snapshot that each holds or is loading
        self._syncing: dict[VllmServer, Future[None]] = {}
        self._unavailable: set[VllmServer] = set()
        self._quiet_until: dict[VllmServer, float] = {}
        self._unchecked: set[VllmServer] = set()
        self._updates = 0

    def publish(self, weights: Weights) -> None:
        self._delete_unused_snapshots()
        self.snapshot, self.expected = self.store.trained(weights.write), self.expected.after(weights)
        self._updates += 1
        # Check log-probs after updates 1, 2, 4, 8 and so on: early updates may be too small to reveal a fault.
        if self._updates.bit_count() == 1:
            self._unchecked.update(self.servers)

    def ready(self) -> list[VllmServer]:
        """The servers that hold the newest weights. Starts a weight sync on each of the others.

        Empty while any healthy server is loading, since the first to finish would otherwise get all the requests.
        """
        if self.process is not None:
            self.process.require_alive()
        for server in list(self.servers):
            if server in self._syncing and self._syncing[server].done():
                self._finish_sync(server)
        for server in self.servers:
            if server not in self._syncing and (
                self._assigned[server] is not self.snapshot or server in self._unavailable or server.asleep
            ):
                self._assigned[server] = self.snapshot
                self._syncing[server] = self.event_loop.start(
                    self._sync_with_retries(server, self.snapshot, self.expected)
                )
        if any(server not in self._unavailable for server in self._syncing):
            return []
        return [server for server in self.servers if server not in self._syncing]

    def wait(self) -> None:
        while not self.ready():
            time.sleep(0.02)

    def sleep(self) -> None:
        """Returns once the learner has the GPU. The next call of `ready` wakes the server."""
        for server in [server for server in self.servers if server.takes_turns]:
            if server in self._syncing:
                self.wait()
            try:
                self.event_loop.start(server.sleep()).result()
            except UnavailableError:
                if self.process is not None:
                    self.process.require_alive(EXIT_WAIT_S)
                raise

    def mark_unavailable(self, server: VllmServer, error: UnavailableError) -> None:
        if server in self.servers and server not in self._syncing:
            self._record_unavailable(server, error)

    def _record_unavailable(self, server: VllmServer, error: UnavailableError) -> None:
        should_notify = server not in self._unavailable and time.monotonic() > self._quiet_until.get(server, 0)
        self._unavailable.add(server)
        if should_notify:
            if self.process is not None:
                self.process.require_alive(EXIT_WAIT_S)
            self._quiet_until[server] = time.monotonic() + NOTICE_INTERVAL_S
            self.notify(f"{error} Trying again for up to {server.connection.timeout_s:g} s.")

    def _finish_sync(self, server: VllmServer) -> None:
        try:
            self._syncing.pop(server).result()
        except UnavailableError as error:
            if self.process is not None:
                raise
            if len(self.servers) == 1:
                raise RunError(f"{error} Start it again, and then run the same command.") from None
            self.servers.remove(server)
            self.notify(f"{error} Going on without it.")
        self._unavailable.discard(server)
        self._delete_unused_snapshots()

    def _delete_unused_snapshots(self) -> None:
        self.store.keep_only([self.snapshot, *(self._assigned[server] for server in self.servers)])

    async def _sync_with_retries(
        self, server: VllmServer, snapshot: WeightSnapshot, expected: ExpectedLogProbs
    ) -> None:
        """After the first failure, retries for up to `timeout_s`."""
        deadline = None
        while True:
            if server in self._unavailable:
                deadline = deadline or time.monotonic() + server.connection.timeout_s
                await asyncio.sleep(min(RETRY_S, server.connection.timeout_s / 4))
            try:
                return await self._sync(server, snapshot, expected)
            except UnavailableError as error:
                self._record_unavailable(server, error)
                if deadline and time.monotonic() > deadline:
                    raise

    async def _sync(self, server: VllmServer, snapshot: WeightSnapshot, expected: ExpectedLogProbs) -> None:
        await server.wake_up()
        tag = VersionTag.parse(await server.tag())
        if tag and tag.folder != snapshot.tag.folder:
            raise RunError(f"Another run has taken over the vLLM server at {server.url}. Give each run its own.")
        if tag is None:  # it was restarted, perhaps with other flags
            self._unchecked.add(server)
            await server.inspect()
        if tag == snapshot.tag and await server.adapters() == [snapshot.adapter_name] * bool(snapshot.adapter):
            await server.resume()
        else:
            await server.load_weights(snapshot)
        if server in self._unchecked:
            await require_processed_logprobs(server, snapshot)
            await require_new_weights(server, snapshot, expected)
            self._unchecked.discard(server)
