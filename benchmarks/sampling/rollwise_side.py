"""rollwise's sampler, with no loop and no learner."""

import torch

from benchmarks.sampling.serving import serve
from benchmarks.turns import TurnTaker
from rollwise.chat.template import Chat
from rollwise.config.loading import load
from rollwise.models import loading
from rollwise.models.compute_config import choose_compute
from rollwise.models.distribution import Distribution
from rollwise.models.fast_path import choose_path
from rollwise.samplers.native.engine import NativeSampler
from rollwise.samplers.native.inference_model import InferenceModel
from rollwise.samplers.protocol import Request, SamplingParams

CACHE_TOKENS = 2**16  # more than either workload needs


def main() -> None:
    turns = TurnTaker()
    config = load({"model.name": turns.job["model"], "model.device": "cpu"}).config
    model_config, tokenizer = loading.load_config(config.model), loading.load_tokenizer(config.model)
    ends = frozenset() if turns.job["full_length"] else loading.end_tokens(config.model, model_config, tokenizer)
    network, _ = choose_path(loading.load_weights(config.model, model_config, torch.float32, torch.device("cpu")))
    inference_model = InferenceModel(network, choose_compute(config.model))
    sampler = NativeSampler(inference_model, Chat(tokenizer, config.data, ends), CACHE_TOKENS)

    def sample(prompts: list[list[int]], group_size: int, new_tokens: int) -> int:
        options, tokens = SamplingParams(Distribution(), new_tokens), 0
        for seed in range(len(prompts) * group_size):
            sampler.submit(Request(tuple(prompts[seed // group_size]), seed, options))
        while sampler.busy:
            tokens += sum(episode.length for _, episode in sampler.step())
        sampler.update(None, 0)  # in training, no KV cache outlives a step
        return tokens

    serve(turns, sample)


if __name__ == "__main__":
    main()
