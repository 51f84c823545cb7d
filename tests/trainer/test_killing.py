"""Runs that are killed with SIGKILL at seeded random moments, and started again each time."""

import json
import multiprocessing
import random
import signal
import time

from rollwise.records.reading import open_run
from tests.runs import groups_of, half_flat, same_weights, train, untimed, weights_of

KILLS, STEPS = 20, 60
SETTINGS = {
    "algorithm.preset": "dapo",
    "algorithm.kl_coef": 0.02,
    "optimizer.warmup_steps": 10,
    "sampling.max_new_tokens": 8,
    "sampling.truncated": "keep",
    "eval.max_prompts": 3,
    "run.steps": STEPS,
    "run.eval_every": 5,
    "run.checkpoint_every": 2,
    "run.stop_on_collapse": False,
}


def run_with_kills(model, folder, settings, kills=KILLS):
    # Forked from a server that has imported torch, as importing it for each restart would take minutes.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["tests.runs", "rollwise.trainer.training_run", "transformers.models.llama.modeling_llama"]
    )
    rng, metrics = random.Random(0), folder / "metrics.jsonl"
    for rows in sorted(rng.randrange(STEPS - 12) for _ in range(kills)):
        process = context.Process(target=train, args=(model, folder, settings, [half_flat]))
        process.start()
        deadline = time.monotonic() + 120
        while rows and not (metrics.exists() and metrics.read_bytes().count(b"\n") >= rows):
            assert process.is_alive() and time.monotonic() < deadline
            time.sleep(0.002)
        time.sleep(rng.uniform(0, 0.12))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
    train(model, folder, settings, [half_flat])
    assert [json.loads(line)["step"] for line in metrics.read_text().splitlines()] == list(range(STEPS + 1))


def test_a_synchronous_run_ends_bit_for_bit_as_an_unbroken_one(tiny, tmp_path):
    run_with_kills(tiny, tmp_path / "killed", SETTINGS)
    whole = train(tiny, tmp_path / "whole", SETTINGS, [half_flat])
    assert same_weights(weights_of(tmp_path / "killed"), weights_of(whole.run_dir))
    assert untimed(open_run(tmp_path / "killed").metrics()) == untimed(whole.metrics)
    assert groups_of(tmp_path / "killed") == groups_of(whole.run_dir)


def test_distillation_ends_bit_for_bit_as_an_unbroken_run(tiny, model_of, tmp_path):
    settings = SETTINGS | {"algorithm.preset": "distill", "algorithm.kl_coef": 0, "teacher.name": model_of("qwen3")}
    run_with_kills(tiny, tmp_path / "killed", settings, kills=4)
    whole = train(tiny, tmp_path / "whole", settings, [half_flat])
    assert same_weights(weights_of(tmp_path / "killed"), weights_of(whole.run_dir))
    assert untimed(open_run(tmp_path / "killed").metrics()) == untimed(whole.metrics)
    assert "eval/kl_teacher" in whole.metrics[-1]


def test_an_asynchronous_run_loses_no_prompt_and_trains_none_twice(tiny, tmp_path):
    run_with_kills(tiny, tmp_path, SETTINGS | {"run.max_staleness": 2})
    position = json.loads((tmp_path / f"checkpoints/step-{STEPS}/position.json").read_text())
    settled = [group["serial"] for group in groups_of(tmp_path) if group["fate"] != "stale"]
    assert sorted(settled + position["unsettled"]) == list(range(position["next_serial"]))
    assert min(position["unsettled"], default=position["next_serial"]) > position["next_serial"] - 40
