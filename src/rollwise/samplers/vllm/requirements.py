"""What a run requires of a server's launch flags, and the command that launches a suitable server."""

import json
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from rollwise.config.schema import ModelSettings
from rollwise.models import saved_adapter
from rollwise.models.loading import resolved_overrides
from rollwise.models.sources import ModelSource, find_source
from rollwise.samplers.vllm.connection import Connection, ServerError

LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # the values that --max-lora-rank accepts


@dataclass(frozen=True)
class ServerInfo:
    """A server's settings. The defaults are used when /server_info fails."""

    source: str  # the name or folder of its model
    max_model_len: int
    dtype: str | None = None
    max_num_seqs: int = 256  # over all data-parallel ranks
    max_lora_rank: int = LORA_RANKS[-1]
    supports_seeds: bool = True  # on a CPU, a seeded request with chunked prefill crashes it
    on_cpu: bool = False
    pipeline_parallel: bool = False
    hf_overrides: object = None


async def fetch_server_info(connection: Connection) -> ServerInfo:
    source, max_model_len = await connection.read("GET", "/v1/models", _first_model)

    def with_settings(reply: Any) -> ServerInfo:
        settings = reply["vllm_config"]
        scheduler, parallel = settings["scheduler_config"], settings["parallel_config"]
        on_cpu = settings["device_config"]["device"] == "cpu"
        return ServerInfo(
            source,
            max_model_len,
            settings["model_config"]["dtype"].removeprefix("torch."),
            scheduler["max_num_seqs"] * parallel["data_parallel_size"],
            settings["lora_config"]["max_lora_rank"] if settings["lora_config"] else 0,
            not (on_cpu and scheduler["enable_chunked_prefill"]),
            on_cpu,
            parallel.get("pipeline_parallel_size", 1) > 1,
            settings["model_config"].get("hf_overrides"),
        )

    try:
        return await connection.read("GET", "/server_info?config_format=json", with_settings)
    except ServerError:  # the route also runs pip and other programs to describe the machine, which can fail
        return ServerInfo(source, max_model_len)


def _first_model(reply: Any) -> tuple[str, int]:
    return str(reply["data"][0]["root"]), int(reply["data"][0]["max_model_len"])


@dataclass(frozen=True)
class ServerRequirements:
    model: ModelSettings
    dtype: str
    max_model_len: int
    is_launched: bool = False  # rollwise has started the server

    @cached_property
    def hf_overrides(self) -> dict[str, Any]:
        """vLLM replaces a mapping where model.overrides merges into it, so it must be given the merged values."""
        return resolved_overrides(self.model)

    @cached_property
    def source(self) -> ModelSource:
        return find_source(self.model)

    @cached_property
    def lora_rank(self) -> int:
        """0 without LoRA. An adapter that goes on training has its own rank."""
        if self.source.continued:
            return int(saved_adapter.read_config(self.source.continued).r)
        return self.model.lora.rank if self.model.lora else 0

    @property
    def _is_float32_lora(self) -> bool:
        """vLLM's LoRA kernels for GPUs accept only 16-bit dtypes."""
        return self.model.lora is not None and self.dtype == "float32"

    def require(self, url: str, info: ServerInfo) -> None:
        if info.max_model_len < self.max_model_len:
            raise ServerError(
                f"The vLLM server at {url} takes {info.max_model_len} tokens, and the longest prompt with its answer "
                f"has {self.max_model_len}. Raise --max-model-len, or lower sampling.max_new_tokens."
            )
        if info.max_lora_rank < self.lora_rank:
            accepted = f"adapters up to rank {info.max_lora_rank}" if info.max_lora_rank else "no adapters"
            raise ServerError(f"The vLLM server at {url} takes {accepted}, and the adapter's rank is {self.lora_rank}.")

    def is_launched_with_model(self, info: ServerInfo) -> bool:
        if self.is_launched:  # offline, vLLM reports the cache's folder for a hub name
            return True
        return Path(info.source).resolve() == Path(self.source.weights.name).expanduser().resolve()

    def warnings(self, info: ServerInfo) -> Iterator[str]:
        """Mismatches that may harm a run, but are no reason to refuse the server."""
        name = self.source.weights.name
        if not self.is_launched_with_model(info):
            yield (
                f"A vLLM server was launched with {info.source}, and model.name is {name}. Make sure that they "
                "are the same model: in 16 bits the check cannot tell a lightly trained copy from its original."
            )
        if info.dtype is None:
            yield "A vLLM server does not show its settings at /server_info, so the check allows for 16 bits."
        elif info.dtype != self.dtype:
            fix = f"Launch it with --dtype {self.dtype}."
            if self._is_float32_lora and not info.on_cpu:
                fix = "vLLM has no float32 LoRA on GPUs. To match it, use bfloat16 on both sides."
            yield (
                f"A vLLM server computes in {info.dtype} and the learner in {self.dtype}, so they round small "
                f"updates differently. {fix}"
            )
        if info.hf_overrides not in (None, self.hf_overrides):  # the log-prob check is too short to reveal RoPE scaling
            yield (
                "A vLLM server's --hf-overrides differ from model.overrides, so it may compute long sequences "
                f"differently. Launch it with --hf-overrides {shlex.quote(json.dumps(self.hf_overrides))}."
            )
        if not info.supports_seeds:
            yield "run.seed does not reach a vLLM server on a CPU, unless it has --no-enable-chunked-prefill."

    def variables(self) -> dict[str, str]:
        return {"VLLM_SERVER_DEV_MODE": "1"} | ({"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"} if self.model.lora else {})

    def flags(self, on_cpu: bool) -> list[str]:
        dtype = "auto" if self._is_float32_lora and not on_cpu else self.dtype  # "auto" has 16 bits
        words = ["--dtype", dtype, "--enable-scale-out"]
        words += ["--logprobs-mode", "processed_logprobs", "--generation-config", "vllm"]
        if revision := self.source.weights.revision:
            words += ["--revision", revision]
        if self.model.trust_remote_code:
            words += ["--trust-remote-code"]
        if self.hf_overrides:
            words += ["--hf-overrides", json.dumps(self.hf_overrides)]
        if self.model.lora:
            rank = next((rank for rank in LORA_RANKS if rank >= self.lora_rank), self.lora_rank)
            words += ["--enable-lora", "--max-lora-rank", str(rank)]
            words += ["--api-server-count", "1"]  # data parallelism defaults to several, which runtime LoRA refuses
        return words

    def launch_advice(self) -> str:
        variables = " ".join(f"{name}={value}" for name, value in self.variables().items())
        command = shlex.join(["vllm", "serve", self.source.weights.name, *self.flags(on_cpu=False)])
        note = " (on a CPU, --dtype float32 matches the learner better)" if self._is_float32_lora else ""
        return (
            f"Launch each server as below{note}, with a --max-model-len of {self.max_model_len} or more, and run this "
            f"again:\n  {variables} {command}"
        )
