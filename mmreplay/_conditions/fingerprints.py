"""Hashes a value by its whole content, with the same result in every process.

Fingerprints tell one selection from another in a pickled `Shuffled`, so their values must not change.
"""

import copyreg
import hashlib
import os
from collections.abc import Iterable, Iterator
from functools import partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from mmreplay._util.arrays import is_tensor, tensor_as_array

# A value of one of these types is wholly described by its `repr`.
_BY_REPR = (type(None), type(...), bool, int, float, complex, str, bytes, range)


def fingerprint(value: Any) -> str:
    """Return 32 hex digits. A function's fingerprint covers its code, but not what it reads from outside.

    An object that does not show its content, such as a lock or an open file, matches only itself.
    """
    return _digest([_ContentHasher().token(value)]).hex()


def _digest(tokens: Iterable[Any]) -> bytes:
    """Hash a sequence of byte strings. Their lengths are hashed too, so that their boundaries count."""
    digest = hashlib.blake2b(digest_size=16)
    for token in tokens:
        digest.update(len(token).to_bytes(8, "little"))
        digest.update(token)
    return digest.digest()


class _ContentHasher:
    """Walks through the objects that a value refers to, and hashes each of them once."""

    def __init__(self) -> None:
        # (object, token) by the object's id. Holding the object keeps its id from being reused.
        self._known: dict[int, tuple[Any, bytes]] = {}

    def token(self, value: Any) -> bytes:
        """Return bytes that stand for the value's content."""
        if isinstance(value, (np.integer, np.bool_, np.float64, np.str_)):
            value = value.item()
        if type(value) in _BY_REPR:
            return repr(value).encode()
        if id(value) not in self._known:
            self._known[id(value)] = value, b"cycle"  # This is its token if it turns up inside itself.
            try:
                token = _digest([type(value).__qualname__.encode(), *self._tokens_inside(value)])
            except Exception:
                token = f"object {id(value)} of process {os.getpid()}".encode()
            self._known[id(value)] = value, token
        return self._known[id(value)][1]

    def _tokens_inside(self, value: Any) -> Iterable[Any]:
        if isinstance(value, (set, frozenset)):
            return sorted(map(self.token, value))
        if is_tensor(value):
            value = tensor_as_array(value)
        if type(value) in (np.ndarray, np.memmap):
            dtype_and_shape = repr((value.dtype, value.shape)).encode()
            if value.dtype.hasobject:
                return [dtype_and_shape, self.token(value.tolist())]
            return [dtype_and_shape, np.ascontiguousarray(value).reshape(-1).view(np.uint8).data]
        return map(self.token, _components(value))


def _components(value: Any) -> Iterable[Any]:
    """Return the objects that together identify a value."""
    if type(value) in (list, tuple):
        return list(value)
    if type(value) is dict:
        return [each for item in value.items() for each in item]
    if isinstance(value, ModuleType):
        return [value.__name__]
    if isinstance(value, type):
        return [_module_of(value), value.__qualname__]
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, value.co_consts, value.co_argcount, value.co_exceptiontable
    if isinstance(value, partial):
        return value.func, value.args, sorted(value.keywords.items())
    if isinstance(value, FunctionType):
        return [value.__code__]
    if isinstance(value, MethodType):
        return [value.__func__]
    if isinstance(value, BuiltinFunctionType):
        return value.__qualname__, value.__self__
    return _pickled_components(value)


def _pickled_components(value: Any) -> Iterable[Any]:
    """Return what pickle would store. Pickle's own bytes will not do: they depend on the order of sets."""
    reduced = copyreg.dispatch_table.get(type(value), lambda value: value.__reduce_ex__(4))(value)
    if isinstance(reduced, str):
        return [reduced]
    constructor, *rest = reduced
    name = _module_of(constructor), getattr(constructor, "__qualname__", None)
    return [name, *(list(part) if isinstance(part, Iterator) else part for part in rest)]


def _module_of(value: Any) -> str | None:
    """Return the name of the value's module. A spawned process's `__mp_main__` counts as `__main__`."""
    name = getattr(value, "__module__", None)
    return "__main__" if name == "__mp_main__" else name
