"""The model under training."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rollwise.config.schema import Config, Lora
from rollwise.models.loading import Model
from rollwise.models.lora import Adapter, add_adapter
from rollwise.models.merging import merged_weights
from rollwise.models.network import Network
from rollwise.models.quantization import dequantize
from rollwise.models.saved_adapter import read_weights, saved_name
from rollwise.models.sources import ModelSource, find_source


class Policy:
    def __init__(
        self, network: Network, lora: Lora | None, seed: int, source: ModelSource | None = None, on_experts: bool = True
    ) -> None:
        self.network = network
        self.adapter: Adapter | None = add_adapter(network.model, lora, seed, source, on_experts) if lora else None
        self.trained: Mapping[str, Tensor] = {
            name: weight for name, weight in network.model.named_parameters() if weight.requires_grad
        }
        # Empty unless the adapter was trained before this run. A new adapter starts with no effect.
        self.starting_adapter: dict[str, Tensor] = {}
        if source and source.continued:
            saved = read_weights(source.continued, network.model)
            self.starting_adapter = {
                name: saved[saved_name(name)].to(torch.float32, copy=True) for name in self.trained
            }

    @classmethod
    def of(cls, network: Network, config: Config) -> "Policy":
        on_experts = config.sampling.engine != "vllm"  # vLLM may not read their adapters as peft writes them
        return cls(network, config.model.lora, config.run.seed, find_source(config.model), on_experts)

    def sampling_weights(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """Every weight under its base-model name, with any adapter merged in. A tied weight has both its names."""
        if self.adapter is not None:
            return merged_weights(self.network.model, dtype)
        return ((name, weight.detach()) for name, weight in self.network.model.named_parameters(remove_duplicate=False))

    def merged_model(self) -> Model:
        """Merges any adapter in, in float32 and irreversibly."""
        if self.adapter is None:
            return self.network.model
        dequantize(self.network.model)
        return self.adapter.to("cpu", torch.float32).merge_and_unload()

    def save_model(self, folder: Path, tokenizer: Any) -> None:
        """Saves in float32, since bfloat16 would round small updates away. Merges any adapter in, irreversibly."""
        self.merged_model().save_pretrained(folder)
        tokenizer.save_pretrained(folder)
