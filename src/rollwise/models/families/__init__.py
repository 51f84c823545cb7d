"""One file for each model family. Every file here is imported, so adding a family touches nothing else."""

import functools
import importlib
import pkgutil
from collections.abc import Mapping
from typing import Any

from rollwise.models.decoder import Decoder
from rollwise.models.vision import Vision


def decoder_of(config: Any) -> Decoder | None:
    """The fused language model for a transformers config, if there is one. The start-up check then tests it."""
    text = config.get_text_config()
    family = _families(Decoder).get(text.model_type)
    is_remote = type(text).__module__.startswith("transformers_modules")
    return family(text) if family and not is_remote and family.supports(text) else None


def vision_of(config: Any) -> Vision | None:
    family = _families(Vision).get(config.model_type)
    return family() if family else None


@functools.cache
def _families(kind: type) -> Mapping[str, Any]:
    """The subclasses of `kind` that these files define, by the model types that each lists."""
    modules = [importlib.import_module(f"{__name__}.{file.name}") for file in pkgutil.iter_modules(__path__)]
    classes = [each for module in modules for each in vars(module).values() if isinstance(each, type)]
    return {name: each for each in classes if issubclass(each, kind) for name in vars(each).get("model_types", ())}
