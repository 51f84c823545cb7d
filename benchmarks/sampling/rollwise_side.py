"""rollwise's sampler, with no loop and no learner."""

import torch

from benchmarks.sampling.serving import serve
from benchmarks.turns import Turns
from rollwise.config.loading import load
from rollwise.model import loading
from rollwise.model.chat import Chat
from rollwise.model.distribution import Distribution
from rollwise.model.fast_path import choose_path
from rollwise.model.kernels import choose_kernels
from rollwise.sampling.engine import NativeSampler
from rollwise.sampling.protocol import Options, Request
from rollwise.sampling.replica import Replica

CACHE_TOKENS = 2**16  # more than either workload needs


def main() -> None:
    turns = Turns()
    config = load({"model.name": turns.job["model"], "model.device": "cpu"}).config
    model_config, tokenizer = loading.load_config(config.model), loading.load_tokenizer(config.model)
    ends = frozenset() if turns.job["full_length"] else loading.end_tokens(config.model, model_config, tokenizer)
    network, _ = choose_path(loading.load_weights(config.model, model_config, torch.float32, torch.device("cpu")))
    replica = Replica(network, choose_kernels(config.model))
    sampler = NativeSampler(replica, Chat(tokenizer, config.data, ends), CACHE_TOKENS)

    def sample(prompts: list[list[int]], group_size: int, new_tokens: int) -> int:
        options, tokens = Options(Distribution(), new_tokens), 0
        for seed in range(len(prompts) * group_size):
            sampler.submit(Request(tuple(prompts[seed // group_size]), seed, options))
        while sampler.busy:
            tokens += sum(episode.length for _, episode in sampler.step())
        return tokens

    serve(turns, sample)


if __name__ == "__main__":
    main()
