"""`functools.cached_property` without its lock, which in Python 3.11 a fork can leave held for good."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

_T = TypeVar("_T")


class lazy(Generic[_T]):
    def __init__(self, compute: Callable[[Any], _T]) -> None:
        self._compute = compute

    def __get__(self, instance: Any, owner: type | None = None) -> _T:
        value: _T = instance.__dict__.setdefault(self._compute.__name__, self._compute(instance))
        return value
