"""Turns a prompt's images into features for the language model, once for each image."""

import threading
from collections import deque
from collections.abc import Collection, Sequence
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from rollwise.images import ImageToken, PromptImage

MAX_CACHED_BYTES = 2**31  # of main memory
RECENT_BYTES = 2**26  # kept even when no episode needs them, for the next evaluation or epoch


class Vision:
    """How a family reads images."""

    model_types: ClassVar[Collection[str]]  # of the whole model's config
    bidirectional = False  # the tokens of an image all attend to each other

    def features(self, output: Any) -> list[Tensor]:
        """From `get_image_features`: the tokens' embeddings, then what is added to them after each first layer."""
        return [rows_of(output.pooler_output)]


def rows_of(features: Tensor | Sequence[Tensor]) -> Tensor:
    """[tokens, hidden]. transformers gives a tensor, or one for each image or tile."""
    return torch.cat([each.reshape(-1, each.shape[-1]) for each in features])


def vision_tower(model: Any) -> list[torch.nn.Module]:
    """The image encoder and its projector: all that a vision-language model has beside its language model."""
    return [child for child in model.base_model.children() if child is not model.get_decoder()]


class ImageEncoder:
    """Features are kept for as long as an episode holds their image, unless the tower is being trained.

    The sampler, the learner and the reference share one encoder if the tower is frozen.
    """

    def __init__(self, model: Any, family: Vision) -> None:
        self.model, self.family, self.tower = model, family, torch.nn.ModuleList(vision_tower(model))
        self.is_trained = self.has_gradient = any(weight.requires_grad for weight in self.tower.parameters())
        self.cache: WeakKeyDictionary[PromptImage, Tensor] = WeakKeyDictionary()
        self.recent: deque[PromptImage] = deque()
        self.lock = threading.Lock()  # the sampler may have a thread of its own

    def for_view(self, model: Any) -> "ImageEncoder":
        """The encoder of a frozen copy of the model. Whoever changes that copy's weights must `clear` it."""
        if not self.is_trained:
            return self
        encoder = ImageEncoder(model, self.family)
        encoder.is_trained = True
        return encoder

    def clear(self) -> None:
        self.cache.clear()
        self.recent.clear()

    def __call__(self, tokens: Sequence[ImageToken], device: torch.device) -> Tensor:
        """[tokens, depth, hidden]. A prefix cache may have served the first tokens of an image."""
        images = list(dict.fromkeys(token.source for token in tokens))
        with self.lock:
            features = [self._features(image, device).to(device) for image in images]
        starts, count = {}, 0
        for image in images:
            starts[image], count = count, count + image.count
        rows = torch.tensor([starts[token.source] + token.index for token in tokens], device=device)
        return torch.cat(features).index_select(0, rows)

    def _features(self, image: PromptImage, device: torch.device) -> Tensor:
        if self.has_gradient:
            return self._encode(image, device)
        if (features := self.cache.get(image)) is None:
            with torch.no_grad():
                features = self.cache[image] = self._encode(image, device).cpu()
            while sum(each.nbytes for each in self.cache.values()) > MAX_CACHED_BYTES:
                self.cache.pop(next(iter(self.cache)), None)
            self.recent.append(image)
            while sum(self.cache[each].nbytes for each in self.recent if each in self.cache) > RECENT_BYTES:
                self.recent.popleft()
        return features

    def _encode(self, image: PromptImage, device: torch.device) -> Tensor:
        pixels = {name: tensor.to(device) for name, tensor in image.preprocess(image.image.open()).items()}
        output = self.model.base_model.get_image_features(**pixels, return_dict=True)
        features = torch.stack(self.family.features(output), 1)
        assert len(features) == image.count, "the processor and the vision tower disagree on an image's tokens"
        return features
