import json

from rollwise.cli.report import report
from tests.diagnosis.commands import invoke, killed_run
from tests.diagnosis.simulator import Scenario


def test_a_killed_run_gets_its_report_and_nothing_else(tmp_path):
    before = set(killed_run(tmp_path).iterdir())
    assert invoke(report, tmp_path).stdout == f"{tmp_path / 'report.html'}\n"
    assert set(tmp_path.iterdir()) - before == {tmp_path / "report.html"}
    assert b"Over 2 steps" in (tmp_path / "report.html").read_bytes()


def test_several_runs_go_where_asked(tmp_path):
    runs, out = [Scenario(steps=1).write(tmp_path / name) for name in ("one", "two")], tmp_path / "new" / "both.html"
    assert json.loads(invoke(report, *runs, "--out", out, "--json").stdout) == {"report": str(out)}
    assert b'"name":"two"' in out.read_bytes()
