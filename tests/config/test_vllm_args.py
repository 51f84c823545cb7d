import pytest

from rollwise.config.loading import load
from rollwise.config.vllm_args import gpus_wanted
from rollwise.errors import InputError
from tests.config.refusals import assert_refused


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--host,0.0.0.0", "loopback"),
        ("--hos=0.0.0.0", "loopback"),
        ("--logprobs_mode=raw_logprobs", "exact log-probs"),
        ("--hf-overrides.rope_theta=1", "model.overrides"),
        ("--no-enable-lora", "model.lora"),
        ("--dtype=half", "model.dtype"),
        ("-q,fp8", "other weights"),
        ("--config,flags.yaml", "cannot be checked"),
        ("--distributed-executor-backend=ray", "mp or uni"),
        ("-tp=0", "number of GPUs"),
        ("--tensor-parallel-size", "number of GPUs"),
        ("--max-num-seqs 64", "one flag in each item"),
        ("enforce-eager", "one flag in each item"),
        ("--api-key=hunter2", "private"),
        ("--hf-token,hunter2", "HF_TOKEN"),
    ],
)
def test_a_flag_that_would_break_the_run_is_refused(flags, message):
    with pytest.raises(InputError, match=f"sampling.vllm_args.*{message}") as error:
        load(None, ["sampling.engine=vllm", f"sampling.vllm_args=[{flags}]"])
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(
    ("others", "fix"),
    [("", "sampling.engine=vllm"), ("sampling.engine=vllm sampling.urls=http://a:1", "sampling.vllm_args=null")],
)
def test_flags_are_refused_where_rollwise_starts_no_server(others, fix):
    assert_refused(load, f"{others} sampling.vllm_args=--enforce-eager", fix)


def test_flags_for_speed_and_memory_are_accepted():
    flags = ["--max-model-len", "-1", "-O3", "-tp", "2", "--data_parallel_size=3", "--model-impl=transformers"]
    flags += ["--no-enforce-eager", "-cc.mode=0", "--compilation-config", '{"mode": 0}', "--tokenizer-mode=hf"]
    loaded = load(None, {"sampling.engine": "vllm", "sampling.vllm_args": flags})
    assert gpus_wanted(loaded.config.sampling.vllm_args) == 6 and loaded.notices == []
