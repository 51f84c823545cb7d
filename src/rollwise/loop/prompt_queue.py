"""Hands out prompts by their serial numbers, and never loses one."""

import heapq
from collections.abc import Iterable


class PromptQueue:
    def __init__(self, next_serial: int, unsettled: Iterable[int]) -> None:
        self.next_serial = next_serial
        self.unsettled = set(unsettled)  # a checkpoint keeps these, to issue them again
        self._returned = sorted(self.unsettled)

    def take(self) -> int:
        if self._returned:
            return heapq.heappop(self._returned)
        self.unsettled.add(self.next_serial)
        self.next_serial += 1
        return self.next_serial - 1

    def put_back(self, serial: int) -> None:
        heapq.heappush(self._returned, serial)

    def settle(self, serial: int) -> None:
        """It was skipped, or its group was trained on or turned down by the filter, in a step that has ended."""
        self.unsettled.remove(serial)
