"""What differs between the ways to train: where the loop's batches come from, and what an evaluation measures."""

from collections.abc import Callable, Sequence

from rollwise.algorithms.distillation import mean_kl
from rollwise.episodes import Group, Sample
from rollwise.learner.checkpoints import Position
from rollwise.records.format import Row
from rollwise.rollout.collector import Collector
from rollwise.rollout.group_source import GroupSource
from rollwise.rollout.protocol import BatchSource
from rollwise.rollout.supervised_source import SupervisedSource
from rollwise.trainer.evaluation import evaluate
from rollwise.trainer.held_out_loss import held_out_loss
from rollwise.trainer.task import Task
from rollwise.trainer.wiring import Components

SourceAndEvaluation = tuple[BatchSource, Callable[[], Row]]


def reinforcement(
    task: Task, components: Components, position: Position, check: Callable[[], None]
) -> SourceAndEvaluation:
    config, generator = task.config, components.generator
    if position.step:
        generator.sampler.update(components.learner.weights, position.step)
    collector = Collector(generator, task.train, config, position, task.plugins.group_filter)
    distiller = task.teacher.distiller(components.learner, task.chat, config.teacher.coef) if task.teacher else None

    def run_eval() -> Row:
        assert task.held_out is not None
        taught: list[Sample] = []

        def score_with_teacher(groups: Sequence[Group]) -> None:
            # Answers sampled at another temperature do not estimate the KL that is trained on.
            if distiller is not None and config.eval.temperature in (None, config.sampling.temperature):
                taught.extend(distiller.held_out(groups, check))

        row = evaluate(generator, task.held_out, config, collector.ranges.seen, check, score_with_teacher)
        # Drops the evaluation's KV cache, since reusing it could change the next step's rounding.
        generator.sampler.update(None, generator.sampler.version)
        return row | ({"eval/kl_teacher": mean_kl(taught)} if taught else {})

    return GroupSource(collector, task.plugins.estimator, distiller), run_eval


def supervised(
    task: Task, components: Components, position: Position, check: Callable[[], None]
) -> SourceAndEvaluation:
    config, learner, encoder = task.config, components.learner, task.encoder
    assert encoder is not None
    source = SupervisedSource(task.train, encoder, config, position)
    if config.reward.functions:
        components.generator.sampler.sleep()

    def run_eval() -> Row:
        assert task.held_out is not None
        row = held_out_loss(learner, task.held_out, encoder, config.eval.max_prompts, check)
        if config.reward.functions:
            components.generator.sampler.update(learner.weights, source.version)
            row |= evaluate(components.generator, task.held_out, config, {}, check)
            components.generator.sampler.sleep()
        return row

    return source, run_eval
