"""Describes tools to a model, and reads the calls that it writes."""

import inspect
import json
import re
from collections.abc import Callable
from typing import Any

from pydantic import PydanticUserError, TypeAdapter
from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

from rollwise.episodes import Message
from rollwise.errors import InputError

_TAGGED = re.compile(r"<tool_call>(.*?)(?:</tool_call>|$)", re.DOTALL)  # Hermes and Qwen
_PREFIX = re.compile(r"^\s*(?:\[TOOL_CALLS\]|<\|python_tag\|>)?\s*")  # before Mistral's and Llama's bare JSON


def schema_of(name: str, tool: Callable[..., Any]) -> dict[str, Any]:
    """From the types, and from the docstring where it describes each argument in Google's style."""
    try:
        try:
            described = get_json_schema(tool)["function"]
        except (DocstringParsingException, AttributeError):
            if any(each.annotation is each.empty for each in inspect.signature(tool).parameters.values()):
                raise TypeHintParsingException("an argument has no type") from None
            described = {"description": inspect.getdoc(tool) or "", "parameters": TypeAdapter(tool).json_schema()}
    except (TypeHintParsingException, PydanticUserError, NameError, ValueError) as error:
        raise InputError(
            f"The tool {name} cannot be described to the model: {error}. Give each argument a plain type."
        ) from None
    return {"type": "function", "function": {"name": name} | described | {"name": name}}


def instructions(schemas: list[dict[str, Any]]) -> str:
    """For a model whose chat template has no place for tools."""
    listed = "\n".join(json.dumps(schema["function"]) for schema in schemas)
    example = '<tool_call>{"name": ..., "arguments": {...}}</tool_call>'
    return f"You can use these tools:\n{listed}\nTo use one, write {example}"


def read_turn(text: str, marked: str) -> Message:
    """`marked` is the turn with its special tokens, which some models mark their calls with."""
    said = marked.rpartition("</think>")[2]
    if tagged := _TAGGED.findall(said):
        calls = [
            _call(_json(body)) or {"name": "", "error": "A tool call must be JSON with a name and arguments."}
            for body in tagged
        ]
        content = _TAGGED.sub("", marked).strip()
    else:
        bare = _json(_PREFIX.sub("", said))
        calls = [call for each in (bare if isinstance(bare, list) else [bare]) if (call := _call(each, bare=True))]
        content = "" if calls else text
    message: Message = {"role": "assistant", "content": content}
    return message | {"tool_calls": [{"type": "function", "function": call} for call in calls]} if calls else message


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _call(value: Any, bare: bool = False) -> dict[str, Any] | None:
    """Bare JSON needs its arguments too, as an ordinary answer may well have a `name`."""
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        return None
    arguments = value.get("arguments", value.get("parameters", None if bare else {}))
    arguments = _json(arguments) if isinstance(arguments, str) else arguments
    return {"name": value["name"], "arguments": arguments} if isinstance(arguments, dict) else None
