"""Rewrites the tables of scaling.md from the memory plan that runs use. Run it after a change to that plan."""

import math
from pathlib import Path

import torch
from transformers import Qwen3Config

from rollwise.config.loading import load
from rollwise.errors import InputError
from rollwise.models.compute_config import ComputeConfig
from rollwise.models.loading import load_meta_model
from rollwise.models.lora import add_adapter
from rollwise.models.memory_plan import GIB, DeviceBudget, plan_devices, resident_bytes
from rollwise.models.shape import ModelShape

PAGE = Path(__file__).with_name("scaling.md")
START, END = "<!-- calculated -->\n", "<!-- end -->\n"

HEADS = {"vocab_size": 151936, "num_key_value_heads": 8, "head_dim": 128}
MODELS = {
    "8B": {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_attention_heads": 32},
    "32B": {"hidden_size": 5120, "intermediate_size": 25600, "num_hidden_layers": 64, "num_attention_heads": 64},
}
COMPUTE, MEMORY, LONGEST = ComputeConfig("cuda", "bfloat16", False), int(0.9 * 79 * GIB), 8192
LEARNER, SAMPLER = DeviceBudget(MEMORY, learners=1, samplers=0), DeviceBudget(MEMORY, learners=0, samplers=1)
GPUS, GPUS_PER_MACHINE = (8, 16, 32, 64, 128, 256), 8
NVLINK, FABRIC, PCIE, MEMCPY, RAY = 200e9, 40e9, 10e9, 5e9, 2.5e9  # bytes a second


def shape_of(model: str, lora: bool) -> ModelShape:
    settings = load({"model.name": model, "model.lora": lora}).config.model
    meta_model = load_meta_model(settings, Qwen3Config(**HEADS, **MODELS[model]))
    if settings.lora:
        with torch.device("meta"):
            add_adapter(meta_model, settings.lora, 0)
    return ModelShape.of(meta_model)


def memory_cell(shape: ModelShape, learners: int, device: DeviceBudget, settings: dict[str, object]) -> str:
    config = load({"cluster.engine": "ray", "cluster.learners": learners} | settings).config
    held = f"{sum(resident_bytes(shape, config, COMPUTE, device, learns=True).values()) / GIB:.0f}"
    try:
        plan = plan_devices(shape, config, COMPUTE, LONGEST, [device], learns=True)
    except InputError:
        return f"{held}, refused"
    return f"{held}, recomputes" if plan.recompute else held


def transfer_seconds(shape: ModelShape, learners: int) -> float:
    size, across = 2 * shape.weights, 2 * learners > GPUS_PER_MACHINE
    gather = size / (NVLINK if learners <= GPUS_PER_MACHINE else FABRIC)
    return gather + size / PCIE + size / learners / MEMCPY + across * size / RAY + size / PCIE


def tables() -> str:
    lines = [
        "| model | GPUs | learner, GiB | several updates | with KL | with LoRA | sampler, GiB | weight transfer, s |",
        "|---" * 8 + "|",
    ]
    for model in MODELS:
        full, adapted = shape_of(model, lora=False), shape_of(model, lora=True)
        for learners in (gpus // 2 for gpus in GPUS):
            cells = [
                memory_cell(full, learners, LEARNER, {}),
                memory_cell(full, learners, LEARNER, {"batch.minibatches": 2}),
                memory_cell(full, learners, LEARNER, {"algorithm.kl_coef": 0.04}),
                memory_cell(adapted, learners, LEARNER, {"model.lora": True}),
                memory_cell(full, learners, SAMPLER, {}),
                str(math.ceil(transfer_seconds(full, learners))),
            ]
            lines.append(f"| {model} | {2 * learners} | {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def page(text: str) -> str:
    return text[: text.index(START) + len(START)] + tables() + text[text.index(END) :]


if __name__ == "__main__":
    PAGE.write_text(page(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
