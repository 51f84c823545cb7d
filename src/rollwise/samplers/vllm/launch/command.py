"""The started server's flags and environment variables."""

import os
import sys
from pathlib import Path

import torch

from rollwise.config.vllm_args import flag_names
from rollwise.samplers.vllm.connection import KEY_VARIABLE
from rollwise.samplers.vllm.launch.installation import Installation
from rollwise.samplers.vllm.launch.placement import BLOCK_SIZE_ON_CPU, MAX_NUM_SEQS_ON_CPU, Placement
from rollwise.samplers.vllm.requirements import ServerRequirements

HOST = "127.0.0.1"
MIDDLEWARE = Path(__file__).with_name("require_key.py")


def server_command(
    installation: Installation, requirements: ServerRequirements, placement: Placement, port: int, extra: list[str]
) -> list[str]:
    """`extra` is sampling.vllm_args, which replaces the defaults but not the required flags."""
    given = flag_names(extra)
    defaults = [flag for flag in _default_flags(placement) if not flag_names([flag]) & given]
    required = ["--host", HOST, "--port", str(port), "--middleware", f"{MIDDLEWARE.stem}.RequireKey"]
    required += requirements.flags(on_cpu=not placement.gpus)
    source = requirements.source
    if source.tokenizer != source.weights:  # the server detokenises to find stop strings
        required += ["--tokenizer", source.tokenizer.name, "--tokenizer-revision", source.tokenizer.revision or "main"]
    if placement.takes_turns and placement.gpus:
        required += ["--enable-sleep-mode"]
    return [*installation.command, source.weights.name, *defaults, *extra, *required]


def _default_flags(placement: Placement) -> list[str]:
    flags = [f"--max-model-len={placement.max_model_len}", "--language-model-only", "--disable-uvicorn-access-log"]
    if placement.gpus:
        return [*flags, f"--gpu-memory-utilization={placement.gpu_share}"]
    return [
        *flags,
        f"--kv-cache-memory-bytes={placement.cache_bytes}",
        f"--max-num-seqs={MAX_NUM_SEQS_ON_CPU}",
        f"--block-size={BLOCK_SIZE_ON_CPU}",  # short prompts never fill a default block, so none would be shared
        "--enforce-eager",  # compiling takes minutes
        "--no-enable-chunked-prefill",  # with it, a seeded request crashes the server
    ]


def server_environment(
    installation: Installation, requirements: ServerRequirements, placement: Placement, key: str, scratch: Path
) -> dict[str, str]:
    """`scratch` holds the middleware, and takes the server's sockets and temporary files."""
    required = requirements.variables() | {
        KEY_VARIABLE: key,
        "VLLM_USE_RUST_FRONTEND": "0",  # it would not run the middleware
        "VLLM_HOST_IP": HOST,
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "TMPDIR": str(scratch),
        "VLLM_RPC_BASE_PATH": str(scratch),
        "PYTHONUNBUFFERED": "1",
        "PYTHONPATH": _in_front(scratch, "PYTHONPATH"),
        "PATH": _in_front(installation.prefix / "bin", "PATH"),  # it builds kernels with its own ninja
    }
    if sys.platform == "linux":
        required |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    if placement.gpus:
        return dict(os.environ) | required | {"CUDA_VISIBLE_DEVICES": _visible_devices(placement.gpus)}
    return _cpu_defaults(installation) | dict(os.environ) | required


def _cpu_defaults(installation: Installation) -> dict[str, str]:
    variables = {
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # it shares its cores with the learner
        "OMP_NUM_THREADS": str(torch.get_num_threads()),
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # a separate worker would need 400 MB of /dev/shm
    }
    if installation.is_cpu_build:
        variables["VLLM_TARGET_DEVICE"] = "cpu"
        if (openmp := installation.prefix / "lib" / "libiomp5.so").is_file():
            variables["LD_PRELOAD"] = str(openmp)
    return variables


def _in_front(folder: Path, variable: str) -> str:
    return os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))


def _visible_devices(gpus: tuple[int, ...]) -> str:
    """torch numbers the GPUs that this process's own CUDA_VISIBLE_DEVICES lists."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return ",".join(listed.split(",")[index].strip() if listed else str(index) for index in gpus)
