"""Starts the server, waits until it answers, and stops it."""

import asyncio
import secrets
import shutil
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from rollwise.errors import InputError, RunError
from rollwise.models.compute_config import DTYPES
from rollwise.models.memory_plan import GIB, usable_memory
from rollwise.models.stored_weights import stored_dtype
from rollwise.records.files import writing
from rollwise.records.writing import VLLM_LOG
from rollwise.samplers.vllm.connection import Connection, ServerError, UnavailableError
from rollwise.samplers.vllm.event_loop import EventLoopThread
from rollwise.samplers.vllm.launch.command import HOST, MIDDLEWARE, server_command, server_environment
from rollwise.samplers.vllm.launch.installation import Installation, find_installation
from rollwise.samplers.vllm.launch.placement import Workload, place
from rollwise.samplers.vllm.launch.process import ServerExitedError, ServerProcess
from rollwise.samplers.vllm.requirements import ServerRequirements
from rollwise.samplers.vllm.server import VllmServer
from rollwise.samplers.vllm.weight_sync import WeightStore

SHM = Path("/dev/shm")
SHM_FOR_VLLM = GIB // 2  # its workers' message queues
SNAPSHOTS_AT_ONCE = 3  # one being written, the newest, and one that the server may still be loading
POLL_S = 0.1
MIN_START_SILENCE_S = 600.0  # compiling writes nothing to the log for minutes


@dataclass(frozen=True)
class LaunchedServer:
    server: VllmServer
    process: ServerProcess
    store: WeightStore


@contextmanager
def launch_server(work: Workload, run_folder: Path | None, notify: Callable[[str], None]) -> Iterator[LaunchedServer]:
    """Call it before the learner is loaded, whose memory plan then counts what the server has taken."""
    config, installation = work.config, find_installation()
    placement = place(work, on_gpu=torch.cuda.device_count() > 0 and not installation.is_cpu_build)
    requirements = ServerRequirements(config.model, work.compute.dtype, work.longest, is_launched=True)
    default_parent = _shared_memory(work, notify)
    with ExitStack() as closers:
        store = WeightStore(config, default_parent)
        closers.callback(store.close, delete=True)
        scratch = Path(closers.enter_context(tempfile.TemporaryDirectory(prefix="vllm-", ignore_cleanup_errors=True)))
        port, key, log = _free_port(), secrets.token_urlsafe(32), (run_folder or scratch) / VLLM_LOG
        command = server_command(installation, requirements, placement, port, config.sampling.vllm_args)
        environment = server_environment(installation, requirements, placement, key, scratch)
        with writing(log):
            shutil.copy(MIDDLEWARE, scratch)
            process = ServerProcess(command, environment, log, [scratch, store.folder])
        closers.callback(process.stop)

        name = f"vLLM {installation.version}" if installation.version else "vLLM"
        notify(f"Starting {name} on {placement}, which can take minutes. Its log is {log}.")
        connection = Connection(f"http://{HOST}:{port}", config.sampling.timeout_s, key)
        server = VllmServer(connection, requirements, store.digest, placement.takes_turns)
        try:
            _wait_until_ready(server, process)
        except (ServerError, ServerExitedError) as error:
            advice = _start_advice(installation, bool(placement.gpus), config.sampling.vllm_args)
            raise InputError(
                f"sampling.engine=vllm: the server did not start. {error} Its log is {_kept(log, scratch)}. {advice}"
            ) from None
        try:
            yield LaunchedServer(server, process, store)
        except (ServerError, ServerExitedError) as error:
            raise RunError(f"{error} Its log is {_kept(log, scratch)}. The same command starts it again.") from None


def _wait_until_ready(server: VllmServer, process: ServerProcess) -> None:
    async def prepare() -> None:
        while True:
            try:
                await server.connection.call("GET", "/v1/models")
                break
            except UnavailableError:
                await asyncio.sleep(POLL_S)
        await server.inspect()
        await server.sleep()

    limit_s, size, since = max(server.connection.timeout_s, MIN_START_SILENCE_S), 0, time.monotonic()
    with closing(EventLoopThread()) as event_loop, process.log.open("rb") as log:
        prepared = event_loop.start(prepare())
        while not prepared.done():
            process.require_alive(POLL_S)
            if size != (size := log.seek(0, 2)):
                since = time.monotonic()
            elif time.monotonic() - since > limit_s:
                raise ServerError(f"vLLM has written nothing for {limit_s:g} s. To wait on, raise sampling.timeout_s.")
        prepared.result()


def _start_advice(installation: Installation, on_gpu: bool, extra: list[str]) -> str:
    if extra:
        return "Check sampling.vllm_args, or set sampling.engine=native."
    if not (on_gpu or installation.is_cpu_build):
        return (
            "torch sees no GPU, and vLLM's usual build needs one. Install its CPU build, or set sampling.engine=native."
        )
    return "Give it other flags with sampling.vllm_args, or set sampling.engine=native."


def _shared_memory(work: Workload, notify: Callable[[str], None]) -> Path | None:
    """The folder in memory that takes the weights, unless it is too small or the user has named another."""
    model = work.config.model
    stored = stored_dtype(model)  # also downloads the files, so that a bad model.name is refused here
    if work.config.sampling.weights_dir is not None:
        return None
    dtype, shape = DTYPES[work.compute.dtype], work.shape
    whole_model = work.weight_bytes + shape.vocab_size * shape.hidden_size * dtype.itemsize  # with a tied head
    needed = SNAPSHOTS_AT_ONCE * (shape.trained * dtype.itemsize if model.lora else whole_model)
    if model.lora and dtype == torch.bfloat16 != stored:  # the rounded base is sent once
        needed += whole_model
    try:
        tempfile.TemporaryFile(dir=SHM).close()
        room = min(shutil.disk_usage(SHM).free - SHM_FOR_VLLM, usable_memory("cpu") // 3)
    except OSError:
        room = 0
    if needed <= room:
        return SHM
    notify(
        f"Weights go to vLLM through the disk, as they need {needed / GIB:.2g} GiB of {SHM}, which can spare "
        f"{max(room, 0) / GIB:.2g} GiB. In Docker, raise --shm-size."
    )
    return None


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return int(probe.getsockname()[1])


def _kept(log: Path, scratch: Path) -> Path:
    """Without a run folder, the log outlives the server only if something went wrong."""
    if log.parent != scratch or not log.exists():
        return log
    with tempfile.NamedTemporaryFile(prefix="vllm-", suffix=".log", delete=False) as copy:
        copy.write(log.read_bytes())
    return Path(copy.name)
