"""Peak memory with and without a KL term, and memory over a long run. Each run has a process of its own."""

import tempfile

import psutil

from benchmarks.measuring import MIB, in_fresh_process, peak_bytes, random_scores
from benchmarks.watching import watch

MODEL_MIB = 134_515_008 * 4 / MIB  # SmolLM2-135M in float32


def peak(lora: bool, kl_coef: float) -> float:
    settings = {"model.lora": lora or None, "algorithm.kl_coef": kl_coef, "batch.groups": 2, "model.dtype": "float32"}
    watch("quickstart", settings, 2, lambda row: None, rewards=random_scores)
    return peak_bytes() / MIB


def over_time(staleness: int) -> list[float]:
    from tests.runs import ROWS, SMALL
    from tests.tiny import save_model

    sizes = []
    with tempfile.TemporaryDirectory() as folder:
        settings = SMALL | {
            "model.name": save_model(folder),
            "run.max_staleness": staleness,
            "run.checkpoint_every": 20,
        }
        settings |= {
            "optimizer.lr": 1e-5,
            "algorithm.kl_coef": 0.04,
            "reward.isolate": True,
            "run.stop_on_collapse": False,
        }
        watch(
            None, settings, 300, lambda row: sizes.append(psutil.Process().memory_info().rss / MIB), ROWS, random_scores
        )
    return sizes[49::50]


def main() -> None:
    print(f"One copy of the model is {MODEL_MIB:.0f} MiB.")
    for lora in (False, True):
        without, with_kl = (in_fresh_process(peak, lora, kl_coef) for kl_coef in (0, 0.04))
        print(
            f"{'LoRA' if lora else 'Full'}: {without:.0f} MiB at kl_coef=0, {with_kl:.0f} MiB at 0.04; "
            f"{(with_kl - without) / MODEL_MIB:+.2f} copies",
            flush=True,
        )
    for staleness in (0, 2):
        sizes = ", ".join(f"{size:.0f}" for size in in_fresh_process(over_time, staleness))
        print(f"A tiny model at run.max_staleness={staleness}, MiB every 50 steps: {sizes}", flush=True)


if __name__ == "__main__":
    main()
