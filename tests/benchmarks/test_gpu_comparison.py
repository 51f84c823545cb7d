"""The order of the sides, and the verdict. Scripted programs stand in for the trainers."""

import pytest

from benchmarks import gpu_comparison
from benchmarks.machine import Machine
from benchmarks.peer.settings import Peer
from benchmarks.turns import Program, ProgramError
from tests.tiny import GROUPED

SHAPE = GROUPED | {"model_type": "qwen3", "vocab_size": 50, "head_dim": 8}
SIZES = gpu_comparison.Sizes(prompt_tokens=5, new_tokens=6, groups=1, group_size=2)
MACHINE = Machine("slow", True, {"bfloat16": 1e6}, 1e6)


class Scripted:
    running = 0

    def __init__(self, job, sample, learn):
        groups = [{"prompt": job.rows[0]["prompt"], "lengths": [6, 6]}]
        step = {"groups": groups, "seconds": sample + learn, "sample": sample, "learn": learn, "peak_bytes": 1}
        self.steps = [step | {"sample": 1e3, "learn": 1e3}, step, step] if sample else []

    def __enter__(self):
        Scripted.running += 1
        assert Scripted.running == 1

    def __exit__(self, *_):
        Scripted.running -= 1

    def turn(self):
        if not self.steps:
            raise ProgramError("Traceback\nout of memory")
        return self.steps.pop(0)


def test_sides_run_one_at_a_time_and_each_phase_meets_the_quickest_trl(monkeypatch):
    seconds = {1: (8, 1), 2: (0, 0), 4: (6, 9)}  # by TRL's micro-batch
    monkeypatch.setattr(gpu_comparison, "in_fresh_process", lambda function, *arguments: function(*arguments))
    monkeypatch.setattr(gpu_comparison, "start_rollwise", lambda job: Scripted(job, 2, 2))
    monkeypatch.setattr(gpu_comparison, "start_trl", lambda job, peer: Scripted(job, *seconds[peer.micro_batch]))
    peers = [Peer("1.0", micro_batch=size) for size in seconds]
    first, *_, result = gpu_comparison.compare(SHAPE, SIZES, peers, MACHINE, "cpu", lambda: 600)
    assert first["faults"] == ["no TRL finished its steps"] and result["faults"] == []
    assert (result["sample_peer"], result["sample_speedup_range"]) == (str(peers[2]), [3, 3])
    assert (result["learn_peer"], result["learn_speedup_range"]) == (str(peers[0]), [0.5, 0.5])
    assert list(result["aims"].values()) == [True, False, True]
    assert f"{peers[1]}: failed: out of memory" in gpu_comparison.describe(result)


def test_a_side_is_ended_when_the_time_is_up(tmp_path):
    (tmp_path / "stuck.py").write_text("import time; time.sleep(60)")
    program = Program("stuck", {}, packages=tmp_path)
    with pytest.raises(ProgramError, match="the time ran out"):
        gpu_comparison.take_steps(program, 1, gpu_comparison.MIN_LIMIT_S)
    assert program.process.returncode < 0
