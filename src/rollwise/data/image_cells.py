"""Reads the image that a cell or a part of a message holds or names. Nothing is ever downloaded."""

import base64
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from rollwise.images import FORMATS, Image, Size, is_pil

MAX_FILE_BYTES = 256_000_000
_SMALL = (64, 64)


def image_cells(value: Any) -> list[Any]:
    """A cell of `image` or `images` as a list with an entry for each image."""
    if isinstance(value, str) and value.lstrip().startswith("["):  # a list in a CSV file
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if getattr(value, "ndim", None) == 1:  # a list in a data frame
        value = list(value)
    return [each for each in (value if isinstance(value, list | tuple) else [value]) if not _is_blank(each)]


def _is_blank(value: Any) -> bool:
    if isinstance(value, Mapping):
        return all(inner is None for inner in value.values())
    return (
        value is None or (isinstance(value, str) and not value.strip()) or (isinstance(value, float) and value != value)
    )


def inner_cell(value: Any) -> Any:
    """What the datasets library's {bytes, path}, OpenAI's {url} or a part's {image} wraps."""
    while isinstance(value, Mapping):
        keys = ("bytes", "image", "image_url", "path", "url")
        value = next((value[key] for key in keys if not _is_blank(value.get(key))), None)
    return value


def path_of(value: Any, folder: Path) -> Path | None:
    """None if the cell is no file's name."""
    if not isinstance(value, str | os.PathLike) or (name := os.fspath(value).strip()).startswith("data:"):
        return None
    if name.startswith("file://"):
        name = unquote(urlsplit(name).path)
    path = folder / os.path.expanduser(name)  # noqa: PTH111 (Path's own raises for an unknown user)
    return path if "\\" not in name or os.path.exists(path) else folder / name.replace("\\", "/")  # noqa: PTH110


def read_image(cell: Any, folder: Path, max_pixels: int) -> Image:
    """A relative path is taken from `folder`. Raises ValueError, saying what is wrong."""
    value = inner_cell(cell)
    if is_pil(value):
        _require_small(value.size, max_pixels, _name_of(cell))
        try:
            return Image.of(value)
        except Exception as error:  # PIL decodes a file only now
            raise _damaged(cell, error) from None
    if isinstance(value, bytes | bytearray | memoryview):
        return Image(bytes(value))
    if isinstance(value, str) and value.strip().lower().startswith(("http://", "https://")):
        raise ValueError(f"{_name_of(cell)} is a URL, which rollwise does not fetch; download it, and give its path")
    if path := path_of(value, folder):
        return _read_file(path)
    if isinstance(value, str):
        with suppress(ValueError):
            return Image(base64.b64decode(value.partition(";base64,")[2]))
        raise ValueError("an image's data: URI is not whole base64; write it again")
    raise ValueError(f"an image must be a path, a file's bytes or a PIL image, not {type(value).__name__}")


def checked_image(cell: Any, folder: Path, max_pixels: int) -> tuple[bytes, Size]:
    """The digest and the size of an image, once it has been decoded. Raises ValueError."""
    from PIL import Image as Pillow
    from PIL import UnidentifiedImageError

    image, name = read_image(cell, folder, max_pixels), _name_of(cell)
    try:
        size = image.header().size
    except UnidentifiedImageError:
        raise ValueError(f"{name} is in none of the formats {', '.join(FORMATS)}; save it as one") from None
    except Pillow.DecompressionBombError:
        raise ValueError(f"{name} has more pixels than Pillow will open; make it smaller") from None
    except Exception as error:  # each of Pillow's decoders raises types of its own
        raise _damaged(cell, error) from None
    _require_small(size, max_pixels, name)
    try:
        image.open(at_least=_SMALL)
        return image.digest, image.size
    except Exception as error:
        raise _damaged(cell, error) from None


def _read_file(path: Path) -> Image:
    shown = repr(str(path)[:300])
    if not os.path.isfile(path):  # noqa: PTH113 (Path's own raises on a long name)
        raise ValueError(f"there is no image file {shown}; correct the path")
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"the image {shown} is over the limit of {MAX_FILE_BYTES // 10**6} MB; make it smaller")
        return Image(path.read_bytes())
    except OSError as error:
        raise ValueError(f"the image {shown} cannot be read: {error.strerror}") from None


def _require_small(size: Size, max_pixels: int, name: str) -> None:
    if size[0] * size[1] > max_pixels:
        raise ValueError(
            f"{name} has {size[0]} by {size[1]} pixels, over data.max_image_pixels={max_pixels}; "
            "make it smaller, or raise the limit"
        )


def _damaged(cell: Any, error: Exception) -> ValueError:
    return ValueError(f"{_name_of(cell)} is damaged ({error}); copy or save it again")


def _name_of(cell: Any) -> str:
    value = inner_cell(cell)
    is_named = isinstance(value, str | os.PathLike) and not str(value).startswith("data:")
    return f"the image {str(value)[:200]!r}" if is_named else "an image"
