"""`Task`: one log of steps in a local buffer, with its own fields and capacity."""

import copy
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from numpy.typing import ArrayLike

from mmreplay._api import editing
from mmreplay._api.base.editing import Purge
from mmreplay._api.base.task import BaseTask
from mmreplay._api.consumer import Consumer
from mmreplay._api.extending import Extending
from mmreplay._api.handles import TaskHandle
from mmreplay._api.selection import LocalSteps
from mmreplay._api.writer import Writer
from mmreplay._engine.durability import metadata_writer, task_changes
from mmreplay._engine.durability.settled import run_settled
from mmreplay._engine.durability.store import BufferStore
from mmreplay._engine.live import writes
from mmreplay._engine.live.buffer_directory import BufferDirectory
from mmreplay._engine.live.log import TaskLog
from mmreplay._engine.query.episode_table import episode_columns
from mmreplay._format.names import escape
from mmreplay._sampling.batches import sample_task
from mmreplay._sampling.executor import draw_and_execute
from mmreplay._sampling.request import SampleRequest
from mmreplay._schema.conversion import conform, merge_keywords, unpad_ragged
from mmreplay._schema.fields import Field, checked_fields
from mmreplay._schema.jumps import CutPolicy
from mmreplay._schema.keep import Keep
from mmreplay._schema.semantics import TaskSemantics
from mmreplay._util.arguments import whole_number
from mmreplay._util.arrays import Array, Ids
from mmreplay._util.retries import StaleRead
from mmreplay._util.trees import Batch, Path, field_path, flatten, format_path, nest
from mmreplay.errors import ArgumentError, DamagedError, StorageWarning


class Task(Extending, LocalSteps, BaseTask):
    """The steps with ids from `start` to `stop`, whichever process wrote them. `Buffer.task` makes it.

    A task is safe between threads and across `fork`. It is pickled as its name and its buffer's path and
    mode. `add`, `extend` and `end_episode` write one stream. For several environments or threads, use
    `writer`.

    Every call raises a `ClosedError` once the buffer is closed, and an `UnknownTaskError` once the task is
    dropped. The calls that write raise a `ReadOnlyError` in mode "r".
    """

    def __init__(self, handle: TaskHandle) -> None:
        super().__init__(handle)
        self._writer = writer = Writer(handle, is_tasks_own=True)
        self._add_one = writer._appender.add_one  # noqa: SLF001 (`add` calls it directly, which is faster)

    # Properties

    @property
    def id(self) -> int:
        return self._handle.id

    @property
    def start(self) -> int:
        """The id of the oldest stored step."""
        return self._handle.log().bounds()[0]

    @property
    def stop(self) -> int:
        """The id that the next step will get, which is also the number of steps ever added."""
        return self._handle.log().bounds()[1]

    @property
    def capacity(self) -> int | None:
        return self._handle.log().most_steps

    @property
    def keep(self) -> Keep | None:
        retention = self._handle.log().retention
        return retention.keep if retention else None

    @property
    def offered(self) -> int:
        """How many episodes or single steps have been offered to a task with a `keep`. Others have 0."""
        return self._handle.log().cursor.offers

    def _semantics(self) -> TaskSemantics:
        return self._handle.log().semantics

    def _set_semantics(self, semantics: TaskSemantics) -> None:
        log = self._handle.log()
        if self._handle.buffer.mode == "r":
            # Mode "r" cannot store roles, so leave out those that the task has already, if only by default.
            new = {role: path for role, path in semantics.given.items() if log.roles.names.get(role) != path}
            semantics = replace(semantics, given=new)
        if log.semantics.lacks(semantics):
            self._handle.change(task_changes.set_semantics, semantics)

    def _first_and_current_attrs(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return copy.deepcopy(self._handle.run_read(lambda log: (log.attrs, log.current_attrs())))

    def disk_bytes(self) -> int:
        """Return the number of bytes that the task takes on the disk."""

        def measure(store: BufferStore) -> int:
            self._handle.log()  # This raises if the task was dropped.
            return store.root.disk_bytes(escape(self.name))

        return run_settled(self._handle.buffer.store, measure)

    def _known_fields(self) -> dict[Path, Field]:
        return self._handle.log().fields

    # Writing

    def add(self, step: Mapping[str, Any] | None = None, /, **values: Any) -> int:
        """Store one step. It survives a kill once the call has returned.

        The step ends its episode if `terminals` or `truncations` is set, or a field that has one of those
        roles. An `obs` that is not the last step's `next_obs` begins a new episode.

        If the task has no fields yet, they are inferred from the first step:

        - An array keeps its dtype. A `str` becomes text, a Python float `float32`, and a Python int `int64`.
        - Integer rewards become `float32`, since a first reward of `0` says nothing about the next.
        - A Python float becomes `float64` if its field is named like a clock, such as `t` or `wall_time`, or
          if it is 2^16 or more. For observations, actions and rewards that limit is 2^24.
        - bfloat16 and 8-bit floats from PyTorch or JAX become `float32`.
        - Declare the fields yourself if a field's first value may be a Python int and a later one a float.

        Later values are converted to their fields:

        - A float field takes any value that does not overflow it. It refuses a value that it would round by
          1 or more, except in observations, actions and rewards.
        - Any other field takes only values that it holds exactly.
        - Axes of size 1 may be added or missing. Nothing else is broadcast.
        - Lists, anything with `__array__`, tensors on any device and TensorDicts are accepted.

        A step with a missing, unknown or misshapen field is refused, and nothing of it is stored. The values
        are copied during the call, so no other thread or process may change them until it returns.

        Args:
            step: A mapping with a value for each field. It may be nested.
            values: The same values as keywords.

        Returns:
            The step's id. A task with a `keep` stores an episode only at its end, and only if it keeps it.
            The result is -1 for a step that this call has not stored.

        Raises:
            ArgumentError: A field is missing or unknown, or a value does not fit its shape or dtype.
            StorageError: The disk is full.

        Examples:
            >>> buffer.task("new").add(obs=np.zeros(4), actions=1, rewards=0.5, terminals=False)
            0
        """
        return self._add_one(values if step is None else merge_keywords(step, values))

    def writer(
        self, num_envs: int | None = None, *, cut_on_jump: bool = False, after: ArrayLike | None = None
    ) -> Writer:
        """Return a `Writer` with its own open episode, for another environment or a vector of them.

        Args:
            num_envs: The number of environments. Each value then has a leading axis of that length.
            cut_on_jump: Whether to cut the episode where an `obs` differs from its stream's last `next_obs`,
                even if the task allows jumps. Steps that lack either field are then refused.
            after: The `last_ids` of a closed or crashed writer, so that its open episodes go on. Pass it
                only if the environments also go on from where they were.

        Raises:
            ArgumentError: A step in `after` has a successor or a writer already.

        Examples:
            >>> with buffer.task("vector").writer(num_envs=8) as writer:
            ...     ids = writer.add(obs=np.zeros((8, 4)), terminals=np.zeros(8, bool))
        """
        log = self._handle.refresh_to_append()
        writer = Writer(self._handle, num_envs, CutPolicy.of_writer(cut_on_jump), after)
        for path, kind in log.values.kinds.items():
            if kind.max_streams is not None and (writer.num_envs or 1) > kind.max_streams:
                warnings.warn(
                    f"{format_path(path)} of task {self.name!r} is fully deduplicated for up to "
                    f"{kind.max_streams} environments, not {num_envs}, and will take more disk; give a new "
                    "task more capacity",
                    StorageWarning,
                    stacklevel=2,
                )
                break
        return writer

    def _new_writer(self, num_envs: int | None, cutting: CutPolicy) -> Writer:
        return Writer(self._handle, num_envs, cutting)

    def _declare(self, fields: dict[Path, Field]) -> None:
        self._handle.change(task_changes.define_fields, fields)

    def _commit(self) -> None:
        self._handle.buffer.store.flush()

    # Changing what is stored

    def _update(self, ids: Ids, leaves: dict[Path, Any]) -> None:
        timeline = self._handle.last_log.timeline
        # `update_fields` returns False while the task is not prepared for updates.
        while not self._handle.run_update(writes.update_fields, ids, timeline, leaves):
            self._handle.change(task_changes.prepare_updates)

    def _prioritize(self, alpha: float) -> None:
        while (stored := self.alpha) is None:  # A rewind may take the priorities away again.
            self._handle.change(task_changes.prioritize, alpha)
        if stored != alpha:
            raise ArgumentError(
                f"alpha is {alpha}, but task {self.name!r} has priorities with alpha {stored}"
            )

    def _label(self, ids: Ids, labels: dict[str, Array]) -> None:
        handle = self._handle
        timeline = handle.last_log.timeline
        # Labels are refused while it is unclear where episodes end.
        handle.run_read(TaskLog.require_episodes)

        def label(root: BufferDirectory, log: TaskLog) -> None:
            metadata_writer.label_episodes(root, log, handle.without_abandoned(ids, log, timeline), labels)

        handle.change(label)

    def _purge(self, drop_checkpoints: bool, dry_run: bool) -> Purge:
        return editing.purge(self._handle, drop_checkpoints, dry_run)

    def _rewrite(self, ids: Ids, leaves: dict[Path, Any]) -> int:
        return editing.rewrite(self._handle, ids, leaves)

    def _update_attrs(self, attrs: dict[str, Any]) -> None:
        self._handle.change(metadata_writer.update_attrs, attrs)

    def resize(self, capacity: int | None) -> None:
        """Change the capacity. Evicted steps do not come back.

        Args:
            capacity: How many of the newest steps to keep from now on. With None, all are kept. A task with
                a `keep` goes on choosing its steps by that, and always has a capacity.
        """
        capacity = None if capacity is None else whole_number("capacity", capacity, 1)
        if self.keep is None:
            self._handle.run_by_id(self._handle.buffer.store.resize, capacity)
        elif capacity is None:
            raise ArgumentError(f"task {self.name!r} has a `keep`, and so needs a capacity")
        else:
            editing.resize_kept(self._handle, capacity)

    def clear(self) -> None:
        self._handle.run_by_id(self._handle.buffer.store.clear)

    def add_field(
        self,
        name: str | Path,
        field: Field | Mapping[str, Any],
        values: Any = None,
        *,
        start: int | None = None,
    ) -> None:
        """Add a field, or a group of them.

        Writers wait during the call, and must then pass the new field unless it has a default.

        Args:
            name: The field's name. For a field inside a group, pass a tuple of names.
            field: A `Field`, or a dict of them.
            values: A value for each id from `start` to `stop`, also if its step is discarded or erased.
                Without them, the steps get the field's default.
            start: The id that the first value belongs to. Pass it if others may be writing.

        Raises:
            ArgumentError: The name is taken, the stored steps would have no value, or step `start` has been
                evicted.

        Examples:
            >>> task.add_field("advantages", mr.Field((), "float32"), np.zeros(task.stop - task.start))
        """
        first = self.start if start is None else whole_number("start", start, 0)
        path = field_path(name)
        fields = checked_fields(nest([(path, field)]))
        leaves = {} if values is None else flatten(nest([(path, values)]))
        leaves = dict(unpad_ragged(leaves, fields))
        if leaves.keys() <= fields.keys():
            given = {path: field for path, field in fields.items() if path in leaves}
        else:
            given = fields  # Some value has no field. `conform` refuses it, and lists all the fields.

        def rows_for(oldest: int, stop: int) -> dict[Path, Array]:
            """Return the values for the stored range that the task has once its writers are held off."""
            if leaves and oldest != first:
                raise ArgumentError(
                    f"the values begin at step {first}, but task {self.name!r} now begins at step "
                    f"{oldest}; pause the writers, or add a mutable field and fill it with update"
                )
            try:
                return conform(leaves, (stop - oldest,), given, self.name)
            except ArgumentError as error:
                # The number of values is wrong, so say which steps need one.
                if "leading axes" in str(error):
                    error.args = (f"{error}: one for each id from start to stop, discarded steps too",)
                raise

        self._handle.change(task_changes.add_fields, fields, rows_for)

    def drop_field(self, name: str | Path) -> None:
        """Delete a field, or a group of them. Writers wait meanwhile, and must then leave it out.

        Args:
            name: The field's name. For a field inside a group, pass a tuple of names.

        Raises:
            ArgumentError: There is no such field, or it is the only one.
        """
        self._handle.change(task_changes.drop_fields, field_path(name))

    # Reading

    def _draw_fast(self, n: int, out: Batch | None) -> Batch | None:
        try:
            log = self._handle.last_log
            batch = draw_and_execute(log.full_gatherer, self._random, n, out)
            return batch or self._draw_from_step_set(log, n, out)
        except (StaleRead, DamagedError):
            return None

    def _draw(self, request: SampleRequest, n: int) -> Batch:
        return self._handle.run_read(sample_task, request, n)

    def _episodes(self, with_discarded: bool) -> dict[str, Array]:
        return self._handle.run_scan(episode_columns, with_discarded).shown()

    def consumer(self, name: str) -> Consumer:
        """Return the `Consumer` of that name, which takes the steps in order and resumes after a kill.

        Args:
            name: The consumer's name, which may be any text. A new consumer begins at the oldest stored step.

        Raises:
            StorageError: An open consumer has that name, in this process or another.

        Examples:
            >>> with task.consumer("learner") as queue:
            ...     batch = queue.take(64)
            ...     queue.ack()
        """
        return Consumer(self._handle, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return Task, (self._handle,)

    def __repr__(self) -> str:
        return f"<mmreplay.Task {self.name!r} in {self._handle.buffer.path}>"

    def _repr_html_(self) -> str:
        log, count, offsets = self._handle.run_read(lambda log: (log, self._count(log), log.consumers.now()))
        start, stop = log.bounds()
        discarded = stop - start - count
        consumers = [f"{name} at {offset.next_id:,}" for name, offset in offsets.items()]
        facts = {
            "steps": f"{count:,}, of {stop:,} ever added",
            "capacity": f"{log.most_steps:,}" if log.most_steps else "unbounded",
            "keep": str(log.retention.keep) if log.retention else "",
            "discarded or erased steps": f"{discarded:,}" if discarded > 0 else "",
            "priorities": "" if log.alpha is None else f"alpha {log.alpha}",
            "consumers": ", ".join(consumers),
        }
        return self._html_summary(f"Task {self.name!r}", facts)
