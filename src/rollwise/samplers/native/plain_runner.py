"""Runs any causal LM through its transformers forward pass and cache, one sequence at a time."""

import inspect
from collections.abc import Collection
from typing import Any

import torch

from rollwise.models.network import Network
from rollwise.samplers.native.token_sampling import Logits
from rollwise.samplers.sequence import Sequence

CACHE_NAMES = ("cache", "past_key_values", "cache_params")


class PlainRunner:
    blocks_in_use = 0  # the model's own cache has no blocks

    def __init__(self, network: Network) -> None:
        self.network = network
        parameters = inspect.signature(network.model.forward).parameters
        self.cache_name = next((name for name in CACHE_NAMES if name in parameters), None)
        self.last_only = {"logits_to_keep": 1} if "logits_to_keep" in parameters else {}
        self.prefilled_tokens = 0
        self.clear()

    def clear(self) -> None:
        self.sequence: Sequence | None = None
        self.cache: Any = None
        self.cached = 0

    def free(self, sequence: Sequence) -> None:
        if sequence is self.sequence:
            self.clear()

    def step(self, sequences: Collection[Sequence], waiting: Collection[Sequence]) -> tuple[list[Sequence], Logits]:
        # Padding may change the results of an unknown architecture, so there is no batching.
        sequence = next(iter(sequences))
        ids = [*sequence.prompt, *sequence.tokens]
        arguments: dict[str, Any] = {"use_cache": True, **self.last_only}
        start = 0
        if self.cache_name and self.cache is not None and sequence is self.sequence and self.cached == len(ids) - 1:
            arguments[self.cache_name], start = self.cache, self.cached
        else:
            self.prefilled_tokens += len(ids)
        output = self.network.model(input_ids=torch.tensor([ids[start:]], device=self.network.device), **arguments)
        self.sequence, self.cache, self.cached = sequence, output.get(self.cache_name), len(ids)
        return [sequence], Logits(output.logits[:, -1].float().contiguous(), self.network.long_tensor([0]))
