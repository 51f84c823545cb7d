"""Wraps a transformers causal LM, giving separate access to its hidden states and its LM head."""

import copy
from dataclasses import dataclass
from typing import Any, Self, cast

import torch
from torch import Tensor

from rollwise.kernels.attention import AttentionFn
from rollwise.kernels.image_layout import ImageLayout
from rollwise.kernels.nf4 import is_quantized
from rollwise.kernels.packing import Indices, Pack
from rollwise.kernels.recurrence import Recurrence, TreeRecurrence
from rollwise.kernels.stochastic_rounding import stochastic_round
from rollwise.kernels.transfers import to_device
from rollwise.kernels.tree_attention import TreeAttention
from rollwise.models.blocks.block import ForwardPass
from rollwise.models.decoder import blocks_of, is_fused
from rollwise.models.families import vision_of
from rollwise.models.loading import Model
from rollwise.models.vision import ImageEncoder


@dataclass(frozen=True)
class LogitTransform:
    """The scaling and soft cap that a model applies after its LM head."""

    scale: float = 1.0
    cap: float | None = None

    @classmethod
    def of(cls, model: Model) -> "LogitTransform":
        config = model.config.get_text_config()
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        return cls(scale, getattr(config, "final_logit_softcapping", None))

    def apply_(self, logits: Tensor) -> Tensor:
        if self.scale != 1:
            logits.mul_(self.scale)
        return logits if self.cap is None else logits.div_(self.cap).tanh_().mul_(self.cap)


class Network:
    """With `fast`, the model uses our attention and takes packed sequences. Otherwise it is unmodified."""

    def __init__(self, model: Model, fast: bool, image_encoder: ImageEncoder | None = None) -> None:
        self.model = model
        self.fast = fast
        self.fused = fast and is_fused(model)  # whether the layers are replaced too, by models/families
        self.blocks = blocks_of(model)
        self.device: torch.device = model.device
        self.transform = LogitTransform.of(model)
        vision = vision_of(model.config)
        self.image_encoder = image_encoder or (ImageEncoder(model, vision) if vision else None)
        self.bidirectional_images = vision is not None and vision.bidirectional

    def hidden_states(self, inputs: ForwardPass, wanted: Tensor | None = None) -> Tensor:
        """The final hidden states [tokens, hidden], or only those at the indexes `wanted`."""
        decoder, inputs.wanted = self.model.get_decoder(), wanted
        if self.fused:
            return cast(Tensor, decoder(inputs))
        ids = {"input_ids": inputs.tokens[None], "position_ids": inputs.positions[None]}
        states: Tensor = decoder(**ids, use_cache=False, rollwise_attend=inputs.attend).last_hidden_state[0]
        return states if wanted is None else states.index_select(0, wanted)

    def forward_pass(
        self,
        tokens: Indices,
        positions: Indices,
        images: ImageLayout | None,
        attend: AttentionFn,
        recur: Recurrence | None,
    ) -> ForwardPass:
        """Encodes any images."""
        features = None
        if images and images.tokens:
            assert self.fused and self.image_encoder is not None
            features = self.long_tensor(list(images.tokens)), self.image_encoder([*images.tokens.values()], self.device)
            tokens = tokens.clip(min=0)  # their embeddings are replaced
        if images and images.rope_shifts.any():
            positions = positions + images.rope_shifts
        return ForwardPass(self.long_tensor(tokens), self.long_tensor(positions), attend, recur, features)

    def packed_pass(self, pack: Pack, attend: AttentionFn | None = None) -> ForwardPass:
        attend = attend or TreeAttention(pack, self.device, self.bidirectional_images)
        return self.forward_pass(pack.tokens, pack.positions, pack.images, attend, TreeRecurrence(pack, self.device))

    def logits(self, hidden: Tensor) -> Tensor:
        """Float32 logits [rows, vocab], for hidden states [rows, hidden]."""
        head = self.model.get_output_embeddings()
        rows = hidden.to(head.weight.dtype) if isinstance(head, torch.nn.Linear) else hidden
        return self.transform.apply_(head(rows).float())

    def long_tensor(self, values: object) -> Tensor:
        return to_device(values, self.device, torch.int64)

    @property
    def frozen_tower(self) -> torch.nn.ModuleList:
        """The vision tower's modules, unless they are trained. Views and copies share them."""
        encoder = self.image_encoder
        return encoder.tower if encoder and not encoder.is_trained else torch.nn.ModuleList()

    def own_weights(self) -> list[Tensor]:
        """All but those of a frozen vision tower."""
        shared = set(self.frozen_tower.parameters())
        return [weight for weight in self.model.parameters() if weight not in shared]

    def frozen_view(self) -> "Network":
        """A copy of the modules, whose parameters need no gradient and share this model's storage."""
        replacements: dict[int, Any] = {id(module): module for module in self.frozen_tower}
        for weight in self.own_weights():
            replacements[id(weight)] = weight if is_quantized(weight) else torch.nn.Parameter(weight.detach(), False)
        model = copy.deepcopy(self.model, replacements)
        return Network(model, self.fast, self.image_encoder and self.image_encoder.for_view(model))

    def frozen_copy(self, dtype: torch.dtype) -> "Network":
        """Computes just what this model does in `dtype`. Unless fused, that takes float32 weights under autocast."""
        return self.frozen_view().copy_weights_as(dtype if self.fused else torch.float32)

    def copy_weights_as(self, dtype: torch.dtype) -> Self:
        """Buffers keep their dtype, since RoPE frequencies need float32.

        Fused layers hold their rounded vectors in float32 too, as does a trained vision tower, which uses autocast.
        """
        tower = set(self.image_encoder.tower.parameters() if self.image_encoder else ())
        for weight in self.own_weights():
            stored = torch.float32 if (self.fused and weight.ndim == 1) or weight in tower else dtype
            weight.data = stochastic_round(weight, dtype, out=weight.new_empty(weight.shape, dtype=stored))
        return self
