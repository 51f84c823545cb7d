"""The most memory that a run in one process is expected to take under its plan.

It assumes that every answer runs to the limit, and that no group is flat and has to be replaced.
"""

import torch

from rollwise.config.schema import Config
from rollwise.learner.micro_batches import TARGET_TOKENS
from rollwise.models import memory_plan as parts
from rollwise.models.compute_config import DTYPES, ComputeConfig
from rollwise.models.memory_plan import LOGITS_PER_CHUNK, SAVED_LOGIT_CHUNKS, DeviceBudget, MemoryPlan, resident_bytes
from rollwise.models.shape import ModelShape
from rollwise.samplers.native.batched_runner import MAX_NUM_SEQS, MAX_PREFILL_TOKENS


def peak_bytes(shape: ModelShape, config: Config, compute: ComputeConfig, plan: MemoryPlan, longest: int) -> int:
    """Tensors only. `longest` is the most tokens in a prompt and its answer."""
    samples = config.sampling.engine == "native" and not config.is_supervised
    held = resident_bytes(shape, config, compute, DeviceBudget(0, 1, int(samples)), learns=True)
    held.pop(parts.LOGITS)  # that is their upper bound
    copy = 0 if plan.share_base else held.get(parts.SAMPLER_COPY, 0)
    only_learning = sum(held.get(part, 0) for part in (parts.GRADIENTS, parts.SNAPSHOT))
    always = sum(held.values()) - only_learning - held.get(parts.SAMPLER_COPY, 0)

    size = 1 if config.is_supervised else config.sampling.group_size
    answer = longest if config.is_supervised else min(config.sampling.max_new_tokens, longest)
    sampling = _sampling_bytes(shape, config, compute, plan, longest - answer, answer) * samples
    learning = only_learning + _learning_bytes(shape, config, compute, plan, longest - answer, answer, size)
    if config.run.max_staleness:
        return always + copy + sampling + learning
    return always + max(copy + sampling, learning + copy * (not plan.offload_sampler))


def _sampling_bytes(
    shape: ModelShape, config: Config, compute: ComputeConfig, plan: MemoryPlan, prompt: int, answer: int
) -> int:
    kind, size = torch.device(compute.device).type, config.sampling.group_size
    sequences = min(config.batch.groups * size * (1 + config.run.max_staleness), MAX_NUM_SEQS[kind])
    prompts, per_token = -(-sequences // size) * prompt, shape.kv_cache_bytes(compute)
    cache = min(
        (prompts + sequences * answer) * per_token + sequences * shape.state_bytes, plan.cache_tokens * per_token
    )
    prefill = min(prompts, MAX_PREFILL_TOKENS[kind]) * 2 * shape.footprint.backward  # half of a backward pass's
    return cache + max(prefill, 3 * 4 * sequences * shape.vocab_size)


def _learning_bytes(
    shape: ModelShape, config: Config, compute: ComputeConfig, plan: MemoryPlan, prompt: int, answer: int, size: int
) -> int:
    """One micro-batch, which holds whole groups if it can, as `learner.micro_batches.split` makes it."""
    kind, limit = torch.device(compute.device).type, plan.micro_batch_tokens
    members = max(min(size, (limit - prompt) // answer), 1) if shape.fast else 1
    piece, groups = prompt + members * answer, -(-config.batch.groups // config.batch.minibatches)
    pieces = max(min(groups, min(limit, TARGET_TOKENS[kind]) // piece), 1) if shape.fast else 1
    chunk = LOGITS_PER_CHUNK[kind]
    logits = 4 * (min(pieces * members * answer * shape.vocab_size, SAVED_LOGIT_CHUNKS * chunk) + chunk * 3 // 2)
    # The logits are freed before the layers' backward pass needs its temporaries.
    transient = 4 * pieces * piece * shape.footprint.backward
    activations = pieces * piece * shape.activation_bytes(compute, plan.recompute) - transient
    return activations + max(logits, transient) + plan.keep_rounded * shape.trained * DTYPES[compute.dtype].itemsize
