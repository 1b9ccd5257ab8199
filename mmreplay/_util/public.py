"""Having pickles name a class by its public address, so that its private module is free to move.

Rewriting `__module__` would do that too, but `inspect` and `typing` look for a class's source there.
"""

import copyreg
from abc import ABCMeta
from importlib import import_module
from pkgutil import resolve_name
from typing import Any


class Public(ABCMeta):
    """The metaclass of the exported classes that checkpoints hold."""


def _reduced(kind: type) -> Any:
    own = kind.__module__.partition("._")[0]
    for package in (own, "mmreplay.types") if own.partition(".")[0] == "mmreplay" else ():
        if getattr(import_module(package), kind.__name__, None) is kind:
            return resolve_name, (f"{package}:{kind.__name__}",)
    return kind.__qualname__


copyreg.pickle(Public, _reduced)
