"""Turns prompts into tokens with the chat template, and sampled tokens into text."""

import contextlib
import copy
import difflib
import functools
import re
from collections.abc import Sequence
from datetime import date
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from rollwise.chat import vision
from rollwise.chat.reasoning_tokens import ReasoningTokens
from rollwise.config.schema import DataSettings
from rollwise.data.chat_template import read_template
from rollwise.episodes import REASONING_FIELDS, Message, TokenIds
from rollwise.errors import InputError
from rollwise.images import IMAGES, Image, TextPrompt, images_in, to_parts, with_parts, with_placeholders
from rollwise.reasoning import CLOSE, is_unfinished

_DATE_CALL = re.compile(r"""strftime_now\((["'])(.*?)\1\)""")

# Placeholders for the parts of a conversation. Rendering them shows what a template writes between the parts.
_QUESTION, _REASONING, _ANSWER, _FOLLOW_UP = (f"rollwise{index}placeholder" for index in range(4))
_TAG_TOKENS = 32  # enough for a reasoning tag and the white space after it, even at one token to a byte


class Chat:
    def __init__(
        self,
        tokenizer: Any,
        settings: DataSettings,
        end_tokens: frozenset[int],
        today: date | None = None,
        processor: vision.Processor | None = None,
    ) -> None:
        """`end_tokens` are those that the model declares. If there are none, no token ends a turn."""
        self.tokenizer, self.processor = tokenizer, processor
        self.arguments = dict(settings.chat_template_args)
        self.preface, self.preface_is_system = "", True  # text that every chat begins with
        self.continues_final_message = True  # if that is the assistant's; otherwise a new turn follows it
        self.raw_strings = settings.chat_template == "none"
        if (template := read_template(settings)) is not None:
            # Set on the tokenizer, so that the saved model keeps the template that it was trained with.
            tokenizer.chat_template = template
        self.has_template = bool(tokenizer.chat_template)
        self._check_arguments()
        if isinstance(template := tokenizer.chat_template, str):  # fix the date, or prompts would change at midnight
            day = today or date.today()
            self.arguments["chat_template"] = _DATE_CALL.sub(lambda call: repr(day.strftime(call[2])), template)

        self._needs_parts = False  # the template shows text only if a message's content is a list of parts
        if self.has_template and not self._shows(_QUESTION):
            self._needs_parts = self._shows([{"type": "text", "text": _QUESTION}])

        added = tokenizer.added_tokens_decoder
        self._added_ids: dict[str, int] = {token.content: id_ for id_, token in added.items() if token.content.strip()}
        self.special_tokens = tuple(token.content for token in added.values() if token.special)
        self.reasoning = ReasoningTokens(self.special_tokens, self._reasoning_pair())
        self._reasoning_ids = {id_ for id_, token in added.items() if token.content in self.reasoning.tokens}
        self._dropped_ids = {id_ for id_, token in added.items() if token.special} - self._reasoning_ids
        self._undeclared_ends = self._end_of_turn_tokens(end_tokens) if end_tokens else frozenset()
        self.end_tokens = end_tokens | self._undeclared_ends
        self._end_texts = [text for text, id_ in self._added_ids.items() if id_ in self.end_tokens]
        self._assistant_header = self._find_assistant_header()
        self.opens_reasoning = functools.lru_cache(maxsize=256)(self._opens_reasoning)  # a group shares its prompt

    def encode(self, content: str | list[Message]) -> TokenIds:
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        messages = list(map(vision.marked, messages))
        if (images := images_in(messages)) and self.processor is None:
            raise InputError("The prompt has an image, and the model takes none. Name a vision model.")
        if self.uses_template(content):
            # A template writes its own special tokens; letting the tokenizer add them would double the BOS.
            return self.tokenize(self.render(messages), images)
        texts = [vision.untemplated_text(m, self.processor) if self.processor else m["content"] for m in messages]
        text = texts[0] if isinstance(content, str | TextPrompt) else "".join(f"{each}\n\n" for each in texts)
        ids = list(self.tokenize(text, images, add_special_tokens=True))
        if len(ids) > 1 and ids[0] == ids[1] == self.tokenizer.bos_token_id:
            del ids[0]
        if len(ids) > 1 and ids[-1] == self.tokenizer.eos_token_id:  # some tokenizers close every text
            del ids[-1]
        return tuple(ids)

    def tokenize(self, text: str, images: Sequence[Image] = (), add_special_tokens: bool = False) -> TokenIds:
        """`text` has a placeholder for each of `images`."""
        text, expanded = vision.expanded(text, images, self.processor) if images and self.processor else (text, [])
        ids = self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        return vision.with_image_tokens(ids, expanded) if expanded else tuple(ids)

    def uses_template(self, content: str | list[Message]) -> bool:
        if isinstance(content, TextPrompt):
            content = "".join(part for part in to_parts(content[0]) if isinstance(part, str))
        # Text that opens with a special token has been through a template already.
        is_raw = isinstance(content, str) and (self.raw_strings or content.startswith(self.special_tokens))
        return self.has_template and not is_raw

    def render(self, messages: list[Message]) -> str:
        """The text that the model goes on from."""
        messages = self._with_preface(messages)
        prefilled = self.continues_final_message and messages[-1]["role"] == "assistant"
        return self._apply_template(messages, add_generation_prompt=not prefilled, continue_final_message=prefilled)

    def render_finished(self, messages: list[Message]) -> str:
        """The text of a chat whose last message is complete."""
        return self._apply_template(self._with_preface(messages), add_generation_prompt=False)

    def without_tools(self) -> "Chat":
        """A copy that a `Dialogue` may give other tools."""
        chat = copy.copy(self)
        chat.arguments = {name: value for name, value in self.arguments.items() if name != "tools"}
        chat.preface, chat.preface_is_system = "", True
        return chat

    def decode(self, ids: Sequence[int], reasoning_opened: bool = False, keep_special: bool = False) -> str:
        """The text of a model's turn, without its end token, and with its reasoning as `<think>...</think>`."""
        written = [token for token in ids if token not in self.end_tokens]
        if keep_special:
            return self.reasoning.rewrite(self.text_of(written), reasoning_opened)
        if self._reasoning_ids.isdisjoint(written):
            return self.text_of(written, skip_special_tokens=True)
        text = self.text_of([token for token in written if token not in self._dropped_ids])
        return self.reasoning.strip(self.reasoning.rewrite(text, reasoning_opened))

    def save_end_tokens(self, folder: Path) -> None:
        """Adds the template's end of turn to a saved model's generation config, so that it stops as in training."""
        if self._undeclared_ends:
            generation = GenerationConfig.from_pretrained(folder)
            generation.eos_token_id = sorted(self.end_tokens)
            generation.save_pretrained(folder)

    def save_processor(self, folder: Path) -> None:
        if self.processor:
            self.processor.save(folder)

    def closes_reasoning(self, ids: TokenIds) -> bool:
        """Whether the tokens before a model's turn end with closed reasoning, as they do with thinking turned off."""
        return self.text_of(ids[-_TAG_TOKENS:]).rstrip().endswith((CLOSE, *self.reasoning.pairs.values()))

    def _with_preface(self, messages: list[Message]) -> list[Message]:
        if not self.preface:
            return messages
        if self.preface_is_system and messages[0]["role"] != "system":
            return [{"role": "system", "content": self.preface}, *messages]
        return [messages[0] | {"content": f"{self.preface}\n\n{messages[0]['content']}"}, *messages[1:]]

    def _opens_reasoning(self, ids: TokenIds) -> bool:
        """Whether these tokens, which come just before a model's turn, leave it inside reasoning.

        A tag counts only at their very end or in the assistant's own turn. Anywhere else it is merely mentioned.
        """
        text = self.text_of(ids)
        if text.rstrip().endswith(self.reasoning.openings):
            return True
        if not self._assistant_header or self._assistant_header not in text:
            return False
        turn = text.rpartition(self._assistant_header)[2]
        return not any(end in turn for end in self._end_texts) and is_unfinished(self.reasoning.rewrite(turn))

    def text_of(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        text: str = self.tokenizer.decode(
            with_placeholders(ids), skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False
        )
        return text

    def _apply_template(self, messages: list[Message], **options: bool) -> str:
        if self.processor:
            messages = vision.escaped(messages, self.processor.placeholders)
        messages = [
            with_parts(each, lambda _: {"type": "image"})
            if IMAGES in each or (self._needs_parts and isinstance(each.get("content"), str))
            else each
            for each in messages
        ]
        try:
            text: str = self.tokenizer.apply_chat_template(messages, tokenize=False, **options, **self.arguments)
        except Exception as error:  # a template is a program, and can raise anything
            raise InputError(f"The chat template failed: {error}. Change the prompt or data.chat_template.") from error
        return text

    def _shows(self, content: Any) -> bool:
        with contextlib.suppress(InputError):
            return _QUESTION in self._apply_template([{"role": "user", "content": content}], add_generation_prompt=True)
        return False

    def _after_question(self, *messages: Message) -> str:
        """What the template writes after a user's question, given these further messages. Empty if it cannot."""
        conversation = [{"role": "user", "content": _QUESTION}, *messages]
        for system in ([], [{"role": "system", "content": "?"}]):  # some templates need one, and some refuse one
            with contextlib.suppress(InputError):
                text = self._apply_template([*system, *conversation], add_generation_prompt=not messages)
                if _QUESTION in text:
                    return text.rpartition(_QUESTION)[2]
        return ""

    def _reasoning_pair(self) -> tuple[str, str] | None:
        """The special tokens that the template puts just before and after a message's reasoning."""
        answer = {"role": "assistant", "content": _ANSWER}
        plain = self._after_question(answer).partition(_ANSWER)[0].rstrip()
        rendered = self._after_question(answer | dict.fromkeys(REASONING_FIELDS, _REASONING))
        before, _, after = rendered.partition(_REASONING)
        openings = [token for token in self.special_tokens if before.rstrip().endswith(token)]
        closings = [token for token in self.special_tokens if after.lstrip().startswith(token)]
        # A token that also comes before a plain answer opens any message, and not reasoning.
        return (openings[0], closings[0]) if openings and closings and not plain.endswith(openings[0]) else None

    def _end_of_turn_tokens(self, declared: frozenset[int]) -> frozenset[int]:
        """The tokens that the template ends an assistant's turn with, where it uses none that the model declares."""
        answer, follow_up = {"role": "assistant", "content": _ANSWER}, {"role": "user", "content": _FOLLOW_UP}
        found: set[int] = set()
        for messages in ([answer, follow_up], [answer]):  # some templates end the last turn differently
            ending = self._after_question(*messages).partition(_ANSWER)[2].partition(_FOLLOW_UP)[0]
            # A token that can end reasoning, such as gpt-oss's <|end|>, does not end the turn.
            ending = self.reasoning.strip(ending).lstrip()
            present = {text: id_ for text, id_ in self._added_ids.items() if text in ending}
            first = max(filter(ending.startswith, present), key=len, default=None)
            if first and declared.isdisjoint(present.values()):
                found.add(present[first])
        return frozenset(found)

    def _find_assistant_header(self) -> str:
        """The generation prompt up to any reasoning tag, such as `<|im_start|>assistant`."""
        header = self._after_question()
        for end in self._end_texts:
            header = header.rpartition(end)[2]
        tags = "|".join(map(re.escape, (*self.reasoning.openings, CLOSE)))
        return re.split(rf"(?<!\w )(?:{tags})", header)[0].strip()  # after a word, a tag is part of a sentence

    def _check_arguments(self) -> None:
        words = set(re.findall(r"\w+", str(self.tokenizer.chat_template or "")))
        for name in self.arguments:
            if name not in words:
                nearest = difflib.get_close_matches(name, words, n=1)
                fix = f"Did you mean {nearest[0]!r}?" if nearest else "Remove it, or set data.chat_template."
                raise InputError(f"data.chat_template_args: the model's chat template does not use {name!r}. {fix}")
