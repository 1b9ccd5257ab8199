"""A source whose steps lie on shards."""

import time
from collections import deque
from collections.abc import Callable

from mmreplay._api.base.source import Source, StepCounter
from mmreplay._sampling.request import SampleRequest
from mmreplay._sampling.steps import Random
from mmreplay._sharding.drawer import Drawer
from mmreplay._util.trees import Batch

NAP_S = 0.05

Bounds = dict[tuple[int, int], tuple[int, int]]
"""Stored ranges, by (task id, shard)."""


class ShardedSource(Source):
    """Fetches the batches that an iterator draws ahead in the same calls."""

    _PREFETCH = 16
    _drawer: Drawer
    _draw_several: Callable[[SampleRequest, int, int], list[Batch]]  # Of (request, n, how many batches).
    _send_own_steps: Callable[[], None]
    _bounds_for: Callable[
        [SampleRequest], Bounds
    ]  # Of the tasks that it draws from, on the shards that answer.

    @property
    def _random(self) -> Random:
        return self._drawer.random

    def _draw(self, request: SampleRequest, n: int) -> Batch:
        self._send_own_steps()
        return self._draw_ahead(request, n, 1)[0]

    def _draw_ahead(self, request: SampleRequest, n: int, batches: int) -> list[Batch]:
        if request.leading and n:
            return self._draw_several(request, request.leading[-1], n // request.leading[-1])
        return self._draw_several(request, n, batches if request.leading is None else 1)

    def _make_sampler(self, request: SampleRequest, n: int, prefetch: int) -> Callable[[], Batch]:
        self._send_own_steps()
        ready: deque[Batch] = deque()
        # A pass may be saved after any batch, so its batches are drawn one by one.
        together = max(prefetch, 1) if request.pick.is_stateless else 1

        def sample() -> Batch:
            ready.extend(() if ready else self._draw_ahead(request, n, together))
            return ready.popleft()

        return sample

    def _step_counter(self, request: SampleRequest) -> StepCounter:
        """They are asked for now and then. A shard that is gone still counts."""
        bounds: Bounds = {}
        asked_at = -NAP_S

        def totals() -> tuple[int, int]:
            nonlocal asked_at
            if time.monotonic() - asked_at >= NAP_S:
                bounds.update(self._bounds_for(request))
                asked_at = time.monotonic()
            return sum(start for start, _ in bounds.values()), sum(stop for _, stop in bounds.values())

        return totals
