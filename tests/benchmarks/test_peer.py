"""The search for TRL's best settings and its cache, on made-up timings."""

import argparse
from dataclasses import replace

import pytest

from benchmarks.machine import Machine
from benchmarks.peer.cache import cache_file, cached_fastest
from benchmarks.peer.choosing import cache_key, choices_for
from benchmarks.peer.search import Choices, Timing, fastest
from benchmarks.peer.settings import Peer, peer_argument
from benchmarks.sides.job import Job

CHOICES = Choices(("old", "new"), ("float32",), ("generate", "continuous_batching"), (1, 2, 4, 8, 16, 32), 2)
JOB = Job([{"prompt": "a"}], steps=1, groups=3, group_size=8, new_tokens=4)
MACHINE = Machine("a CPU", True, {"float32": 1e11, "bfloat16": 2e11}, 1e10)
LEARNING = {1: 90, 2: 60, 4: 40, 8: 30, 16: 70, 32: 80}


class Trials:
    """Steps whose phases take the given times, and which are abandoned as real ones are."""

    def __init__(
        self, sample=lambda peer: 20, learn=lambda peer: LEARNING[peer.micro_batch] + 20 * (peer.version == "new")
    ):
        self.sample, self.learn, self.made = sample, learn, []

    def __call__(self, peer, limits):
        self.made.append((peer, limits))
        sample, seconds = self.sample(peer), self.sample(peer) + self.learn(peer)
        return Timing(stopped="slow") if sample > limits.sample or seconds > limits.seconds else Timing(seconds, sample)


def slow_batching(peer):
    return 20 if peer.mode == "generate" else 50


@pytest.fixture(autouse=True)
def cache_home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def test_it_climbs_to_the_best_micro_batch_and_stops_after_a_slower_one():
    trials = Trials(slow_batching)
    assert fastest(CHOICES, trials) == Peer("old", micro_batch=8)
    assert 32 not in {peer.micro_batch for peer, _ in trials.made}
    assert len({peer for peer, _ in trials.made}) == len(trials.made)


def test_a_version_that_loses_at_the_others_settings_can_win_at_its_own():
    trials = Trials(
        slow_batching, lambda peer: {("old", 2): 50, ("new", 1): 20}.get((peer.version, peer.micro_batch), 99)
    )
    assert fastest(CHOICES, trials) == Peer("new", micro_batch=1)


def test_trials_are_limited_by_the_best_step_and_other_modes_by_its_sampling():
    trials = Trials(slow_batching)
    fastest(CHOICES, trials)
    first, other_mode, other_size = (limits for _, limits in trials.made[:3])
    assert (first, other_mode, other_size) == (Timing(), Timing(1.1 * 80, 1.1 * 20), Timing(1.1 * 80))


def test_a_close_result_is_settled_by_two_more_steps():
    seconds = iter([50, 52, 60, 55])
    choices = replace(CHOICES, modes=("generate",), micro_batches=(2,))
    assert fastest(choices, lambda *_: Timing(next(seconds), 1)).version == "new"


@pytest.mark.parametrize(("float32_weights", "weights"), [(False, "bfloat16"), (True, "float32")])
def test_continuous_batching_rounds_the_weights_so_a_race_may_not_use_it_in_bfloat16(float32_weights, weights):
    choices = replace(CHOICES, precisions=("bfloat16 autocast",), float32_weights=float32_weights)
    assert fastest(choices, Trials(lambda peer: 50 if peer.mode == "generate" else 5)).weights == weights


def test_the_choice_is_cached_until_the_key_changes_or_a_search_is_asked_for():
    choice, trials = cached_fastest({"threads": 2}, CHOICES, Trials(slow_batching)), Trials(slow_batching)
    assert (cached_fastest({"threads": 2}, CHOICES, trials), trials.made) == (choice, [])
    other = Trials(slow_batching, lambda peer: 20 * peer.micro_batch + 20 * (peer.version == "new"))
    assert cached_fastest({"threads": 4}, CHOICES, other).micro_batch == 1
    assert cached_fastest({"threads": 2}, CHOICES, other, again=True).micro_batch == 1
    cache_file({"threads": 2}).write_text("{")
    assert cached_fastest({"threads": 2}, CHOICES, trials) == choice


def test_an_interrupted_search_goes_on_from_its_trials():
    whole, before, after = (Trials(slow_batching) for _ in range(3))

    def interrupted(peer, limits):
        if len(before.made) == 3:
            raise KeyboardInterrupt
        return before(peer, limits)

    with pytest.raises(KeyboardInterrupt):
        cached_fastest({}, CHOICES, interrupted)
    assert cached_fastest({}, CHOICES, after) == fastest(CHOICES, whole)
    assert before.made + after.made == whole.made


def test_a_search_in_which_every_step_fails_says_why_and_is_not_cached():
    with pytest.raises(SystemExit, match="no such model"):
        cached_fastest({}, CHOICES, lambda *_: Timing(stopped="failed: no such model"))
    assert not cache_file({}).exists()


def test_the_key_tells_jobs_and_machines_apart_but_ignores_drift_and_folders():
    def key(job=JOB, machine=MACHINE, choices=CHOICES, **config):
        return cache_file(cache_key(job, choices, machine, config))

    jobs = [replace(JOB, **change) for change in ({"lora_rank": 16}, {"turns": 4}, {"rows": []}, {"model": "other"})]
    others = [key(machine=replace(MACHINE, name="b")), key(choices=replace(CHOICES, versions=("old",))), key(layers=3)]
    assert len({key(), *map(key, jobs), *others}) == 8
    assert key(replace(JOB, model="/a/m")) == key(replace(JOB, model="/b/m"), replace(MACHINE, bandwidth=1))


def test_the_choices_suit_the_job():
    plain, race = choices_for(JOB, 16, MACHINE), choices_for(replace(JOB, scored=True, turns=2), 2, MACHINE)
    assert (plain.micro_batches, plain.micro_batch) == ([1, 2, 4, 8, 24], 8)
    assert plain.precisions == ["bfloat16 weights", "bfloat16 autocast", "float32"]
    assert race.precisions == ["bfloat16 autocast", "float32"]
    assert set(race.modes) - set(plain.modes) == {"kept_cache"}


def test_settings_without_a_version_or_a_mode_mean_the_installed_trl_with_generate():
    peer = peer_argument('{"bf16": false, "micro_batch": 2}')
    assert str(peer) == f"TRL {Peer().version}, generate, float32, micro-batch 2"


@pytest.mark.parametrize(
    "text", ["{", "[1]", '{"mode": "fast"}', '{"size": 2}', '{"micro_batch": 0}', '{"bf16": "no"}']
)
def test_bad_settings_are_refused(text):
    with pytest.raises(argparse.ArgumentTypeError, match="Give an object"):
        peer_argument(text)
