"""`Selectable`: what a task and its selections share, whether they are local or sharded."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

from numpy.typing import ArrayLike

from mmreplay._api.base.source import Source
from mmreplay._conditions.criteria import Criterion, selection_criteria, split_criteria
from mmreplay._sampling.choice import FieldNames
from mmreplay._sampling.request import SampleRequest
from mmreplay._sampling.views.view import View
from mmreplay._schema.conversion import conform_priorities
from mmreplay._util.arrays import Array, Ids, as_ids
from mmreplay._util.trees import Batch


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
        - `where=` refuses mutable fields, since nothing tells when they change. Label the episodes instead.
        - A selection of a selection has both conditions, and the second function sees only the episodes that
          the first has left.
        - `read(ids)` refuses a step that is not selected. `episodes()` lists the episodes that have a
          selected step.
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
