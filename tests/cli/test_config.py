import json

import pytest
import typer
from typer.testing import CliRunner

from rollwise.cli.config import config, settings_from
from rollwise.config.loading import load
from rollwise.errors import InputError


def run(*arguments):
    app = typer.Typer()
    app.command()(config)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def test_the_output_loads_again_and_notices_stay_out_of_it(tmp_path):
    overrides = ["algorithm.preset=dapo", "optimizer.lr=0", "data.system_prompt=[red]\x1b[31m" + "long " * 99]
    result = run(*overrides)
    (tmp_path / "out.yaml").write_text(result.stdout)
    assert load(tmp_path / "out.yaml").config == load(None, overrides).config
    assert "\x1b" not in result.stdout
    assert result.stderr == "Note: optimizer.lr is 0, so the model will not change.\n"


def test_json_needs_no_model_or_data():
    assert json.loads(run("--json").stdout) == load().config.model_dump(mode="json")


def test_blockers_go_to_stderr_and_can_be_waived(tmp_path):
    path = tmp_path / "nemo.yaml"
    path.write_text('grpo: {num_prompts_per_step: 3, "odd\\e[2J": 1, other: 1}')
    result = run(path, "--json", "--waive", "grpo.other")
    assert (result.exit_code, json.loads(result.stdout)["batch"]["groups"]) == (0, 3)
    assert result.stderr.count("Blocks training") == 1
    assert "Blocks training: grpo.odd\\x1b[2J" in result.stderr


def test_a_path_may_hold_an_equals_sign_and_come_last(tmp_path):
    path = tmp_path / "lr=1.yaml"
    path.write_text("run: {steps: 3, seed: 1}")
    settings = settings_from(["run.seed=2", str(path)], None).config.run
    assert (settings.steps, settings.seed) == (3, 2)
    with pytest.raises(InputError, match=r"'other\.yaml' is not key=value"):
        settings_from([str(path), "other.yaml"], None)
