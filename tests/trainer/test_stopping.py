"""Whole runs with rewards of every scale: how they end, and what the doctor and the probe say."""

import json
import re

import pytest
from safetensors.torch import load_file, save_file

import rollwise
from rollwise.cli.findings import print_probe
from rollwise.learner.checkpoints import CHECKSUMS
from rollwise.records.reading import CHECKPOINT_ROW
from tests.fixed_replies import save_fixed_model
from tests.runs import ROWS, SMALL, groups_of, text_of, train, untimed

SETTINGS = {"run.steps": 12, "batch.groups": 4, "batch.max_groups_tried": 6, "optimizer.lr": 0.2}
SETTINGS |= {"sampling.max_new_tokens": 1, "sampling.truncated": "keep"}
FROZEN = SETTINGS | {"optimizer.lr": 1e-9}
NEW_METRICS = ("range/", "all_prompts/", "groups/equal", "groups/repeated", "score/min", "score/max", "advantage/zero")


@pytest.fixture(scope="module")
def coin(tmp_path_factory):
    """Says yes or no at random, and learns to say either within a few steps."""
    folder = save_fixed_model(tmp_path_factory.mktemp("coin"), "yes", "no")
    # With these at zero too, the layer gets no gradient, so a high learning rate cannot wreck the model.
    weights = load_file(file := f"{folder}/model.safetensors")
    zeroed = {name: 0 * weight for name, weight in weights.items() if "_proj" in name}
    # The embedding's gradient is only rounding error, which Adam turns into a step of about the learning rate.
    # A large embedding makes that step negligible, and RMSNorm cancels its scale.
    large = {"model.embed_tokens.weight": 1000 * weights["model.embed_tokens.weight"]}
    save_file(weights | zeroed | large, file, {"format": "pt"})
    return folder


def pays(yes, no):
    def reward(completions, **_):
        return [yes if text_of(each) == "yes" else no for each in completions]

    return reward


def finding_ids(folder):
    return [finding.id for finding in rollwise.diagnose(folder).findings]


def as_released(folder):
    """Rewrites a run's metrics and positions as rollwise 0.1 recorded them, with 1 or more counted as right."""
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    with (folder / "metrics.jsonl").open("w") as file:
        for row in rows:
            groups = [group["episodes"] for group in groups_of(folder) if group["step"] == row["step"]]
            kinds = [{min(episode["parts"].values()) >= 1 for episode in group} for group in groups]
            row = {name: value for name, value in row.items() if not name.startswith(NEW_METRICS)}
            print(
                json.dumps(row | {"groups/right": kinds.count({True}), "groups/wrong": kinds.count({False})}), file=file
            )
    for position in folder.glob("checkpoints/*/position.json"):
        position.write_text(
            json.dumps({k: v for k, v in json.loads(position.read_text()).items() if k != "seen_rewards"})
        )
        for name in (CHECKSUMS, CHECKPOINT_ROW):
            (position.parent / name).unlink()


@pytest.mark.parametrize(
    "rewards",
    [
        [pays(2, 0), pays(0.5, 0.5)],
        [pays(0.8, 0), pays(0.2, 0)],
        [pays(0, -1)],
        [pays(1, 0), {"name": pays(0, 1), "weight": -1}],
    ],
    ids=["2 and 0.5", "0.8 and 0.2", "-1 and 0", "a negative weight"],
)
def test_mastery_is_a_success_on_any_scale(coin, tmp_path, rewards):
    result = train(coin, tmp_path, SETTINGS, rewards)
    assert result.ok and "100% were all right" in result.message and finding_ids(tmp_path) == []
    assert all(each["right"] == (each["text"] == "yes") for group in groups_of(tmp_path) for each in group["episodes"])
    # The trained model always gets one score, so only what the run saw can tell that it is the best.
    assert rollwise.evaluate(run=tmp_path, data=ROWS[:4], rewards=rewards)["eval/pass@1"] == 1


@pytest.mark.parametrize(
    ("values", "found", "pass_at_1"),
    [
        ([10], "flat_groups", None),
        ([2, 0.5], "flat_groups", None),
        ([0.8, 0.2], "flat_groups", None),
        # For these, the figures and the findings' ids go by the convention that rewards run from 0 to 1.
        ([0.5], "flat_groups", 0),
        ([-1], "flat_groups", 0),
        ([0], "too_hard", 0),
        ([1], "saturated", 1),
    ],
)
def test_one_score_of_unknown_worth_is_reported_and_not_judged(coin, tmp_path, capsys, values, found, pass_at_1):
    rewards = [pays(value, value) for value in values]
    result = train(coin, tmp_path, SETTINGS, rewards)
    assert result.ok == (values == [1]) and f"Every answer scored {sum(values):g}." in result.message
    assert all(row["groups/right"] == 0 for row in result.metrics) or values == [1]
    [finding], live = rollwise.diagnose(tmp_path).findings, capsys.readouterr().err
    probed = rollwise.probe(coin, ROWS, rewards, SMALL, groups=16)
    print_probe(probed)
    assert (finding.id, probed.findings[0].id, probed.pass_at.get(1)) == (found, found, pass_at_1)
    assert rollwise.evaluate(coin, ROWS[:4], rewards, SMALL).get("eval/pass@1") == pass_at_1
    for text in (result.message, str(finding), live, *capsys.readouterr()):
        assert "reward.functions[].range" in text
        assert not re.search("mastered|success|all wrong|all right|answer is right|easier|[Hh]arder", text)


@pytest.mark.parametrize(
    "reward",
    [
        {"name": pays(0.85, 0.85), "range": [0, 1]},
        lambda completions, answer: [
            2 / 3 if text_of(each) == "yes" else int(answer[0]) % 2 / 3 for each in completions
        ],
        lambda completions, answer: [float(text_of(each) == "yes" and int(answer[0]) > 1) for each in completions],
    ],
    ids=["always 0.85 of 1", "two tests of three", "a fifth of the prompts are impossible"],
)
def test_a_run_that_stops_short_of_the_best_score_fails_for_the_doctor_too(coin, tmp_path, reward):
    result = train(coin, tmp_path, SETTINGS | {"batch.groups": 8, "batch.max_groups_tried": 40}, [reward])
    assert not result.ok and "nothing to train on" in result.message
    assert "flat_groups" in finding_ids(tmp_path) and "mastered" not in rollwise.diagnose(tmp_path).summary


@pytest.mark.parametrize(("ends", "ok", "found"), [([10, 100], False, "too_hard"), ([0, 10], True, "saturated")])
def test_a_declared_range_settles_it(coin, tmp_path, ends, ok, found):
    result = train(coin, tmp_path, SETTINGS, [{"name": pays(10, 10), "range": ends}])
    assert (result.ok, finding_ids(tmp_path)) == (ok, [found]) and "declare reward" not in result.message


def test_a_value_outside_the_declared_range_is_pointed_out_once(coin, tmp_path, capsys):
    assert not train(coin, tmp_path, SETTINGS, [{"name": pays(10, 10), "range": [0, 1]}]).ok
    assert capsys.readouterr().err.count("returned 10, outside its range of 0 to 1") == 1


def test_a_resumed_run_remembers_the_best_score_that_it_saw(coin, tmp_path):
    def falls(completions, trainer_state):
        return pays(100 if trainer_state.global_step < 2 else 10, 10)(completions)

    settings = FROZEN | {"run.stop_on_collapse": False}
    whole = train(coin, tmp_path / "whole", settings, [falls])
    train(coin, tmp_path / "parts", settings | {"run.steps": 2}, [falls])
    parts = train(coin, tmp_path / "parts", settings, [falls])
    assert untimed(parts.metrics) == untimed(whole.metrics)
    assert groups_of(tmp_path / "parts") == groups_of(tmp_path / "whole")
    assert not parts.ok and "100% all wrong" in parts.message


@pytest.mark.parametrize(("top", "plateau", "ok"), [(5, 2, False), (5, 5, True), (100, 40, False), (100, 100, True)])
def test_a_graded_reward_is_mastered_only_at_its_highest_value(coin, tmp_path, top, plateau, ok):
    def graded(completions, trainer_state):
        return [plateau if trainer_state.global_step else top * place / 7 for place in range(len(completions))]

    assert train(coin, tmp_path, FROZEN | {"sampling.group_size": 8}, [graded]).ok == ok


def test_what_was_seen_is_forgotten_when_the_reward_changes(coin, tmp_path):
    train(coin, tmp_path, FROZEN | {"run.steps": 1}, [pays(100, 0)])

    def reward(completions):
        return [1.0] * len(completions)

    assert train(coin, tmp_path, FROZEN | {"run.stop_on_collapse": False}, [reward]).ok


@pytest.mark.parametrize(("reward", "ok", "found"), [(pays(0, -1), True, []), (pays(10, 10), False, ["flat_groups"])])
def test_a_released_runs_false_verdict_is_not_repeated(coin, tmp_path, reward, ok, found):
    train(coin, tmp_path / "run", SETTINGS, [reward])
    as_released(tmp_path / "run")
    assert finding_ids(tmp_path / "run") == found
    assert train(coin, tmp_path / "run", SETTINGS, [reward]).ok == ok
    assert train(coin, tmp_path / "run", SETTINGS | {"run.steps": 40}, [reward]).ok == ok


@pytest.mark.parametrize("group_filter", ["score", "none"])
def test_partial_credit_is_not_too_hard(coin, tmp_path, capsys, group_filter):
    def partial(completions, answer):
        """One prompt in ten has a right answer, and every group has different scores."""
        return [1.0 if (place, answer[0]) == (1, "0") else 0.01 * place for place in range(len(completions))]

    settings = {"run.steps": 3, "batch.groups": 8, "batch.filter": group_filter}
    assert [row["groups/trained"] for row in train(coin, tmp_path, settings, [partial]).metrics] == [8] * 3
    assert "too_hard" not in capsys.readouterr().err and "too_hard" not in finding_ids(tmp_path)
    probed = rollwise.probe(coin, ROWS, [partial], SMALL | settings)
    assert (probed.all_wrong, probed.mixed, probed.verdict) == (0, 1, "ready")


def test_cut_off_answers_that_are_kept_are_no_finding(tmp_path):
    model = save_fixed_model(tmp_path / "model", "yes", ("no", "no"))
    settings = {"run.steps": 2, "batch.groups": 8, "sampling.truncated": "keep"}
    assert train(model, tmp_path / "run", settings, [pays(1, 0)]).metrics[-1]["truncated/share"] > 0.3
    assert finding_ids(tmp_path / "run") == []
    assert rollwise.probe(model, ROWS, [pays(1, 0)], SMALL | settings).verdict == "ready"


def test_a_reward_that_exits_is_not_given_more_time(coin, tmp_path, capsys):
    def exits(completions, answer):
        if int(answer[0]) % 2:
            raise SystemExit(1)
        return pays(1, 0)(completions)

    train(coin, tmp_path, {"batch.groups": 8}, [exits])
    [finding], printed = rollwise.diagnose(tmp_path).findings, capsys.readouterr().err
    assert "sys.exit()" in finding.remedy and finding.remedy in printed and "timeout_s" not in printed


def test_groups_that_a_users_filter_rejects_are_not_called_wrong(coin, tmp_path):
    (file := tmp_path / "filters.py").write_text("def never(scores):\n    return False\n")
    settings = {"run.steps": 9, "batch.filter": f"{file}:never"}
    result = train(coin, tmp_path / "run", settings, [pays(1, 0)])
    [finding] = rollwise.diagnose(tmp_path / "run").findings
    assert not result.ok and "never rejected every group" in result.message and "wrong" not in result.message
    assert (finding.id, finding.remedy) == ("flat_groups", "batch.filter=score")
    assert rollwise.probe(coin, ROWS, [pays(1, 0)], SMALL | settings).verdict == "not_ready"


def test_a_users_filter_that_keeps_only_flat_groups_is_blamed_for_the_zero_gradient(coin, tmp_path, capsys):
    (file := tmp_path / "filters.py").write_text("def backwards(scores):\n    return len(set(scores)) == 1\n")
    settings = {"run.steps": 6, "batch.filter": f"{file}:backwards"}
    assert any(row["groups/trained"] for row in train(coin, tmp_path / "run", settings, [pays(1, 0)]).metrics)
    assert "no_update" not in capsys.readouterr().err
    probed = rollwise.probe(coin, ROWS, [pays(1, 0)], SMALL | settings)
    for findings in (rollwise.diagnose(tmp_path / "run").findings, probed.findings):
        assert [(each.id, each.remedy) for each in findings] == [("flat_groups", "batch.filter=score")]


def test_maxrl_with_no_positive_reward_is_told_why_it_learns_nothing(coin, tmp_path):
    train(coin, tmp_path, {"algorithm.preset": "maxrl", "run.steps": 4, "batch.groups": 8}, [pays(0, -1)])
    [finding] = rollwise.diagnose(tmp_path).findings
    assert (finding.id, finding.remedy) == ("no_update", "algorithm.advantage=grpo") and "positive" in finding.cause
    probed = rollwise.probe(coin, ROWS, [pays(0, -1)], SMALL | {"algorithm.preset": "maxrl"})
    assert [(each.id, each.remedy) for each in probed.findings] == [(finding.id, finding.remedy)]


def test_a_run_that_a_callback_ends_has_no_finding(coin, tmp_path):
    assert train(coin, tmp_path, SETTINGS, [pays(1, 0)], callbacks=lambda row: row["step"] == 1).ok
    assert (rollwise.diagnose(tmp_path).verdict, finding_ids(tmp_path)) == ("too_early", [])
