"""A Ray actor that runs one replica of the native sampler."""

from collections.abc import Sequence
from typing import cast

import torch

from rollwise.config.schema import DataSettings, ModelSettings
from rollwise.distributed.actors import BaseActor
from rollwise.distributed.weight_sync import Buckets
from rollwise.episodes import Episode, TokenIds
from rollwise.models import loading
from rollwise.models.compute_config import DTYPES, ComputeConfig
from rollwise.models.lazy_model import LazyModel
from rollwise.models.memory_plan import MemoryPlan
from rollwise.models.processor import load_chat
from rollwise.models.weights import Weights
from rollwise.samplers.native.engine import NativeSampler
from rollwise.samplers.native.inference_model import InferenceModel
from rollwise.samplers.protocol import Request

Command = tuple[int, Request | TokenIds | None]  # for the request with this key: submit it, resume it, or release it

STEPS_PER_CALL = 16  # enough to hide a round trip, and few enough that new requests and weights never wait long


class SamplerActor(BaseActor):
    def open(
        self, settings: ModelSettings, compute: ComputeConfig, memory_plan: MemoryPlan, data: DataSettings
    ) -> None:
        """It has no weights until `update`. The chat template in `data` says where turns and reasoning end."""
        self._set_num_threads()
        network = LazyModel(settings, DTYPES[compute.dtype], torch.device(compute.device)).network
        chat = load_chat(settings, data, loading.load_config(settings))
        compute = compute.for_this_machine()
        self.sampler = NativeSampler.from_plan(InferenceModel(network, compute), chat, memory_plan)
        self.requests: dict[int, Request] = {}
        self.keys: dict[Request, int] = {}

    def work(self, commands: Sequence[Command]) -> list[tuple[int, Episode]]:
        """Decodes for a fixed number of steps, and not for a time, so that a synchronous run repeats exactly."""
        self._execute(commands)
        ended = []
        for _ in range(STEPS_PER_CALL):
            for request, episode in self.sampler.step() if self.sampler.busy else ():
                ended.append((self.keys[request], episode))
                if not request.is_multi_turn:
                    del self.requests[self.keys.pop(request)]
        return ended

    def sleep(self, commands: Sequence[Command]) -> None:
        self._execute(commands)
        self.sampler.sleep()
        self._release_gpu_memory()

    def update(self, commands: Sequence[Command], buckets: Buckets | None, version: int) -> None:
        self._execute(commands)
        self.sampler.update(cast(Weights | None, buckets), version)  # a native sampler asks only for tensors

    def _execute(self, commands: Sequence[Command]) -> None:
        for key, command in commands:
            if isinstance(command, Request):
                self.requests[key], self.keys[command] = command, key
                self.sampler.submit(command)
            elif command is not None:
                self.sampler.resume(self.requests[key], command)
            else:
                self.sampler.release(self.requests[key])
                del self.keys[self.requests.pop(key)]
