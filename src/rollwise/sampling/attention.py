"""Attention that fills and reads the cache: prompts in one pool, each episode's own tokens in another."""

from collections import Counter
from itertools import count

import torch
from torch import Tensor

from rollwise.model.attention import TreeAttention, causal_mask, masked_attention
from rollwise.model.packing import Ids, Pack
from rollwise.sampling.cache import Pool
from rollwise.sampling.draft import Draft


class Prefill(TreeAttention):
    """Reads new prompts, and stores each once."""

    def __init__(self, pack: Pack, prompts: list[Ids], pool: Pool, device: torch.device) -> None:
        super().__init__(pack, device)
        self.pool, self.layer = pool, count()
        places = [
            (token, pool.slot[prompt], position)
            for prompt, path in zip(prompts, pack.paths, strict=True)
            for position, token in enumerate(path.tolist())
        ]
        self.tokens, self.slots, self.positions = torch.tensor(places, device=device).unbind(1)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        for stored, new in zip(self.pool.layer(next(self.layer), key, value), (key, value), strict=True):
            stored[self.slots, :, self.positions] = new[0].transpose(0, 1)[self.tokens].to(stored.dtype)
        return super().__call__(query, key, value, scale, window)


class CatchUp:
    """Reads several tokens of each episode at once: a tool's reply, or what the cache has lost."""

    def __init__(self, spans: list[tuple[Draft, int, int]], prompts: Pool, own: Pool) -> None:
        self.spans, self.prompts, self.own, self.layer = spans, prompts, own, count()

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        layer = next(self.layer)
        stores = list(zip(self.prompts.layers[layer], self.own.layer(layer, key, value), (key, value), strict=True))
        outputs, offset = [], 0
        for draft, start, end in self.spans:
            rows, seen = slice(offset, offset + end - start), []
            for prompts, own, new in stores:
                stored = own[self.own.slot[draft]]
                stored[:, start:end] = new[0, :, rows]
                prompt = prompts[self.prompts.slot[draft.prompt], :, : len(draft.prompt)]
                seen.append(torch.cat([prompt, stored[:, :end]], dim=1)[None].to(query.dtype))
            mask = causal_mask(end - start, len(draft.prompt) + end, window, query.device)
            outputs.append(masked_attention(query[:, :, rows], seen[0], seen[1], scale, mask))
            offset = rows.stop
        return torch.cat(outputs, dim=2)


class Decode:
    """Reads the last token of each episode. A prompt's keys are read once for all the episodes that share it."""

    def __init__(self, drafts: list[Draft], prompts: Pool, own: Pool, device: torch.device) -> None:
        self.prompts, self.own, self.layer = prompts, own, count()
        members: Counter[int] = Counter()
        rows = []
        for draft in drafts:
            prompt_slot = prompts.slot[draft.prompt]
            rows.append((own.slot[draft], len(draft.tokens) - 1, prompt_slot, members[prompt_slot], len(draft.prompt)))
            members[prompt_slot] += 1
        self.slot, self.last, self.prompt_slot, self.member, self.prompt_length = torch.tensor(rows, device=device).T
        self.members = max(members.values())
        self.own_width = max(len(draft.tokens) for draft in drafts)
        self.prompt_width = max(len(draft.prompt) for draft in drafts)
        self.hidden_keys: dict[int | None, Tensor] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        layer = next(self.layer)
        own_keys, own_values = self.own.layer(layer, key, value)
        prompt_keys, prompt_values = (stored[:, :, : self.prompt_width] for stored in self.prompts.layers[layer])
        own_keys[self.slot, :, self.last] = key[0].transpose(0, 1).to(own_keys.dtype)
        own_values[self.slot, :, self.last] = value[0].transpose(0, 1).to(own_values.dtype)

        # [episodes, key heads, query heads of each, head size]
        queries = (query[0].transpose(0, 1).to(own_keys.dtype) * scale).unflatten(1, (key.shape[1], -1))
        scores = torch.cat(
            [self._by_prompt(queries, prompt_keys.mT), self._by_slot(queries, own_keys[:, :, : self.own_width].mT)], -1
        )
        weights = scores.masked_fill_(self._hidden_keys(window), -torch.inf).softmax(-1).to(own_values.dtype)
        output = self._by_prompt(weights[..., : self.prompt_width], prompt_values)
        output += self._by_slot(weights[..., self.prompt_width :], own_values[:, :, : self.own_width])
        return output.flatten(1, 2).transpose(0, 1)[None].to(query.dtype)

    def _by_slot(self, rows: Tensor, stored: Tensor) -> Tensor:
        spread = rows.new_zeros(len(stored), *rows.shape[1:]).index_copy_(0, self.slot, rows)
        return (spread @ stored).index_select(0, self.slot)

    def _by_prompt(self, rows: Tensor, stored: Tensor) -> Tensor:
        spread = rows.new_zeros(len(stored), rows.shape[1], self.members, *rows.shape[2:])
        spread[self.prompt_slot, :, self.member] = rows
        product = spread.flatten(2, 3) @ stored
        return product.view(*spread.shape[:4], -1)[self.prompt_slot, :, self.member]

    def _hidden_keys(self, window: int | None) -> Tensor:
        if window not in self.hidden_keys:
            prompt, own = (
                torch.arange(width, device=self.slot.device) for width in (self.prompt_width, self.own_width)
            )
            last, prompt_length = self.last[:, None], self.prompt_length[:, None]
            hidden = torch.cat([prompt >= prompt_length, own > last], dim=1)
            if window is not None:
                hidden |= torch.cat([prompt_length + last - prompt, last - own], dim=1) >= window
            self.hidden_keys[window] = hidden[:, None, None]
        return self.hidden_keys[window]
