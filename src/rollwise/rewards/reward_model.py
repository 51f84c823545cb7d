"""The `reward_model` reward: a sequence classifier scores each answer. This file decides what the classifier reads."""

import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal

from pydantic import PositiveInt, StrictInt

from rollwise.episodes import Failure, Message
from rollwise.images import as_text
from rollwise.reasoning import answer_span, without_thinking
from rollwise.rewards.base import BuiltIn
from rollwise.rewards.kinds import RewardRequest, Value

if TYPE_CHECKING:
    from rollwise.rewards.classifier import Encoding

_MESSAGE_KEYS = ("role", "content", "name", "tool_calls", "tool_call_id")  # not those that hold reasoning


@dataclass
class RewardModel(BuiltIn):
    model: str
    revision: str | None = None
    trust_remote_code: bool = False
    label: StrictInt | str | None = None
    probability: bool = False
    input: Literal["auto", "chat", "pair", "text", "answer"] = "auto"
    max_tokens: PositiveInt | None = None
    batch_tokens: PositiveInt = 8192
    device: str = "auto"
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    enforces_timeout: ClassVar[bool] = True  # killing its process would mean loading the model again
    holds_model: ClassVar[bool] = True

    @property
    def range(self) -> tuple[float, float] | None:
        return (0.0, 1.0) if self.probability else None

    def load(self) -> None:
        from rollwise.rewards.classifier import Classifier  # imports torch

        self._classifier = Classifier(self)

    def __call__(self, request: RewardRequest) -> list[Value]:
        deadline, limit = time.monotonic() + request.timeout_s, self._classifier.max_tokens
        values: dict[int, Value] = {}
        encodings: dict[int, Encoding] = {}
        for member in range(len(request.texts)):
            encoding = self._encode(request, member)
            if not encoding["input_ids"]:
                values[member] = Failure("reward_model has no tokens to read, as the answer is empty")
            elif len(encoding["input_ids"]) > limit:
                values[member] = Failure(
                    f"reward_model reads at most {limit} tokens (args.max_tokens), and this input has more. Lower "
                    "sampling.max_new_tokens, or set args.input=answer to leave out the prompt"
                )
            else:
                encodings[member] = encoding
        for batch in self._classifier.batches(encodings):
            if time.monotonic() > deadline:  # all fail, or only the longest answers would be left out of training
                late = Failure(f"reward_model timed out after {request.timeout_s:g} s (reward.timeout_s)")
                return [late for _ in request.texts]
            values.update(zip(batch, self._classifier.score([encodings[member] for member in batch]), strict=True))
        return [values[member] for member in range(len(request.texts))]

    def _encode(self, request: RewardRequest, member: int) -> "Encoding":
        prompt, answer = as_text(request.prompts[member]), _answer_in(request.texts[member])
        classifier = self._classifier
        if classifier.input == "chat":
            return classifier.encode_chat(_conversation(prompt, request.completions[member]))
        if classifier.input == "answer":
            return classifier.encode(answer)
        if not isinstance(prompt, str):
            prompt = "\n\n".join(str(turn.get("content") or "") for turn in prompt) + "\n\n"
        return (
            classifier.encode(prompt.strip(), answer)
            if classifier.input == "pair"
            else classifier.encode(prompt + answer)
        )


def _answer_in(text: str) -> str:
    """Text with no reasoning keeps its spaces, as it may continue the prompt's last sentence."""
    return text if answer_span(text) == (0, len(text)) else without_thinking(text)


def _conversation(prompt: str | list[Message], completion: str | list[Message]) -> list[Message]:
    """The prompt's messages, and then the episode's without the model's reasoning."""
    before = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    turns = [{"role": "assistant", "content": completion}] if isinstance(completion, str) else completion
    after = [{key: turn[key] for key in _MESSAGE_KEYS if key in turn} for turn in turns]
    for turn in after:
        if turn["role"] == "assistant":
            turn["content"] = _answer_in(turn.get("content") or "")
    if before[-1]["role"] == after[0]["role"] == "assistant":  # the model continued the prompt's last message
        after[0]["content"] = f"{before.pop().get('content') or ''}{after[0]['content']}"
    return before + after
