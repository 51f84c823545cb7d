"""Seeded runs with no model behind them: prompts differ in difficulty, answers are drawn, and flat groups refilled."""

import json
from dataclasses import dataclass, field
from itertools import count

import numpy as np
import yaml

from rollwise.config.schema import HEADER_KEY, Config
from rollwise.records.format import FORMAT, RunPaths


def ramp(first, last, begin, end):
    return lambda step: first + (last - first) * min(max((step - begin) / (end - begin), 0), 1)


def after(step, before, later):
    return ramp(before, later, step - 1, step)


def at(value, step):
    return value(step) if callable(value) else value


@dataclass
class Scenario:
    """Each figure is a number, or a function of the step."""

    score: object = 0.3  # the chance that a finished answer is right
    alike: object = 0.2  # the correlation between one prompt's answers
    cut_off: object = 0.01
    failed: object = 0.0
    empty: object = 0.0
    held_out: object = None
    drift: float = 0.0  # the spread of slow noise in the score, with
    memory: float = 0.7  # this correlation between neighbouring steps
    scale: tuple = (0.0, 1.0)  # the scores of a wrong and a right answer
    steps: int = 50
    metrics: dict = field(default_factory=dict)
    settings: dict = field(default_factory=dict)
    dtype: str = "float32"

    @property
    def config(self):
        base = {"sampling": {"max_new_tokens": 64}, "optimizer": {"lr": 1e-3}, "model": {"name": "tiny"}}
        return Config.model_validate(base | {k: base.get(k, {}) | v for k, v in self.settings.items()})

    def rows(self, seed=0):
        return [row for row, _ in self._steps(seed)]

    def write(self, folder, seed=0, text=None):
        """Writes a run folder. `text` replaces the first answer of each step."""
        paths = start_folder(folder, self.config, self.dtype)
        rng, serials, rows = np.random.default_rng(seed), count(), []
        for row, batch in self._steps(seed):
            rows.append(row)
            if batch:
                groups = [self._record(row["step"], next(serials), *group, rng) for group in zip(*batch, strict=True)]
                if text:
                    groups[0]["episodes"][0]["text"] = text
                write_lines(paths.rollouts_of(row["step"]), groups)
        write_lines(paths.metrics, rows)
        return folder

    def _steps(self, seed):
        rng, config, empty_steps = np.random.default_rng(seed), self.config, 0
        wander = rng.normal() * self.drift
        if self.held_out is not None:
            yield {"step": 0} | self._evaluation(0, rng), None
        for step in range(1, self.steps + 1):
            wander = self.memory * wander + rng.normal() * self.drift * (1 - self.memory**2) ** 0.5
            batch = self._sample(step, wander, config, rng)
            row = self._row(step, batch, config, rng)
            if self.held_out is not None and step % 10 == 0:
                row |= self._evaluation(step, rng)
            yield row, batch
            empty_steps = 0 if row["groups/trained"] else empty_steps + 1
            if empty_steps == config.batch.max_empty_steps:
                return

    def _sample(self, step, wander, config, rng):
        shape = (config.batch.tries, config.sampling.group_size)
        mean, weight = np.clip(at(self.score, step) + wander, 1e-4, 1 - 1e-4), 1 / at(self.alike, step) - 1
        chance = rng.beta(mean * weight, (1 - mean) * weight, (shape[0], 1))
        cut = rng.random(shape) < at(self.cut_off, step)
        right = (rng.random(shape) < chance) & ~cut
        failed, finished = rng.random(shape[0]) < at(self.failed, step), (~cut).sum(1)
        flat = ((right.sum(1) == 0) | (right.sum(1) == finished)) & (config.batch.filter != "none")
        fates = np.select([failed, finished < 2, flat], ["failed", "cut_off", "flat"], "trained")
        used = np.searchsorted(np.cumsum(fates == "trained"), config.batch.groups) + 1
        return right[:used], cut[:used], fates[:used]

    def _row(self, step, batch, config, rng):
        right, cut, fates = batch
        scores, scored = np.where(right, self.scale[1], self.scale[0]), fates != "failed"
        judged, trained = scored & (fates != "cut_off"), fates == "trained"
        means, size = scores[scored].mean(1), config.sampling.group_size
        row = {
            "step": step,
            "truncated/share": cut.mean(),
            "failed/share": 1 - scored.mean(),
            "empty/share": rng.binomial(cut.size, at(self.empty, step)) / cut.size,
            "length/mean": 20 + 44 * cut.mean() + rng.normal(),
            "length/max": 64 if cut.any() else rng.integers(40, 60),
            "groups/generated": len(fates),
            "groups/right": (judged & (right | cut).all(1)).sum(),
            "groups/wrong": (judged & ~right.any(1)).sum(),
            "tokens/generated": 20 * cut.size,
            "time/sample": 0.02 * len(fates),
            "time/learn": 0.03 * trained.sum(),
            "time/step": 0.02 * len(fates) + 0.03 * trained.sum() + 0.01,
        }
        episode_fates = np.where(cut & scored[:, None], "cut_off", np.where(fates == "cut_off", "flat", fates)[:, None])
        for fate in ("trained", "flat", "cut_off", "failed", "stale"):
            row |= {f"groups/{fate}": (fates == fate).sum(), f"episodes/{fate}": (episode_fates == fate).mean()}
        if len(means):
            row["score/generated"] = means.mean()
        if len(means) > 1:
            row["score/stderr"] = means.std(ddof=1) / len(means) ** 0.5
        if (~cut[scored]).any():
            row["score/finished"] = scores[scored][~cut[scored]].mean()
        if trained.any():
            figures = {
                "entropy": 1.2,
                "grad_norm": 0.8,
                "update_norm": 0.1,
                "mismatch/kl": 1e-9,
                "mismatch/prob_gap": 1e-6,
                "clip/share": 0,
                "advantage/worst_positive": 0,
                "shaping": 0,
            } | self.metrics
            row |= {name: at(value, step) * rng.lognormal(0, 0.15) for name, value in figures.items()}
            row["score/trained"] = scores[trained].mean()
            row["reward/trained"] = row["score/trained"] + row.pop("shaping")
            row["staleness/max"] = min(step - 1, config.run.max_staleness)
            row["lr"] = config.optimizer.lr * min(1, step / max(config.optimizer.warmup_steps, 1))
            row["tokens/trained"] = 20 * size * trained.sum()
        else:
            row |= dict.fromkeys(["loss", "grad_norm", "update_norm", "tokens/trained"], 0)
        return {name: value.item() if isinstance(value, np.generic) else value for name, value in row.items()}

    def _evaluation(self, step, rng):
        score = rng.binomial(128, at(self.held_out, step)) / 128
        stderr = (score * (1 - score) / 127) ** 0.5
        bounds = {"eval/low": score - 2 * stderr, "eval/high": score + 2 * stderr}
        return {"eval/score": score, "eval/stderr": stderr, "time/eval": 0.4} | bounds

    def _record(self, step, serial, right, cut, fate, rng):
        a, b = rng.integers(10, 99, 2).tolist()
        scores, episodes = np.where(right, self.scale[1], self.scale[0]), []
        for score, good, ended in zip(scores.tolist(), right, ~cut, strict=True):
            episode = {
                "text": f"Adding {a} and {b} gives " + (f"{a + b + (not good)}." if ended else "a number which, " * 9),
                "length": min(int(rng.gamma(5, 4)) + 1, 63) if ended else 64,
                "stop": "eos" if ended else "length",
                "versions": [step - 1, step - 1],
                "fate": str(fate) if ended or fate == "failed" else "cut_off",
            }
            episode |= (
                {"error": "ZeroDivisionError: oops"}
                if fate == "failed"
                else {"score": score, "right": score >= 1, "parts": {}}
            )
            if episode["fate"] == "trained":
                episode |= {"reward": score, "advantage": (score - scores[~cut].mean()) / (scores[~cut].std() + 1e-6)}
            episodes.append(episode)
        prompt = [{"role": "user", "content": f"What is {a} + {b}?"}]
        place = {"step": step, "serial": serial, "source": "sums", "row": serial}
        return place | {"prompt": prompt, "answer": str(a + b), "fate": str(fate), "episodes": episodes}


def start_folder(folder, config, dtype="float32"):
    paths = RunPaths(folder)
    paths.rollouts.mkdir(parents=True)
    header = {"format": FORMAT, "versions": {}, "data": "simulated", "plan": {"dtype": dtype}}
    paths.config.write_text(yaml.safe_dump(config.model_dump(mode="json") | {HEADER_KEY: header}))
    return paths


def write_lines(path, objects):
    path.write_text("".join(json.dumps(each) + "\n" for each in objects))


_LEARNS = ramp(0.25, 0.7, 1, 50)
HEALTHY = {
    "steady": Scenario(score=_LEARNS, held_out=_LEARNS),
    "mastery": Scenario(score=ramp(0.25, 0.995, 1, 30), metrics={"entropy": ramp(1.2, 0.02, 1, 25)}, steps=80),
    "sudden_mastery": Scenario(score=ramp(0.25, 1, 1, 6), metrics={"entropy": ramp(1.2, 0.02, 1, 5)}),
    "late": Scenario(score=ramp(0.25, 0.8, 35, 50)),
    "bfloat16": Scenario(score=_LEARNS, dtype="bfloat16", metrics={"mismatch/prob_gap": 0.007, "mismatch/kl": 0.002}),
    "lagging": Scenario(
        score=_LEARNS, settings={"run": {"max_staleness": 2}}, metrics={"mismatch/kl": after(2, 1e-9, 0.02)}
    ),
    "other_scale": Scenario(
        score=ramp(0.25, 0.99, 1, 40), scale=(-5.0, 5.0), metrics={"entropy": ramp(1, 0.02, 1, 35)}
    ),
    "warm_up": Scenario(
        score=_LEARNS,
        settings={"optimizer": {"warmup_steps": 10**6}},
        metrics={"update_norm": lambda step: step * 1e-7},
    ),
    "greedy_evaluation": Scenario(score=_LEARNS, held_out=ramp(0.65, 0.72, 0, 50)),
    "unfiltered": Scenario(score=_LEARNS, settings={"batch": {"filter": "none"}}),
}
_OVERLONG = {"reward": {"overlong": {"buffer_tokens": 32}}}
FAULTY = {  # by the id of the fault, and after a slash its form
    "saturated": Scenario(score=0.985),
    "saturated/wholly": Scenario(score=1),
    "too_hard": Scenario(score=0.01),
    "too_hard/unfiltered": Scenario(score=0.01, settings={"batch": {"filter": "none"}}),
    "truncation": Scenario(cut_off=0.4),
    "truncation/wholly": Scenario(cut_off=1),
    "truncation/and_hard": Scenario(cut_off=0.5, score=0.01),
    "truncation/rising": Scenario(score=0.6, cut_off=ramp(0.01, 0.8, 15, 45)),
    "flat_groups": Scenario(score=0.4, alike=0.9, settings={"sampling": {"temperature": 0.1}}),
    "no_update": Scenario(metrics={"update_norm": 0}, settings={"optimizer": {"lr": 0}}),
    "no_update/small": Scenario(metrics={"update_norm": 1e-5}, settings={"optimizer": {"lr": 1e-7}}),
    "unstable": Scenario(score=after(25, 0.6, 0.02), cut_off=after(25, 0.01, 0.5)),
    "unstable/at_once": Scenario(score=after(2, 0.4, 0)),
    "unstable/clipped": Scenario(metrics={"clip/share": 0.6}),
    "unstable/not_finite": Scenario(metrics={"updates/skipped": after(20, 0, 1), "update_norm": after(20, 0.1, 0)}),
    "mismatch": Scenario(metrics={"mismatch/kl": 0.05}),
    "mismatch/lagging": Scenario(
        metrics={"mismatch/kl": 0.1}, settings={"run": {"max_staleness": 4}}, dtype="bfloat16"
    ),
    "stale": Scenario(metrics={"mismatch/kl": after(2, 1e-9, 0.2)}, settings={"run": {"max_staleness": 16}}),
    "entropy_collapse": Scenario(alike=ramp(0.2, 0.95, 5, 20), metrics={"entropy": ramp(1.2, 0.03, 5, 20)}),
    "empty_collapse": Scenario(score=ramp(0.3, 0.9, 10, 40), empty=ramp(0, 0.9, 10, 40)),
    "shaping_dominates": Scenario(
        score=0.02,
        empty=ramp(0, 1, 10, 30),
        metrics={"advantage/worst_positive": after(30, 0.45, 0)},
        settings=_OVERLONG | {"batch": {"filter": "none"}},
    ),
    "shaping_dominates/reward_rises": Scenario(metrics={"shaping": ramp(-0.5, 0, 5, 40)}, settings=_OVERLONG),
    "reward_errors": Scenario(failed=0.3),
    "reward_errors/always": Scenario(failed=1),
    "overfit": Scenario(score=ramp(0.25, 0.98, 1, 40), held_out=0.25),
}
