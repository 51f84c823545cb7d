"""Images, and the tokens that stand for them in a prompt. Pillow is imported only when one is opened."""

import hashlib
import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self


@dataclass(frozen=True)
class Image:
    """The bytes of an image file, such as a PNG."""

    data: bytes = field(repr=False)

    @cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(self.data).digest()

    def open(self) -> Any:
        """A PIL image in RGB."""
        from PIL import Image as Pillow

        return Pillow.open(io.BytesIO(self.data)).convert("RGB")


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
