"""Runs all admitted episodes in one batch, over a cache that stores each prompt once."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import torch
from torch import Tensor

from rollwise.model.attention import Attend
from rollwise.model.memory import SAMPLED_LOGITS
from rollwise.model.native.calls import serves
from rollwise.model.network import Network
from rollwise.model.packing import Ids, pack
from rollwise.sampling.attention import Cached, CatchUp, Decode, Prefill, Span, decoding_table
from rollwise.sampling.cache import Pool, rounded
from rollwise.sampling.draft import Draft
from rollwise.sampling.graphs import replayer_for

MOST_EPISODES = {"cpu": 256, "cuda": 1024}  # a wider batch is no quicker per token
PASS_TOKENS = {"cpu": 4096, "cuda": 16384}  # bounds the activations of reading prompts

Item = TypeVar("Item")


class FastRunner:
    def __init__(self, network: Network, cache_tokens: int) -> None:
        self.network = network
        self.cache_tokens = cache_tokens
        vocabulary = network.model.config.get_text_config().vocab_size
        self.most_episodes = min(MOST_EPISODES[network.device.type], SAMPLED_LOGITS // vocabulary)
        self.graphs = replayer_for(network)
        self.clear()

    def clear(self) -> None:
        if self.graphs:
            self.graphs.clear()
        self.prompts, self.own = (Pool(steady=self.graphs is not None) for _ in range(2))
        self.prompt_states: dict[Ids, Tensor] = {}  # the last hidden state, which gives the first token

    def admit(self, drafts: Iterable[Draft]) -> list[Draft]:
        admitted: dict[Draft, None] = {}
        prompts: dict[Ids, None] = {}
        prompt_room = own_room = 0
        for draft in drafts:
            prompt_need = prompt_room if len(draft.prompt) <= prompt_room else rounded(len(draft.prompt))
            own_need = own_room if len(draft.tokens) < own_room else rounded(len(draft.tokens))
            tokens = (len(prompts) + (draft.prompt not in prompts)) * prompt_need + (len(admitted) + 1) * own_need
            if admitted and (tokens > self.cache_tokens or len(admitted) == self.most_episodes):
                break
            admitted[draft] = prompts[draft.prompt] = None
            prompt_room, own_room = prompt_need, own_need

        shapes = [self.prompts.shape_for(len(prompts), prompt_room), self.own.shape_for(len(admitted), own_room)]
        if sum(slots * length for slots, length in shapes) > self.cache_tokens:
            shapes = [(len(prompts), prompt_room), (len(admitted), own_room)]
        self.prompts.arrange(prompts, *shapes[0])
        self.own.arrange(admitted, *shapes[1])
        self.prompt_states = {prompt: state for prompt, state in self.prompt_states.items() if prompt in prompts}
        return list(admitted)

    def next_logits(self, drafts: list[Draft]) -> Tensor:
        for prompts in self._passes(
            [prompt for prompt in self._prompts_of(drafts) if prompt not in self.prompt_states], len
        ):
            self._prefill(prompts)
        behind = [draft for draft in drafts if self.own.filled[draft] < len(draft.tokens) - 1]
        # A prompt is not read again, but its keys may be copied for each of its episodes.
        for some in self._passes(behind, lambda draft: len(draft.tokens) + len(draft.prompt) // 8):
            self._catch_up(some)

        begun = [draft for draft in drafts if draft.tokens]
        if len(begun) == len(drafts):
            return self.network.logits(self._decode(drafts))
        # A group's first tokens all come from one row of logits.
        prompts = self._prompts_of(draft for draft in drafts if not draft.tokens)
        states = torch.stack([self.prompt_states[prompt] for prompt in prompts])
        logits = self.network.logits(torch.cat([states, self._decode(begun)]) if begun else states)
        row = {owner: index for index, owner in enumerate([*prompts, *begun])}
        return logits[self.network.indexes([row[draft if draft.tokens else draft.prompt] for draft in drafts])]

    def _prefill(self, prompts: list[Ids]) -> None:
        packed = pack(prompts)
        hidden = self.network.hidden_of_pack(packed, Prefill(packed, prompts, self.prompts, self.network.device))
        states = hidden[self.network.indexes([path[-1] for path in packed.paths])]
        for prompt, state in zip(prompts, states, strict=True):
            self.prompt_states[prompt] = state
            self.prompts.filled[prompt] = len(prompt)

    def _catch_up(self, drafts: list[Draft]) -> None:
        spans = [(draft, self.own.filled[draft], len(draft.tokens) - 1) for draft in drafts]
        if self._is_native():
            self._read(spans, Cached(spans, self.prompts, self.own))
        else:
            self._read(spans, CatchUp(spans, self.prompts, self.own, self.network.device))

    def _decode(self, drafts: list[Draft]) -> Tensor:
        spans = [(draft, len(draft.tokens) - 1, len(draft.tokens)) for draft in drafts]
        if self._is_native():
            return self._read(spans, Cached(spans, self.prompts, self.own))
        self.own.filled.update((draft, end) for draft, _, end in spans)
        table, widths = decoding_table(drafts, self.prompts, self.own, steady=self.graphs is not None)

        def step(table: Tensor) -> Tensor:
            attend = Decode(table, widths, self.prompts, self.own)
            return self.network.hidden(attend.tokens, attend.prompt_length + attend.last, attend)

        if self.graphs is None:
            return step(table.to(self.network.device))
        return self.graphs.run((widths, self.prompts.rebuilds, self.own.rebuilds), step, table)[: len(drafts)]

    def _is_native(self) -> bool:
        return all(serves(keys) and keys.shape == values.shape for keys, values in self.prompts.layers)

    def _read(self, spans: list[Span], attend: Attend) -> Tensor:
        tokens = [token for draft, start, end in spans for token in draft.tokens[start:end]]
        positions = [len(draft.prompt) + index for draft, start, end in spans for index in range(start, end)]
        self.own.filled.update((draft, end) for draft, _, end in spans)
        return self.network.hidden(self.network.indexes(tokens), self.network.indexes(positions), attend)

    @staticmethod
    def _prompts_of(drafts: Iterable[Draft]) -> list[Ids]:
        return list(dict.fromkeys(draft.prompt for draft in drafts))

    def _passes(self, items: list[Item], size: Callable[[Item], int]) -> Iterator[list[Item]]:
        start = tokens = 0
        for end, item in enumerate(items, start=1):
            tokens += size(item)
            if tokens >= PASS_TOKENS[self.network.device.type] or end == len(items):
                yield items[start:end]
                start, tokens = end, 0
