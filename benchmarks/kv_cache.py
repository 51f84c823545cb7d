"""The paged KV cache: what agents prefill, what the cache holds, and single-turn sampling against the release.

The first two are counts, which no model changes, so a tiny one gives them.
"""

import math
import os
import random
import shutil
import tempfile
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from statistics import median
from unittest.mock import patch

import torch

from benchmarks.against_release import RELEASE, ROOT, TINY_TASK, interleaved_step, unpack, using
from benchmarks.arithmetic import encode
from benchmarks.measuring import MODEL, write_json
from benchmarks.turns import Program
from benchmarks.workloads import SAMPLING_WORKLOADS, Workload, gsm8k_parser
from rollwise.chat.template import Chat
from rollwise.config.loading import load
from rollwise.episodes import TokenIds
from rollwise.models import loading
from rollwise.models.compute_config import DTYPES, choose_compute
from rollwise.models.distribution import Distribution
from rollwise.models.fast_path import choose_path
from rollwise.samplers.native.block_manager import BLOCK_SIZE
from rollwise.samplers.native.engine import NativeSampler
from rollwise.samplers.native.inference_model import InferenceModel
from rollwise.samplers.protocol import Request, SamplingParams

SIDE = "benchmarks/sampling/fixed_dtype_side.py"
CACHE_TOKENS = 2**20
GROUPS, GROUP_SIZE, TURNS, SYSTEM_TOKENS = 32, 8, 8, 100
TURN_TOKENS, LONGEST_PAUSE = (10, 30), 40  # the pause between two calls is in decoding steps
EPISODES, LENGTHS = 128, (10, 2000)


class TinySampler:
    """Samples exactly as many tokens as are asked for, after random prompts."""

    def __init__(self, keep_finished: bool) -> None:
        config = load({"model.name": str(TINY_TASK / "base"), "model.device": "cpu"}).config
        model_config, tokenizer = loading.load_config(config.model), loading.load_tokenizer(config.model)
        network, _ = choose_path(loading.load_weights(config.model, model_config, torch.float32, torch.device("cpu")))
        model, chat = InferenceModel(network, choose_compute(config.model)), Chat(tokenizer, config.data, frozenset())
        self.sampler = NativeSampler(model, chat, CACHE_TOKENS, keep_finished=keep_finished)
        self.random, self.vocabulary = random.Random(0), range(model_config.vocab_size)

    def text(self, length: int) -> TokenIds:
        return tuple(self.random.choices(self.vocabulary, k=length))

    def submit(self, prompt: TokenIds, new_tokens: int) -> Request:
        request = Request(prompt, self.random.getrandbits(32), SamplingParams(Distribution(), new_tokens))
        self.sampler.submit(request)
        return request


def prefill_with_agents() -> dict:
    """Each call is a new request that extends the last. Tokens are distinct if they or any before them differ."""
    tiny = TinySampler(keep_finished=True)
    sampler, numbers, system = tiny.sampler, tiny.random, tiny.text(SYSTEM_TOKENS)
    prompts = [system + tiny.text(numbers.randint(*TURN_TOKENS)) for _ in range(GROUPS)]
    due = [(numbers.randint(0, LONGEST_PAUSE), prompt, 1) for prompt in prompts for _ in range(GROUP_SIZE)]
    calls, tree, distinct, sent = {}, {}, 0, 0
    while due or calls:
        calls |= {tiny.submit(prompt, numbers.randint(*TURN_TOKENS)): turn for pause, prompt, turn in due if not pause}
        due = [(pause - 1, prompt, turn) for pause, prompt, turn in due if pause]
        for request, episode in sampler.step() if sampler.busy else ():
            node, tokens = tree, episode.prompt_ids + episode.token_ids
            for position, token in enumerate(tokens):
                distinct += token not in node and position < len(episode.prompt_ids)
                node = node.setdefault(token, {})
            sent += len(episode.prompt_ids)
            if (turn := calls.pop(request)) < TURNS:
                reply = tiny.text(numbers.randint(*TURN_TOKENS))
                due.append((numbers.randint(0, LONGEST_PAUSE), tokens + reply, turn + 1))
    ratio = sampler.prefilled_tokens / distinct
    print(
        f"{GROUPS * GROUP_SIZE} agents of {TURNS} turns sent {sent:,} prompt tokens, of which {distinct:,} were "
        f"distinct and not sampled. {sampler.prefilled_tokens:,} were prefilled: {ratio:.3f} times as many.",
        flush=True,
    )
    return {"sent": sent, "distinct": distinct, "prefilled": sampler.prefilled_tokens, "ratio": ratio}


def memory_with_mixed_lengths() -> dict:
    """Lengths are log-uniform, so most are short, which is the hard case for blocks. Half of each is its prompt."""
    tiny = TinySampler(keep_finished=False)
    sampler, (shortest, longest) = tiny.sampler, LENGTHS
    for index in range(EPISODES):
        length = round(shortest * (longest / shortest) ** (index / (EPISODES - 1)))
        tiny.submit(tiny.text(length // 2), math.ceil(length / 2))
    worst = peak_in_use = allocated = 0
    sampler.step()
    while sampler.busy:
        in_use = sum(sequence.length - 1 for sequence in sampler.sequences.values())  # the last is not stored yet
        worst, peak_in_use = max(worst, sampler.blocks_in_use * BLOCK_SIZE / in_use), max(peak_in_use, in_use)
        allocated = len(sampler.runner.manager.blocks) * BLOCK_SIZE
        sampler.step()
    print(
        f"With {EPISODES} lengths from {shortest} to {longest:,}, the blocks in use held at most {worst:.3f} times the "
        f"tokens in use. All the blocks ever written held {allocated / peak_in_use:.3f} times their peak.",
        flush=True,
    )
    return {"worst_step": worst, "peak": allocated / peak_in_use}


def batches_of(workload: Workload, gsm8k: Path, count: int, model: str) -> list[dict]:
    prompts = [encode(model, row["prompt"]) for row in workload.job(gsm8k, count).rows]
    sizes = {"group_size": workload.group_size, "new_tokens": workload.new_tokens}
    return [{"prompts": prompts[at : at + workload.groups]} | sizes for at in range(0, len(prompts), workload.groups)]


def time_against_release(trees: dict[str, Path], model: str, dtype: str, batches: dict[str, list[dict]]) -> dict:
    """`batches` are by workload. No token ends an answer, so both sides do equal work."""
    job = {"model": model, "full_length": True, "batches": [*chain(*batches.values())]}
    figures = {}
    with ExitStack() as stack:
        programs = {}
        for side, tree in trees.items():
            with using(tree), patch.dict(os.environ, BENCHMARK_DTYPE=dtype):
                programs[side] = stack.enter_context(Program("benchmarks.sampling.fixed_dtype_side", job))
        for name, own in batches.items():
            rounds = [interleaved_step(programs) for _ in own]
            seconds = {side: [each[side]["seconds"] for each in rounds] for side in trees}
            ratios = [ours / theirs for ours, theirs in zip(seconds["tree"], seconds["release"], strict=True)]
            print(
                f"{name} in {dtype}: a batch takes {median(seconds['tree']):.2f} s, and "
                f"{median(seconds['release']):.2f} s at the release. The ratio is {median(ratios):.3f} "
                f"(median of {len(ratios)}; from {min(ratios):.3f} to {max(ratios):.3f}).",
                flush=True,
            )
            figures[name] = {"ratio": median(ratios), "seconds": seconds}
    return figures


def times(gsm8k: Path, model: str, dtypes: list[str], count: int) -> dict:
    batches = {name: batches_of(workload, gsm8k, count, model) for name, workload in SAMPLING_WORKLOADS.items()}
    with tempfile.TemporaryDirectory() as scratch:
        trees = {"release": unpack(RELEASE, Path(scratch)), "tree": ROOT}
        shutil.copy(ROOT / SIDE, trees["release"] / SIDE)
        return {dtype: time_against_release(trees, model, dtype, batches) for dtype in dtypes}


def main() -> None:
    parser = gsm8k_parser("kv_cache", __doc__)
    parser.set_defaults(gsm8k=None)  # only --speed needs it
    parser.add_argument("--speed", action="store_true", help="time sampling against the release, in place of counting")
    parser.add_argument("--batches", type=int, default=2, help="to time for each workload and dtype")
    parser.add_argument("--model", default=MODEL, help="for --speed")
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=["float32"], help="for --speed")
    arguments = parser.parse_args()
    if not arguments.speed:
        figures = {"prefill": prefill_with_agents(), "memory": memory_with_mixed_lengths()}
    elif arguments.gsm8k is None or arguments.batches < 1:
        parser.error("--speed needs GSM8K's train.jsonl as --gsm8k, and --batches of 1 or more")
    else:
        model = str(Path(arguments.model).resolve()) if Path(arguments.model).is_dir() else arguments.model
        figures = times(arguments.gsm8k, model, arguments.dtypes, arguments.batches)
    write_json(arguments.json, figures)


if __name__ == "__main__":
    main()
