"""What goes on at the same time. Each test waits for an event, and none for a time."""

import threading
import time

import pytest

from rollwise.learner.learner import PolicyLearner
from rollwise.rewards.scorer import Scorer
from rollwise.samplers.native.engine import NativeSampler
from tests.runs import before_each_call, digits, groups_of, train

KEEP_ALL = {"sampling.truncated": "keep", "batch.filter": "none"}


@pytest.mark.parametrize("staleness", [1, 2])
def test_sampling_and_scoring_go_on_while_the_learner_works_and_stop_at_the_limit(
    tiny, tmp_path, monkeypatch, staleness
):
    scored, counts = threading.Semaphore(0), []

    def counting(completions, **_):
        counts.append(1)
        scored.release()
        return digits(completions)

    def wait_for_the_batches_ahead(learner, samples, step, stop_signal):
        if step == 1:
            assert all(scored.acquire(timeout=30) for _ in range(2 * (staleness + 1)))
            assert not scored.acquire(timeout=0.3)

    before_each_call(monkeypatch, PolicyLearner, "learn", wait_for_the_batches_ahead)
    rows = train(tiny, tmp_path, KEEP_ALL | {"run.steps": 5, "run.max_staleness": staleness}, [counting]).metrics
    assert rows[staleness]["staleness/max"] == staleness
    assert len(counts) == 10  # nothing was sampled that could not be trained on


def test_scoring_overlaps_sampling_even_in_a_synchronous_run(tiny, tmp_path, monkeypatch):
    events = []
    before_each_call(monkeypatch, Scorer, "submit", lambda *_: events.append("score"))
    before_each_call(monkeypatch, NativeSampler, "step", lambda *_: events.append("sample"))
    train(tiny, tmp_path, KEEP_ALL | {"run.steps": 1, "batch.groups": 8, "sampling.max_new_tokens": 80})
    assert "sample" in events[events.index("score") :]


@pytest.mark.parametrize("staleness", [0, 1])
def test_a_slow_weight_update_keeps_training_moving_within_the_limit(tiny, tmp_path, monkeypatch, staleness):
    before_each_call(monkeypatch, NativeSampler, "update", lambda *_: time.sleep(0.1))
    rows = train(tiny, tmp_path, {"run.steps": 6, "run.max_staleness": staleness}).metrics
    assert [row["groups/trained"] for row in rows] == [2] * 6
    assert max(row["staleness/max"] for row in rows) <= staleness


def test_long_episodes_are_not_starved_by_short_ones(tiny, tmp_path):
    settings = {"run.steps": 8, "run.max_staleness": 2, "sampling.max_new_tokens": 120}
    train(tiny, tmp_path, KEEP_ALL | settings | {"optimizer.lr": 1e-9})  # so that the lengths do not depend on timing
    groups = groups_of(tmp_path)
    longest = [max(episode["length"] for episode in group["episodes"]) for group in groups]
    assert max(longest) > 3 * min(longest)
    assert [(group["serial"], group["fate"]) for group in groups] == [(serial, "trained") for serial in range(16)]


@pytest.mark.parametrize("staleness", [0, 2])
def test_an_error_in_the_sampler_ends_the_run_as_itself(tiny, tmp_path, monkeypatch, staleness):
    def fail(sampler):
        if sampler.version >= 2:
            raise ArithmeticError("the original")

    before_each_call(monkeypatch, NativeSampler, "step", fail)
    with pytest.raises(ArithmeticError, match="the original"):
        train(tiny, tmp_path, {"run.steps": 50, "run.max_staleness": staleness})
    assert not any(thread.name == "sampling" for thread in threading.enumerate())
