"""Splits an optimizer step into micro-batches by their tokens, and computes each one's log-probs."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollwise.episodes import Sample, TokenIds, by_group
from rollwise.kernels.cpu_memory import MAX_HEAP_BLOCK_BYTES, trim_heap
from rollwise.kernels.packing import Pack, pack, packed_size
from rollwise.kernels.transfers import to_device
from rollwise.learner.logprobs import LogProbs, Targets, token_logprobs
from rollwise.models.distribution import Distribution
from rollwise.models.network import LogitTransform, Network

TARGET_TOKENS = {"cpu": 1024, "cuda": 16384}  # a larger micro-batch costs memory and is no quicker


def input_ids(samples: Sequence[Sample]) -> list[TokenIds]:
    """For each branch of each sample. The last token predicts nothing."""
    return [branch.token_ids[:-1] for sample in samples for branch in sample.branches]


class MicroBatch:
    """Whole samples. Its tensors are `[trained tokens]`, sample after sample."""

    def __init__(self, samples: Sequence[Sample], device: torch.device) -> None:
        def flat(values: list[Any], dtype: torch.dtype) -> Tensor:
            return to_device(np.concatenate(values), device, dtype)

        self.samples = samples
        self.lengths = [sample.length for sample in samples]
        branches = [branch for sample in samples for branch in sample.branches]
        self.positions = [np.flatnonzero(branch.mask) for branch in branches]  # of the trained tokens
        labels = [np.take(branch.token_ids, own) for branch, own in zip(branches, self.positions, strict=True)]
        self.labels = flat(labels, torch.int64)
        self.sequence = to_device(np.repeat(np.arange(len(samples)), self.lengths), device)
        self.advantages = flat([sample.advantages for sample in samples], torch.float32)
        recorded = [sample.sampler_logprobs for sample in samples if sample.sampler_logprobs is not None]
        assert len(recorded) in (0, len(samples)), "a batch is either all sampled or all given"
        self.sampler_logprobs = flat(recorded, torch.float32) if recorded else None

    @property
    def sampler_routes(self) -> Tensor | None:
        """As `LogProbs.routes`, if the sampler recorded them."""
        if not all(sample.sampler_routes for sample in self.samples):
            return None
        joined = bytearray().join(sample.sampler_routes for sample in self.samples)
        return to_device(torch.frombuffer(joined, dtype=torch.int16).view(len(self.labels), -1), self.labels.device)

    @cached_property
    def pack(self) -> Pack:
        return pack(input_ids(self.samples))

    def logprobs(
        self, network: Network, distribution: Distribution, dtype: torch.dtype, entropy_grad: bool = False
    ) -> LogProbs:
        predictors = [positions - 1 for positions in self.positions]
        with torch.autocast(network.device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            if network.fast:
                packed = np.concatenate([path[own] for path, own in zip(self.pack.paths, predictors, strict=True)])
                packed, rows = np.unique(packed, return_inverse=True)  # samples with one prefix share its rows
                inputs, wanted = network.packed_pass(self.pack), network.long_tensor(packed)
                states = network.hidden_states(inputs, wanted)
                routes = inputs.stacked_routes()[wanted[network.long_tensor(rows)]] if inputs.routes else None
                head, transform = network.model.get_output_embeddings(), network.transform
            else:
                logits = [branch for sample in self.samples for branch in _plain_logits(network, sample)]
                states = torch.cat(
                    [each[network.long_tensor(own)] for each, own in zip(logits, predictors, strict=True)]
                )
                rows, head, transform, routes = np.arange(len(states)), None, LogitTransform(), None
        logit_bytes = 4 * len(states) * network.model.config.get_text_config().vocab_size
        if states.is_cpu and states.requires_grad and logit_bytes > MAX_HEAP_BLOCK_BYTES:
            trim_heap()  # memory peaks at the logits, which are too large to reuse freed blocks
        targets = Targets(rows, self.labels, distribution, transform, dtype, entropy_grad)
        return replace(token_logprobs(states, head, targets), routes=routes)


def _plain_logits(network: Network, sample: Sample) -> Tensor:
    """`[branches, tokens, vocab]`, by the model's own forward pass. There is only one, to keep FSDP's ranks in step."""
    inputs = input_ids([sample])
    longest = max(map(len, inputs))
    padded = [ids + ids[-1:] * (longest - len(ids)) for ids in inputs]  # a causal model needs no mask for what follows
    logits: Tensor = network.model(input_ids=network.long_tensor(padded), use_cache=False).logits
    return logits


def split(samples: Sequence[Sample], network: Network, limit: int) -> list[MicroBatch]:
    """A group stays whole, so that its prompt is computed once, unless it alone has more than `limit` tokens."""
    if not network.fast:
        return [MicroBatch([sample], network.device) for sample in samples]
    pieces = [piece for group in by_group(samples) for piece in _join([[sample] for sample in group], limit)]
    parts = _join(pieces, min(limit, TARGET_TOKENS[network.device.type]))
    return [MicroBatch(part, network.device) for part in parts]


def _join(pieces: list[list[Sample]], limit: int) -> list[list[Sample]]:
    """Joins neighbouring pieces for as long as they pack into `limit` tokens."""

    def fits(samples: list[Sample]) -> bool:
        inputs = input_ids(samples)
        return sum(map(len, inputs)) <= limit or packed_size(inputs) <= limit

    if fits(whole := [sample for piece in pieces for sample in piece]):
        return [whole]
    parts = pieces[:1]
    for piece in pieces[1:]:
        if fits(parts[-1] + piece):
            parts[-1] = parts[-1] + piece
        else:
            parts.append(piece)
    return parts
