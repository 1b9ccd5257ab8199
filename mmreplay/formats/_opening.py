"""Opening what an export or a report reads: a path, or a buffer, task or selection in its place."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mmreplay._api import internal
from mmreplay._api.base.source import Source
from mmreplay._api.buffer import Buffer, open
from mmreplay._api.selection import LocalSteps
from mmreplay._api.task import Task
from mmreplay.errors import ArgumentError


@contextmanager
def open_steps(path: Any, *, has_task_name: bool) -> Iterator[tuple[Buffer, LocalSteps | None]]:
    """Yield the buffer, and with it `path` if that is a task or a selection, or else None.

    Raise `ArgumentError` if `path` is a task or a selection, and the user has named a task as well.
    """
    if isinstance(path, LocalSteps):
        if has_task_name:
            raise ArgumentError("a task or selection is given already; leave the task's name out")
        yield internal.buffer_of(path), path
    elif isinstance(path, Source) and not isinstance(path, Buffer):
        raise ArgumentError(f"this takes a path, or a local buffer, task or selection, not {path!r:.60}")
    elif isinstance(path, Buffer) and "://" in path.path:
        yield path, None  # Opening it again would need its credentials.
    else:
        with open(path.path if isinstance(path, Buffer) else path, "r") as buffer:
            yield buffer, None


def only_task(buffer: Buffer, name: str | None) -> Task:
    """Return the task of that name. The name may be None if the buffer has exactly one task."""
    if name is not None:
        return buffer[name]
    names = buffer.tasks
    if len(names) != 1:
        raise ArgumentError(f"{buffer.path} has the tasks {names[:20]}; choose one with --task")
    return buffer[names[0]]
