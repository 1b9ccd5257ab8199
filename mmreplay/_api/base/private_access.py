"""Functions through which the rest of the package uses the private methods of any source or sink.

The methods are private so that users do not see them. These functions work for local and sharded objects
alike. For what only a local task has, see `_api/internal.py`.
"""

# ruff: noqa: SLF001

from collections.abc import Callable
from typing import Any, TypeVar

from mmreplay._api.base.sink import BaseWriter, Sink
from mmreplay._api.base.source import Source
from mmreplay._api.base.task import BaseTask
from mmreplay._sampling.request import SampleRequest
from mmreplay._sampling.steps import Random
from mmreplay._schema.fields import Field
from mmreplay._schema.jumps import CutPolicy
from mmreplay._schema.semantics import TaskSemantics
from mmreplay._util.trees import Batch, Path
from mmreplay.errors import ArgumentTypeError

_T = TypeVar("_T")


def require_instance(name: str, value: _T, kind: Callable[..., Any], what: str) -> _T:
    """Return the argument `value` if it is a `kind`. The error says that `name` must be `what`."""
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
    """Return the numbers of steps evicted and ever added. For a local task, that is its stored range."""
    return source._step_counter(SampleRequest(source._random, None))()


def declare_fields(sink: Sink, fields: dict[Path, Field]) -> None:
    """Give a task these fields, unless it has fields already."""
    if not sink.fields:
        sink._declare(fields)


def set_meaning(task: BaseTask, semantics: TaskSemantics) -> None:
    """Set a task's `roles`, `ends` and `jumps`, as `buffer.task` does."""
    task._set_meaning(semantics)


def new_writer(task: BaseTask, num_envs: int, cutting: CutPolicy) -> BaseWriter:
    """Return a writer for `num_envs` streams, which cuts their episodes as `cutting` says."""
    return task._new_writer(num_envs, cutting)


def commit(task: BaseTask) -> None:
    """Return once the steps that were added to the task are on the disk."""
    task._commit()
