import importlib.util
import os
import sys

import psutil
import pytest

from rollwise.config.schema import Config
from rollwise.errors import InputError
from rollwise.records import trackers
from rollwise.records.trackers import Trackers, require_trackers


def config_with(*names):
    reward = {"functions": [{"name": "judge", "args": {"api_key": "hush-hush"}}]}
    return Config.model_validate({"run": {"trackers": names}, "reward": reward})


def track(run_dir, names, scores, resumed_step=0):
    """Returns what the user was told."""
    told, before = [], set(psutil.Process().children(recursive=True))
    running = Trackers(config_with(*names), run_dir, told.append, resumed_step)
    for step, score in enumerate(scores, start=resumed_step + 1):
        running.log({"step": step, "score/generated": score})
    running.close()
    running.close()
    assert set(psutil.Process().children(recursive=True)) <= before
    return told


@pytest.fixture(autouse=True)
def offline_wandb(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")  # this turns its telemetry off too
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    monkeypatch.setattr(trackers, "_CLOSE_SECONDS", 120)  # a busy machine is not a hanging tracker


@pytest.fixture
def broken_wandb(tmp_path, monkeypatch):
    def install(code):
        (tmp_path / "library").mkdir()
        (tmp_path / "library" / "wandb.py").write_text(code)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path / "library"), prepend=os.pathsep)

    return install


def test_tensorboard_reads_each_step_once_after_a_resume(tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    assert track(tmp_path, ["tensorboard"], [0.25, 0.5, 0.0, 0.0]) == []
    (first,) = (tmp_path / "tensorboard").iterdir()
    first.rename(first.with_name("events.out.tfevents.0"))  # names sort by the second, which both runs may share
    assert track(tmp_path, ["tensorboard"], [0.75], resumed_step=2) == []
    events = reader.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("score/generated")
    assert [(event.step, event.value) for event in events] == [(1, 0.25), (2, 0.5), (3, 0.75)]


@pytest.mark.skipif(not importlib.util.find_spec("wandb"), reason="needs the wandb extra")
def test_wandb_records_metrics_and_settings_under_the_resumed_runs_id(tmp_path):
    (tmp_path / "wandb").mkdir()
    (tmp_path / "wandb" / "run-id").write_text("earlier")
    assert track(tmp_path, ["wandb"], [0.123456], resumed_step=5) == []
    (log,) = tmp_path.glob("wandb/offline-run-*/run-earlier.wandb")
    written = log.read_bytes()
    assert all(text in written for text in (b"score/generated", b"0.123456", b"max_new_tokens"))
    assert b"hush-hush" not in written


def test_a_failing_tracker_is_reported_once_while_the_run_goes_on(tmp_path, broken_wandb):
    broken_wandb("raise ConnectionError('no route\\nto it')")
    told = []
    running = Trackers(config_with("wandb"), tmp_path, told.append, 0)
    running._workers[0].process.wait(60)
    for step in range(3):
        running.log({"step": step})
        assert len(told) == 1
    running.close()
    (message,) = told
    assert "wandb" in message
    assert "ConnectionError: no route to it" in message


@pytest.mark.parametrize("rows", [5_000, 20_000], ids=["at_the_end", "while_running"])
def test_a_hanging_tracker_blocks_nothing_and_is_killed(tmp_path, broken_wandb, monkeypatch, rows):
    broken_wandb("import time; time.sleep(3600)")
    monkeypatch.setattr(trackers, "_CLOSE_SECONDS", 0.2)
    (message,) = track(tmp_path, ["wandb"], [0.5] * rows)  # more than a pipe holds
    assert "stopped responding" in message


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    require_trackers(config_with())
    with pytest.raises(InputError, match=r'pip install "rollwise\[wandb\]"'):
        require_trackers(config_with("wandb"))
