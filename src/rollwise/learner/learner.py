"""Turns a batch of samples into optimizer steps."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch

from rollwise.algorithms.objective import Objective
from rollwise.algorithms.plugins import Plugin
from rollwise.config.schema import Config, ModelSettings
from rollwise.episodes import Sample, by_group
from rollwise.errors import PluginError
from rollwise.learner import checkpoints
from rollwise.learner.accumulation import MicroBatchRunner
from rollwise.learner.data_parallel import DataParallelGroup
from rollwise.learner.gradients import BySample, GradientComputer
from rollwise.learner.metrics import Metrics
from rollwise.learner.optimizer import Optimizer, learning_rate
from rollwise.learner.protocol import LearnResult, StopSignal
from rollwise.learner.reference import Reference
from rollwise.learner.teacher import Teacher
from rollwise.learner.weights import PolicyWeights
from rollwise.models.distribution import Distribution
from rollwise.models.memory_plan import MemoryPlan
from rollwise.models.policy import Policy
from rollwise.models.weight_files import write_adapter


class _EndStepEarlyError(Exception):
    pass


class PolicyLearner:
    """Runs on one device, or as one data-parallel rank. Every rank is given the whole batch, and takes its share."""

    def __init__(
        self,
        policy: Policy,
        loss: Plugin,
        config: Config,
        dtype: torch.dtype,
        memory_plan: MemoryPlan,
        notify: Callable[[str], None],
        dp_group: DataParallelGroup | None = None,
    ) -> None:
        self.policy, self.config, self.dtype = policy, config, dtype
        self.dp_group = dp_group or DataParallelGroup()
        self.distribution = Distribution() if config.is_supervised else Distribution.of(config.sampling)
        self.objective = Objective(loss, config.algorithm)
        self.reference = self.dp_group.reference_of(policy, dtype) if config.algorithm.kl_coef > 0 else None
        self.optimizer = Optimizer(policy.trained, config.optimizer, self.dp_group)
        self.weights = PolicyWeights(policy, dtype)
        self.runner = MicroBatchRunner(policy.network, self.dp_group, memory_plan, notify)
        self.gradients = GradientComputer(
            self.runner, self.objective, self.reference, self.distribution, dtype, config.sampling.max_new_tokens
        )
        self.teacher: Teacher | None = None
        self.updates = 0

    def learn(self, samples: Sequence[Sample], step: int, stop_signal: StopSignal) -> LearnResult:
        if not samples:
            return LearnResult({"loss": 0.0, "grad_norm": 0.0, "update_norm": 0.0})
        groups = by_group(samples)
        count = min(self.config.batch.minibatches, len(groups))
        minibatches = [[sample for group in groups[index::count] for sample in group] for index in range(count)]
        updates = minibatches * self.config.batch.passes
        start = self.optimizer.snapshot() if len(updates) > 1 else None

        metrics, old_logprobs = Metrics(), BySample()
        # The first minibatch gets its old log-probs from its own forward pass, which precedes any update.
        for minibatch in minibatches[1:] if self.objective.needs_old_logprobs else ():
            record = partial(self.gradients.record_old_logprobs, minibatch, old_logprobs, stop_signal.check)
            metrics.merge(self.runner.retrying_out_of_memory(record))

        def end_if_overdue() -> None:
            if stop_signal.overdue:
                raise _EndStepEarlyError

        def accumulate(minibatch: list[Sample], is_first: bool) -> Metrics:
            self.optimizer.clear_gradients()
            check = stop_signal.check if is_first else end_if_overdue
            return self.gradients.accumulate(minibatch, old_logprobs, is_first, check)

        lr = learning_rate(self.config.optimizer, step, self.config.run.steps)
        update_norm, skipped, unreached, error = 0.0, 0, {sample.group for sample in samples}, None
        for index, minibatch in enumerate(updates):
            try:
                measured = self.runner.retrying_out_of_memory(partial(accumulate, minibatch, index == 0))
            except _EndStepEarlyError:
                break
            except PluginError as failure:
                if index == 0:
                    raise
                error = failure  # the earlier updates cannot be undone, so the step ends here and is recorded
                break
            unreached -= {sample.group for sample in minibatch}
            norm = self.optimizer.gradient_norm()
            if math.isfinite(norm):
                self.updates += 1
                update_norm = self.optimizer.step(lr, norm)
                metrics.merge(measured)
                metrics.add("grad_norm", norm)
            else:
                skipped += 1
        self.optimizer.clear_gradients()
        update_norm = update_norm if start is None else self.optimizer.distance_from(start)
        row = metrics.row(self.dp_group) | {"update_norm": update_norm, "updates/skipped": skipped, "lr": lr}
        return LearnResult(row, frozenset(unreached), error)

    def logprobs(self, samples: Sequence[Sample]) -> list[tuple[float, ...]]:
        network = self.policy.network
        return self.runner.logprobs(samples, lambda batch: batch.logprobs(network, Distribution(), self.dtype).filtered)

    def load_teacher(self, settings: ModelSettings | None) -> None:
        if settings is None:
            model = self.reference or self.dp_group.reference_of(self.policy, self.dtype)
        else:
            model = Reference(self.dp_group.load_frozen(settings, self.dtype, self.policy.network.device), nullcontext)
        # The policy's runner may have turned activation checkpointing on, which a shared network must not get twice.
        runner = self.runner
        if model.network is not self.policy.network:
            memory_plan = MemoryPlan(cache_tokens=0, micro_batch_tokens=runner.token_limit, recompute=False)
            runner = MicroBatchRunner(model.network, self.dp_group, memory_plan, runner.notify)
        self.teacher = Teacher(model, runner, self.distribution.temperature, self.dtype)

    def teacher_logprobs(self, samples: Sequence[Sample], check: Callable[[], None]) -> list[tuple[float, ...]]:
        assert self.teacher is not None
        return self.teacher.logprobs(samples, check)

    def save(self, folder: Path) -> checkpoints.Checksums:
        tensors = {checkpoints.WEIGHTS: self.policy.trained, checkpoints.OPTIMIZER: self.optimizer.state}
        return checkpoints.write(tensors, folder, self.dp_group)

    def load_weights(self, folder: Path) -> None:
        checkpoints.load_into(self.policy.trained, folder, checkpoints.WEIGHTS)

    def load_optimizer(self, folder: Path) -> None:
        checkpoints.load_into(self.optimizer.state, folder, checkpoints.OPTIMIZER)

    def save_adapter(self, folder: Path) -> None:
        write_adapter(
            folder, self.policy.trained.items(), self.policy.adapter, quantization=self.config.model.quantization
        )

    def save_model(self, folder: Path, tokenizer: Any) -> None:
        self.policy.save_model(folder, tokenizer)
