"""The actor that is one native sampler."""

from collections.abc import Sequence
from typing import cast

import torch

from rollwise.cluster.actor import Worker
from rollwise.cluster.buckets import Buckets
from rollwise.cluster.hollow import Hollow
from rollwise.config.schema import DataSettings, ModelSettings
from rollwise.episodes import Episode
from rollwise.learning.weights import Weights
from rollwise.model import loading
from rollwise.model.chat import Chat
from rollwise.model.kernels import DTYPES, Kernels, can_prepack
from rollwise.model.memory import Sizes
from rollwise.model.packing import Ids
from rollwise.sampling.engine import NativeSampler
from rollwise.sampling.protocol import Request
from rollwise.sampling.replica import Replica

Order = tuple[int, Request | Ids | None]  # for the request with this key: submit it, resume it, or release it

ROUND_STEPS = 16  # enough to hide a round trip, and few enough that new requests and weights never wait long


class SamplerActor(Worker):
    def open(self, settings: ModelSettings, kernels: Kernels, sizes: Sizes) -> None:
        """It has no weights until `update`."""
        self._take_threads()
        network = Hollow(settings, DTYPES[kernels.dtype], torch.device(kernels.device)).network
        tokenizer = loading.load_tokenizer(settings)
        chat = Chat(tokenizer, DataSettings(), loading.end_tokens(settings, loading.load_config(settings), tokenizer))
        kernels = Kernels(kernels.device, kernels.dtype, kernels.prepacked and can_prepack(kernels.dtype))
        self.sampler = NativeSampler(Replica(network, kernels), chat, sizes.cache_tokens, sizes.frugal)
        self.requests: dict[int, Request] = {}
        self.keys: dict[Request, int] = {}

    def work(self, orders: Sequence[Order]) -> list[tuple[int, Episode]]:
        """A count of steps and not a time, so that a synchronous run repeats exactly."""
        self._follow(orders)
        ended = []
        for _ in range(ROUND_STEPS):
            for request, episode in self.sampler.step() if self.sampler.busy else ():
                ended.append((self.keys[request], episode))
                if not request.has_turns:
                    del self.requests[self.keys.pop(request)]
        return ended

    def rest(self, orders: Sequence[Order]) -> None:
        self._follow(orders)
        self.sampler.rest()
        self._make_way()

    def update(self, orders: Sequence[Order], buckets: Buckets | None, version: int) -> None:
        self._follow(orders)
        self.sampler.update(cast(Weights | None, buckets), version)  # a native sampler asks only for tensors

    def _follow(self, orders: Sequence[Order]) -> None:
        for key, order in orders:
            if isinstance(order, Request):
                self.requests[key], self.keys[order] = order, key
                self.sampler.submit(order)
            elif order is not None:
                self.sampler.resume(self.requests[key], order)
            else:
                self.sampler.release(self.requests[key])
                del self.keys[self.requests.pop(key)]
