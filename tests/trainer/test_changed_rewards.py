"""Running the same call again after something that the reward reads has changed."""

import pytest

import rollwise
from rollwise.rewards.built_in import Choice
from rollwise.user_code import fingerprint
from tests.runs import ROWS, SMALL, digits, train

SCALE = {"digits": 1}
calls = 0


def scaled(scores):
    return [SCALE["digits"] * score for score in scores]


def reads_a_global(completions):
    global calls
    calls += 1
    return scaled(digits(completions))


def test_a_finished_run_names_the_global_that_changed_but_not_a_call_counter(tiny, tmp_path, monkeypatch):
    settings = {"run.steps": 1}
    first = train(tiny, tmp_path, settings, [reads_a_global])
    assert train(tiny, tmp_path, settings, [reads_a_global]) == first
    monkeypatch.setitem(SCALE, "digits", -1)
    with pytest.raises(rollwise.InputError, match=r"has finished.*\(SCALE in reads_a_global changed\)"):
        train(tiny, tmp_path, settings, [reads_a_global])
    assert train(tiny, tmp_path, settings | {"run.steps": 2}, [reads_a_global]).metrics[-1]["score/generated"] < 0


def test_a_counter_in_a_closure_is_no_edit(tiny, tmp_path):
    count = 0

    def counts(completions):
        nonlocal count
        count += 1
        return digits(completions)

    assert train(tiny, tmp_path, rewards=[counts]) == train(tiny, tmp_path, rewards=[counts])


def test_a_run_that_began_with_an_unreadable_reference_still_resumes(tiny, tmp_path, monkeypatch):
    rows = [*ROWS, {"prompt": "?", "answer": "Paris"}]
    with monkeypatch.context() as unchecked:
        unchecked.setattr(Choice, "unreadable", lambda *_: None)
        train(tiny, tmp_path, rewards=["choice", digits], rows=rows)
    assert train(tiny, tmp_path, {"run.steps": 3}, ["choice", digits], rows).metrics[-1]["step"] == 3


def test_a_probe_of_a_broken_reward_ends_with_its_error(tiny, monkeypatch):
    monkeypatch.setattr("rollwise.rollout.generator.MAX_OUTAGE_AT_START_S", 0)
    with pytest.raises(rollwise.RunError, match="ZeroDivisionError"):
        rollwise.probe(tiny, ROWS, [lambda completions: 1 / 0], SMALL)


def test_code_that_cannot_be_compared_under_another_python_is_named(tiny, tmp_path, monkeypatch, capsys):
    def without_source(scale):
        scope = {"__name__": "__main__", "digits": digits}
        exec(f"def typed(completions): return [{scale} * each for each in digits(completions)]", scope)
        return scope["typed"]

    first = train(tiny, tmp_path, {"run.steps": 1}, [without_source(1)])
    monkeypatch.setattr(fingerprint, "PYTHON", "4.0")
    assert train(tiny, tmp_path, {"run.steps": 1}, [without_source(2)]) == first
    assert "an edit to typed cannot be noticed" in capsys.readouterr().err
