"""Checks the servers and claims them for a run, and cleans up afterwards."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from rollwise.chat.template import Chat
from rollwise.config.schema import Config
from rollwise.errors import InputError, RunError
from rollwise.models import loading
from rollwise.models.compute_config import DTYPES
from rollwise.models.stored_weights import stored_dtype
from rollwise.models.weight_files import write_model
from rollwise.models.weights import Weights
from rollwise.samplers.vllm.connection import Connection, ServerError
from rollwise.samplers.vllm.event_loop import EventLoopThread
from rollwise.samplers.vllm.launch.launcher import LaunchedServer
from rollwise.samplers.vllm.logprob_check import (
    ExpectedLogProbs,
    require_processed_logprobs,
    require_same_model,
    sample_episodes,
)
from rollwise.samplers.vllm.requirements import ServerRequirements
from rollwise.samplers.vllm.server import VllmServer
from rollwise.samplers.vllm.server_pool import EXIT_WAIT_S, ServerPool
from rollwise.samplers.vllm.weight_sync import UNTRAINED, VersionTag, WeightStore, is_in_use

Result = TypeVar("Result")
CLEANUP_TIMEOUT_S = 2.0


@contextmanager
def open_server_pool(
    config: Config,
    chat: Chat,
    weights: Weights,
    requirements: ServerRequirements,
    notify: Callable[[str], None],
    launched: LaunchedServer | None,
) -> Iterator[ServerPool]:
    """`weights` must be those of model.name, before any checkpoint is loaded."""
    connections = [Connection(url, config.sampling.timeout_s) for url in config.sampling.urls]
    with ExitStack() as closers:
        if launched is not None:
            store, servers, process = launched.store, [launched.server], launched.process
        else:
            store, process = WeightStore(config), None
            servers = [VllmServer(connection, requirements, store.digest) for connection in connections]
            # Files that a server is still reading are left for the next run to delete.
            closers.callback(lambda: store.close(delete=not any(server.loading for server in servers)))
        closers.callback((event_loop := EventLoopThread()).close)
        try:
            changed = []
            if launched is None:
                changed = _run_all(event_loop, map(_holds_trained_weights, servers))
                closers.callback(lambda: _run_all(event_loop, (_clean_up(server, store) for server in servers)))
            source = requirements.source
            if not source.merged:
                send = any(changed) or _has_rounded_to_nearest(servers, requirements)
                snapshot = store.untrained(partial(_write_untrained, weights, requirements) if send else None)
                _run_all(event_loop, (server.load_weights(snapshot) for server in servers))
            if source.merged or source.continued:  # the servers were launched with the adapter's base
                snapshot = store.trained(weights.write)
                _run_all(event_loop, (server.load_weights(snapshot) for server in servers))
            _run_all(event_loop, (require_processed_logprobs(server, snapshot) for server in servers))
            episodes = _run_all(event_loop, (sample_episodes(server, snapshot, chat) for server in servers))
            vocab_size = loading.load_config(config.model).get_text_config().vocab_size
            gap = max(require_same_model(*pair, weights, vocab_size) for pair in zip(servers, episodes, strict=True))
            server_pool = ServerPool(
                servers, event_loop, store, snapshot, ExpectedLogProbs.of(episodes[0], weights, gap), notify, process
            )
            if config.model.lora:  # load the initial adapter, to find out early whether the server can
                server_pool.publish(weights)
                server_pool.wait()
        except ServerError as error:
            if process is not None:  # the launcher reports it, with the log
                process.require_alive(EXIT_WAIT_S)
                raise
            raise InputError(f"sampling.urls: {error} {requirements.launch_advice()}") from None
        where = servers[0].url if len(servers) == 1 else f"{len(servers)} servers"
        notify(f"Sampling with vLLM on {where}. Its log-probs are {gap:.1g} from the learner's on average.")
        for warning in dict.fromkeys(warning for server in servers for warning in requirements.warnings(server.info)):
            notify(warning)
        try:
            yield server_pool
        except ServerError as error:
            if process is not None:
                raise
            raise RunError(f"{error} {requirements.launch_advice()}") from None


def _run_all(event_loop: EventLoopThread, coroutines: Iterable[Coroutine[Any, Any, Result]]) -> list[Result]:
    return [future.result() for future in [event_loop.start(work) for work in coroutines]]


async def _holds_trained_weights(server: VllmServer) -> bool:
    """Whether an earlier run left trained weights on the server."""
    await server.inspect()
    if (tag := VersionTag.parse(await server.tag())) is None:
        return False
    if is_in_use(tag.folder):
        raise InputError(
            f"sampling.urls: another run, with its weights in {tag.folder}, is using the vLLM server at "
            f"{server.url}. Wait for it to end, or name another server."
        )
    if tag.base not in (UNTRAINED, server.digest):
        raise ServerError(f"The vLLM server at {server.url} holds weights from a run of another model.name.")
    return tag.base != UNTRAINED


def _has_rounded_to_nearest(servers: list[VllmServer], requirements: ServerRequirements) -> bool:
    """Whether a server has cast the model's files to bfloat16 itself, which erases small updates in them."""
    return (
        requirements.dtype == "bfloat16"
        and all(requirements.is_launched_with_model(server.info) for server in servers)  # never overwrite another
        and any(server.info.dtype in ("bfloat16", None) for server in servers)
        and stored_dtype(requirements.model) != DTYPES["bfloat16"]
    )


def _write_untrained(weights: Weights, requirements: ServerRequirements, folder: Path) -> None:
    """The model's own files may omit a tied LM head, and the server would then keep the trained one."""
    if requirements.source.continued:  # `weights` has the adapter merged in
        base = loading.mmap_weights(requirements.model, dtype := DTYPES[requirements.dtype])
        write_model(folder, base.named_parameters(remove_duplicate=False), base, dtype)
    elif requirements.model.lora:
        meta_model = loading.load_meta_model(requirements.model, loading.load_config(requirements.model))
        write_model(folder, weights.tensors(), meta_model, DTYPES[requirements.dtype])
    else:
        weights.write(folder)


async def _clean_up(server: VllmServer, store: WeightStore) -> None:
    with suppress(ServerError, TimeoutError):
        async with asyncio.timeout(CLEANUP_TIMEOUT_S):
            while server.loading:
                await asyncio.sleep(0.05)
            await server.unload_adapters(store.folder.name)
