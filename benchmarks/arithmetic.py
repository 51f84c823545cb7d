"""The FLOPs and bytes that a step of a Llama requires, from its real token counts, whichever program takes it.

What prompts begin with in common is computed once. Norms, softmax and other work of a few FLOPs a number are left out.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise, takewhile

ADAMW_BYTES = 28  # for each weight: it reads the weight, its gradient and two moments, and writes three of them


@dataclass(frozen=True)
class Group:
    prompt: Sequence[int]
    lengths: Sequence[int]  # of its answers


@dataclass(frozen=True)
class Work:
    flops: int
    bytes: int  # moved to or from memory


class Arithmetic:
    def __init__(self, config, groups: Sequence[Group], number_bytes: int) -> None:
        hidden, inner, layers = config.hidden_size, config.intermediate_size, config.num_hidden_layers
        queries, keys = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim
        self.groups, self.number_bytes = groups, number_bytes
        self.body = layers * hidden * (2 * queries + 2 * keys + 3 * inner)
        self.head = config.vocab_size * hidden
        self.weights = self.body + self.head * (1 if config.tie_word_embeddings else 2) + (2 * layers + 1) * hidden
        self.cached_bytes = layers * 2 * keys * number_bytes  # for each token
        # What each layer's matmuls and attention make of a token, which the backward pass needs.
        self.activation_bytes = layers * 2 * (hidden + queries + keys + inner) * number_bytes

        prompts = [[], *sorted(list(group.prompt) for group in groups)]
        starts = [range(_in_common(before, prompt), len(prompt)) for before, prompt in pairwise(prompts)]
        # An answer's last token is never read.
        answers = [range(len(group.prompt), len(group.prompt) + n - 1) for group in groups for n in group.lengths]
        predicting = [range(len(group.prompt) - 1, len(group.prompt)) for group in groups] + answers
        self.tokens, predictions = sum(map(len, starts + answers)), sum(map(len, predicting))

        def beyond_keys_and_values(positions: list[range]) -> int:
            attended = sum(sum(run) + len(run) for run in positions)
            return sum(map(len, positions)) * hidden * (2 * queries + 3 * inner) + 2 * queries * attended

        # In the last layer, a token that predicts no answer's token needs only its keys and values.
        self.forward_flops = 2 * (
            layers * self.tokens * hidden * 2 * keys
            + (layers - 1) * beyond_keys_and_values(starts + answers)
            + beyond_keys_and_values(predicting)
            + predictions * self.head
        )

    @property
    def sample(self) -> Work:
        """Each decoding step reads the weights, each unfinished answer's cache, and its prompt's once for the group."""
        passes = max(max(group.lengths) for group in self.groups)
        cache_reads = sum(
            len(group.prompt) * (max(group.lengths) - 1) + sum(n * (n - 1) // 2 for n in group.lengths)
            for group in self.groups
        )
        weight_bytes = passes * (self.body + self.head) * self.number_bytes
        return Work(self.forward_flops, weight_bytes + (self.tokens + cache_reads) * self.cached_bytes)

    @property
    def learn(self) -> Work:
        """Both passes read the weights. Activations are written and read once, and float32 gradients written once."""
        weight_bytes = self.weights * (2 * self.number_bytes + 4 + ADAMW_BYTES)
        return Work(3 * self.forward_flops, weight_bytes + 2 * self.tokens * self.activation_bytes)


def arithmetic_of(model: str, step: dict, dtype: str) -> Arithmetic:
    """For a step as a trainer reports it."""
    groups = [Group(encode(model, group["prompt"]), group["lengths"]) for group in step["groups"]]
    return Arithmetic(_config_and_tokenizer(model)[0], groups, {"float32": 4, "bfloat16": 2}[dtype])


def encode(model: str, prompt: list[dict]) -> list[int]:
    return _config_and_tokenizer(model)[1].apply_chat_template(prompt, add_generation_prompt=True, return_dict=False)


def _in_common(first: Sequence[int], second: Sequence[int]) -> int:
    return sum(takewhile(bool, (a == b for a, b in zip(first, second, strict=False))))


@cache
def _config_and_tokenizer(model: str):
    from transformers import AutoConfig, AutoTokenizer

    return AutoConfig.from_pretrained(model), AutoTokenizer.from_pretrained(model)
