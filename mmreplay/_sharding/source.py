"""What all sharded sources share: a buffer, a task and a selection."""

import time
from abc import abstractmethod
from collections import deque
from collections.abc import Callable

from mmreplay._api.base.source import Source, StepCounter
from mmreplay._sampling.request import SampleRequest
from mmreplay._sampling.steps import Random
from mmreplay._sharding.parts import Bounds
from mmreplay._sharding.sampler import ShardSampler
from mmreplay._util.trees import Batch

POLL_S = 0.05
"""Whoever waits for the shards' steps asks them no more often than this."""


class ShardedSource(Source):
    """A source whose steps lie on shards. Its iterators fetch many batches with one round of calls."""

    _PREFETCH = 16
    _sampler: ShardSampler

    @abstractmethod
    def _draw_several(self, request: SampleRequest, n: int, batches: int) -> list[Batch]:
        """Draw that many batches of `n` rows with the same calls."""

    @abstractmethod
    def _send_own_steps(self) -> None:
        """Send the steps that a task's own `add` is holding back, so that a read finds them."""

    @abstractmethod
    def _bounds_for(self, request: SampleRequest) -> Bounds:
        """Return the stored ranges of the tasks that the request draws from, on the shards that answer."""

    @property
    def _random(self) -> Random:
        return self._sampler.random

    def _draw(self, request: SampleRequest, n: int) -> Batch:
        self._send_own_steps()
        return self._draw_ahead(request, n, 1)[0]

    def _draw_ahead(self, request: SampleRequest, n: int, batches: int) -> list[Batch]:
        """Draw that many batches; or only one if the request's shape already makes it a stack of batches."""
        if request.leading and n:
            return self._draw_several(request, request.leading[-1], n // request.leading[-1])
        return self._draw_several(request, n, batches if request.leading is None else 1)

    def _make_sampler(self, request: SampleRequest, n: int, prefetch: int) -> Callable[[], Batch]:
        self._send_own_steps()
        ready: deque[Batch] = deque()
        # Only independent rows can be dealt out to batches afterwards. A pass may be saved after any batch.
        together = max(prefetch, 1) if request.pick.is_independent else 1

        def sample() -> Batch:
            if not ready:
                ready.extend(self._draw_ahead(request, n, together))
            return ready.popleft()

        return sample

    def _step_counter(self, request: SampleRequest) -> StepCounter:
        """Return a counter that asks the shards now and then. A shard that is gone keeps its last counts."""
        bounds: Bounds = {}
        asked_at = -POLL_S

        def count_steps() -> tuple[int, int]:
            nonlocal asked_at
            if time.monotonic() - asked_at >= POLL_S:
                bounds.update(self._bounds_for(request))
                asked_at = time.monotonic()
            return sum(start for start, _ in bounds.values()), sum(stop for _, stop in bounds.values())

        return count_steps
