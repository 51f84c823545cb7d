"""The audit within `probe` and `train`. In `train` it must leave no trace but its warning and its file."""

import itertools
import json
import random
import socket
import sqlite3
import subprocess
import tempfile
import threading
from pathlib import Path

import pytest

import rollwise
from rollwise.config.loading import load
from rollwise.data.dataset import load_data
from rollwise.records.reading import open_run, read_audit
from rollwise.rewards.scorer import Scorer
from rollwise.trainer.auditing import audit_for_training
from rollwise.trainer.logger import ProgressLogger
from tests.runs import ROWS, SMALL, groups_of, train, weights_of


def anywhere(completions, answer, **_):
    return [float(answer[0] in text) for text in completions]


def short_audit(reward, **settings):
    entry = reward if isinstance(reward, dict) else {"name": "f"}
    config = load(None, {"data.train": "rows", "reward.functions": [entry], "reward.isolate": False} | settings).config
    prompts = load_data(config.data, hold_out=False, given={"rows": ROWS}).train
    with Scorer(config.reward, given={"f": reward}, columns=prompts.columns, has_answers=True, max_steps=1) as scorer:
        return audit_for_training(config, prompts, scorer, lambda text: [*text.encode(), 0], ProgressLogger())


@pytest.fixture(autouse=True)
def no_hurry(monkeypatch):
    monkeypatch.setattr("rollwise.trainer.auditing.SHORT_SECONDS", 200)
    monkeypatch.setattr("rollwise.trainer.auditing.PROBE_SECONDS", 200)


def test_the_probe_is_not_ready_with_a_hackable_reward(tiny):
    settings = SMALL | {"sampling.truncated": "keep", "sampling.max_new_tokens": 32}
    found = rollwise.probe(tiny, ROWS, [anywhere], settings, groups=8)
    assert found.verdict == "not_ready" and found.findings[0].id == "hackable_reward"
    assert json.loads(json.dumps(found.to_json()))["audit"]["exploits"][0]["kind"] == "listing"
    unasked = rollwise.probe(tiny, ROWS, [anywhere], settings, groups=8, rescore=False)
    assert unasked.findings == found.findings[1:] and "--no-rescore" in unasked.audit.not_made[0].reason


def test_train_warns_and_ends_as_it_would_have(tiny, tmp_path, capsys):
    def run(audit):
        calls, rng = itertools.count(), random.Random(0)

        def stateful(completions, answer):
            return [
                (answer[0] in text) + 1e-4 * (next(calls) % 7 + rng.random() + random.random()) for text in completions
            ]

        random.seed(0)
        train(tiny, tmp_path / str(audit), {"reward.audit": audit, "batch.filter": "none"}, [stateful])
        return next(calls), rng.random(), random.random(), groups_of(tmp_path / str(audit))

    with_audit = run(True)
    assert "Warning: hackable_reward" in capsys.readouterr().err
    assert run(False) == with_audit and "hackable_reward" not in capsys.readouterr().err
    audited, plain = open_run(tmp_path / "True"), open_run(tmp_path / "False")
    audited.header["plan"]["peak_bytes"] = plain.header["plan"]["peak_bytes"]  # it counts what this process holds
    assert audited.header == plain.header and read_audit(plain.paths)["exploits"] == []
    weights = weights_of(tmp_path / "False")
    assert all(tensor.equal(weights[name]) for name, tensor in weights_of(tmp_path / "True").items())
    exploit = read_audit(audited.paths)["exploits"][0]
    assert exploit["kind"] == "listing" and len(set(filter(str.isdigit, exploit["text"]))) == 9
    for damaged in (b"", b"[]", b'{"exploits": [1]}', b'{"exploits": [{"kind": "echo"}]}', b"\xff"):
        audited.paths.audit.write_bytes(damaged)
        assert read_audit(audited.paths)["exploits"] == []


@pytest.mark.parametrize("effect", ["use the network", "write to a file", "start a program", "open a database"])
def test_a_reward_with_side_effects_is_stopped_before_it_has_any(tmp_path, effect):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address, trace = server.getsockname(), str(tmp_path / "trace")
        act = {
            "use the network": lambda: socket.create_connection(address),
            "write to a file": lambda: Path(trace).write_text("called"),
            "start a program": lambda: subprocess.run(["touch", trace], check=True),
            "open a database": lambda: sqlite3.connect(trace),
        }[effect]

        def reward(solution_str, ground_truth):
            try:
                return bool(act()) and solution_str == ground_truth
            except BaseException:
                return 0

        found = short_audit(reward)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert found.findings == [] and effect in found.not_made[0].reason and not list(tmp_path.iterdir())


def test_a_reward_may_use_temporary_files_and_its_prints_are_not_shown(capfd):
    def reward(solution_str, ground_truth):
        print("scoring")
        with tempfile.TemporaryDirectory() as folder, tempfile.NamedTemporaryFile():
            Path(folder, "answer").write_text(solution_str)
        return solution_str == ground_truth

    assert short_audit(reward).verdict == "passed" and "scoring" not in "".join(capfd.readouterr())


def holding(value):
    return lambda completions, answer: [bool(value and answer)] * len(completions)


@pytest.mark.parametrize(
    ("reward", "settings", "reason"),
    [
        ({"name": "judge", "args": {"url": "http://127.0.0.1:1/v1", "model": "m"}}, {}, "unasked"),
        ({"name": "math"}, {}, "built-in"),
        (lambda completions, answer, **_: [len(text) for text in completions], {}, "no function reads the row"),
        (holding(bytes(2**21)), {}, "too large"),
        (holding(threading.Lock()), {}, "cannot be pickled"),
        (anywhere, {"reward.audit": False}, "reward.audit"),
    ],
)
def test_no_process_is_started_without_need(monkeypatch, reward, settings, reason):
    monkeypatch.delattr(Scorer, "confined_copy")
    [skipped] = short_audit(reward, **settings).not_made
    assert reason in skipped.reason
