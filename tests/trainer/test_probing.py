"""The probe on a tiny model: its time limit, what it scores, and whether its commands work as printed."""

import json
import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

import rollwise
from rollwise.records.reading import open_run
from rollwise.rewards.judge import Judge
from rollwise.samplers.native.engine import NativeSampler
from rollwise.trainer import probe_sampling, training_run
from tests.release.commands import command
from tests.runs import SMALL, before_each_call

# A random model never writes the label, nor a right answer.
ROWS = [{"prompt": f"{number}?", "answer": f"today: {number % 10}"} for number in range(60)]
SETTINGS = SMALL | {"sampling.max_new_tokens": 64, "reward.functions": "exact"}
FILE = "it's my task.yaml"


@pytest.fixture(autouse=True)
def folder(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("rollwise.diagnosis.warm_start.STEPS", 2)
    write(ROWS)
    Path(FILE).write_text(yaml.safe_dump(SETTINGS | {"model.name": tiny, "data.train": "rows.jsonl"}))


def write(rows):
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def probe(*arguments, status=1):
    return command("probe", FILE, "--groups", "8", *arguments, status=status)


def follow(printed, monkeypatch):
    """Runs the printed commands. Returns each stage's task."""
    tasks, load = [], training_run.load_components

    def noting(task, *others, **keywords):
        tasks.append(task)
        return load(task, *others, **keywords)

    monkeypatch.setattr(training_run, "load_components", noting)
    first, second = [shlex.split(line) for line in printed.splitlines() if line.strip().startswith("rollwise train")]
    warmed, trained = command(*first[1:]), command(*second[1:], status=None)
    assert trained.status == 0 or "nothing to train on" in trained.stdout
    assert all(words not in warmed.stderr + trained.stderr for words in ("Resuming", "more than once"))
    warm, rl = (task.config for task in tasks)
    assert warm.is_supervised and not rl.is_supervised and rl.model.name == warm.run.dir != rl.run.dir
    assert (warm.run.steps, warm.batch.groups) == (2, 16)
    return tasks


@pytest.mark.parametrize(
    ("settings", "lr"),
    [
        (["run.eval_every=9", "batch.max_groups_tried=4", "optimizer.warmup_steps=2", "run.dir=my runs/a"], 5e-5),
        (["run.eval_every=9", "model.lora=true", "run.epochs=0.04", "model.overrides.rms_norm_eps=1e-3"], 5e-4),
    ],
)
def test_the_probes_commands_work_as_printed(monkeypatch, settings, lr):
    Path("runs/warm-start").mkdir(parents=True)
    printed = probe(*settings, "algorithm.preset=sapo", "data.system_prompt=a\t'$b'").stdout
    assert "wrong_format" in printed and "too_hard" not in printed
    warm, rl = follow(printed, monkeypatch)
    assert warm.config.run.dir != "runs/warm-start" and warm.config.data.system_prompt == "a\t'$b'"
    assert (warm.config.optimizer.lr, rl.config.optimizer.lr, rl.config.algorithm.loss) == (lr, 1e-3, "sapo")
    held_out = {each.row for each in rl.held_out}
    assert len(held_out) == 6 and held_out.isdisjoint(each.row for each in warm.train)
    assert rl.model_config.rms_norm_eps == warm.model_config.rms_norm_eps


def test_the_commands_work_with_a_loss_among_the_arguments_and_completions_missing(monkeypatch):
    write([{"prompt": row["prompt"], "key": row["answer"][-1]} for row in ROWS[50:]])
    Path("rows.jsonl").rename("test.jsonl")
    rows = [{"prompt": row["prompt"], "key": row["answer"][-1], "solution": row["answer"]} for row in ROWS[:50]]
    write([rows[0] | {"solution": None}, *rows[1:]])
    Path("reward.py").write_text(
        "def labelled(completions, key, **_):\n"
        "    return [float(text == f'today: {each}') for text, each in zip(completions, key)]\n"
    )
    arguments = "algorithm.loss=gspo", "algorithm.kl_coef=0.1", "data.eval=test.jsonl"
    warm, rl = follow(probe(*arguments, "reward.functions=reward.py:labelled").stdout, monkeypatch)
    assert (len(warm.train), warm.config.algorithm.kl_coef) == (49, 0)
    assert (len(rl.train), len(rl.held_out), rl.config.algorithm.loss) == (50, 10, "gspo")


def test_the_doctors_commands_work_as_printed_and_come_with_a_condition(monkeypatch):
    ran = command("train", FILE, "run.dir=runs/a b", "run.steps=3", "batch.max_groups_tried=8", status=1)
    assert "algorithm.preset=sft" in ran.stdout.partition("nothing to train on")[2]
    Path("runs/a b").rename("runs/moved b")
    printed = command("doctor", "runs/moved b", status=1).stdout
    assert "too_hard" in printed and "only if" in printed and "algorithm.preset=sft" in ran.stdout + ran.stderr
    before = open_run("runs/moved b").metrics()
    follow(printed, monkeypatch)
    assert open_run("runs/moved b").metrics() == before


def test_from_python_the_warm_start_is_two_calls(tiny):
    [finding] = rollwise.probe(tiny, ROWS, config=SETTINGS, groups=8).findings
    first, second = (line.strip() for line in finding.remedy.splitlines()[1:])
    names = {"rollwise": rollwise, "tiny": tiny, "same": {"data": ROWS, "config": SETTINGS}}
    warmed = eval(first.replace("...", "tiny, **same"), names)
    trained = eval(second.replace("...", "**same"), names)
    assert open_run(trained.run_dir).config.model.name == str(warmed.run_dir)


def test_no_warm_start_where_the_answer_does_not_earn_the_reward(tiny):
    def tagged(completions, answer, **_):
        return [float(text == f"<{each}>") for text, each in zip(completions, answer, strict=True)]

    rejected, finding = rollwise.probe(tiny, ROWS, tagged, SETTINGS, groups=12).findings
    assert (rejected.id, finding.id, finding.remedy) == ("reference_rejected", "too_hard", "sampling.group_size=16")
    rows = [row | {"shown": f"<{row['answer']}>"} for row in ROWS]
    found = rollwise.probe(tiny, rows, tagged, SETTINGS, groups=12)
    assert found.reference.column == "shown" and "'data.completion_column': 'shown'" in found.findings[0].remedy


def test_a_model_that_lacks_room_is_told_so(tiny):
    def long_enough(completions, **_):
        return [float(len(text) > 12) for text in completions]

    found = rollwise.probe(tiny, ROWS, long_enough, SETTINGS | {"sampling.max_new_tokens": 2}, groups=8)
    assert [finding.id for finding in found.findings] == ["truncation"] and found.advised_max_new_tokens > 12
    assert found.score.mean == 0 < found.longer.score.low and found.longer.helps


def test_a_judge_is_not_asked_about_the_format_unless_the_user_says_so(monkeypatch):
    asked = []

    async def judge(self, request):
        asked.extend(request.texts)
        return [float(text == request.prompt.answer) for text in request.texts]

    monkeypatch.setattr(Judge, "__call__", judge)
    setting = "reward.functions=[{name: judge, args: {url: 'http://127.0.0.1:1/v1', model: m}}]"
    [finding] = probe(setting, "--groups", "12", "--json").json()["findings"]
    assert "--rescore" in finding["evidence"] and not {row["answer"] for row in ROWS} & set(asked)
    found = probe(setting, "--rescore", "--json").json()
    assert found["findings"][0]["id"] == "wrong_format" and len(found["warm_start"]) == 2


def test_it_keeps_to_its_time_and_says_what_the_verdict_rests_on(monkeypatch):
    steps = []  # the clock: a second for each decoding step
    before_each_call(monkeypatch, NativeSampler, "step", steps.append)
    monkeypatch.setattr(probe_sampling, "time", SimpleNamespace(monotonic=lambda: len(steps)))
    found = probe("sampling.max_new_tokens=16", "--groups", "500", "--seconds", "50")
    assert " of 500 groups" in found.stdout and "answers, after 10 of 50 s" in found.stderr
    assert "ran out of time" in found.stdout and len(steps) == 50
    assert "Raise --seconds" in probe("--seconds", "0.5", status=None).stderr
    assert "--seconds must be above 0" in probe("--seconds", "0", status=2).stderr


def test_the_default_time_gives_way_until_there_are_two_groups(monkeypatch):
    monkeypatch.setattr(probe_sampling, "DEFAULT_SECONDS", 1e-9)
    found = probe("--json").json()
    assert 2 <= found["groups"] <= 4 < found["groups_asked"] and found["longer"] is None


def test_supervised_settings_are_probed_on_their_rewards(tiny):
    chats = [
        {"messages": [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["answer"]}]}
        for row in ROWS
    ]
    found = rollwise.probe(tiny, chats, config=SETTINGS | {"algorithm.preset": "sft"}, groups=8)
    assert found.findings[0].id == "wrong_format" and "these settings" in found.findings[0].remedy
    assert found.answers[0].prompt.endswith("?") and found.answers[0].reference.startswith("today")


@pytest.mark.parametrize(
    "settings",
    [
        ["algorithm.preset=sft", "reward.functions=[]"],
        ["algorithm.preset=distill", "teacher.name=other", "reward.functions=[{name: exact, monitor: true}]"],
    ],
)
def test_settings_with_no_score_are_refused(settings):
    assert "none that counts in the score" in probe(*settings, status=2).stderr


def test_a_monitor_and_a_teacher_change_no_verdict():
    rewards = "reward.functions=[exact, {name: regex, args: {pattern: '.*'}, monitor: true}]"
    found = probe(rewards, "algorithm.preset=distill", "teacher.name=other", "sampling.group_size=1", "--json").json()
    assert found["score"]["mean"] == 0 and found["findings"][0]["id"] == "wrong_format"
