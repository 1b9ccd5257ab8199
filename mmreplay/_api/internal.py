"""What the formats, the bridges and the commands may ask of a buffer, beyond its public calls.

Those layers do not import the engine, and never hold a `TaskLog`. They name a task or a selection, and get
plain values or the `Steps` protocol back. A function here that reads steps begins again if another process
evicts them or changes the fields meanwhile.
"""

# The methods that are used here are private so that users do not see them.
# ruff: noqa: SLF001

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np

from mmreplay._api.base.source import Source
from mmreplay._api.base.task import BaseTask, BaseWriter, Sink
from mmreplay._api.buffer import Buffer, open, store_of
from mmreplay._api.checkpoint import Checkpoint, record_of
from mmreplay._api.selection import LocalSteps, handle_of, step_set_of
from mmreplay._api.stream_appender import StreamAppender
from mmreplay._api.task import Task
from mmreplay._api.timeline_guard import TimelineGuard as TimelineGuard  # `guard_timeline` returns one.
from mmreplay._conditions.columns import EpisodeColumns
from mmreplay._engine.copies.buffers.repository import BackupRepository
from mmreplay._engine.copies.steps.copier import splice
from mmreplay._engine.copies.steps.source import require_intact
from mmreplay._engine.durability import task_creation
from mmreplay._engine.editing import previews
from mmreplay._engine.editing.previews import StepCensus as StepCensus  # `census_of` returns one.
from mmreplay._engine.live.buffer_directory import BufferDirectory
from mmreplay._engine.live.log import TaskLog
from mmreplay._engine.query import boundaries
from mmreplay._engine.query.boundaries import EpisodeOrder as EpisodeOrder  # `order_episodes` returns one.
from mmreplay._engine.query.boundaries import order_by_episode
from mmreplay._engine.query.episode_table import episode_columns
from mmreplay._files import staging
from mmreplay._format.links import is_marked_end
from mmreplay._format.manifest import Manifest
from mmreplay._format.names import RUNTIME
from mmreplay._sampling.executor import UNPADDED
from mmreplay._sampling.reading import read
from mmreplay._sampling.request import SampleRequest
from mmreplay._sampling.steps import Random, Steps, StepSet
from mmreplay._schema.fields import Field
from mmreplay._schema.jumps import AS_THE_TASK, CutPolicy
from mmreplay._schema.keep import Keep
from mmreplay._schema.labels import Label
from mmreplay._schema.semantics import TaskSemantics
from mmreplay._util.arrays import Array, Ids, Mask
from mmreplay._util.classes import Closing
from mmreplay._util.retries import StaleRead
from mmreplay._util.trees import Batch, Path, flatten, nest
from mmreplay.errors import ArgumentError, ArgumentTypeError, ExistsError

_T = TypeVar("_T")

Attrs = dict[str, Any]


# Any source or task, local or sharded


def require_instance(name: str, value: _T, kind: Callable[..., Any], what: str) -> _T:
    """Return `value`, or raise an `ArgumentTypeError` unless it is an instance of the class `kind`.

    For the message, `name` is the name of the argument, and `what` describes the class, such as "a task".
    """
    if kind not in type(value).__mro__:
        raise ArgumentTypeError(f'{name} must be {what}, such as buffer.task("name"), not {value!r:.60}')
    return value


def random_of(source: Source) -> Random:
    """Return the random generator that a source draws with."""
    return source._random


def draw_from(source: Source, request: SampleRequest, n: int) -> Batch:
    """Draw `n` rows with the request's random generator, which need not be the source's."""
    return source._draw(request, n)


def step_counts_of(source: Source) -> tuple[int, int]:
    """Return (steps evicted, steps ever added). For a local task, those are its `start` and `stop`."""
    return source._step_counter(SampleRequest(source._random, None))()


def declare_fields(sink: Sink, fields: dict[Path, Field]) -> None:
    """Give a task these fields, unless it has fields already."""
    if not sink.fields:
        sink._declare(fields)


def set_semantics(task: BaseTask, semantics: TaskSemantics) -> None:
    """Set a task's `roles`, `ends` and `jumps`, as `buffer.task` does."""
    task._set_semantics(semantics)


def new_writer(task: BaseTask, num_envs: int, cutting: CutPolicy) -> BaseWriter:
    """Return a writer for `num_envs` streams, which cuts their episodes as `cutting` says."""
    return task._new_writer(num_envs, cutting)


def commit(task: BaseTask) -> None:
    """Return once the steps that were added to the task are on the disk."""
    task._commit()


# Everything below is for local buffers only.


def buffer_of(source: LocalSteps) -> Buffer:
    """Return the open buffer of a task or selection. Closing it would close the user's own."""
    return Buffer(handle_of(source).buffer)


def checkpoint_ids_of(buffer: Buffer) -> list[str]:
    """Return the ids of the checkpoints in a buffer's directory, without reading any."""
    return store_of(buffer).root.checkpoint_ids()


def file_names_of(checkpoint: Checkpoint) -> list[str]:
    """Return the keys of `checkpoint.files`, without checking or fetching the files."""
    return list(record_of(checkpoint).files.names)


def timeline_of(buffer: Buffer) -> int:
    """Return a number that rises with each rewind of the buffer."""
    return store_of(buffer).root.timeline()


def guard_timeline(buffer: Buffer, call: str) -> TimelineGuard:
    """Return a context that raises `RewoundError` if the buffer is rewound during that `call`."""
    return TimelineGuard(buffer._handle, call)


def uid_of(buffer: Buffer) -> str:
    """Return the id that tells a buffer from others. Its snapshots have the same one."""
    store = store_of(buffer)
    store.check(writing=False)
    return store.root.catalog().uid  # A rewind may have changed it since the buffer was opened.


def newest_backup(
    url: str, storage_options: Mapping[str, Any] | None, is_wanted: Callable[[Manifest], bool]
) -> tuple[int, Manifest] | None:
    """Return the number and the manifest of the newest backup or checkpoint at a URL that is wanted."""
    with BackupRepository(url, storage_options) as repository:
        for number in reversed(repository.numbers()):
            manifest = repository.manifest(number)
            if is_wanted(manifest):
                return number, manifest
    return None


# A task's state. For a selection, these describe its whole task.


def steps_of(source: LocalSteps) -> Steps:
    """Return the task as it is now, for its fields, roles and range. To read values, use `run_on_steps`."""
    return handle_of(source).log()


def attrs_of(source: LocalSteps) -> Attrs:
    """Return the task's current attrs. The caller must not change the values."""
    return handle_of(source).run_read(TaskLog.current_attrs)


def labels_of(source: LocalSteps) -> Mapping[str, Label]:
    """Return the task's labels by name, including the one that marks discarded episodes."""

    def read_labels(log: TaskLog) -> Mapping[str, Label]:
        return log.labels.now()

    return handle_of(source).run_read(read_labels)


def census_of(source: LocalSteps, reads_steps: bool = True) -> StepCensus:
    """Count the task's stored, discarded, displaced and erased steps."""
    return handle_of(source).run_scan(previews.count_steps, reads_steps)


def keep_of(source: LocalSteps) -> tuple[Keep, int, int] | None:
    """Return the task's `keep`, its capacity and its count of offers, or None if it has no `keep`."""
    log = handle_of(source).log()
    return (log.retention.keep, log.retention.capacity, log.cursor.offers) if log.retention else None


def discarded_episodes(source: LocalSteps) -> Ids:
    """Return the first ids of the discarded episodes that have a step which a purge would erase."""
    return handle_of(source).run_scan(previews.discarded_first_ids)


def is_half_purged(task: Task) -> bool:
    """Return whether an erasure has begun, and has not yet taken all its steps' bytes away."""
    return previews.has_unfinished_erasure(handle_of(task).log())


# Reading steps


def run_on_steps(source: LocalSteps, function: Callable[[Steps, StepSet | None], _T]) -> _T:
    """Return `function(steps, step_set)`, which may be called several times and so must change nothing.

    The step set holds the steps that are selected and not discarded. It is None if that is all of them.
    """
    return handle_of(source).run_read(lambda log: function(log, step_set_of(source)(log)))


def current_step_set(source: LocalSteps) -> StepSet | None:
    """Return the steps that are selected and not discarded, or None if that is all of them."""
    return handle_of(source).run_read(step_set_of(source))


def ids_at(source: LocalSteps, index: Any) -> Ids:
    """Return the ids of the steps that `source[index]` would read."""
    return handle_of(source).run_read(source._ids_at, index)


def read_values(source: LocalSteps, paths: Sequence[Path], ids: Ids) -> dict[Path, Array]:
    """Read some fields of any stored steps, selected or not. Variable-length values are not padded."""
    request = SampleRequest(random_of(source), None, None, paths)
    request.executor = UNPADDED
    return flatten(handle_of(source).run_read(read, request, ids))


def stored_bytes(source: LocalSteps, paths: Sequence[Path], ids: Ids) -> Ids:
    """Return the size of each step's values in some variable-length fields, without reading the values.

    The sizes are zeros if the steps or the fields are gone. Reading the steps then gives the error.
    """
    log = handle_of(source).log()
    sizes = np.zeros(len(ids), np.int64)
    with suppress(StaleRead):
        for path in log.fields.keys() & paths:
            sizes += log.values.kinds[path].sizes(log.columns, ids)
    return sizes


def id_blocks(source: LocalSteps, start: int, stop: int) -> Iterator[tuple[int, int]]:
    """Split a range of ids into (start, stop) ranges whose steps take little memory."""
    return handle_of(source).log().blocks(start, stop)


# Episodes


def episode_table(task: Task, with_discarded: bool) -> EpisodeColumns:
    """Return the columns of the task's whole episodes, in the form that a filter is evaluated on."""
    return handle_of(task).run_scan(episode_columns, with_discarded)


def episode_first_ids(task: Task, ids: Ids) -> Ids:
    """Return the id of the first step of each step's episode. Evicted steps are left out."""
    return task._first_ids(ids)


def ended_by_call(task: Task, ids: Ids) -> Mask:
    """Return whether `end_episode` ended the episode at each of these stored steps."""
    return is_marked_end(handle_of(task).run_read(TaskLog.forward_words_at, ids))


def order_episodes(source: LocalSteps) -> EpisodeOrder:
    """Order the source's steps episode by episode, and check each step against its checksum."""
    handle = handle_of(source)
    handle.run_read(TaskLog.require_episodes)
    order = handle.run_scan(lambda log: order_by_episode(log, step_set_of(source)(log)))
    require_intact(handle.run_read, order.ids)
    return order


def require_no_jumps(source: LocalSteps, order: EpisodeOrder) -> None:
    """Raise an `AmbiguityError` if one of the episodes has a jump inside, unless the task allows jumps."""
    boundaries.require_no_jumps(handle_of(source).run_read, order)


def unflagged_jumps(source: LocalSteps, ids: Ids) -> Ids:
    """Return the ids of the steps that jump although the step before ended no episode. `ids` must ascend."""
    return handle_of(source).run_read(boundaries.unflagged_jumps, ids)


# Adding steps all at once or not at all


def create_task_atomically(
    path: str, name: str, fields: Mapping[Path, Field], attrs: Attrs, fill: Callable[[Task], None]
) -> None:
    """Create a task that holds all the steps which `fill` adds, or else create nothing.

    The task is filled in a staged buffer, and then moved into the buffer at `path`. If there is no buffer
    yet, the staged one is renamed to `path`, so that a failure leaves none.
    """
    exists = os.path.lexists(path)
    if exists:
        open(path).close()  # It fails now, and not after the work, if `path` is no buffer.
    with staging.stage(os.path.join(path, RUNTIME) if exists else os.path.dirname(path)) as staged:
        with open(staged, "x") as staged_buffer:
            fill(staged_buffer.task(name, fields=nest(fields.items()), attrs=attrs))
        if not exists:
            with suppress(ExistsError):  # Another process has created the buffer meanwhile.
                staging.publish(staged, path)
                return
        with open(path) as buffer:
            store = store_of(buffer)
            store.change(lambda: task_creation.adopt_task(store.root, staged, name))


def append_atomically(
    path: str,
    name: str,
    timeline: int,
    new_attrs: Callable[[Attrs], Attrs | None],
    fill: Callable[[Task], None],
) -> bool:
    """Append to a task all the steps which `fill` adds to a staged task, or none. Return whether it did.

    `new_attrs` is called under the buffer's lock, with the task's attrs. It returns the attrs to commit
    together with the steps, or None if nothing is to be appended after all. If the buffer is no longer in
    `timeline`, a `RewoundError` is raised.
    """
    with (
        open(path, "r+") as buffer,
        staging.stage(os.path.join(path, RUNTIME)) as staged,
        open(staged, "x", sync_every=None) as staged_buffer,
    ):
        guard = TimelineGuard(buffer._handle, "the import", timeline)

        def append(root: BufferDirectory, log: TaskLog) -> bool:
            guard.check(log.timeline)
            return splice(root, log, staged_log, new_attrs)

        with guard:
            task = buffer[name]
            if task.keep is not None:
                raise ArgumentError(
                    f"an import cannot be appended to task {name!r}, which has keep={task.keep}; import into "
                    "a new task, and offer that with extend_from or `mmreplay copy --append`"
                )
            staged_task = staged_buffer.task(name)
            declare_fields(staged_task, flatten(task.fields))  # Unlike `fields=`, this changes none of them.
            fill(staged_task)
            staged_log = handle_of(staged_task).log()
            return handle_of(task).change(append)


class BulkWriter(Closing):
    """Adds blocks of steps to one stream of a task. Unlike a `Writer`, it can cut an episode anywhere."""

    def __init__(self, task: Task) -> None:
        self._appender = StreamAppender(handle_of(task), 1, AS_THE_TASK)

    def add(self, values: dict[str, Any], count: int, cuts: Mask | None) -> None:
        """Add `count` steps. Each one at which `cuts` is set begins an episode of its own."""
        begins_episode = None if cuts is None else cuts.astype(np.uint8)
        self._appender.convert_and_add(values, (count,), None, jumps=begins_episode)

    def cut(self) -> None:
        """Leave the open episode without an end, so that the next step begins a new one."""
        self._appender.cut()

    def close(self) -> None:
        self._appender.close()
