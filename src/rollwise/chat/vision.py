"""Puts images into a prompt's tokens, as the model's processor would."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol

from rollwise.episodes import Message, TokenIds
from rollwise.errors import InputError
from rollwise.images import Image, PromptImage, Size, from_parts, to_parts


class Processor(Protocol):
    """What a chat needs of `rollwise.models.processor`."""

    @property
    def placeholders(self) -> tuple[str, ...]:
        """What a chat template writes for an image, and then any other token that stands for one."""

    @property
    def without_template(self) -> str:
        """What to write for an image where no chat template does."""

    def expand(self, image: Image) -> tuple[str, PromptImage]:
        """The text that replaces the image's placeholder. Raises InputError if the model cannot take the image."""

    def token_bound(self, size: Size) -> int:
        """At least as many tokens as an image of this size adds to a prompt. Raises as `expand` does."""

    def save(self, folder: Path) -> None: ...


def marked(message: Message) -> Message:
    """A message whose content is transformers' list of text and PIL images, in the form that `images.py` describes."""
    if not isinstance(parts := message.get("content"), list):
        return message
    return message | from_parts([Image.of(part["image"]) if "image" in part else part["text"] for part in parts])


def escaped(value: Any, placeholders: Iterable[str]) -> Any:
    """Breaks up the placeholders that any text in `value` merely spells."""
    if isinstance(value, dict):
        return {key: escaped(inner, placeholders) for key, inner in value.items()}
    if isinstance(value, list):
        return [escaped(inner, placeholders) for inner in value]
    for token in placeholders if isinstance(value, str) else ():
        value = value.replace(token, f"{token[0]} {token[1:]}")
    return value


def untemplated_text(message: Message, processor: Processor) -> str:
    """Text that has been through a template already has its own placeholders."""
    parts = to_parts(message)
    texts = [part for part in parts if isinstance(part, str)]
    if "".join(texts).count(processor.placeholders[0]) == len(parts) - len(texts):
        return "".join(texts)
    return "".join(
        escaped(part, processor.placeholders) if isinstance(part, str) else processor.without_template for part in parts
    )


def expanded(text: str, images: Sequence[Image], processor: Processor) -> tuple[str, list[PromptImage]]:
    first, *rest = text.split(processor.placeholders[0])
    if len(rest) != len(images):
        raise InputError(
            f"The chat template wrote {processor.placeholders[0]} {len(rest)} times for {len(images)} images. "
            "Set data.chat_template to one that writes it for each part of type 'image'."
        )
    expansions = list(map(processor.expand, images))
    text = first + "".join(tokens + after for (tokens, _), after in zip(expansions, rest, strict=True))
    return text, [image for _, image in expansions]


def with_image_tokens(ids: Sequence[int], images: Sequence[PromptImage]) -> TokenIds:
    tokens = (token for image in images for token in image.tokens())
    return tuple(next(tokens, each) if each == images[0].token_id else each for each in ids)
