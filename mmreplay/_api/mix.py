"""`Mix`: a source that shares each batch among tasks and selections of any local buffers."""

from collections.abc import Hashable, Mapping
from typing import Any

from numpy.typing import ArrayLike

from mmreplay._api.base.source import Source, StepCounter
from mmreplay._api.handles import read_tasks, update_task_priorities
from mmreplay._api.selection import LocalSteps, handle_of, step_set_of
from mmreplay._engine.live.log import TaskLog
from mmreplay._engine.query.step_counts import LocalStepCounter
from mmreplay._sampling import mixing
from mmreplay._sampling.batches import Quota
from mmreplay._sampling.request import SampleRequest
from mmreplay._util.arguments import real_number
from mmreplay._util.trees import Batch
from mmreplay.errors import ArgumentError, ArgumentTypeError


class Mix(Source):
    """Draws exact shares of each batch from tasks or selections, which may lie in different buffers.

    The rows are grouped in the order of the sources, and a fractional remainder is drawn at random. A batch
    has an entry "sources", which gives the position of each row's source in that order.

    The first source that has a share decides the batch's dtypes, and its buffer's random generator is used.
    The floats of the other sources are rounded to those dtypes. Any other change of a value is refused.

    A mix can be pickled if its sources can.

    Args:
        sources: The share of each local task or selection, such as `{demos: 1, online: 1}`.

    Raises:
        ArgumentError: A source is not a local task or selection, or no share is above zero.

    Examples:
        >>> good = task.select(episodes=lambda e: e["returns"] > 1000)
        >>> mr.Mix({task: 1, good: 3}).sample(4)["sources"]
        array([0, 1, 1, 1])
    """

    def __init__(self, sources: Mapping[Any, float]) -> None:
        if not isinstance(sources, Mapping):
            raise ArgumentTypeError(
                f"a Mix takes a dict of shares, such as {{demos: 1, online: 1}}, not {sources!r:.60}"
            )
        for source in sources:
            if not isinstance(source, LocalSteps):
                raise ArgumentTypeError(
                    f"a Mix is of tasks and selections, not {source!r:.60}; for a device, wrap the "
                    "Mix. It cannot draw from shards; within one sharded buffer, use its sample(mix=)"
                )
        # The upper limit keeps the sum of the shares finite.
        self._sources: dict[LocalSteps, float] = {
            source: real_number(f"the share of {source!r}", share, 0, 1e300)
            for source, share in sources.items()
        }
        # The (position, source, share) of each source whose share is above zero.
        numbered = enumerate(self._sources.items())
        self._active = [(number, source, share) for number, (source, share) in numbered if share]
        if not self._active:
            raise ArgumentError("a Mix must give some source a share above zero")
        self._handles = [handle_of(source) for _, source, _ in self._active]
        self._random = self._handles[0].random

    @property
    def sources(self) -> dict[Any, float]:
        """A copy of the dict that gives each source's share."""
        return dict(self._sources)

    def __len__(self) -> int:
        return sum(len(source) for _, source, _ in self._active)

    def _draw(self, request: SampleRequest, n: int) -> Batch:
        def draw(logs: list[TaskLog]) -> Batch:
            quotas = [
                Quota([log], step_set=step_set_of(source)(log), source_number=number)
                for log, (number, source, _) in zip(logs, self._active, strict=True)
            ]
            return mixing.sample_shares(quotas, [share for _, _, share in self._active], request, n)

        return read_tasks(self._handles, draw)

    def _timeline(self) -> Hashable:
        return tuple(task.log().timeline for task in self._handles)

    def _step_counter(self, request: SampleRequest) -> StepCounter:
        return LocalStepCounter(lambda: [task.log() for task in self._handles])

    def update_priorities(self, batch: Mapping[str, Any], priorities: ArrayLike) -> None:
        """Set the priorities of steps from several sources.

        Args:
            batch: A batch from this mix. Only its "ids" and "sources" are used.
            priorities: A priority for each id, or for each window of ids.

        Raises:
            ArgumentError: A priority is negative or not finite, or a task has no priorities.
        """
        sources = list(self._sources)
        parts = list(mixing.split_priorities(batch, priorities, "sources"))
        if any(not 0 <= number < len(sources) for number, _, _ in parts):
            raise ArgumentError(f"the batch is not from this mix, which has {len(sources)} sources")
        update_task_priorities([(handle_of(sources[number]), ids, values) for number, ids, values in parts])

    def __reduce__(self) -> tuple[Any, ...]:
        return Mix, (self._sources,)

    def __repr__(self) -> str:
        return f"Mix({self._sources!r})"
