import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from rollwise.config import loading
from rollwise.config.keys import FIELDS, OTHER_NAMES, dotted
from rollwise.config.loading import load
from rollwise.config.schema import Config
from rollwise.config.yaml_text import write_yaml
from rollwise.errors import InputError


@pytest.fixture
def file(tmp_path):
    def write(content):
        path = tmp_path / "settings.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


def test_nothing_gives_the_defaults():
    loaded = load()
    assert (loaded.config, loaded.notices, loaded.blockers) == (Config(), [], [])


def test_order_is_defaults_preset_file_overrides(file):
    path = file("algorithm: {preset: grpo, clip_low: 0.1, clip_high: 0.3}")
    algorithm = load(path, ["algorithm.clip_high=0.4"]).config.algorithm
    assert (algorithm.correction_max, algorithm.kl_coef, algorithm.clip_low, algorithm.clip_high) == (2, 0.04, 0.1, 0.4)


@pytest.mark.parametrize(
    ("override", "key", "value"),
    [
        ("optimizer.lr=1e-5", "optimizer.lr", 0.00001),
        ("run.steps=1e3", "run.steps", 1000),
        ("run.steps=010", "run.steps", 10),
        ("run.seed=18446744073709551615", "run.seed", 2**64 - 1),
        ("run.dir=007", "run.dir", "007"),
        ("model.revision=1.10", "model.revision", "1.10"),
        ("batch.filter=none", "batch.filter", "none"),
        ("algorithm.correction=none", "algorithm.correction", "none"),
        ("sampling.stop=[no, 1.0, null]", "sampling.stop", ["no", "1.0", "null"]),
        ("sampling.stop=Q: {", "sampling.stop", ["Q: {"]),
        ('sampling.stop=["\\n"]', "sampling.stop", ["\n"]),
        ("data.prompt_template=Q: {prompt} # a=b", "data.prompt_template", "Q: {prompt} # a=b"),
        ("data.prompt_template={prompt}", "data.prompt_template", "{prompt}"),
        ("data.train=a: b.csv", "data.train", [{"source": "a: b.csv", "weight": None, "name": None}]),
        ("data.eval={source: 1, name: 02}", "data.eval", [{"source": "1", "weight": None, "name": "02"}]),
        ("optimizer.max_grad_norm=null", "optimizer.max_grad_norm", None),
        ("optimizer.betas=[0.8, 0.9]", "optimizer.betas", [0.8, 0.9]),
        ("reward.isolate=no", "reward.isolate", False),
        ("run.trackers=wandb", "run.trackers", ["wandb"]),
        ("model.lora=true", "model.lora.rank", 16),
        ("model.lora.rank=8", "model.lora.rank", 8),
        ("model.lora.targets=q_proj", "model.lora.targets", ["q_proj"]),
        ("model.lora.targets=all-linear", "model.lora.targets", "all-linear"),
        ("model.overrides.rope.theta=1e6", "model.overrides", {"rope": {"theta": 1e6}}),
        (
            "data.chat_template_args={a: false, b: 007, c: 'no'}",
            "data.chat_template_args",
            {"a": False, "b": "007", "c": "no"},
        ),
    ],
)
def test_an_override_has_its_settings_type(override, key, value):
    assert dotted(load(None, [override]).config)[key] == value


def test_a_file_keeps_text_as_typed(file):
    config = load(file("run: {dir: 007}\nsampling:\n  stop: [no, 1:30]\noptimizer.lr: 1e-5\neval:\n")).config
    assert (config.run.dir, config.sampling.stop, config.optimizer.lr) == ("007", ["no", "1:30"], 1e-5)


def test_dicts_take_dotted_keys_paths_and_shorthands(tmp_path):
    source = {"data.train": [tmp_path, {"source": "b", "name": "x"}], "reward": {"functions": ["exact", {"name": "f"}]}}
    config = load(source, {"model": {"lora.rank": 4}, "model.lora.alpha": 8}).config
    assert [entry.source for entry in config.data.train] == [str(tmp_path), "b"]
    assert [function.name for function in config.reward.functions] == ["exact", "f"]
    assert (config.model.lora.rank, config.model.lora.alpha) == (4, 8)


def test_mappings_merge_and_null_clears():
    source = {"model": {"overrides": {"a": 1}, "lora": {"rank": 2}}, "sampling.stop": "x", "run.dir": "d"}
    merged = load(source, ["model.overrides.b=2", "model.lora=true"]).config.model
    assert (merged.overrides, merged.lora.rank) == ({"a": 1, "b": 2}, 2)
    cleared = [f"{key}=null" for key in ("model.overrides", "model.lora", "sampling.stop", "run.dir")]
    assert load(source, cleared).config == Config()
    assert source["model"]["overrides"] == {"a": 1}


@pytest.mark.parametrize("switch", ["reward.overlong=true", "reward.overlong.penalty=2", "algorithm.preset=dapo"])
@pytest.mark.parametrize(("limit", "buffer"), [(100, 20), (3, 1)])
def test_the_buffer_is_a_fifth_of_the_final_limit(switch, limit, buffer):
    config = load({"sampling.max_new_tokens": 5000}, [switch, f"sampling.max_new_tokens={limit}"]).config
    assert config.reward.overlong.buffer_tokens == buffer


@pytest.mark.parametrize(
    ("source", "named", "closest"),
    [
        ({"learning_rat": 1e-5}, "learning_rat", "optimizer.lr"),
        ({"optimizer": {"learning_rate": 1e-5}}, "optimizer.learning_rate", "optimizer.lr"),
        ({"lr": 1e-5}, "lr", "optimizer.lr"),
        ({"optimiser": {"lr": 1e-5}}, "optimiser.lr", "optimizer.lr"),
        ({"batch": {"group_size": 4}}, "batch.group_size", "sampling.group_size"),
        ({"eval": {"temprature": 1}}, "eval.temprature", "eval.temperature"),
        ({"model": {"lora": {"rnak": 1}}}, "model.lora.rnak", "model.lora.rank"),
        ({"algorithm": {"beta": 0.1}}, "algorithm.beta", "algorithm.kl_coef"),
        ({"data": {"train": [{"source": "a", "wieght": 1}]}}, "data.train.0.wieght", "weight"),
    ],
)
def test_an_unknown_key_names_the_closest(source, named, closest):
    with pytest.raises(InputError, match=f"'{named}' is not a setting. The closest is {closest};"):
        load(source)


def test_only_real_settings_are_suggested():
    assert set(OTHER_NAMES.values()) <= FIELDS.keys()


def test_group_size_does_not_depend_on_memory_settings():
    assert load({"sampling.group_size": 8, "batch.groups": 7, "batch.minibatches": 3}).config.batch.minibatches == 3
    with pytest.raises(InputError, match="sized for the machine"):
        load({"batch.micro_batch_size": 3})


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("run.steps=true", "run.steps must be a whole number"),
        ("run.steps=2.5", "whole number"),
        ("run.steps=0", "run.steps must be greater than or equal to 1, but is 0"),
        ("run.steps=null", "whole number, but is null"),
        ("optimizer.lr=nan", "must be a number"),
        ("optimizer.lr=0,5", "with a point"),
        ("optimizer.betas=0.9", "list of 2 values"),
        ("batch.filter=null", "must be text"),
        ("algorithm.preset=ppo", "one of grpo, dapo"),
        ("model=gpt2", "Set one of model.name"),
        ("run.dir=", "has no value"),
        ("run.steps", "not key=value"),
        ("sampling.stop=[a", "brackets"),
        ("reward.functions.0.weight=2", "give all of it"),
        ("reward.functions={weight: 2}", "has no name"),
        ("data.chat_template_args.enable_thinking=no", "Write true or false"),
    ],
)
def test_a_bad_override_is_explained(override, message):
    with pytest.raises(InputError, match=message):
        load(None, [override])


def test_python_booleans_and_numbers_are_not_each_other():
    for wrong in ({"optimizer.lr": True}, {"run.seed": False}, {"reward.isolate": 1}):
        with pytest.raises(InputError, match=next(iter(wrong))):
            load(wrong)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("run:\n  steps: 1\n  steps: 2\n", "line 3: 'steps' was already given on line 2"),
        ("run: {steps: 1}\nrun.steps: 2\n", "run.steps is given twice"),
        ("run:\n\tsteps: 1\neval:\n  samples: 2\n", "line 2.*spaces"),
        ("\n```yaml\nrun: {}\nrun: {}\n```\n", "line 4: 'run' was already given on line 3"),
        ("run: {steps: 1}\n---\nrun: {seed: 1}\n", "second document"),
        ("run: !!python/object:os.getcwd {}\n", "tag"),
        ("run: &a {steps: *a}\n", "refers to itself"),
        ("data:\n  prompt_template: {prompt}\n", "Put it in quotes"),
        ("# nothing\n", "is empty"),
        ("- a\n", "does not hold settings"),
        (b"run:\n  dir: caf\xe9\n", "line 2: this is not UTF-8"),
        ("actor_rollout_ref: {}\n", "from-verl"),
        pytest.param("#" * 1_000_001, "too large", id="huge"),
    ],
)
def test_a_bad_file_is_explained(file, content, message):
    with pytest.raises(InputError, match=f"settings.yaml.*{message}"):
        load(file(content))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_from_windows_with_anchors(file, encoding):
    text = "---\r\neval: &shared {temperature: 0.5}\r\nsampling:\r\n  <<: *shared\r\nrun: {dir: café}\r\n---\r\n"
    config = load(file(text.encode(encoding))).config
    assert (config.sampling.temperature, config.run.dir) == (0.5, "café")


@pytest.mark.parametrize(
    "text",
    [
        "```yaml\r\nrun:\r\n  dir: a\xa0b\r\n```\r\n",
        "run:\n\tdir: a\xa0b\n",
        "run:\n\xa0\xa0dir:\xa0a\xa0b\n",
    ],
)
def test_pasted_layout_is_read_and_values_are_untouched(file, text):
    assert load(file(text)).config.run.dir == "a\xa0b"


def test_block_text_keeps_its_white_space(file):
    config = load(file("data:\n  system_prompt: |\n    Note:\xa0a\n    \tb\n")).config
    assert config.data.system_prompt == "Note:\xa0a\n\tb\n"


def test_a_recipe_is_found_by_name_even_beside_a_folder_of_that_name(tmp_path, monkeypatch):
    (tmp_path / "recipes").mkdir()
    (tmp_path / "recipes" / "tiny.yaml").write_text("run: {steps: 7}")
    (tmp_path / "tiny").mkdir()
    monkeypatch.setattr(loading, "RECIPES", tmp_path / "recipes")
    monkeypatch.chdir(tmp_path)
    assert load("tiny").config.run.steps == 7
    with pytest.raises(InputError, match=r"neither a file nor a built-in recipe \(tiny\)"):
        load("tin")


def test_a_repeated_override_is_reported():
    loaded = load(None, ["run.steps=1", "run.steps=2"])
    assert (loaded.config.run.steps, loaded.notices) == (
        2,
        ["run.steps is given more than once; the last value counts."],
    )


@pytest.mark.parametrize("text", ["1e-5", "007", "null", "no", "~", "a: b\n# c", "\x1b[31m", " é "])
def test_printed_settings_load_again(file, text):
    config = load({"run.dir": text, "sampling.stop": text, "model.overrides": {"x": text}, "model.lora": True}).config
    assert load(file(write_yaml(config.model_dump(mode="json")))).config == config


def test_a_run_folders_file_loads_without_its_header(file):
    config = load({"algorithm.preset": "dapo", "data.train": "a.csv"}).config
    assert load(file(yaml.safe_dump({"rollwise": {"format": 1}, **config.model_dump(mode="json")}))).config == config


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(list(FIELDS)), st.text("01.e-[]{}:,'\"&*! nul\n\\é", max_size=8))
def test_any_override_is_refused_or_gives_settings_that_load_again(key, text):
    try:
        config = load(None, [f"{key}={text}"]).config
    except InputError as error:
        assert key in str(error)
    else:
        assert load(config.model_dump(mode="json")).config == config
