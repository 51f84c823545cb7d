"""Low-rank adapters, through peft."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from rollwise.config.schema import Lora
from rollwise.errors import InputError
from rollwise.kernels.cpu_memory import trim_heap
from rollwise.kernels.nf4 import is_quantized
from rollwise.models import saved_adapter
from rollwise.models.blocks.experts import WEIGHTS as EXPERT_WEIGHTS
from rollwise.models.families import decoder_of, vision_of
from rollwise.models.loading import Model
from rollwise.models.merging import base_model_name
from rollwise.models.network import Network
from rollwise.models.sources import Location, ModelSource, reading
from rollwise.models.vision import vision_tower

Adapter = Any  # a peft.PeftModel; peft is imported only by runs that use it


def add_adapter(
    model: Model, settings: Lora, seed: int, source: ModelSource | None = None, on_experts: bool = True
) -> Adapter:
    """Adapts the model in place, and freezes all but the adapter, which is in float32.

    The adapter is a new one, unless `source` has one that goes on training. A vision tower never gets one.
    """
    import peft

    layers, experts = _adaptable(model, on_experts)
    for target in [] if isinstance(settings.targets, str) else settings.targets or [""]:
        if not _matching(layers + experts, [target]):
            choices = _kinds(layers + experts)
            raise InputError(f"model.lora.targets: {target!r} is not a linear layer to adapt. Choose from {choices}.")
    if continued := source and source.continued:
        config = saved_adapter.config_to_continue(continued, settings, model)
    else:
        config = _new_config(model, settings, layers, experts)
    targets = config.target_modules
    with torch.random.fork_rng(devices=[]), reading(continued.name, "adapter") if continued else nullcontext():
        torch.default_generator.manual_seed(seed)
        try:
            adapter = peft.get_peft_model(model, config).eval()
        except ValueError as error:
            if continued:
                raise
            raise InputError(f"model.lora: {error} Name other layers in model.lora.targets.") from error
    saved = adapter.peft_config["default"]
    if experts:  # peft shortens the names, and on loading would take a bare `gate_proj` for the experts' own
        saved.target_modules = targets
    if source:
        saved.base_model_name_or_path, saved.revision = source.base.name, source.base.revision
    if continued:
        _load_continued(model, continued, settings, layers + experts)
        return adapter
    for weight in model.parameters():
        if weight.requires_grad:  # peft rounds to the layer's dtype; this makes the init the same in any dtype
            weight.data = weight.data.bfloat16().float()
    return adapter


def _new_config(model: Model, settings: Lora, layers: list[str], experts: list[str]) -> Any:
    import peft
    from transformers.pytorch_utils import Conv1D

    targets, names = settings.targets, layers + experts
    chosen = set(names) if isinstance(targets, str) else _matching(names, targets)
    if isinstance(targets, str) or experts or vision_of(model.config):  # a suffix could match the tower's layers too
        targets = [name for name in layers if name in chosen]
    return peft.LoraConfig(
        r=settings.rank,
        lora_alpha=settings.alpha,  # type: ignore[arg-type]
        target_modules=targets,
        target_parameters=[f"{name}.{each}" for name in experts if name in chosen for each in EXPERT_WEIGHTS] or None,
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in model.modules()),
        task_type="CAUSAL_LM",
    )


def _adaptable(model: Model, on_experts: bool) -> tuple[list[str], list[str]]:
    """The names of the language model's inner linear layers, and of its experts if fused layers can train them."""
    from transformers.pytorch_utils import Conv1D

    inside = set((model.get_decoder() if vision_of(model.config) else model).modules()) - {
        model.get_output_embeddings()
    }
    modules = {name: module for name, module in model.named_modules() if module in inside}
    layers = [name for name, module in modules.items() if isinstance(module, torch.nn.Linear | Conv1D)]
    experts = [name for name, module in modules.items() if module._parameters.keys() >= {*EXPERT_WEIGHTS}]
    return layers, experts if on_experts and decoder_of(model.config) else []


def _matching(layers: list[str], targets: list[str]) -> set[str]:
    return {name for name in layers if any(f".{name}".endswith(f".{target}") for target in targets)}


def _kinds(layers: Iterable[str]) -> str:
    return ", ".join(sorted({name.rpartition(".")[2] for name in layers}))


def _load_continued(model: Model, adapter: Location, settings: Lora, linear_layers: list[str]) -> None:
    """On the meta device, this only checks that the adapter fits."""
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    adapted = {base_model_name(name).partition(".lora_")[0] for name in trained}
    # Adapters in a vision tower are applied and saved again, but get no gradient.
    tower = {module for part in vision_tower(model) for module in part.modules()} if vision_of(model.config) else set()
    adapted = {name for name in adapted if model.get_submodule(name) not in tower}
    if others := adapted - set(linear_layers):
        raise saved_adapter.cannot_continue(adapter, f"it adapts {min(others)}, which is not an inner linear layer")
    if not isinstance(settings.targets, str) and _matching(linear_layers, settings.targets) != adapted:
        raise saved_adapter.contradiction(adapter, "targets", ", ".join(settings.targets), _kinds(adapted))
    saved = saved_adapter.read_weights(adapter, model)
    for name, weight in trained.items():
        start = saved.pop(saved_adapter.saved_name(name), None)
        if start is None or start.shape != weight.shape:
            raise InputError(
                f"model.name: the adapter {adapter.name} does not fit its base: it has no "
                f"{saved_adapter.saved_name(name)} of shape {list(weight.shape)}. Check its base_model_name_or_path."
            )
        weight.data = start.to(weight.device, torch.float32, copy=True)
    if saved:
        raise saved_adapter.cannot_continue(adapter, f"it also holds {min(saved)}")


class FrozenAdapter:
    """A copy of an adapter's weights, which can stand in for them during a forward pass."""

    def __init__(self, network: Network, weights: Mapping[str, Tensor]) -> None:
        self.copies: list[tuple[Any, torch.nn.Linear]] = []  # each layer's lora_A or lora_B, and its stand-in
        for name, weight in weights.items():
            linear = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
            linear.weight = torch.nn.Parameter(weight.to(network.device), requires_grad=False)
            self.copies.append((network.model.get_submodule(name.removesuffix(".default.weight")), linear))

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Swaps modules and not their weights, which FSDP may be gathering on another stream."""
        trained = [(owner, owner["default"]) for owner, _ in self.copies]
        try:
            for owner, linear in self.copies:
                owner["default"] = linear
            yield
        finally:
            for owner, linear in trained:
                owner["default"] = linear


def store_frozen_in_bfloat16(network: Network) -> int:
    """Halves the memory of frozen matrices that are exact in bfloat16. Fused layers upcast them on use.

    Returns the bytes saved.
    """
    saved = 0
    for name, weight in network.model.get_decoder().layers.named_parameters() if network.fused else ():
        if (
            weight.ndim >= 2
            and not is_quantized(weight)
            and ".lora_" not in name
            and (halved := weight.detach().bfloat16()).to(weight.dtype).equal(weight)
        ):
            saved += weight.nbytes - halved.nbytes
            weight.data = halved
    trim_heap()
    return saved
