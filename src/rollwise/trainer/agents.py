"""What a run with an agent needs before its weights are loaded."""

import hashlib

from rollwise.config.schema import ENVIRONMENT, Config, EnvironmentSettings, RewardFunction, RewardSettings
from rollwise.envs.agents.command import command_files


def with_agent_reward(settings: RewardSettings) -> RewardSettings:
    """Adds the `environment` reward, which is what the agent returns, unless the settings list it."""
    if any(function.name == ENVIRONMENT for function in settings.functions):
        return settings
    return settings.model_copy(update={"functions": [*settings.functions, RewardFunction(name=ENVIRONMENT)]})


def longest_call(config: Config, context: int | None) -> int:
    """The most tokens in an agent's prompt and its reply, or 0 if only the model's context bounds them."""
    if not config.environment.has_agent or config.data.max_prompt_tokens is None:
        return 0
    longest = config.data.max_prompt_tokens + max(config.sampling.max_new_tokens, config.eval.max_new_tokens or 0)
    return min(longest, context or longest)


def command_digests(settings: EnvironmentSettings) -> dict[str, str]:
    """For the run's header, as `value_digests` gives for Python code."""
    return {str(file): hashlib.sha256(file.read_bytes()).hexdigest()[:16] for file in command_files(settings.command)}
