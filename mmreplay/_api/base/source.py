"""`Source`, which batches are drawn from, and `Selectable`, which is a source over the steps of one task.

`sample` and `batches` are declared here and nowhere else. They check their arguments and put them into a
`SampleRequest`. A subclass supplies the private methods that draw the batch.
"""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from numpy.typing import ArrayLike

from mmreplay._conditions.criteria import Criterion, selection_criteria, split_criteria
from mmreplay._sampling.picks.pick import Pick
from mmreplay._sampling.plan import FieldNames
from mmreplay._sampling.prefetch import MOST_PREFETCHED, Batches, BatchSource
from mmreplay._sampling.replay_ratio import StepCounter as StepCounter  # Subclasses get it from here.
from mmreplay._sampling.request import MAX_BATCH, SampleRequest, Size
from mmreplay._sampling.steps import Random
from mmreplay._sampling.views.view import View
from mmreplay._schema.conversion import conform_priorities
from mmreplay._util.arguments import whole_number
from mmreplay._util.arrays import Array, Ids, as_ids
from mmreplay._util.classes import PicklesByPublicName
from mmreplay._util.trees import Batch
from mmreplay.errors import ArgumentTypeError


class Source(metaclass=PicklesByPublicName):
    """Anything that batches are drawn from: a task, a buffer, a selection or a `Mix`.

    The class is public for use in type annotations.
    """

    _PREFETCH = 2  # How many batches `batches` draws ahead by default.
    _ITERATOR = Batches  # The class that `batches` returns.
    _random: Random  # The random generator that this source draws with.

    def __bool__(self) -> bool:
        """Return True even if there are no steps, so that `task or other` gives the task."""
        return True

    @abstractmethod
    def _draw(self, request: SampleRequest, n: int) -> Batch:
        """Draw a batch of `n` rows."""

    @abstractmethod
    def _step_counter(self, request: SampleRequest) -> StepCounter:
        """Return a function that counts the steps of the tasks that `request` draws from."""

    def _timeline(self) -> Hashable:
        """Return a value that changes whenever a buffer that this source draws from is rewound."""
        return None

    def _draw_fast(self, n: int, out: Batch | None) -> Batch | None:
        """Draw `n` single steps uniformly, without a request. Return None to leave the call to `_draw`."""
        return None

    def _make_sampler(self, request: SampleRequest, n: int, prefetch: int) -> Callable[[], Batch]:
        """Return the function that an iterator calls for each batch.

        The iterator draws `prefetch` batches ahead, so a subclass may fetch that many at once.
        """
        return lambda: self._draw(request, n)

    def _check_mix(self, mix: Mapping[str, float]) -> dict[str, float] | None:
        """Return the shares in `mix` that are above zero. Any source but a buffer refuses `mix`."""
        raise ArgumentTypeError(
            f"mix= shares a batch among the tasks of a buffer, and the source is {self!r}; "
            "pass the buffer as the source, or leave mix= out"
        )

    def _check_prefetch(self, prefetch: int | None) -> int:
        """Return how many batches to draw ahead, given the argument of `batches`."""
        return self._PREFETCH if prefetch is None else whole_number("prefetch", prefetch, 0, MOST_PREFETCHED)

    def sample(
        self,
        n: Size,
        *,
        mix: Mapping[str, float] | None = None,
        view: View | None = None,
        pick: Pick | None = None,
        fields: FieldNames = None,
        out: Batch | None = None,
    ) -> Batch:
        """Draw a batch.

        A buffer draws from several tasks. Without `mix`, all its tasks count as one: every window is equally
        likely, one shuffled pass covers them all, and priorities compete across them.

        With `mix`, each task gets exactly its share of the rows, and a fractional remainder is drawn at
        random. The rows are grouped in the order of `mix`. Importance weights then correct each row's
        priority against the mean priority of its own task. Where not every step can be picked, that mean is
        estimated from the task's rows in the batch.

        Args:
            n: The number of rows, or a shape such as (20, 256) for 20 batches in one call.
            mix: Each task's share of the rows, such as `{"real": 1, "model": 3}`. Only a buffer takes it.
            view: What to build round each picked step, such as `NStep` or `Sequence`. By default a row is
                the step itself.
            pick: How to choose the steps, such as `Prioritized`. By default they are drawn uniformly, with
                replacement.
            fields: The names of the fields or groups to return. By default all are returned.
            out: A batch from an earlier call with the same arguments, to be filled again. `OnDevice` does
                not take it.

        Returns:
            A dict that is nested like a step. It has an (n, *shape) array for each field, and the steps'
            "ids". A buffer adds "task_ids", which gives each row's task. A view or a pick may add an axis
            or more entries. The arrays belong to the caller.

        Raises:
            EmptyError: There is nothing that the view and the pick could draw. With `mix`, every task that
                has a share above zero must have something.
            ArgumentError: An argument is wrong or does not suit the fields, or a buffer's tasks differ in a
                chosen field.

        Examples:
            >>> batch = task.sample(32, fields=["obs", "rewards"])
            >>> batch["obs"].shape, batch["ids"].shape
            ((32, 3), (32,))
            >>> buffer.sample(4, mix={"demo": 1})["task_ids"]
            array([0, 0, 0, 0])
        """
        shares = None
        if mix is not None:
            shares = self._check_mix(mix)
        elif view is None and pick is None and fields is None and type(n) is int and 0 <= n < MAX_BATCH:
            batch = self._draw_fast(n, out)
            if batch is not None:
                return batch
        request = SampleRequest(self._random, view, pick, fields, out, shares)
        return self._draw(request, request.count(n))

    def batches(
        self,
        n: Size,
        *,
        mix: Mapping[str, float] | None = None,
        view: View | None = None,
        pick: Pick | None = None,
        fields: FieldNames = None,
        prefetch: int | None = None,
        replay_ratio: float | None = None,
        tolerance: float = 0,
        sampled: int | None = None,
    ) -> Batches:
        """Return an endless iterator of batches, which a background thread draws ahead.

        The buffer's `rng_state` and a `Shuffled` move on only when a batch is delivered. So whenever you
        save them, they resume with the first batch that you have not had. After a rewind by any process,
        what was drawn ahead is dropped.

        A run in one thread can be repeated bit for bit. Once the buffer has a seed, or its random state has
        been saved or restored, a write by the iterating thread drops what was drawn ahead. A loop that writes
        before each batch then draws in its own thread. This ends when others are seen to add steps, since
        such a run cannot be repeated anyway.

        With `replay_ratio`, the iterator waits for the writers, also while there is nothing to draw. The rows
        drawn then never exceed `replay_ratio` times the steps added, plus `tolerance`. The steps of all tasks
        that are drawn from count, except those that were evicted before the iterator was made. To resume
        exactly, store `batches.sampled` and pass it back as `sampled=`. A rewind lowers that count by the
        rows that the abandoned steps had earned.

        Args:
            n: The number of rows in each batch, or a shape.
            mix: Each task's share of the rows, as for `sample`. Only a buffer takes it.
            view: What to build round each picked step, as for `sample`.
            pick: How to choose the steps, as for `sample`.
            fields: The names of the fields or groups to return. By default all are returned.
            prefetch: How many batches to draw ahead. The default is 2, or 16 from shards. With 0, no thread
                is started.
            replay_ratio: The most rows to draw for each step that was ever added.
            tolerance: How many rows the draws may be ahead of `replay_ratio`.
            sampled: The iterator's `sampled` from an earlier run, to resume its count.

        Returns:
            An iterator that raises whatever `sample` would. Close it, or use it in a `with` statement.

        Raises:
            ArgumentError: An argument is wrong.

        Examples:
            >>> with task.batches(32) as batches:
            ...     next(batches)["obs"].shape
            (32, 3)
        """
        shares = None if mix is None else self._check_mix(mix)
        request = SampleRequest(self._random, view, pick, fields, shares=shares)
        rows = request.count(n)
        prefetch = self._check_prefetch(prefetch)

        def make_sampler(request: SampleRequest, prefetch: int) -> Callable[[], Batch]:
            return self._make_sampler(request, rows, prefetch)

        source = BatchSource(make_sampler, lambda: self._step_counter(request), self._timeline)
        return self._ITERATOR(source, request, rows, prefetch, replay_ratio, tolerance, sampled)

    @abstractmethod
    def update_priorities(self, batch: Any, priorities: ArrayLike, /) -> None:
        """Set the `priorities` of the steps in a `batch` that was drawn from this source."""


class Selectable(Source):
    """A source over some steps of one task: all that are not discarded, or those of a selection."""

    _criteria: tuple[Criterion, ...] = ()  # A selection's conditions. A task has none.

    @abstractmethod
    def _read(self, request: SampleRequest, ids: Ids | None) -> Batch:
        """Read the steps with these ids, or all steps if `ids` is None."""

    @abstractmethod
    def _update_priorities(self, ids: Ids, priorities: Array) -> None:
        """Set the priorities of these steps. The two arrays have the same shape."""

    @abstractmethod
    def _first_ids(self, ids: Ids) -> Ids:
        """Return the id of the first step of each step's episode.

        Evicted steps are left out. An id that was never given out raises an `IdError`.
        """

    @abstractmethod
    def _make_selection(self, criteria: tuple[Criterion, ...]) -> Any:
        """Return the selection of the whole task's steps that meet all these criteria."""

    @abstractmethod
    def __len__(self) -> int:
        """Return the number of stored steps, without those that are discarded or not selected."""

    def read(
        self, ids: ArrayLike | None = None, *, view: View | None = None, fields: FieldNames = None
    ) -> Batch:
        """Return the steps with the given ids, or all steps.

        Args:
            ids: The steps' ids, in any shape. By default it reads all steps that are not discarded, oldest
                first. A sharded task returns them shard by shard.
            view: With a view, it returns the windows that start at those steps. Without `ids`, it returns
                all windows that exist.
            fields: The names of the fields or groups to return. By default all are returned.

        Returns:
            A batch as from `sample`, whose leading axes are those of `ids`.

        Raises:
            IdError: A step is not stored, is not in this selection, or cannot start the view's window.

        Examples:
            >>> task.read([[0, 1], [5, 6]], fields="rewards")["rewards"].shape
            (2, 2)
        """
        request = SampleRequest(self._random, view, fields=fields)
        return self._read(request, None if ids is None else as_ids(ids))

    @abstractmethod
    def episodes(self) -> dict[str, Array]:
        """List the episodes that have ended, are wholly stored, and have a step in this selection.

        Returns:
            A dict of arrays with an entry for each episode: "first_ids", "lengths", "returns", "terminated",
            and one for each label.
        """

    def select(self, where: Any = None, *, episodes: Any = None) -> Any:
        """Return a live, read-only `Selection` of these steps. Nothing is copied.

        The selection follows the adds, evictions and labels of every process. It can be pickled if its
        functions can.

        - `where=` chooses the *picked* step, and a view is built round that step from its whole episode. A
          sequence that crosses episodes never enters one that is left out. `Recent(k)` counts selected steps.
        - `where=` refuses mutable fields, whose changes a selection cannot see. Label the episodes instead.
        - A selection of a selection has both conditions, and the second function sees only the episodes that
          the first has left.
        - `read(ids)` refuses a step that is not selected. `episodes()` lists the episodes that have a
          selected step.
        - In a local task, ids mean the steps that have them now, and not those that get them after a rewind.
        - A filter is text such as `"version >= 47 and not terminals"`. It is parsed, and never run as code.
        - An episode that lacks a label meets no filter or dict that tests it, except that an unset bool is
          false. A label that no episode has matches nothing.
        - If a function raises or returns no mask, the call raises an `ArgumentError`, and the next call tries
          the function again. It is also an `ArgumentError` if a function reads a variable that has changed
          since the selection was made.
        - If there is nothing to draw, the `EmptyError` says what each condition has left.

        Args:
            where: Which steps can be picked. Pass a filter, a dict of values to equal, ids, or a function.
                The function gets the immutable fields of some steps, and returns a mask. It must judge each
                step by itself.
            episodes: Which of the ended, wholly stored episodes can be picked. Pass a filter, a dict of
                values to equal, the ids of any of their steps, True for all, or a function. The function gets
                the table of `episodes()`, and returns a mask.

        Raises:
            ArgumentError: A filter cannot be read, a function is refused, or a field is unknown or mutable.
                A later call on the selection raises it if the problem shows only with later steps.

        Examples:
            >>> best = task.select(episodes=lambda e: e["returns"] >= np.quantile(e["returns"], 0.9))
            >>> len(best), len(task.select({"terminals": True}))
            (10, 10)
            >>> len(task.select("ids >= 47", episodes="lengths = 10"))
            53
        """
        added = selection_criteria(where, episodes, self._first_ids)
        selection = self._make_selection(self._criteria + added)
        len(selection)  # This evaluates the conditions, so that a wrong one raises here.
        return selection

    def split(self, size: float, seed: int = 0) -> tuple[Any, Any]:
        """Return the selections `(train, val)`, which share no episode and together hold every step.

        Args:
            size: A float is the share of the episodes that go to `val`, chosen by a hash of their identities.
                No episode ever changes sides, not even in a copy by `extend_from`, `copy` or `repair`. An int
                is the exact number of ended episodes in `val`. Those with the lowest hashes are taken, so
                they change as episodes come and go.
            seed: The seed of the hash. Another seed gives another split.

        Raises:
            ArgumentError: The share is not between 0 and 1, or fewer episodes have ended than the count.

        Examples:
            >>> train, val = task.split(2)
            >>> len(train), len(val)
            (80, 20)
        """
        train, val = split_criteria(self._criteria, size, seed, lambda: len(self.episodes()["first_ids"]))
        return self._make_selection((*self._criteria, train)), self._make_selection((*self._criteria, val))

    def update_priorities(self, ids: ArrayLike | Mapping[str, Any], priorities: ArrayLike) -> None:
        """Set the priorities of stored steps.

        Args:
            ids: The steps' ids, or a batch that has them. Evicted ids and -1 are skipped.
            priorities: A priority for each id, for each window of ids, or one for all.

        Raises:
            ArgumentError: A priority is negative or not finite, or `prioritize` was not called.
            IdError: An id was never given out.

        Examples:
            >>> task.prioritize()
            >>> batch = task.sample(32, pick=mr.Prioritized())
            >>> task.update_priorities(batch["ids"], np.abs(batch["rewards"]) + 1e-6)
        """
        steps: Any = ids["ids"] if isinstance(ids, dict) and "ids" in ids else ids
        self._update_priorities(*conform_priorities(steps, priorities))
