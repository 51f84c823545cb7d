"""Makes the lab's model: a two-layer Llama, briefly taught by the task's sloppy teacher."""

import random
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from benchmarks.lab.task import ALPHABET, demonstration
from rollwise.records.files import replacing

END = "</s>"
IDS = {token: index for index, token in enumerate([END, *ALPHABET])}
STEPS, BATCH, PEAK_LR = 1800, 64, 6e-3
IGNORED = -100


def pretrain(folder: Path) -> None:
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=len(IDS), bos_token_id=None, eos_token_id=IDS[END], **sizes)
    model, rng = LlamaForCausalLM(config), random.Random(0)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, PEAK_LR, total_steps=STEPS, pct_start=0.1)
    for _ in range(STEPS):
        ids, labels = _batch(rng)
        model(input_ids=ids, labels=labels, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()

    characters = Tokenizer(models.BPE(IDS, []))
    characters.decoder = decoders.Fuse()
    with replacing(folder) as partial:
        model.save_pretrained(partial)
        PreTrainedTokenizerFast(tokenizer_object=characters, eos_token=END).save_pretrained(partial)


def _batch(rng: random.Random) -> tuple[torch.Tensor, torch.Tensor]:
    examples = [demonstration(rng) for _ in range(BATCH)]
    width = max(len(prompt + answer) for prompt, answer in examples) + 1
    ids, labels = [], []
    for prompt, answer in examples:
        tokens = [IDS[token] for token in [*prompt, *answer, END]]
        ids.append(tokens + [IDS[END]] * (width - len(tokens)))
        labels.append([IGNORED] * len(prompt) + tokens[len(prompt) :] + [IGNORED] * (width - len(tokens)))
    return torch.tensor(ids), torch.tensor(labels)
