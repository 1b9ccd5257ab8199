"""What an export or a report is made of."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from mmreplay._api import internal
from mmreplay._api.base.source import Source
from mmreplay._api.buffer import Buffer, open
from mmreplay._api.selection import LocalSteps
from mmreplay._api.task import Task
from mmreplay.errors import ArgumentError


@contextmanager
def opened(path: Any, names_a_task: bool) -> Iterator[tuple[Buffer, LocalSteps | None]]:
    """(the buffer, the task or selection if one is given in the place of its path)."""
    if isinstance(path, Source) and not isinstance(path, (LocalSteps, Buffer)):
        raise ArgumentError(f"this takes a path, or a local buffer, task or selection, not {path!r:.60}")
    if not isinstance(path, LocalSteps):
        is_at_url = isinstance(path, Buffer) and "://" in path.path
        with (
            nullcontext(path)
            if is_at_url
            else open(path.path if isinstance(path, Buffer) else path, "r") as buffer
        ):
            yield buffer, None
    elif names_a_task:
        raise ArgumentError("a task or selection is given already; leave the task's name out")
    else:
        yield internal.buffer_of(path), path


def only_task(buffer: Buffer, name: str | None) -> Task:
    """The one of that name, which may be left out if there is no other."""
    if name is None and len(names := buffer.tasks) != 1:
        raise ArgumentError(f"{buffer.path} has the tasks {names[:20]}; choose one with --task")
    return buffer[buffer.tasks[0] if name is None else name]
