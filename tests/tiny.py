"""Tiny random models with a character tokenizer, and what plain transformers says about them."""

import torch
from tokenizers import Tokenizer, decoders, models, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from rollwise.algorithms.plugins import PluginFinder
from rollwise.chat.template import Chat
from rollwise.config.loading import load
from rollwise.episodes import Episode, Sample, Stop
from rollwise.learner.learner import PolicyLearner
from rollwise.models import loading
from rollwise.models.compute_config import DTYPES, ComputeConfig
from rollwise.models.distribution import Distribution
from rollwise.models.fast_path import choose_path
from rollwise.models.memory_plan import MemoryPlan
from rollwise.models.policy import Policy
from rollwise.models.sources import find_source
from rollwise.samplers.native.engine import NativeSampler
from rollwise.samplers.native.inference_model import InferenceModel, SharedModel
from rollwise.samplers.protocol import Request, SamplingParams

SPECIALS = ["<unk>", "<s>", "</s>", "<end>"]
BOS, EOS, SECOND_EOS = 1, 2, 3
VOCABULARY = [*SPECIALS, *"0123456789abcdtoy :?\n", "to", "da", "day", "today"]
TEMPLATE = (
    "{{ bos_token }}{% for turn in messages %}{{ turn.role[0] }}:{{ turn.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}a:"
    "{% if enable_thinking is defined and not enable_thinking %}00{% endif %}{% endif %}"
)
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = SIZES | {"num_key_value_heads": 2, "max_position_embeddings": 512}
GEMMA = GROUPED | {"head_dim": 16, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": GROUPED | {"tie_word_embeddings": True},
    "qwen2": GROUPED | {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1},
    "qwen3": GROUPED | {"head_dim": 16},
    "mistral": GROUPED | {"sliding_window": 6},
    "gemma3_text": GEMMA | {"final_logit_softcapping": 2.0},
}
LINEAR = GROUPED | {"head_dim": 16, "num_hidden_layers": 3, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
LINEAR |= {"linear_key_head_dim": 8, "linear_value_head_dim": 12}
LINEAR |= {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 24}
HYBRIDS = {
    "qwen3_5_text": LINEAR,
    "qwen3_5_moe_text": LINEAR | SHARED,
    "qwen3_next": LINEAR | SHARED | {"mlp_only_layers": [1], "norm_topk_prob": False},
    "lfm2": GROUPED | {"layer_types": ["conv", "full_attention"], "conv_bias": True, "block_auto_adjust_ff_dim": False},
}
MIXTURES = {
    "qwen3_moe": GROUPED | EXPERTS,
    "gpt_oss": GEMMA | {"num_local_experts": 4, "num_experts_per_tok": 2, "swiglu_limit": 1.0},
}
FUSED = FAMILIES | HYBRIDS | MIXTURES
OTHERS = {
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 512},
    "granite": GROUPED | {"logits_scaling": 4.0},
    "gemma2": GEMMA | {"attn_logit_softcapping": 1.0},
    "olmo3": GEMMA,
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
}


def make_tokenizer(template=TEMPLATE):
    merges = [("t", "o"), ("d", "a"), ("da", "y"), ("to", "day")]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(VOCABULARY)}, merges, unk_token="<unk>"))
    core.decoder = decoders.Fuse()
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        unk_token="<unk>",
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        extra_special_tokens=["<end>"],
        chat_template=template,
    )


def save_model(folder, family="llama", template=TEMPLATE, **changes):
    """The weights are spread widely enough that a wrong mask or position shows in the logits."""
    ids = {"vocab_size": len(VOCABULARY), "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": None}
    config = AutoConfig.for_model(family, **ids | {"initializer_range": 0.15} | (FUSED | OTHERS)[family] | changes)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        if name.endswith("linear_attn.A_log"):  # a slow decay, or a state that leaked would be forgotten at once
            weight.data = torch.linspace(-5, 1, len(weight))
    model.generation_config.eos_token_id = [EOS, SECOND_EOS]
    model.save_pretrained(folder)
    make_tokenizer(template).save_pretrained(folder)
    return str(folder)


def plain_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").eval()


def plain_logprobs(model, episode, temperature=1.0, top_p=1.0, top_k=0):
    """By the plain forward pass and transformers' own cuts, with the sampled token always kept."""
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    ids = torch.tensor([episode.prompt_ids + episode.token_ids])
    logits = model(input_ids=ids).logits[0, len(episode.prompt_ids) - 1 : -1] / temperature
    tokens = torch.tensor(episode.token_ids)[:, None]
    cut = logits.detach()
    if top_k:
        cut = TopKLogitsWarper(top_k)(None, cut)
    if top_p < 1:
        cut = TopPLogitsWarper(top_p)(None, cut)
    kept = cut.isfinite().scatter(1, tokens, True)
    return logits.masked_fill(~kept, -torch.inf).log_softmax(-1).gather(1, tokens)[:, 0]


class Rig:
    """A sampler and a learner on one model, with no loop."""

    def __init__(
        self,
        folder,
        settings=None,
        *,
        dtype="float32",
        prepacked=False,
        cache=2**16,
        micro=2**12,
        recompute=False,
        device="cpu",
        loss=None,
        shared=False,
    ):
        settings = (settings or {}) | ({} if loss is None else {"algorithm.loss": "<python>:loss"})
        self.config = config = load({"model.name": folder, "sampling.max_new_tokens": 200} | settings).config
        model_config, tokenizer = loading.load_config(config.model), loading.load_tokenizer(config.model)
        self.chat = Chat(tokenizer, config.data, loading.end_tokens(config.model, model_config, tokenizer))
        stored = DTYPES[dtype] if config.model.lora else torch.float32
        self.network, self.fallback = choose_path(
            loading.load_weights(config.model, model_config, stored, torch.device(device))
        )
        compute, shared = ComputeConfig(device, dtype, prepacked), shared or config.model.quantization
        copy = None if shared else InferenceModel(self.network, compute)
        self.policy, self.notices = Policy(self.network, config.model.lora, 0, find_source(config.model)), []
        self.sampler = NativeSampler(copy or SharedModel(self.policy, compute), self.chat, cache)
        self.loss = PluginFinder({} if loss is None else {config.algorithm.loss: loss}).loss(config.algorithm)
        self.learner = PolicyLearner(
            self.policy, self.loss, config, DTYPES[dtype], MemoryPlan(cache, micro, recompute), self.notices.append
        )
        if self.policy.starting_adapter:
            self.sampler.update(self.learner.weights, 0)

    def submit(self, prompts, size=3, limit=20, stop=(), seed=0, **distribution):
        options = SamplingParams(Distribution(**distribution), limit, stop)
        prompts = [prompt for prompt in prompts for _ in range(size)]
        requests = [Request(self.chat.encode(prompt), seed + index, options) for index, prompt in enumerate(prompts)]
        for request in requests:
            self.sampler.submit(request)
        return requests

    def finish(self):
        ended = {}
        while self.sampler.busy:
            ended.update(self.sampler.step())
        return ended

    def sample(self, prompts, **options):
        requests = self.submit(prompts, **options)
        ended = self.finish()
        return [ended[request] for request in requests]

    def learn(self, samples, step=1):
        from rollwise.trainer.signals import Interrupt

        return self.learner.learn(samples, step, Interrupt()).metrics

    def gradients(self, samples):
        """Those of the step's first update, which is not made."""
        seen = []

        def keep(lr, norm):
            seen.append(
                {name: weight.grad.clone() for name, weight in self.policy.trained.items() if weight.grad is not None}
            )
            return 0.0

        self.learner.optimizer.step = keep
        self.metrics = self.learn(samples)
        return seen[0]


def samples_of(episodes, size=3):
    return [
        Sample.of(episode, [1.0, -0.7, 0.4, -1.3][index % 4], index // size, index % size)
        for index, episode in enumerate(episodes)
    ]


def episode_in(sample):
    """The episode of one turn that a sample was made from."""
    return episode_of(sample.prompt_ids, sample.token_ids[len(sample.prompt_ids) :], sample.sampler_logprobs)


def episode_of(prompt, tokens, logprobs=None, sampled=None, stop=Stop.EOS, text="x"):
    count = len(tokens)
    logprobs, sampled = tuple(logprobs or [-3.0] * count), tuple(sampled or [True] * count)
    return Episode(tuple(prompt), tuple(tokens), logprobs, (0,) * count, sampled, stop, text)


def assert_close(got, expected, tolerance=1e-4):
    torch.testing.assert_close(
        torch.as_tensor(got, dtype=expected.dtype, device=expected.device), expected, atol=tolerance, rtol=0
    )
