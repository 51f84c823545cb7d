"""`rollwise serve`, against plain transformers and peft."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
import torch
from transformers import AutoTokenizer
from typer.testing import CliRunner

from rollwise.cli.main import app
from rollwise.errors import InputError
from rollwise.kernels.stochastic_rounding import stochastic_round
from rollwise.rollout.serving import ServingBackend
from rollwise.trainer import server_run
from rollwise.trainer.export import export_checkpoint
from tests.loopback import loopback_only
from tests.runs import before_each_call, train
from tests.tiny import TEMPLATE, assert_close, plain_model

CHAT = [{"role": "user", "content": "12?"}]
REQUEST = {"messages": CHAT, "max_tokens": 12, "temperature": 0, "return_token_ids": True}


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv("ROLLWISE_API_KEY", raising=False)


@pytest.fixture(scope="module", params=["full", "lora"])
def run(request, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    (template := folder / "template.jinja").write_text(TEMPLATE.replace("a:", "a: 7"))
    settings = {"data.chat_template": str(template), "data.chat_template_args": {"enable_thinking": False}}
    settings |= {"sampling.temperature": 0.7, "sampling.max_new_tokens": 5, "sampling.truncated": "keep"}
    settings |= {"run.checkpoint_every": 1, "optimizer.lr": 0.02, "model.lora": request.param == "lora"}
    train(tiny, folder / "run", settings)
    return folder / "run"


def invoke(*words):
    return CliRunner().invoke(app, ["serve", *map(str, words)], catch_exceptions=False)


def responses_of(*words, requests=(REQUEST,), while_serving=lambda backend: None):
    """Runs the command in this process, posts the requests, and stops it as Ctrl-C does."""
    urls, asked = [], []

    def post_all():
        try:
            return [httpx.post(f"{urls[0]}/chat/completions", json=each, timeout=60).json() for each in requests]
        finally:
            os.kill(os.getpid(), signal.SIGINT)

    def begin(backend, _):
        while_serving(backend)
        asked.append(pool.submit(post_all))

    with loopback_only(), ThreadPoolExecutor() as pool, pytest.MonkeyPatch.context() as patch:
        before_each_call(patch, server_run.Endpoint, "__enter__", lambda endpoint: urls.append(endpoint.base_url))
        before_each_call(patch, ServingBackend, "serve_forever", begin)
        result = invoke(*words, "--port", 0)
    assert result.exit_code == 0 and urls[0] in result.stdout
    return asked[0].result()


def prompt_of(folder, **arguments):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, **arguments)["input_ids"]


def assert_greedy(response, model, prompt):
    expected = model.generate(input_ids=torch.tensor([prompt]), max_new_tokens=12, do_sample=False)[0].tolist()
    assert (response["prompt_token_ids"], response["choices"][0]["token_ids"]) == (prompt, expected[len(prompt) :])


def assert_sampled_from(response, model, temperature):
    prompt, (choice,) = response["prompt_token_ids"], response["choices"]
    tokens = choice["token_ids"]
    logits = model(input_ids=torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].detach() / temperature
    expected = logits.log_softmax(-1)[range(len(tokens)), tokens]
    assert_close([each["logprob"] for each in choice["logprobs"]["content"]], expected)


WITH_DEFAULTS = {"messages": CHAT, "seed": 0, "logprobs": True, "return_token_ids": True}


@pytest.mark.parametrize("how", ["run", "step", "checkpoint", "unfinished"])
def test_a_run_is_served_with_its_own_weights_template_and_sampling_settings(run, tmp_path, how):
    words, expected = [run], run / "model"
    if how in ("step", "checkpoint"):
        words = [run, "--step", 1] if how == "step" else [run / "checkpoints" / "step-1"]
        export_checkpoint(run, expected := tmp_path / "exported", 1)
    elif how == "unfinished":
        words = [shutil.copytree(run, tmp_path / "run", ignore=shutil.ignore_patterns("model", "adapter"))]
    greedy, sampled = responses_of(*words, requests=[REQUEST, WITH_DEFAULTS])
    assert_greedy(greedy, plain_model(expected), prompt_of(run / "model", enable_thinking=False))
    assert_sampled_from(sampled, plain_model(expected), temperature=0.7)
    assert len(sampled["choices"][0]["token_ids"]) <= 5


def test_a_later_call_finds_its_prompt_in_the_cache(tiny):
    backends = []
    first, second = responses_of(tiny, requests=[REQUEST] * 2, while_serving=backends.append)
    assert first["choices"] == second["choices"]
    assert backends[0]._sampler.prefilled_tokens == len(first["prompt_token_ids"]) + 1  # the last gives the logits


def test_a_finished_run_needs_only_its_own_folder(run, tmp_path):
    moved = shutil.copytree(run, tmp_path / "moved", ignore=shutil.ignore_patterns("checkpoints"))
    text = (moved / "config.yaml").read_text()
    (moved / "config.yaml").write_text(text.replace(str(run.parent.parent), str(tmp_path / "gone")))
    (response,) = responses_of(moved, "sampling.temperature=2", requests=[WITH_DEFAULTS])
    assert_sampled_from(response, plain_model(run / "model"), temperature=2)


def test_an_adapter_equals_peft_and_is_not_rounded_away_in_bfloat16(model_of, tmp_path):
    from peft import LoraConfig, get_peft_model

    wide = model_of("llama", intermediate_size=2048)  # enough weights to average the rounding over
    plain_model(wide).bfloat16().save_pretrained(base := shutil.copytree(wide, tmp_path / "base"))
    torch.manual_seed(0)
    lora = LoraConfig(target_modules=["q_proj", "v_proj", "up_proj"], init_lora_weights=False)
    model = get_peft_model(plain_model(base).float(), lora)
    model.save_pretrained(tmp_path / "adapter")
    greedy, sampled = responses_of(tmp_path / "adapter", "model.dtype=float32", requests=[REQUEST, WITH_DEFAULTS])
    assert_greedy(greedy, model, prompt_of(base))
    assert_sampled_from(sampled, model, temperature=1)

    for name, weight in model.named_parameters():
        weight.data *= 3e-4 if "lora_B" in name else 1  # most of its changes are now below bfloat16's spacing
    model.save_pretrained(tmp_path / "small")
    before, after, loaded = plain_model(base).float(), model.merge_and_unload(), []
    with pytest.MonkeyPatch.context() as patch:
        before_each_call(patch, server_run, "choose_path", loaded.append)
        responses_of(tmp_path / "small", "model.dtype=bfloat16")
    start, exact, served = (torch.nn.utils.parameters_to_vector(m.parameters()) for m in (before, after, *loaded))
    change = exact - start
    kept, kept_by_nearest = (
        ((each - start) @ change / (change @ change)).item() for each in (served, exact.bfloat16())
    )
    assert kept_by_nearest < 0.5 and kept == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("step", [[], ["--step", 2]])
def test_a_run_is_served_in_bfloat16_with_stochastically_rounded_weights(run, monkeypatch, step):
    loaded = []
    before_each_call(monkeypatch, server_run, "choose_path", loaded.append)
    responses_of(run, "model.dtype=bfloat16", *step, requests=())
    for name, weight in plain_model(run / "model").named_parameters():
        assert loaded[0].get_parameter(name).equal(stochastic_round(weight, torch.bfloat16))


def test_the_loaded_weights_are_freed_once_the_sampler_has_its_own(run, monkeypatch):
    loaded, alive = [], []
    before_each_call(monkeypatch, server_run, "choose_path", lambda m: loaded.extend(map(weakref.ref, m.parameters())))
    responses_of(run, "--step", 2, while_serving=lambda _: alive.extend(ref() is not None for ref in loaded))
    assert alive and not any(alive)


def test_bad_input_is_refused_before_any_weights_load(run, tiny, monkeypatch):
    monkeypatch.setattr("rollwise.models.loading.load_weights", lambda *_: pytest.fail("weights were loaded"))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        cases = [
            ([tiny, "--port", taken.getsockname()[1]], "in use.*--port"),
            ([tiny, "--step", 1], "not a run's folder"),
            ([run, "--step", 9], "no checkpoint at step 9"),
            ([run, "--step", 1, "model.overrides.rms_norm_eps=1"], "does not fit model.overrides"),
            ([run, "optimizer.lr=1"], "optimizer.lr has no effect"),
            ([run, "sampling.temprature=1"], "sampling.temperature"),
            ([run / "gone"], "there is no folder"),
        ]
        for words, message in cases:
            with pytest.raises(InputError, match=message):
                invoke("--port", 0, *words)

    monkeypatch.setattr("rollwise.rollout.endpoint.server.listen", lambda *_: pytest.fail("it listened"))
    with pytest.raises(InputError, match=r"other machines.*ROLLWISE_API_KEY"):
        invoke(tiny, "--host", "0.0.0.0")
    monkeypatch.setenv("ROLLWISE_API_KEY", "clé")
    with pytest.raises(InputError, match="ASCII"):
        invoke(tiny)


def test_the_real_command_checks_its_key_and_ends_on_sigterm(tiny):
    from openai import AuthenticationError, BadRequestError, OpenAI

    command = [sys.executable, "-m", "rollwise", "serve", tiny, "--port", "0", "model.dtype=float32"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with loopback_only(), subprocess.Popen(command, env=os.environ | {"ROLLWISE_API_KEY": "s3cret"}, **pipes) as server:
        try:
            url = re.search(r"http://\S+", line := server.stdout.readline())[0]
            assert [each.laddr.ip for each in psutil.Process(server.pid).net_connections()] == ["127.0.0.1"]
            with OpenAI(base_url=url, api_key="s3cret") as client:
                response = client.chat.completions.create(model="m", messages=CHAT, extra_body=REQUEST)
                with pytest.raises(AuthenticationError):
                    client.with_options(api_key="other").models.list()
                with pytest.raises(BadRequestError, match="maximum context length is 512"):
                    client.responses.create(model="m", input="1" * 600)
                server.terminate()  # with a connection still open
                output = line + "".join(server.communicate(timeout=60))
        finally:
            server.kill()
    assert_greedy(response.model_dump(), plain_model(tiny), prompt_of(tiny))
    assert server.returncode == 0 and "s3cret" not in output and "Traceback" not in output
