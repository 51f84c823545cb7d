"""Every setting, with its default and its meaning."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

HEADER_KEY = "rollwise"  # the section of a run's config.yaml that holds its metadata
SELF = "self"  # as `teacher.name`, the model as it stood at the start of the run
ENVIRONMENT = "environment"  # the reward that stands for what an environment or an agent returned
FROM_PYTHON = "<python>"  # stands for the file in the `file.py:name` of a plug-in that was passed as a callable


def _lower_case_built_in(name: str) -> str:
    return name if ":" in name or "." in name else name.strip("'\" ").lower()


BuiltInOrPlugin = Annotated[str, AfterValidator(_lower_case_built_in)]
Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Beta = Annotated[float, Field(ge=0, lt=1)]

Preset = Literal[
    "grpo",
    "dapo",
    "dr_grpo",
    "rloo",
    "reinforce_pp",
    "gspo",
    "cispo",
    "dppo",
    "sapo",
    "gdpo",
    "maxrl",
    "sft",
    "distill",
]
Baseline = Literal["mean", "leave_one_out"]
Scale = Literal["none", "group", "batch"]
Correction = Literal["none", "token", "sequence", "token_mask", "sequence_mask"]
KlEstimator = Literal["k1", "k2", "k3"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


class Lora(Section):
    rank: Count = 16
    """The rank of each adapter."""
    alpha: Positive = 32
    """An adapter's output is scaled by `alpha / rank`."""
    targets: list[str] | Literal["all-linear"] = "all-linear"
    """Names of the linear layers to adapt, such as `[q_proj, v_proj]`. `experts` stands for a mixture of experts."""


class ModelSettings(Section):
    name: str | None = None
    """A hub name, a model's folder, a run folder or a peft adapter. Needed to train."""
    revision: str | None = None
    """A branch, tag or commit on the hub."""
    trust_remote_code: bool = False
    """Lets the repositories of the model and its teacher run their own code."""
    overrides: dict[str, Any] = {}
    """Changes to the model's `config.json`, [merged key by key](vllm.md#config-overrides)."""
    device: str = "auto"
    """`auto`, `cpu`, `cuda` or `cuda:N`."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The compute dtype; trained weights stay in float32. `auto` chooses for the device at start-up."""
    lora: Lora | None = None
    """Trains a LoRA adapter instead of the full weights."""
    quantization: Literal["nf4"] | None = None
    """Holds the frozen weights in [4 bits](models.md#less-memory), as in QLoRA. It needs `model.lora`."""
    train_vision: bool = False
    """Trains the vision tower too."""
    processor_args: dict[str, Any] = {}
    """Settings of the model's [image processor](vision.md), such as `do_image_splitting` or `size`."""


class Source(Section):
    source: str
    """A file, a hub name, `builtin:NAME` or `gym:NAME`."""
    weight: Positive | None = None
    """Its share of the prompts, relative to the others. By default, sources are mixed by their sizes."""
    name: str | None = None
    """Its name in the metrics."""


class DataSettings(Section):
    train: list[Source] = []
    """A source, or a list of them. Needed to train."""
    eval: list[Source] | None = None
    """The held-out prompts. By default, some of `data.train` is held out."""
    prompt_column: str | None = None
    """The column of prompts. By default, it is found by its name."""
    answer_column: str | None = None
    """The column of reference answers. By default, it is found by its name."""
    completion_column: str | None = None
    """What supervised training imitates. By default, it is found by its name, or else is the answer column."""
    max_prompt_tokens: Count | None = None
    """The longest prompt, after the chat template. By default, the context less `sampling.max_new_tokens`."""
    long_prompts: Literal["refuse", "drop"] = "refuse"
    """Whether a longer prompt stops the run before it starts, or is dropped and counted."""
    bad_rows: Literal["refuse", "drop"] = "refuse"
    """Whether a row that cannot be used stops the run before it starts, or is dropped and counted."""
    max_image_pixels: Count = 50_000_000
    """A row with a larger image is a bad row."""
    encoding: str | None = None
    """The encoding of text files that are not Unicode, such as `cp1251`."""
    system_prompt: str | None = None
    """A system message for prompts that have none."""
    prompt_template: str | None = None
    """Text around each prompt: `{prompt}` stands for it, and `{NAME}` for another column."""
    chat_template: str | None = None
    """A Jinja template, or its file, in place of the model's. `none` tokenises string prompts with no template."""
    chat_template_args: dict[str, Any] = {}
    """Arguments of the chat template, such as `enable_thinking`."""


class RewardFunction(Section):
    name: str
    """A built-in name or `file.py:name`."""
    weight: float = 1.0
    """Its weight in the sum."""
    args: dict[str, Any] = {}
    """Further keyword arguments for it."""
    shaping: bool | None = None
    """Counts in the advantages, but not in the score or the group filter. By default, only format rewards do."""
    range: tuple[float, float] | None = None
    """Its `[worst, best]` values, which say what counts as wrong and as right. The built-in rewards know theirs."""
    monitor: bool = False
    """Measured in training and evaluation, but part of no score, reward or filter."""


class Overlong(Section):
    buffer_tokens: Count
    """The penalty grows over this many tokens before `sampling.max_new_tokens`. By default, a fifth of that."""
    penalty: Positive = 1.0
    """The penalty at the limit."""


def usual_buffer(max_new_tokens: int) -> int:
    return max(1, max_new_tokens // 5)


class RewardSettings(Section):
    functions: list[RewardFunction] = [RewardFunction(name="math")]
    """The reward functions; a bare name stands for `{name: ...}`. With an environment or an agent, the default is
    `environment`, and with only `gym:` data it is `gym`."""
    timeout_s: Positive = 30
    """The time that one function may take for one group."""
    isolate: bool = True
    """Runs the functions in processes that can be killed. Turn it off for one that holds a model or state."""
    workers: Count | None = None
    """How many groups are scored at once. By default, it is chosen for the machine."""
    audit: bool = True
    """Warns before training if a [short audit](audit.md#in-train) finds a flaw. It changes no result."""
    overlong: Overlong | None = None
    """DAPO's soft penalty on long answers. It counts in the advantages, and not in the score."""


class EnvironmentSettings(Section):
    tools: list[str] = []
    """Typed functions that the model may call, each as `file.py:name` or `builtin:python`."""
    factory: str | None = None
    """A class, as `file.py:Name`, that is made once for each episode."""
    agent: str | None = None
    """A function, as `file.py:name`, that plays an episode by calling the run's endpoint."""
    command: str | list[str] | None = None
    """A program that does so, as a command line or a list of arguments."""
    isolate: bool = True
    """Runs `environment.agent` in processes that can be killed. Turn it off for one that cannot be pickled."""
    openenv: str | None = None
    """The URL of an [OpenEnv server](servers.md), with one session for each episode."""
    reset_args: dict[str, Any] = {}
    """Arguments for that server's `reset`. They outrank a row's columns."""
    mcp: list[str] = []
    """MCP servers whose tools the model may call, each as a URL or as a command line."""
    max_turns: Count = 8
    """An episode is cut off after this many turns of the model. Each call by an agent is a turn."""
    timeout_s: Positive = 300
    """An episode is cut off once its tools and its environment have taken this long in all. An agent that takes
    longer, not counting its waits for the model, is stopped and fails."""
    max_concurrent: Count = 256
    """How many episodes run at once."""

    @property
    def has_tools(self) -> bool:
        return bool(self.tools or self.mcp)

    @property
    def has_instances(self) -> bool:
        """Whether each episode has an environment of its own, which is reset from its row."""
        return self.factory is not None or self.openenv is not None

    @property
    def has_agent(self) -> bool:
        return self.agent is not None or self.command is not None


class SandboxSettings(Section):
    engine: Literal["bubblewrap", "none"] = "bubblewrap"
    """What isolates the model's code. With `none` it can reach your files and the network, and only the limits hold."""
    cpu_s: Positive = 5
    """The CPU time of one program, over all its processes."""
    timeout_s: Positive | None = None
    """Its wall-clock time, not counting waits for a processor or a disk. By default, twice `cpu_s`."""
    memory_mb: Count = 1024
    """Its memory, in MiB."""
    folder_mb: Count = 64
    """The size of its writable folder, in MiB."""
    processes: Count = 32
    """How many processes and threads it may have at once."""
    output_kb: Count = 1024
    """How much it may print, in KiB."""

    @property
    def wall_s(self) -> float:
        return self.timeout_s or 2 * self.cpu_s


class SamplingSettings(Section):
    group_size: Count = 8
    """Answers sampled for each prompt."""
    max_new_tokens: Count = 1024
    """An answer is cut off at this length. The replies of tools count too. With an agent, it bounds the sampled
    tokens of all an episode's calls."""
    fit_context: bool = False
    """Where `max_new_tokens` alone would fill the model's context, lowers it to fit the longest prompt."""
    temperature: Positive = 1.0
    """The sampling temperature. The learner uses the same."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Nucleus sampling: samples from the likeliest tokens that add up to this probability."""
    top_k: Annotated[int, Field(ge=0)] = 0
    """Samples from this many likeliest tokens; 0 is all."""
    stop: list[Annotated[str, Field(min_length=1)]] = []
    """Strings that end an answer. The string is kept in the answer."""
    truncated: Literal["auto", "drop", "keep"] = "auto"
    """`drop` never trains on a cut-off answer, `keep` treats it as finished, and `auto` trains on it only to apply
    the overlong penalty."""
    engine: Literal["native", "vllm"] = "native"
    """The inference engine: rollwise's own, or [vLLM](vllm.md)."""
    urls: list[str] = []
    """Running vLLM servers, such as `[http://127.0.0.1:8000]`. With none, rollwise starts one."""
    vllm_args: list[str] = []
    """Further flags for the vLLM server that rollwise starts, such as `[--enforce-eager]`."""
    timeout_s: Positive = 600
    """How long a vLLM server may take over one request, or to come back once it is lost."""
    weights_dir: str | None = None
    """Where new weights are written for the vLLM servers, which must see it at the same path. By default, shared
    memory or the run folder: see [Weights](vllm.md#weights)."""


class BatchSettings(Section):
    groups: Count = 8
    """Groups trained on in one step."""
    minibatches: Count = 1
    """Optimizer steps in one pass over the batch; at most one per group."""
    passes: Count = 1
    """Passes over each batch."""
    min_std: NonNegative = 0.001
    """A group whose raw scores have a smaller standard deviation is dropped and replaced."""
    max_groups_tried: Count | None = None
    """A step trains on what it has after sampling this many groups. By default, ten times `batch.groups`."""
    max_empty_steps: Count = 3
    """The run stops after this many steps in a row with nothing to train on."""
    filter: str = "score"
    """What the group filter looks at: `score`, `none`, a reward function's name, or a key that one returns. Or your
    own filter, as `file.py:name`. With a teacher, the default is `none`."""
    revisit_flat: Annotated[float, Field(ge=0.01, le=1)] = 1.0
    """Skips prompts whose groups keep getting equal scores. Each such group in a row halves the chance that its prompt
    is sampled in the next epoch, down to this floor (at least 0.01). 1 never skips."""

    @property
    def tries(self) -> int:
        return self.max_groups_tried or 10 * self.groups

    @property
    def filter_is_plugin(self) -> bool:
        return bool(re.search(rf"(\.py|^{FROM_PYTHON}):\w+$", self.filter))

    @property
    def filter_names_reward(self) -> bool:
        """Whether the filter compares one reward function, or a key that one returns, in place of the score."""
        return self.filter not in ("score", "none") and not self.filter_is_plugin

    @property
    def keeps_flat_groups(self) -> bool:
        return self.filter == "none" or not (self.min_std or self.filter_is_plugin)


class AlgorithmSettings(Section):
    preset: Preset | None = None
    """A paper's settings. They override the defaults, and yours override them."""
    advantage: BuiltInOrPlugin = "grpo"
    """The advantage estimator: a [built-in one](algorithm.md#advantages), or `file.py:name`."""
    baseline: Baseline = "mean"
    """What the `grpo` estimator subtracts from each reward."""
    scale: Scale = "group"
    """`group` makes the `grpo` estimator divide by the group's standard deviation. `batch` whitens any estimator's
    advantages over the step's tokens."""
    loss: BuiltInOrPlugin = "clip"
    """The policy loss: a [built-in one](algorithm.md#the-loss), or `file.py:name`."""
    loss_args: dict[str, Any] = {}
    """Keyword arguments for the loss, such as SAPO's `tau_neg`."""
    clip_low: Annotated[float, Field(ge=0, le=1)] = 0.2
    """The ratio is clipped below at `1 - clip_low`."""
    clip_high: NonNegative = 0.28
    """The ratio is clipped above at `1 + clip_high`."""
    dual_clip: Annotated[float, Field(gt=1)] | None = None
    """With `loss: clip`, a ratio above this gives no gradient where the advantage is negative."""
    aggregation: Literal["token", "sequence", "constant"] = "token"
    """Averages the loss over tokens, over sequences, or with Dr. GRPO's constant denominator."""
    correction: Correction = "token"
    """The importance-sampling correction for the mismatch between the sampler and the learner."""
    correction_min: NonNegative | None = None
    """The lower bound of the importance weight."""
    correction_max: Positive = 2.0
    """The upper bound of the importance weight."""
    kl_coef: NonNegative = 0.0
    """The weight of the KL to the starting model. At 0 no reference model exists."""
    kl_estimator: KlEstimator = "k3"
    """How the KL is estimated."""
    entropy_coef: NonNegative = 0.0
    """The weight of the entropy bonus."""


class TeacherSettings(Section):
    name: str | None = None
    """The frozen model to distil: anything that `model.name` takes, or `self` for the starting model."""
    url: str | None = None
    """A vLLM server that holds the teacher, in place of `teacher.name`."""
    coef: Positive = 1.0
    """The weight of the teacher's term in each token's advantage."""
    prompt_template: str | None = None
    """What the teacher sees in place of each prompt: `{prompt}` stands for it, and `{NAME}` for another column."""


class OptimizerSettings(Section):
    lr: NonNegative = 1.0e-6
    """AdamW's learning rate."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate decays between the warm-up and `run.steps`."""
    warmup_steps: Annotated[int, Field(ge=0)] = 0
    """Steps over which the rate rises to `lr`."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """AdamW's betas."""
    weight_decay: NonNegative = 0.0
    """AdamW's weight decay."""
    max_grad_norm: Positive | None = 1.0
    """The gradient is clipped to this norm."""


class EvalSettings(Section):
    samples: Count = 1
    """Answers for each held-out prompt."""
    temperature: NonNegative | None = None
    """By default, `sampling.temperature`. 0 is greedy decoding."""
    max_new_tokens: Count | None = None
    """By default, `sampling.max_new_tokens`."""
    max_prompts: Count | None = None
    """Evaluates on at most this many prompts of each source."""


class RunSettings(Section):
    dir: str | None = None
    """The run folder. By default, a folder under `runs/` named after the model and the settings."""
    steps: Count = 100
    """Steps to train for. A larger number extends a finished run."""
    epochs: Positive | None = None
    """[Passes over the training prompts](#epochs). The run ends at this or at a given `run.steps`, if that is first."""
    seed: Annotated[int, Field(ge=0)] = 0
    """Fixes the order of prompts and every sampled token."""
    max_staleness: Annotated[int, Field(ge=0)] = 0
    """How many weight versions sampling may lag behind learning. 0 is synchronous."""
    eval_every: Count | None = None
    """Evaluates before training, at the end, and at this interval. With only `data.eval`, before and after."""
    checkpoint_every: Count | None = None
    """Steps between checkpoints. By default, about every ten minutes. A run always saves when it ends."""
    keep_checkpoints: Count = 2
    """How many recent checkpoints to keep, as well as the best by evaluation."""
    stop_on_collapse: bool = True
    """Stops when the score has collapsed, or a supervised loss or the KL to a teacher has diverged, and keeps the last
    healthy checkpoint."""
    trackers: list[Literal["tensorboard", "wandb"]] = []
    """Where else to send the metrics."""
    callbacks: list[str] = []
    """Functions, each as `file.py:name`, that are called with each row of metrics and may end the run."""


class ClusterSettings(Section):
    engine: Literal["local", "ray"] = "local"
    """Runs the learner and the sampler in this process, or as Ray actors."""
    address: str | None = None
    """The Ray cluster to join, as `host:port` or `auto`. By default, a private Ray is started on this machine."""
    learners: Count = 1
    """Learner ranks, over which the model, the reference and the optimizer are sharded."""
    samplers: Count = 1
    """Replicas of the native sampler."""
    colocate: bool = False
    """Learners and samplers take turns on the same devices."""


class Config(Section):
    model: ModelSettings = ModelSettings()
    data: DataSettings = DataSettings()
    reward: RewardSettings = RewardSettings()
    environment: EnvironmentSettings = EnvironmentSettings()
    sandbox: SandboxSettings = SandboxSettings()
    sampling: SamplingSettings = SamplingSettings()
    batch: BatchSettings = BatchSettings()
    algorithm: AlgorithmSettings = AlgorithmSettings()
    teacher: TeacherSettings = TeacherSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    eval: EvalSettings = EvalSettings()
    run: RunSettings = RunSettings()
    cluster: ClusterSettings = ClusterSettings()

    @property
    def is_supervised(self) -> bool:
        """Whether the run trains on the data's completions, and samples only to evaluate."""
        return self.algorithm.loss == "sft"

    @property
    def has_teacher(self) -> bool:
        return bool(self.teacher.name or self.teacher.url) and not self.is_supervised

    @property
    def distills_only(self) -> bool:
        """Whether the teacher alone gives the advantages. Any rewards are then only measured."""
        return self.algorithm.advantage == "none" and not self.is_supervised

    def without_secrets(self) -> dict[str, Any]:
        """For trackers and reports, which get shared. Arguments may hold a key, so only a loss's numbers are kept."""
        hidden = {name for name, value in self.algorithm.loss_args.items() if not isinstance(value, int | float)}
        exclude: Any = {"reward": {"functions": {"__all__": {"args"}}}, "algorithm": {"loss_args": hidden}}
        return self.model_dump(mode="json", exclude=exclude)
