"""The Sampler protocol over several native samplers, each of which decodes a round of steps at a call."""

from itertools import count

import ray

from rollwise.cluster.learners import ShardedWeights
from rollwise.cluster.post import Post
from rollwise.cluster.tickets import Ticket
from rollwise.config.schema import Config
from rollwise.episodes import Episode
from rollwise.learning.weights import Weights
from rollwise.model.packing import Ids
from rollwise.sampling.protocol import Request


class SamplerPool:
    def __init__(self, posts: list[Post], config: Config) -> None:
        self.posts, self.group_size = posts, config.sampling.group_size
        # In step with each other, what shares a batch never depends on timing. Otherwise none waits for another.
        self.in_step = config.run.max_staleness == 0
        self.version = 0
        self.keys = count()
        self.held: dict[Request, tuple[Post, Ticket]] = {}
        self.filling: dict[Ids, tuple[Post, int]] = {}  # by prompt: where a group is going, and how much of it has gone
        self.ended: list[tuple[Request, Episode]] = []

    @property
    def busy(self) -> bool:
        return bool(self.ended) or any(post.decoding for post in self.posts)

    def submit(self, request: Request) -> None:
        freest = min(self.posts, key=lambda post: len(post.tickets))
        post, gone = self.filling.pop(request.prompt_ids, (freest, 0))
        if gone + 1 < self.group_size:
            self.filling[request.prompt_ids] = post, gone + 1
        ticket = Ticket(request, next(self.keys))
        self.held[request], post.tickets[ticket.key] = (post, ticket), ticket
        post.decoding.add(ticket.key)
        post.hand_over(ticket)

    def resume(self, request: Request, tokens: Ids) -> None:
        post, ticket = self.held[request]
        ticket.add_reply(tokens, self.version)
        post.decoding.add(ticket.key)
        if ticket.lost:
            post.hand_over(ticket)
        else:
            post.orders.append((ticket.key, tokens))

    def release(self, request: Request) -> None:
        post, ticket = self._forget(request)
        if not ticket.lost:
            post.orders.append((ticket.key, None))

    def step(self) -> list[tuple[Request, Episode]]:
        for post in self.posts:
            if post.decoding and post.call is None:
                post.send("work")
        working = [post for post in self.posts if post.call is not None]
        if working and not self.in_step:
            calls = [post.call for post in working]
            ray.wait(calls, timeout=min(post.seconds_left for post in working))
            done, _ = ray.wait(calls, num_returns=len(calls), timeout=0)
            working = [post for post in working if post.call in done] or working
        self._hear(working)
        ended, self.ended = self.ended, []
        return ended

    def rest(self) -> None:
        self._hear(self.posts)
        awake = self.posts
        while awake:
            restarts = {post: post.restarts for post in awake}
            for post in awake:
                post.send("rest")
            self._hear(awake)
            awake = [post for post in awake if post.restarts > restarts[post]]  # it came back with its weights

    def update(self, weights: Weights | None, version: int) -> None:
        assert weights is None or isinstance(weights, ShardedWeights)
        self._hear(self.posts)
        buckets = None
        if weights is not None:
            for post in self.posts:
                post.buckets = None  # so that the store never holds two versions
            buckets = weights.buckets()
        for post in self.posts:
            post.update(buckets, version)
        self._hear(self.posts)
        self.version = version

    def _hear(self, posts: list[Post]) -> None:
        for post in posts:
            for key, episode in (post.call is not None and post.answer()) or ():
                ticket = post.tickets[key]
                post.decoding.remove(key)
                self.ended.append((ticket.request, ticket.take(episode)))
                if not ticket.request.has_turns:
                    self._forget(ticket.request)

    def _forget(self, request: Request) -> tuple[Post, Ticket]:
        post, ticket = self.held.pop(request)
        del post.tickets[ticket.key]
        self.filling.pop(request.prompt_ids, None)  # a smaller group, as in evaluation, is never filled
        return post, ticket
