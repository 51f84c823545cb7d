"""One way to run TRL, and the ways that this machine has."""

import argparse
import json
import sys
from dataclasses import asdict, dataclass, field
from importlib import metadata, util
from pathlib import Path

OLDER = "1.9.2"  # on a CPU it runs its output layer over the answers only, and the newest release over every position
FOLDER = Path(__file__).resolve().parents[2] / ".peers"
CONTINUOUS = ("continuous_batching", "prefix_sharing")
MODES = ("generate", "static_cache", "kept_cache", *CONTINUOUS, "vllm")
PRECISIONS = {  # by name: `bf16`, and the weights' dtype
    "float32": (False, "float32"),
    "bfloat16 autocast": (True, "float32"),
    "bfloat16 weights": (False, "bfloat16"),
    "bfloat16 weights and autocast": (True, "bfloat16"),
}


def newest() -> str:
    return metadata.version("trl")


@dataclass(frozen=True)
class Peer:
    version: str = field(default_factory=newest)
    mode: str = "generate"
    bf16: bool = False
    weights: str = "float32"
    micro_batch: int = 1
    config: dict = field(default_factory=dict, hash=False)  # more arguments of GRPOConfig

    def __post_init__(self) -> None:
        if self.mode not in MODES:
            raise ValueError(f"mode must be one of {', '.join(MODES)}")
        if (self.bf16, self.weights) not in PRECISIONS.values():
            raise ValueError("bf16 must be true or false, and weights float32 or bfloat16")
        if not isinstance(self.micro_batch, int) or self.micro_batch < 1:
            raise ValueError("micro_batch must be a whole number, at least 1")
        if self.bf16 and self.mode in CONTINUOUS:
            # TRL would cast the weights for good, and accelerate's autocast wrapper then fails on the paged cache.
            object.__setattr__(self, "weights", "bfloat16")
            object.__setattr__(self, "bf16", False)

    @property
    def precision(self) -> str:
        return next(name for name, pair in PRECISIONS.items() if pair == (self.bf16, self.weights))

    def __str__(self) -> str:
        more = "".join(f", {key}={value}" for key, value in self.config.items())
        return f"TRL {self.version}, {self.mode}, {self.precision}, micro-batch {self.micro_batch}{more}"


def modes_for(turns: int) -> list[str]:
    can_run = {"kept_cache": turns > 1, "vllm": util.find_spec("vllm") is not None}
    return [mode for mode in MODES if can_run.get(mode, True)]


def folder_of(version: str) -> Path | None:
    """What goes first on the path to import this version. The installed one needs nothing."""
    if version == newest():
        return None
    if not (folder := FOLDER / f"trl-{version}").joinpath("trl").is_dir():
        sys.exit(f"TRL {version} is not in {folder}. Run: make peers OLDER_TRL={version}")
    return folder


def peer_argument(given: str | dict) -> Peer:
    try:
        return Peer(**(json.loads(given) if isinstance(given, str) else given))
    except (TypeError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"{error}. Give an object such as {json.dumps(asdict(Peer()))}") from error


def add_peer_arguments(parser: argparse.ArgumentParser, parse=peer_argument, more_help: str = "") -> None:
    example = json.dumps({"version": OLDER, "mode": "generate", "bf16": False, "micro_batch": 2})
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--trl", type=parse, help=f"skips the search: '{example}'{more_help}")
    choice.add_argument("--search-again", action="store_true", help="forgets the cached choice of TRL's settings")
