"""Puts a row's images into its prompt: those of the columns `image` and `images`, and those in its messages."""

import re
from collections.abc import Callable, Mapping
from functools import cached_property
from hashlib import blake2b
from importlib.util import find_spec
from typing import Any

from rollwise.data.columns import fold
from rollwise.data.image_cells import checked_image, image_cells, inner_cell, path_of, read_image
from rollwise.data.rows import Rows
from rollwise.episodes import Message
from rollwise.errors import InputError
from rollwise.extras import install_advice
from rollwise.images import IMAGES, TAG, Size, TextPrompt, from_parts, images_in, to_parts

NAMES = ("images", "image")

# Whether the model takes images. It is called only for data that may have some. None where there is no model to ask.
SeesImages = Callable[[], bool] | None


class RowImages:
    def __init__(self, rows: Rows, max_pixels: int, sees_images: SeesImages) -> None:
        self._rows, self._max_pixels, self._sees_images = rows, max_pixels, sees_images
        self._folder = rows.log.folder
        self._files: dict[str, tuple[bytes, Size]] = {}  # many rows may ask about one file
        self._named = [name for wanted in NAMES for name in rows.names if fold(name) == wanted]
        shown = bool(self._named) and (self._are_seen if sees_images else self._first_is_an_image())
        self.columns, self.unseen = (self._named, []) if shown else ([], self._named)
        self.sizes: dict[int, list[Size]] = {}  # by row, for the rows that have passed `check` with any image

    def in_template(self, template: str | None) -> str | None:
        """`{image}` in data.prompt_template is the image's place."""
        if not template or not self.columns:
            return template
        return re.sub(rf"(?i)\{{({'|'.join(map(re.escape, self.columns))})\}}", TAG, template)

    def check(self, index: int, content: str | list[Message], row: Mapping[str, Any]) -> int:
        """Returns a 64-bit hash of the row's images, or 0 if it has none. Raises ValueError."""
        cells = images_in(self._placed(content, row))
        if not cells:
            return 0
        digests, sizes = zip(*map(self._checked, cells), strict=True)
        self.sizes[index] = list(sizes)
        return int.from_bytes(blake2b(b"".join(digests), digest_size=8).digest())

    def attach(self, content: str | list[Message], row: Mapping[str, Any]) -> str | list[Message]:
        """The prompt with its images. Raises ValueError."""
        content = self._placed(content, row)
        for message in () if isinstance(content, str) else content:
            if IMAGES in message:
                message[IMAGES] = [read_image(cell, self._folder, self._max_pixels) for cell in message[IMAGES]]
        return content

    def usable_cells(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """The image columns for rewards and environments, which know neither the data's folder nor Arrow's form."""

        def usable(cell: Any) -> Any:
            if isinstance(cell, Mapping) or (isinstance(cell, str) and not path_of(cell, self._folder)):
                return read_image(cell, self._folder, self._max_pixels)
            return str(path) if (path := path_of(cell, self._folder)) else cell

        found = {name: list(map(usable, image_cells(row[name]))) for name in self.columns}
        return {
            name: cells if fold(name) == "images" or len(cells) > 1 else next(iter(cells), None)
            for name, cells in found.items()
        }

    def _placed(self, content: str | list[Message], row: Mapping[str, Any]) -> str | list[Message]:
        """The prompt with a cell, not yet read, in the place of each image."""
        given = self._given(row)
        if isinstance(content, str):
            if not given and not (self.columns and TAG in content):
                return content
            content = TextPrompt([{"role": "user", "content": content}])
        for message in content:
            if message.get("images") and self._are_seen:  # Ollama's form
                listed = [{"image": cell} for cell in image_cells(message.pop("images"))]
                message.update(from_parts([*listed, *to_parts(message)]))
        cells = images_in(content)
        if not cells and not self.columns:
            return content
        if not self._are_seen:
            raise ValueError("a message has an image, and the model takes only text; name a vision model")
        users = [message for message in content if message["role"] == "user"]
        if len(images_in(users)) < len(cells):
            raise ValueError("only a user's message may have an image; move it to one")
        if not cells:
            self._mark_places(users, len(given))
        empty = [(each[IMAGES], n) for each in users for n, cell in enumerate(each.get(IMAGES, ())) if cell is None]
        if not empty and len(given) == len(cells):
            self._require_same(given, cells)
        elif len(empty) != len(given):
            raise ValueError(
                f"the prompt has a place for {_images(len(empty))} from the columns 'image' and 'images', which hold "
                f"{len(given)}; give each {TAG}, or each part of type 'image', one image"
            )
        for (listed, place), cell in zip(empty, given, strict=False):
            listed[place] = cell
        return content

    def _given(self, row: Mapping[str, Any]) -> list[Any]:
        """Each cell is wrapped as a part, as a bare string among a message's parts is text."""
        cells, *others = [image_cells(row[name]) for name in self.columns] or [[]]
        for cell in (cell for other in others for cell in other):
            if not cells or self._checked(cell) not in map(self._checked, cells):  # `image` may repeat one of `images`
                cells.append(cell)
        return [{"image": cell} for cell in cells]

    def _mark_places(self, users: list[Message], count: int) -> None:
        """At each `<image>` in the text, or else at the start of the user's first message."""
        if tagged := [message for message in users if TAG in message["content"]]:
            for message in tagged:
                pieces = message["content"].split(TAG)
                message.update(from_parts([part for piece in pieces for part in (None, piece)][1:]))
        elif users:
            users[0].update(from_parts([*[None] * count, users[0]["content"]]))

    def _require_same(self, given: list[Any], cells: list[Any]) -> None:
        """Some data has its images both in the messages and in a column."""
        if [self._checked(cell) for cell in given] != [self._checked(cell) for cell in cells]:
            raise ValueError("the messages have their own images, and the column has others; keep one of the two")

    def _checked(self, cell: Any) -> tuple[bytes, Size]:
        if not find_spec("PIL"):
            raise InputError(f"{self._rows.log.label} has images, which need Pillow. {install_advice('vision')}")
        if (path := path_of(inner_cell(cell), self._folder)) is None:
            return checked_image(cell, self._folder, self._max_pixels)
        if str(path) not in self._files:
            self._files[str(path)] = checked_image(cell, self._folder, self._max_pixels)
        return self._files[str(path)]

    @cached_property
    def _are_seen(self) -> bool:
        return self._sees_images is None or self._sees_images()

    def _first_is_an_image(self) -> bool:
        """A column of that name may hold anything, such as the names of containers."""
        rows = map(self._rows.row, range(len(self._rows)))
        first = next((cell for row in rows for name in self._named for cell in image_cells(row[name])), None)
        try:
            return bool(self._checked(first))
        except ValueError:
            return False


def _images(count: int) -> str:
    return f"{count} image{'s' * (count != 1)}"
