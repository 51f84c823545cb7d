"""A run on a real vLLM that rollwise starts. It takes minutes, so it needs ROLLWISE_VLLM_LAUNCH=1 as well as vLLM."""

import os
import re
from dataclasses import replace
from pathlib import Path

import httpx
import psutil
import pytest

import rollwise
from rollwise.samplers.vllm.launch import launcher
from tests.samplers.vllm.rig import KINDS

pytestmark = pytest.mark.skipif(not os.environ.get("ROLLWISE_VLLM_LAUNCH"), reason="ROLLWISE_VLLM_LAUNCH is not set")


@pytest.mark.parametrize("kind", KINDS)
def test_a_real_server_sleeps_wakes_and_wants_its_key(tmp_path, monkeypatch, kind):
    """A CPU build frees no memory in its sleep, but it stops and resumes scheduling as on a GPU."""
    place, statuses, started = launcher.place, set(), []
    monkeypatch.setattr(launcher, "place", lambda work, on_gpu: replace(place(work, on_gpu), takes_turns=True))

    def look(_):
        port = re.search(r"--port (\d+)", (tmp_path / "vllm.log").read_text())[1]
        statuses.add(httpx.post(f"http://127.0.0.1:{port}/resume", trust_env=False).status_code)
        started.extend(
            each
            for child in psutil.Process().children()
            if "supervisor.py" in child.cmdline()
            for each in (child, *child.children(recursive=True))
        )

    settings = {"sampling.engine": "vllm", "run.dir": str(tmp_path), "run.steps": 3, "run.eval_every": None}
    settings |= {"batch.groups": 2} | KINDS[kind]
    rows = rollwise.train(config="quickstart", overrides=settings, callbacks=[look]).metrics
    assert all(row["mismatch/kl"] < 0.01 and row["update_norm"] > 0 for row in rows)
    log = (tmp_path / "vllm.log").read_text()
    assert (log.count("seconds to fall asleep"), log.count("seconds to wake up")) == (4, 3)
    assert statuses == {401}
    assert len(started) >= 3 and not any(process.is_running() for process in started)
    patterns = ["sampler-weights-*", *(f"*_{process.pid}_*" for process in started)]
    assert not [path for pattern in patterns for path in Path("/dev/shm").glob(pattern)]
