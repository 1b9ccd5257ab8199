"""`StreamAppender`: takes a writer's steps to the kernel.

On the fast path the caller's values go straight to the kernel. The kernel returns -1 and stores nothing if a
value lacks its field's exact dtype and shape, if a field is not plain, or if the log is stale. The slow path,
`convert_and_add`, then gets the current log, converts and encodes the values, and tries again.
"""

import math
import weakref
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmreplay._api.full_disk import retry_if_disk_full
from mmreplay._api.handles import TaskHandle
from mmreplay._api.offer_writer import OfferWriter
from mmreplay._engine.durability import task_changes
from mmreplay._engine.live.buffer_directory import is_disk_full
from mmreplay._engine.live.log import TaskLog
from mmreplay._engine.live.writes import WriterStreams, require_issued, resume_streams
from mmreplay._format.links import MAX_EPISODE_STEPS, MAX_ID
from mmreplay._schema import conversion
from mmreplay._schema.jumps import CutAtJumps, CutPolicy, KeyChangeDetector, require_successions
from mmreplay._schema.labels import NO_IDS
from mmreplay._schema.roles import Roles
from mmreplay._util.arguments import whole_number
from mmreplay._util.arrays import Array, Ids, copy_to_host
from mmreplay._util.retries import Backlog, attempts
from mmreplay._util.trees import Path, flatten
from mmreplay.errors import ArgumentError, ClosedError, StorageError, UnknownTaskError

_KEEPS_CHANGING = "other handles keep changing the task under this write; nothing was stored"


class StreamAppender:
    """Appends to some streams of a task. Their open episodes are cut when it is closed or collected."""

    def __init__(self, task: TaskHandle, stream_count: int, cutting: CutPolicy) -> None:
        self._task = task
        self._streams = streams = WriterStreams(stream_count, cutting.at_jumps)
        self.tails = streams.tails  # The kernel's record of each stream's last step.
        # With `cutting.key`, an episode is cut wherever the value of that field changes.
        self._key_changes = None if cutting.key is None else KeyChangeDetector(cutting.key, stream_count)
        # To cut at jumps, a task needs `obs` and `next_obs`. The first write checks that it has them.
        self._must_check_roles = cutting.at_jumps == CutAtJumps.ALWAYS
        self._cuts = cutting.at_jumps
        self._closed = False
        # A task with a `keep` gets its steps through this, and never through the kernel's fast path.
        self._offers = OfferWriter(task, stream_count, cutting.at_jumps) if task.last_log.retention else None
        self._has_fast_path = self._key_changes is None and not self._must_check_roles
        if task.buffer.mode != "r":
            # The finalizer must not refer to `self`, or this object would never be collected.
            cut = partial(_end_episodes, task, streams, where=None, abandon=True)
            self._finalizer = weakref.finalize(self, task.buffer.post, cut)
            self._finalizer.atexit = False

    def resume(self, ids: Ids) -> None:
        """Continue the open episodes whose last steps are `ids`. There is one id for each stream."""
        if len(ids) != self._streams.count:
            raise ArgumentError(f"after has {len(ids)} ids for {self._streams.count} streams; pass last_ids")

        def resume(log: TaskLog) -> None:
            require_issued(log, ids)
            if log.retention and (ids >= 0).any():
                raise ArgumentError(
                    f"task {log.name!r} has a `keep`, and stores no open episode to go on with"
                )
            refused = resume_streams(log, self.tails, ids)
            if refused >= 0:
                raise ArgumentError(
                    f"step {ids[refused]} of task {log.name!r} has a successor or a writer already; restore "
                    "the snapshot that these ids belong to, or leave `after` out"
                )

        try:
            self._task.run_write(resume)
        except BaseException:
            self.close()
            raise

    def last_ids(self) -> Ids:
        """Return the id of each stream's newest step. It is -1 if there is none since the last rewind."""
        log = self._task.last_log
        if log.cursor.abandoned_from is not None:
            return np.full(self._streams.count, -1)
        return self.tails.last_ids(log.timeline)

    def go_on_after_rewind(self, ids: Ids, is_restored: bool) -> None:
        """Continue those streams from these steps for which that is known to be right, and skip the others.

        It is right if the environments are restored, if the episode has ended, or if the next write would
        notice a jump. A step that has a successor or a writer is skipped too.
        """

        def resume(log: TaskLog) -> None:
            start, stop = log.bounds()
            is_stored = (ids >= start) & (ids < stop)
            if log.appender is None or len(ids) != self._streams.count or not is_stored.any():
                return
            if not is_restored:
                would_notice = self._notices_jumps(log) & ~log.erased.contains(ids[is_stored])
                is_stored[is_stored] = would_notice | log.ends_episode(ids[is_stored])
            wanted = np.where(is_stored, ids, -1)
            while (refused := resume_streams(log, self.tails, wanted)) >= 0:
                wanted[refused] = -1

        with suppress(UnknownTaskError):
            self._task.run_write(resume)

    def _notices_jumps(self, log: TaskLog) -> bool:
        """Return whether a resumed episode would be cut if the next `obs` were not the last `next_obs`."""
        return self._cuts.applies_to(log.roles) and log.jump_detector.can_check_resumed

    def add_one(self, values: dict[str, Any], may_hold_tensors: bool = True) -> int:
        """Store one step of the only stream, and return its id.

        `may_hold_tensors` is False in the second try, for which tensors have been copied to arrays.
        """
        appender = self._task.last_log.appender
        if self._offers is not None:
            offered = self._offers.add_one(values) if self._has_fast_path else None
            if offered is not None:
                return offered
        elif appender is not None and self._has_fast_path:
            try:
                id = appender.append(self.tails, values)
                if id >= 0:
                    return id
            except Backlog:
                pass  # The slow path waits for a commit, as it does on a full disk.
            except StorageError as error:
                if not is_disk_full(error):
                    raise
        if may_hold_tensors:
            (arrays,) = copy_to_host(values)
            if arrays is not values:  # The tensors have become arrays, which the fast path may take.
                return self.add_one(arrays, may_hold_tensors=False)
        return int(self.convert_and_add(values, (), envs=None)[0])

    def end(self, where: NDArray[np.bool_] | None) -> Ids:
        """End the open episodes of the streams in the mask `where`, or of all. Return the last ids."""
        self._require_open()
        if self._offers is not None:
            return self._offers.end(self._task.refresh_to_append(), where)
        flags = None if where is None else where.view(np.uint8)
        _end_episodes(self._task, self._streams, flags, abandon=False)
        return self.last_ids()

    def cut(self) -> None:
        """Leave every stream's open episode without an end, so that its next step begins a new one."""
        if self._offers is not None:
            self._offers.forget()
        _end_episodes(self._task, self._streams, where=None, abandon=True)

    def close(self) -> None:
        """Cut the open episodes, unless the buffer is closed or the task was dropped."""
        was_open = not self._closed
        self._closed = True
        self._has_fast_path = False
        buffer = self._task.buffer
        buffer.writers.remove(self)
        if was_open and buffer.mode != "r" and not buffer.closed:
            self._finalizer.detach()
            with suppress(UnknownTaskError):
                self.cut()

    def _require_open(self) -> None:
        if self._closed:
            raise ClosedError(f"this writer for task {self._task.name!r} is closed; make a new one")

    def add_rows(self, values: dict[str, Any], count: int, envs: Ids | None) -> Ids:
        """Store `count` steps, and return their ids.

        Without `envs`, they are consecutive steps of the only stream. Otherwise `envs` has each row's stream.
        """
        appender = self._task.last_log.appender
        if appender is not None and self._has_fast_path and self._offers is None:
            first = retry_if_disk_full(self._task, lambda: appender.append(self.tails, values, count, envs))
            if first >= 0:
                return np.arange(first, first + count)
        return self.convert_and_add(values, (count,), envs)

    def convert_and_add(
        self,
        values: dict[str, Any],
        leading: conversion.Leading,
        envs: Ids | None,
        mask: NDArray[np.bool_] | None = None,
        jumps: NDArray[np.uint8] | None = None,
    ) -> Ids:
        """Convert the values to the task's fields, store them, and return the steps' ids.

        Args:
            values: The values, nested like a step.
            leading: The axes that each value has before its field's shape.
            envs: The stream of each row that is stored. With None, all rows go to the only stream.
            mask: Which rows to store. By default all are stored.
            jumps: Which rows begin a new episode, whatever their values are.
        """
        self._require_open()
        leaves = flatten(values)
        count = math.prod(leading) if envs is None else len(envs)
        whole_number("the number of steps in one call", count, 0, MAX_EPISODE_STEPS)
        for _ in attempts():
            log = self._task.refresh_to_append()
            if log.appender is None:  # The task has no fields yet.
                if count == 0:
                    return NO_IDS
                with suppress(UnknownTaskError):  # The next attempt tells a rewind from a drop.
                    self._define_fields(leaves, leading)
                continue
            arrays = conversion.conform(leaves, leading, log.fields, log.name)
            if count == 0:
                return NO_IDS
            if mask is not None:
                arrays = {path: array[mask] for path, array in arrays.items()}
            if self._must_check_roles:
                require_successions(log.roles)
                self._must_check_roles = False
                self._has_fast_path = self._key_changes is None and not self._closed
            if self._key_changes:
                jumps = self._key_changes.find(arrays, envs)
            ids = self._append(log, arrays, count, envs, jumps)
            if ids is not None:
                if self._key_changes:
                    self._key_changes.remember(arrays, envs)
                return ids
            if log.bounds()[1] + count >= MAX_ID:
                raise ArgumentError(f"task {log.name!r} has run out of ids; use a new task")
        raise StorageError(_KEEPS_CHANGING)

    def _append(
        self,
        log: TaskLog,
        arrays: dict[Path, Array],
        count: int,
        envs: Ids | None,
        jumps: NDArray[np.uint8] | None,
    ) -> Ids | None:
        """Store or offer converted steps, and return their ids. Return None if the caller must try again."""
        if (log.retention is None) != (
            self._offers is None
        ):  # A rewind has brought another task of this name.
            self._offers = OfferWriter(self._task, self._streams.count, self._cuts) if log.retention else None
        if self._offers is not None:
            return self._offers.add(log, arrays, count, envs, jumps)
        first = retry_if_disk_full(self._task, partial(self._streams.append, log, arrays, count, envs, jumps))
        return np.arange(first, first + count) if first >= 0 else None

    def _define_fields(self, leaves: dict[Path, Any], leading: conversion.Leading) -> None:
        """Infer the task's fields from its first steps. If those would be refused, define nothing."""
        task = self._task
        semantics = task.last_log.semantics
        fields = conversion.infer_fields(leaves, leading, semantics)
        conversion.conform(leaves, leading, fields, task.name)
        if self._must_check_roles:
            require_successions(Roles(fields, semantics))
        task.change(task_changes.define_fields, fields)


def _end_episodes(
    task: TaskHandle, streams: WriterStreams, where: NDArray[np.uint8] | None, abandon: bool
) -> None:
    """End the open episodes of the streams in `where`, or of all. With `abandon`, leave them cut."""

    def try_to_end() -> bool:
        try:
            log = task.refresh(writing=True)
        except UnknownTaskError:
            if task.last_log.cursor.abandoned_from is None:
                raise
            return True  # A rewind has removed the task, and its open episodes with it.
        return log.appender is None or log.appender.end(streams.tails, where, abandon)

    for _ in attempts():
        if retry_if_disk_full(task, try_to_end):
            return
    raise StorageError(_KEEPS_CHANGING)
