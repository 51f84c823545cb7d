import pytest

from rollwise.config.checks import require_model_and_data, require_trainable
from rollwise.config.loading import load
from rollwise.errors import InputError
from tests.config.refusals import assert_refused

VLLM = "sampling.engine=vllm sampling.urls=http://a:1"
BAD_URLS = ["a:8000", "ftp://a", "http://", "http://a:x", "http://a:99999", "http://a,http://b", "[http://a,http://A/]"]


@pytest.mark.parametrize(
    ("overrides", "fix"),
    [
        ("reward.overlong.buffer_tokens=64 sampling.max_new_tokens=32", None),
        ("batch.minibatches=9", "batch.groups=9"),
        ("batch.max_groups_tried=7", None),
        ("model.device=gpu", None),
        ("model.lora.targets=[]", None),
        ("batch.filter=none batch.revisit_flat=0.1", "batch.filter=score"),
        ("batch.min_std=0 batch.revisit_flat=0.1", "batch.min_std=0.001"),
        ("batch.revisit_flat=0", None),
        ("cluster.learners=2", "cluster.engine=ray"),
        ("cluster.samplers=2", "cluster.samplers=1"),
        ("cluster.colocate=true", "cluster.colocate=false"),
        ("cluster.address=auto", "cluster.address=null"),
        ("cluster.engine=ray cluster.address=ray://head:10001", None),
        ("cluster.engine=ray cluster.address=head", None),
        ("cluster.engine=ray cluster.address=head:70000", None),
        ("cluster.engine=ray model.device=cuda:1", "model.device=cuda"),
        ("cluster.engine=ray cluster.colocate=true run.max_staleness=1", "run.max_staleness=0"),
        ("environment.agent=a.py:f environment.command=run", "environment.command=null"),
        ("environment.command=[]", "environment.command=null"),
        ("environment.agent=a.py:f environment.tools=a.py:g", "environment.tools=null"),
        ("environment.command=run environment.factory=a.py:G", "environment.factory=null"),
        ("environment.command=run environment.mcp=server", "environment.mcp=null"),
        ("environment.agent=a.py:f teacher.name=self teacher.prompt_template={prompt}", "teacher.prompt_template=null"),
        ("sampling.engine=vllm cluster.engine=ray", "sampling.urls=http://127.0.0.1:8000"),
        ("sampling.urls=http://a:1", "sampling.engine=vllm"),
        (f"{VLLM} cluster.engine=ray cluster.samplers=2", "cluster.samplers=1"),
        (f"{VLLM} cluster.engine=ray cluster.colocate=true", "cluster.colocate=false"),
        *((f"sampling.engine=vllm sampling.urls={urls}", None) for urls in BAD_URLS),
    ],
)
def test_an_impossible_mix_is_refused_and_the_suggested_fix_works(overrides, fix):
    assert_refused(load, overrides, fix)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("batch.filter=none batch.min_std=0.1", "batch.min_std has no effect"),
        ("sampling.timeout_s=5", "without sampling.engine=vllm"),
        ("sampling.weights_dir=w", "without sampling.engine=vllm"),
        ("environment.command=run environment.isolate=false environment.max_turns=3", "without environment.agent"),
        ("optimizer.lr=0", "will not change"),
        ("optimizer.warmup_steps=101", "never reaches"),
        ("eval.temperature=0 eval.samples=2", "will be the same"),
        ("sampling.stop=\\n", "new line"),
    ],
)
def test_a_harmless_oddity_is_a_notice(overrides, words):
    [notice] = load(None, overrides.split()).notices
    assert words in notice


@pytest.mark.parametrize(
    ("override", "reason"),
    [
        ("sampling.group_size=1", "comparing it with others"),
        ("sampling.top_k=1", "the same"),
        ("data.train=null", "No data"),
    ],
)
def test_what_only_training_needs(override, reason):
    ready = {"model.name": "m", "data": {"train": "a.csv", "eval": "b.csv"}}
    require_trainable(load(ready).config)
    config = load(ready, [override]).config
    require_model_and_data(config)
    with pytest.raises(InputError, match=reason):
        require_trainable(config)


@pytest.mark.parametrize("require", [require_trainable, require_model_and_data])
def test_a_missing_model_and_data_are_named_together(require):
    with pytest.raises(InputError, match=r"(?s)model\.name=.*data\.train="):
        require(load().config)


@pytest.mark.parametrize(
    "overrides",
    [
        "cluster.engine=ray cluster.address=10.0.0.2:6379 cluster.learners=8 cluster.samplers=8 cluster.colocate=true",
        "cluster.engine=ray cluster.address=[::1]:6379 model.device=cuda run.max_staleness=2",
        'sampling.engine=vllm sampling.urls=[http://127.0.0.1:8000,https://gpu-2.lab/vllm/,"http://[::1]:8000"]',
        f"{VLLM} sampling.weights_dir=w sampling.timeout_s=5 cluster.engine=ray cluster.learners=2",
    ],
)
def test_a_layout_that_can_work_passes_without_a_word(overrides):
    assert load(None, overrides.split()).notices == []


@pytest.mark.parametrize("url", ["http://me:hunter2@a:1", "me:hunter2@a", "http://a/?key=hunter2"])
def test_a_url_that_may_hold_a_secret_is_refused_and_not_repeated(url):
    with pytest.raises(InputError, match="password") as error:
        load(None, ["sampling.engine=vllm", f"sampling.urls={url}"])
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(
    ("entry", "fault"),
    [("range: [1, 1]", "must differ"), ("range: [1, 1], weight: -1", "must differ"), ("range: [1, 0]", "Swap")],
)
def test_a_range_needs_a_best_that_the_weight_prefers(entry, fault):
    with pytest.raises(InputError, match=rf"reward\.functions\.1\.range.*{fault}"):
        load(None, [f"reward.functions=[math, {{name: f, {entry}}}]"])
    assert load(None, ["reward.functions={name: f, range: [9, 0], weight: -1}"]).notices == []


@pytest.mark.parametrize("setting", ["reward.functions={name: f, args: %s}", "algorithm.loss_args=%s"])
def test_a_key_among_arguments_is_refused_and_other_text_is_not_shared(setting):
    with pytest.raises(InputError, match=r"args\.my_api_key would be written") as error:
        load(None, [setting % "{my_api_key: hunter2}"])
    shared = load(None, [setting % "{login: hunter2, headers: {key: hunter2}, tau: 0.5}"]).config.without_secrets()
    assert "hunter2" not in f"{error.value} {shared}"
    assert shared["algorithm"]["loss_args"] == ({"tau": 0.5} if "loss_args" in setting else {})


@pytest.mark.parametrize(
    ("written", "command"), [("python a.py -v", "python a.py -v"), ("[python, my a.py, 1]", ["python", "my a.py", "1"])]
)
def test_a_command_is_a_line_or_a_list_and_gives_the_score(written, command):
    for config in (
        load(None, [f"environment.command={written}"]).config,
        load({"environment.command": command}).config,
    ):
        assert config.environment.command == command
        assert [function.name for function in config.reward.functions] == ["environment"]
