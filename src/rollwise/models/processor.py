"""Loads a vision model's processor, and the `Chat` that uses it. Pillow is needed only once there is an image."""

import copy
import difflib
import inspect
import json
import shutil
from collections.abc import Hashable
from datetime import date
from functools import cached_property, partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import transformers
from transformers import PreTrainedConfig

from rollwise.chat.template import Chat
from rollwise.config.schema import DataSettings, ModelSettings
from rollwise.errors import InputError
from rollwise.extras import install_advice
from rollwise.images import Image, PromptImage, Size
from rollwise.models import loading
from rollwise.models.families import vision_of
from rollwise.models.sources import Location, find_source, reading

IMAGE_FILE, PROCESSOR_FILE = "preprocessor_config.json", "processor_config.json"
PROCESSOR_FILES = (IMAGE_FILE, PROCESSOR_FILE, "video_preprocessor_config.json")

# The tower's weights fix the first row. The next three are for one call, and a saved processor does not keep them.
_FIXED = (
    *("patch_size", "temporal_patch_size", "merge_size", "max_image_size", "image_seq_length"),
    *("return_tensors", "data_format", "input_data_format", "device", "disable_grouping", "return_row_col_info"),
    *("do_pan_and_scan", "pan_and_scan_min_crop_size", "pan_and_scan_max_num_crops"),
    "pan_and_scan_min_ratio_to_activate",
    "do_normalize",  # without it, SmolVLM's tower would take a black tile for padding
)
_PILLOW_CLASSES = {"idefics3": "Idefics3ImageProcessorPil", "smolvlm": "SmolVLMImageProcessorPil"}
_NOT_FOR_THE_TOWER = ("rows", "cols", "num_crops")
_QUICKLY = {"do_rescale": False, "do_normalize": False, "resample": 0}  # where only the shapes are wanted
_TOKENS_AROUND_IMAGE = 16  # at least as many as a chat template puts around a placeholder


def load_chat(settings: ModelSettings, data: DataSettings, config: PreTrainedConfig, today: date | None = None) -> Chat:
    tokenizer, processor = loading.load_tokenizer(settings), None
    if location := find_processor(settings, config):
        processor = Processor(settings, config, location, tokenizer)
        # An adapter's own tokenizer has the template that it was trained with.
        if location == find_source(settings).tokenizer or not tokenizer.chat_template:
            tokenizer.chat_template = processor.chat_template or tokenizer.chat_template
    elif settings.processor_args:
        raise InputError(f"model.processor_args is set, but {settings.name} has no image processor. Remove it.")
    return Chat(tokenizer, data, loading.end_tokens(settings, config, tokenizer), today, processor)


def find_processor(settings: ModelSettings, config: PreTrainedConfig) -> Location | None:
    """None for a model that takes no images, or whose family rollwise trains on text alone."""
    if vision_of(config) is None:
        return None
    found = find_source(settings)
    places = (found.tokenizer, *reversed(found.merged), found.config, found.weights)
    return next((place for place in places if place.file(IMAGE_FILE) or place.file(PROCESSOR_FILE)), None)


class Processor:
    def __init__(self, settings: ModelSettings, config: PreTrainedConfig, location: Location, tokenizer: Any) -> None:
        self._settings, self._config, self._location, self._tokenizer = settings, config, location, tokenizer
        self._token_id: int = config.image_token_id
        self._layouts: dict[Hashable, tuple[str, list[int], tuple[int, int] | None]] = {}
        with reading(location.name, "processor"):
            self._values = transformers.ProcessorMixin.get_processor_dict(
                location.name, revision=location.revision or "main"
            )[0]
        self.chat_template = self._values.get("chat_template")
        # Gemma's template writes the token that opens an image, and the others' the image's own.
        self.placeholders = tuple(self._tokens("boi_token_id", "image_token_id"))
        self.without_template = "".join(
            [*self._tokens("vision_start_token_id"), *self.placeholders[:1], *self._tokens("vision_end_token_id")]
        )
        if settings.processor_args:
            self._check_arguments()

    def expand(self, image: Image) -> tuple[str, PromptImage]:
        text, ids, grid = self._layout(image.size)
        return text, PromptImage(image, self._token_id, ids.count(self._token_id), self._preprocess, grid)

    def token_bound(self, size: Size) -> int:
        if merge := getattr(self._images, "merge_size", None):
            try:
                return int(self._images.get_number_of_image_patches(*size[::-1], {}) // merge**2) + _TOKENS_AROUND_IMAGE
            except ValueError as error:
                raise _unusable(size, error) from None
        if getattr(self._images, "do_image_splitting", False) and self._images.do_resize:
            size = (64, 64)  # the longer side is scaled to a fixed length, so a square has the most tiles
        return len(self._layout(size)[1]) + _TOKENS_AROUND_IMAGE

    def save(self, folder: Path) -> None:
        """Copies the files, because the part for videos cannot be loaded without torchvision."""
        for name in PROCESSOR_FILES:
            if file := self._location.file(name):
                shutil.copyfile(file, folder / name)
        if self._settings.processor_args:
            self._images.save_pretrained(folder)
        if (path := folder / PROCESSOR_FILE).exists():
            values = json.loads(path.read_bytes())
            values.pop("chat_template", None)  # the tokenizer saves the one that was trained with
            if self._settings.processor_args and "image_processor" in values:
                values["image_processor"] = json.loads(self._images.to_json_string())
            path.write_text(json.dumps(values, indent=2) + "\n", encoding="utf-8")

    def _tokens(self, *names: str) -> list[str]:
        ids = (getattr(self._config, name, None) for name in names)
        return list(filter(None, (self._tokenizer.convert_ids_to_tokens(each) for each in ids if each is not None)))

    def _layout(self, size: Size) -> tuple[str, list[int], tuple[int, int] | None]:
        """The text and the ids of an image's tokens, and their grid. They depend on its size alone."""
        from PIL import Image as Pillow

        merge = getattr(self._images, "merge_size", None)
        key: Hashable = size
        if _has_one_size(self._images) or getattr(self._images, "do_image_splitting", None) is False:
            key = None
        if key not in self._layouts:
            processor = self._processor
            try:
                made = processor(
                    text=self.placeholders[0], images=[Pillow.new("RGB", size)], add_special_tokens=False, **_QUICKLY
                )
            except ValueError as error:
                raise _unusable(size, error) from None
            ids, grid = list(map(int, made["input_ids"][0])), None
            if merge and "image_grid_thw" in made:
                _, rows, columns = map(int, made["image_grid_thw"][0])
                grid = rows // merge, columns // merge
            self._layouts[key] = self._tokenizer.decode(ids, clean_up_tokenization_spaces=False), ids, grid
        return self._layouts[key]

    @cached_property
    def _preprocess(self) -> Any:
        return partial(_tower_inputs, self._images)

    @cached_property
    def _stock_images(self) -> Any:
        if not find_spec("PIL"):
            raise InputError(f"A model's image processor needs Pillow. {install_advice('vision')}")
        with reading(self._location.name, "image processor"):
            return _image_processor_class(self._config.model_type).from_pretrained(
                self._location.name,
                revision=self._location.revision or "main",
                trust_remote_code=self._settings.trust_remote_code,
            )

    @cached_property
    def _images(self) -> Any:
        """The image processor, with model.processor_args."""
        stock, arguments = self._stock_images, copy.deepcopy(self._settings.processor_args)
        if not arguments:
            return stock
        # Qwen's older names for the size would win over a new one.
        values = {name: value for name, value in stock.to_dict().items() if name not in ("min_pixels", "max_pixels")}
        if isinstance(size := arguments.get("size"), dict):
            arguments["size"] = dict(values["size"]) | size
        return type(stock).from_dict(values | arguments)

    @cached_property
    def _processor(self) -> Any:
        """transformers' processor, without its part for videos."""
        images = self._images
        with reading(self._location.name, "processor"):
            # SmolVLM's treats images as Idefics3's does, but needs num2words for videos.
            is_smol = self._config.model_type == "smolvlm"
            kind: Any = transformers.PROCESSOR_MAPPING[transformers.Idefics3Config if is_smol else type(self._config)]
            lenient = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
            parts = dict.fromkeys(kind.get_attributes()) | {
                "image_processor": images,
                "tokenizer": copy.deepcopy(self._tokenizer),  # a processor may add tokens to it
            }
            names = inspect.signature(kind.__init__).parameters
            return lenient(**{name: value for name, value in self._values.items() if name in names} | parts)

    def _check_arguments(self) -> None:
        stock, arguments = self._stock_images, self._settings.processor_args
        fixed = (*_FIXED, *["size"] * _has_one_size(stock))
        known = sorted(set(stock.valid_kwargs.__annotations__) - set(fixed))
        for name in arguments:
            if name in fixed:
                raise InputError(f"model.processor_args: {name!r} cannot be changed for this model. Remove it.")
            if name not in known:
                nearest = difflib.get_close_matches(name, known, n=1)
                fix = f"Did you mean {nearest[0]!r}?" if nearest else f"It has {', '.join(known)}."
                raise InputError(f"model.processor_args: the model's image processor has no setting {name!r}. {fix}")
        from PIL import Image as Pillow

        try:
            self._images(
                images=[Pillow.new("RGB", (64, 64))],
                **{name: arguments[name] for name in arguments if name.startswith("do_")},
            )
        except Exception as error:  # transformers and the hub's validators raise types of their own
            cause = " ".join(str(error).split())[:300]
            raise InputError(f"model.processor_args: the image processor fails with {arguments}: {cause}") from error


def _image_processor_class(model_type: str) -> Any:
    """By module, because in transformers 5.17 these top-level names ask for torchvision, which they do not need."""
    if model_type in _PILLOW_CLASSES and not find_spec("torchvision"):
        module = import_module(f"transformers.models.{model_type}.image_processing_pil_{model_type}")
        return getattr(module, _PILLOW_CLASSES[model_type])
    return import_module("transformers.models.auto.image_processing_auto").AutoImageProcessor


def _has_one_size(images: Any) -> bool:
    return bool(dict(getattr(images, "size", None) or {}).get("height"))


def _tower_inputs(images: Any, pil: Any) -> dict[str, Any]:
    made = images(images=[pil], return_tensors="pt")
    return {name: value for name, value in made.items() if name not in _NOT_FOR_THE_TOWER}


def _unusable(size: Size, error: ValueError) -> InputError:
    return InputError(f"The model cannot take an image of {size[0]} by {size[1]} pixels: {error}. Crop or resize it.")
