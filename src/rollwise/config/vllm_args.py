"""Reads and checks `sampling.vllm_args`, the further flags of the vLLM server that rollwise starts."""

import math
import re
from collections.abc import Iterator

from rollwise.config.schema import Config

_SHORT = {
    "q": "quantization",
    "tp": "tensor-parallel-size",
    "pp": "pipeline-parallel-size",
    "dp": "data-parallel-size",
    "n": "nnodes",
    "dpa": "data-parallel-address",
    "dpb": "data-parallel-backend",
    "sc": "speculative-config",
    "asc": "api-server-count",
    "device-memory-utilization": "gpu-memory-utilization",
}
_PARALLEL_SIZES = ("tensor-parallel-size", "pipeline-parallel-size", "data-parallel-size")
_REFUSED = {
    "The server is private to the run, on this machine's loopback. For another, set sampling.urls": (
        "host port uds api-key root-path ssl-keyfile ssl-certfile https grpc grpc-port headless nnodes "
        "api-server-count data-parallel-address data-parallel-backend"
    ),
    "It follows model.name and model.revision": (
        "model served-model-name revision code-revision tokenizer tokenizer-revision hf-config-path runner convert"
    ),
    "It follows model.dtype": "dtype",
    "It follows model.overrides": "hf-overrides",
    "It follows model.trust_remote_code": "trust-remote-code",
    "It follows model.lora": "enable-lora max-lora-rank lora-modules lora-target-modules",
    "rollwise chooses the GPUs, from those in CUDA_VISIBLE_DEVICES": "device-ids enable-sleep-mode",
    "The server would hold other weights than the learner": "quantization quantization-config load-format",
    "Training needs the model's own distribution, and the exact log-probs of sampled tokens": (
        "logprobs-mode max-logprobs generation-config override-generation-config logits-processors enable-scale-out "
        "speculative-config spec-method spec-model watermark watermark-config masked-token-ids skip-tokenizer-init "
        "tokens-only"
    ),
    "It would be written to the run folder. Set the variable HF_TOKEN": "hf-token",
    "A file's flags cannot be checked. List them here": "config",
}
_FLAG = re.compile(r"--?([A-Za-z][\w-]*)(?:\.[^=\s]*)?(?:=(.*))?", re.DOTALL)


def flag_names(args: list[str]) -> set[str]:
    """In their long form, with no dashes in front. `--no-x` counts as `x`."""
    return {name for name, _ in _flags(args)}


def gpus_wanted(args: list[str]) -> int:
    return math.prod(int(value) for name, value in dict(_flags(args)).items() if name in _PARALLEL_SIZES)


def vllm_args_faults(config: Config) -> Iterator[str]:
    sampling, key = config.sampling, "sampling.vllm_args"
    if not (args := sampling.vllm_args):
        return
    if sampling.engine != "vllm":
        yield f"{key} has no effect with the native sampler. Set sampling.engine=vllm, or {key}=null."
    elif sampling.urls:
        yield f"{key} has no effect on the servers in sampling.urls. Launch them with these flags, and set {key}=null."
    if not _FLAG.fullmatch(args[0]) or any(re.match(r"-[\w.-]+\s", word) for word in args):
        yield f"{key} takes one flag in each item, as in [--enforce-eager, --max-num-seqs=64]."
    for name, value in _flags(args):
        if name in _PARALLEL_SIZES and not re.fullmatch(r"[1-9][0-9]{0,3}", value):
            yield f"{key}: --{name} needs a number of GPUs, as in --{name}=2."
        elif name == "distributed-executor-backend" and value not in ("mp", "uni"):
            yield f"{key}: --{name} must be mp or uni, or the workers could outlive the run."
        elif reason := _why_refused(name):
            yield f"{key} cannot have --{name}. {reason}."


def _flags(args: list[str]) -> Iterator[tuple[str, str]]:
    """Each flag's name, and the text that follows it."""
    for word, following in zip(args, [*args[1:], ""], strict=False):
        if match := _FLAG.fullmatch(word):
            name = match[1].replace("_", "-").removeprefix("no-")
            yield _SHORT.get(name, name), following if match[2] is None else match[2]


def _why_refused(name: str) -> str | None:
    """vLLM also takes the start of a flag for the whole."""
    starts = (reason for reason, names in _REFUSED.items() if any(each.startswith(name) for each in names.split()))
    return next((reason for reason, names in _REFUSED.items() if name in names.split()), next(starts, None))
