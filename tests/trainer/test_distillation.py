"""On-policy distillation, against what plain transformers says of the student and the teacher."""

from statistics import fmean

import pytest
import torch
from transformers import AutoTokenizer

import rollwise
from rollwise.algorithms.distillation import MIN_LOGPROB
from rollwise.learner.learner import PolicyLearner
from rollwise.models import loading
from rollwise.models.network import Network
from tests.rollout.test_multi_turn import ThreeTurns
from tests.runs import ROWS, before_each_call, digits, groups_of, same_weights, train, untimed, weights_of
from tests.tiny import VOCABULARY, assert_close, episode_of, make_tokenizer, plain_logprobs, plain_model, save_model

DISTILL = {"algorithm.preset": "distill"}
HINTED = [row | {"hint": "abc"[: 1 + index % 3]} for index, row in enumerate(ROWS)]


@pytest.fixture(scope="module")
def teacher(model_of):
    return model_of("qwen3", hidden_size=48)


@pytest.fixture
def learnt(monkeypatch):
    """The samples of each step."""
    steps = []
    before_each_call(monkeypatch, PolicyLearner, "learn", lambda _, samples, *__: steps.append(list(samples)))
    return steps


def plain_teacher_logprobs(model, sample, prompt_ids=None, temperature=1.0):
    start = len(sample.prompt_ids)
    episode = episode_of(prompt_ids or sample.prompt_ids, sample.token_ids[start:])
    return plain_logprobs(model, episode, temperature)[torch.tensor(sample.mask[start:])].detach()


def assert_taught_by(folder, samples, coef=1.0, temperature=1.0):
    model = plain_model(folder)
    assert samples
    for sample in samples:
        expected = plain_teacher_logprobs(model, sample, temperature=temperature)
        assert_close(sample.teacher_logprobs, expected)
        assert_close(sample.advantages, coef * (expected - torch.tensor(sample.sampler_logprobs)))


@pytest.mark.parametrize(("family", "temperature"), [("qwen3", 1.0), ("gemma3_text", 0.7), ("lfm2", 1.0)])
def test_the_advantage_is_the_teachers_log_prob_less_the_samplers(
    tiny, model_of, tmp_path, learnt, family, temperature
):
    settings = {"teacher.name": model_of(family), "teacher.coef": 0.5, "sampling.temperature": temperature}
    result = train(tiny, tmp_path, DISTILL | settings, rewards=[])
    for samples, row in zip(learnt, result.metrics, strict=True):
        assert len(samples) == 8  # cut-off answers teach too
        assert_taught_by(model_of(family), samples, 0.5, temperature)
        assert row["kl/teacher"] == pytest.approx(-2 * fmean(each for s in samples for each in s.advantages))
        assert not any(name.startswith(("score/", "reward/", "advantage/", "all_prompts/")) for name in row)
    assert any(row["truncated/share"] for row in result.metrics)
    episodes = [episode for group in groups_of(tmp_path) for episode in group["episodes"]]
    assert all("teacher_kl" in episode and "score" not in episode for episode in episodes)


def test_the_gradient_is_that_of_the_sampled_reverse_kl(tiny, teacher, tmp_path, learnt, monkeypatch):
    from rollwise.learner.optimizer import Optimizer

    norms = []
    before_each_call(monkeypatch, Optimizer, "step", lambda _, lr, norm: norms.append(norm))
    train(tiny, tmp_path, DISTILL | {"teacher.name": teacher, "run.steps": 1}, rewards=[])
    student, frozen, terms = plain_model(tiny), plain_model(teacher), []
    for sample in learnt[0]:
        own = plain_logprobs(student, episode_of(sample.prompt_ids, sample.token_ids[len(sample.prompt_ids) :]))
        terms.append(own * (own.detach() - plain_teacher_logprobs(frozen, sample)))
    torch.cat(terms).mean().backward()
    expected = torch.nn.utils.get_total_norm([weight.grad for weight in student.parameters()])
    assert norms == [pytest.approx(float(expected), rel=1e-4)]


def test_a_student_nears_its_teacher_with_one_answer_to_a_prompt_and_no_reward(tiny, teacher, tmp_path):
    settings = {"teacher.name": teacher, "sampling.group_size": 1, "sampling.max_new_tokens": 6, "batch.groups": 32}
    settings |= {"optimizer.lr": 3e-3, "run.steps": 25, "run.eval_every": 25, "eval.samples": 4}
    rows = [{"prompt": row["prompt"]} for row in ROWS]
    result = train(tiny, tmp_path, DISTILL | settings, rewards=[], rows=rows)
    assert result.ok and result.metrics[-1]["eval/kl_teacher"] < 0.6 * result.metrics[0]["eval/kl_teacher"]
    assert "eval/score" not in result.metrics[-1]


def test_rewards_are_measured_and_change_nothing(tiny, teacher, tmp_path):
    settings = DISTILL | {"teacher.name": teacher}
    alone, measured = train(tiny, tmp_path / "a", settings, rewards=[]), train(tiny, tmp_path / "b", settings)
    assert same_weights(weights_of(alone.run_dir), weights_of(measured.run_dir))
    assert all("score/generated" in row and "reward/trained" not in row for row in measured.metrics)


def test_beside_rewards_the_terms_add_and_a_cut_off_answer_gets_the_teachers_alone(tiny, teacher, tmp_path, learnt):
    settings = {"run.steps": 1, "batch.groups": 6, "algorithm.scale": "none"}
    train(tiny, tmp_path, settings | {"teacher.name": teacher})
    groups, kinds = {group["serial"]: group["episodes"] for group in groups_of(tmp_path)}, set()
    assert len(learnt[0]) == 24
    for sample in learnt[0]:
        episodes = groups[sample.group]
        finished = [each["score"] for each in episodes if each["stop"] == "eos"]
        compared = episodes[sample.member]["stop"] == "eos" and len(finished) > 1
        task = episodes[sample.member]["score"] - fmean(finished) if compared else 0.0
        gap = plain_teacher_logprobs(plain_model(teacher), sample) - torch.tensor(sample.sampler_logprobs)
        assert_close(sample.advantages, task + gap)
        kinds.add(bool(task))
    assert kinds == {True, False}


def test_flat_groups_teach_unless_the_filter_is_asked_for(tiny, teacher, tmp_path):
    def zero(completions, **_):
        return [0.0] * len(completions)

    settings = {"teacher.name": teacher, "run.steps": 1, "sampling.truncated": "keep"}
    kept = train(tiny, tmp_path / "kept", settings, [zero]).metrics[0]
    assert kept["groups/trained"] == kept["groups/equal"] == 2 and kept["update_norm"] > 0
    dropped = train(tiny, tmp_path / "dropped", settings | {"batch.filter": "score"}, [zero]).metrics[0]
    assert dropped["groups/trained"] == 0 and dropped["groups/flat"] == 20


def test_cut_off_answers_are_dropped_if_that_is_asked_for(tiny, teacher, tmp_path):
    train(tiny, tmp_path, DISTILL | {"teacher.name": teacher, "sampling.truncated": "drop"}, rewards=[])
    fates = {(each["stop"], each["fate"]) for group in groups_of(tmp_path) for each in group["episodes"]}
    assert fates == {("eos", "trained"), ("length", "cut_off")}


@pytest.mark.parametrize("lora", [{}, {"model.lora": True}, {"algorithm.kl_coef": 0.1}])
def test_self_is_the_starting_model_with_the_hint_also_after_resuming(tiny, tmp_path, learnt, lora):
    settings = DISTILL | lora | {"teacher.name": "self", "teacher.prompt_template": "{prompt} {hint}:{answer}"}
    for steps in (2, 3):
        train(tiny, tmp_path, settings | {"run.steps": steps, "optimizer.lr": 1e-2}, rewards=[], rows=HINTED)
    rows = {group["serial"]: HINTED[group["row"]] for group in groups_of(tmp_path)}
    tokenizer, start = AutoTokenizer.from_pretrained(tiny), plain_model(tiny)
    assert len(learnt) == 3
    for sample in (sample for samples in learnt for sample in samples):
        row = rows[sample.group]
        message = {"role": "user", "content": f"{row['prompt']} {row['hint']}:{row['answer']}"}
        hinted = tokenizer.apply_chat_template([message], add_generation_prompt=True)["input_ids"]
        assert tokenizer.decode(sample.prompt_ids, skip_special_tokens=True) == f":{row['prompt']}a:"
        assert_close(sample.teacher_logprobs, plain_teacher_logprobs(start, sample, hinted))


def test_in_several_turns_only_the_students_tokens_are_scored(tiny, teacher, tmp_path, learnt):
    settings = DISTILL | {"teacher.name": teacher, "sampling.max_new_tokens": 80, "run.steps": 1}
    train(tiny, tmp_path, settings, rewards=[], environment=ThreeTurns)
    assert any(not all(sample.mask[len(sample.prompt_ids) :]) for sample in learnt[0])
    assert_taught_by(teacher, learnt[0])


def test_a_run_folder_teaches_and_an_asynchronous_run_learns_from_it(tiny, tmp_path, learnt):
    first = train(tiny, tmp_path / "first", {"model.lora": True, "optimizer.lr": 1e-2, "sampling.truncated": "keep"})
    learnt.clear()
    settings = DISTILL | {"teacher.name": str(first.run_dir), "run.max_staleness": 1}
    train(tiny, tmp_path / "second", settings, rewards=[])
    assert_taught_by(first.model_dir, learnt[-1])


def test_the_teacher_computes_a_groups_prompt_once(tiny, teacher, tmp_path, learnt, monkeypatch):
    packs = []
    before_each_call(monkeypatch, Network, "packed_pass", lambda network, pack, *_: packs.append((network, pack)))
    rows = [{"prompt": "a" * 100 + row["prompt"]} for row in ROWS]
    train(tiny, tmp_path, DISTILL | {"teacher.name": teacher, "run.steps": 1}, rewards=[], rows=rows)
    pack = [pack for network, pack in packs if network.model.config.model_type == "qwen3"][-1]
    assert len(pack.paths) == 8 and len(pack.tokens) < 120 + sum(sample.length for sample in learnt[0])


def test_an_id_in_the_students_padding_gets_the_floor(model_of, teacher, tmp_path, learnt):
    padded = model_of("llama", vocab_size=len(VOCABULARY) + 8)
    assert train(padded, tmp_path, DISTILL | {"teacher.name": teacher, "run.steps": 1}, rewards=[]).ok
    floored = {
        (token >= len(VOCABULARY), value == MIN_LOGPROB)
        for sample in learnt[0]
        for token, value in zip(sample.token_ids[len(sample.prompt_ids) :], sample.teacher_logprobs, strict=True)
    }
    assert floored == {(True, True), (False, False)}


def test_evaluating_a_distillation_run_needs_no_teacher(tiny, tmp_path):
    gone = save_model(tmp_path / "teacher", "qwen3")
    result = train(tiny, tmp_path / "run", DISTILL | {"teacher.name": gone, "run.eval_every": 2})
    (tmp_path / "teacher").rename(tmp_path / "moved")
    held_out = rollwise.evaluate(run=result.run_dir, data=ROWS[:4], rewards=digits)
    assert "eval/score" in held_out and "eval/kl_teacher" not in held_out


def test_a_resumed_run_says_if_its_teacher_has_been_trained_further(tiny, tmp_path, capsys):
    settings = DISTILL | {"teacher.name": str(tmp_path / "first")}
    for teacher_steps, steps, changed in ((1, 1, False), (1, 2, False), (2, 3, True)):
        train(tiny, tmp_path / "first", {"run.steps": teacher_steps, "sampling.truncated": "keep"})
        train(tiny, tmp_path / "second", settings | {"run.steps": steps}, rewards=[])
        assert ("Changed: the weights of the teacher" in capsys.readouterr().err) == changed


def test_evaluation_does_not_change_the_run(tiny, teacher, tmp_path):
    settings, held_out = DISTILL | {"teacher.name": teacher}, [{"prompt": "a?"}]
    plain = train(tiny, tmp_path / "plain", settings, rewards=[])
    watched = train(tiny, tmp_path / "watched", settings | {"run.eval_every": 1}, rewards=[], eval_data=held_out)
    assert same_weights(weights_of(plain.run_dir), weights_of(watched.run_dir))
    assert [row["kl/teacher"] for row in untimed(watched.metrics[1:])] == [row["kl/teacher"] for row in plain.metrics]


@pytest.fixture
def other_vocabulary(tmp_path):
    folder, tokenizer = save_model(tmp_path / "other"), make_tokenizer()
    tokenizer.save_pretrained(folder)
    file = tmp_path / "other" / "tokenizer.json"
    file.write_text(file.read_text().replace('"b": 15', '"b": 16').replace('"c": 16', '"c": 15'))
    return folder


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "learns from a teacher, and none is set"),
        ({"teacher.name": "OTHER"}, r"another vocabulary .* 2 of 29 tokens differ, such as 'b', which is id 15"),
        ({"teacher.name": "./nowhere"}, "teacher.name: there is no folder"),
        ({"teacher.name": "SHORT"}, r"row \d+.*over its context of 20"),
        ({"teacher.name": "self", "teacher.prompt_template": "{prompt} {hnit}"}, "has {hnit}, but .*'hint'"),
        ({"teacher.name": "self", "teacher.prompt_template": "Try hard."}, "neither {prompt} nor a column"),
        ({"teacher.name": "self", "teacher.prompt_template": "{prompt} {empty}"}, "'empty' is blank"),
        ({"teacher.name": "self", "teacher.url": "http://127.0.0.1:1"}, "each name a teacher"),
        ({"teacher.url": "http://127.0.0.1:1", "sampling.temperature": 0.7}, "only at temperature 1"),
        ({"teacher.url": "http://me:secret@127.0.0.1:1"}, "teacher.url has a user, a password or a query"),
    ],
)
def test_a_teacher_that_cannot_teach_is_refused_before_any_weights_load(
    tiny, model_of, other_vocabulary, tmp_path, monkeypatch, settings, message
):
    names = {"OTHER": other_vocabulary, "SHORT": model_of("llama", max_position_embeddings=20)}
    monkeypatch.setattr(loading, "load_weights", lambda *_: pytest.fail("weights were loaded"))
    settings = DISTILL | {key: names.get(value, value) for key, value in settings.items()}
    with pytest.raises(rollwise.InputError, match=message):
        train(tiny, tmp_path / "run", settings, rewards=[], rows=[row | {"empty": " "} for row in HINTED])
