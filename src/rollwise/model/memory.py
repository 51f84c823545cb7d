"""Works out, before any weights are loaded, whether a run fits and how large its batches may be."""

from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from rollwise.config.schema import Config
from rollwise.errors import InputError
from rollwise.model.kernels import DTYPES, Kernels
from rollwise.model.loading import Model

GIB = 2**30
LOGITS_PER_CHUNK = 2**24  # the learner computes this many logits at a time, whatever the batch
CHUNKS_KEPT = 3  # for the backward pass, which computes any others again
SAMPLED_LOGITS = 2**26  # the most in one decoding step
MOST_MICRO_BATCH_TOKENS = 2**15


@dataclass(frozen=True)
class Shape:
    """What a model's memory depends on."""

    weights: int
    trained: int
    layers: int
    hidden: int
    vocabulary: int
    activations: int  # kept for the backward pass, for each token in each layer
    cached: int  # keys and values for each token, over all layers

    @classmethod
    def of(cls, skeleton: Model) -> "Shape":
        config = skeleton.config.get_text_config()
        vocabulary, hidden = skeleton.get_input_embeddings().weight.shape
        layers = getattr(config, "num_hidden_layers", 1)
        heads = getattr(config, "num_attention_heads", None) or 1
        head_size = getattr(config, "head_dim", None) or hidden // heads
        key_size = head_size * (getattr(config, "num_key_value_heads", None) or heads)
        inner = getattr(config, "intermediate_size", None)
        return cls(
            weights=sum(weight.numel() for weight in skeleton.parameters()),
            trained=sum(weight.numel() for weight in skeleton.parameters() if weight.requires_grad),
            layers=layers,
            hidden=hidden,
            vocabulary=vocabulary,
            activations=9 * hidden + 3 * heads * head_size + 4 * (inner if isinstance(inner, int) else 4 * hidden),
            cached=2 * layers * key_size,
        )


@dataclass(frozen=True)
class Sizes:
    """These change the result only by rounding."""

    cache_tokens: int
    micro_batch_tokens: int
    recompute: bool  # activations are recomputed in the backward pass


def usable_memory(device: str) -> int:
    """A fixed share of the whole unless less is free, so that sizes repeat from run to run."""
    if device != "cpu":
        free, total = torch.cuda.mem_get_info(device)
        free += torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return int(min(free - GIB, 0.9 * total))
    memory = psutil.virtual_memory()
    limits = [Path("/sys/fs/cgroup", name) for name in ("memory.max", "memory/memory.limit_in_bytes")]
    texts = [limit.read_text().strip() for limit in limits if limit.is_file()]  # a container may have less
    return int(min(memory.available, 0.8 * min([memory.total, *(int(text) for text in texts if text.isdigit())])))


def resident_bytes(shape: Shape, config: Config, kernels: Kernels, learns: bool) -> dict[str, int]:
    """What stays in memory whatever the batch."""
    size, lora = DTYPES[kernels.dtype].itemsize, config.model.lora is not None
    parts = {
        "weights": shape.weights * (size if lora else 4),
        "the sampler's copy": shape.weights * size,
        "logits": 4 * min(3 * SAMPLED_LOGITS + (CHUNKS_KEPT + 3) * LOGITS_PER_CHUNK, 4096 * shape.vocabulary),
    }
    if learns:
        several_updates = config.batch.minibatches * config.batch.passes > 1  # the starting weights are kept
        parts["gradients and optimizer"] = shape.trained * (12 + 4 * several_updates + 2 * (size == 2))
        if not lora:  # each micro-batch makes the head's gradient apart, before it is added
            parts["gradients and optimizer"] += shape.vocabulary * shape.hidden * 8
        if config.algorithm.kl_coef > 0 and not lora:
            parts["the reference"] = shape.weights * 4
    return parts


def plan_sizes(shape: Shape, config: Config, kernels: Kernels, longest: int, memory: int, learns: bool) -> Sizes:
    """`longest` is the most tokens that a prompt and its answer can have."""
    size = DTYPES[kernels.dtype].itemsize
    parts = resident_bytes(shape, config, kernels, learns)
    spare = memory - sum(parts.values())
    cache_token = shape.cached * (8 if kernels.device == "cpu" else 4 + size) // 2  # keys stay in float32
    plain_token = shape.layers * shape.activations * (size + 1)  # norms and the residual stay in float32
    lean_token = shape.layers * shape.hidden * 4 + 2 * shape.activations * (size + 1)

    # The cache is freed while learning, unless sampling goes on meanwhile.
    overlaps = learns and config.run.max_staleness > 0
    least = {"the cache": 2 * longest * cache_token, "activations": longest * lean_token * learns}
    if not overlaps:
        del least[min(least, key=least.__getitem__)]
    if spare < sum(least.values()):
        raise InputError(_refusal(parts | least, memory, config, kernels))

    share = spare * (0.4 if overlaps else 0.75)
    recompute = longest * plain_token > share
    return Sizes(
        cache_tokens=_power_of_two_below(share / cache_token),
        micro_batch_tokens=min(
            _power_of_two_below(share / (lean_token if recompute else plain_token)), MOST_MICRO_BATCH_TOKENS
        ),
        recompute=recompute,
    )


def _power_of_two_below(count: float) -> int:
    return 1 << max(int(count).bit_length() - 1, 0)


def _refusal(parts: dict[str, int], memory: int, config: Config, kernels: Kernels) -> str:
    remedies = {
        "model.lora=true trains a small adapter": config.model.lora is None,
        "algorithm.kl_coef=0 needs no reference": "the reference" in parts,
        "model.dtype=bfloat16 halves the frozen weights": kernels.dtype == "float32",
        "run.max_staleness=0 frees the cache while learning": config.run.max_staleness > 0,
        "a smaller sampling.max_new_tokens or data.max_prompt_tokens shortens the sequences": True,
    }
    listed = ", ".join(f"{name} {count / GIB:.1f}" for name, count in parts.items())
    return (
        f"{config.model.name} needs about {sum(parts.values()) / GIB:.1f} GiB ({listed}), but {kernels.device} has "
        f"{memory / GIB:.1f} GiB to use. Choose a smaller model, or: "
        f"{'; '.join(remedy for remedy, applies in remedies.items() if applies)}."
    )
