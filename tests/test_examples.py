"""Every recipe and example, and the peers' recipes, with a tiny model."""

import json
import re
import runpy
import sqlite3
import sys
from pathlib import Path

import pytest

import rollwise
from rollwise.config.loading import load
from rollwise.learner.reference import Reference
from rollwise.records.reading import open_run
from tests.runs import ROWS, as_arguments, digits, groups_of
from tests.sandbox.marks import needs_bubblewrap
from tests.tiny_vision import save_vision_model

ROOT = Path(__file__).parents[1]
NEMO = ROOT.parent / "shared/configs/nemo-rl/examples"
TWO_STAGES = ["text_to_sql", "word_problems"]


@pytest.fixture
def small(model_of, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.syspath_prepend(ROOT / "examples")
    return {
        "model.name": model_of(max_position_embeddings=2048),
        "model.dtype": "float32",
        "sampling.group_size": 2,
        "sampling.max_new_tokens": 20,
        "batch.groups": 2,
        "eval.max_prompts": 2,
        "run.steps": 2,
        "run.dir": str(tmp_path / "run"),
    }


@pytest.fixture
def rows(tmp_path):
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    return str(tmp_path / "rows.jsonl")


def assert_trained(folder):
    assert [row["groups/trained"] for row in open_run(folder).metrics() if row["step"]] == [2, 2]
    assert all("score" in episode for group in groups_of(folder) for episode in group["episodes"])


# A random model gets nothing right, so nothing would pass the filter.
UNFILTERED = {"batch.filter": "none", "sampling.truncated": "keep"}


@pytest.mark.parametrize(
    "recipe", ["quickstart", "gsm8k", "dapo", "examples/countdown.yaml", "examples/calculator.yaml"]
)
def test_recipe(small, rows, recipe):
    from_hub = not load(recipe).config.data.train[0].source.startswith("builtin:")
    overrides = (
        small | UNFILTERED | {"batch.minibatches": 2} | ({"data.train": rows, "data.eval": rows} if from_hub else {})
    )
    result = rollwise.train(config=recipe, overrides=overrides)
    assert_trained(result.run_dir)
    assert "eval/score" in result.metrics[-1]


def test_the_vision_recipe(small, tmp_path):
    model = {"model.name": save_vision_model(tmp_path / "base")}
    result = rollwise.train(config="vision", overrides=small | UNFILTERED | model)
    assert_trained(result.run_dir)
    assert all(group["thumbnails"] for group in groups_of(result.run_dir))


@needs_bubblewrap
def test_the_gym_recipe(small):
    pytest.importorskip("reasoning_gym")
    result = rollwise.train(config="examples/gym.yaml", overrides=small | UNFILTERED)
    assert_trained(result.run_dir)
    assert "eval/score" in result.metrics[-1]


@pytest.mark.parametrize("script", ["custom_reward.py", "guessing_game.py"])
def test_script(small, monkeypatch, script):
    monkeypatch.setattr(sys, "argv", [script, *as_arguments(small | UNFILTERED)])
    runpy.run_path(str(ROOT / "examples" / script), run_name="__main__")
    assert_trained(small["run.dir"])


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """A folder like the repository's root, in which the two-stage examples have written their data."""
    folder = tmp_path_factory.mktemp("root")
    (folder / "examples").symlink_to(ROOT / "examples")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.syspath_prepend(ROOT / "examples")
        for name in TWO_STAGES:
            runpy.run_path(f"examples/{name}.py", run_name="__main__")
    return folder


def rows_of(folder, name, split):
    return [json.loads(line) for line in (folder / "out" / name / f"{split}.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("name", TWO_STAGES)
def test_a_warm_start_and_then_rl(small, written, monkeypatch, name):
    monkeypatch.chdir(written)
    recipe, warm = f"examples/{name}.yaml", small["run.dir"] + "-sft"
    first = rollwise.train(config=recipe, overrides=small | {"algorithm.preset": "sft", "run.dir": warm})
    assert first.metrics[-1]["eval/loss"] < first.metrics[0]["eval/loss"]
    second = rollwise.train(config=recipe, overrides=small | UNFILTERED | {"model.name": warm})
    assert_trained(second.run_dir)
    assert "eval/score" in second.metrics[-1]


@pytest.mark.parametrize(("name", "column"), [("text_to_sql", "answer"), ("word_problems", "prompt")])
def test_held_out_rows_are_not_trained_on(written, name, column):
    train, held_out = ({row[column] for row in rows_of(written, name, split)} for split in ("train", "eval"))
    assert len(held_out) >= 200 and len(train) > len(held_out) and not train & held_out


def test_the_word_problems_working_follows_the_story(written):
    pattern = load(ROOT / "examples/word_problems.yaml").config.reward.functions[0].args["pattern"]
    for row in rows_of(written, "word_problems", "eval"):
        start, story = re.fullmatch(r"\w+ has (\d+) \w+, (.*)\. How many now\?", row["prompt"]).groups()
        total, lines = int(start), []
        for event in re.split(", | and ", story):
            sign = "+" if re.match("buys|finds|gets|wins|earns|makes|borrows|picks", event) else "-"
            step = f"{total} {sign} {event.split()[-1]}"
            total = eval(step)
            lines.append(f"{event}: {step} = {total}")
        assert row["completion"].splitlines() == [*lines, f"Answer: {total}"] and row["answer"] == str(total)
        assert re.findall(pattern, row["completion"], re.MULTILINE) == [row["answer"]]
        assert not re.search(pattern, row["completion"] + "\nExplanation: 3", re.MULTILINE)


@pytest.mark.parametrize(
    ("reply", "score"),
    [
        ("select count(name) from staff s where 40 < s.age;", 1),
        ("SELECT COUNT(*) FROM staff WHERE age >= 41", 1),
        ("SELECT COUNT(*) FROM staff WHERE age >= 40", 0),
        ("SELECT COUNT(*) FROM staff", 0),
        ("Here is the query: SELECT COUNT(*) FROM staff WHERE age > 40", 0),
        ("SELECT COUNT(*) FROM staff WHERE age > 40; SELECT 1", 0),
        ("", 0),
        ("SELECT '\0'", 0),
    ],
)
def test_a_query_is_scored_by_its_rows(small, reply, score):
    from text_to_sql import same_rows

    assert same_rows([[{"role": "assistant", "content": reply}]], ["SELECT COUNT(*) FROM staff WHERE age > 40"]) == [
        score
    ]


def test_no_trivial_query_is_right(small, written):
    from shop_database import results_of

    for row in rows_of(written, "text_to_sql", "eval"):
        results = results_of(row["answer"])
        assert all(results), "an empty result would be right"
        assert results.count(results[0]) < len(results), "a constant would be right"
        assert results_of(re.sub(r" WHERE \S+ \S+ \S+", "", row["answer"])) != results


@pytest.mark.parametrize(
    ("query", "error"),
    [
        ("DELETE FROM staff", "not authorized"),
        ("ATTACH ':memory:' AS other", "not authorized"),
        ("SELECT COUNT(*) FROM staff a, staff b, staff c, staff d, staff e", "interrupted"),
        ("SELECT zeroblob(100000)", "too big"),
    ],
)
def test_a_query_may_only_read_a_little(small, query, error):
    from shop_database import results_of

    with pytest.raises(sqlite3.Error, match=error):
        results_of(query)


def test_the_dapo_recipe_has_the_papers_sizes():
    config = load("dapo").config
    assert (config.sampling.max_new_tokens, config.reward.overlong.buffer_tokens) == (20480, 4096)
    assert (config.algorithm.clip_low, config.algorithm.clip_high, config.algorithm.kl_coef) == (0.2, 0.28, 0)
    assert rollwise.math_score("So the sum is 30 + 4.\n\nAnswer: 34", "34") == 1


def test_the_examples_rewards_and_tools_are_right(small):
    from calculator import calculator
    from countdown import reaches_target
    from guessing_game import Game

    answers = ["(8 - 2) * 4", "8 * 3", "24", "8 + 2 + 4", "8 ** 2 ** 4", "__import__('os')"]
    scores = reaches_target([f"<answer>{each}</answer>" for each in answers], [[2, 4, 8]] * 6, [24] * 6)
    assert scores == [1, 0, 0, 0, 0, 0]
    assert calculator("(12 + 7) * 3 / -2") == "-28.5"
    (game := Game()).reset(secret=40)
    assert [game.on_message(guess) for guess in ("20", "60", "40")] == [
        "Higher",
        "Lower",
        None,
    ] and game.get_reward() == 1


@pytest.mark.skipif(not NEMO.exists(), reason="NeMo-RL's recipes are not here")
@pytest.mark.parametrize("staleness", [0, 1])
@pytest.mark.parametrize(
    "recipe", ["grpo_nanov3", "grpo-deepscaler-1.5b-8K", "grpo-gspo-deepscaler-1.5b-8K", "dapo-qwen2.5-7b.v2"]
)
def test_nemo_rl_recipes_with_no_kl_train_with_no_reference(small, monkeypatch, recipe, staleness):
    monkeypatch.setattr(Reference, "of", lambda policy: pytest.fail("a reference was built"))
    overrides = small | {"sampling.group_size": 6, "run.max_staleness": staleness, "reward.isolate": False}
    waive = ["grpo.seq_logprob_error_threshold"] if "nano" in recipe else []
    file = next(NEMO.rglob(f"{recipe}.yaml"))
    if waive:
        with pytest.raises(rollwise.InputError, match="seq_logprob_error_threshold"):
            rollwise.train(data=ROWS, rewards=digits, config=file, overrides=overrides)
    rows = rollwise.train(data=ROWS, rewards=digits, config=file, overrides=overrides, waive=waive).metrics
    assert rows[-1]["step"] == 2 and rows[-1]["update_norm"] > 0 and "kl/reference" not in rows[-1]


@pytest.fixture
def agent_example(small, tmp_path, monkeypatch):
    """The agent example's globals, after it has written its data in a folder like the repository's root."""
    pytest.importorskip("openai")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    return runpy.run_path("examples/agent.py", run_name="__main__")


def test_the_agent_is_warmed_up_and_then_trained(small, agent_example):
    warm = {name: small[name] for name in ("model.name", "model.dtype", "batch.groups", "run.steps")}
    rollwise.train(config="examples/agent_warm_start.yaml", overrides=warm | {"run.dir": "warm"})
    result = rollwise.train(config="examples/agent.yaml", overrides=small | UNFILTERED | {"model.name": "warm"})
    assert_trained(result.run_dir)
    assert "eval/score" in result.metrics[-1]


def test_the_agent_scores_only_with_the_right_customer_and_the_largest_order(agent_example):
    from types import SimpleNamespace

    from openai.types.chat import ChatCompletion

    def score(row, tool, arguments, pick=max):
        """Of a model that makes this call, and then picks from its result."""

        def create(messages, **_):
            call = {"id": "1", "type": "function", "function": {"name": tool, "arguments": arguments}}
            reply = pick(messages[-1]["content"].split(", "))
            message = {"tool_calls": [call]} if len(messages) == 1 else {"content": reply}
            return ChatCompletion.construct(choices=[{"message": message}])

        client = SimpleNamespace(chat=SimpleNamespace(completions=SimpleNamespace(create=create)))
        (agent := agent_example["agent"]).__globals__["OpenAI"] = lambda **_: client
        return agent("", "", "", **row)

    def customers(name):
        lines = Path(f"out/agent/{name}.jsonl").read_text().splitlines()
        texts = [row.get("prompt") or row["messages"][0]["content"] for row in map(json.loads, lines)]
        return dict(
            zip((int("".join(filter(str.isdigit, text))) for text in texts), map(json.loads, lines), strict=True)
        )

    held_out = customers("eval")
    assert len(held_out) == 200 and not held_out.keys() & {*customers("train"), *customers("chats")}
    for customer, row in held_out.items():
        arguments = json.dumps({"id": customer})
        assert score(row, "orders", arguments) and not score(row, "other", arguments)
        assert not score(row, "orders", arguments, min) and not score(row, "orders", arguments, ", ".join)
    assert sum(score(row, "orders", '{"id": 1}') for row in held_out.values()) < 20
    assert not any(score(row, "orders", bad) for bad in ("{", "[]", "{}", '{"id": null}', '{"id": 1e999}'))
