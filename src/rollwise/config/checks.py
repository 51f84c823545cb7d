"""Settings that are each valid, but not together. Every check reads the Config alone, so a saved one loads again."""

import re
from collections.abc import Iterator
from urllib.parse import urlsplit

from rollwise.config.keys import dotted
from rollwise.config.layers import short_repr
from rollwise.config.methods import method_faults, method_notices, training_faults
from rollwise.config.model_checks import model_faults
from rollwise.config.presets import preset_layer
from rollwise.config.schema import Config, usual_buffer
from rollwise.config.vllm_args import vllm_args_faults
from rollwise.errors import InputError

_SECRET = re.compile(r"(?i)(api_?key|secret_?key|password|(access|auth|api)_?token)$")
_HOST = r"(\w[\w.-]*|\[[0-9A-Fa-f:.]+\])"
# A URL in a command, with a password or a query that is not left to a shell's variable.
_SECRET_IN_COMMAND = re.compile(r"://(?:[^\s/:]*:[^\s/$]*@|[^\s?]*\?[^\s$]*(?:\s|$))")
_NO_DATA = "No data is set. Give a file, a hub name or builtin:NAME, as data.train=train.jsonl."
_URL = "http://127.0.0.1:8000"


def require_model_and_data(config: Config) -> None:
    """What evaluation needs."""
    refuse(list(_missing_inputs(config, has_data=bool(config.data.train or config.data.eval))))


def require_data(config: Config) -> None:
    """What an audit needs."""
    refuse([] if config.data.train or config.data.eval else [_NO_DATA])


def require_trainable(config: Config) -> None:
    refuse([*_missing_inputs(config, has_data=bool(config.data.train)), *training_faults(config)])


def cross_check(config: Config) -> list[str]:
    """Raises for settings that cannot work together, and returns notices about those that are only odd."""
    checks = _size_faults, _value_faults, _agent_faults, _cluster_faults, _server_faults, _env_faults
    refuse([fault for check in (*checks, method_faults, model_faults, vllm_args_faults) for fault in check(config)])
    return [*_notices(config), *method_notices(config, user_set_keys(config))]


def refuse(faults: list[str]) -> None:
    if faults:
        raise InputError("\n".join(faults))


def user_set_keys(config: Config) -> set[str]:
    """The keys whose values are neither the default nor the preset's."""
    preset = preset_layer(config.algorithm.preset, config.batch.groups)
    usual = {key: (default, preset.get(key, default)) for key, default in dotted(Config()).items()}
    return {key for key, value in dotted(config).items() if value not in usual.get(key, ())}


def _missing_inputs(config: Config, has_data: bool) -> Iterator[str]:
    if config.model.name is None:
        yield "No model is set. Give a hub name or a folder, as model.name=HuggingFaceTB/SmolLM2-135M-Instruct."
    if not has_data:
        yield _NO_DATA


def _size_faults(config: Config) -> Iterator[str]:
    batch, limit, overlong = config.batch, config.sampling.max_new_tokens, config.reward.overlong
    if batch.minibatches > batch.groups:
        yield (
            f"batch.minibatches={batch.minibatches} is more than batch.groups={batch.groups}, and a group is never "
            f"split. Set batch.minibatches={batch.groups} or less, or batch.groups={batch.minibatches} or more."
        )
    if batch.tries < batch.groups:
        yield f"batch.max_groups_tried={batch.tries} can never fill batch.groups={batch.groups}. Raise it, or use null."
    if batch.revisit_flat < 1 and batch.keeps_flat_groups:
        fix = "batch.filter=score" if batch.filter == "none" else "batch.min_std=0.001"
        yield f"batch.revisit_flat needs a filter that drops flat groups. Set {fix}, or batch.revisit_flat=1."
    if overlong and overlong.buffer_tokens > limit:
        yield (
            f"reward.overlong.buffer_tokens={overlong.buffer_tokens} is more than sampling.max_new_tokens={limit}. "
            f"Set it to {limit} or less; a fifth, {usual_buffer(limit)}, is usual."
        )


def _value_faults(config: Config) -> Iterator[str]:
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", config.model.device):
        yield f"model.device must be auto, cpu, cuda or cuda:N (such as cuda:0), but is {config.model.device!r}."
    if config.model.lora and not (config.model.lora.targets and all(config.model.lora.targets)):
        yield "model.lora.targets needs the names of layers, such as [q_proj, v_proj], or all-linear."
    arguments = [f"algorithm.loss_args.{name}" for name in config.algorithm.loss_args]
    arguments += [f"environment.reset_args.{name}" for name in config.environment.reset_args]
    for index, function in enumerate(config.reward.functions):
        key = f"reward.functions.{index}"
        arguments += [f"{key}.args.{name}" for name in function.args]
        if function.range and function.range[0] == function.range[1]:
            yield f"{key}.range is [worst, best], so its two values must differ, as in [0, 1]."
        elif function.range and function.range[0] > function.range[1] and function.weight >= 0 and not function.monitor:
            yield f"{key}.range is [worst, best]. Swap its values or, if lower is better, make the weight negative."
    for key in filter(_SECRET.search, arguments):
        yield (
            f"{key} would be written to the run folder. Read it from an environment variable in the function; judge "
            "takes that variable's name as api_key_env."
        )
    for key, value in dotted(config).items():
        if isinstance(value, str) and not value.strip() and key != "data.system_prompt":
            yield f"{key} is blank. Give it a value, or leave it out."


def _agent_faults(config: Config) -> Iterator[str]:
    environment = config.environment
    if not environment.has_agent:
        return
    key = "environment.command" if environment.agent is None else "environment.agent"
    if environment.agent is not None and environment.command is not None:
        yield "environment.agent and environment.command each name an agent. Keep one: set environment.command=null."
    if environment.command == []:
        yield "environment.command is empty. Give a program and its arguments, or environment.command=null."
    for other in (name for name in ("tools", "factory", "openenv", "mcp") if getattr(environment, name)):
        yield (
            f"{key} runs its own loop and calls its own tools, so environment.{other} would have no effect. Use it "
            f"from the agent's code, and set environment.{other}=null."
        )
    if config.has_teacher and config.teacher.prompt_template is not None:
        yield (
            f"{key} writes its own prompts, so the teacher cannot be shown others. Set teacher.prompt_template=null."
        )


def _cluster_faults(config: Config) -> Iterator[str]:
    cluster, uses_vllm = config.cluster, config.sampling.engine == "vllm"
    if cluster.engine == "local":
        local = {"cluster.address": "null", "cluster.learners": 1, "cluster.samplers": 1, "cluster.colocate": "false"}
        for key in sorted(user_set_keys(config) & local.keys()):
            yield f"{key} has no effect in one process. Set cluster.engine=ray, or {key}={local[key]}."
        return
    address = cluster.address or "auto"
    if address != "auto" and not (re.fullmatch(rf"{_HOST}:[0-9]+", address) and _is_url(f"http://{address}")):
        yield "cluster.address must be auto, or the host:port that `ray start --head` printed, with no ray:// in front."
    if config.model.device.startswith("cuda:"):
        yield "Ray gives each actor its own GPU. Set model.device=cuda, and choose the GPUs with CUDA_VISIBLE_DEVICES."
    if uses_vllm and not config.sampling.urls:
        yield (
            "rollwise starts a vLLM server only in one process. With cluster.engine=ray, start your own and give "
            f"its address, as sampling.urls={_URL}."
        )
    if uses_vllm and cluster.samplers > 1:
        yield "cluster.samplers counts native samplers. Set cluster.samplers=1, and list vLLM servers in sampling.urls."
    if uses_vllm and cluster.colocate:
        yield "vLLM's servers have their own devices. Set cluster.colocate=false, or sampling.engine=native."
    elif cluster.colocate and config.run.max_staleness:
        yield "Colocated samplers cannot run ahead of the learners. Set run.max_staleness=0, or cluster.colocate=false."


def _server_faults(config: Config) -> Iterator[str]:
    sampling = config.sampling
    if config.teacher.url is not None:
        yield from _url_faults("teacher.url", config.teacher.url, "VLLM_API_KEY")
    if sampling.engine != "vllm" and sampling.urls:
        yield "sampling.urls has no effect with the native sampler. Set sampling.engine=vllm, or sampling.urls=null."
    servers = [url.rstrip("/").lower() for url in sampling.urls]
    for index, url in enumerate(sampling.urls):
        if faults := list(_url_faults(f"sampling.urls.{index}", url, "VLLM_API_KEY", ", or a list in brackets")):
            yield from faults
        elif servers[index] in servers[:index]:
            yield f"sampling.urls has {url} twice. Keep one."


def _env_faults(config: Config) -> Iterator[str]:
    environment = config.environment
    if environment.openenv is not None and environment.factory is not None:
        yield "environment.openenv and environment.factory each name an environment. Keep one."
    if environment.reset_args and environment.openenv is None:
        yield "environment.reset_args needs environment.openenv. A factory's reset gets the row's columns."
    elif "seed" in environment.reset_args:
        yield (
            "environment.reset_args.seed would start every episode, held-out ones too, from the same state. Remove it, "
            "and each row gets a seed of its own, or give the data a column seed."
        )
    if environment.openenv:
        yield from _url_faults("environment.openenv", environment.openenv, "OPENENV_API_KEY")
    for index, address in enumerate(environment.mcp):
        key = f"environment.mcp.{index}"
        if re.match(r"\w+://", address):
            yield from _url_faults(key, address, "MCP_API_KEY")
        elif not address.strip():
            yield f"{key} is blank. Give a URL or a command line."
        elif _SECRET_IN_COMMAND.search(address):
            yield (
                f"{key} has a URL with a password or a query, which would be written to the run folder. Put the URL "
                """in a variable, as in sh -c 'server "$URL"'."""
            )


def _url_faults(key: str, url: str, key_variable: str, alternative: str = "") -> Iterator[str]:
    if re.search(r"[@?#]", url):  # not shown, as it may hold a secret
        yield (
            f"{key} has a user, a password or a query, which would be written to the run folder. Give the address "
            f"alone, such as {_URL}, and a key in the variable {key_variable}."
        )
    elif not _is_url(url):
        yield f"{key} must be an address such as {_URL}{alternative}, but is {short_repr(url)}."


def _is_url(url: str) -> bool:
    try:
        return bool(re.fullmatch(rf"(?i)https?://{_HOST}(:[0-9]+)?(/[\w.~%/-]*)?", url)) and urlsplit(url).port != 0
    except ValueError:  # a port out of range, or brackets that hold no IPv6 address
        return False


def _notices(config: Config) -> Iterator[str]:
    own, batch, optimizer = user_set_keys(config), config.batch, config.optimizer
    if (batch.filter == "none" or batch.filter_is_plugin) and "batch.min_std" in own:
        yield f"batch.min_std has no effect with batch.filter={batch.filter}."
    if "environment.isolate" in own and config.environment.agent is None:
        yield "environment.isolate has no effect without environment.agent."
    if not (config.environment.has_tools or config.environment.has_instances or config.environment.has_agent):
        for key in sorted(own & {"environment.max_turns", "environment.timeout_s", "environment.max_concurrent"}):
            yield f"{key} has no effect without environment.tools, environment.factory, a server or an agent."
    if config.sampling.engine != "vllm":
        for key in sorted(own & {"sampling.weights_dir", *(() if config.teacher.url else ["sampling.timeout_s"])}):
            yield f"{key} has no effect without sampling.engine=vllm."
    if optimizer.lr == 0:
        yield "optimizer.lr is 0, so the model will not change."
    if optimizer.warmup_steps > config.run.steps:
        yield f"optimizer.warmup_steps is over run.steps={config.run.steps}, so the rate never reaches optimizer.lr."
    if config.eval.temperature == 0 and config.eval.samples > 1:
        yield "eval.temperature is 0, so all eval.samples answers to a prompt will be the same. One is enough."
    if any("\\n" in stop for stop in config.sampling.stop):
        yield """sampling.stop holds a backslash and an n. For a new line, write 'sampling.stop=["\\n"]'."""
