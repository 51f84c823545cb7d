"""Supervised runs of a tiny model, against plain transformers."""

import multiprocessing
import os
import signal

import pytest
import torch
from peft import PeftModel
from typer.testing import CliRunner

from rollwise.chat.demonstrations import DemonstrationEncoder
from rollwise.cli.main import app
from rollwise.data.dataset import load_data
from rollwise.errors import InputError
from rollwise.learner.micro_batches import split
from rollwise.records.reading import best_step, open_run
from rollwise.rewards.pool import WorkerPool
from rollwise.rollout.supervised_source import encode_row, samples_of
from rollwise.samplers.native.engine import NativeSampler
from rollwise.trainer.logger import describe_evaluation, describe_step
from rollwise.trainer.settings import load_settings
from tests.fixed_replies import save_fixed_model
from tests.runs import before_each_call, groups_of, same_weights, train, untimed, weights_of
from tests.tiny import EOS, Rig, assert_close, make_tokenizer, plain_model

ROWS = [{"prompt": f"{n} today?", "completion": "day " * (n % 4) + str(n % 3), "n": n} for n in range(40)]
SFT = {"algorithm.preset": "sft", "batch.groups": 4}


def sft(model, folder, settings=None, rewards=(), rows=ROWS, **arguments):
    return train(model, folder, SFT | (settings or {}), rewards, rows, **arguments)


def plain_loss(model, rows):
    """transformers' own loss on a padded batch."""
    tokenizer, inputs, labels = make_tokenizer(), [], []
    for row in rows:
        chat = [{"role": "user", "content": row["prompt"]}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        completion = [*tokenizer.encode(row["completion"], add_special_tokens=False), EOS]
        inputs.append(torch.tensor(prompt + completion))
        labels.append(torch.tensor([-100] * len(prompt) + completion))
    pad = torch.nn.utils.rnn.pad_sequence
    return model(input_ids=pad(inputs, True), labels=pad(labels, True, -100)).loss


def samples_for(rig, rows):
    prompts = load_data(rig.config.data, hold_out=False, given={"<rows>": rows}, supervised=True).train
    encoder = DemonstrationEncoder(rig.chat)
    return [sample for index in range(len(rows)) for sample in samples_of(encode_row(prompts, index, encoder), index)]


@pytest.mark.parametrize(("micro", "lora"), [(4096, False), (24, False), (24, True)])
def test_the_loss_and_gradient_are_those_of_transformers(tiny, tmp_path, micro, lora):
    ignored = {"sampling.temperature": 0.5, "sampling.top_p": 0.5, "sampling.top_k": 2}
    rig = Rig(tiny, SFT | ignored | {"data.train": "<rows>", "model.lora": lora or None}, micro=micro)
    samples, model = samples_for(rig, ROWS[:7]), plain_model(tiny)
    assert (len(split(samples, rig.network, micro)) > 1) == (micro < 100)
    if lora:
        with torch.no_grad():
            for weight in rig.policy.trained.values():  # a new adapter's A has no gradient
                weight.normal_(0, 0.1, generator=torch.Generator().manual_seed(0))
        rig.learner.save_adapter(tmp_path)
        model = PeftModel.from_pretrained(model, tmp_path, is_trainable=True).eval()
    gradients, loss = rig.gradients(samples), plain_loss(model, ROWS[:7])
    loss.backward()
    expected = {
        name.removeprefix("base_model.model."): w.grad for name, w in model.named_parameters() if w.requires_grad
    }
    assert rig.metrics["loss"] == pytest.approx(loss.item(), abs=1e-5) and gradients.keys() == expected.keys()
    for name, gradient in gradients.items():
        assert expected[name].abs().max() > 1e-3
        assert_close(gradient, expected[name], 1e-5)


def test_rows_are_packed_together_and_share_their_system_prompt(tiny):
    rig = Rig(tiny, SFT | {"data.train": "<rows>", "data.system_prompt": "a" * 50})
    samples = samples_for(rig, ROWS[:8])
    (batch,) = split(samples, rig.network, 4096)
    assert len(batch.pack.tokens) <= sum(len(sample.token_ids) for sample in samples) - 7 * 50


def test_a_run_without_rewards_samples_nothing_and_records_its_rows(tiny, tmp_path, monkeypatch):
    for owner, name in ((NativeSampler, "submit"), (NativeSampler, "update"), (WorkerPool, "__init__")):
        before_each_call(monkeypatch, owner, name, lambda *_: pytest.fail("only RL needs this"))
    settings = {"run.epochs": 1, "run.steps": 100, "run.eval_every": 5, "reward.isolate": True, "optimizer.lr": 1e-2}
    result = sft(tiny, tmp_path, settings, eval_data=ROWS[:9])
    first, *steps = result.metrics
    groups = groups_of(tmp_path)
    assert sorted(group["row"] for group in groups) == list(range(40)) and len(steps) == 10
    assert all(group["episodes"][0]["text"] == ROWS[group["row"]]["completion"] for group in groups)
    assert not [name for row in steps for name in row if name.startswith(("groups/", "score/", "eval/score"))]
    assert steps[0]["tokens/trained"] == sum(2 * (group["row"] % 4) + 2 for group in groups[:4])

    with torch.no_grad():
        start, end = plain_model(tiny), plain_model(result.model_dir)
        first_batch = [ROWS[group["row"]] for group in groups[:4]]
        assert steps[0]["loss"] == pytest.approx(plain_loss(start, first_batch).item(), abs=1e-4)
        for row, model in ((first, start), (steps[-1], end)):
            assert row["eval/loss"] == pytest.approx(plain_loss(model, ROWS[:9]).item(), abs=1e-4)
    assert steps[-1]["eval/loss"] < first["eval/loss"] / 2 and first["eval/prompts"] == 9
    assert ROWS[groups[-1]["row"]]["completion"] in CliRunner().invoke(app, ["show", str(tmp_path)]).output


def test_the_standard_error_is_over_rows(tiny, tmp_path):
    rows = [{"prompt": f"{n}?", "completion": str(n)} for n in range(6)]
    (first, _) = sft(tiny, tmp_path, {"run.steps": 1}, eval_data=rows).metrics
    model = plain_model(tiny)
    losses = torch.tensor([plain_loss(model, [row]).item() for row in rows])
    assert first["eval/loss_stderr"] == pytest.approx(losses.std().item() / 6**0.5, abs=1e-4)


def test_rewards_score_the_current_weights_which_are_sent_only_to_evaluate(tiny, tmp_path, monkeypatch):
    versions = []
    before_each_call(monkeypatch, NativeSampler, "update", lambda _, weights, version: versions.append(version))

    def right(completions, answer, n, **_):
        return [float(text == answer[0] and n[0] < 40) for text in completions]

    settings = {"run.steps": 20, "run.eval_every": 10, "optimizer.lr": 1e-2, "eval.temperature": 0}
    rows = [row | {"completion": "today 7"} for row in ROWS]
    metrics = sft(tiny, tmp_path, settings, [right], rows).metrics
    assert versions == [0, 10, 20] and (metrics[0]["eval/score"], metrics[-1]["eval/score"]) == (0, 1)


def test_mixed_sources_each_have_a_held_out_loss(tiny, tmp_path):
    (tmp_path / "chat.jsonl").write_text(
        "".join(
            f'{{"messages": [{{"role": "user", "content": "{n}"}}, {{"role": "assistant", "content": "a"}}]}}\n'
            for n in range(10)
        )
    )
    settings = {
        "data.train": [str(tmp_path / "chat.jsonl"), "builtin:copy"],
        "run.eval_every": 9,
        "eval.max_prompts": 3,
    }
    first = sft(tiny, tmp_path / "run", settings, rows=None).metrics[0]
    assert (first["eval/source/chat/prompts"], first["eval/source/copy/prompts"]) == (1, 3)
    chat, copy = first["eval/source/chat/loss"], first["eval/source/copy/loss"]
    assert first["eval/loss"] == pytest.approx((2 * chat + 15 * copy) / 17)


def kill_at_step_5(row):
    if row["step"] == 5 and multiprocessing.parent_process():
        os.kill(os.getpid(), signal.SIGKILL)


def test_a_killed_run_resumes_bit_for_bit(tiny, tmp_path):
    settings = {"run.steps": 12, "run.checkpoint_every": 2, "run.eval_every": 3, "batch.minibatches": 2}
    settings |= {"optimizer.schedule": "cosine"}
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["tests.runs", "rollwise.trainer.training_run", "transformers.models.llama.modeling_llama"]
    )
    process = context.Process(target=sft, args=(tiny, tmp_path / "a", settings), kwargs={"callbacks": kill_at_step_5})
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL and open_run(tmp_path / "a").checkpoint_steps()[-1] == 4
    with pytest.raises(InputError, match="The data has changed"):
        sft(tiny, tmp_path / "a", settings, rows=[ROWS[0] | {"completion": "a"}, *ROWS[1:]], callbacks=kill_at_step_5)

    resumed, whole = (sft(tiny, tmp_path / name, settings, callbacks=kill_at_step_5) for name in "ab")
    assert same_weights(weights_of(resumed.run_dir), weights_of(whole.run_dir))
    assert untimed(resumed.metrics) == untimed(whole.metrics)
    assert groups_of(resumed.run_dir) == groups_of(whole.run_dir)


def test_a_row_is_never_cut_to_fit(tiny, tmp_path, capsys):
    rows = [*ROWS[:3], {"prompt": "a?", "completion": "b" * 600}, {"prompt": "c?", "completion": "b" * 400}]
    with pytest.raises(InputError, match=r"row 4: .* 6\d\d tokens, over the model's context of 512.*long_prompts=drop"):
        sft(tiny, tmp_path, rows=rows)
    result = sft(tiny, tmp_path, {"data.long_prompts": "drop", "run.steps": 1}, ["exact"], rows, eval_data=ROWS[:2])
    notices = capsys.readouterr().err
    assert result.metrics[-1]["length/max"] == 401 and "Dropped 1 of 5 rows as too long" in notices
    assert "row 5 are longer than the 16 tokens that evaluation may sample" in notices


def test_a_row_that_the_template_rejects_is_found_before_training(tiny, tmp_path):
    template = "{% for m in messages %}{{ raise_exception('no') if m.role == 'system' }}{{ m.content }}</s>{% endfor %}"
    chat = [{"role": "user", "content": "a" * 9}, {"role": "assistant", "content": "b"}]
    rows = [{"messages": chat}] * 600
    rows[301] = {"messages": [{"role": "system", "content": "a"}, *chat]}
    with pytest.raises(InputError, match=r"row 302: The chat template failed: no.*data.bad_rows=drop"):
        sft(tiny, tmp_path, {"data.chat_template": template}, rows=rows)
    assert sft(tiny, tmp_path, {"data.chat_template": template, "data.bad_rows": "drop"}, rows=rows).ok


def test_the_best_step_goes_by_the_score_or_else_the_loss():
    rows = [{"step": step, "eval/loss": loss} for step, loss in enumerate([3, 1, 2])]
    assert best_step(rows, [1, 2], 0) == 1
    assert best_step([row | {"eval/score": row["step"]} for row in rows], [1, 2], 0) == 2


def test_progress_lines_show_what_a_run_has():
    step = {"groups/trained": 2, "groups/generated": 2, "length/mean": 9, "truncated/share": 0, "time/step": 1}
    assert describe_step(step | {"kl/teacher": 0.25}).startswith("KL to teacher 0.250  groups 2/2")
    assert describe_step({"loss": 1.5, "tokens/trained": 7, "time/step": 1}) == "loss 1.500  tokens 7  1.0 s"
    assert describe_evaluation({"eval/kl_teacher": 0.5}) == "KL to teacher 0.500"


def test_the_runs_own_tools_are_listed_in_the_prompt_and_only_the_calls_are_trained(tmp_path):
    def add(a: int) -> int:
        """Adds one."""
        pytest.fail("no tool is run")

    call = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": {"a": 1}}}]}
    chat = [
        {"role": "user", "content": "?"},
        call,
        {"role": "tool", "content": 2},
        {"role": "assistant", "content": "2"},
    ]
    model, rows = save_fixed_model(tmp_path / "model", "x"), [{"messages": chat}]
    with pytest.raises(InputError, match=r"the prompt has \d\d\d tokens"):  # with the list of tools
        sft(model, tmp_path / "run", {"data.max_prompt_tokens": 99}, rows=rows, tools=[add])
    sft(model, tmp_path / "run", {"run.steps": 1, "batch.groups": 1}, rows=rows, tools=[add])
    (episode,), written = groups_of(tmp_path / "run")[0]["episodes"], '{"name": "add", "arguments": {"a": 1}}'
    assert episode["text"] == f"<tool_call>{written}</tool_call>\n[assistant] 2"
    assert episode["length"] == len(f"<tool_call>{written}</tool_call>2") + 2


def test_the_settings_of_a_policy_loss_get_a_notice():
    settings = {"algorithm.clip_low": 0.1, "algorithm.correction": "none", "algorithm.loss_args": {"tau_neg": 2}}
    (notice,) = load_settings(None, SFT | settings).notices
    assert all(key in notice for key in settings) and not load_settings(None, SFT).notices
