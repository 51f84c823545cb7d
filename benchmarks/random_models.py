"""Models with the shapes of real ones and random weights, for machines that cannot download any."""

from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

_QWEN3 = {"model_type": "qwen3", "vocab_size": 151936, "head_dim": 128, "num_key_value_heads": 8}
_QWEN3_5 = {"model_type": "qwen3_5_text", "head_dim": 256, "tie_word_embeddings": True}


def _sizes(hidden: int, intermediate: int, layers: int, heads: int) -> dict:
    names = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
    return dict(zip(names, (hidden, intermediate, layers, heads), strict=True))


def _heads(kv: int, linear: int) -> dict:
    return {"num_key_value_heads": kv, "linear_num_key_heads": linear, "linear_num_value_heads": linear}


SHAPES = {
    "qwen3-1.7b": _QWEN3 | _sizes(2048, 6144, 28, 16) | {"tie_word_embeddings": True},
    "qwen3-8b": _QWEN3 | _sizes(4096, 12288, 36, 32) | {"tie_word_embeddings": False},
    "qwen3.5-2b": _QWEN3_5 | _sizes(2048, 6144, 24, 8) | _heads(2, 16) | {"vocab_size": 248320},
    # Half as wide as Qwen3.5-0.8B, with two thirds of its layers and SmolLM2's vocabulary.
    "qwen3.5-100m": _QWEN3_5 | _sizes(512, 1792, 16, 4) | _heads(1, 8) | {"vocab_size": 49152},
}


def save_random_model(folder: Path, shape: dict, device: str = "cpu", tokenizer=None) -> str:
    """In bfloat16, as models are published. The default tokenizer has no end token, so answers run to the limit."""
    tokenizer = tokenizer or _numbers_tokenizer(shape["vocab_size"])
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**shape, **ids), dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="5GB")
    tokenizer.save_pretrained(folder)
    return str(folder)


def save_random_chat_model(folder: Path, shape: dict, device: str = "cpu") -> str:
    """With the chat template and the end token that TRL needs. That token is no likelier than any other."""
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    tokenizer = _numbers_tokenizer(shape["vocab_size"] - 1, chat_template=template, eos_token="<e>", pad_token="<e>")
    return save_random_model(folder, shape, device, tokenizer)


def _numbers_tokenizer(size: int, **options) -> PreTrainedTokenizerFast:
    """The text of token 17 is `17`."""
    core = Tokenizer(models.WordLevel({str(index): index for index in range(size)}, unk_token="0"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=core, **options)
