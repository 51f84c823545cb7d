"""Damaged checkpoints and records, and faults around a run, lose no work."""

import json
import os
import random
import shutil
import subprocess
import sys

import pytest

import rollwise
from rollwise.learner.optimizer import Optimizer
from rollwise.records.reading import open_run
from rollwise.trainer.export import export_checkpoint, find_checkpoint
from tests.runs import as_arguments, before_each_call, digits, same_weights, train, weights_of, write_task
from tests.trainer.test_resuming import assert_same_run

EVERY_TWO = {"run.steps": 4, "run.checkpoint_every": 2}


@pytest.fixture(scope="module")
def whole(tiny, tmp_path_factory):
    """Runs of 4 and of 6 steps."""
    return [train(tiny, tmp_path_factory.mktemp("run"), EVERY_TWO | {"run.steps": steps}).run_dir for steps in (4, 6)]


def overwrite(path):
    data = bytearray(path.read_bytes())
    data[-8192:-4096] = random.Random(0).randbytes(4096)
    path.write_bytes(data)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-4] ^= 1
    path.write_bytes(data)


def change_a_number(path):
    path.write_text(json.dumps(json.loads(path.read_text()) | {"next_serial": 99}))


def as_the_first_release_wrote(damage):
    def without_checksums(path):
        for name in ("checksums.json", "metrics.json"):
            for file in path.parents[1].glob(f"*/{name}"):
                file.unlink()
        damage(path)

    return without_checksums


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("optimizer.safetensors", overwrite),
        ("weights.safetensors", flip_a_bit),
        ("weights.safetensors", os.unlink),
        ("position.json", change_a_number),
        ("checksums.json", lambda path: os.truncate(path, 20)),
        ("checksums.json", os.unlink),
        ("position.json", as_the_first_release_wrote(lambda path: path.write_text("{}"))),
        ("optimizer.safetensors", as_the_first_release_wrote(overwrite)),
        ("weights.safetensors", as_the_first_release_wrote(lambda path: os.truncate(path, 9000))),
    ],
)
def test_resuming_falls_back_to_the_last_whole_checkpoint(tiny, whole, tmp_path, capsys, name, damage):
    folder = shutil.copytree(whole[0], tmp_path / "run")
    damage(folder / "checkpoints/step-4" / name)
    train(tiny, folder, EVERY_TWO | {"run.steps": 6})
    said = capsys.readouterr().err
    assert f"step-4/{name}" in said and "from step 2" in said
    assert_same_run(whole[1], folder)
    assert (folder / "checkpoints/damaged-step-4").is_dir()


def test_damaged_weights_are_never_exported(whole, tmp_path):
    folder = shutil.copytree(whole[0], tmp_path / "run")
    flip_a_bit(folder / "checkpoints/step-4/weights.safetensors")
    with pytest.raises(rollwise.InputError, match=r"weights\.safetensors does not match its checksum"):
        export_checkpoint(folder, tmp_path / "out", None)
    assert export_checkpoint(folder, tmp_path / "out", 2).name == "step-2"


def test_weights_that_are_not_finite_displace_no_checkpoint_and_no_model(tiny, whole, tmp_path, monkeypatch):
    def poison(optimizer, *_):
        next(iter(optimizer.state.values())).fill_(float("nan"))

    folder = shutil.copytree(whole[0], tmp_path / "run")
    before_each_call(monkeypatch, Optimizer, "step", poison)
    with pytest.raises(rollwise.RunError, match="not finite, so this step is not saved"):
        train(tiny, folder, {"run.steps": 5, "run.keep_checkpoints": 1})
    assert open_run(folder).checkpoint_steps() == [2, 4] and same_weights(weights_of(folder), weights_of(whole[0]))


def without_step(path):
    lines = path.read_text().splitlines()
    lines[2] = json.dumps({name: value for name, value in json.loads(lines[2]).items() if name != "step"})
    path.write_text("\n".join(lines) + "\n")


@pytest.mark.parametrize(("damage", "words"), [(os.unlink, "is missing"), (without_step, "line 3, is damaged")])
@pytest.mark.parametrize("released", [False, True])
def test_the_best_checkpoint_outlives_its_metrics_and_the_loss_is_told(tiny, tmp_path, capsys, damage, words, released):
    def peaks_at_two(completions, prompts, trainer_state, **_):
        return [float(trainer_state.global_step == 2)] if prompts[0] == "a" else digits(completions)

    def run(steps):
        settings = {"run.steps": steps, "run.eval_every": 1, "run.keep_checkpoints": 1}
        return train(tiny, tmp_path, settings, [peaks_at_two], eval_data=[{"prompt": "a", "answer": "1"}])

    run(4)
    for file in tmp_path.glob("checkpoints/*/metrics.json") if released else ():
        file.unlink()
    damage(tmp_path / "metrics.jsonl")
    assert run(6).ok and 2 in open_run(tmp_path).checkpoint_steps()
    assert words in capsys.readouterr().err
    assert released or find_checkpoint(tmp_path, "best")[1].name == "step-2"


def test_a_row_with_no_step_is_named_by_its_line(whole, tmp_path):
    folder = shutil.copytree(whole[0], tmp_path / "run")
    without_step(folder / "metrics.jsonl")
    with pytest.raises(rollwise.InputError, match="line 3, is damaged"):
        rollwise.diagnose(folder)


def test_metrics_that_are_deleted_during_a_run_are_written_again(tiny, tmp_path):
    result = train(tiny, tmp_path, EVERY_TWO, callbacks=lambda row: (tmp_path / "metrics.jsonl").unlink())
    assert open_run(tmp_path).metrics() == result.metrics and len(result.metrics) == 4


def test_a_finished_run_leaves_the_users_files_in_its_model(tiny, whole, tmp_path):
    folder = shutil.copytree(whole[0], tmp_path / "run")
    (folder / "model/README.md").write_text("mine")
    assert train(tiny, folder, EVERY_TWO).ok and (folder / "model/README.md").read_text() == "mine"


def test_links_to_another_disk_are_replaced_and_what_they_point_to_stays(tiny, whole, tmp_path):
    folder = shutil.copytree(whole[0], tmp_path / "run")
    for linked in (folder / "model", folder / "checkpoints/step-2"):
        linked.symlink_to(linked.rename(tmp_path / linked.name))
    train(tiny, folder, EVERY_TWO | {"run.steps": 6})
    assert_same_run(whole[1], folder)
    assert (tmp_path / "model/config.json").exists() and (tmp_path / "step-2/position.json").exists()


def test_a_save_that_fails_after_another_fault_is_told(tiny, tmp_path, monkeypatch, capsys):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("rollwise.learner.checkpoints.save_file", full)
    with pytest.raises(rollwise.RunError, match="ZeroDivisionError"):
        train(tiny, tmp_path, callbacks=lambda row: 1 / 0)
    assert "Step 1 could not be saved" in capsys.readouterr().err


def test_a_report_that_fails_is_a_notice(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("rollwise.trainer.training_run.write_report", lambda _: 1 / 0)
    assert train(tiny, tmp_path).ok and (tmp_path / "model/config.json").exists()
    assert "The report was not written: ZeroDivisionError" in capsys.readouterr().err


@pytest.mark.parametrize("redirection", [">/dev/full", "| true", "<&- >&- 2>&-"])
def test_a_run_outlives_its_standard_output(tiny, tmp_path, redirection):
    settings = write_task(tmp_path) | {"model.name": tiny, "run.dir": str(tmp_path / "run")}
    command = [sys.executable, "-m", "rollwise", "train", *as_arguments(settings)]
    script = f'set -o pipefail; "$@" {redirection}'
    ended = subprocess.run(["bash", "-c", script, "bash", *command], capture_output=True, text=True, check=False)
    assert ended.returncode == 0 and len(open_run(tmp_path / "run").metrics()) == 2, ended.stderr
    assert ended.stderr.count("Standard output cannot be written") == ("2>&-" not in redirection)
