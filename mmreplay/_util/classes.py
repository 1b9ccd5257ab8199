"""Building blocks for classes: a base for `with`, a cached property, and a metaclass for stable pickles."""

import copyreg
from abc import ABC, ABCMeta, abstractmethod
from collections.abc import Callable
from importlib import import_module
from pkgutil import resolve_name
from typing import Any, Generic, Self, TypeVar, cast

_T = TypeVar("_T")


class Closing(ABC):
    """Gives the `with` statement to a class that has a `close`."""

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class lazy_property(Generic[_T]):
    """Like `functools.cached_property`, but without its lock, which a fork can leave held in Python 3.11."""

    def __init__(self, compute: Callable[[Any], _T]) -> None:
        self._compute = compute
        self.__doc__ = compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> _T:
        if instance is None:  # `help` looks at the class.
            return cast("_T", self)
        value: _T = instance.__dict__.setdefault(self._compute.__name__, self._compute(instance))
        return value


class PicklesByPublicName(ABCMeta):
    """A metaclass for public classes that checkpoints hold. Pickles name them by their public module.

    Their private modules are then free to move. Rewriting `__module__` would do that too, but `inspect` and
    `typing` look for a class's source there.
    """


def _reduce_class(kind: type) -> Any:
    """Tell pickle how to find a class. A user's subclass, or a private one, goes by its own module."""
    # The public module is what precedes the first private part: `mmreplay` for `mmreplay._schema.fields`.
    public_module = kind.__module__.partition("._")[0]
    if public_module.partition(".")[0] == "mmreplay":
        for module in (public_module, "mmreplay.types"):
            if getattr(import_module(module), kind.__name__, None) is kind:
                return resolve_name, (f"{module}:{kind.__name__}",)
    return kind.__qualname__


copyreg.pickle(PicklesByPublicName, _reduce_class)
