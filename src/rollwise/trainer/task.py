"""The second stage of start-up: loads the model's config and tokenizer, and checks the inputs against them."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import date

from transformers import PreTrainedConfig

from rollwise.chat.demonstrations import DemonstrationEncoder
from rollwise.chat.multi_turn import Dialogue
from rollwise.chat.template import Chat
from rollwise.config.loading import resolve_epochs, with_max_new_tokens
from rollwise.config.schema import Config
from rollwise.data.dataset import Data
from rollwise.data.prompts import PromptSet
from rollwise.models import loading
from rollwise.models.processor import load_chat
from rollwise.rewards.scorer import Scorer
from rollwise.rollout.agent_runner import AgentSetup
from rollwise.rollout.multi_turn import EnvSetup
from rollwise.rollout.renderer import Renderer
from rollwise.trainer.agents import longest_call
from rollwise.trainer.demonstration_lengths import fit_demonstrations
from rollwise.trainer.inputs import Inputs
from rollwise.trainer.logger import ProgressLogger
from rollwise.trainer.plugins import Plugins
from rollwise.trainer.prompt_lengths import context_of, fit_prompts
from rollwise.trainer.teacher import TeacherSetup


@dataclass(frozen=True)
class Task:
    """`Inputs` with everything loaded and checked, except the model's weights."""

    config: Config  # with `run.epochs` and `sampling.fit_context` applied
    train: PromptSet
    held_out: PromptSet | None
    scorer: Scorer
    plugins: Plugins
    chat: Chat
    env_setup: EnvSetup | AgentSetup | None
    model_config: PreTrainedConfig
    longest: int  # the most tokens that a prompt and its answer can have
    closers: ExitStack  # closes Ray and vLLM connections when the task ends
    reward_values: dict[str, str]  # digests of what the rewards, the tools, the environment and the agent read
    plugin_values: dict[str, str]  # the same for the plug-ins
    samples: bool  # False in a supervised run with no rewards to measure, which needs no sampler
    encoder: DemonstrationEncoder | None = None  # in a supervised run
    teacher: TeacherSetup | None = None  # only when training

    def reply_ids(self, text: str) -> list[int]:
        """The tokens of a finished reply that the model did not write."""
        text = text.encode(errors="replace").decode()  # tokenizers refuse a lone surrogate
        ids: list[int] = self.chat.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return [*ids, min(self.chat.end_tokens, default=0)]


def load_task(inputs: Inputs, logger: ProgressLogger, today: date | None = None) -> Task:
    config, environment = inputs.config, inputs.environment
    model_config = loading.load_config(config.model)
    context = context_of(model_config)
    chat = load_chat(config.model, config.data, model_config, today)
    env_setup: EnvSetup | AgentSetup | None = None
    dialogue = None
    if environment is not None:
        dialogue = Dialogue(chat, environment.tools, environment.schemas)
        if dialogue.schemas and not dialogue.knows_tools:
            logger.notice(
                "The chat template has no tool calls that rollwise can read, so the prompt asks for its own form."
            )
        env_setup = EnvSetup(environment, dialogue, context, config.data.max_prompt_tokens, logger.notice)
        inputs.closers.callback(env_setup.calls.cancel_all)
    elif inputs.agent is not None:
        renderer, name, limit = Renderer(chat), str(config.model.name), config.data.max_prompt_tokens
        env_setup = AgentSetup(inputs.agent, config.environment, renderer, name, context, limit, logger.notice)

    encoder = DemonstrationEncoder(chat, dialogue) if config.is_supervised else None
    config, train, held_out, longest = _fit_lengths(config, inputs.data, chat, encoder, inputs.samples, context, logger)
    return Task(
        resolve_epochs(config, len(train)),
        train,
        held_out,
        inputs.scorer,
        inputs.plugins,
        chat,
        env_setup,
        model_config,
        max(longest, longest_call(config, context)),
        inputs.closers,
        inputs.reward_values,
        inputs.plugin_values,
        inputs.samples,
        encoder,
    )


def _fit_lengths(
    config: Config,
    data: Data,
    chat: Chat,
    encoder: DemonstrationEncoder | None,
    samples: bool,
    context: int | None,
    logger: ProgressLogger,
) -> tuple[Config, PromptSet, PromptSet | None, int]:
    """The settings, the training and held-out rows that fit the limits, and the longest sequence's tokens."""
    train, held_out, longest = data.train, data.eval, [0]
    samples_train = encoder is None and bool(train)
    samples_held_out = held_out is not None and samples
    if sampled := [train] * samples_train + [held_out] * samples_held_out:
        config = _fit_context(config, sampled, chat, context, logger)
    eval_tokens = config.eval.max_new_tokens or config.sampling.max_new_tokens

    def fit_to_sample(prompts: PromptSet, new_tokens: int) -> PromptSet:
        room = 1 if config.environment.has_agent else new_tokens  # an agent's tokens may span several contexts
        fitting, tokens = fit_prompts(prompts, chat, config.data, context, room, logger.notice)
        longest.append(min(tokens + new_tokens, context or tokens + new_tokens))
        return fitting

    def fit_to_imitate(rows: PromptSet, new_tokens: int | None) -> PromptSet:
        assert encoder is not None
        fitting, tokens = fit_demonstrations(rows, chat, encoder, config.data, context, new_tokens, logger.notice)
        longest.append(tokens)
        return fitting

    if samples_train:
        train = fit_to_sample(train, config.sampling.max_new_tokens)
    elif train:
        train = fit_to_imitate(train, eval_tokens if samples_held_out else None)
    if held_out is not None and encoder is not None:
        held_out = fit_to_imitate(held_out, None)
        has_tools = config.environment.has_tools or config.environment.has_agent
        if samples_held_out and held_out.has_tools and not has_tools:
            logger.notice("eval/score is sampled without the tools of the 'tools' column. Give environment.tools.")
    if held_out is not None and samples_held_out:
        held_out = fit_to_sample(held_out, eval_tokens)
    return config, train, held_out, max(longest)


def _fit_context(
    config: Config, prompt_sets: Sequence[PromptSet | None], chat: Chat, context: int | None, logger: ProgressLogger
) -> Config:
    """Leaves room for the longest prompt. Prompts get at most half of the context."""
    if not config.sampling.fit_context or context is None or config.sampling.max_new_tokens < context:
        return config
    fitted = (
        fit_prompts(each, chat, config.data, context, context // 2, lambda _: None) for each in prompt_sets if each
    )
    limit = context - max(longest for _, longest in fitted)
    logger.notice(f"sampling.max_new_tokens is lowered to {limit}, so that prompts fit the context of {context}.")
    return with_max_new_tokens(config, limit)
