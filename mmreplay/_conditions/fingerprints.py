"""Telling conditions apart by their whole content, in the same way in every process."""

import copyreg
import hashlib
import os
from collections.abc import Iterable, Iterator
from functools import partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from mmreplay._util.tensors import is_tensor, tensor_as_array

_BY_REPR = (type(None), type(...), bool, int, float, complex, str, bytes, range)


def fingerprint(value: Any) -> str:
    """Return 32 hex digits. A function's cover its code, but not what it reads from outside.

    An object that does not show its content, such as a lock or an open file, equals only itself.
    """
    return _digest([_Walk().token(value)]).hex()


def _digest(tokens: Iterable[Any]) -> bytes:
    digest = hashlib.blake2b(digest_size=16)
    for token in tokens:
        digest.update(len(token).to_bytes(8, "little"))
        digest.update(token)
    return digest.digest()


class _Walk:
    def __init__(self) -> None:
        self._known: dict[int, tuple[Any, bytes]] = {}  # Holding an object keeps its id from being reused.

    def token(self, value: Any) -> bytes:
        if isinstance(value, (np.integer, np.bool_, np.float64, np.str_)):
            value = value.item()
        if type(value) in _BY_REPR:
            return repr(value).encode()
        if id(value) not in self._known:
            self._known[id(value)] = value, b"cycle"
            try:
                token = _digest([type(value).__qualname__.encode(), *self._parts(value)])
            except Exception:
                token = f"object {id(value)} of process {os.getpid()}".encode()
            self._known[id(value)] = value, token
        return self._known[id(value)][1]

    def _parts(self, value: Any) -> Iterable[Any]:
        if isinstance(value, (set, frozenset)):
            return sorted(map(self.token, value))
        if is_tensor(value):
            value = tensor_as_array(value)
        if type(value) in (np.ndarray, np.memmap):
            form = repr((value.dtype, value.shape)).encode()
            if value.dtype.hasobject:
                return [form, self.token(value.tolist())]
            return [form, np.ascontiguousarray(value).reshape(-1).view(np.uint8).data]
        return map(self.token, _contents(value))


def _contents(value: Any) -> Iterable[Any]:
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
    return _as_pickled(value)


def _as_pickled(value: Any) -> Iterable[Any]:
    """Return what pickle would store of it. Pickle's own bytes depend on the order of sets."""
    reduced = copyreg.dispatch_table.get(type(value), lambda value: value.__reduce_ex__(4))(value)
    if isinstance(reduced, str):
        return [reduced]
    maker, *rest = reduced
    name = _module_of(maker), getattr(maker, "__qualname__", None)
    return [name, *(list(part) if isinstance(part, Iterator) else part for part in rest)]


def _module_of(value: Any) -> str | None:
    """A process that multiprocessing has spawned has the main module under another name."""
    name = getattr(value, "__module__", None)
    return "__main__" if name == "__mp_main__" else name
