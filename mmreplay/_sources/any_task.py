"""What a local and a sharded task have in common."""

import time
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from numpy.typing import ArrayLike

from mmreplay._base.arguments import Array, Batch, Ids, Path, as_ids, flatten, real_number, whole_number
from mmreplay._base.conversion import conform_priorities, merged
from mmreplay._base.tensors import on_host
from mmreplay._format.record import MAX_ALPHA
from mmreplay._sampling.batches import Request
from mmreplay._sampling.choice import FieldNames
from mmreplay._sampling.views import View
from mmreplay._sources.sink import Sink
from mmreplay._sources.source import Source
from mmreplay.errors import ArgumentError, WaitTimeoutError


class AnyTask(Source, Sink):
    """The methods check their arguments, and leave the work to those of the same name with an underscore."""

    _LONGEST_NAP_S: ClassVar[float] = 0.02

    @abstractmethod
    def _fill(self) -> tuple[int, int | None]:
        """(the stored steps, the capacity if it is known)."""

    @abstractmethod
    def _read(self, request: Request, ids: Ids | None) -> Batch: ...

    @abstractmethod
    def _update(self, ids: Ids, leaves: dict[Path, Any]) -> None: ...

    @abstractmethod
    def _prioritize(self, alpha: float) -> None: ...

    @abstractmethod
    def _update_priorities(self, ids: Ids, priorities: Array) -> None: ...

    @property
    @abstractmethod
    def name(self) -> str:
        """Its name in its buffer."""

    @property
    @abstractmethod
    def id(self) -> int:
        """A small integer that the buffer never gives to another task."""

    @property
    @abstractmethod
    def capacity(self) -> int | None:
        """The most steps that it keeps, or None if it keeps all."""

    @property
    @abstractmethod
    def attrs(self) -> dict[str, Any]:
        """A copy of the attrs that the task was created with. Changing the copy changes nothing."""

    @property
    @abstractmethod
    def alpha(self) -> float | None:
        """The exponent of the priorities, or None if the task has none."""

    def __len__(self) -> int:
        return self._fill()[0]

    def __bool__(self) -> bool:
        """True even when empty, so that `task or other` means what it seems to."""
        return True

    def wait(self, min_steps: int, timeout: float | None = None) -> None:
        """Block until writers in any process have stored enough steps.

        Args:
            min_steps: How many steps the task must hold.
            timeout: The most seconds to wait. By default there is no limit.

        Raises:
            WaitTimeoutError: The time is up.
            ArgumentError: The capacity is below `min_steps`.
        """
        min_steps = whole_number("min_steps", min_steps, 0)
        deadline = None if timeout is None else time.monotonic() + real_number("timeout", timeout, 0)
        nap_s = 1e-4
        while True:
            stored, capacity = self._fill()
            if stored >= min_steps:
                return
            if capacity is not None and capacity < min_steps:
                raise ArgumentError(
                    f"task {self.name!r} has a capacity of {capacity}, so it never holds {min_steps} steps"
                )
            if deadline is not None and time.monotonic() >= deadline:
                raise WaitTimeoutError(
                    f"task {self.name!r} has {stored} of {min_steps} steps after {timeout} seconds"
                )
            time.sleep(nap_s)
            nap_s = min(2 * nap_s, self._LONGEST_NAP_S)

    def read(
        self, ids: ArrayLike | None = None, *, view: View | None = None, fields: FieldNames = None
    ) -> Batch:
        """Return given steps, or all of them.

        Args:
            ids: The steps, in any shape. By default all that are stored, oldest first (shard by shard).
            view: Return the windows that start at those steps. Without `ids`, all windows that exist.
            fields: The names of the fields or groups to return. By default all.

        Returns:
            A batch as from `sample`, whose leading axes are those of `ids`.

        Raises:
            IdError: A step is not stored, or cannot start the view's window.

        Example:
            >>> task.read([[0, 1], [5, 6]], fields="rewards")["rewards"].shape
            (2, 2)
        """
        return self._read(Request(self._random, view, None, fields), None if ids is None else as_ids(ids))

    @abstractmethod
    def episodes(self) -> dict[str, Array]:
        """List the episodes that have ended and are wholly stored.

        Returns:
            Arrays with an entry for each: "first_ids", "lengths", "returns" and "terminated".

        Example:
            >>> task.episodes()["lengths"][:3]
            array([10, 10, 10])
        """

    def update(self, ids: ArrayLike, values: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        """Overwrite mutable fields of stored steps.

        Args:
            ids: The steps, in any shape. Evicted ids and -1 are skipped.
            values, more: An (*ids.shape, *shape) array for each field, as a mapping or as keywords.

        Raises:
            ArgumentError: A field is not mutable, or its values do not fit it.
            IdError: An id was never given out.

        Example:
            >>> task.add_field("value", mr.Field((), "float32", default=0, mutable=True))
            >>> task.update([3, 4], value=[0.5, 0.25])
        """
        ids, values = on_host(ids, merged(values, more))
        self._update(as_ids(ids), flatten(values))

    def prioritize(self, alpha: float = 0.6) -> None:
        """Switch priorities on, for `Prioritized`. Stored steps start at 1; calling it again does nothing.

        Args:
            alpha: A step is drawn in proportion to `priority ** alpha`.

        Raises:
            ArgumentError: The task has priorities with another alpha.
        """
        self._prioritize(real_number("alpha", alpha, 0, MAX_ALPHA))

    def update_priorities(self, ids: ArrayLike | Mapping[str, Any], priorities: ArrayLike) -> None:
        """Set the priorities of stored steps.

        Args:
            ids: The steps, or a batch with their "ids". Evicted ids and -1 are skipped.
            priorities: One for each id, one for each window of ids, or one for all.

        Raises:
            ArgumentError: A priority is negative or not finite, or `prioritize` was not called.
            IdError: An id was never given out.

        Example:
            >>> task.prioritize()
            >>> batch = task.sample(32, pick=mr.Prioritized())
            >>> task.update_priorities(batch["ids"], np.abs(batch["rewards"]) + 1e-6)
        """
        steps: Any = ids["ids"] if isinstance(ids, dict) and "ids" in ids else ids
        self._update_priorities(*conform_priorities(steps, priorities))

    @abstractmethod
    def clear(self) -> None:
        """Evict every step. Ids are not given out again."""
