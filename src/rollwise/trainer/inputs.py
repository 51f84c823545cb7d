"""The first stage of start-up: opens and checks all that needs no model, before torch is imported."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from rollwise.algorithms.plugins import PluginFinder
from rollwise.config.loading import resolve_epochs
from rollwise.config.schema import Config
from rollwise.data.chat_template import read_template
from rollwise.data.dataset import Data
from rollwise.envs import python_tool
from rollwise.envs.agents.loading import load_agent
from rollwise.envs.agents.protocol import AgentLauncher
from rollwise.envs.environment import Environment, load_environment, with_environment_reward
from rollwise.envs.servers.connecting import connected
from rollwise.errors import InputError
from rollwise.extras import install_advice
from rollwise.rewards.references import BadRows, check_references
from rollwise.rewards.scorer import Scorer
from rollwise.samplers.vllm.launch.installation import find_installation
from rollwise.sandbox.checks import check_sandbox
from rollwise.trainer.agents import command_digests, with_agent_reward
from rollwise.trainer.job import Job
from rollwise.trainer.logger import ProgressLogger
from rollwise.trainer.plugins import Plugins, plugin_names
from rollwise.trainer.vision import require_image_support
from rollwise.user_code.fingerprint import value_digests


@dataclass(frozen=True)
class Inputs:
    """A `Job` with its data read, and the user's code loaded and checked against it."""

    config: Config
    data: Data
    scorer: Scorer
    plugins: Plugins
    environment: Environment | None
    agent: AgentLauncher | None
    closers: ExitStack  # closes what the later stages open, too
    reward_values: dict[str, str]  # digests of what the rewards, the tools, the environment and the agent read
    plugin_values: dict[str, str]  # the same for the plug-ins
    samples: bool  # False in a supervised run with no rewards to measure, which needs no sampler


@contextmanager
def open_inputs(
    job: Job,
    data: Data,
    logger: ProgressLogger,
    resuming: bool = False,
    saves_answers: bool = False,
    needs_score: bool = True,
) -> Iterator[Inputs]:
    """With `resuming`, rows with an unreadable reference answer are kept, as the run's prompts must not change."""
    config = job.config
    samples = not config.is_supervised or bool(config.reward.functions) or saves_answers
    require_image_support(config, data)
    read_template(config.data)
    _require_engines(config, samples)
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
        agent = None
        if environment is None and has_agent and samples:
            agent = load_agent(config.environment, job.functions, modules, columns, logger.notice, has_answers)
            stack.callback(agent.close)
        reward_values = reward_values | command_digests(config.environment)
        yield Inputs(config, data, scorer, plugins, environment, agent, stack, reward_values, plugin_values, samples)


def reward_code_names(config: Config) -> list[str]:
    """The rewards, the tools, the environment and the agent, as the settings name them."""
    environment = config.environment
    rewards = [each.name for each in config.reward.functions]
    return [*rewards, *environment.tools, environment.factory or environment.agent or ""]


def _require_engines(config: Config, samples: bool) -> None:
    if config.cluster.engine == "ray":
        if find_spec("ray") is None:
            raise InputError(f"cluster.engine=ray needs Ray. {install_advice('ray')}")
    elif samples and config.sampling.engine == "vllm" and not config.sampling.urls:
        find_installation()
