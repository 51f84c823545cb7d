"""The Sampler protocol over one or more vLLM servers."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from rollwise.config.schema import Config
from rollwise.learning.weights import Weights
from rollwise.model.chat import Chat
from rollwise.sampling.protocol import Sampler


def open_vllm(
    config: Config, chat: Chat, weights: Weights, dtype: str, longest: int, notify: Callable[[str], None]
) -> AbstractContextManager[Sampler]:
    raise NotImplementedError
