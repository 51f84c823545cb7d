"""The commands that load a model, as a user runs them."""

import importlib.metadata
import io
import json
import shutil
import signal
import subprocess
import sys
from statistics import fmean

import psutil
import pytest
import torch
from rich.console import Console

import rollwise
from rollwise.cli import main
from rollwise.cli.progress import TerminalLogger
from rollwise.records.reading import open_run
from tests.cli import without_torch
from tests.runs import ROWS, as_arguments, same_weights, train, weights_of, write_task
from tests.tiny import make_tokenizer, plain_model


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["rollwise", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main.main()
        return ended.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def task(tiny, tmp_path):
    return write_task(tmp_path) | {"model.name": tiny, "run.dir": str(tmp_path / "run")}


def test_train_prints_plain_lines_and_the_score_before_and_after(command, task, tmp_path):
    status, out, _ = command("train", *as_arguments(task | {"run.eval_every": 2}))
    rows = open_run(tmp_path / "run").metrics()
    assert status == 0 and "\x1b" not in out and "step 2/2  score" in out
    assert f"before: {rows[0]['eval/score']:.3f}" in out and f"after:  {rows[2]['eval/score']:.3f}" in out
    assert (tmp_path / "run/report.html").exists()
    status, out, _ = command("train", *as_arguments(task | {"run.eval_every": 2}), "--json")
    assert status == 0 and json.loads(out)["metrics"] == rows
    assert command("train", tmp_path / "run/config.yaml", "run.steps=3")[0] == 0
    assert open_run(tmp_path / "run").checkpoint_steps()[-1] == 3


def test_exit_status_tells_bad_input_from_a_fault(command, task):
    status, _, said = command("train", *as_arguments(task), "optimizer.learning_rat=1")
    assert status == 2 and "optimizer.lr" in said
    status, out, _ = command(
        "train", *as_arguments(task | {"reward.functions": "exact", "batch.min_std": 5, "run.steps": 9})
    )
    assert status == 1 and "nothing to train on" in out


def test_any_checkpoint_can_be_evaluated_and_exported(command, task, tmp_path):
    settings = task | {"run.eval_every": 1, "run.checkpoint_every": 1, "optimizer.lr": 0.01, "eval.samples": 2}
    command("train", *as_arguments(settings | {"run.steps": 1}))
    run, first = tmp_path / "run", weights_of(tmp_path / "run")
    command("train", *as_arguments(settings))
    rows = open_run(run).metrics()
    assert len({row["eval/score"] for row in rows}) == 3
    for arguments, step in [
        ((run,), 2),
        ((run, "--step", 1), 1),
        ((run / "checkpoints/step-1",), 1),
        (as_arguments(settings), 0),
    ]:
        status, out, _ = command("eval", *arguments, "--json")
        assert status == 0 and json.loads(out) == {name: rows[step][name] for name in json.loads(out)}
    assert "pass@2" in command("eval", run, "--step", "best")[1]

    assert command("export", run, tmp_path / "first/model", "--step", 1)[0] == 0
    assert same_weights(weights_of(tmp_path / "first"), first)
    assert command("export", run, tmp_path / "first")[0] == 2
    status, _, said = command("export", run, tmp_path / "other", "--step", 7)
    assert status == 2 and "It has 1, 2" in said


def test_a_lora_checkpoint_is_exported_merged(command, tiny, tmp_path):
    train(tiny, tmp_path / "run", {"model.lora": True})
    assert command("export", tmp_path / "run", tmp_path / "out/model")[0] == 0
    assert same_weights(weights_of(tmp_path / "out"), weights_of(tmp_path / "run"))


def test_greedy_evaluation_of_one_sample_equals_generate(tiny):
    tokenizer, model, rows = make_tokenizer(), plain_model(tiny), ROWS[:6]
    lengths = []
    for row in rows:
        inputs = tokenizer.apply_chat_template([{"role": "user", "content": row["prompt"]}], add_generation_prompt=True)
        ids = torch.tensor([inputs["input_ids"]])
        lengths.append(
            model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=9)[0, ids.shape[1] :].sum().item()
        )
    config = {"eval": {"temperature": 0, "max_new_tokens": 9}, "sampling.max_new_tokens": 16, "model.dtype": "float32"}
    figures = rollwise.evaluate(tiny, rows, lambda completion_ids: [sum(ids) for ids in completion_ids], config)
    assert figures["eval/score"] == pytest.approx(fmean(lengths))
    assert figures["eval/low"] <= figures["eval/score"] <= figures["eval/high"] and figures["eval/prompts"] == 6


def test_each_source_has_its_own_figures(tiny, tmp_path):
    for name in ("easy", "hard"):
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row | {"kind": name}) + "\n" for row in ROWS[:5]))
    sources = [{"source": str(tmp_path / f"{name}.jsonl"), "name": name} for name in ("easy", "hard")]
    settings = {"data": {"train": sources, "eval": sources}, "batch.filter": "none", "sampling.truncated": "keep"}
    settings |= {"batch.groups": 10, "run.steps": 1}
    row = train(
        tiny, tmp_path / "run", settings, [lambda kind: [float(each == "easy") for each in kind]], rows=None
    ).metrics[1]
    assert [row[f"eval/{name}score"] for name in ("", "source/easy/", "source/hard/")] == [0.5, 1, 0]
    assert (row["source/easy/score"], row["source/hard/score"], row["eval/source/easy/pass@1"]) == (1, 0, 1)


def test_probe_names_truncation_and_measures_a_limit_that_would_do(command, model_of, task, tmp_path):
    settings = task | {"model.name": model_of(max_position_embeddings=2048), "sampling.max_new_tokens": 3}
    status, out, _ = command("probe", *as_arguments(settings), "--json")
    finding = json.loads(out)["findings"][0]
    assert status == 1 and finding["id"] == "truncation" and not (tmp_path / "run").exists()
    status, out, _ = command("probe", *as_arguments(settings), *finding["remedy"].split())
    assert status == 0, out


@pytest.mark.parametrize(("number", "staleness"), [(signal.SIGTERM, 2), (signal.SIGINT, 0)])
def test_a_signal_saves_and_leaves_no_process(task, tmp_path, number, staleness):
    arguments = as_arguments(task | {"run.steps": 10_000, "optimizer.lr": 1e-5, "run.max_staleness": staleness})
    with subprocess.Popen(
        [sys.executable, "-m", "rollwise", "train", *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            assert any(line.startswith("step 3/") for line in process.stdout)
            workers = psutil.Process(process.pid).children(recursive=True)
            process.send_signal(number)
            _, said = process.communicate(timeout=60)
        finally:
            process.kill()
    assert process.returncode == 128 + number and "same command resumes" in said and "Traceback" not in said
    assert workers and not psutil.wait_procs(workers, timeout=5)[1]
    run = open_run(tmp_path / "run")
    assert run.checkpoint_steps() == [run.metrics()[-1]["step"]]


def test_torch_is_not_imported_to_refuse_bad_input_or_by_commands_that_need_no_model(tiny, tmp_path):
    settings = write_task(tmp_path) | {"reward.isolate": False, "run.dir": str(tmp_path / "finished")}
    run = rollwise.train(tiny, config=settings).run_dir
    program = [sys.executable, without_torch.__file__, run]
    done = subprocess.run(program, capture_output=True, text=True, check=False, cwd=tmp_path)
    assert done.returncode == 0, done.stderr[-2000:]


@pytest.mark.parametrize(
    "line",
    [
        "train model.name={huge}",
        "train model.name={tiny} algorithm.preset=distill teacher.name={huge}",
        "probe model.name={huge}",
        "eval model.name={huge}",
        "serve {huge} --port 0",
    ],
)
def test_a_model_that_cannot_fit_is_refused_before_its_weights_are_opened(command, tiny, tmp_path, line):
    huge = shutil.copytree(tiny, tmp_path / "huge")
    config = json.loads((huge / "config.json").read_text()) | {"intermediate_size": 2**36}
    (huge / "config.json").write_text(json.dumps(config))
    (huge / "model.safetensors").write_text("not weights")
    settings = write_task(tmp_path) | {"reward.isolate": False, "run.dir": str(tmp_path / "run")}
    words = [word.format(huge=huge, tiny=tiny) for word in line.split()]
    status, _, said = command(*words, *([] if words[0] == "serve" else as_arguments(settings)))
    assert status == 2 and "needs about" in said, said


def test_the_terminal_view_has_a_bar_the_time_left_and_the_trend():
    console = Console(file=io.StringIO(), force_terminal=True, width=100)
    logger = TerminalLogger(console)
    logger.begin([], steps=100)
    usual = {"groups/trained": 8, "groups/generated": 9, "length/mean": 3, "truncated/share": 0, "time/step": 30}
    for step in range(1, 9):
        logger.stepped(usual | {"step": step, "score/generated": (step - 1) / 7})
    logger.notice("[bold]\x1b]0;title\x07")
    logger.live.stop()
    shown = console.file.getvalue()
    assert all(part in shown for part in ("step 8/100", "0:46:00 left", "▁▂▃▄▅▆▇█", "━", "[bold]"))
    assert "\x1b]0" not in shown


def test_the_probe_leaves_shaping_out_of_what_is_right(tiny):
    rewards = [lambda completions: [1.0] * len(completions), "think_format"]
    config = {"sampling": {"max_new_tokens": 200, "group_size": 4}, "reward.isolate": False}
    probed = rollwise.probe(tiny, ROWS, rewards, config, groups=8)
    assert probed.pass_at[1] == probed.all_right == 1 and probed.findings[0].id == "saturated"


def test_version(command):
    assert command("--version") == (0, f"rollwise {importlib.metadata.version('rollwise')}\n", "")
