"""What the bridges need of any source or sink, beyond its public calls."""

# These are the private members that `Source` and `Sink` declare; they stay out of users' sight.
# ruff: noqa: SLF001

from collections.abc import Callable
from typing import Any, TypeVar

from mmreplay._api.base.sink import BaseWriter, Sink
from mmreplay._api.base.source import Source
from mmreplay._sampling.request import SampleRequest
from mmreplay._sampling.steps import Random
from mmreplay._schema.fields import Field
from mmreplay._schema.jumps import CutPolicy
from mmreplay._schema.meaning import Meaning
from mmreplay._util.trees import Batch, Path
from mmreplay.errors import ArgumentTypeError

_T = TypeVar("_T")


def require_instance(name: str, value: _T, kind: Callable[..., Any], what: str) -> _T:
    if kind not in type(value).__mro__:
        raise ArgumentTypeError(f'{name} must be {what}, such as buffer.task("name"), not {value!r:.60}')
    return value


def random_of(source: Source) -> Random:
    return source._random


def draw_from(source: Source, request: SampleRequest, n: int) -> Batch:
    """With the request's random numbers, which need not be the source's."""
    return source._draw(request, n)


def step_counts_of(source: Source) -> tuple[int, int]:
    """The numbers of steps that were evicted, and that were ever added: a local task's stored range."""
    return source._step_counter(SampleRequest(source._random, None))()


def declare_fields(sink: Sink, fields: dict[Path, Field]) -> None:
    """Give it those fields, unless it has some."""
    if not sink.fields:
        sink._declare(fields)


def set_meaning(task: Any, meaning: Meaning) -> None:
    """Tell a task what `buffer.task` would with `roles`, `ends` and `jumps`."""
    task._set_semantics(meaning)


def new_writer(sink: Sink, num_envs: int, cutting: CutPolicy) -> BaseWriter:
    return sink._new_writer(num_envs, cutting)


def commit(sink: Sink) -> None:
    sink._commit()
