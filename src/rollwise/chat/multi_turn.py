"""Converts between an environment's messages and an episode's tokens.

Earlier turns are never rendered again. So each turn is trained on exactly the context that it was sampled from, even
if the template would rewrite earlier turns.
"""

import contextlib
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby, takewhile
from operator import eq
from types import MappingProxyType
from typing import Any

from rollwise.chat.reasoning_tokens import HARMONY_ENDS
from rollwise.chat.template import Chat
from rollwise.chat.tool_calls import call_text, instructions, is_call, parse_turn, schema_of
from rollwise.episodes import REASONING_FIELDS, Episode, Message, Stop, TokenIds
from rollwise.errors import InputError
from rollwise.images import with_placeholders
from rollwise.reasoning import CLOSE, OPEN, answer_span, mark_unfinished

MARK = "rollwise0mark"  # a placeholder for the model's turn, to find what the template writes after it
QUESTION: Message = {"role": "user", "content": "?"}
CALL_ID = "call00001"  # some templates require nine letters and digits
ANY_TOOL = {  # for a chat that has tool calls and lists no tools
    "type": "function",
    "function": {"name": "rollwise0tool", "description": "?", "parameters": {"type": "object", "properties": {}}},
}
MAX_REPEATS = 256  # of an unclosed tag, or of whitespace in a row, in text that is given to the tokenizer's parser
_OPENING_TAG, _CLOSING_TAG = re.compile(r"<(\w+)[=>]"), re.compile(r"</(\w+)>")
_UNFINISHED_TAG = re.compile(r"<[^\s<>]*\Z")


class Dialogue:
    def __init__(
        self,
        chat: Chat,
        tools: Mapping[str, Callable[..., Any]] = MappingProxyType({}),
        schemas: Sequence[dict[str, Any]] = (),
    ) -> None:
        """Changes `chat` so that its prompts list the tools. `schemas` describe tools that have no function."""
        if not chat.has_template:
            raise InputError(
                "Agents, tools and environments need a chat template, and this model has none. Set data.chat_template."
            )
        self.chat, self.tokenizer = chat, chat.tokenizer
        self.schemas = [schema_of(name, tool) for name, tool in tools.items()] + list(schemas)
        name = self.schemas[0]["function"]["name"] if self.schemas else ""
        self.turn_ends = [text for token in chat.end_tokens if (text := self.tokenizer.decode([token]))]
        if chat.reasoning.is_harmony:  # its template ends earlier turns with a token that does not stop sampling
            self.turn_ends += HARMONY_ENDS
        self.knows_tools = bool(self.schemas) and self._use_template_tools(name)
        if self.schemas and not self.knows_tools:
            chat.preface = instructions(self.schemas)
            try:
                chat.preface_is_system = chat.preface in chat.render([QUESTION])
            except InputError:
                chat.preface_is_system = False
        # Fail now, and not in the first episode, if the template cannot render another turn.
        self.tokens_between([{"role": "tool" if self.schemas else "user", "name": name, "content": "?"}], Stop.EOS)

    def _use_template_tools(self, name: str) -> bool:
        """Passes the tools to the template if it shows them and their results, and its calls can be parsed back."""
        self.chat.arguments["tools"] = self.schemas
        try:
            prompt = self.chat.render([QUESTION])
            whole = self.chat.render(
                [QUESTION, *_tool_exchange([{"role": "tool", "name": name, "content": MARK[::-1]}])]
            )
            before, _, after = whole.partition(MARK)
            shared = shared_length(prompt, before)
            begun = max([shared, *(before.rfind(c) + len(c) for c in self.turn_ends if c in before)])
            turn = before[begun:] + MARK + after[: self._first_turn_end(after)[0]]
            prompt_ids, turn_ids = (self.tokenizer.encode(text, add_special_tokens=False) for text in (prompt, turn))
            message = self._parse(prompt_ids, turn_ids, turn)
            calls = [call["function"] for call in message.get("tool_calls", ())]
            if name in prompt and MARK[::-1] in after and calls == [{"name": name, "arguments": {"x": MARK}}]:
                return True
        except InputError:
            pass
        del self.chat.arguments["tools"]
        return False

    def message_of(self, episode: Episode, turn_start: int) -> Message:
        """The model's last turn, with any tool calls in it."""
        if not self.schemas:
            return {"role": "assistant", "content": episode.text}
        before = [*with_placeholders(episode.prompt_ids), *episode.token_ids[:turn_start]]
        return self._parse(before, list(episode.token_ids[turn_start:]), episode.text, episode.reasoning_opened)

    def tokens_between(self, replies: list[Message], stop: Stop) -> TokenIds:
        """The tokens from the end of the model's turn to the start of its next one, with the replies in them."""
        replies = self.escaped(replies)
        results = list(takewhile(lambda reply: reply["role"] == "tool", replies)) if self.knows_tools else []
        exchange = _tool_exchange(results) if results else [{"role": "assistant", "content": MARK}]
        after = self.chat.render([QUESTION, *exchange, *self.for_template(replies[len(results) :])]).partition(MARK)[2]
        start, end = self._first_turn_end(after)
        # A turn that a stop string ended has not written its end token.
        return tuple(self.tokenizer.encode(after[end if stop is Stop.EOS else start :], add_special_tokens=False))

    def for_template(self, messages: list[Message]) -> list[Message]:
        """With tool calls and their results in the form that the template takes."""
        return list(map(_with_call_ids, messages)) if self.knows_tools else tools_as_text(messages)

    def escaped(self, messages: list[Message]) -> list[Message]:
        return [message | {"content": self._escape(message["content"])} for message in messages]

    def _parse(self, before: list[int], turn: list[int], text: str, reasoning_opened: bool = False) -> Message:
        raw = self.chat.decode(turn, reasoning_opened, keep_special=True)
        raw = mark_unfinished(raw) if reasoning_opened else raw
        if getattr(self.tokenizer, "response_template", None) and not _would_stall_parser(raw):
            # The model may have written anything. `parse_turn` reports a malformed call.
            with contextlib.suppress(Exception):
                message = self._parse_with_tokenizer(before, turn, raw)
                if (calls := message.get("tool_calls")) and all(is_call(call["function"]) for call in calls):
                    return message
        return parse_turn(text, raw, self.schemas)

    def _parse_with_tokenizer(self, before: list[int], turn: list[int], raw: str) -> Message:
        def parse(ids: list[int]) -> Message:
            return {"role": "assistant"} | dict(self.tokenizer.parse_response(ids, prefix=before, tools=self.schemas))

        message, (start, end) = parse(turn), answer_span(raw)
        reasoning = (raw[:start] + raw[end:]).replace(OPEN, "").replace(CLOSE, "").strip()
        if reasoning and not any(map(message.get, REASONING_FIELDS)):
            # The parser took the reasoning for part of the answer, so it may have found calls that were only drafted.
            answer = self.tokenizer.encode(raw[start:end], add_special_tokens=False)
            return parse(answer) | {"reasoning_content": reasoning}
        return message

    def _first_turn_end(self, text: str) -> tuple[int, int]:
        places = [(text.find(end), text.find(end) + len(end)) for end in self.turn_ends if end in text]
        if not places:
            raise InputError(
                "The chat template does not end the model's turn with a special token of its tokenizer. "
                f"Set data.chat_template to a template that ends each turn with {self.tokenizer.eos_token}."
            )
        return min(places)

    def _escape(self, text: str) -> str:
        """Breaks up end tokens that a reply quotes, and replaces lone surrogates, which the tokenizer rejects."""
        for end in self.turn_ends:
            text = text.replace(end, f"{end[0]} {end[1:]}")
        return text.encode(errors="replace").decode()


def shared_length(first: str, second: str) -> int:
    """The length of two texts' common prefix, less any part of a tag: `<think>` and `<tool_call>` share nothing."""
    shared = sum(takewhile(bool, map(eq, first, second)))
    return len(_UNFINISHED_TAG.sub("", first[:shared]))


def tools_as_text(messages: list[Message]) -> list[Message]:
    """For a template that knows no tools: calls become the assistant's text, and their results a user's message."""
    plain: list[Message] = []
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            text = "\n".join(f"<tool_response>{result['content']}</tool_response>" for result in run)
            plain.append({"role": "user", "content": text})
            continue
        for message in map(dict, run):
            calls = [call_text(call.get("function", call)) for call in message.pop("tool_calls", ())]
            plain.append(message | {"content": "\n".join(filter(None, [message["content"], *calls]))})
    return plain


def _tool_exchange(results: list[Message]) -> list[Message]:
    """A placeholder tool call, followed by these results."""
    call = {"id": CALL_ID, "type": "function", "function": {"name": results[0]["name"], "arguments": {"x": MARK}}}
    return [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        *(each | {"tool_call_id": CALL_ID} for each in results),
    ]


def _with_call_ids(message: Message) -> Message:
    """Some templates insist on ids."""
    if calls := message.get("tool_calls"):
        return message | {"tool_calls": [{"id": CALL_ID} | call for call in calls]}
    return {"tool_call_id": CALL_ID} | message if message["role"] == "tool" else message


def _would_stall_parser(text: str) -> bool:
    """A tokenizer's parser uses regular expressions, which can take minutes on the text of a model stuck in a loop."""
    unclosed = Counter(_OPENING_TAG.findall(text)) - Counter(_CLOSING_TAG.findall(text))
    return any(run > MAX_REPEATS for run in (*unclosed.values(), *map(len, re.findall(r"\s+", text))))
