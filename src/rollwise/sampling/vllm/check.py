"""Compares a server's log-probs with the learner's, on a few short texts."""

import asyncio
from dataclasses import dataclass
from itertools import chain
from statistics import fmean

from rollwise.episodes import Episode, Stop
from rollwise.learning.weights import Weights
from rollwise.model.chat import Chat
from rollwise.model.distribution import Distribution
from rollwise.sampling.protocol import Options
from rollwise.sampling.vllm.connection import ServerError
from rollwise.sampling.vllm.releases import Release
from rollwise.sampling.vllm.server import Server

OPENINGS = ("Today a boy", "Which is larger, 17 or 42?", "def total(rows):", "Step 1:")
TOKENS = 24  # after each
DRAWN_FROM = Distribution(temperature=0.7)

# The mean gap between log-probs that rounding may explain.
TOLERANCE_FLOAT32, TOLERANCE_16_BITS = 0.002, 0.15
CONCLUSIVE = 4  # tolerances by which the weights must move before a part of them left stale would show
LEAST_GAP = 1e-4

LogProbs = list[list[float]]


@dataclass(frozen=True)
class Expected:
    """What the learner makes of some episodes, now and before it was trained."""

    episodes: list[Episode]
    now: LogProbs
    untrained: LogProbs

    @classmethod
    def of(cls, episodes: list[Episode], weights: Weights) -> "Expected":
        logprobs = weights.logprobs(episodes, Distribution())
        return cls(episodes, logprobs, logprobs)

    def after(self, weights: Weights) -> "Expected":
        return Expected(self.episodes, weights.logprobs(self.episodes, Distribution()), self.untrained)


async def require_processed(server: Server, release: Release) -> None:
    if not await server.generation(release).gives_processed_logprobs():
        raise ServerError(
            f"The vLLM server at {server.url} does not give processed log-probs: they leave out temperature, top-p "
            "and top-k, so they are not those that its tokens are drawn with."
        )


async def draw_episodes(server: Server, release: Release, chat: Chat) -> list[Episode]:
    async def draw(opening: str) -> Episode:
        prompt = tuple(chat.tokenizer.encode(opening, verbose=False))[: server.launched.context // 2] or (0,)
        options = Options(DRAWN_FROM, min(TOKENS, server.launched.context - len(prompt) - 1))
        piece = await server.sample(release, prompt, options, frozenset(), seed=0)
        if not (count := len(piece.tokens)):
            raise ServerError(f"Another program has paused the vLLM server at {server.url}.")
        return Episode(
            prompt, tuple(piece.tokens), tuple(piece.logprobs), (0,) * count, (True,) * count, Stop.LENGTH, ""
        )

    return await asyncio.gather(*map(draw, OPENINGS))


def require_same_model(server: Server, episodes: list[Episode], weights: Weights, vocabulary: int) -> float:
    """Returns the mean gap, on episodes that the server drew."""
    wrong = f"The vLLM server at {server.url}, launched with {server.launched.source}, does not hold model.name: "
    if max(max(episode.token_ids) for episode in episodes) >= vocabulary:
        raise ServerError(wrong + "it writes tokens that this model does not have.")
    gap = _gap([list(episode.logprobs) for episode in episodes], weights.logprobs(episodes, DRAWN_FROM))
    if not gap <= _tolerance(server):
        raise ServerError(wrong + _differ(gap, server))
    return gap


async def require_fresh(server: Server, release: Release, expected: Expected) -> bool:
    """Returns whether the weights have moved enough for passing to prove that updates arrive."""
    score = server.generation(release).score
    got = await asyncio.gather(*(score(episode.prompt_ids, episode.token_ids) for episode in expected.episodes))
    gap = _gap(got, expected.now)
    wrong = f"The vLLM server at {server.url} did not take the new weights properly: "
    # This shows changes far smaller than the tolerance.
    if gap > max(2 * _gap(got, expected.untrained), LEAST_GAP):
        raise ServerError(f"{wrong}its log-probs are {gap:.2g} from the learner's, and nearer the untrained model's.")
    if not gap <= _tolerance(server):
        raise ServerError(wrong + _differ(gap, server))
    return _gap(expected.now, expected.untrained) > CONCLUSIVE * _tolerance(server)


def _tolerance(server: Server) -> float:
    return TOLERANCE_FLOAT32 if server.launched.dtype == server.needs.dtype == "float32" else TOLERANCE_16_BITS


def _gap(first: LogProbs, second: LogProbs) -> float:
    return fmean(abs(one - other) for one, other in zip(chain(*first), chain(*second), strict=True))


def _differ(gap: float, server: Server) -> str:
    return f"its log-probs are {gap:.2g} from the learner's on average, and rounding explains {_tolerance(server):g}."
