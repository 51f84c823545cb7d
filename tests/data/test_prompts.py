from collections import Counter

import pytest

from rollwise.config.schema import Source
from rollwise.errors import InputError


def numbered(count, name="q"):
    return [{"prompt": f"{name}{n}", "answer": n} for n in range(count)]


def say(role, content):
    return {"role": role, "content": content}


def texts(prompts):
    return [prompt.content for prompt in prompts]


@pytest.fixture
def file_of(tmp_path):
    def write(name, count, /, **options):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("".join(f'"{n}"\n' for n in range(count)))
        return Source(source=name, **options)

    return write


@pytest.mark.parametrize(
    ("row", "answer"),
    [
        ({"Problem": "q", "solution": "long", "Answer": 7}, "7"),
        ({"prompt": "q", "question": "other", "solution": "\\boxed{7}"}, "\\boxed{7}"),
        ({"query": "q", "Ground Truth": False}, "false"),
        ({"question": "q", "answer": ["7", "seven"]}, ["7", "seven"]),
        ({"question": "q", "answer": 0}, "0"),
        ({"text": "q"}, None),
        ("q", None),
    ],
)
def test_usual_columns_are_found(load, row, answer):
    prompts = load([row]).train
    assert (prompts[0].content, prompts[0].answer, prompts.has_answers) == ("q", answer, answer is not None)


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        ({"question": "a", "problem": "b", "id": 1}, {}, "data.prompt_column.*'question', 'problem', 'id'"),
        ({"prompt": "a", "answer": "b", "ground_truth": "c"}, {}, "data.answer_column"),
        ({"prompt": "a"}, {"answer_column": "gold"}, "data.answer_column is 'gold'.*'prompt'"),
        ({"prompt": "a"}, {"prompt_template": "{promt}"}, "every prompt would be the same"),
        ({"a": "a", "b": "b"}, {"prompt_template": "{b}", "prompt_column": "a"}, "has no {prompt}"),
        ({"messages": [say("user", "a"), say("assistant", "b")]}, {}, "row 1: .*ends with the assistant's reply"),
        ({"prompt": [say("user", [{"type": "audio"}])]}, {}, "row 1: .*must be text"),
        ({"prompt": ["a"]}, {}, "row 1: .*needs a role"),
    ],
)
def test_unclear_data_is_refused(load, row, settings, message):
    with pytest.raises(InputError, match=message):
        load([row], **settings)


def test_data_that_is_not_there(load):
    with pytest.raises(InputError, match="passed from Python"):
        load("<python>")
    with pytest.raises(InputError, match=r"data\.train is not set"):
        load()
    data = load(eval=[["a"]])
    assert (len(data.train), len(data.train.size_bounds()), texts(data.eval)) == (0, 0, ["a"])
    with pytest.raises(InputError, match=r"data\.train is not set"):
        data.train.at(0, 0)


def test_mixed_sources_share_their_columns(load):
    data = load(
        [{"task": "a", "tests": [1]}], [{"question": "b", "answer": 1}, {"question": "c"}], prompt_column="task"
    )
    assert data.train.columns == {"task", "tests", "question", "answer"}
    assert data.train[1].columns == {"task": None, "tests": None, "question": "b", "answer": 1}
    assert not data.train.has_answers
    assert data.train.unanswered().tolist() == [0, 2]
    assert any("row 2: no answer" in notice for notice in data.notices)


def test_the_template_fills_only_what_exists(load):
    row = {"prompt": "{level} \\1", "level": 3, "answer": "7"}
    data = load([row], prompt_template="{prompt} ({level}) \\boxed{} \\boxed{answer} {other} {{x}")
    assert data.train[0].content == "{level} \\1 (3) \\boxed{} \\boxed{answer} {other} {{x}"
    assert any("no column for {other}" in notice for notice in data.notices)


def test_a_template_can_make_the_whole_prompt(load):
    data = load([{"nums": [1, 2], "target": 3}], prompt_template="Make {target} from {nums}")
    assert data.train[0].content == "Make 3 from [1, 2]"
    assert any("shows the model the column of answers" in notice for notice in data.notices)


def test_the_system_prompt_and_template_in_chats(load):
    turns = [say("user", "a"), say("assistant", "b"), say("user", "c")]
    rows = [{"prompt": [say("system", "own"), *turns]}, {"prompt": turns}, "c"]
    data = load(rows, system_prompt="given", prompt_template="<{prompt}>")
    for _ in range(2):  # building a prompt leaves its row as it was
        assert texts(data.train) == [
            [say("system", "own"), *turns[:2], say("user", "<c>")],
            [say("system", "given"), *turns[:2], say("user", "<c>")],
            [say("system", "given"), say("user", "<c>")],
        ]
    assert any("in place of data.system_prompt" in notice for notice in data.notices)


def test_changing_a_prompt_does_not_change_the_data(load):
    prompts = load([{"prompt": "a", "numbers": [1, 2]}]).train
    prompts[0].columns["numbers"].clear()
    assert prompts[0].columns["numbers"] == [1, 2]


@pytest.mark.parametrize("system", [None, "é" * 300])
@pytest.mark.parametrize("template", [None, "{prompt}{prompt}" + "é" * 200, "{notes}{notes}{prompt}"])
def test_size_bounds_are_bounds_and_close(load, system, template):
    chat = [say("user", "語" * 100), say("assistant", "b"), say("user", "語" * 500)]
    rows = [{"prompt": "語" * 500, "notes": None}, {"prompt": chat, "notes": ["ü" * 400]}]
    prompts = load(rows, system_prompt=system, prompt_template=template).train
    for content, bound in zip(texts(prompts), prompts.size_bounds(), strict=True):
        messages = [say("user", content)] if isinstance(content, str) else content
        size = sum(len(message["content"].encode()) + 64 for message in messages)
        assert size <= bound <= 1.2 * size


def test_each_epoch_has_every_row_once_in_a_new_order(load):
    prompts = load(numbered(31, "a"), numbered(7, "b"), numbered(12, "c")).train
    epochs = [texts(prompts.at(serial, 1) for serial in range(start, start + 50)) for start in (0, 50, 50 * 10**12)]
    assert all(sorted(epoch) == sorted(texts(prompts)) for epoch in epochs)
    assert len(set(map(tuple, epochs))) == 3
    assert texts(prompts.at(serial, 1) for serial in reversed(range(50)))[::-1] == epochs[0]
    assert texts(prompts.at(serial, 2) for serial in range(50)) != epochs[0]


def test_sources_are_mixed_by_weight_at_every_point(load, file_of):
    weights, sizes = {"a": 0.1, "b": 0.6, "c": 0.3}, {"a": 40, "b": 6, "c": 10}
    prompts = load(*(file_of(f"{name}.jsonl", sizes[name], weight=weights[name]) for name in weights)).train
    counts, rows = Counter(), Counter()
    for serial in range(400):
        prompt = prompts.at(serial, 0)
        counts[prompt.source] += 1
        rows[prompt.source, prompt.row] += 1
        assert all(abs(counts[name] - weight * (serial + 1)) <= 1 for name, weight in weights.items())
    assert rows == {
        (name, row): times for name, times in {"a": 1, "b": 40, "c": 12}.items() for row in range(sizes[name])
    }
    with pytest.raises(InputError, match=r"b\.jsonl has no weight"):
        load(file_of("a.jsonl", 1, weight=1), "b.jsonl")


def test_sources_get_distinct_names(load, file_of):
    one, two = file_of("one/train.jsonl", 1), file_of("two/train.jsonl", 1)
    mine = file_of("a.jsonl", 1, name="mine")
    assert load(one, two, two, mine).train.sources == ["one-train", "two-train", "two-train-2", "mine"]
    with pytest.raises(InputError, match="named 'mine'"):
        load(mine, mine)


def test_without(load, file_of):
    whole = load(file_of("a.jsonl", 3), file_of("b.jsonl", 3)).train
    rest = whole.without([0, 4])
    assert [rest.where(index) for index in rest.rows_of("b")] == ["b.jsonl, line 1", "b.jsonl, line 3"]
    drawn = [rest.at(serial, 0) for serial in range(4)]
    assert {(prompt.source, prompt.row) for prompt in drawn} == {("a", 1), ("a", 2), ("b", 0), ("b", 2)}
    assert rest.fingerprint != whole.fingerprint == whole.without([]).fingerprint
    with pytest.raises(InputError, match=r"Every prompt of a\.jsonl"):
        whole.without(range(3))


def test_the_fingerprint_follows_content_not_path(read):
    text = '{"prompt": "a", "answer": "b", "level": 1}\n'
    first = read("a.jsonl", text).train.fingerprint
    assert read("b.json", f"[{text}]").train.fingerprint == first
    assert read("a.jsonl", text.replace("1", "2")).train.fingerprint != first
    assert read("a.jsonl", text, system_prompt="Hi").train.fingerprint != first
    assert read("a.jsonl", text, answer_column="level").train.fingerprint != first


@pytest.mark.parametrize(("rows", "held"), [(2, 1), (100, 10), (3000, 256)])
def test_a_tenth_is_held_out_whatever_the_order_of_rows(load, rows, held):
    data = load(numbered(rows), hold_out=True)
    assert len(data.eval) == held
    assert sorted(texts(data.train) + texts(data.eval)) == sorted(row["prompt"] for row in numbered(rows))
    assert set(texts(load(numbered(rows)[::-1], hold_out=True).eval)) == set(texts(data.eval))


def test_no_held_out_text_is_trained_on_from_any_source(load):
    chats = [{"prompt": [say("user", f"q{n}")]} for n in range(50, 200)]
    data = load(numbered(100) * 3, chats, hold_out=True, system_prompt="Hi")
    held, trained = ({content[-1]["content"] for content in texts(prompts)} for prompts in (data.eval, data.train))
    assert not held & trained
    assert len(held | trained) == 200
    assert [len(data.eval.rows_of(name)) for name in data.eval.sources] == [10, 15]


def test_prompts_that_differ_only_through_the_template_can_be_held_out(load):
    rows = [{"prompt": "Guess", "hint": n} for n in range(20)]
    assert len(load(rows, hold_out=True, prompt_template="{prompt} {hint}").eval) == 2
    with pytest.raises(InputError, match="too few different prompts"):
        load(rows, hold_out=True)


def test_nothing_is_held_out_unasked_or_beside_given_evaluation_data(load):
    assert load(numbered(20)).eval is None
    data = load(numbered(20), eval=[["q3", "new"]], hold_out=True)
    assert (len(data.train), texts(data.eval)) == (20, ["q3", "new"])
    assert any("1 of its 2 prompts are also in data.train" in notice for notice in data.notices)


def test_answers_and_text_hashes_follow_the_prompts_in_use(load):
    prompts = load(numbered(30) * 2, ["q3", "other"], hold_out=True).train.without([1])
    assert list(prompts.answers()) == [prompt.answer for prompt in prompts]
    hashes = [prompts.text_hash(index) for index in range(len(prompts))]
    assert len(set(hashes)) == len(set(texts(prompts))) == len(set(zip(hashes, texts(prompts), strict=True)))


def test_dropped_rows_are_neither_trained_on_nor_held_out(load):
    rows = [{"prompt": None}, 5, *numbered(20), *[{"prompt": " "}] * 9]
    data, clean = load(rows, hold_out=True, bad_rows="drop", system_prompt="Hi"), load(numbered(20), hold_out=True)
    assert [content[-1]["content"] for content in texts(data.train)] == texts(clean.train)
    assert [content[-1]["content"] for content in texts(data.eval)] == texts(clean.eval)
    assert any("dropped 11 bad rows" in notice for notice in data.notices)
    assert not any("no answer" in notice or "repeat" in notice for notice in data.notices)


def test_columns_that_the_prompt_leaves_out_are_named(load):
    rows = [{"question": "Which?", "body": "A text.", "options": ["a", "b"], "answer": "a"}]
    assert "reads them: 'body', 'options'. " in load(rows).notices[0]
    assert "reads them: 'options'. " in load(rows, prompt_template="{body} {prompt}").notices[0]
    assert "reads them" not in load(rows, prompt_template="{body} {prompt} {options}").notices[0]
