"""Reads `data.chat_template`."""

from pathlib import Path

from rollwise.config.schema import DataSettings
from rollwise.errors import InputError


def read_template(settings: DataSettings) -> str | None:
    """The text of data.chat_template, or None if the model's own template applies."""
    template = settings.chat_template
    if template is None or template == "none":
        return None
    if "{{" in template or "{%" in template:
        return template
    try:
        return Path(template).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise InputError(f"data.chat_template is neither a Jinja template nor a readable file: {error}") from error
