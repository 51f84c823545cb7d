"""What a model's memory depends on."""

from dataclasses import dataclass

from rollwise.model.fused import suits
from rollwise.model.loading import Model, layers_of


@dataclass(frozen=True)
class Shape:
    weights: int
    trained: int
    in_a_layer: int  # weights in the largest
    outside_layers: int
    layers: int
    hidden: int
    vocabulary: int
    fused: bool
    # Values that are kept for the backward pass, for each token in each layer:
    kept_wide: int  # in float32
    kept_attention: int  # in float32 on a CPU
    kept_narrow: int  # in the type that is computed in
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
        inner, query_size = inner if isinstance(inner, int) else 4 * hidden, heads * head_size
        if fused := suits(skeleton):
            normed = (query_size + key_size) * (config.model_type == "qwen3")
            wide, attention, narrow = 2 * hidden, 2 * (query_size + key_size), 2 * inner + normed
        else:
            narrow = 9 * hidden + 3 * query_size + 4 * inner
            wide, attention = narrow // 4, 0  # norms and the residual stay in float32
        weights = sum(weight.numel() for weight in skeleton.parameters())
        by_layer = [sum(weight.numel() for weight in layer.parameters()) for layer in layers_of(skeleton)]
        return cls(
            weights=weights,
            trained=sum(weight.numel() for weight in skeleton.parameters() if weight.requires_grad),
            in_a_layer=max(by_layer, default=0),
            outside_layers=max(weights - sum(by_layer), 0),
            layers=layers,
            hidden=hidden,
            vocabulary=vocabulary,
            fused=fused,
            kept_wide=wide,
            kept_attention=attention,
            kept_narrow=narrow,
            cached=2 * layers * key_size,
        )
