"""The sizes that a model's memory depends on."""

from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any

import torch

from rollwise.models.blocks.block import Block, Footprint
from rollwise.models.blocks.experts import WEIGHTS as EXPERT_WEIGHTS
from rollwise.models.compute_config import DTYPES, ComputeConfig
from rollwise.models.families import decoder_of, vision_of
from rollwise.models.fast_path import Fallback, fallback_from_config
from rollwise.models.loading import Model, decoder_layers
from rollwise.models.quantization import quantizable
from rollwise.models.vision import vision_tower


@dataclass(frozen=True)
class ModelShape:
    """Weights are counted in parameters, not bytes."""

    weights: int
    trained: int
    tower: int  # those of a vision tower
    experts: int
    quantizable: int
    largest_layer: int
    outside_layers: int  # the embedding, the LM head, the final norm and any vision tower
    layers: int
    hidden_size: int
    vocab_size: int
    fused_layers: Footprint | None  # of all of them together, but `backward` is that of the largest block
    plain_layers: Footprint  # the same for transformers' own
    soft_capped_logits: bool
    fast: bool
    teacher: "ModelShape | None" = None  # another model, which shares the learner's devices

    @classmethod
    def of(cls, meta_model: Model) -> "ModelShape":
        """Assumes that the model will pass the start-up check, unless its config rules that out."""
        config, layers = meta_model.config.get_text_config(), decoder_layers(meta_model)
        vocab_size, hidden_size = meta_model.get_input_embeddings().weight.shape
        weights, by_layer = _count([meta_model]), [_count([layer]) for layer in layers]
        family, layer_count = decoder_of(meta_model.config), getattr(config, "num_hidden_layers", 1)
        return cls(
            weights=weights,
            trained=sum(weight.numel() for weight in meta_model.parameters() if weight.requires_grad),
            tower=_count(vision_tower(meta_model)) if vision_of(meta_model.config) else 0,
            experts=sum(
                weight.numel() for name, weight in meta_model.named_parameters() if name.endswith(EXPERT_WEIGHTS)
            ),
            quantizable=sum(
                getattr(module, name).numel() for module, names in quantizable(layers, bool(family)) for name in names
            ),
            largest_layer=max(by_layer, default=0),
            outside_layers=max(weights - sum(by_layer), 0),
            layers=layer_count,
            hidden_size=hidden_size,
            vocab_size=vocab_size,
            fused_layers=_fused_footprint(family, layers),
            plain_layers=_plain_footprint(config, hidden_size, layer_count),
            soft_capped_logits=bool(getattr(config, "final_logit_softcapping", None)),
            fast=True,
        ).with_fallback(fallback_from_config(meta_model))

    @property
    def fused(self) -> bool:
        return self.fused_layers is not None

    @property
    def footprint(self) -> Footprint:
        return self.fused_layers or self.plain_layers

    def with_fallback(self, fallback: Fallback | None) -> "ModelShape":
        return self if fallback is None else replace(self, fast=fallback.fast, fused_layers=None)

    def kv_cache_bytes(self, compute: ComputeConfig) -> int:
        """For one token, over all layers. Keys and values are in the compute dtype, or in float32 on a CPU."""
        return max(self.footprint.kv_cache, 1) * _attention_itemsize(DTYPES[compute.dtype], compute.device)

    @property
    def state_bytes(self) -> int:
        """A hybrid model's recurrent state, for one sequence."""
        return 4 * self.footprint.state

    def kv_tokens(self, cache_tokens: int) -> int:
        """Those of a plan's cache that are left for keys and values. See `divide_cache`."""
        return cache_tokens // 2 if self.state_bytes else cache_tokens

    def activation_bytes(self, compute: ComputeConfig, recompute: bool) -> int:
        """The peak of a forward and backward pass, or of the teacher's forward pass before it, for one token."""
        saved = self._saved_bytes(compute)
        own = self._transient_bytes(compute) + (
            self.layers * 4 * self.hidden_size + saved // self.layers if recompute else saved
        )
        return max(own, self.teacher._transient_bytes(compute) if self.teacher else 0)

    def _saved_bytes(self, compute: ComputeConfig) -> int:
        dtype, values = DTYPES[compute.dtype], self.footprint
        in_attention = values.saved_attention * _attention_itemsize(dtype, compute.device)
        return values.saved * dtype.itemsize + 4 * values.saved_float32 + in_attention

    def _transient_bytes(self, compute: ComputeConfig) -> int:
        # The plain path holds whole logits: the model's output, the trained rows of it, and their concatenation.
        logits = 0 if self.fast else (3 + self.soft_capped_logits) * self.vocab_size * DTYPES[compute.dtype].itemsize
        return 4 * self.footprint.backward + logits


def divide_cache(tokens: int, blocks: Sequence[Block], dtype: torch.dtype, device: torch.device) -> tuple[int, int]:
    """The KV cache's tokens, and the recurrent states that fit beside them. A hybrid model gives each half."""
    total = _total(blocks)
    if not total.state:
        return tokens, 0
    half = tokens // 2 * max(total.kv_cache, 1) * _attention_itemsize(dtype, device.type)
    return tokens // 2, max(half // (4 * total.state), 1)


def _attention_itemsize(dtype: torch.dtype, device: str) -> int:
    return 4 if device == "cpu" else dtype.itemsize


def _count(modules: Iterable[torch.nn.Module]) -> int:
    return sum(weight.numel() for module in modules for weight in module.parameters())


def _total(blocks: Sequence[Block]) -> Footprint:
    footprints = [block.footprint() for block in blocks]
    summed = Footprint(*map(sum, zip(*map(astuple, footprints), strict=True)))
    return replace(summed, backward=max((each.backward for each in footprints), default=0))


def _fused_footprint(family: Any, layers: list[torch.nn.Module]) -> Footprint | None:
    try:
        return _total([block for layer in layers for block in family.blocks(layer)]) if family else None
    except AttributeError:  # its modules have other names, which the start-up check will report
        return None


def _plain_footprint(config: Any, hidden_size: int, layers: int) -> Footprint:
    heads = getattr(config, "num_attention_heads", None) or 1
    head_dim = getattr(config, "head_dim", None) or hidden_size // heads
    intermediate_size = getattr(config, "intermediate_size", None)
    intermediate_size = intermediate_size if isinstance(intermediate_size, int) else 4 * hidden_size
    values = 9 * hidden_size + 3 * heads * head_dim + 4 * intermediate_size
    return Footprint(
        saved=layers * values,
        saved_float32=layers * (values // 4),  # norms and the residual stay in float32
        backward=2 * values,
        kv_cache=layers * 2 * head_dim * (getattr(config, "num_key_value_heads", None) or heads),
    )
