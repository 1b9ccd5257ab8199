"""Building blocks for classes: a base for `with`, a cached property, and a metaclass for stable pickles."""

import copyreg
from abc import ABC, ABCMeta, abstractmethod
from collections.abc import Callable
from importlib import import_module
from pkgutil import resolve_name
from types import TracebackType
from typing import Any, Generic, Self, TypeVar

_T = TypeVar("_T")


class Closing(ABC):
    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close()


class lazy_property(Generic[_T]):
    def __init__(self, compute: Callable[[Any], _T]) -> None:
        self._compute = compute

    def __get__(self, instance: Any, owner: type | None = None) -> _T:
        value: _T = instance.__dict__.setdefault(self._compute.__name__, self._compute(instance))
        return value


class PicklesByPublicName(ABCMeta):
    """The metaclass of the exported classes that checkpoints hold."""


def _reduced(kind: type) -> Any:
    own = kind.__module__.partition("._")[0]
    for package in (own, "mmreplay.types") if own.partition(".")[0] == "mmreplay" else ():
        if getattr(import_module(package), kind.__name__, None) is kind:
            return resolve_name, (f"{package}:{kind.__name__}",)
    return kind.__qualname__


copyreg.pickle(PicklesByPublicName, _reduced)
