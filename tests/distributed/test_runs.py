"""Whole runs on Ray. Starting one takes a while, so each shows several things."""

import os
import signal
import socket
import subprocess
import sys
import time
from functools import partial
from statistics import fmean

import psutil
import pytest
import torch
from safetensors.torch import load_file

import rollwise
from rollwise.distributed import launch
from rollwise.models.memory_plan import MemoryPlan
from rollwise.records.reading import open_run
from rollwise.trainer import inputs
from rollwise.trainer.export import export_checkpoint
from rollwise.trainer.logger import ProgressLogger
from tests.rollout.test_multi_turn import ThreeTurns
from tests.runs import (
    ROWS,
    as_arguments,
    before_each_call,
    digits,
    groups_of,
    same_weights,
    train,
    untimed,
    weights_of,
    write_task,
)
from tests.trainer.test_plugins import assert_plugins_acted, write_plugins

TWO_AND_TWO = {"cluster.engine": "ray", "cluster.learners": 2, "cluster.samplers": 2}
LEARNING = {"run.steps": 25, "batch.groups": 4, "sampling.truncated": "keep", "optimizer.lr": 3e-3}


def some_flat(completions, answer, **_):
    """A fifth of the prompts always give a flat group, which dynamic sampling must replace."""
    return digits(completions) if int(answer[0]) % 5 else [0.0] * len(completions)


def assert_learned(rows):
    scores = [row["score/generated"] for row in rows]
    assert [row["step"] for row in rows] == list(range(1, 26)) and fmean(scores[-3:]) > fmean(scores[:3]) + 0.3
    assert all(row["groups/trained"] == 4 for row in rows[:10]) and any(row["groups/flat"] for row in rows[:10])


def descendants(pid=None):
    return set(psutil.Process(pid).children(recursive=True))


def actors(kind):
    return [process for process in descendants() if is_alive(process) and f"ray::{kind}" in "".join(process.cmdline())]


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def after_step(monkeypatch, step, action):
    before_each_call(monkeypatch, ProgressLogger, "stepped", lambda _, row: row["step"] == step and action())


def test_a_private_ray_learns_as_one_process_does_and_a_killed_sampler_loses_nothing(
    tiny, tmp_path, monkeypatch, capsys
):
    others, started, hosts, commands = descendants(), set(), set(), []

    def look():
        started.update(alive := set(filter(is_alive, descendants() - others)))
        commands.extend(" ".join(process.cmdline()) for process in alive)
        for process in [*alive, psutil.Process()]:
            for each in process.net_connections():
                hosts.update(address.ip.removeprefix("::ffff:") for address in (each.laddr, each.raddr) if address)

    after_step(monkeypatch, 2, look)
    after_step(monkeypatch, 3, lambda: actors("SamplerActor")[0].kill())
    after_step(monkeypatch, 4, look)
    result = train(tiny, tmp_path / "ray", LEARNING | TWO_AND_TWO, [some_flat])
    monkeypatch.undo()
    assert_learned(result.metrics)
    printed = capsys.readouterr()
    assert printed.err.count("It is restarted") == 1 and not printed.out
    assert hosts == {"127.0.0.1"}
    assert any("gcs_server" in each for each in commands) and not any("dashboard.py" in each for each in commands)
    assert not any(map(is_alive, started))

    local = train(tiny, tmp_path / "local", LEARNING | {"run.steps": 6}, [some_flat])
    assert groups_of(result.run_dir)[: len(groups_of(local.run_dir))] == groups_of(local.run_dir)
    for got, expected in zip(untimed(result.metrics), untimed(local.metrics), strict=False):
        assert got == pytest.approx(expected, rel=1e-3, abs=1e-5)

    export_checkpoint(result.run_dir, tmp_path / "exported", None)
    assert same_weights(load_file(tmp_path / "exported/model.safetensors"), weights_of(result.run_dir))
    assert len(train(tiny, result.run_dir, LEARNING | {"run.steps": 26}, [some_flat]).metrics) == 26


def test_colocated_conversations_with_lora_and_evaluation_repeat_exactly(tiny, tmp_path):
    settings = {"model.lora.rank": 4, "algorithm.kl_coef": 0.1, "sampling.max_new_tokens": 150, "run.eval_every": 2}
    settings |= {"eval.max_prompts": 6, "cluster.engine": "ray", "cluster.samplers": 2, "cluster.colocate": True}
    first, second = (train(tiny, tmp_path / name, settings, ["environment"], environment=ThreeTurns) for name in "ab")
    assert first.metrics[1]["turns/mean"] > 2 and first.metrics[2]["kl/reference"] > 0
    assert first.metrics[2]["mismatch/kl"] < 1e-8 and "eval/score" in first.metrics[2]
    assert open_run(first.run_dir).header["plan"]["frugal"]
    assert untimed(first.metrics) == untimed(second.metrics)
    assert same_weights(weights_of(first.run_dir), weights_of(second.run_dir))

    from peft import AutoPeftModelForCausalLM

    merged = AutoPeftModelForCausalLM.from_pretrained(first.run_dir / "adapter").merge_and_unload().state_dict()
    for name, weight in weights_of(first.run_dir).items():
        torch.testing.assert_close(weight, merged[name])


def test_a_signal_to_the_whole_group_saves_the_run_and_sigkill_leaves_no_process(tiny, tmp_path):
    settings = {"model.name": tiny, "run.dir": str(tmp_path / "run"), "run.steps": 10_000, "cluster.engine": "ray"}
    command = [sys.executable, "-m", "rollwise", "train", *as_arguments(write_task(tmp_path) | settings)]
    for number, status in ((signal.SIGTERM, 143), (signal.SIGKILL, -9)):
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as process:
            try:
                first = process.stdout.readline()
                started = descendants(process.pid)
            finally:
                os.killpg(process.pid, number)
            assert first.startswith("step ") and process.wait(120) == status
        wait_until(lambda started=started: not any(map(is_alive, started)))
        assert len(started) > 5 and open_run(tmp_path / "run").checkpoint_steps()
    assert not first.startswith("step 1/")


def test_what_cannot_work_is_refused_before_ray_starts(tiny, tmp_path, monkeypatch):
    with pytest.raises(rollwise.InputError, match=r"just to start.*cluster\.learners"):
        train(tiny, tmp_path, TWO_AND_TWO | {"cluster.learners": 100_000})
    with socket.socket() as closed, pytest.raises(rollwise.InputError, match=r"cluster\.address: cannot join"):
        closed.bind(("127.0.0.1", 0))
        train(tiny, tmp_path, TWO_AND_TWO | {"cluster.address": f"127.0.0.1:{closed.getsockname()[1]}"})
    monkeypatch.setattr(inputs, "find_spec", lambda name: None)
    with pytest.raises(rollwise.InputError, match=r'pip install "rollwise\[ray\]"'):
        train(tiny, tmp_path, TWO_AND_TWO)


# From here on this process is joined to a Ray, so it can start no private one.


def test_more_than_a_cluster_has_is_refused(two_nodes, tiny, tmp_path):
    settings = TWO_AND_TWO | {"cluster.address": two_nodes}
    with pytest.raises(rollwise.InputError, match="3 learners and 2 samplers need 5 CPUs, and there are 4"):
        train(tiny, tmp_path, settings | {"cluster.learners": 3})
    with pytest.raises(rollwise.InputError, match="need 4 GPUs, and there are 0"):
        train(tiny, tmp_path, settings | {"model.device": "cuda"})
    assert not actors("LearnerActor")


def test_on_two_nodes_an_asynchronous_run_outlives_a_learner_by_resuming_on_one_rank(
    two_nodes, tiny, tmp_path, monkeypatch, capsys
):
    settings = (
        LEARNING | TWO_AND_TWO | {"cluster.address": two_nodes, "run.max_staleness": 2, "run.checkpoint_every": 10}
    )
    after_step(monkeypatch, 22, lambda: actors("LearnerActor")[0].kill())
    with pytest.raises(rollwise.RunError, match=r"Learner \d died.*same command"):
        train(tiny, tmp_path, settings, [some_flat])
    monkeypatch.undo()
    assert "machines 2" in capsys.readouterr().err
    assert open_run(tmp_path).checkpoint_steps() == [10, 20] and not list(tmp_path.glob("checkpoints/.*"))
    wait_until(lambda: not actors("LearnerActor") + actors("SamplerActor"))

    rows = train(tiny, tmp_path, settings | {"cluster.learners": 1, "cluster.samplers": 1}, [some_flat]).metrics
    assert "from step 20" in capsys.readouterr().err
    assert_learned(rows)
    assert 1 <= max(row["staleness/max"] for row in rows if "staleness/max" in row) <= 2

    evaluate = partial(rollwise.evaluate, data=ROWS[:8], rewards=digits, run=tmp_path, step=20)  # of two ranks
    on_ray, here = evaluate(), evaluate(overrides={"cluster.engine": "local", "cluster.address": None})
    assert "On Ray" in capsys.readouterr().err and on_ray == here and here["eval/score"] > 0.6
    wait_until(lambda: not actors("LearnerActor") + actors("SamplerActor"))


def test_plugins_reach_the_learners_on_ray(two_nodes, tiny, tmp_path):
    ray_settings = TWO_AND_TWO | {"cluster.address": two_nodes, "run.max_staleness": 1}
    assert_plugins_acted(train(tiny, tmp_path / "run", write_plugins(tmp_path) | ray_settings))


def test_memory_is_planned_again_for_a_model_that_fails_the_start_up_check(model_of, tmp_path, monkeypatch, two_nodes):
    """Gemma 2's config does not show that it takes the plain path."""
    plans = {True: MemoryPlan(4096, 4096, recompute=False), False: MemoryPlan(4096, 64, True, offload_sampler=True)}
    monkeypatch.setattr(launch, "plan_devices", lambda shape, *_: plans[shape.fast])
    settings = {"cluster.engine": "ray", "cluster.address": "auto", "run.steps": 1}
    assert train(model_of("gemma2"), tmp_path, settings).ok
    plan = open_run(tmp_path).header["plan"]
    assert (plan["fast_path"], plan["micro_batch_tokens"], plan["recompute"]) == (False, 64, True)
