"""`BaseBuffer`: what a local and a sharded buffer share, which is named tasks and draws across them."""

# A buffer uses the private methods of its own tasks.
# ruff: noqa: SLF001

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Generic, NamedTuple, TypeVar

from numpy.typing import ArrayLike

from mmreplay._api.base.source import Source
from mmreplay._api.base.task import BaseTask
from mmreplay._format.names import escape
from mmreplay._format.record import checked_attrs
from mmreplay._sampling import mixing
from mmreplay._sampling.batches import EMPTY_BUFFER
from mmreplay._sampling.picks.pick import Pick
from mmreplay._sampling.plan import FieldNames
from mmreplay._sampling.request import MAX_BATCH, SampleRequest
from mmreplay._sampling.views.view import View
from mmreplay._schema.fields import Field, checked_fields, describe_differences
from mmreplay._schema.flags import Ends
from mmreplay._schema.keep import Keep, checked_keep
from mmreplay._schema.roles import require_roles_fit
from mmreplay._schema.semantics import Jumps, TaskSemantics, checked_semantics
from mmreplay._util.arguments import whole_number
from mmreplay._util.arrays import Array, Ids
from mmreplay._util.classes import Closing
from mmreplay._util.retries import attempts
from mmreplay._util.trees import Batch, Path, flatten
from mmreplay.errors import ArgumentError, EmptyError, StorageError, UnknownTaskError

_T = TypeVar("_T")
_Task = TypeVar("_Task", bound=BaseTask)

_TRIES_FOR_A_TASK = 5  # How often `task` tries to get a task that other processes keep removing.


class TaskSpec(NamedTuple):
    """The checked arguments of `Buffer.task`. An argument that is None matches whatever is stored."""

    name: str
    capacity: int | None
    fields: dict[Path, Field] | None
    attrs: dict[str, Any] | None
    semantics: TaskSemantics
    keep: Keep | None = None

    def require(
        self, capacity: int | None, both_attrs: Sequence[dict[str, Any]], other_conflicts: Sequence[str] = ()
    ) -> None:
        """Raise an `ArgumentError` that lists how a stored task differs from the spec, if it does.

        `both_attrs` has the task's first and its current attrs; the spec may match either of the two.
        `other_conflicts` describes how the task's fields and its `keep` differ.
        """
        conflicts = []
        if self.capacity not in (None, capacity):
            remedy = "task.resize changes it"
            conflicts.append(f"capacity is {self.capacity}, but stored as {capacity} ({remedy})")
        first, current = both_attrs
        attrs = first if first == self.attrs else current
        # A spec without attrs asks for the stored ones, and so has no conflict.
        given = attrs if self.attrs is None else self.attrs
        for key in {**attrs, **given}:
            if key not in given or key not in attrs or given[key] != attrs[key]:
                wanted, stored = _format_attr(given, key), _format_attr(attrs, key)
                conflicts.append(f"attrs[{key!r}] is {wanted}, but stored as {stored}")
        conflicts += other_conflicts
        if conflicts:
            raise ArgumentError(
                f"task {self.name!r} exists and differs: {'; '.join(conflicts)}. "
                "Leave the argument out to resume it, or use another name"
            )


class BaseBuffer(Source, Closing, Generic[_Task]):
    """A set of named tasks of the class `_Task`. Its batches have rows from several of them."""

    @abstractmethod
    def _task_ids(self) -> dict[str, int]:
        """Return the id of each task by its name, in order of creation."""

    @abstractmethod
    def _create_or_resume(self, spec: TaskSpec) -> tuple[_Task, int | None]:
        """Create the task unless it exists, and return it with its stored capacity.

        A task that has no fields yet gets those of the spec. The caller compares all else with the spec.
        """

    @abstractmethod
    def _draw_each(self, request: SampleRequest, names: Sequence[str], n: int) -> Batch:
        """Draw `n` rows from each named task. The batch's leading axes are (tasks, n)."""

    @abstractmethod
    def _update_priorities(self, parts: list[tuple[int, Ids, Array]]) -> None:
        """Set priorities in several tasks. Each part is (task id, step ids, priorities)."""

    @property
    @abstractmethod
    def path(self) -> str:
        """The absolute path of the buffer's directory."""

    def task(
        self,
        name: str,
        capacity: int | None = None,
        *,
        keep: Keep | None = None,
        fields: Mapping[str, Any] | None = None,
        attrs: Mapping[str, Any] | None = None,
        roles: Mapping[str, str | Path | None] | None = None,
        ends: Ends | None = None,
        jumps: Jumps | None = None,
    ) -> _Task:
        """Create a task, or resume the one of that name.

        Args:
            name: The task's name, which may be any text.
            capacity: The most steps to keep; the oldest are evicted. By default a new task keeps all.
            keep: A `Reservoir` or a `Best`, to have the task keep an even sample or the best, in place of its
                newest steps. It needs a capacity, and cannot be changed later.
            fields: A dict of `Field` objects, nested like a step. By default they are inferred from the
                first write.
            attrs: JSON data to keep with the task, such as the environment's parameters.
            roles: Which of your fields is "obs", "actions", "rewards", "next_obs", "terminals" or
                "truncations", such as `{"terminals": "is_terminal"}`. None says that no field has that role.
                By default a role goes to the field of its own name, or else to one with a usual spelling.
            ends: Whether an episode of several agents ends when "any" agent is done, or when "all" are. A
                dict of flags means "all" by default. An array of flags has no default, so views and
                `episodes` ask for `ends` once the agents end at different steps.
            jumps: With "cut", the default, an episode is cut where a step's `obs` is not the `next_obs` of
                the step before. Pass "allow" if the observations are normalised or noised between steps.

        Returns:
            The task. Every call returns the same object, so its open episode goes on.

        Raises:
            ArgumentError: An argument is wrong, or contradicts what is stored. If `roles`, `ends` or `jumps`
                would move the ends of stored episodes, the message has the command that does that.

        Examples:
            >>> walker = buffer.task("walker", capacity=1000, fields={"obs": mr.Field(17, "float32")})
            >>> buffer.task("walker").capacity
            1000
        """
        escape(name)  # This refuses a name that no task can have.
        semantics = checked_semantics(roles, ends, jumps)
        spec = TaskSpec(
            name,
            None if capacity is None else whole_number("capacity", capacity, 1),
            None if fields is None else checked_fields(fields),
            None if attrs is None else checked_attrs(attrs),
            semantics,
            checked_keep(keep),
        )
        if spec.fields is not None:
            require_roles_fit(spec.fields, semantics, semantics.given)
        for _ in range(_TRIES_FOR_A_TASK - 1):
            with suppress(UnknownTaskError):  # A rewind or a drop has removed the task meanwhile.
                return self._task_as_specified(spec, fields)
        return self._task_as_specified(spec, fields)

    def _task_as_specified(self, spec: TaskSpec, fields: Mapping[str, Any] | None) -> _Task:
        """Create or resume a task, and refuse one that differs. `fields` are as the user wrote them."""
        task, stored_capacity = self._create_or_resume(spec)
        conflicts = [] if fields is None else list(describe_differences(fields, flatten(task.fields)))
        if spec.keep not in (None, task.keep):
            conflicts.append(f"keep is {spec.keep}, but stored as {task.keep} (extend_from fills a new task)")
        spec.require(stored_capacity, task._first_and_current_attrs(), conflicts)
        if spec.semantics != TaskSemantics():
            task._set_semantics(spec.semantics)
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
        """The names of all tasks in order of creation, including those that other processes created."""
        return list(self._task_ids())

    def _with_all_tasks(self, function: Callable[[dict[str, int]], _T]) -> _T:
        """Return `function(task ids by name)`. Call it again if one of the tasks is dropped meanwhile."""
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
            tasks: A list of names, or a number of tasks to draw with replacement from those that have steps.
            n: The number of rows from each task.
            view: What to build round each picked step, as for `sample`.
            pick: How to choose the steps, as for `sample`.
            fields: The names of the fields or groups to return. By default all are returned.
            out: A batch from an earlier call with the same arguments, to be filled again.

        Returns:
            A batch whose leading axes are (tasks, n). Its "task_ids" gives each row's task.

        Raises:
            EmptyError: No task has anything to draw, or a task that is named has nothing.
            ArgumentError: The tasks differ in a chosen field.

        Examples:
            >>> buffer.sample_tasks(5, 32)["obs"].shape
            (5, 32, 3)
        """
        return self._draw_tasks(SampleRequest(self._random, view, pick, fields, out), tasks, n)

    def _draw_tasks(self, request: SampleRequest, tasks: int | Iterable[str], n: int) -> Batch:
        """Do the work of `sample_tasks`, for a request that a wrapper may have changed."""
        n = whole_number("n", n, 0, MAX_BATCH)
        wanted = mixing.check_tasks(tasks, n)
        if isinstance(wanted, int):
            return self._with_all_tasks(lambda names: self._draw_random_tasks(request, [*names], wanted, n))
        return self._draw_each(request, wanted, n)

    def _draw_random_tasks(self, request: SampleRequest, names: list[str], count: int, n: int) -> Batch:
        """Choose `count` of the named tasks with replacement, and draw `n` rows from each.

        Looking at every task first would take longer than the batch, and usually all have enough steps. So it
        draws first, and leaves out the tasks that have nothing to draw only after a draw has failed.
        """
        while names:
            chosen = [names[i] for i in request.random.integers(0, len(names), count).tolist()]
            try:
                return self._draw_each(request, chosen, n)
            except EmptyError as error:
                with_steps = [name for name in names if len(self[name])]
                names = [name for name in with_steps if name != error.task]
                # Pass on an error that names no task, or that names the last task that has steps.
                if error.task is None or (with_steps and not names):
                    raise
        raise EmptyError(EMPTY_BUFFER)

    def update_priorities(self, batch: Mapping[str, Any], priorities: ArrayLike) -> None:
        """Set the priorities of steps from several tasks. The rows of dropped tasks are skipped.

        Args:
            batch: A batch from this buffer. Only its "ids" and "task_ids" are used.
            priorities: A priority for each id, or for each window of ids.

        Raises:
            ArgumentError: A priority is negative or not finite, or a task has no priorities.
        """
        self._update_priorities(list(mixing.split_priorities(batch, priorities)))


def _format_attr(attrs: Mapping[str, Any], key: str) -> str:
    return f"{attrs[key]!r:.60}" if key in attrs else "absent"
