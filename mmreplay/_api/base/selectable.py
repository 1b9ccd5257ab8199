"""What tasks and their selections have in common, local or sharded."""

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
    """Some steps of one task."""

    _criteria: tuple[Criterion, ...] = ()

    @abstractmethod
    def _read(self, request: SampleRequest, ids: Ids | None) -> Batch: ...

    @abstractmethod
    def _update_priorities(self, ids: Ids, priorities: Array) -> None: ...

    @abstractmethod
    def _first_ids(self, ids: Ids) -> Ids:
        """Those of the episodes of these steps, less the evicted. It refuses an id that was never issued."""

    @abstractmethod
    def _make_selection(self, criteria: tuple[Criterion, ...]) -> Any:
        """The selection of the task that has these criteria."""

    @abstractmethod
    def __len__(self) -> int: ...

    def __bool__(self) -> bool:
        """True even when empty, so that `task or other` means what it seems to."""
        return True

    def read(
        self, ids: ArrayLike | None = None, *, view: View | None = None, fields: FieldNames = None
    ) -> Batch:
        """Return given steps, or all of them.

        Args:
            ids: The steps, in any shape. By default all but the discarded, oldest first (shard by shard).
            view: Return the windows that start at those steps. Without `ids`, all windows that exist.
            fields: The names of the fields or groups to return. By default all.

        Returns:
            A batch as from `sample`, whose leading axes are those of `ids`.

        Raises:
            IdError: A step is not stored, is not in this selection, or cannot start the view's window.

        Examples:
            >>> task.read([[0, 1], [5, 6]], fields="rewards")["rewards"].shape
            (2, 2)
        """
        return self._read(
            SampleRequest(self._random, view, None, fields), None if ids is None else as_ids(ids)
        )

    @abstractmethod
    def episodes(self) -> dict[str, Array]:
        """List the episodes that have ended, are wholly stored, and have a step in this selection.

        Returns:
            Arrays with an entry for each: "first_ids", "lengths", "returns", "terminated", and each label.
        """

    def select(self, where: Any = None, *, episodes: Any = None) -> Any:
        """Return a live, read-only `Selection` of these steps. Nothing is copied.

        It follows adds, evictions and labels from any process. It pickles if its functions do.

        - `where=` chooses the *picked* step, and a view is built round that from its whole episode. A
          sequence that crosses episodes never enters one that is left out. `Recent(k)` counts selected steps.
        - `where=` refuses mutable fields, since nothing tells when they change. Label the episodes instead.
        - A selection of a selection has both conditions, and the second function sees only the episodes that
          the first has left.
        - `read(ids)` refuses a step that is not selected. `episodes()` lists those that have a selected step.
        - A filter is text such as `"version >= 47 and not terminals"`. It is parsed, and never run as code.
        - An episode that lacks a label meets no filter or dict that tests it, except that an unset bool is
          false. A label that no episode has matches nothing.
        - A function that raises, or returns no mask, gives an `ArgumentError`, and is tried again at the next
          call. So does one that reads a variable which has changed since the selection was made.
        - With nothing to draw, the `EmptyError` says what each condition has left.

        Args:
            where: Which steps can be picked. A filter; or a function from the immutable fields of some steps
                to a mask, which must judge each step by itself; or a dict of values to equal; or ids.
            episodes: Which ended, wholly stored episodes. A filter; or a function from the table of
                `episodes()` to a mask; or a dict of values to equal; or ids of any of their steps; or True
                for all.

        Raises:
            ArgumentError: A filter cannot be read, a function is refused, or a field is unknown or mutable.
                A later call raises this too, if that happens on later steps.

        Examples:
            >>> best = task.select(episodes=lambda e: e["returns"] >= np.quantile(e["returns"], 0.9))
            >>> len(best), len(task.select({"terminals": True}))
            (10, 10)
            >>> len(task.select("ids >= 47", episodes="lengths = 10"))
            53
        """
        len(
            selection := self._make_selection(
                self._criteria + selection_criteria(where, episodes, self._first_ids)
            )
        )
        return selection

    def split(self, size: float, seed: int = 0) -> tuple[Any, Any]:
        """Return the selections `(train, val)`, which share no episode and together hold every step.

        Args:
            size: A float is the share of the episodes that go to `val`, by a hash of their identities. None
                ever changes sides, not even in a copy by `extend_from`, `copy` or `repair`. An int is an
                exact count of ended episodes: those with the lowest hashes, so they change as episodes come
                and go.
            seed: Another gives another split.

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
            ids: The steps, or a batch with their "ids". Evicted ids and -1 are skipped.
            priorities: One for each id, one for each window of ids, or one for all.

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
