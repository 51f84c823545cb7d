"""What the doctor, the probe, the report and `show` all read from recorded groups."""

from collections import Counter
from collections.abc import Iterable

from rollwise.records.format import GroupRecord

_MAX_ERROR_CHARACTERS = 200


def prompt_text(group: GroupRecord) -> str:
    prompt = group["prompt"]
    if isinstance(prompt, str):
        return prompt
    return "\n".join(f"{message.get('role')}: {message.get('content')}" for message in prompt)


def shortened(text: str, limit: int) -> str:
    """Cuts from the middle, as the end of an answer holds its result."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]} [… {len(text) - limit // 2 * 2:,} characters …] {text[-(limit // 2) :]}"


def commonest_error(groups: Iterable[GroupRecord]) -> str:
    """A sentence to add to the evidence, or nothing."""
    errors = Counter(episode["error"] for group in groups for episode in group["episodes"] if "error" in episode)
    if not errors:
        return ""
    return f" The commonest error: {shortened(errors.most_common(1)[0][0], _MAX_ERROR_CHARACTERS)!r}."
