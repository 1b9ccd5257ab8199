"""What a local and a sharded task have in common."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, cast

from numpy.typing import ArrayLike

from mmreplay._api.base.selectable import Selectable
from mmreplay._api.base.sink import Sink
from mmreplay._format.record import MAX_ALPHA, checked_attrs
from mmreplay._schema.conversion import merge_keywords
from mmreplay._schema.flags import Ends
from mmreplay._schema.labels import checked_labels
from mmreplay._schema.meaning import Jumps, Meaning
from mmreplay._schema.roles import Roles
from mmreplay._util.arguments import checked_flag, real_number, whole_number
from mmreplay._util.arrays import Array, Ids, as_ids
from mmreplay._util.frozen import freeze
from mmreplay._util.retries import LONGEST_NAP_S, polls
from mmreplay._util.tensors import copy_to_host
from mmreplay._util.trees import Path, flatten
from mmreplay.errors import ArgumentError, WaitTimeoutError


class BaseTask(Selectable, Sink):
    """The methods check their arguments, and leave the work to those of the same name with an underscore."""

    _LONGEST_NAP_S: ClassVar[float] = LONGEST_NAP_S

    @abstractmethod
    def _size_and_capacity(self) -> tuple[int, int | None]:
        """(the stored steps, the capacity if it is known)."""

    @abstractmethod
    def _update(self, ids: Ids, leaves: dict[Path, Any]) -> None: ...

    @abstractmethod
    def _prioritize(self, alpha: float) -> None: ...

    @abstractmethod
    def _semantics(self) -> Meaning: ...

    @abstractmethod
    def _set_semantics(self, wished: Meaning) -> None: ...

    @abstractmethod
    def _first_and_current_attrs(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Copies of (those that it was created with, its present ones)."""

    @abstractmethod
    def _update_attrs(self, attrs: dict[str, Any]) -> None: ...

    @abstractmethod
    def _label(self, ids: Ids, labels: dict[str, Array]) -> None:
        """All are flat."""

    @abstractmethod
    def _episodes(self, with_discarded: bool) -> dict[str, Array]: ...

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
    def attrs(self) -> dict[str, Any]:
        """Its attrs, as a read-only dict. `update_attrs` changes them, and `copy()` gives a plain dict."""
        advice = "task.attrs is read-only; store a value with task.update_attrs(name=value)"
        return cast(dict[str, Any], freeze(self._first_and_current_attrs()[1], advice))

    @property
    @abstractmethod
    def alpha(self) -> float | None:
        """The exponent of the priorities, or None if the task has none."""

    @property
    def roles(self) -> dict[str, str | Path | None]:
        """The name of the field or group that has each role, or None if none has.

        The roles are "obs", "actions", "rewards", "next_obs", "terminals" and "truncations".
        """
        advice = "task.roles is read-only; pass roles= to buffer.task"
        return cast(dict[str, Any], freeze(Roles(self._known_fields(), self._semantics()).shown(), advice))

    @property
    def ends(self) -> Ends | None:
        """Whether "any" or "all" of the agents' flags end an episode; None if it was not told."""
        return self._semantics().ends

    @property
    def jumps(self) -> Jumps:
        """Whether an episode is "cut" where `obs` is not the last `next_obs`, or jumps are "allow"ed."""
        return self._semantics().jumps or "cut"

    def __len__(self) -> int:
        return self._size_and_capacity()[0]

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
        for _ in polls(timeout, self._LONGEST_NAP_S):
            stored, capacity = self._size_and_capacity()
            if stored >= min_steps:
                return
            if capacity is not None and capacity < min_steps:
                raise ArgumentError(
                    f"task {self.name!r} has a capacity of {capacity}, so it never holds {min_steps} steps"
                )
        raise WaitTimeoutError(
            f"task {self.name!r} has {stored} of {min_steps} steps after {timeout} seconds"
        )

    def episodes(self, *, all: bool = False) -> dict[str, Array]:
        """List the episodes that have ended and are wholly stored.

        Args:
            all: List the discarded ones too, with a column "discarded".

        Returns:
            Arrays with an entry for each: "first_ids", "lengths", "returns", "terminated", and each label.

        Examples:
            >>> task.episodes()["lengths"][:3]
            array([10, 10, 10])
        """
        return self._episodes(checked_flag("all", all))

    def label(self, ids: ArrayLike, /, **labels: Any) -> None:
        """Label episodes. It outlasts a kill once the call has returned, and a power cut once committed.

        A label is a column of `episodes()`: bools, numbers or text. Its first value fixes its kind, except
        that whole numbers become floats beside those. An episode that lacks it shows `False`, NaN or `""`.
        An open episode can be labelled. A label goes with its episode's first step; a discard holds until
        the last step is evicted.

        Args:
            ids: Any step of each episode, in any shape. Evicted ids and -1 are skipped.
            labels: Bools, numbers or text: one for each id, or one for all.

        Raises:
            ArgumentError: A value does not fit the ids, or is of another kind than its label's.
            IdError: An id was never given out.

        Examples:
            >>> task.label([3, 15], operator="left", success=[True, False])
            >>> task.episodes()["operator"][:3].tolist()
            ['left', 'left', '']
        """
        ids, labels = copy_to_host(ids, labels)
        self._label((steps := as_ids(ids)).ravel(), checked_labels(labels, steps.shape))

    def discard(self, ids: ArrayLike) -> None:
        """Leave episodes out of `len`, `read()`, `stats`, `episodes()`, every pick and every export.

        It sets the label `discarded`, and `label(ids, discarded=False)` brings them back. They keep their
        room, and `read(ids)` still gives their steps.

        Args:
            ids: As for `label`.

        Examples:
            >>> task.discard(15)
            >>> len(task)
            90
        """
        self.label(ids, discarded=True)

    def update_attrs(self, /, **attrs: Any) -> None:
        """Set some `attrs`, as durably as a step. The task resumes with its first or its present ones.

        Raises:
            ArgumentError: They are not JSON, or too large.

        Examples:
            >>> task.update_attrs(stage=2)
            >>> task.attrs
            {'stage': 2}
        """
        if attrs:
            self._update_attrs(checked_attrs(attrs))

    def update(self, ids: ArrayLike, values: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        """Overwrite mutable fields of stored steps.

        Readers see all the given fields of a step change at once, and a kill leaves no step half updated.

        Args:
            ids: The steps, in any shape. Evicted ids and -1 are skipped.
            values, more: An (*ids.shape, *shape) array for each field, as a mapping or as keywords.

        Raises:
            ArgumentError: A field is not mutable, or its values do not fit it.
            IdError: An id was never given out.

        Examples:
            >>> task.add_field("value", mr.Field((), "float32", default=0, mutable=True))
            >>> task.update([3, 4], value=[0.5, 0.25])
        """
        ids, values = copy_to_host(ids, merge_keywords(values, more))
        self._update(as_ids(ids), flatten(values))

    def prioritize(self, alpha: float = 0.6) -> None:
        """Switch priorities on, for `Prioritized`. Stored steps start at 1; calling it again does nothing.

        Args:
            alpha: A step is drawn in proportion to `priority ** alpha`.

        Raises:
            ArgumentError: The task has priorities with another alpha.
        """
        self._prioritize(real_number("alpha", alpha, 0, MAX_ALPHA))

    @abstractmethod
    def clear(self) -> None:
        """Evict every step. Ids are not given out again."""
