"""Streams of steps into a task."""

import math
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mmreplay._base import conversion
from mmreplay._base.arguments import Ids, Path, as_array, as_ids, cast, flatten, whole_number
from mmreplay._base.closing import Closing
from mmreplay._base.jumps import JumpDetector
from mmreplay._base.retries import Backlog, attempts
from mmreplay._engine.durability import schema
from mmreplay._engine.live.ballast import is_disk_full
from mmreplay._engine.live.frames import FrameMemory
from mmreplay._engine.live.log import Log
from mmreplay._engine.live.updates import require_issued
from mmreplay._handles import TaskHandle
from mmreplay._kernel import core
from mmreplay.errors import ArgumentError, ClosedError, StorageError

_T = TypeVar("_T")

MAX_ENVS = 1 << 24
MAX_STEPS_AT_ONCE = core.LINK_LOW_BITS

_CHANGING = "other handles keep changing the task under this write; nothing was stored"


class Writer(Closing):
    """A stream of steps with its own open episode, or one stream for each of `num_envs` environments.

    Made by `Task.writer`. Threads may share one without harm, but their steps then form one episode:
    give each its own. A forked or unpickled copy starts new episodes.
    """

    def __init__(
        self, task: TaskHandle, num_envs: int | None = None, detector: type[JumpDetector] | None = None
    ) -> None:
        self._task = task
        self._num_envs = None if num_envs is None else whole_number("num_envs", num_envs, 1, MAX_ENVS)
        self._streams = core.Streams(self._num_envs or 1)
        self._all_envs = None if self._num_envs is None else np.arange(self._num_envs)
        self._jumps = detector(self._streams.count) if detector else None
        self._frames = FrameMemory()
        self._closed = False
        self._direct = detector is None  # Whether values may go to the kernel as they come.
        if task.handle.mode != "r":
            streams = self._streams
            self._finalizer = weakref.finalize(
                self, task.handle.post, lambda: _end(task, streams, None, True)
            )
            self._finalizer.atexit = False

    @property
    def num_envs(self) -> int | None:
        return self._num_envs

    @property
    def last_ids(self) -> Any:
        """The id of the stream's newest step, or -1; with `num_envs`, an array. For `after=`."""
        ids = self._streams.last_ids()
        return int(ids[0]) if self._num_envs is None else ids

    def _resume(self, after: ArrayLike) -> None:
        ids = as_ids(after).reshape(-1)
        if len(ids) != self._streams.count:
            raise ArgumentError(f"after has {len(ids)} ids for {self._streams.count} streams; pass last_ids")

        def resume(log: Log) -> None:
            require_issued(log, ids)
            if log.appender and (refused := log.appender.resume(self._streams, ids)) >= 0:
                raise ArgumentError(
                    f"step {ids[refused]} of task {log.name!r} has a successor or a writer already; restore "
                    "the snapshot that these ids belong to, or leave `after` out"
                )
            if self._jumps and len(envs := np.flatnonzero(self._streams.last_ids() >= 0)):
                pairs = self._jumps.pairs(log.fields)
                self._jumps.remember(
                    {p: log.take_field(p, ids[envs]) for p in {*pairs, *pairs.values()}}, envs
                )

        try:
            self._task.writing(resume)
        except BaseException:
            self.close()
            raise

    def add(
        self, step: Mapping[str, Any] | None = None, /, *, where: ArrayLike | None = None, **values: Any
    ) -> Any:
        """Store one step, and return its id.

        With `num_envs`, each value has a leading axis of that length, and so have the ids. `where` is
        a mask of the environments to store; the others get the id -1, and their episodes stay open.
        """
        values = conversion.merged(step, values)
        mask = None if where is None else checked_mask(where, self._num_envs)
        if self._all_envs is None:
            return self._add_one(values)
        count = len(self._all_envs)
        if mask is None:
            first = self._append_without_jump(values) if self._jumps else -1
            if first < 0:
                first = self._append(values, (count,), self._all_envs)
            return np.arange(first, first + count)
        first = self._convert_and_append(values, (count,), np.flatnonzero(mask), mask)
        return np.where(mask, first + np.cumsum(mask) - 1, -1)

    def _add_one(self, values: dict[str, Any]) -> int:
        appender = self._task.last_log.appender
        if appender is not None and self._direct:
            try:
                if (id := appender.append(self._streams, values)) >= 0:
                    return id
            except Backlog:
                pass
            except StorageError as error:
                if not is_disk_full(error):
                    raise
        return self._convert_and_append(values, (), None)

    def extend(self, steps: Mapping[str, Any] | None = None, /, **values: Any) -> Ids:
        """Store consecutive steps, given along axis 0, all or none of them. Returns their ids.

        They may span episodes. With `num_envs`, values and ids have the leading axes (steps, num_envs).
        """
        values = conversion.merged(steps, values)
        count = conversion.count_steps(values)
        if self._all_envs is None:
            first = self._append(values, (count,), None)
            return np.arange(first, first + count)
        leading = (count, len(self._all_envs))
        first = self._convert_and_append(values, leading, np.tile(self._all_envs, count))
        return np.arange(first, first + math.prod(leading)).reshape(leading)

    def end_episode(self, where: ArrayLike | None = None) -> None:
        """End the open episode, if any, without a flag in the data. `where` masks the environments."""
        self._require_open()
        mask = checked_mask(where, self._num_envs)
        _end(self._task, self._streams, None if mask is None else mask.view(np.uint8), False)

    def close(self) -> None:
        """Leave the open episodes cut. A writer that is collected, or whose process dies, does the same."""
        was_open, self._closed, self._direct = not self._closed, True, False
        if was_open and self._task.handle.mode != "r" and not self._task.handle.closed:
            self._finalizer.detach()
            if self._task.id in self._task.handle.store.root.catalog().task_ids.values():
                _end(self._task, self._streams, None, True)

    def __reduce__(self) -> tuple[Any, ...]:
        return Writer, (self._task, self._num_envs, self._jumps and type(self._jumps))

    def __repr__(self) -> str:
        envs = "" if self._num_envs is None else f", num_envs={self._num_envs}"
        return f"<mmreplay.Writer for task {self._task.name!r}{envs}>"

    def _require_open(self) -> None:
        if self._closed:
            raise ClosedError(f"this writer for task {self._task.name!r} is closed; make a new one")

    def _append_without_jump(self, values: dict[str, Any]) -> int:
        """A step of every stream that plainly goes on from the last needs no converting. Otherwise, -1."""
        appender, jumps = self._task.last_log.appender, self._jumps
        if appender is None or jumps is None or self._closed or (last := jumps.continued_by(values)) is None:
            return -1
        first = _making_room(
            self._task, lambda: appender.append(self._streams, values, len(last), self._all_envs)
        )
        if first >= 0:
            last[...] = values["next_obs"]
        return first

    def _append(self, values: dict[str, Any], leading: tuple[int], envs: Ids | None) -> int:
        appender = self._task.last_log.appender
        if appender is not None and self._direct:
            first = _making_room(self._task, lambda: appender.append(self._streams, values, leading[0], envs))
            if first >= 0:
                return first
        return self._convert_and_append(values, leading, envs)

    def _append_rows(self, values: dict[str, Any], envs: Ids, jumps: NDArray[np.uint8]) -> int:
        """Steps of any streams in any order, of which those in `jumps` start an episode."""
        return self._convert_and_append(values, (len(envs),), envs, None, jumps)

    def _convert_and_append(
        self,
        values: dict[str, Any],
        leading: conversion.Leading,
        envs: Ids | None,
        mask: NDArray[np.bool_] | None = None,
        jumps: NDArray[np.uint8] | None = None,
    ) -> int:
        self._require_open()
        leaves = flatten(values)
        count = math.prod(leading) if envs is None else len(envs)
        whole_number("the number of steps in one call", count, 0, MAX_STEPS_AT_ONCE)
        for _ in attempts():
            log = self._task.refresh(writing=True)
            if log.appender is None:
                if count == 0:
                    return 0
                self._define(leaves, leading)
                continue
            arrays = conversion.conform(leaves, leading, log.fields, log.notices)
            if count == 0:
                return log.cursor.bounds()[1]
            if mask is not None:
                arrays = {path: array[mask] for path, array in arrays.items()}
            jumps = self._jumps.find(arrays, envs) if self._jumps else jumps
            append = partial(
                self._frames.append, log, log.appender, self._streams, arrays, count, envs, jumps
            )
            first = _making_room(self._task, append)
            if first >= 0:
                if self._jumps:
                    self._jumps.remember(arrays, envs)
                return first
            if log.cursor.bounds()[1] + count >= core.MAX_ID:
                raise ArgumentError(f"task {log.name!r} has run out of ids; use a new task")
        raise StorageError(_CHANGING)

    def _define(self, leaves: dict[Path, Any], leading: conversion.Leading) -> None:
        """Infer the task's fields, unless the step would be refused."""
        task = self._task
        fields = conversion.infer(leaves, leading)
        conversion.conform(leaves, leading, fields, task.last_log.notices)
        if self._jumps:
            self._jumps.pairs(fields)
        task.change(schema.define_fields, fields)


def checked_mask(where: ArrayLike | None, num_envs: int | None) -> NDArray[np.bool_] | None:
    """None stands for all."""
    if where is None:
        return None
    if num_envs is None:
        raise ArgumentError("where= needs a writer for several environments: task.writer(num_envs)")
    mask = as_array("where", where)
    if mask.shape != (num_envs,):
        raise ArgumentError(f"where has shape {mask.shape}, but must be a mask of shape ({num_envs},)")
    mask = np.ascontiguousarray(cast("where", mask, np.dtype(bool)))
    return None if mask.all() else mask


def _making_room(task: TaskHandle, write: Callable[[], _T]) -> _T:
    """On a full disk, commit, which deletes the evicted chunks, and try once more. Leave no space taken."""
    try:
        return _keeping_pace(task, write)
    except StorageError as error:
        if not is_disk_full(error):
            raise
    task.handle.store.flush()
    try:
        return _keeping_pace(task, write)
    except StorageError:
        with suppress(StorageError):
            task.change(schema.trim)
        raise


def _keeping_pace(task: TaskHandle, write: Callable[[], _T]) -> _T:
    while True:  # Each round waits for a commit, which deletes what was evicted.
        try:
            return write()
        except Backlog:
            pass
        task.handle.store.catch_up(task.name, task.id)


def _end(task: TaskHandle, streams: core.Streams, where: NDArray[np.uint8] | None, abandon: bool) -> None:
    def end(log: Log) -> bool:
        return log.appender is None or log.appender.end(streams, where, abandon)

    for _ in attempts():
        if _making_room(task, lambda: end(task.refresh(writing=True))):
            return
    raise StorageError(_CHANGING)
