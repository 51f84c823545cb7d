"""Runs all scheduled sequences in one batch, over a paged KV cache and any recurrent states."""

from collections.abc import Collection
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from rollwise.episodes import TokenIds
from rollwise.kernels.packing import Indices
from rollwise.models.blocks.block import ForwardPass
from rollwise.models.memory_plan import MAX_DECODE_LOGITS
from rollwise.models.network import Network
from rollwise.models.shape import divide_cache
from rollwise.samplers.native.attention import PagedAttention, fits_c_kernel
from rollwise.samplers.native.batch import Batch, group_by_prefix
from rollwise.samplers.native.block_manager import BLOCK_SIZE, BlockManager
from rollwise.samplers.native.cuda_graphs import graph_runner_for
from rollwise.samplers.native.decode_attention import DecodeAttention, DecodeInputs, DecodeShape
from rollwise.samplers.native.kv_cache import KVCache
from rollwise.samplers.native.state_cache import CachedRecurrence, DecodeRecurrence, StateCache
from rollwise.samplers.native.token_sampling import Logits
from rollwise.samplers.sequence import Sequence

MAX_NUM_SEQS = {"cpu": 256, "cuda": 1024}  # a larger batch is no quicker per token
MAX_PREFILL_TOKENS = {"cpu": 4096, "cuda": 16384}  # in one forward pass, to bound its activations


class BatchedRunner:
    def __init__(self, network: Network, cache_tokens: int, keep_finished: bool, dtype: torch.dtype) -> None:
        self.network, self.keep_finished, self.dtype = network, keep_finished, dtype
        cache_tokens, self.max_states = divide_cache(cache_tokens, network.blocks, dtype, network.device)
        self.max_blocks = cache_tokens // BLOCK_SIZE
        vocabulary = network.model.config.get_text_config().vocab_size
        self.max_num_seqs = min(MAX_NUM_SEQS[network.device.type], MAX_DECODE_LOGITS // vocabulary)
        self.graphs = graph_runner_for(network)
        self.prefilled_tokens = 0
        self.clear()

    @property
    def blocks_in_use(self) -> int:
        return self.manager.blocks_in_use

    def clear(self) -> None:
        if self.graphs:
            self.graphs.clear()
        self.graph_shape: DecodeShape | None = None
        self.leaders: dict[Sequence, Sequence] = {}  # of the last step: for each sequence, the first with its tokens
        self.manager = BlockManager(self.max_blocks, self.keep_finished)
        self.cache = KVCache(self.max_blocks, self.network.device)
        self.states = StateCache(self.max_states, self.keep_finished, self.network.device) if self.max_states else None

    def free(self, sequence: Sequence) -> None:
        if self.states and sequence in self.states.slots:
            self.states.free(sequence, self.manager.tables[sequence].computed)
        self.manager.free(sequence)

    def step(self, sequences: Collection[Sequence], waiting: Collection[Sequence]) -> tuple[list[Sequence], Logits]:
        try:
            scheduled, prefilling = self._schedule(sequences, waiting)
            return scheduled, self._next_logits(scheduled, prefilling)
        except BaseException:
            self.clear()  # some blocks are listed as cached, but were never written
            raise

    def _schedule(
        self, sequences: Collection[Sequence], waiting: Collection[Sequence]
    ) -> tuple[list[Sequence], dict[Sequence, Sequence]]:
        """The sequences that fit. Also those of them that prefill, each with the one that computes its last token."""
        manager = self.manager
        scheduled: list[Sequence] = []
        prefilling: dict[Sequence, Sequence] = {}
        leaders: dict[TokenIds, Sequence] = {}  # the first of each group that starts in this step
        preemptible = [*sequences, *waiting]
        for sequence in islice(preemptible, self._batch_size(sequences)):  # ends early at a preempted one
            is_new = sequence not in manager.tables
            leader = sequence if sequence.tokens else leaders.setdefault(sequence.prompt, sequence)
            while not self._allocate(sequence, leader is sequence, force=len(preemptible) == 1):
                if preemptible[-1] is sequence:
                    return scheduled, prefilling
                self.free(preemptible.pop())
            scheduled.append(sequence)
            missing = sequence.length - manager.tables[sequence].computed
            if is_new or missing > 1:
                prefilling[sequence] = sequence if missing else leader
                manager.cache(sequence, sequence.length)  # ahead of the forward pass, for the sequences after it
                self.prefilled_tokens += missing
        return scheduled, prefilling

    def _batch_size(self, sequences: Collection[Sequence]) -> int:
        """A prompt's recurrent state lasts for one step, so a hybrid model's group waits until it can start whole."""
        limit = min(self.max_num_seqs, self.max_states or self.max_num_seqs)
        if len(sequences) <= limit or not self.states:
            return min(len(sequences), limit)
        *others, first_left = islice(sequences, limit + 1)
        while others and not others[-1].tokens and others[-1].prompt == first_left.prompt:
            others.pop()
        return len(others) or limit

    def _allocate(self, sequence: Sequence, is_leader: bool, force: bool) -> bool:
        # The cache holds no logits, so the last token is computed, by this sequence or by its group's first.
        manager, states, max_reused = self.manager, self.states, sequence.length - is_leader
        if not states or sequence in states.slots:
            return manager.allocate(sequence, max_reused, force)
        if is_leader:
            max_reused = states.longest_prefix(sequence, max_reused)
        if not (states.room and manager.allocate(sequence, max_reused, force, exact=True)):
            return False
        states.allocate(sequence, manager.tables[sequence].computed if is_leader else 0)
        return True

    def _next_logits(self, sequences: list[Sequence], prefilling: dict[Sequence, Sequence]) -> Logits:
        manager = self.manager
        self.cache.reserve(len(manager.blocks))
        if self.states:
            self.states.prepare()
        uses_c_kernel = all(fits_c_kernel(*layer) for layer in self.cache.layers)
        # On a GPU, more rows in a decode step cost little. A recurrent state would have to be copied at every step.
        self.leaders = self._find_leaders(sequences, prefilling, shares=uses_c_kernel and not self.states)
        own = [sequence for sequence in sequences if sequence not in prefilling]
        duplicates = {sequence: leader for sequence in own if (leader := self.leaders[sequence]) is not sequence}
        decoding = group_by_prefix([sequence for sequence in own if sequence not in duplicates], manager)
        passes = self._split(list(prefilling))
        if decoding and not uses_c_kernel:
            batches = [Batch(each, [], manager) for each in passes if each]
            outputs = [self._forward(batch) for batch in batches]
            batches.append(Batch([], decoding, manager))
            outputs.append(self._decode(batches[-1]))
        else:  # the C kernel prefills and decodes in one pass, which reads the weights once
            batches = [Batch(each, [], manager) for each in passes[:-1]]
            batches.append(Batch(passes[-1], decoding, manager, duplicates))
            outputs = [self._forward(batch) for batch in batches]
        for sequence in sequences:
            manager.mark_computed(sequence)
        if self.states:
            self.states.copy((sequence, leader) for sequence, leader in prefilling.items() if leader is not sequence)
        row = {sequence: index for index, sequence in enumerate(each for one in batches for each in one.sequences)}
        rows = self.network.long_tensor([row[self.leaders[sequence]] for sequence in sequences])
        hidden, routes = (torch.cat(each) for each in zip(*outputs, strict=True))
        if routes.shape[1]:
            for sequence, chosen in zip(sequences, routes[rows].cpu().numpy(), strict=True):
                sequence.routes += chosen.tobytes()
        return Logits(self.network.logits(hidden), rows)

    def _find_leaders(
        self, sequences: list[Sequence], prefilling: dict[Sequence, Sequence], shares: bool
    ) -> dict[Sequence, Sequence]:
        """For each sequence, the one that computes its last token. Answers stay equal until their tokens differ."""
        leaders, first = dict(prefilling), dict[tuple[Sequence, int], Sequence]()
        for sequence in sequences:
            if sequence not in prefilling:
                previous = self.leaders.get(sequence) if shares else None
                leaders[sequence] = (
                    first.setdefault((previous, sequence.tokens[-1]), sequence) if previous else sequence
                )
        return leaders

    def _split(self, prefilling: list[Sequence]) -> list[list[Sequence]]:
        """Into forward passes, in order, since a sequence may reuse what an earlier one computes."""
        passes: list[list[Sequence]] = [[]]
        tokens = 0
        for sequence in prefilling:
            computed = self.manager.tables[sequence].computed
            if computed < sequence.length:
                if tokens >= MAX_PREFILL_TOKENS[self.network.device.type]:
                    passes.append([])
                    tokens = 0
                # A cached token counts as 1/8: it is not prefilled again, but its keys may be gathered.
                tokens += sequence.length - computed + computed // 8
            passes[-1].append(sequence)
        return passes

    def _forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """For each sequence's last token: the hidden state [sequences, hidden], and the routes [sequences, layers]."""
        network = self.network
        attend = PagedAttention(batch, self.cache, network.bidirectional_images)
        recur = CachedRecurrence(self.states, self._state_slots(batch), batch.counts) if self.states else None
        # A frozen vision tower is the learner's, and so may hold float32 weights.
        with torch.autocast(network.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            inputs = network.forward_pass(batch.tokens, batch.positions, batch.images, attend, recur)
        last = network.long_tensor(batch.counts.cumsum() - 1)
        return network.hidden_states(inputs, last), inputs.stacked_routes()[last]

    def _decode(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The same in torch, for a batch that only decodes."""
        inputs, count = DecodeInputs(batch, self._state_slots(batch)), len(batch.sequences)
        shape = inputs.shape.static(self.graph_shape) if self.graphs else inputs.shape

        def forward_pass(table: Tensor) -> ForwardPass:
            attend = DecodeAttention(table, shape, self.cache)
            recur = DecodeRecurrence(self.states, attend.state_slots) if self.states else None
            return ForwardPass(attend.tokens, attend.rope_positions, attend, recur)

        if self.graphs is None:
            step = forward_pass(inputs.table(shape).to(self.network.device))
            return self.network.hidden_states(step), step.stacked_routes()
        self.graph_shape, key = shape, (shape, self.cache.capacity, self.states and self.states.capacity)
        hidden = self.graphs.run(
            key, lambda table: self.network.hidden_states(forward_pass(table)), inputs.table(shape)
        )
        return hidden[:count], hidden.new_empty((count, 0), dtype=torch.int16)

    def _state_slots(self, batch: Batch) -> Indices:
        return np.array([self.states.slots[sequence] if self.states else 0 for sequence in batch.sequences])
