"""Between the messages that environments speak and the tokens of an episode.

Earlier turns are never rendered again, so each is trained on exactly the context that it was sampled from, even under
a template that would rewrite them.
"""

from collections.abc import Callable, Mapping
from typing import Any

from rollwise.episodes import Episode, Message, Stop
from rollwise.errors import InputError
from rollwise.model.chat import Chat
from rollwise.model.packing import Ids
from rollwise.model.tool_calls import instructions, read_turn, schema_of

MARK = "rollwise0mark"  # stands for the model's turn, to find what a template writes after one
CALL_ID = "call00001"  # some templates insist on nine letters and digits


class Dialogue:
    def __init__(self, chat: Chat, tools: Mapping[str, Callable[..., Any]]) -> None:
        if not chat.has_template:
            raise InputError(
                "Tools and environments need a chat template, and this model has none. Set data.chat_template."
            )
        self.chat, self.tokenizer = chat, chat.tokenizer
        self.schemas = [schema_of(name, tool) for name, tool in tools.items()]
        self.knows_tools = "tools" in chat.template_words
        if self.schemas and self.knows_tools:
            chat.arguments["tools"] = self.schemas
        elif self.schemas:
            chat.system_suffix = instructions(self.schemas)
        self.closers = [self.tokenizer.decode([token]) for token in chat.end_tokens]
        # A template that cannot be continued is refused now, not in the first episode.
        self.tokens_between(
            [{"role": "tool" if tools else "user", "name": next(iter(tools), ""), "content": "?"}], Stop.EOS
        )

    def message_of(self, episode: Episode, turn_start: int) -> Message:
        """The model's last turn, with any tool calls in it."""
        turn = episode.token_ids[turn_start:]
        if not self.schemas:
            return {"role": "assistant", "content": episode.text}
        if getattr(self.tokenizer, "response_template", None):
            before = [*episode.prompt_ids, *episode.token_ids[:turn_start]]
            try:
                return {"role": "assistant"} | dict(
                    self.tokenizer.parse_response(list(turn), prefix=before, tools=self.schemas)
                )
            except (ValueError, TypeError, KeyError):
                pass  # a malformed call, which the model should be told of
        written = [token for token in turn if token not in self.chat.end_tokens]
        return read_turn(episode.text, self.tokenizer.decode(written, clean_up_tokenization_spaces=False))

    def tokens_between(self, replies: list[Message], stop: Stop) -> Ids:
        """From the end of the model's turn, through the replies, to the start of its next."""
        turn: Message = {"role": "assistant", "content": MARK}
        if replies[0]["role"] == "tool" and self.knows_tools:
            call = {
                "id": CALL_ID,
                "type": "function",
                "function": {"name": replies[0]["name"], "arguments": {"x": MARK}},
            }
            turn = {"role": "assistant", "content": "", "tool_calls": [call]}
            replies = [reply | {"tool_call_id": CALL_ID} for reply in replies]
        elif replies[0]["role"] == "tool":
            text = "\n".join(f"<tool_response>{reply['content']}</tool_response>" for reply in replies)
            replies = [{"role": "user", "content": text}]
        replies = [reply | {"content": self._inert(reply["content"])} for reply in replies]

        _, marked, after = self.chat.render([{"role": "user", "content": "?"}, turn, *replies]).partition(MARK)
        ends = sorted((after.find(closer), len(closer)) for closer in self.closers if closer and closer in after)
        if not marked or not ends:
            raise InputError(
                "The chat template does not end the model's turn with an end token. Set data.chat_template."
            )
        start, length = ends[0]
        # A turn that a stop string ended has not written its end token.
        return tuple(self.tokenizer.encode(after[start + length * (stop is Stop.EOS) :], add_special_tokens=False))

    def _inert(self, text: str) -> str:
        """A reply that quotes an end token must not end its own turn."""
        for closer in filter(None, self.closers):
            text = text.replace(closer, f"{closer[0]} {closer[1:]}")
        return text
