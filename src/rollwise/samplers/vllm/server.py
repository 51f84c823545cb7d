"""One vLLM server: sampling from it, loading weights into it, and putting it to sleep."""

import asyncio
from pathlib import Path

import torch

from rollwise.episodes import TokenIds
from rollwise.records.writing import SAMPLER_WEIGHTS
from rollwise.samplers.protocol import SamplingParams
from rollwise.samplers.vllm.connection import Connection, ServerError, UnavailableError
from rollwise.samplers.vllm.generation import GenerateClient, GeneratedChunk
from rollwise.samplers.vllm.requirements import ServerInfo, ServerRequirements, fetch_server_info
from rollwise.samplers.vllm.weight_sync import VersionTag, WeightSnapshot

POLL_S = 0.25
CACHE_RESET_ATTEMPTS = 20
RESTORE_ATTEMPTS = 16  # enough for a tensor-parallel size of 16
SHARED_FOLDER_ADVICE = " It must see that folder at the same path: set sampling.weights_dir to one that it shares."


class VllmServer:
    info: ServerInfo

    def __init__(
        self, connection: Connection, requirements: ServerRequirements, digest: str, takes_turns: bool = False
    ) -> None:
        self.connection, self.url, self.requirements, self.digest = connection, connection.url, requirements, digest
        self.takes_turns, self.asleep = takes_turns, False  # with the learner, on one GPU
        self._folder_advice = "" if requirements.is_launched else SHARED_FOLDER_ADVICE
        self.loading = False  # whether it may be reading a snapshot's files
        self._pausing = False  # whether this run is aborting the requests in flight
        self._in_flight = 0

    async def inspect(self) -> None:
        self.info = await fetch_server_info(self.connection)
        self.requirements.require(self.url, self.info)

    async def tag(self) -> str:
        return await self.connection.read("GET", "/weight_info", lambda reply: str(reply["weight_version"]))

    def client(self, snapshot: WeightSnapshot) -> GenerateClient:
        return GenerateClient(self.connection, snapshot.adapter_name)

    async def sample(
        self, snapshot: WeightSnapshot, ids: TokenIds, options: SamplingParams, end_tokens: frozenset[int], seed: int
    ) -> GeneratedChunk:
        self._in_flight += 1
        try:
            sample = self.client(snapshot).sample
            chunk = await sample(ids, options, end_tokens, seed if self.info.supports_seeds else None)
        except ServerError as error:
            if error.status == 503 and self._pausing:  # since vLLM 0.33, a paused server rejects new requests
                return GeneratedChunk([], [], frozenset())
            if error.status == 404 and snapshot.adapter:
                raise UnavailableError(f"The vLLM server at {self.url} has lost its adapter.") from None
            raise
        finally:
            self._in_flight -= 1
        if not chunk.tokens and not self._pausing:
            raise UnavailableError(f"The vLLM server at {self.url} aborted a request. Is another program pausing it?")
        if chunk.tags - {str(snapshot.tag)}:
            raise UnavailableError(f"The vLLM server at {self.url} no longer holds this run's weights.")
        return chunk

    async def load_weights(self, snapshot: WeightSnapshot) -> None:
        """Pauses first. Requests in flight return the tokens that they have, so none spans two weight versions."""
        await self.wake_up()
        await self._pause()
        await self.unload_adapters()
        self.loading = True
        if snapshot.model:
            await self._set_tag(VersionTag(self.digest, "loading", snapshot.tag.folder))  # in case of a crash
            await self._load_model(snapshot.model)
        if snapshot.adapter:
            await self._load_adapter(snapshot)
        self.loading = False
        await self._reset_prefix_cache()
        await self._set_tag(snapshot.tag)
        await self.resume()

    async def sleep(self) -> None:
        """Frees the GPU. Level 1 keeps the weights in main memory: an update need not hold all of them."""
        if self.takes_turns and not self.asleep:
            await self._pause()
            self.asleep = True
            await self._post("/sleep?level=1")

    async def wake_up(self) -> None:
        if self.asleep:
            torch.cuda.empty_cache()  # the learner's allocator still holds what training has freed
            await self._post("/wake_up")
            self.asleep = False

    async def resume(self) -> None:
        await self._post("/resume")

    async def adapters(self, prefix: str = SAMPLER_WEIGHTS) -> list[str]:
        """The adapters that rollwise has loaded. The server may have others."""
        names = await self.connection.read(
            "GET", "/v1/models", lambda reply: [str(card["id"]) for card in reply["data"] if card["parent"]]
        )
        return [name for name in names if name.startswith(prefix)]

    async def unload_adapters(self, prefix: str = SAMPLER_WEIGHTS) -> None:
        for name in await self.adapters(prefix):
            await self._post("/v1/unload_lora_adapter", {"lora_name": name})

    async def _pause(self) -> None:
        """Returns once no request is in flight. Each request's own time-out bounds the wait."""
        self._pausing = True
        try:
            await self._post("/pause?mode=abort")
            while self._in_flight:  # vLLM 0.32 queues a request that arrives during a pause, so abort again
                await asyncio.sleep(0.02)
                await self._post("/pause?mode=abort")
        finally:
            self._pausing = False

    async def _load_model(self, folder: Path) -> None:
        try:
            await self._reload_weights(str(folder))
        except ServerError as error:
            if error.status != 500:
                raise
            restored = await self._restore_original_weights()
            self.loading = False
            raise ServerError(
                f"{error} It could not load the weights in {folder}.{self._folder_advice}"
                + ("" if restored else " The server is left paused, with no usable weights: restart it.")
            ) from None

    async def _restore_original_weights(self) -> bool:
        """A failed reload leaves the server with no weights, and its next request would crash it.

        vLLM reports the first worker's failure, and leaves the other workers' replies queued. Each later call then
        fails on one of those, so the restore needs an attempt for each worker. With pipeline parallelism, decoding
        would read the leftover replies too, and only a restart helps.
        """
        for _ in range(0 if self.info.pipeline_parallel else RESTORE_ATTEMPTS):
            try:
                await self._reload_weights(self.info.source)
                await self.resume()
            except ServerError as error:
                if error.status != 500:
                    break
            else:
                return True
        return False

    async def _reload_weights(self, source: str) -> None:
        await self._post("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": source}})

    async def _load_adapter(self, snapshot: WeightSnapshot) -> None:
        body = {"lora_name": snapshot.adapter_name, "lora_path": str(snapshot.adapter)}
        try:
            await self._post("/v1/load_lora_adapter", body)
        except ServerError as error:
            if error.status not in (400, 404, 500):
                raise
            self.loading = False
            await self.resume()
            raise ServerError(
                f"{error} It could not load the adapter in {snapshot.adapter}.{self._folder_advice}"
            ) from None

    async def _reset_prefix_cache(self) -> None:
        path = "/reset_prefix_cache?reset_external=true"
        for _ in range(CACHE_RESET_ATTEMPTS):
            if await self.connection.read("POST", path, lambda reply: bool(reply["success"])):
                return
            await asyncio.sleep(POLL_S)
        raise ServerError(f"The vLLM server at {self.url} will not clear the prefix cache that old weights made.")

    async def _set_tag(self, tag: VersionTag) -> None:
        await self._post("/update_weight_version", {"new_version": str(tag)})

    async def _post(self, path: str, body: object = None) -> None:
        await self.connection.call("POST", path, body)
