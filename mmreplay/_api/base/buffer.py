"""What a local and a sharded buffer have in common: named tasks, and draws across them."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from numpy.typing import ArrayLike

from mmreplay._api.base.private_access import set_meaning
from mmreplay._api.base.source import Source
from mmreplay._api.base.task import BaseTask
from mmreplay._format.names import escape
from mmreplay._format.record import checked_attrs
from mmreplay._sampling import mixing
from mmreplay._sampling.choice import FieldNames
from mmreplay._sampling.picks.pick import Pick
from mmreplay._sampling.request import MAX_BATCH, SampleRequest
from mmreplay._sampling.views.view import View
from mmreplay._schema.fields import Field, checked_fields, describe_differences
from mmreplay._schema.flags import Ends
from mmreplay._schema.meaning import Jumps, Meaning, checked_semantics
from mmreplay._schema.roles import require_roles_fit
from mmreplay._util.arguments import whole_number
from mmreplay._util.arrays import Array, Ids
from mmreplay._util.classes import Closing
from mmreplay._util.retries import attempts
from mmreplay._util.trees import Batch, Path, flatten
from mmreplay.errors import ArgumentError, EmptyError, StorageError, UnknownTaskError

_T = TypeVar("_T")
_Task = TypeVar("_Task", bound=BaseTask)


class TaskSpec(NamedTuple):
    """The arguments of `task`, checked. What is None may be anything."""

    name: str
    capacity: int | None
    fields: dict[Path, Field] | None
    attrs: dict[str, Any] | None
    meaning: Meaning

    def nearest_attrs(self, task: BaseTask) -> dict[str, Any]:
        """Either those that the task was created with will do, or its present ones."""
        first, present = task._first_and_current_attrs()  # noqa: SLF001 (its buffer's own)
        return first if first == self.attrs else present

    def require(self, capacity: int | None, attrs: Mapping[str, Any], more: Sequence[str] = ()) -> None:
        """Refuse a stored task that differs in these, or in the ways that `more` tells."""
        conflicts, wished = [], attrs if self.attrs is None else self.attrs
        if self.capacity not in (None, capacity):
            conflicts.append(
                f"capacity is {self.capacity}, but stored as {capacity} (task.resize changes it)"
            )
        for key in {**attrs, **wished}:
            if (key in wished, wished.get(key)) != (key in attrs, attrs.get(key)):
                conflicts.append(
                    f"attrs[{key!r}] is {_shown(wished, key)}, but stored as {_shown(attrs, key)}"
                )
        if conflicts or more:
            raise ArgumentError(
                f"task {self.name!r} exists and differs: {'; '.join([*conflicts, *more])}. "
                "Leave the argument out to resume it, or use another name"
            )


class BaseBuffer(Source, Closing, Generic[_Task]):
    @abstractmethod
    def _task_ids(self) -> dict[str, int]:
        """By name, in order of creation."""

    @abstractmethod
    def _create_or_resume(self, wish: TaskSpec) -> tuple[_Task, int | None]:
        """(the task, its capacity). It has the wished fields, unless it had others."""

    @abstractmethod
    def _draw_each(self, request: SampleRequest, names: Sequence[str], n: int) -> Batch:
        """`n` rows from each task, along two leading axes."""

    @abstractmethod
    def _update_priorities(self, parts: list[tuple[int, Ids, Array]]) -> None:
        """For each (task id, ids, priorities)."""

    @property
    @abstractmethod
    def path(self) -> str:
        """Its directory, as an absolute path."""

    def task(
        self,
        name: str,
        *,
        capacity: int | None = None,
        fields: Mapping[str, Any] | None = None,
        attrs: Mapping[str, Any] | None = None,
        roles: Mapping[str, str | Path | None] | None = None,
        ends: Ends | None = None,
        jumps: Jumps | None = None,
    ) -> _Task:
        """Create a task, or resume the one of that name.

        Args:
            name: Any text.
            capacity: The most steps to keep; the oldest are evicted. By default a new task keeps all.
            fields: A dict of `Field` objects, nested like a step. By default the first write decides.
            attrs: JSON data to keep with the task, such as the environment's parameters.
            roles: Which of your fields is "obs", "actions", "rewards", "next_obs", "terminals" or
                "truncations", such as `{"terminals": "is_terminal"}`. None says that no field is. By default
                a role goes to the field of its own name, or else to the one with a usual spelling of it.
            ends: With flags for several agents, whether an episode ends when "any" is done, or when "all"
                are. By default a dict of flags means "all". With an array of flags, views and `episodes`
                ask for it once the agents end at different steps.
            jumps: By default, "cut", an episode is cut where a step's `obs` is not the `next_obs` of the
                step before. Pass "allow" if the observations are normalised or noised between steps.

        Returns:
            The task. It is the same object each time, with its open episode.

        Raises:
            ArgumentError: An argument is wrong, or contradicts what is stored. If `roles`, `ends` or `jumps`
                would move the ends of stored episodes, the message has the command that does that.

        Examples:
            >>> walker = buffer.task("walker", capacity=1000, fields={"obs": mr.Field(17, "float32")})
            >>> buffer.task("walker").capacity
            1000
        """
        escape(name)
        meaning = checked_semantics(roles, ends, jumps)
        wish = TaskSpec(
            name,
            None if capacity is None else whole_number("capacity", capacity, 1),
            None if fields is None else checked_fields(fields),
            None if attrs is None else checked_attrs(attrs),
            meaning,
        )
        if wish.fields is not None:
            require_roles_fit(wish.fields, meaning, meaning.given)
        task, capacity = self._create_or_resume(wish)
        wish.require(
            capacity,
            wish.nearest_attrs(task),
            () if fields is None else describe_differences(fields, flatten(task.fields)),
        )
        if meaning != Meaning():
            set_meaning(task, meaning)
        return task

    @abstractmethod
    def __getitem__(self, name: str) -> _Task:
        """Return the task of that `name`, or raise an `UnknownTaskError`."""

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._task_ids()

    def __iter__(self) -> Iterator[str]:
        return iter(self.tasks)

    @property
    def tasks(self) -> list[str]:
        """The names of all tasks in order of creation, whichever process made them."""
        return list(self._task_ids())

    def _with_all_tasks(self, function: Callable[[dict[str, int]], _T]) -> _T:
        """`function(task ids)`, begun anew if one of the tasks is dropped meanwhile."""
        for _ in attempts():
            task_ids = self._task_ids()
            try:
                return function(task_ids)
            except UnknownTaskError:
                if task_ids == self._task_ids():
                    raise
        raise StorageError(
            "the buffer's tasks are dropped faster than this call can read them; name some in mix="
        )

    def _check_mix(self, mix: Mapping[str, float]) -> dict[str, float] | None:
        return mixing.check_mix(mix)

    def sample_tasks(
        self,
        tasks: int | Iterable[str],
        n: int,
        *,
        view: View | None = None,
        pick: Pick | None = None,
        fields: FieldNames = None,
        out: Batch | None = None,
    ) -> Batch:
        """Draw the same number of rows from each of several tasks, as meta-learning does.

        Args:
            tasks: A list of names, or a count to draw with replacement from the tasks that have data.
            n, view, pick, fields, out: As for a task's `sample`.

        Returns:
            A batch with the leading axes (tasks, n), and "task_ids".

        Raises:
            EmptyError: There is nothing to draw: in any task, or in one that is named.
            ArgumentError: The tasks differ in a chosen field.

        Examples:
            >>> buffer.sample_tasks(5, 32)["obs"].shape
            (5, 32, 3)
        """
        return self._draw_tasks(SampleRequest(self._random, view, pick, fields, out), tasks, n)

    def _draw_tasks(self, request: SampleRequest, tasks: int | Iterable[str], n: int) -> Batch:
        n = whole_number("n", n, 0, MAX_BATCH)
        if isinstance(chosen := mixing.check_tasks(tasks, n), int):
            return self._with_all_tasks(lambda names: self._draw_some(request, list(names), chosen, n))
        return self._draw_each(request, chosen, n)

    def _draw_some(self, request: SampleRequest, names: list[str], count: int, n: int) -> Batch:
        # Looking at every task first would take longer than the batch, and usually all will do.
        while names:
            chosen = [names[i] for i in request.random.integers(0, len(names), count).tolist()]
            try:
                return self._draw_each(request, chosen, n)
            except EmptyError as error:
                with_steps = [name for name in names if len(self[name])]
                names = [name for name in with_steps if name != error.task]
                if error.task is None or (with_steps and not names):
                    raise
        raise EmptyError(mixing.EMPTY_BUFFER)

    def update_priorities(self, batch: Mapping[str, Any], priorities: ArrayLike) -> None:
        """Set the priorities of steps from several tasks. The rows of dropped tasks are skipped.

        Args:
            batch: A batch from this buffer; its "ids" and "task_ids" are enough.
            priorities: One for each id, or one for each window of ids.

        Raises:
            ArgumentError: A priority is negative or not finite, or a task has no priorities.
        """
        self._update_priorities(list(mixing.split_priorities(batch, priorities)))


def _shown(attrs: Mapping[str, Any], key: str) -> str:
    return f"{attrs[key]!r:.60}" if key in attrs else "absent"
