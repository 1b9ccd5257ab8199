"""`Sink`, which steps are added to, and `BaseTask`, which has all that a local and a sharded task share."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Protocol, cast

import numpy as np
from numpy.typing import ArrayLike

from mmreplay._api.base.editing import Editable
from mmreplay._api.base.source import Selectable
from mmreplay._format.record import MAX_ALPHA, checked_attrs
from mmreplay._schema.conversion import merge_keywords
from mmreplay._schema.fields import Field
from mmreplay._schema.flags import Ends
from mmreplay._schema.jumps import CutPolicy
from mmreplay._schema.keep import Keep
from mmreplay._schema.labels import checked_labels
from mmreplay._schema.roles import Roles
from mmreplay._schema.semantics import Jumps, TaskSemantics
from mmreplay._util.arguments import checked_flag, real_number, whole_number
from mmreplay._util.arrays import Array, Ids, Mask, as_ids, copy_to_host
from mmreplay._util.classes import PicklesByPublicName
from mmreplay._util.frozen import freeze
from mmreplay._util.retries import LONGEST_NAP_S, polls
from mmreplay._util.trees import Path, flatten, nest
from mmreplay.errors import ArgumentError, WaitTimeoutError


class BaseWriter(Protocol):
    """The calls that a `Writer` and a `ShardedWriter` both have."""

    def add(
        self, step: Mapping[str, Any] | None = None, /, *, where: ArrayLike | None = None, **values: Any
    ) -> Any:
        """Store one step, or one for each environment in the mask `where`."""

    def extend(self, steps: Mapping[str, Any] | None = None, /, **values: Any) -> Ids:
        """Store consecutive steps, and return their ids."""

    def end_episode(self, where: ArrayLike | None = None) -> Any:
        """End the open episodes of the environments in the mask `where`, or of all. Return their last ids."""

    def close(self) -> None:
        """Stop writing, and leave the open episodes cut: they get no end, and no more steps."""


def ended_ids(last_ids: Ids, where: Mask | None, num_envs: int | None) -> Any:
    """Return the result of a writer's `end_episode`, given each stream's last id."""
    ids = last_ids if where is None else np.where(where, last_ids, -1)
    return int(ids[0]) if num_envs is None else ids


class Sink(metaclass=PicklesByPublicName):
    """Anything that steps are added to: a local or a sharded task.

    The class is public for use in type annotations.

    `add`, `extend` and `end_episode` write one stream. For several environments or threads, use `writer`.
    """

    _writer: BaseWriter  # It writes the sink's own stream.

    @abstractmethod
    def _known_fields(self) -> Mapping[Path, Field]:
        """Return the fields by path. There are none until they are declared or inferred."""

    @abstractmethod
    def _declare(self, fields: dict[Path, Field]) -> object:
        """Set the fields. Do nothing if there are fields already."""

    @property
    def fields(self) -> dict[str, Any]:
        """The `Field` objects, nested like a step. The dict is empty until they are declared or inferred."""
        return nest(self._known_fields().items())

    @abstractmethod
    def add(self, step: Mapping[str, Any] | None = None, /, **values: Any) -> Any:
        """Store one step, which is given as a mapping or as keywords."""

    def extend(self, steps: Mapping[str, Any] | None = None, /, **values: Any) -> Ids:
        """Store consecutive steps of one environment, which may span episodes. It stores all or none.

        Args:
            steps: A mapping with an array for each field. The steps lie along axis 0.
            values: The same arrays as keywords.

        Returns:
            The steps' ids.

        Raises:
            ArgumentError: A field is missing or unknown, or its values do not fit its shape or dtype.
            StorageError: The disk is full, or the buffer is open for reading only.

        Examples:
            >>> buffer.task("counts").extend(obs=np.zeros((3, 4)), terminals=[False, False, True])
            array([0, 1, 2])
        """
        return self._writer.extend(steps, **values)

    def end_episode(self) -> int:
        """End the open episode, if there is one, without setting a flag in the data.

        Returns:
            The id of the episode's last step. It is -1 if there is none, or if a `keep` has refused it.
        """
        return int(self._writer.end_episode())

    @abstractmethod
    def writer(self, num_envs: int | None = None, *, cut_on_jump: bool = False) -> BaseWriter:
        """Return a writer with its own open episode, or with one for each of `num_envs` environments.

        With `cut_on_jump`, an `obs` that differs from its stream's last `next_obs` starts a new episode.
        """


class BaseTask(Selectable, Sink, Editable):
    """A task. Its public methods check their arguments, and leave the work to the private ones."""

    _LONGEST_NAP_S: ClassVar[float] = LONGEST_NAP_S  # The longest that `wait` sleeps between two polls.

    def _size_and_capacity(self) -> tuple[int, int | None]:
        """Return `len(self)` and the capacity. The capacity is None if it is unbounded or not known."""
        return len(self), self.capacity

    @abstractmethod
    def _new_writer(self, num_envs: int | None, cutting: CutPolicy) -> BaseWriter:
        """Return a writer that cuts its episodes as `cutting` says."""

    @abstractmethod
    def _commit(self) -> None:
        """Return once the steps that were added are on the disk."""

    @abstractmethod
    def _update(self, ids: Ids, leaves: dict[Path, Any]) -> None:
        """Overwrite mutable fields of these steps. `leaves` has the new values by the field's path."""

    @abstractmethod
    def _prioritize(self, alpha: float) -> None:
        """Switch priorities on, or raise an `ArgumentError` if they are on with another alpha."""

    @abstractmethod
    def _semantics(self) -> TaskSemantics:
        """Return the `roles`, `ends` and `jumps` that the task was given."""

    @abstractmethod
    def _set_semantics(self, given: TaskSemantics) -> None:
        """Store those of the given `roles`, `ends` and `jumps` that the task does not have yet.

        Raise an `ArgumentError` if they contradict the task's, or would move the ends of stored episodes.
        """

    @abstractmethod
    def _first_and_current_attrs(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return copies of the attrs that the task was created with, and of its current ones."""

    @abstractmethod
    def _update_attrs(self, attrs: dict[str, Any]) -> None:
        """Set these attrs, and keep the others."""

    @abstractmethod
    def _label(self, ids: Ids, labels: dict[str, Array]) -> None:
        """Label the episodes of these steps. `ids` and the arrays of the labels have one axis."""

    @abstractmethod
    def _episodes(self, with_discarded: bool) -> dict[str, Array]:
        """Return the table of the episodes that have ended and are wholly stored."""

    @property
    @abstractmethod
    def name(self) -> str:
        """The task's name in its buffer."""

    @property
    @abstractmethod
    def id(self) -> int:
        """A small integer that the buffer gives to no other task, unless a rewind takes it back."""

    @property
    @abstractmethod
    def capacity(self) -> int | None:
        """The most steps that the task keeps, or None if it keeps all."""

    @property
    def keep(self) -> Keep | None:
        """The task's `Reservoir` or `Best`. It is None if the task keeps its newest steps."""
        return None

    @property
    def attrs(self) -> dict[str, Any]:
        """The task's attrs, as a read-only dict. `update_attrs` changes them, and `copy()` is writable."""
        _, current = self._first_and_current_attrs()
        advice = "task.attrs is read-only; store a value with task.update_attrs(name=value)"
        return cast(dict[str, Any], freeze(current, advice))

    @property
    @abstractmethod
    def alpha(self) -> float | None:
        """The exponent of the priorities, or None if the task has none."""

    @property
    def roles(self) -> dict[str, str | Path | None]:
        """The name of the field or group that has each role. It is None for a role that no field has.

        The roles are "obs", "actions", "rewards", "next_obs", "terminals" and "truncations".
        """
        advice = "task.roles is read-only; pass roles= to buffer.task"
        return cast(dict[str, Any], freeze(Roles(self._known_fields(), self._semantics()).shown(), advice))

    @property
    def ends(self) -> Ends | None:
        """Whether an episode ends when "any" agent is done or when "all" are. It is None unless given."""
        return self._semantics().ends

    @property
    def jumps(self) -> Jumps:
        """Whether an `obs` that is not the last `next_obs` cuts the episode ("cut") or not ("allow")."""
        return self._semantics().jumps or "cut"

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
        shortfall = f"{stored} of {min_steps} steps"
        raise WaitTimeoutError(f"task {self.name!r} has {shortfall} after {timeout} seconds")

    def episodes(self, *, all: bool = False) -> dict[str, Array]:
        """List the episodes that have ended and are wholly stored.

        Args:
            all: Whether to list the discarded episodes too, with a column "discarded".

        Returns:
            A dict of arrays with an entry for each episode: "first_ids", "lengths", "returns", "terminated",
            and one for each label.

        Examples:
            >>> task.episodes()["lengths"][:3]
            array([10, 10, 10])
        """
        return self._episodes(checked_flag("all", all))

    def label(self, ids: ArrayLike, /, **labels: Any) -> None:
        """Label episodes. A label survives a kill once the call has returned, and a power cut once committed.

        A label is a column of `episodes()` that holds bools, numbers or text. Its first value fixes its kind,
        except that a label of whole numbers turns into floats when it is given a float. An episode that lacks
        the label shows `False`, NaN or `""`.

        An open episode can be labelled. A label is lost when its episode's first step is evicted, but a
        discard holds until the last step is evicted.

        Args:
            ids: The id of any step of each episode, in any shape. Evicted ids and -1 are skipped.
            labels: The values of each label, by its name. Pass a value for each id, or one for all.

        Raises:
            ArgumentError: A value does not fit the ids, or is of another kind than its label's.
            IdError: An id was never given out.

        Examples:
            >>> task.label([3, 15], operator="left", success=[True, False])
            >>> task.episodes()["operator"][:3].tolist()
            ['left', 'left', '']
        """
        ids, labels = copy_to_host(ids, labels)
        steps = as_ids(ids)
        self._label(steps.ravel(), checked_labels(labels, steps.shape))

    def discard(self, ids: ArrayLike) -> None:
        """Leave episodes out of `len`, `read()`, `stats`, `episodes()`, every pick and every export.

        This sets the label `discarded`, so `label(ids, discarded=False)` brings them back. They keep their
        space, and `read(ids)` still gives their steps, until `purge` erases them.

        Args:
            ids: The id of any step of each episode, in any shape. Evicted ids and -1 are skipped.

        Examples:
            >>> task.discard(15)
            >>> len(task)
            90
        """
        self.label(ids, discarded=True)

    def update_attrs(self, /, **attrs: Any) -> None:
        """Set some attrs, and keep the others. They are stored as durably as a step.

        When you reopen the task, pass either the attrs that you created it with or the updated ones.

        Args:
            attrs: The new values, by name.

        Raises:
            ArgumentError: The values are not JSON data, or are too large.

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
            ids: The steps' ids, in any shape. Evicted ids and -1 are skipped.
            values: A mapping with an (*ids.shape, *shape) array for each field to overwrite.
            more: The same arrays as keywords.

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
        """Switch priorities on, so that `Prioritized` can draw from the task.

        The stored steps start with a priority of 1. Calling it again does nothing.

        Args:
            alpha: A step is drawn in proportion to `priority ** alpha`.

        Raises:
            ArgumentError: The task has priorities with another alpha.
        """
        self._prioritize(real_number("alpha", alpha, 0, MAX_ALPHA))

    @abstractmethod
    def clear(self) -> None:
        """Evict every step. Ids are not given out again."""
