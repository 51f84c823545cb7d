"""`rollwise.diagnose`: whether a run is learning, and if not, why."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from rollwise.diagnosis import thresholds
from rollwise.diagnosis.checks import find_faults
from rollwise.diagnosis.curve import Curve
from rollwise.diagnosis.findings import Finding
from rollwise.diagnosis.foreign import checks as foreign_checks
from rollwise.diagnosis.foreign.history import ForeignHistory, foreign_history
from rollwise.diagnosis.foreign.run import ForeignRun
from rollwise.diagnosis.foreign.summary import notes_on, summary_of
from rollwise.diagnosis.history import RunHistory, Verdict
from rollwise.diagnosis.legacy import corrected_rows
from rollwise.diagnosis.opening import AnyRun, open_one_run
from rollwise.diagnosis.series import MetricTable
from rollwise.diagnosis.statistics import Z_95
from rollwise.records.reading import read_audit


@dataclass(frozen=True)
class Diagnosis:
    verdict: Verdict | Literal["unknown"]  # only for another trainer's log that has no score to judge by
    summary: str  # one sentence with the figures
    findings: list[Finding]  # causes before their symptoms
    trainer: str | None = None  # this and `not_made` are for another trainer's run
    not_made: dict[str, str] = field(default_factory=dict)  # why a check could not be made, by its finding's id
    notes: list[str] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        findings = [finding.to_json() for finding in self.findings]
        foreign = {"trainer": self.trainer, "not_made": self.not_made} if self.trainer else {}
        notes = {"notes": self.notes} if self.trainer or self.notes else {}
        return {"verdict": self.verdict, "summary": self.summary, "findings": findings} | foreign | notes


def diagnose(run_dir: str | Path, *, run: str | None = None) -> Diagnosis:
    """Says whether a run learns, and what is wrong with it. The run may be finished, live or killed.

    `run_dir` may also be another trainer's output folder, log or export. If that holds several runs, `run` names one.
    """
    return diagnose_history(history_of(open_one_run(run_dir, run)))


def history_of(run: AnyRun) -> RunHistory:
    if isinstance(run, ForeignRun):
        return foreign_history(run)
    dtype = (run.header.get("plan") or {}).get("dtype", run.config.model.dtype)
    metrics = MetricTable(corrected_rows(run, run.metrics()))
    # The folder may have moved, and a remedy's commands name it.
    config = run.config.model_copy(update={"run": run.config.run.model_copy(update={"dir": str(run.paths.root)})})
    return RunHistory(config, str(dtype), metrics, run.groups, run.checkpoint_steps, read_audit(run.paths))


def diagnose_history(history: RunHistory) -> Diagnosis:
    if isinstance(history, ForeignHistory):
        return _diagnose_foreign(history)
    findings = find_faults(history)
    summary = _imitation_summary(history) if history.imitates else _summary(history, has_findings=bool(findings))
    return Diagnosis(history.verdict, summary, findings, notes=_audit_notes(history, findings))


def _audit_notes(history: RunHistory, findings: list[Finding]) -> list[str]:
    """A flaw in the reward that is not seen to harm this run is no finding, but must not be forgotten."""
    reported = {"hackable_reward" if each.id in ("reward_hacking", "empty_collapse") else each.id for each in findings}
    return [
        f"Before training, the audit found {each['id']}, which is not seen to affect this run. {each['evidence']}"
        for each in history.audit["findings"]
        if each["id"] not in reported
    ]


def _diagnose_foreign(history: ForeignHistory) -> Diagnosis:
    findings = foreign_checks.find_faults(history)
    return Diagnosis(
        history.verdict if history.score or history.verdict != "too_early" else "unknown",
        summary_of(history),
        findings,
        history.run.trainer.name,
        foreign_checks.checks_not_made(history),
        notes_on(history, {finding.id for finding in findings}),
    )


def _imitation_summary(history: RunHistory) -> str:
    loss, name = history.loss, history.loss_name
    if not loss:
        return f"No step has a {name} yet."
    text = f"After one step the {name} is {loss.values[0]:.3f}"
    if len(loss) > 1:
        text = _describe_change(loss.negated, name, sign=-1, digits=3)
    others = [
        _from_to(history, "held-out loss", "eval/loss", 3),
        _from_to(history, "held-out KL", "eval/kl_teacher", 3),
        _from_to(history, "held-out score", "eval/score", 2) or _from_to(history, "score", "score/generated", 2),
    ]
    *first, last = [text, *filter(None, others)]
    return f"{', '.join(first)}, and {last}." if first else f"{last}."


def _from_to(history: RunHistory, words: str, metric: str, digits: int) -> str:
    values = history.metrics.series(metric).values
    return f"the {words} from {values[0]:z.{digits}f} to {values[-1]:z.{digits}f}" if len(values) > 1 else ""


def _summary(history: RunHistory, *, has_findings: bool) -> str:
    score, held_out = history.score, history.held_out
    if not score:
        return "No step has a score yet."
    text = _describe_change(score) if len(score) > 1 else f"After one step the score is {score.values[0]:.2f}"
    if history.metrics.series("groups/skipped").values.any():
        text += ", as estimated with the skipped prompts included"
    if history.drop:
        text += f", falling from {history.drop.best:.2f} since step {history.drop.began}"
    if kl := _from_to(history, history.loss_name, "kl/teacher", 3):
        text += f", {kl}"
    if held_out and len(held_out) > 1:
        text += f", and the held-out score from {held_out.values[0]:.2f} to {held_out.values[-1]:.2f}"
    # With a finding such as blank answers, a full score may mean that the reward is being exploited.
    is_mastered = history.mastered and history.right.end.mean >= thresholds.MASTERED_GROUPS
    if is_mastered and history.verdict == "learning" and not has_findings:
        text += "; the task is mastered"
        if not history.range_is_declared:
            text += ", if the highest reward so far is the best possible"
    return text + "."


def _describe_change(curve: Curve, name: str = "score", sign: int = 1, digits: int = 2) -> str:
    """The first and the last step as the user saw them, and then the less noisy change that the verdict uses."""
    gain, first, last = curve.end - curve.start, curve.start_width, len(curve.series.end)
    means = f" from the first {first} to the last {last} steps' mean" if first > 1 else ""
    means = means or (f" to the last {last} steps' mean" if last > 1 else "")
    before, after = sign * curve.values[[0, -1]]
    return (
        f"Over {curve.steps[-1] - curve.steps[0] + 1:,.0f} steps the {name} went from {before:.{digits}f} to "
        f"{after:.{digits}f} ({sign * gain.mean:+.{digits}f} ± {Z_95 * gain.stderr:.{digits}f}{means})"
    )
