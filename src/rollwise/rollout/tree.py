"""Joins an agent's calls into one episode, in which each sampled token appears once as sampled."""

from collections.abc import Sequence
from dataclasses import replace

from rollwise.episodes import Episode, Stop
from rollwise.rollout.renderer import Turn


def episode_of(turns: Sequence[Turn], stop: Stop) -> Episode:
    """A call goes on with a branch if its prompt starts with all of that branch's ids, and otherwise begins one.

    Only ids are compared, so each token keeps the context that it was drawn in, however its prompt was rendered.
    """
    branches: list[list[int]] = []  # the indexes of each one's turns
    for index, turn in enumerate(turns):
        ends = [(turns[branch[-1]].ids, branch) for branch in branches]
        extended = [(ids, branch) for ids, branch in ends if turn.sampled.prompt_ids[: len(ids)] == ids]
        if extended:
            max(extended, key=lambda each: len(each[0]))[1].append(index)
        else:
            branches.append([index])
    first, *others = (_joined({index: turns[index] for index in branch}) for branch in branches)
    return replace(
        first,
        stop=stop,
        text=turns[-1].text,
        reasoning_opened=turns[-1].sampled.reasoning_opened,
        other_branches=tuple(others),
        token_calls=tuple(index for branch in branches for index in branch for _ in turns[index].sampled.token_ids),
    )


def _joined(turns: dict[int, Turn]) -> Episode:
    """One branch, from its turns by their index. Its messages are the whole chat, and each reply has its `call`."""
    first, last = turns[min(turns)], turns[max(turns)]
    start = len(first.sampled.prompt_ids)
    logprobs, versions, sampled = list[float](), list[int](), list[bool]()
    for new in (turn.sampled for turn in turns.values()):
        given = len(new.prompt_ids) - start - len(sampled)
        logprobs += (0.0,) * given + new.logprobs
        versions += new.versions[:1] * given + new.versions
        sampled += (False,) * given + new.sampled
    calls = {len(turn.messages) - 1: {"call": index} for index, turn in turns.items()}
    return replace(
        last.sampled,
        prompt_ids=first.sampled.prompt_ids,
        token_ids=last.ids[start:],
        logprobs=tuple(logprobs),
        versions=tuple(versions),
        sampled=tuple(sampled),
        text=last.text,
        routes=b"".join(turn.sampled.routes for turn in turns.values()),
        messages=tuple(message | calls.get(place, {}) for place, message in enumerate(last.messages)),
    )
