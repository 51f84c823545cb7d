"""Tokenises given assistant turns as if the model had sampled them.

A turn's context is what the sampler would be given. The turn is tokenised on its own, and ends with the token that
would stop the sampler.
"""

import contextlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

from rollwise.chat.multi_turn import ANY_TOOL, QUESTION, Dialogue, shared_length
from rollwise.chat.template import Chat
from rollwise.episodes import REASONING_FIELDS, Demonstration, Message, Stop
from rollwise.errors import InputError
from rollwise.images import TextPrompt, images_in
from rollwise.reasoning import CLOSE, OPEN

# Templates are given these in place of a turn's text, so that they cannot cut or drop any of it unnoticed.
_REASONING, _ANSWER = "rollwise0reasoning", "rollwise0answer"
_PLACEHOLDER = re.compile(f"{_REASONING}|{_ANSWER}")
_EMPTY_REASONING = re.compile(rf"^\s*{OPEN}\s*{CLOSE}\s*")


@dataclass
class MaskedTokens:
    """One sequence for the learner. It holds several turns where each one's context extends the last one's."""

    token_ids: list[int] = field(default_factory=list)
    mask: list[bool] = field(default_factory=list)  # True for the tokens of trained turns
    turns: list[str] = field(default_factory=list)  # the text of each, without its end token
    drops_reasoning: bool = False  # a turn has reasoning, but the generation prompt has turned thinking off

    def extend(self, ids: Sequence[int], trained: bool) -> None:
        self.token_ids += ids
        self.mask += [trained] * len(ids)


class DemonstrationEncoder:
    def __init__(self, chat: Chat, dialogue: Dialogue | None = None) -> None:
        """`dialogue` is that of the run's own tools, which serve the rows that list none."""
        self._chat, self._dialogue = chat, dialogue
        self._with_tools = lru_cache(maxsize=256)(self._turn_encoder)

    def encode(self, demonstration: Demonstration) -> list[MaskedTokens]:
        """Raises InputError if the chat template rejects it."""
        messages = demonstration.messages
        has_calls = any(message.get("tool_calls") or message["role"] == "tool" for message in messages)
        return self._with_tools(json.dumps(demonstration.tools, default=str), has_calls).encode(demonstration)

    def _turn_encoder(self, tools: str, has_calls: bool) -> "_TurnEncoder":
        if schemas := json.loads(tools):
            dialogue = Dialogue(self._chat.without_tools(), schemas=schemas)
        elif self._dialogue is not None and self._dialogue.schemas:
            dialogue = self._dialogue
        elif has_calls:  # the calls take the form that they would have with tools, though the prompt lists none
            return _TurnEncoder(self._chat, Dialogue(self._chat.without_tools(), schemas=[ANY_TOOL]))
        else:
            return _TurnEncoder(self._chat, None)
        return _TurnEncoder(dialogue.chat, dialogue)


class _TurnEncoder:
    """Encodes the demonstrations that share one set of tools."""

    def __init__(self, chat: Chat, dialogue: Dialogue | None) -> None:
        self.chat, self.tokenizer, self.dialogue = chat, chat.tokenizer, dialogue
        self.end_ids = {text: token for token in sorted(chat.end_tokens) if (text := self.tokenizer.decode([token]))}
        longest_first = sorted(self.end_ids, key=len, reverse=True)
        self.ends = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def encode(self, demonstration: Demonstration) -> list[MaskedTokens]:
        messages, sequences = demonstration.messages, list[MaskedTokens]()
        written, previous = None, -1  # the text of the last sequence, and the last turn in it
        for turn in demonstration.trained_turns:
            history, replies = self._for_template(messages[:turn]), messages[previous + 1 : turn]
            # A prompt that is a string may be given to the model as it is.
            content: str | list[Message] = history
            if turn == 1 and demonstration.text_prompt:
                content = TextPrompt(history) if images_in(history) else demonstration.text_prompt
            context = self.chat.render(history) if self.chat.uses_template(content) else None
            if sequences and self.dialogue and all(reply["role"] == "tool" for reply in replies):
                # An episode with tools never renders its earlier turns again, whatever the template would do.
                given = self.dialogue.tokens_between([{"name": ""} | reply for reply in replies], Stop.EOS)
                written = written and written + self.chat.text_of(given)
            elif written and context and context.startswith(written):
                given, written = self.chat.tokenize(context[len(written) :], images_in(replies)), context
            else:
                given, written = self.chat.encode(content), context
                sequences.append(MaskedTokens())
            if not given:
                raise InputError("The prompt has no tokens.")

            (message,) = self._for_template(messages[turn : turn + 1])
            is_closed = self.chat.closes_reasoning(given)
            if is_closed and _split_reasoning(message, opened=False)[0]:
                message, sequences[-1].drops_reasoning = _without_reasoning(message, opened=False), True
            opened = self.chat.opens_reasoning(given)
            if context is None or history[-1]["role"] == "assistant":  # the turn continues the text before it
                text = self._as_given(message, opened and context is None)
                end = self._usual_end if context or self._is_formatted(content) else self._eos
            else:
                text, end = self._as_rendered(history, context, message, opened)
            sequences[-1].extend(given, trained=False)
            sequences[-1].extend([*self._turn_ids(text), *([self.end_ids[end]] if end else [])], trained=True)
            sequences[-1].turns.append(text)
            written, previous = written and written + text + end, turn
        return sequences

    def _for_template(self, messages: list[Message]) -> list[Message]:
        """With tool calls and replies in the form that an episode would give them."""
        return messages if self.dialogue is None else self.dialogue.for_template(messages)

    def _as_rendered(self, history: list[Message], context: str, message: Message, opened: bool) -> tuple[str, str]:
        """The turn's text and its end token, as the template writes them after the generation prompt."""
        reasoning, answer = _split_reasoning(message, opened)
        answer = self._without_end(answer)
        parts = {_REASONING: reasoning or "", _ANSWER: answer.strip()}
        bare = _without_reasoning(message, opened)
        bare["content"] = answer.replace(answer.strip(), _ANSWER, 1) if answer.strip() else ""

        def finish(rest: str) -> tuple[str, str]:
            quoted = len(self.ends.findall(json.dumps(message.get("tool_calls"), ensure_ascii=False, default=str)))
            ends = list(self.ends.finditer(rest))[quoted:]
            text, end = (rest[: ends[0].start()], ends[0][0]) if ends else (rest.rstrip(), self._end_before(message))
            return _PLACEHOLDER.sub(lambda found: parts[found[0]], text), end

        whole = self.chat.render_finished(
            [*history, bare | dict.fromkeys(REASONING_FIELDS if reasoning else (), _REASONING)]
        )
        rest = whole[len(context) :]
        if whole.startswith(context) and (not bare["content"] or _ANSWER in rest):
            if reasoning and _REASONING in rest:
                return finish(rest)
            if reasoning is None and not opened:
                return finish(_EMPTY_REASONING.sub("", rest))
            if reasoning is None and rest.lstrip().startswith((CLOSE, *self.chat.reasoning.pairs.values())):
                return finish(rest)

        # The template has no place for reasoning, or begins a finished turn differently from a new one.
        whole = self.chat.render_finished([*history, bare])
        header = self.chat.render_finished([*history, {"role": "assistant", "content": _ANSWER}])
        if _ANSWER not in header:
            raise InputError("The chat template does not show the assistant's turns. Change data.chat_template.")
        text, end = finish(whole[shared_length(header.partition(_ANSWER)[0], whole) :])
        return self._reasoning_text(message, opened) + text, end

    def _as_given(self, message: Message, opened: bool) -> str:
        return self._reasoning_text(message, opened) + self._without_end(_split_reasoning(message, opened)[1])

    def _reasoning_text(self, message: Message, opened: bool) -> str:
        """What the model writes before its answer. Reasoning that the prompt opened is closed even if there is none."""
        reasoning, answer = _split_reasoning(message, opened)
        if reasoning is None and not opened:
            return ""
        for opening, closing in self.chat.reasoning.pairs.items():  # the model has special tokens for it
            return ("" if opened else f"{opening}\n") + f"{reasoning or ''}\n{closing}"
        if tagged := message["content"].removesuffix(answer):
            return str(tagged.lstrip().removeprefix(OPEN).lstrip() if opened else tagged)
        return ("" if opened else f"{OPEN}\n") + f"{reasoning or ''}\n{CLOSE}\n\n"

    def _without_end(self, text: str) -> str:
        """Completions that were written for another trainer often have their end token already."""
        return next((text.rstrip().removesuffix(end) for end in self.end_ids if text.rstrip().endswith(end)), text)

    def _is_formatted(self, content: str | list[Message]) -> bool:
        return self.chat.has_template and not self.chat.raw_strings and not self.chat.uses_template(content)

    @cached_property
    def _eos(self) -> str:
        return self.tokenizer.eos_token if self.tokenizer.eos_token in self.end_ids else next(iter(self.end_ids), "")

    @cached_property
    def _usual_end(self) -> str:
        return self._first_end_after_answer([]) or self._end_before({})

    def _end_before(self, message: Message) -> str:
        """For templates, such as GLM's, in which a turn is ended by the token that opens the next message."""
        reply = {"role": "tool", "name": "?", "content": "?"} if message.get("tool_calls") else QUESTION
        return self._first_end_after_answer([reply]) or self._eos

    def _first_end_after_answer(self, replies: list[Message]) -> str | None:
        with contextlib.suppress(InputError):
            text = self.chat.render_finished([QUESTION, {"role": "assistant", "content": _ANSWER}, *replies])
            if found := self.ends.search(text.partition(_ANSWER)[2]):
                return found[0]
        return None

    def _turn_ids(self, text: str) -> list[int]:
        """An end token that the text only quotes is spelled out, as the token itself would stop the sampler."""
        ids: list[int] = []
        for piece in filter(None, self.ends.split(text)):
            for part in (piece[:1], piece[1:]) if piece in self.end_ids else (piece,):
                ids += self._continuation_ids(part)
        return ids

    def _continuation_ids(self, text: str) -> list[int]:
        """SentencePiece puts a space before any text. Encoding after a new line, which is then cut off, avoids it."""
        if anchor := self._anchor:
            ids = self._plain_ids("\n" + text)
            if ids[: len(anchor)] == anchor:
                return ids[len(anchor) :]
        return self._plain_ids(text)

    @cached_property
    def _anchor(self) -> list[int]:
        newline = self._plain_ids("\n")
        return newline if self.chat.text_of(newline + self._plain_ids("a")).endswith(" a") else []

    def _plain_ids(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))


def _split_reasoning(message: Message, opened: bool) -> tuple[str | None, str]:
    """A message's reasoning, from a field or from tags at the start of its text, and its answer."""
    content: str = message["content"]
    if reasoning := next(filter(None, map(message.get, REASONING_FIELDS)), None):
        return str(reasoning).strip(), content
    if CLOSE in content and (opened or content.lstrip().startswith(OPEN)):
        reasoning, _, answer = content.partition(CLOSE)
        return reasoning.strip().removeprefix(OPEN).strip(), answer.lstrip()
    return None, content


def _without_reasoning(message: Message, opened: bool) -> Message:
    kept = {key: value for key, value in message.items() if key not in REASONING_FIELDS}
    return kept | {"content": _split_reasoning(message, opened)[1]}
