"""Installs the last commit into fresh environments, and runs the quickstart in each from an empty folder."""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
LEAST_GAIN = 0.25


def run(*command, cwd, status=0, capture="stdout"):
    print("$", shlex.join(map(str, command)), flush=True)
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=variables, text=True, **{capture: subprocess.PIPE})
    require(done.returncode == status, f"exit status {done.returncode}\n{getattr(done, capture)}")
    return getattr(done, capture)


def require(holds, fault):
    if not holds:
        sys.exit(f"Failed: {fault}")


def install(route, folder):
    run(sys.executable, "-m", "venv", "venv", cwd=folder)
    pip, source = (folder / "venv/bin/python", "-m", "pip", "--quiet"), f"git+{ROOT.as_uri()}"
    if route == "wheel":
        run(*pip, "wheel", "--no-deps", source, cwd=folder)
        source = next(folder.glob("rollwise-*.whl"))
    run(*pip, "install", "--constraint", ROOT / "constraints.txt", source, cwd=folder)


def check(folder, overrides, keep):
    (empty := folder / "empty").mkdir()
    train = (folder / "venv/bin/rollwise", "train", "quickstart", "--json", *overrides)
    result = json.loads(run(*train, cwd=empty))
    before, after = (result["metrics"][at]["eval/score"] for at in (0, -1))
    print(f"The held-out score went from {before:.3f} to {after:.3f}.")
    if keep:
        shutil.copy(empty / result["run_dir"] / "metrics.jsonl", keep)
    require(overrides or after - before >= LEAST_GAIN, f"the gain is under {LEAST_GAIN}")
    require((empty / result["run_dir"] / "report.html").is_file(), "there is no report")

    # The command that a missing extra names must work as it stands.
    refusal = run(*train, "run.trackers=tensorboard", cwd=empty, status=2, capture="stderr")
    run(*shlex.split(refusal.partition("Run: ")[2]), cwd=empty)
    run(*train, "run.trackers=tensorboard", cwd=empty)


def main():
    parser = argparse.ArgumentParser(prog="make check-install", description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="with any, the gain is not judged")
    parser.add_argument("--only", choices=["wheel", "git"], help="both by default")
    parser.add_argument("--metrics", type=Path, metavar="FILE", help="keeps the run's metrics.jsonl")
    arguments = parser.parse_args()
    for route in [arguments.only] if arguments.only else ["wheel", "git"]:
        with tempfile.TemporaryDirectory(prefix=f"rollwise-{route}-") as folder:
            install(route, Path(folder))
            check(Path(folder), arguments.overrides, arguments.metrics)
        print(f"The {route} route works.")


if __name__ == "__main__":
    main()
