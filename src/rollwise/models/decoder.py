"""A language model's fused forward pass, which a family describes as blocks. The residual stream is in float32."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from rollwise.kernels.projections import SparseGradEmbedding
from rollwise.models.blocks.block import Block, ForwardPass, Norm


class Decoder(ABC):
    """Its methods take transformers' modules. `decoder` is the language model without its head."""

    model_types: ClassVar[Collection[str]]  # of the text config
    multimodal_rope = False  # its rotary embedding takes three positions for each token

    def __init__(self, config: Any) -> None:
        self.config = config

    @staticmethod
    def supports(config: Any) -> bool:
        """False for a setting that its blocks lack."""
        return bool(config.hidden_act == "silu")

    @abstractmethod
    def blocks(self, layer: Any) -> list[Block]:
        """They say how the layer is computed, and so how it is packed and what the sampler caches for it."""

    def embed(self, decoder: Any, tokens: Tensor) -> Tensor:
        rows: Tensor = decoder.embed_tokens(tokens)
        return rows

    def rope(self, decoder: Any, hidden: Tensor, positions: Tensor) -> dict[str | None, tuple[Tensor, Tensor]]:
        """`ForwardPass.rope`."""
        cos, sin = decoder.rotary_emb(
            hidden, positions.expand(3, -1)[:, None] if self.multimodal_rope else positions[None]
        )
        return {None: (cos[0], sin[0])}

    def final_norm(self, decoder: Any) -> Norm:
        return Norm(decoder.norm)


def is_fused(model: Any) -> bool:
    return hasattr(model.get_decoder(), "rollwise_fused")


def blocks_of(model: Any) -> list[Block]:
    """Empty unless the model is fused."""
    return [block for layer in model.get_decoder().layers for block in layer.blocks] if is_fused(model) else []


def fuse(model: Any, family: Decoder) -> None:
    """Replaces only `forward` methods. Modules, weights and hooks stay, so saving, peft and FSDP still work."""
    decoder = model.get_decoder()
    # Look every module up before changing any, so that a failure leaves the model as it was.
    embedding, by_layer = decoder.embed_tokens, [family.blocks(layer) for layer in decoder.layers]
    for layer, blocks in zip(decoder.layers, by_layer, strict=True):
        layer.blocks, layer.forward = blocks, partial(_layer_forward, layer)
    embedding.forward = partial(_embedding_forward, embedding)
    decoder.run_layers = partial(_run_layers, decoder)
    decoder.forward, decoder.rollwise_fused = partial(_decoder_forward, decoder, family), True


def unfuse(model: Any) -> None:
    decoder = model.get_decoder()
    for layer in decoder.layers:
        del layer.blocks, layer.forward
    del decoder.embed_tokens.forward, decoder.forward, decoder.run_layers, decoder.rollwise_fused


def _embedding_forward(embedding: torch.nn.Embedding, tokens: Tensor) -> Tensor:
    rows: Tensor = SparseGradEmbedding.apply(embedding.weight, tokens, embedding.padding_idx)
    return rows.float()


def _decoder_forward(decoder: Any, family: Decoder, inputs: ForwardPass) -> Tensor:
    hidden = family.embed(decoder, inputs.tokens)
    if inputs.images:
        rows, features = inputs.images
        hidden = hidden.index_copy(0, rows, features[:, 0].float())
    inputs.rope = family.rope(decoder, hidden, inputs.positions)
    return family.final_norm(decoder).of(decoder.run_layers(hidden, inputs))


def _run_layers(decoder: Any, hidden: Tensor, inputs: ForwardPass) -> Tensor:
    """Returns the residual stream at the tokens `inputs.wanted`."""
    wanted, last, after_layers = inputs.wanted, decoder.layers[-1], []
    if inputs.images:
        rows, features = inputs.images
        after_layers = list(features.float().unbind(1)[1:])
    for layer in decoder.layers:
        # The last layer's feed-forward block is skipped at tokens that predict nothing, such as a prompt's.
        if layer is last and wanted is not None and not after_layers and not layer.blocks[-1].mixes_tokens:
            hidden, wanted = layer(hidden, inputs, wanted), None
        else:
            hidden = layer(hidden, inputs)
        if after_layers:
            hidden = hidden.index_add(0, rows, after_layers.pop(0))
    return hidden if wanted is None else hidden.index_select(0, wanted)


def _layer_forward(layer: Any, hidden: Tensor, inputs: ForwardPass, wanted: Tensor | None = None) -> Tensor:
    for block in layer.blocks:
        if wanted is not None and block is layer.blocks[-1]:
            hidden = hidden.index_select(0, wanted)
        hidden = hidden + block(hidden, inputs)
    return hidden
