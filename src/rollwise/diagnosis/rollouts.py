"""Helpers for reading recorded groups, shared by the doctor, the probe, the report and `rollwise show`."""

import re
from collections import Counter
from collections.abc import Iterable

from rollwise.config.schema import Config
from rollwise.episodes import Score, Stop
from rollwise.images import THUMBNAIL_PREFIX
from rollwise.records.format import EpisodeRecord, GroupRecord
from rollwise.records.reading import Run

_MAX_STEPS_READ = 60
_MAX_BYTES_READ = 30_000_000


def prompt_text(group: GroupRecord) -> str:
    prompt = group["prompt"]
    if isinstance(prompt, str):
        return prompt
    return "\n".join(f"{message.get('role')}: {message.get('content')}" for message in prompt)


def thumbnails_of(group: GroupRecord) -> list[str]:
    """Only those that hold their own pixels, so that a page fetches nothing."""
    return [each for each in group.get("thumbnails", ()) if str(each).startswith(THUMBNAIL_PREFIX)]


def last_question(group: GroupRecord) -> str:
    """The prompt without what every row shares, such as a system prompt."""
    prompt = group["prompt"]
    return prompt if isinstance(prompt, str) else "".join(str(message.get("content")) for message in prompt[-1:])


def words_of(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())


def has_advantage(group: GroupRecord) -> bool:
    """Whether the group taught something."""
    return any(episode.get("advantage") for episode in group["episodes"])


def shortened(text: str, limit: int) -> str:
    """Removes the middle, as the end of an answer holds its result."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]} [… {len(text) - limit // 2 * 2:,} characters …] {text[-(limit // 2) :]}"


def turn_lines(episode: EpisodeRecord) -> dict[str, str]:
    """The rewards and the advantages of an episode's turns, by a label, if it has them."""
    lists = {"turn rewards": episode.get("turn_rewards"), "turn advantages": episode.get("turn_advantages")}
    return {label: "  ".join(f"{value:.3g}" for value in values) for label, values in lists.items() if values}


def is_cut_off(episode: EpisodeRecord) -> bool:
    return Stop(episode["stop"]).cut_off


def known_episodes(group: GroupRecord, config: Config) -> list[EpisodeRecord]:
    """Those whose outcome is known: they were scored, and count as finished."""
    keeps_cut_off = config.sampling.truncated == "keep"
    return [each for each in group["episodes"] if "score" in each and (keeps_cut_off or not is_cut_off(each))]


def score_of(episode: EpisodeRecord) -> Score:
    return Score(episode["score"], episode.get("right"), episode.get("parts", {}))


def most_common_error(groups: Iterable[GroupRecord]) -> str | None:
    errors = Counter(episode["error"] for group in groups for episode in group["episodes"] if "error" in episode)
    return errors.most_common(1)[0][0] if errors else None


def spread_steps(run: Run, steps: list[int]) -> list[int]:
    """An evenly spaced sample of `steps`, with the first and the last, whose rollouts are quick to read."""
    if len(steps) < 3:
        return steps
    files = (run.paths.rollouts_of(step) for step in (steps[0], steps[len(steps) // 2], steps[-1]))
    size = max((path.stat().st_size for path in files if path.exists()), default=0)
    count = min(len(steps), _MAX_STEPS_READ, max(2, _MAX_BYTES_READ // (size + 1)))
    return [steps[round(index * (len(steps) - 1) / (count - 1))] for index in range(count)]
