"""TRL's settings for a job, with the loss that is closest to rollwise's default."""

import math

from trl import GRPOConfig

from benchmarks.arithmetic import encode
from benchmarks.peer.settings import CONTINUOUS, Peer
from benchmarks.sides.job import Job

PAGE, SMALL_PAGE = 256, 32  # only whole pages are shared between prompts
SMALL_BATCH_TOKENS = 256  # a prompt's pages can be shared only once an earlier batch has filled them
SPARE_PAGES = 1.5  # the scheduler holds requests back when the cache is nearly full


def grpo_config(job: Job, peer: Peer, folder: str) -> GRPOConfig:
    batch = job.groups * job.group_size
    if batch % peer.micro_batch:
        raise ValueError(f"micro_batch must divide the batch of {batch}")
    arguments = {
        "output_dir": folder,
        "use_cpu": job.device == "cpu",
        "bf16": peer.bf16,
        "model_init_kwargs": {"dtype": peer.weights},
        "gradient_checkpointing": False,
        "per_device_train_batch_size": peer.micro_batch,
        "gradient_accumulation_steps": batch // peer.micro_batch,
        "num_generations": job.group_size,
        "max_completion_length": job.new_tokens,
        "mask_truncated_completions": job.scored,
        "temperature": 1.0,
        "beta": 0.0,
        "loss_type": "dapo",
        "epsilon_high": 0.28,
        "learning_rate": job.lr,
        "lr_scheduler_type": "constant",
        "max_steps": job.steps,
        "seed": job.seed,
        "shuffle_dataset": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    if job.device == "cpu":  # newer releases pad to 128 tokens for cuDNN's sake, which on a CPU only adds work
        arguments["pad_to_multiple_of"] = None
    return GRPOConfig(**arguments | _sampling_arguments(job, peer.mode) | peer.config)


def _sampling_arguments(job: Job, mode: str) -> dict:
    if mode == "static_cache":
        return {"cache_implementation": "static"}
    if mode == "vllm":
        return {"use_vllm": True, "vllm_mode": "colocate", "vllm_max_model_length": _longest_episode(job)}
    if mode not in CONTINUOUS:
        return {}
    batch, config = job.groups * job.group_size, {"page_size": PAGE}
    if mode == "prefix_sharing":
        config = {"page_size": SMALL_PAGE, "max_batch_tokens": max(SMALL_BATCH_TOKENS, batch)}
    # Left to itself, the cache takes half of the free memory, at every call.
    config["num_blocks"] = math.ceil(SPARE_PAGES * batch * (_longest_episode(job) // config["page_size"] + 2))
    return {"use_transformers_continuous_batching": True, "transformers_continuous_batching_config": config}


def _longest_episode(job: Job) -> int:
    def chat(row: dict) -> list[dict]:
        pairs = ([{"role": "assistant", "content": ""}, {"role": "user", "content": r}] for r in row.get("replies", ()))
        return [*row["prompt"], *(message for pair in pairs for message in pair)]

    return max(len(encode(job.model, chat(row))) for row in job.rows) + job.turns * job.new_tokens
