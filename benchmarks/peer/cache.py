"""A search's trials and its choice, kept for the machine. A search that was interrupted goes on from its trials."""

import hashlib
import json
import os
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from benchmarks.measuring import write_json
from benchmarks.peer.search import Choices, Timing, fastest
from benchmarks.peer.settings import Peer


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def cache_file(key: dict) -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return home / "rollwise" / "peers" / f"{digest(key)}.json"


def cached_fastest(key: dict, choices: Choices, trial: Callable[[Peer, Timing], Timing], again: bool = False) -> Peer:
    file = cache_file(key)
    earlier, choice = ([], None) if again else _read(file)
    if choice:
        print(f"  {choice}, as chosen in {file}", flush=True)
        return choice
    record = {"key": key, "trials": [], "choice": None}

    def recorded(peer: Peer, limits: Timing) -> Timing:
        if earlier and earlier[0][0] != peer:
            earlier.clear()
        timing = earlier.pop(0)[1] if earlier else trial(peer, limits)
        print(
            f"  {peer}: {timing.stopped or f'{timing.seconds:.1f} s, {timing.sample:.1f} s of it sampling'}", flush=True
        )
        figures = {"stopped": timing.stopped} if timing.stopped else asdict(timing)  # JSON has no infinity
        record["trials"].append({"peer": asdict(peer), "timing": figures})
        write_json(file, record)
        return timing

    try:
        choice = fastest(choices, recorded)
    except SystemExit:  # failures must not outlive their cause
        file.unlink(missing_ok=True)
        raise
    write_json(file, record | {"choice": asdict(choice)})
    return choice


def _read(file: Path) -> tuple[list[tuple[Peer, Timing]], Peer | None]:
    try:
        record = json.loads(file.read_text())
        trials = [(Peer(**each["peer"]), Timing(**each["timing"])) for each in record["trials"]]
        return trials, record["choice"] and Peer(**record["choice"])
    except (FileNotFoundError, KeyError, TypeError, ValueError):
        return [], None
