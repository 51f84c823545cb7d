"""One pass over a source, which checks each prompt and keeps only its size and a hash of its text."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rollwise.data.content import ROLES, PromptTemplate, field_text, read_answer, read_content
from rollwise.data.rows import TOO_LARGE, Column, Rows
from rollwise.errors import InputError
from rollwise.images import IMAGES

BYTES_PER_MESSAGE = 64  # an upper bound on what a chat template adds
_MESSAGE_SEPARATOR = "\n"

Indexes = NDArray[np.int64]


@dataclass(frozen=True)
class RowStats:
    """Each array is `[rows]`."""

    hashes: NDArray[np.uint64]  # of the prompt's text and images, and of the columns that the template shows
    size_bounds: Indexes
    unanswered: NDArray[np.bool_]
    usable: NDArray[np.bool_]  # False where `data.bad_rows=drop` dropped the row
    has_prompt: NDArray[np.bool_]  # `usable`, and also the rows whose only fault is in their completion
    image_digest: str  # of the content of every row's images


def validate(
    rows: Rows,
    prompt: Column | None,
    answer: Column | None,
    template: PromptTemplate,
    has_completion: NDArray[np.bool_] | None = None,
    prompt_of: Callable[[Any], Any] | None = None,
    check_images: Callable[[int], int] = lambda _: 0,
    has_image_columns: bool = False,
) -> RowStats:
    """In supervised training, `has_completion` is False for rows known to be bad, and `prompt_of` cuts a whole chat.

    `check_images` gives a hash of a row's images, or raises ValueError.
    """
    hashes, sizes = np.empty(len(rows), "<u8"), np.empty(len(rows), np.int64)
    unanswered, has_prompt = np.ones(len(rows), np.bool_), np.ones(len(rows), np.bool_)
    for index in rows.too_large:
        rows.log.bad_row(rows.place(index), TOO_LARGE)
        has_prompt[index] = False
    wanted, start = [column for column in (prompt, answer, *template.columns) if column], 0
    wanted = wanted or [(rows.names[0],)]  # the prompt is only an image and the template's text
    image_digest = blake2b(digest_size=16)
    for arrays in rows.pages(wanted):
        page = dict(zip(wanted, arrays, strict=True))
        span = slice(start, start + len(arrays[0]))
        if prompt and prompt_of:
            page[prompt] = list(map(prompt_of, _as_list(page[prompt])))
        texts, sizes[span], problems, with_images = _measure(page, prompt, template)
        for index, problem in problems.items():
            rows.log.bad_row(rows.place(start + index), problem)
            has_prompt[start + index] = False
        if rows.normalize:
            texts, *_ = _measure({name: list(map(rows.normalize, page[name])) for name in page}, prompt, template)
        hashes[span] = np.frombuffer(b"".join([blake2b(text, digest_size=8).digest() for text in texts]), "<u8")
        for index in range(start, span.stop) if has_image_columns else (start + each for each in with_images):
            try:
                if has_prompt[index] and (image_hash := check_images(index)):
                    hashes[index] ^= np.uint64(image_hash)
                    image_digest.update(b"%d:%d," % (index, image_hash))
            except InputError:  # about the installation or the model, and not the row
                raise
            except ValueError as error:
                rows.log.bad_row(rows.place(index), str(error))
                has_prompt[index] = False
        if answer:
            unanswered[span] = _blank(page[answer])
        start = span.stop
    usable = has_prompt if has_completion is None else has_prompt & has_completion
    if dropped := rows.log.check(int(usable.sum())):
        rows.log.notices.append(dropped)
    sizes += len((template.template or "").encode(errors="replace"))
    if template.system:
        sizes += len(template.system.encode(errors="replace")) + BYTES_PER_MESSAGE
    return RowStats(hashes, sizes, unanswered, usable, has_prompt, image_digest.hexdigest())


def _measure(
    page: Mapping[Column, Any], prompt: Column | None, template: PromptTemplate
) -> tuple[list[bytes], Indexes, dict[int, str], list[int]]:
    """Each row's text to hash and its size bound, the problem of each bad row, and the rows with image parts."""
    count = len(next(iter(page.values())))
    problems: dict[int, str] = {}
    with_images: list[int] = []
    texts, messages = [b""] * count, np.ones(count, np.int64)
    if prompt:
        texts, messages = _arrow_texts(page[prompt]) or _prompt_texts(page[prompt], prompt, problems, with_images)
    sizes = _lengths(texts) * max(template.prompt_uses, 1) + messages * BYTES_PER_MESSAGE
    for column in template.columns:
        fields = [field_text(value).encode(errors="replace") for value in _as_list(page[column])]
        sizes += _lengths(fields)
        texts = [text + b"\0" + field for text, field in zip(texts, fields, strict=True)]
    return texts, sizes, problems, with_images


def _as_list(values: Any) -> list[Any]:
    return values if isinstance(values, list) else values.to_pylist()


def _lengths(texts: list[bytes]) -> Indexes:
    return np.fromiter(map(len, texts), np.int64, len(texts))


def _prompt_texts(
    values: Any, column: Column, problems: dict[int, str], with_images: list[int]
) -> tuple[list[bytes], Indexes]:
    """Each prompt's text and its number of messages. Adds rows to `problems` and `with_images`."""
    texts, messages = [b""] * len(values), np.ones(len(values), np.int64)
    for index, value in enumerate(_as_list(values)):
        try:
            content = read_content(value)
            if not isinstance(content, str):
                if content[-1]["role"] == "assistant" and column != ("prompt",):
                    raise ValueError("the chat ends with the assistant's reply, which the model would see; remove it")
                messages[index] = len(content)
                if any(IMAGES in message or "images" in message for message in content):
                    with_images.append(index)
                content = _MESSAGE_SEPARATOR.join(map(_message_text, content))
            texts[index] = content.encode()
        except UnicodeEncodeError:
            problems[index] = "the prompt has half of a character (a lone surrogate); remove it"
        except ValueError as error:
            problems[index] = f"in column {'.'.join(column)!r}, {error}"
    return texts, messages


def _message_text(message: dict[str, Any]) -> str:
    others = {key: value for key, value in message.items() if key not in ("role", "content", IMAGES)}
    return str(message["content"]) + (json.dumps(others, default=str) if others else "")


def _arrow_texts(values: Any) -> tuple[list[bytes], Indexes] | None:
    """A vectorised `_prompt_texts`, for an Arrow page of plain text or plain chats. None if any row needs a check."""
    if isinstance(values, list) or values.null_count:
        return None
    counts = np.ones(len(values), np.int64)
    if pa.types.is_list(values.type) or pa.types.is_large_list(values.type):
        counts = np.diff(values.offsets.to_numpy()).astype(np.int64)
        messages = values.flatten()
        if not counts.all() or not _plain_messages(messages):
            return None
        ends = np.cumsum(counts)
        if not pc.all(pc.equal(pc.struct_field(messages, "role").take(ends - 1), "user")).as_py():
            return None
        contents = pc.struct_field(messages, "content").cast(pa.string())
        values = pc.binary_join(pa.ListArray.from_arrays(np.append(0, ends), contents), _MESSAGE_SEPARATOR)
    if not _is_text(values.type) or _blank(values).any():
        return None
    return values.cast(pa.large_binary()).to_numpy(zero_copy_only=False).tolist(), counts


def _plain_messages(messages: pa.Array) -> bool:
    if not pa.types.is_struct(messages.type):
        return False
    parts = {field.name: part for field, part in zip(messages.type, messages.flatten(), strict=True)}
    used = {name: part for name, part in parts.items() if part.null_count < len(part)}
    return (
        used.keys() == {"role", "content"}
        and all(_is_text(part.type) and not part.null_count for part in used.values())
        and set(used["role"].unique().to_pylist()) <= set(ROLES)
    )


def _is_text(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def _blank(values: Any) -> NDArray[np.bool_]:
    if isinstance(values, list) or not _is_text(values.type):
        return np.array([read_answer(value) is None for value in _as_list(values)], np.bool_)
    blank = pc.or_(pc.utf8_is_space(values), pc.equal(pc.binary_length(values), 0))
    return np.asarray(blank.fill_null(True).to_numpy(zero_copy_only=False))
