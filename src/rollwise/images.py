"""Images, and the tokens that stand for them in a prompt. Pillow is imported only when one is opened."""

import base64
import hashlib
import io
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

Size = tuple[int, int]  # width and height, in pixels

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM")  # not all of Pillow's: EPS runs another program
THUMBNAIL_SIDE, THUMBNAIL_PREFIX = 160, "data:image/jpeg;base64,"
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


@dataclass(frozen=True, repr=False)
class Image:
    """The bytes of an image file, such as a PNG."""

    data: bytes

    def __repr__(self) -> str:
        return f"Image({self.digest[:8].hex()})"

    @classmethod
    def of(cls, pil: Any) -> Self:
        """A PIL image, without loss."""
        from PIL import ImageOps

        pil, file = ImageOps.exif_transpose(pil), io.BytesIO()
        (pil if pil.mode in _PNG_MODES else _as_rgb(pil)).save(file, "PNG", compress_level=1, icc_profile=None)
        return cls(file.getvalue())

    @cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(self.data).digest()

    @cached_property
    def size(self) -> Size:
        """That of `open()`."""
        from PIL import ExifTags

        pil = self.header()
        width, height = pil.size
        is_on_its_side = pil.format != "TIFF" and pil.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (height, width) if is_on_its_side else (width, height)  # Pillow has turned a TIFF's size already

    def header(self) -> Any:
        """A PIL image whose pixels are not decoded yet."""
        from PIL import Image as Pillow

        with warnings.catch_warnings(action="ignore"):  # data.max_image_pixels is the limit, and not Pillow's
            return Pillow.open(io.BytesIO(self.data), formats=FORMATS)

    def open(self, at_least: Size | None = None) -> Any:
        """A PIL image in RGB, as a viewer shows it. With `at_least`, a JPEG may be smaller, which is quicker."""
        from PIL import ImageOps

        pil = self.header()
        if at_least:
            pil.draft(None, at_least)
        return _as_rgb(ImageOps.exif_transpose(pil))

    def thumbnail(self) -> str:
        """A JPEG of a few kilobytes, as a data: URI."""
        pil, file = self.open((THUMBNAIL_SIDE, THUMBNAIL_SIDE)), io.BytesIO()
        pil.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
        pil.save(file, "JPEG", quality=70, comment=b"")
        return THUMBNAIL_PREFIX + base64.b64encode(file.getvalue()).decode()


def is_pil(value: Any) -> bool:
    module = sys.modules.get("PIL.Image")
    return module is not None and isinstance(value, module.Image)


def _as_rgb(pil: Any) -> Any:
    from PIL import Image as Pillow

    if pil.mode.startswith("I") or pil.mode == "F":  # Pillow would clip these at 255
        pil = pil.convert("F")
        top = pil.getextrema()[1]
        white = 1 if top <= 1 else 255 if top <= 255 else max(top, 65535)
        pil = pil.point(lambda value: value * (255 / white) + 0.5).convert("L")
    if pil.has_transparency_data:
        pil = Pillow.alpha_composite(Pillow.new("RGBA", pil.size, "white"), pil.convert("RGBA"))
    return pil.convert("RGB")


@dataclass(frozen=True)
class PromptImage:
    """An image as a model takes it. It holds no pixels, which are many times the size of the file."""

    image: Image
    token_id: int  # the placeholder that the model's processor writes for each of the image's tokens
    count: int  # how many it writes; other tokens may stand between them
    # Gives the vision tower's inputs for a PIL image, such as `pixel_values`, as tensors. It must pickle.
    preprocess: Callable[[Any], dict[str, Any]] = field(compare=False, repr=False)
    grid: tuple[int, int] | None = None  # its tokens' rows and columns, for models with multimodal RoPE

    def tokens(self) -> list["ImageToken"]:
        return [ImageToken(self, index) for index in range(self.count)]


class ImageToken(int):
    """Takes the place of an image's placeholder among a prompt's token ids.

    Its value is negative and comes from the image's hash. So whatever compares ids, such as the prefix cache and
    packing, tells two images apart, and wherever the ids go, the image goes too.
    """

    source: PromptImage
    index: int  # among the image's tokens

    def __new__(cls, source: PromptImage, index: int) -> Self:
        token = super().__new__(cls, -1 - (int.from_bytes(source.image.digest[:8]) >> 2) - index)
        token.source, token.index = source, index
        return token

    def __reduce__(self) -> tuple[Any, ...]:
        return ImageToken, (self.source, self.index)


def with_placeholders(ids: Sequence[int]) -> list[int]:
    """The ids as the tokenizer knows them."""
    return [token.source.token_id if isinstance(token, ImageToken) else token for token in ids]


# In a chat, a message's content is always text. Each image has a MARK in it, and is listed under the key IMAGES.
MARK = "\ufdd0"  # Unicode reserves it for a program's own use
IMAGES = "marked_images"
TAG = "<image>"  # how people write an image's place in text

Content = str | list[dict[str, Any]]


class TextPrompt(list[dict[str, Any]]):
    """A prompt that is a string, held as one user message so that it can have images."""


def images_in(content: Content) -> list[Image]:
    return [] if isinstance(content, str) else [image for message in content for image in message.get(IMAGES, ())]


def from_parts(parts: Sequence[Any]) -> dict[str, Any]:
    """The fields of a message that has these parts in turn. A string is text, and anything else an image."""
    images = [part for part in parts if not isinstance(part, str)]
    if not images:
        return {"content": "".join(parts)}
    text = "".join(part.replace(MARK, "") if isinstance(part, str) else MARK for part in parts)
    return {"content": text, IMAGES: images}


def to_parts(message: Mapping[str, Any]) -> list[Any]:
    """The reverse. An image whose mark was lost, as to a prompt template with no `{prompt}`, comes first."""
    images = message.get(IMAGES, ())
    texts = message["content"].split(MARK, len(images))
    texts[:0] = [""] * (len(images) + 1 - len(texts))
    parts = [part for pair in zip(texts, [*images, ""], strict=True) for part in pair]
    parts = [part.replace(MARK, "") if isinstance(part, str) else part for part in parts]
    return [part for part in parts if not isinstance(part, str) or part]


def with_parts(message: Mapping[str, Any], image_part: Callable[[Image], dict[str, Any]]) -> dict[str, Any]:
    """The message with a list of parts as its content, as transformers has it."""
    parts = [
        {"type": "text", "text": part} if isinstance(part, str) else image_part(part) for part in to_parts(message)
    ]
    return _with_content(message, parts or [{"type": "text", "text": ""}])


def as_text(content: Content) -> Content:
    """A prompt with `<image>` in place of each image, for records and for whatever reads only text."""
    if isinstance(content, str) or not images_in(content):
        return content
    messages = [
        _with_content(each, "".join(part if isinstance(part, str) else TAG for part in to_parts(each)))
        if IMAGES in each
        else each
        for each in content
    ]
    return messages[0]["content"] if isinstance(content, TextPrompt) else messages


def for_user_code(value: Any) -> Any:
    """A prompt or a cell with PIL images. In a chat they are parts of a message, as in TRL."""
    if isinstance(value, Image):
        return value.open()
    if isinstance(value, TextPrompt):
        return as_text(value)
    if isinstance(value, dict) and IMAGES in value:
        return with_parts(value, lambda image: {"type": "image", "image": image.open()})
    return list(map(for_user_code, value)) if type(value) is list else value


def _with_content(message: Mapping[str, Any], content: Any) -> dict[str, Any]:
    return {key: value for key, value in message.items() if key != IMAGES} | {"content": content}
