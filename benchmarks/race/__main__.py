"""The training time until the quickstart's held-out score is 40 points above its start, for rollwise and for TRL."""

import argparse
import json
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.machine import measure_machine
from benchmarks.measuring import write_json
from benchmarks.race.running import quickstart_job, run_to_target
from benchmarks.race.verdict import verdict
from benchmarks.sides.starting import best_trl_settings, start_rollwise, start_trl

SIDES = {"rollwise": start_rollwise, "trl": start_trl}
TRL_MICRO_BATCHES = (4, 8, 16, 32)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.race", description=__doc__)
    parser.add_argument("--only", choices=SIDES, help="both by default")
    parser.add_argument("--beside", type=Path, help="an earlier --json, for the runs that are not made now")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], metavar="N")
    parser.add_argument("--steps", type=int, default=30, help="a run that needs more counts as a lower bound")
    parser.add_argument("--trl", type=json.loads, help='skips the search: \'{"bf16": false, "micro_batch": 8}\'')
    parser.add_argument("--json", type=Path, help="a file for the figures, written after each run")
    arguments = parser.parse_args()
    if arguments.steps < 1 or min(arguments.seeds) < 0:
        parser.error("--steps must be at least 1, and --seeds at least 0.")
    if arguments.beside and not arguments.beside.is_file():
        parser.error(f"{arguments.beside} is missing. Give --beside a file that --json wrote.")

    runs = json.loads(arguments.beside.read_text()) if arguments.beside else {side: {} for side in SIDES}
    job, settings = quickstart_job(arguments.steps), {"rollwise": {}, "trl": arguments.trl}
    if arguments.only != "rollwise" and not arguments.trl:
        settings["trl"] = best_trl_settings(job, TRL_MICRO_BATCHES, measure_machine())
    for seed in arguments.seeds:
        for side in [arguments.only] if arguments.only else SIDES:
            print(f"{side}, seed {seed}", flush=True)
            run = run_to_target(partial(SIDES[side], settings=settings[side]), replace(job, seed=seed))
            runs[side][str(seed)] = run | {"settings": settings[side]}
            write_json(arguments.json, runs)
    print(verdict(runs))


if __name__ == "__main__":
    main()
