"""Getting a caller's steps into a task: converting them if need be, and retrying if the task has changed."""

import math
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from mmreplay._api.task_handle import TaskHandle
from mmreplay._engine.durability import schema_changes as schema
from mmreplay._engine.live.log import TaskLog
from mmreplay._engine.live.reserved_space import is_disk_full
from mmreplay._engine.live.streams import WriterStreams
from mmreplay._engine.live.updates import require_issued
from mmreplay._format.links import MAX_EPISODE_STEPS, MAX_ID
from mmreplay._schema import conversion
from mmreplay._schema.jumps import CutAtJumps, CutPolicy, KeyChangeDetector, require_successions
from mmreplay._schema.roles import Roles
from mmreplay._util.arguments import whole_number
from mmreplay._util.arrays import Ids
from mmreplay._util.retries import Backlog, attempts
from mmreplay._util.tensors import copy_to_host
from mmreplay._util.trees import Path, flatten
from mmreplay.errors import ArgumentError, ClosedError, StorageError

_T = TypeVar("_T")

_CHANGING = "other handles keep changing the task under this write; nothing was stored"


class StreamAppender:
    """Some streams into a task. Their episodes are cut when it is closed or collected."""

    def __init__(self, task: TaskHandle, stream_count: int, cutting: CutPolicy) -> None:
        self._task = task
        self._streams = streams = WriterStreams(stream_count, cutting.at_jumps)
        self.tails = streams.tails
        self._keys = None if cutting.key is None else KeyChangeDetector(cutting.key, stream_count)
        self._needs_successions = cutting.at_jumps == CutAtJumps.ALWAYS
        self._closed = False
        # Whether values may go to the kernel as they come.
        self._direct = self._keys is None and not self._needs_successions
        if task.buffer.mode != "r":
            self._finalizer = weakref.finalize(
                self, task.buffer.post, lambda: _end(task, streams, None, True)
            )
            self._finalizer.atexit = False

    def resume(self, ids: Ids) -> None:
        """Go on with the open episodes of those steps, one for each stream."""
        if len(ids) != self._streams.count:
            raise ArgumentError(f"after has {len(ids)} ids for {self._streams.count} streams; pass last_ids")

        def resume(log: TaskLog) -> None:
            require_issued(log, ids)
            fingerprints = log.successions.stored_fingerprints(
                log.take_as_stored, ids, ids >= log.bounds()[0]
            )
            if log.appender and (refused := log.appender.resume(self.tails, ids, fingerprints)) >= 0:
                raise ArgumentError(
                    f"step {ids[refused]} of task {log.name!r} has a successor or a writer already; restore "
                    "the snapshot that these ids belong to, or leave `after` out"
                )

        try:
            self._task.run_write(resume)
        except BaseException:
            self.close()
            raise

    def add_one(self, values: dict[str, Any], may_hold_tensors: bool = True) -> int:
        appender = self._task.last_log.appender
        if appender is not None and self._direct:
            try:
                if (id := appender.append(self.tails, values)) >= 0:
                    return id
            except Backlog:
                pass
            except StorageError as error:
                if not is_disk_full(error):
                    raise
        (arrays,) = copy_to_host(values) if may_hold_tensors else (values,)
        return self.convert_and_add(values, (), None) if arrays is values else self.add_one(arrays, False)

    def end(self, where: NDArray[np.bool_] | None) -> None:
        self._require_open()
        _end(self._task, self._streams, None if where is None else where.view(np.uint8), False)

    def cut(self) -> None:
        """Leave every stream's open episode without an end, so that its next step begins a new one."""
        _end(self._task, self._streams, None, True)

    def close(self) -> None:
        was_open, self._closed, self._direct = not self._closed, True, False
        if was_open and self._task.buffer.mode != "r" and not self._task.buffer.closed:
            self._finalizer.detach()
            if self._task.id in self._task.buffer.store.root.catalog().task_ids.values():
                _end(self._task, self._streams, None, True)

    def _require_open(self) -> None:
        if self._closed:
            raise ClosedError(f"this writer for task {self._task.name!r} is closed; make a new one")

    def add_rows(self, values: dict[str, Any], count: int, envs: Ids | None) -> int:
        """Steps of one stream, or one step of each of all `envs`. Returns the first id."""
        appender = self._task.last_log.appender
        if appender is not None and self._direct:
            first = retry_if_disk_full(self._task, lambda: appender.append(self.tails, values, count, envs))
            if first >= 0:
                return first
        return self.convert_and_add(values, (count,), envs)

    def convert_and_add(
        self,
        values: dict[str, Any],
        leading: conversion.Leading,
        envs: Ids | None,
        mask: NDArray[np.bool_] | None = None,
        jumps: NDArray[np.uint8] | None = None,
    ) -> int:
        """`envs` is each row's stream; `mask` says which rows to store, `jumps` which start an episode."""
        self._require_open()
        leaves = flatten(values)
        count = math.prod(leading) if envs is None else len(envs)
        whole_number("the number of steps in one call", count, 0, MAX_EPISODE_STEPS)
        for _ in attempts():
            log = self._task.refresh(writing=True)
            if log.appender is None:
                if count == 0:
                    return 0
                self._define(leaves, leading)
                continue
            arrays = conversion.conform(leaves, leading, log.fields, log.name)
            if count == 0:
                return log.bounds()[1]
            if mask is not None:
                arrays = {path: array[mask] for path, array in arrays.items()}
            if self._needs_successions:
                require_successions(log.roles)
                self._needs_successions, self._direct = False, self._keys is None and not self._closed
            if self._keys:
                jumps = self._keys.find(arrays, envs)
            append = partial(self._streams.append, log, arrays, count, envs, jumps)
            first = retry_if_disk_full(self._task, append)
            if first >= 0:
                if self._keys:
                    self._keys.remember(arrays, envs)
                return first
            if log.bounds()[1] + count >= MAX_ID:
                raise ArgumentError(f"task {log.name!r} has run out of ids; use a new task")
        raise StorageError(_CHANGING)

    def _define(self, leaves: dict[Path, Any], leading: conversion.Leading) -> None:
        """Infer the task's fields, unless the step would be refused."""
        task = self._task
        meaning = task.last_log.meaning
        fields = conversion.infer_fields(leaves, leading, meaning)
        conversion.conform(leaves, leading, fields, task.name)
        if self._needs_successions:
            require_successions(Roles(fields, meaning))
        task.change(schema.define_fields, fields)


def retry_if_disk_full(task: TaskHandle, write: Callable[[], _T]) -> _T:
    """On a full disk, commit, which deletes the evicted chunks, and try once more. Leave no space taken."""
    try:
        return _keeping_pace(task, write)
    except StorageError as error:
        if not is_disk_full(error):
            raise
    task.buffer.store.flush()
    try:
        return _keeping_pace(task, write)
    except StorageError:
        with suppress(StorageError):
            task.change(schema.trim_unpublished)
        raise


def _keeping_pace(task: TaskHandle, write: Callable[[], _T]) -> _T:
    while True:  # Each round waits for a commit, which deletes what was evicted.
        try:
            return write()
        except Backlog:
            pass
        task.buffer.store.catch_up(task.name, task.id)


def _end(task: TaskHandle, streams: WriterStreams, where: NDArray[np.uint8] | None, abandon: bool) -> None:
    def end(log: TaskLog) -> bool:
        return log.appender is None or log.appender.end(streams.tails, where, abandon)

    for _ in attempts():
        if retry_if_disk_full(task, lambda: end(task.refresh(writing=True))):
            return
    raise StorageError(_CHANGING)
