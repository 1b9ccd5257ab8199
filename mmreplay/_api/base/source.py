"""The contract of whatever can be sampled."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

from numpy.typing import ArrayLike

from mmreplay._sampling.choice import FieldNames
from mmreplay._sampling.picks.pick import Pick
from mmreplay._sampling.prefetch import MOST_PREFETCHED, Batches
from mmreplay._sampling.request import MAX_BATCH, SampleRequest, Size
from mmreplay._sampling.steps import Random
from mmreplay._sampling.views.view import View
from mmreplay._util.arguments import whole_number
from mmreplay._util.classes import PicklesByPublicName
from mmreplay._util.trees import Batch

StepCounter = Callable[[], tuple[int, int]]
"""Gives the numbers of steps that were evicted, and that were ever added."""


class Source(metaclass=PicklesByPublicName):
    """Whatever batches are drawn from: a task, a buffer, a selection or a `Mix`. For annotations."""

    _PREFETCH = 2
    _ITERATOR = Batches

    @property
    @abstractmethod
    def _random(self) -> Random: ...

    @abstractmethod
    def _draw(self, request: SampleRequest, n: int) -> Batch: ...

    def _draw_plainly(self, n: int, out: Batch | None) -> Batch | None:
        """`_draw` with no option but `out`, if there is a quicker way to it and nothing is amiss."""
        return None

    def _sampler(self, request: SampleRequest, n: int, prefetch: int) -> Callable[[], Batch]:
        return lambda: self._draw(request, n)

    @abstractmethod
    def _step_counter(self, request: SampleRequest) -> StepCounter: ...

    def sample(
        self,
        n: Size,
        *,
        view: View | None = None,
        pick: Pick | None = None,
        fields: FieldNames = None,
        out: Batch | None = None,
    ) -> Batch:
        """Draw a batch.

        Args:
            n: The number of rows, or a shape such as (20, 256) for 20 batches in one call.
            view: What to build round each picked step, such as `NStep` or `Sequence`. By default the step.
            pick: How to choose the steps, such as `Prioritized`. By default uniformly, with replacement.
            fields: The names of the fields or groups to return. By default all.
            out: A batch from an earlier call with the same arguments, to be filled again.

        Returns:
            A dict, nested like a step, with an (n, *shape) array for each field, and the steps' "ids".
            A view or pick may add an axis or entries. The arrays belong to the caller.

        Raises:
            EmptyError: There is nothing that the view and pick could draw.
            ArgumentError: An argument is wrong, or does not suit the task's fields.

        Examples:
            >>> batch = task.sample(32, fields=["obs", "rewards"])
            >>> batch["obs"].shape, batch["ids"].shape
            ((32, 3), (32,))
        """
        is_plain = view is None and pick is None and fields is None
        if (
            is_plain
            and type(n) is int
            and 0 <= n < MAX_BATCH
            and (batch := self._draw_plainly(n, out)) is not None
        ):
            return batch
        request = SampleRequest(self._random, view, pick, fields, out)
        return self._draw(request, request.count(n))

    def batches(
        self,
        n: Size,
        *,
        view: View | None = None,
        pick: Pick | None = None,
        fields: FieldNames = None,
        prefetch: int | None = None,
        replay_ratio: float | None = None,
        tolerance: float = 0,
        sampled: int | None = None,
    ) -> Batches:
        """Draw batches without end, in a background thread.

        The buffer's `rng_state` and a `Shuffled` move only when a batch is delivered. Whenever you save them,
        they go on from the first batch that you have not had.

        With `replay_ratio`, it waits for the writers, also while there is nothing to draw, so that the rows
        drawn never exceed `replay_ratio` times the steps added, plus `tolerance`. Steps that were evicted
        before the iterator was made give no credit. To resume exactly, store `batches.sampled` and pass it
        back as `sampled=`.

        Args:
            n, view, pick, fields: As for `sample`.
            prefetch: How many batches to draw ahead: by default 2, or 16 from shards. 0 needs no thread.
            replay_ratio: Wait for the writers rather than draw more rows than this for each step ever added.
            tolerance: How many rows the draws may be ahead of `replay_ratio`.
            sampled: The iterator's `sampled` from an earlier run, to resume its count.

        Returns:
            An iterator. Close it, or use it in a `with` statement. It raises what `sample` would.

        Raises:
            ArgumentError: An argument is wrong.

        Examples:
            >>> with task.batches(32) as batches:
            ...     next(batches)["obs"].shape
            (32, 3)
        """
        request = SampleRequest(self._random, view, pick, fields)
        return self._batches(request, n, prefetch, replay_ratio, tolerance, sampled)

    def _batches(self, request: SampleRequest, n: Size, prefetch: int | None, *pace: Any) -> Batches:
        rows = request.count(n)
        prefetch = (
            self._PREFETCH if prefetch is None else whole_number("prefetch", prefetch, 0, MOST_PREFETCHED)
        )

        def sampler(request: SampleRequest, prefetch: int) -> Callable[[], Batch]:
            return self._sampler(request, rows, prefetch)

        return self._ITERATOR(sampler, request, rows, self._step_counter(request), prefetch, *pace)

    @abstractmethod
    def update_priorities(self, batch: Any, priorities: ArrayLike, /) -> None:
        """Set the `priorities` of the steps in a `batch` that was drawn from this source."""
