"""The wheel, beside the libraries that are installed here. `make check-install` does it in fresh environments."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

from tests.runs import SMALL, as_arguments

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from a copy, as what an earlier build left in the checkout would hide a missing file."""
    copy = tmp_path_factory.mktemp("checkout")
    shutil.copytree(ROOT / "src/rollwise", copy / "src/rollwise", ignore=shutil.ignore_patterns("__pycache__", ".*"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-index", "--no-build-isolation", ".", cwd=copy)
    return next(copy.glob("rollwise-*.whl"))


def test_it_holds_every_file_of_the_package(wheel):
    source = wheel.parent / "src"
    files = {path.relative_to(source).as_posix() for path in (source / "rollwise").rglob("*") if path.is_file()}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == files


def test_its_command_runs_the_quickstart_from_an_empty_folder(wheel, model_of, tmp_path):
    site, empty = tmp_path / "site", tmp_path / "empty"
    empty.mkdir()
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-compile", "--target", site, wheel)
    there = {"cwd": empty, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert run(sys.executable, "-c", "import rollwise; print(rollwise.__file__)", **there).startswith(str(site))

    settings = SMALL | {"model.name": model_of(max_position_embeddings=2048), "eval.max_prompts": 2}
    settings |= {"reward.isolate": True, "batch.filter": "none", "sampling.truncated": "keep"}
    result = json.loads(run(site / "bin/rollwise", "train", "quickstart", "--json", *as_arguments(settings), **there))
    assert [row["groups/trained"] for row in result["metrics"][1:]] == [2, 2]
    assert (empty / result["run_dir"] / "report.html").is_file()


def test_every_extra_that_is_advised_exists():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    texts = [path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("src/**/*.py")]]
    pattern = r'(?:pip install "(?:rollwise|\.)\[|install_advice\(\W)([a-z0-9,]+)'
    advised = {name for text in texts for names in re.findall(pattern, text) for name in names.split(",")}
    assert {"datasets", "tensorboard", "wandb"} <= advised <= extras.keys()
