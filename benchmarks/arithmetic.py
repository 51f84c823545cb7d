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
    lengths: Sequence[int]  # of its answers, in sampled tokens
    sampled: Sequence[Sequence[int]] | None = None  # with several turns, for each token after the prompt: 1 if sampled

    @property
    def offsets(self) -> list[list[int]]:
        """For each answer, how far after the prompt each sampled token is."""
        masks = self.sampled or [[1] * length for length in self.lengths]
        return [[offset for offset, sampled in enumerate(mask) if sampled] for mask in masks]


@dataclass(frozen=True)
class Work:
    flops: int
    bytes: int  # moved to or from memory


class Arithmetic:
    def __init__(self, config, groups: Sequence[Group], number_bytes: int, lora_rank: int = 0) -> None:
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
        answers = [(len(group.prompt), offsets) for group in groups for offsets in group.offsets]
        read = [at for run in starts for at in run] + [at + n for at, offsets in answers for n in range(offsets[-1])]
        predicting = [len(group.prompt) - 1 for group in groups]
        predicting += [at + n - 1 for at, offsets in answers for n in offsets[1:]]
        self.tokens = len(read)

        # In the last layer, a token that predicts no sampled token needs only its keys and values.
        def in_all_layers(at_every_token: int, at_predictions: int) -> int:
            return (layers - 1) * at_every_token + at_predictions

        passes = in_all_layers(len(read), len(predicting))
        attention = 4 * queries * in_all_layers(sum(read) + len(read), sum(predicting) + len(predicting))
        # Each matrix's inputs and outputs, and the number of rows that it multiplies.
        matrices = [(hidden, keys, layers * len(read))] * 2 + [(hidden, queries, passes), (queries, hidden, passes)]
        matrices += [(hidden, inner, passes)] * 2 + [(inner, hidden, passes)]
        matmuls = 2 * (sum(ins * outs * rows for ins, outs, rows in matrices) + len(predicting) * self.head)
        adapters = 2 * lora_rank * sum((ins + outs) * rows for ins, outs, rows in matrices)

        self.trained = layers * lora_rank * sum(ins + outs for ins, outs, _ in matrices) or self.weights
        self.frozen = self.weights if lora_rank else 0
        # A sampler may merge the adapters into the weights, once a step.
        self.sample_flops = matmuls + attention + min(adapters, 2 * lora_rank * self.body)
        self.forward_flops = matmuls + attention + adapters
        self.backward_flops = 2 * self.forward_flops
        if lora_rank:  # a frozen matrix needs no gradient of its own, and the first layer's input none at all
            first_queries = len(read) if layers > 1 else len(predicting)
            first = first_queries * (queries + lora_rank) + 2 * len(read) * (keys + lora_rank)
            self.backward_flops -= matmuls + 2 * hidden * first

    @property
    def sample(self) -> Work:
        """Each decoding step reads the weights, each unfinished answer's cache, and its prompt's once for the group."""
        passes = max(max(group.lengths) for group in self.groups)
        cache_reads = sum(
            len(group.prompt) * (max(group.lengths) - 1) + sum(map(sum, group.offsets)) for group in self.groups
        )
        weight_bytes = passes * (self.body + self.head) * self.number_bytes
        return Work(self.sample_flops, weight_bytes + (self.tokens + cache_reads) * self.cached_bytes)

    @property
    def learn(self) -> Work:
        """Both passes read the weights. Activations are written and read once, and float32 gradients written once."""
        weight_bytes = (self.frozen + self.trained) * 2 * self.number_bytes + self.trained * (4 + ADAMW_BYTES)
        return Work(self.forward_flops + self.backward_flops, weight_bytes + 2 * self.tokens * self.activation_bytes)


def arithmetic_of(model: str, step: dict, dtype: str, lora_rank: int = 0) -> Arithmetic:
    """For a step as a trainer reports it."""
    groups = [Group(encode(model, group["prompt"]), group["lengths"], group.get("sampled")) for group in step["groups"]]
    return Arithmetic(_config_and_tokenizer(model)[0], groups, {"float32": 4, "bfloat16": 2}[dtype], lora_rank)


def encode(model: str, prompt: list[dict]) -> list[int]:
    return _config_and_tokenizer(model)[1].apply_chat_template(prompt, add_generation_prompt=True, return_dict=False)


def _in_common(first: Sequence[int], second: Sequence[int]) -> int:
    return sum(takewhile(bool, (a == b for a, b in zip(first, second, strict=False))))


@cache
def _config_and_tokenizer(model: str):
    from transformers import AutoConfig, AutoTokenizer

    return AutoConfig.from_pretrained(model), AutoTokenizer.from_pretrained(model)
