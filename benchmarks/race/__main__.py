"""The training time until the quickstart's held-out score is 40 points above its start, for rollwise and for TRL."""

import argparse
import json
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from benchmarks.machine import measure_machine
from benchmarks.measuring import write_json
from benchmarks.peer.choosing import fastest_peer
from benchmarks.peer.settings import add_peer_arguments
from benchmarks.race.running import quickstart_job, run_to_target
from benchmarks.race.verdict import verdict
from benchmarks.sides.starting import start_rollwise, start_trl

SIDES = ("rollwise", "trl")
TRL_MICRO_BATCH = 8  # where the search starts


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.race", description=__doc__)
    parser.add_argument("--only", choices=SIDES, help="both by default")
    parser.add_argument("--beside", type=Path, help="an earlier --json, for the runs that are not made now")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], metavar="N")
    parser.add_argument("--steps", type=int, default=100, help="a run that needs more counts as a lower bound")
    add_peer_arguments(parser)
    parser.add_argument("--model", help="the quickstart's by default")
    parser.add_argument("--json", type=Path, help="a file for the figures, written after each seed")
    arguments = parser.parse_args()
    if arguments.steps < 1 or min(arguments.seeds) < 0:
        parser.error("--steps must be at least 1, and --seeds at least 0.")
    if arguments.beside and not arguments.beside.is_file():
        parser.error(f"{arguments.beside} is missing. Give --beside a file that --json wrote.")

    runs = json.loads(arguments.beside.read_text()) if arguments.beside else {side: {} for side in SIDES}
    job, starts, about = quickstart_job(arguments.steps), {}, {"rollwise": {"settings": {}}}
    job = replace(job, model=arguments.model or job.model)
    if arguments.only != "trl":
        starts["rollwise"] = start_rollwise
    if arguments.only != "rollwise":
        peer = arguments.trl or fastest_peer(job, TRL_MICRO_BATCH, measure_machine(), arguments.search_again)
        starts["trl"], about["trl"] = partial(start_trl, peer=peer), {"settings": asdict(peer), "peer": str(peer)}
    for seed in arguments.seeds:
        print(f"seed {seed}", flush=True)
        for side, run in run_to_target(starts, replace(job, seed=seed)).items():
            runs[side][str(seed)] = run | about[side]
        write_json(arguments.json, runs)
    print(verdict(runs))


if __name__ == "__main__":
    main()
