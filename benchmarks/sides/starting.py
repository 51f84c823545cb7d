"""Starts either trainer on a job."""

from dataclasses import asdict, replace
from types import SimpleNamespace

from benchmarks.measuring import random_scores
from benchmarks.peer.settings import Peer, folder_of
from benchmarks.sides.job import Job
from benchmarks.turns import Program
from rollwise.config.loading import load
from rollwise.data.dataset import load_data
from rollwise.rewards.math_grader.reward import Math


def start_rollwise(job: Job, settings: dict | None = None) -> Program:
    return Program("benchmarks.sides.rollwise_side", replace(job, settings=settings or {}).message())


def start_trl(job: Job, peer: Peer) -> Program:
    """It gets the prompts in the order in which rollwise takes them, and rollwise's reward by asking for it."""
    prompts = load_data(load({"data.train": "<rows>"}).config.data, hold_out=False, given={"<rows>": job.rows}).train
    rows = [job.rows[prompts.at(serial, job.seed).row] for serial in range(job.steps * job.groups)]
    scores = _math_scores if job.scored else lambda texts, **_: random_scores(texts)
    message = replace(job, rows=rows, settings=asdict(peer)).message()
    return Program("benchmarks.sides.trl_side", message, scores, folder_of(peer.version))


def _math_scores(questions: list[str], texts: list[str], answers: list[str]) -> list[float]:
    return [
        float(Math().compare(SimpleNamespace(question=question, texts=[text], timeout_s=30), [answer]) == [1])
        for question, text, answer in zip(questions, texts, answers, strict=True)
    ]
