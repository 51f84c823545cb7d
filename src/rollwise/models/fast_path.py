"""The start-up check, which decides whether a model can use packed attention (the fast path) and fused layers."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import filterfalse

import torch
from torch import Tensor
from transformers.utils import logging

from rollwise.kernels.attention import ATTN_IMPLEMENTATION
from rollwise.kernels.nf4 import is_quantized
from rollwise.kernels.packing import Pack, pack
from rollwise.kernels.tree_attention import TreeAttention
from rollwise.models.autocast import round_weights_under_autocast
from rollwise.models.decoder import Decoder, blocks_of, fuse, is_fused, unfuse
from rollwise.models.families import decoder_of, vision_of
from rollwise.models.loading import Model, decoder_layers
from rollwise.models.network import Network
from rollwise.models.vision import vision_tower

TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 5e-2}  # on the relative error of the centred logits
TOLERANCE_PER_MATMUL_ERROR = 25  # with TF32, one matmul is off by 3e-4
TRIES_WITH_EXPERTS = 3


@dataclass(frozen=True)
class Fallback:
    """Why a model runs more slowly than it might."""

    reason: str
    fast: bool = False  # True if it is on the fast path, and only the fused layers failed

    def __str__(self) -> str:
        path = "the fast path without fused layers, which is slower" if self.fast else "the slower plain path"
        return f"{path}, because {self.reason}"


class _WindowRecorder(TreeAttention):
    """Records whether any layer passes a sliding window to its attention."""

    slides = False

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, sinks: Tensor | None = None
    ) -> Tensor:
        self.slides |= window is not None
        return super().__call__(query, key, value, scale, window, sinks)


def choose_path(model: Model) -> tuple[Network, Fallback | None]:
    """Puts the model on the fastest path that reproduces transformers' logits."""
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # older transformers chooses SDPA, which silently drops the soft cap
    plain_attention = model.config._attn_implementation
    fallback = fallback_from_config(model)
    if fallback is None and (family := decoder_of(model.config)):
        if (problem := _problem_of(_try_fusing, model, family)) is None:
            if vision_of(model.config):
                for module in vision_tower(model):
                    round_weights_under_autocast(module)
            return Network(model, fast=True), None
        if is_fused(model):
            unfuse(model)
        fallback = Fallback(f"its fused layers {problem}", fast=not _other_layer_types(model))
    if (fallback is None or fallback.fast) and (problem := _problem_of(_try_packing, model)):
        fallback = Fallback(f"its packed attention {problem}")
    fast = fallback is None or fallback.fast
    if not fast and model.config._attn_implementation != plain_attention:
        model.set_attn_implementation(plain_attention)
    round_weights_under_autocast(model)
    return Network(model, fast), fallback


def fallback_from_config(model: Model) -> Fallback | None:
    """Needs no weights. It finds what a comparison on short sequences would miss."""
    has_family = decoder_of(model.config) is not None
    if not has_family and (others := _other_layer_types(model)):
        return Fallback(f"it has {', '.join(sorted(others))} layers")
    if "longrope" in str(getattr(model.config.get_text_config(), "rope_parameters", "")):
        return Fallback("its rotary embedding changes with the length of the sequence")
    if type(model.get_output_embeddings()) is not torch.nn.Linear or not (
        has_family or model._supports_attention_backend
    ):
        return Fallback("its attention or its head cannot be replaced")
    return None


def _other_layer_types(model: Model) -> set[str]:
    kinds = getattr(model.config.get_text_config(), "layer_types", None) or ()
    return set(kinds) - {"full_attention", "sliding_attention"}


@contextmanager
def _without_tf32() -> Iterator[None]:
    """NVIDIA's containers turn TF32 on, and its rounding would hide small errors. The setting is restored after."""
    backends = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    by_backend = [backend.fp32_precision for backend in backends]
    try:
        overall = torch.get_float32_matmul_precision()
    except RuntimeError:  # torch raises if only the newer, per-backend settings were changed
        overall = "highest"
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(overall)
        for backend, precision in zip(backends, by_backend, strict=True):
            backend.fp32_precision = precision


def _tolerance(model: Model) -> float:
    """Wider if float32 matmuls are still inexact, as when NVIDIA_TF32_OVERRIDE forces TF32 beneath torch."""
    matrix = torch.randn(64, 64, dtype=torch.float32, generator=torch.Generator().manual_seed(0)).to(model.device)
    exact = matrix.double() @ matrix.double()
    matmul_error = float(torch.dist(torch.nn.functional.linear(matrix, matrix.T).double(), exact) / exact.norm())
    return max(TOLERANCE[model.dtype], TOLERANCE_PER_MATMUL_ERROR * matmul_error)


@contextmanager
def _quietly() -> Iterator[None]:
    """transformers warns that its own linear attention is slow, though only this check runs it."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


@torch.no_grad()
@_without_tf32()
@_quietly()
def _problem_of(attempt: Callable[..., str | None], *arguments: object) -> str | None:
    try:
        return attempt(*arguments)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # an unknown architecture can raise anything, and still works on the plain path
        return f"failed ({_summary(error)})"


def _try_fusing(model: Model, family: Decoder) -> str | None:
    """A near tie between two experts can send a token either way, so a mixture of experts gets several tries."""
    for seed in range(TRIES_WITH_EXPERTS):
        if is_fused(model):
            unfuse(model)
        with _in_float32(model):
            packed, expected = _plain_logits(model, seed)
        fuse(model, family)
        error = _relative_error(model, TreeAttention(packed, model.device), expected)
        blocks = blocks_of(model)
        # On a GPU, transformers takes flash-linear-attention if it can, whose matmuls are always in TF32.
        in_tf32 = model.device.type == "cuda" and any(block.footprint().state for block in blocks)
        if error <= (TOLERANCE[torch.bfloat16] if in_tf32 else _tolerance(model)):
            return None
        if not any(block.routes_tokens for block in blocks):
            break
    return f"gave logits that differ from the plain ones by {error:.2%}"


@contextmanager
def _in_float32(model: Model) -> Iterator[None]:
    """Widens one layer at a time. A deep model's own rounding in bfloat16 could pass for a fault of ours."""
    narrow: dict[Tensor, Tensor] = {}

    def widen(layer: torch.nn.Module, _: object) -> None:
        for weight in filterfalse(is_quantized, layer.parameters()):
            narrow[weight], weight.data = weight.data, weight.data.float()

    def restore(*_: object) -> None:
        while narrow:
            weight, data = narrow.popitem()
            weight.data = data

    head = model.get_output_embeddings()
    with ExitStack() as hooks:
        hooks.enter_context(model.get_input_embeddings().register_forward_hook(lambda _, __, rows: rows.float()))
        hooks.enter_context(head.register_forward_pre_hook(lambda _, rows: rows[0].to(head.weight.dtype)))
        for layer in decoder_layers(model):  # inside a LazyModel's own hooks
            hooks.enter_context(layer.register_forward_pre_hook(widen))
            hooks.enter_context(layer.register_forward_hook(restore, prepend=True, always_call=True))
        yield


def _try_packing(model: Model) -> str | None:
    config, (packed, expected) = model.config.get_text_config(), _plain_logits(model, 0)
    model.set_attn_implementation(ATTN_IMPLEMENTATION)
    error = _relative_error(model, recorder := _WindowRecorder(packed, model.device), expected)
    layer_types = getattr(config, "layer_types", None)
    slides = "sliding_attention" in layer_types if layer_types else bool(getattr(config, "sliding_window", None))
    if slides and not recorder.slides:
        return "is not given its sliding window"
    return None if error <= _tolerance(model) else f"gave logits that differ from the plain ones by {error:.2%}"


def _plain_logits(model: Model, seed: int) -> tuple[Pack, Tensor]:
    """Three random sequences, two of which begin alike, and their logits by transformers' own forward pass."""
    vocab_size = model.config.get_text_config().vocab_size
    ids = torch.randint(vocab_size, (36,), generator=torch.Generator().manual_seed(seed)).tolist()
    sequences = [tuple(ids[:16]), tuple(ids[:8] + ids[16:26]), tuple(ids[26:])]
    logits = [model(input_ids=torch.tensor([ids], device=model.device), use_cache=False).logits[0] for ids in sequences]
    return pack(sequences), torch.cat(logits).float()


def _relative_error(model: Model, attention: TreeAttention, expected: Tensor) -> float:
    network = Network(model, fast=True)
    logits = network.logits(network.hidden_states(network.packed_pass(attention.pack, attention)))
    got = torch.cat([logits[network.long_tensor(path)] for path in attention.pack.paths])
    got, expected = got - got.mean(-1, keepdim=True), expected - expected.mean(-1, keepdim=True)
    return float((got - expected).norm() / expected.norm())


def _summary(error: Exception) -> str:
    first_line = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:120]}"
