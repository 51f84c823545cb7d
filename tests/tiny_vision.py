"""Tiny random vision-language models, and the inputs that transformers' own processor makes for them."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.smolvlm.image_processing_pil_smolvlm import SmolVLMImageProcessorPil

from rollwise.models.loading import load_config
from rollwise.models.processor import load_chat
from tests.tiny import BOS, EOS, GEMMA, GROUPED, SECOND_EOS, VOCABULARY, make_tokenizer

PILLOW_CLASSES = {
    "Idefics3ImageProcessor": Idefics3ImageProcessorPil,
    "SmolVLMImageProcessor": SmolVLMImageProcessorPil,
    "Qwen2VLImageProcessor": transformers.Qwen2VLImageProcessorPil,
}
needs_auto_processor = pytest.mark.skipif(
    transformers.Idefics3ImageProcessorPil is not Idefics3ImageProcessorPil,
    reason="in this version of transformers, AutoProcessor needs torchvision for Idefics3",
)

ROWS_AND_COLUMNS = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
# Their ids follow VOCABULARY's, in this order.
SMOL_TOKENS = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *ROWS_AND_COLUMNS]
QWEN_TOKENS = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"]
GEMMA_TOKENS = ["<image_soft_token>", "<start_of_image>", "<end_of_image>"]
IMAGE_ID = len(VOCABULARY)  # the placeholder, in every family


def template(image, takes_text=True):
    """Without `takes_text`, content that is not a list of parts is left out, as by SmolVLM's first template."""
    return (
        "{{ bos_token }}{% for turn in messages %}{{ turn.role[0] }}:"
        + "{% if turn.content is string %}"
        + "{{ turn.content }}" * takes_text
        + "{% else %}{% for part in turn.content %}{% if part.type == 'image' %}"
        + image
        + "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}a:{% endif %}"
    )


def _rope(sections, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections, **more}}


SIGLIP = {
    **{"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2},
    **{"image_size": 16, "patch_size": 4},
}
QWEN_TOWER = {"depth": 2, "num_heads": 2, "patch_size": 4, "spatial_merge_size": 2, "temporal_patch_size": 2}
QWEN_25_TOWER = QWEN_TOWER | {"hidden_size": 16, "intermediate_size": 24, "out_hidden_size": 32}
QWEN_3_TOWER = QWEN_25_TOWER | {"num_position_embeddings": 16}
HYBRID = GROUPED | {
    **{"head_dim": 32, "layer_types": ["linear_attention", "full_attention"], "linear_conv_kernel_dim": 4},
    **{"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4},
    **_rope([2, 1, 1], mrope_interleaved=True, partial_rotary_factor=0.25),
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}

# The settings of each family's text model and vision tower.
VISION_FAMILIES = {
    "idefics3": (GROUPED | {"model_type": "llama"}, SIGLIP),
    "smolvlm": (GROUPED | {"model_type": "llama"}, SIGLIP),
    "qwen2_vl": (GROUPED | _rope([2, 1, 1]), QWEN_TOWER | {"embed_dim": 16, "hidden_size": 32, "mlp_ratio": 2}),
    "qwen2_5_vl": (GROUPED | _rope([2, 1, 1]), QWEN_25_TOWER | {"window_size": 16, "fullatt_block_indexes": [1]}),
    "qwen3_vl": (
        GROUPED | {"head_dim": 16, "num_hidden_layers": 3} | _rope([4, 2, 2], mrope_interleaved=True),
        QWEN_3_TOWER | {"deepstack_visual_indexes": [0, 1]},
    ),
    "qwen3_vl_moe": (
        GROUPED | EXPERTS | {"head_dim": 16} | _rope([4, 2, 2], mrope_interleaved=True),
        QWEN_3_TOWER | {"deepstack_visual_indexes": [0]},
    ),
    "qwen3_5": (HYBRID, QWEN_3_TOWER),
    "qwen3_5_moe": (HYBRID | EXPERTS | {"shared_expert_intermediate_size": 16}, QWEN_3_TOWER),
    "gemma3": (GEMMA, SIGLIP | {"vision_use_head": False}),
}


def _parts(family):
    """Its image tokens, its chat template, and settings of its config, its image processor and its processor."""
    if family in ("idefics3", "smolvlm"):
        name = {"idefics3": "Idefics3", "smolvlm": "SmolVLM"}[family]
        # An image is 4 tokens, and 4 more for each tile of a split one.
        images = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
        return (
            SMOL_TOKENS,
            template("<image>", takes_text=False),
            {"image_token_id": IMAGE_ID, "scale_factor": 2, "pad_token_id": None},
            images | {"image_processor_type": f"{name}ImageProcessor"},
            {"processor_class": f"{name}Processor", "image_seq_len": 4},
        )
    if family == "gemma3":
        ids = {"image_token_index": IMAGE_ID, "boi_token_index": IMAGE_ID + 1, "eoi_token_index": IMAGE_ID + 2}
        return (
            GEMMA_TOKENS,
            template("<start_of_image>"),
            ids | {"mm_tokens_per_image": 4},
            {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 16, "width": 16}},
            {"processor_class": "Gemma3Processor", "image_seq_length": 4},
        )
    names = ("image_token_id", "vision_start_token_id", "vision_end_token_id", "video_token_id")
    # A token is 8 by 8 pixels, and an image has at most 12.
    images = {"patch_size": 4, "merge_size": 2, "size": {"shortest_edge": 64, "longest_edge": 12 * 64}}
    name = {"qwen2_vl": "Qwen2VL", "qwen2_5_vl": "Qwen2_5_VL"}.get(family, "Qwen3VL")
    return (
        QWEN_TOKENS,
        template("<|vision_start|><|image_pad|><|vision_end|>"),
        {name: IMAGE_ID + index for index, name in enumerate(names)},
        images | {"image_processor_type": "Qwen2VLImageProcessor"},
        {"processor_class": f"{name}Processor"},
    )


def save_vision_model(folder, family="idefics3", **text_changes):
    """The weights are spread widely enough that another image, mask or position shows in the logits."""
    folder = Path(folder)
    tokens, chat_template, settings, images, processor = _parts(family)
    text, tower = VISION_FAMILIES[family]
    spread = {"initializer_range": 0.15}
    ids = {"vocab_size": IMAGE_ID + len(tokens), "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": None}
    config = AutoConfig.for_model(
        family, text_config=ids | spread | text | text_changes, vision_config=spread | tower, **settings
    )
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config)
    for name, weight in model.named_parameters():
        if weight.dim() > 1 and any(part in name for part in ("vis", "connector", "projector")):
            torch.nn.init.normal_(weight, std=0.15)  # some start at zero, or ignore initializer_range
    model.generation_config.eos_token_id = [EOS, SECOND_EOS]
    model.save_pretrained(folder)

    # SmolVLM's template is the processor's alone.
    with_processor = tokens is SMOL_TOKENS
    tokenizer = make_tokenizer(None if with_processor else chat_template)
    tokenizer.add_tokens(tokens, special_tokens=True)
    tokenizer.save_pretrained(folder)
    if with_processor:
        (folder / "chat_template.json").write_text(json.dumps({"chat_template": chat_template}))
    if family == "gemma3":
        saved = json.loads((folder / "tokenizer_config.json").read_text())
        saved |= dict(zip(("image_token", "boi_token", "eoi_token"), tokens, strict=True))
        (folder / "tokenizer_config.json").write_text(json.dumps(saved))
    (folder / "preprocessor_config.json").write_text(
        json.dumps(images | {"processor_class": processor["processor_class"]})
    )
    (folder / "processor_config.json").write_text(json.dumps(processor))
    return str(folder)


def picture(seed, size=(24, 16)):
    """Blocks of random colours. `size` is its width and height, or one number for both."""
    blocks = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    return Image.fromarray(blocks).resize((size, size) if isinstance(size, int) else size, Image.Resampling.NEAREST)


def plain_processor(folder, **arguments):
    """transformers' own processor. Where it also does video, that needs torchvision, and is left out."""
    settings = json.loads(Path(folder, "processor_config.json").read_text())
    name = settings.pop("processor_class")
    if name == "Gemma3Processor":
        return transformers.AutoProcessor.from_pretrained(folder)
    # SmolVLM's needs num2words too, for videos. It treats images as Idefics3's does.
    kind = transformers.Idefics3Processor if name == "SmolVLMProcessor" else getattr(transformers, name)
    unchecked = type(name, (kind,), {"check_argument_for_proper_class": lambda *_: None})
    images = json.loads(Path(folder, "preprocessor_config.json").read_text())["image_processor_type"]
    return unchecked(
        image_processor=PILLOW_CLASSES[images].from_pretrained(folder, **arguments),
        tokenizer=AutoTokenizer.from_pretrained(folder),
        chat_template=kind.get_processor_dict(folder)[0]["chat_template"],
        **settings,
    )


def plain_inputs(folder, messages):
    """The keyword inputs of the plain model for one prompt. An image is `{"type": "image", "image": PIL image}`."""
    processor = plain_processor(folder)
    messages = [
        turn | {"content": [{"type": "text", "text": turn["content"]}]} if isinstance(turn["content"], str) else turn
        for turn in messages
    ]
    images = [part["image"] for turn in messages for part in turn["content"] if part["type"] == "image"]
    text = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return dict(
        processor(text=[text], images=[images] if images else None, add_special_tokens=False, return_tensors="pt")
    )


def asking(text, *pictures):
    """A prompt with these PIL images before its text, for `plain_inputs` and `Chat.encode` alike."""
    parts = [{"type": "image", "image": each} for each in pictures]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


def chat_for(config):
    """The chat of a run with these settings, which can encode images."""
    return load_chat(config.model, config.data, load_config(config.model))


def plain_vision_model(folder):
    return AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="eager").eval()
