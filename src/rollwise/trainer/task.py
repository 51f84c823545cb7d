"""Opens the data, the user's code and the tokenizer, so that bad input is refused before any weights are loaded."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from types import ModuleType

from transformers import PreTrainedConfig

from rollwise.algorithms.plugins import PluginFinder
from rollwise.chat.demonstrations import DemonstrationEncoder
from rollwise.chat.multi_turn import Dialogue
from rollwise.chat.template import Chat
from rollwise.config.loading import resolve_epochs, with_max_new_tokens
from rollwise.config.schema import Config
from rollwise.data.dataset import Data
from rollwise.data.prompts import PromptSet
from rollwise.envs import python_tool
from rollwise.envs.environment import load_environment, with_environment_reward
from rollwise.envs.servers.connecting import connected
from rollwise.models import loading
from rollwise.models.processor import load_chat
from rollwise.rewards.references import BadRows, check_references
from rollwise.rewards.scorer import Scorer
from rollwise.rollout.agent_runner import AgentSetup
from rollwise.rollout.multi_turn import EnvSetup
from rollwise.sandbox.checks import check_sandbox
from rollwise.trainer.agents import command_digests, longest_call, open_agent, with_agent_reward
from rollwise.trainer.demonstration_lengths import fit_demonstrations
from rollwise.trainer.job import Job
from rollwise.trainer.job_data import read_data
from rollwise.trainer.logger import ProgressLogger
from rollwise.trainer.plugins import Plugins, plugin_names
from rollwise.trainer.prompt_lengths import context_of, fit_prompts
from rollwise.trainer.teacher import TeacherSetup
from rollwise.trainer.vision import require_image_support
from rollwise.user_code.fingerprint import value_digests


@dataclass(frozen=True)
class Task:
    """A `Job` with everything loaded and checked, except the model's weights."""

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


@contextmanager
def open_task(
    job: Job,
    logger: ProgressLogger,
    hold_out: bool,
    today: date | None = None,
    resuming: bool = False,
    saves_answers: bool = False,
    needs_score: bool = True,
) -> Iterator[Task]:
    """With `resuming`, rows with an unreadable reference answer are kept, as the run's prompts must not change."""
    config = job.config
    data = job.read or read_data(job, hold_out)
    require_image_support(config, data)
    for notice in data.notices:
        logger.notice(notice)
    has_answers = data.train.has_answers and (data.eval is None or data.eval.has_answers)
    modules: dict[Path, ModuleType] = {}  # so that each of the user's files is run only once
    with ExitStack() as stack:
        # First, because loading an environment or a plug-in calls it, which may change its state.
        reward_values = stack.enter_context(value_digests(reward_code_names(config), job.functions, modules))
        plugin_values = stack.enter_context(value_digests(plugin_names(config), job.functions, modules))
        environment = load_environment(config.environment, job.functions, modules, config.sandbox)
        environment = stack.enter_context(connected(environment, logger.notice))
        plugins = Plugins.of(config, PluginFinder(job.functions, modules), logger.notice)
        samples = not config.is_supervised or bool(config.reward.functions) or saves_answers
        columns = data.train.columns | (data.eval.columns if data.eval else set())
        has_agent, rewards = config.environment.has_agent, config.reward
        if samples:
            rewards = with_agent_reward(rewards) if has_agent else with_environment_reward(rewards, environment)
        scorer = Scorer(
            rewards,
            given=job.functions,
            modules=modules,
            filter="score" if plugins.group_filter or config.is_supervised else config.batch.filter,
            columns=columns,
            has_answers=has_answers,
            has_environments=config.environment.has_instances,
            has_agent=has_agent,
            needs_score=needs_score and not config.distills_only,
            max_steps=resolve_epochs(config, len(data.train)).run.steps,
            sandbox=config.sandbox,
            notify=logger.notice,
        )
        stack.enter_context(scorer)
        tools = [f"The tool {name}" for name in config.environment.tools if name == python_tool.NAME]
        check_sandbox(config.sandbox, [f"The reward {name}" for name in scorer.sandboxed] + tools, logger.notice)
        bad_rows: BadRows = "keep" if resuming and config.data.bad_rows == "refuse" else config.data.bad_rows
        if not config.is_supervised:  # its training rows are never scored
            data = replace(data, train=check_references(data.train, scorer, bad_rows, logger.notice))
        data = replace(data, eval=data.eval and check_references(data.eval, scorer, bad_rows, logger.notice))
        model_config = loading.load_config(config.model)
        chat = load_chat(config.model, config.data, model_config, today)
        env_setup: EnvSetup | AgentSetup | None = None
        dialogue = None
        if environment is not None:
            dialogue = Dialogue(chat, environment.tools, environment.schemas)
            if dialogue.schemas and not dialogue.knows_tools:
                logger.notice(
                    "The chat template has no tool calls that rollwise can read, so the prompt asks for its own form."
                )
            env_setup = EnvSetup(
                environment, dialogue, context_of(model_config), config.data.max_prompt_tokens, logger.notice
            )
            stack.callback(env_setup.calls.cancel_all)
        elif has_agent and samples:
            env_setup = stack.enter_context(
                open_agent(job, modules, columns, has_answers, chat, model_config, logger.notice)
            )

        encoder = DemonstrationEncoder(chat, dialogue) if config.is_supervised else None
        config, train, held_out, longest = _fit_lengths(
            config, data, chat, encoder, samples, context_of(model_config), logger
        )
        yield Task(
            resolve_epochs(config, len(train)),
            train,
            held_out,
            scorer,
            plugins,
            chat,
            env_setup,
            model_config,
            max(longest, longest_call(config, model_config)),
            stack,
            reward_values | command_digests(config.environment),
            plugin_values,
            samples,
            encoder,
        )


def reward_code_names(config: Config) -> list[str]:
    """The rewards, the tools, the environment and the agent, as the settings name them."""
    environment = config.environment
    rewards = [each.name for each in config.reward.functions]
    return [*rewards, *environment.tools, environment.factory or environment.agent or ""]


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
