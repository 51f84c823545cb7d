"""What the driver remembers of a request, so that a new sampler can take it up where its last turn ended."""

from dataclasses import dataclass, replace

from rollwise.episodes import Episode
from rollwise.loop.rollouts import seed_of
from rollwise.model.packing import Ids
from rollwise.sampling.protocol import Request


@dataclass
class Ticket:
    request: Request
    key: int
    so_far: Episode | None = None  # its whole turns, and the replies to them
    handed_over: Episode | None = None  # what of that its sampler took for part of the prompt
    lost: bool = False  # its sampler died, and the new one has not heard of it

    def add_reply(self, tokens: Ids, version: int) -> None:
        assert self.so_far is not None
        count = len(tokens)
        self.so_far = replace(
            self.so_far,
            token_ids=self.so_far.token_ids + tuple(tokens),
            logprobs=self.so_far.logprobs + (0.0,) * count,
            versions=self.so_far.versions + (version,) * count,
            sampled=self.so_far.sampled + (False,) * count,
        )

    def hand_over(self) -> Request:
        """The request for a sampler that knows nothing of it."""
        self.lost, self.handed_over, request = False, self.so_far, self.request
        if self.so_far is None:
            return request
        tokens = self.so_far.token_ids
        options = replace(request.options, max_new_tokens=request.options.max_new_tokens - len(tokens))
        # The same seed would draw the first turn's numbers again.
        return Request(request.prompt_ids + tokens, seed_of(request.seed, len(tokens)), options, has_turns=True)

    def take(self, episode: Episode) -> Episode:
        """The whole episode, from what its sampler returned."""
        if (before := self.handed_over) is not None:
            per_token = ("token_ids", "logprobs", "versions", "sampled")
            joined = {name: getattr(before, name) + getattr(episode, name) for name in per_token}
            episode = replace(episode, prompt_ids=before.prompt_ids, **joined)
        self.so_far = episode
        return episode
