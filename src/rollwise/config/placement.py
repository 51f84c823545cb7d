"""Checks on where the work runs: the cluster's shape and the vLLM servers."""

import re
from collections.abc import Iterator
from urllib.parse import urlsplit

from rollwise.config.schema import ClusterSettings, Config, SamplingSettings
from rollwise.config.values import shown

_HOST = r"(\w[\w.-]*|\[[0-9A-Fa-f:.]+\])"
_EXAMPLE_URL = "http://127.0.0.1:8000"


def placement_faults(config: Config) -> Iterator[str]:
    yield from _ray_faults(config) if config.cluster.engine == "ray" else _local_faults(config.cluster)
    yield from _server_faults(config.sampling)


def placement_notices(config: Config, own: set[str]) -> Iterator[str]:
    if config.sampling.engine != "vllm":
        for key in sorted(own & {"sampling.timeout_s", "sampling.weights_dir"}):
            yield f"{key} has no effect without sampling.engine=vllm."


def _local_faults(cluster: ClusterSettings) -> Iterator[str]:
    usual = {"address": "null", "learners": "1", "samplers": "1", "colocate": "false"}
    if unused := [name for name in usual if getattr(cluster, name) != getattr(ClusterSettings(), name)]:
        yield (
            f"{', '.join(f'cluster.{name}' for name in unused)} would have no effect in one process. Set "
            f"cluster.engine=ray, or {' '.join(f'cluster.{name}={usual[name]}' for name in unused)}."
        )


def _ray_faults(config: Config) -> Iterator[str]:
    cluster = config.cluster
    if cluster.address not in (None, "auto") and not _is_host_and_port(cluster.address or ""):
        yield (
            "cluster.address must be auto, or the host and port that `ray start --head` printed, such as "
            "127.0.0.1:6379, with no ray:// or http://."
        )
    if config.model.device.startswith("cuda:"):
        yield (
            f"model.device={config.model.device} names one GPU, but Ray gives each actor its own. Set "
            "model.device=cuda, and choose the GPUs with CUDA_VISIBLE_DEVICES."
        )
    if config.sampling.engine == "vllm":
        if cluster.samplers > 1:
            yield (
                f"cluster.samplers={cluster.samplers} counts native samplers, and sampling.engine=vllm has none. Set "
                "cluster.samplers=1, and list more servers in sampling.urls."
            )
        if cluster.colocate:
            yield (
                "cluster.colocate cannot move vLLM's servers, which have their own devices. Set "
                "cluster.colocate=false, or sampling.engine=native."
            )
    elif cluster.colocate and config.run.max_staleness:
        yield (
            f"With cluster.colocate, samplers and learners take turns, so sampling cannot run ahead by "
            f"run.max_staleness={config.run.max_staleness}. Set run.max_staleness=0, or cluster.colocate=false."
        )


def _is_host_and_port(address: str) -> bool:
    match = re.fullmatch(rf"{_HOST}:([0-9]{{1,5}})", address)
    return match is not None and 0 < int(match[2]) < 2**16


def _server_faults(sampling: SamplingSettings) -> Iterator[str]:
    if sampling.engine == "vllm" and not sampling.urls:
        yield f"sampling.engine=vllm needs a running server. Give its address, as sampling.urls={_EXAMPLE_URL}."
    if sampling.engine != "vllm" and sampling.urls:
        yield "sampling.urls has no effect with the native sampler. Set sampling.engine=vllm, or sampling.urls=null."
    seen = set()
    for place, url in enumerate(sampling.urls):
        if re.search(r"[@?#]", url):  # not shown, as it may hold a secret
            yield (
                f"sampling.urls.{place} has a user, a password or a query, which would be written to the run folder. "
                f"Give the address alone, such as {_EXAMPLE_URL}, and a key in the variable VLLM_API_KEY."
            )
        elif not _is_url(url):
            yield (
                f"sampling.urls.{place} must be an address such as {_EXAMPLE_URL}, but is {shown(url)}. Several go in "
                "brackets: 'sampling.urls=[URL, URL]'."
            )
        elif (server := url.rstrip("/").lower()) in seen:
            yield f"sampling.urls has {url} twice. Keep one."
        else:
            seen.add(server)


def _is_url(url: str) -> bool:
    try:
        return bool(re.fullmatch(rf"(?i)https?://{_HOST}(:[0-9]+)?(/[\w.~%/-]*)?", url)) and urlsplit(url).port != 0
    except ValueError:  # a port out of range, or brackets that hold no IPv6 address
        return False
