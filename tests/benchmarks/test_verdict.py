import pytest

from benchmarks.race.verdict import verdict


def run(seconds, reached=True, rate=1e11):
    machine = {"cpu": "any", "has_bf16": False, "matmul": {"float32": rate}, "bandwidth": 1e10}
    return {"reached": reached, "seconds": seconds, "scores": [0.2, 0.7], "machine": machine}


def test_the_race_gives_the_range_over_seeds_and_says_if_the_sides_ran_apart():
    together = {"took_turns": True, "peer": "TRL 1.9.2"}
    runs = {"rollwise": {"0": run(10) | together, "1": run(20) | together}}
    runs["trl"] = {"0": run(80) | together, "1": run(100) | together}
    assert verdict(runs).endswith("from 5.0 to 8.0.\nThe peer was TRL 1.9.2.")
    runs["trl"]["1"] = run(100)
    assert "did not take turns" in verdict(runs)


@pytest.mark.parametrize(
    ("ours", "theirs", "said"),
    [
        (run(10), run(60, rate=5e10), "is 6.0 times sooner, or 3.0 at equal"),
        (run(10), run(60, reached=False), "is at least 6.0 times"),
        (run(10, reached=False), run(60), "is at most 6.0 times"),
        (run(10, reached=False), run(60, reached=False), "no ratio"),
    ],
)
def test_the_race_compares_common_seeds_and_says_when_a_time_is_only_a_bound(ours, theirs, said):
    assert said in verdict({"rollwise": {"0": ours, "1": run(1)}, "trl": {"0": theirs}})
