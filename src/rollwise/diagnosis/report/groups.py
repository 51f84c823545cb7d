"""The groups that the report shows: a sample from across the run, as many as fit."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict
from itertools import zip_longest
from typing import Any

import numpy as np

from rollwise.diagnosis.answer_changes import answer_changes
from rollwise.diagnosis.rollouts import (
    has_advantage,
    is_cut_off,
    prompt_text,
    shortened,
    spread_steps,
    thumbnails_of,
    turn_lines,
)
from rollwise.records.format import EpisodeRecord, GroupRecord
from rollwise.records.reading import Run

_MAX_TEXT = 3000
_BINS = 32
_PAIRS, _MAX_PAIR_TEXT = 3, 600


def sample_groups(run: Run, max_bytes: int) -> dict[str, Any]:
    recorded = run.rollout_steps()
    by_step = [groups for step in spread_steps(run, recorded) if (groups := run.groups(step))]
    for groups in by_step:
        groups.sort(key=has_advantage, reverse=True)
    shown: list[dict[str, Any]] = []
    # Round-robin over the steps, so that the groups that fit still span the run.
    for group in filter(None, (group for layer in zip_longest(*reversed(by_step)) for group in layer)):
        entry = _entry(group)
        text = json.dumps(entry)
        max_bytes -= len(text) + 5 * text.count("<")  # each is written as \u003c
        if max_bytes < 0:
            break
        shown.append(entry)
    return {
        "groups": shown,
        "sampled": len(by_step) < len(recorded) or len(shown) < sum(map(len, by_step)),
        "lengths": _histograms(by_step, 1 if run.config.is_supervised else run.config.sampling.max_new_tokens),
    }


def changes_data(run: Run) -> dict[str, Any] | None:
    if not (changes := answer_changes(run, _PAIRS)):
        return None
    data = asdict(changes)
    for answer in (each for pair in data["pairs"] for each in pair.values()):
        answer |= {name: shortened(answer[name], _MAX_PAIR_TEXT) for name in ("prompt", "text")}
        answer["score"] = _finite(answer).get("score")
    return data


def _entry(group: GroupRecord) -> dict[str, Any]:
    return {
        "step": group["step"],
        "place": f"{group['source']} row {group['row'] + 1}",  # as errors count
        "taught": has_advantage(group),
        "fate": group["fate"],
        "prompt": shortened(prompt_text(group), _MAX_TEXT),
        "thumbnails": thumbnails_of(group),
        "answer": shortened(group.get("answer", ""), _MAX_TEXT),
        "episodes": [_episode(episode) for episode in group["episodes"]],
    }


def _episode(episode: EpisodeRecord) -> dict[str, Any]:
    numbers = {name: episode.get(name) for name in ("score", "reward", "advantage", "teacher_kl", "calls", "branches")}
    parts, errors = episode.get("parts", {}), [episode.get("error"), *episode.get("monitor_errors", {}).values()]
    extras = turn_lines(episode) | episode.get("extras", {})
    return {
        "text": shortened(episode["text"], _MAX_TEXT),
        "error": shortened("\n".join(filter(None, errors)), _MAX_TEXT),
        "numbers": _finite(numbers),
        "parts": _finite(parts) if len(parts) > 1 or "score" not in episode else {},
        "extras": {name: shortened(str(text), _MAX_TEXT) for name, text in extras.items()},
        "length": episode["length"],
        "stop": episode["stop"],
        "fate": episode["fate"],
    }


def _finite(numbers: Mapping[str, object]) -> dict[str, float]:
    return {
        name: float(f"{value:.3g}")
        for name, value in numbers.items()
        if isinstance(value, int | float) and math.isfinite(value)
    }


def _histograms(by_step: list[list[GroupRecord]], limit: int) -> list[dict[str, Any]]:
    """The lengths of answers in the first and the last quarter of the steps. Cut-off answers have their own bar."""
    quarter = max(1, len(by_step) // 4)
    histograms = []
    for part in [by_step[:quarter], by_step[-quarter:]][: len(by_step)]:
        episodes = [episode for groups in part for group in groups for episode in group["episodes"]]
        finished = [episode["length"] for episode in episodes if not is_cut_off(episode)]
        width = math.ceil(max([limit, *finished]) / _BINS)
        counts = np.bincount(np.maximum(np.array(finished, dtype=int) - 1, 0) // width)
        first, last = part[0][0]["step"], part[-1][0]["step"]
        histograms.append(
            {
                "name": f"step {first}" if first == last else f"steps {first} to {last}",
                "width": width,
                "shares": (counts / len(episodes)).round(5).tolist(),
                "cutOff": 1 - len(finished) / len(episodes),
            }
        )
    return histograms
