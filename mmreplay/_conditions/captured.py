"""What a user's function reads from outside itself: captured variables, globals, and their attributes.

It is found in the bytecode, without running the function. A variable that is followed by attributes or
constant keys, as in `args.version` or `config["goal"]`, is followed along them. So are the user's own
functions that it calls. The state of an installed library is not followed.
"""

import dis
import inspect
import os
import site
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np

from mmreplay._util.frozen import is_frozen

_SCALARS = (type(None), bool, int, float, complex, str, bytes, range, np.number, np.bool_)
_LIBRARIES = (os.path.dirname(os.__file__), *site.getsitepackages(), site.getusersitepackages(), "<frozen")
_STORES = {"STORE_DEREF", "STORE_GLOBAL", "STORE_ATTR", "DELETE_DEREF", "DELETE_GLOBAL"}


class Capture(NamedTuple):
    name: str  # As it is written in the function, such as `args.version`.
    value: Any
    is_used: bool  # Whether the function uses the value itself, and not only a part of it.
    place: tuple[str, ...]  # The names by which the function that reads it was reached.


class _Read(NamedTuple):
    variable: str
    is_global: bool
    steps: tuple[tuple[bool, Any], ...]  # Each is (whether it is an attribute, its name or key).


def is_plain(value: Any) -> bool:
    """Whether it is data that cannot change, and is the same in any process."""
    if isinstance(value, (tuple, frozenset)):
        return all(map(is_plain, value))
    return isinstance(value, _SCALARS)


def captures_of(function: Callable[..., Any]) -> list[Capture]:
    """Return them in the order of the code. Those that the function itself assigns are left out."""
    found: list[Capture] = []
    _collect(function, (), found, set())
    return found


def unwrapped(function: Any) -> tuple[FunctionType | None, Any]:
    """Return the Python function that a call runs, if it is one, and its `self` or None."""
    if isinstance(function, FunctionType):
        return function, None
    if isinstance(function, MethodType) and isinstance(function.__func__, FunctionType):
        return function.__func__, function.__self__
    call = inspect.getattr_static(type(function), "__call__", None)
    return (call, function) if isinstance(call, FunctionType) else (None, None)


def _collect(callee: Any, place: tuple[str, ...], found: list[Capture], seen: set[Any]) -> None:
    function, owner = unwrapped(callee)
    if isinstance(callee, partial):
        given = {"func": callee.func, **{f"args[{i}]": each for i, each in enumerate(callee.args)}}
        reads = [[Capture(name, value, True, place)] for name, value in (given | callee.keywords).items()]
    elif function is None or (function, id(owner)) in seen:
        return
    else:
        seen.add((function, id(owner)))
        reads = _read_by(function, owner, place)
    for captures in reads:
        found += captures
        _collect(captures[-1].value, (*place, captures[-1].name), found, seen)


def _read_by(function: FunctionType, owner: Any, place: tuple[str, ...]) -> list[list[Capture]]:
    """Return the way to each value that it reads: the variable first, and then its parts."""
    code = function.__code__
    variables = {code.co_varnames[0]: owner} if owner is not None and code.co_argcount else {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It has no value yet.
            variables[name] = cell.cell_contents
    if place and code.co_filename.startswith(_LIBRARIES):
        # It may wrap a function of the user's.
        return [[Capture(name, value, True, place)] for name, value in variables.items() if callable(value)]
    last_first = reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ())
    defaults = dict(zip(*last_first, strict=False)) | (function.__kwdefaults__ or {})
    reads = [[Capture(name, value, True, place)] for name, value in defaults.items()]
    for read in _reads(code):
        scope = function.__globals__ if read.is_global else variables
        if read.variable in scope:
            reads.append(_followed(read, scope[read.variable], place))
    return reads


def _followed(read: _Read, value: Any, place: tuple[str, ...]) -> list[Capture]:
    """Follow it through what is stored, and through properties that give plain data."""
    name, captures = read.variable, []
    for is_attribute, key in read.steps:
        try:
            inner = getattr(value, key) if is_attribute else value[key]
            is_stored = inner is (inspect.getattr_static(value, key, None) if is_attribute else value[key])
        except Exception:
            break  # The function may not go this way; if it does, it fails by itself.
        if not (is_stored or isinstance(inner, MethodType) or is_plain(inner) or is_frozen(inner)):
            break
        captures.append(Capture(name, value, False, place))
        name, value = f"{name}.{key}" if is_attribute else f"{name}[{key!r}]", inner
    return [*captures, Capture(name, value, True, place)]


@lru_cache(maxsize=256)
def _reads(code: CodeType) -> tuple[_Read, ...]:
    reads: list[_Read] = []
    stored: set[str] = set()
    _scan(code, {*code.co_freevars, *code.co_varnames[: min(code.co_argcount, 1)]}, reads, stored)
    return tuple(
        read
        for read in dict.fromkeys(reads)
        if stored.isdisjoint([read.variable, *(key for is_attribute, key in read.steps if is_attribute)])
    )


def _scan(code: CodeType, outer: set[str], reads: list[_Read], stored: set[str]) -> None:
    """Note the reads of globals and of the variables `outer`, also by inner functions and comprehensions."""
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for place, instruction in enumerate(instructions):
        opname, argument = instruction.opname, instruction.argval
        if opname in _STORES:
            stored.add(argument)
        elif opname == "LOAD_GLOBAL":
            reads.append(_Read(argument, True, _steps(instructions, place + 1)))
        elif opname == "LOAD_DEREF" or "LOAD_FAST" in opname:
            # From Python 3.13 on, one instruction may load two variables.
            *first, last = argument if isinstance(argument, tuple) else (argument,)
            reads += [_Read(name, False, ()) for name in first if name in outer]
            if last in outer and not _is_for_a_closure(code, opname, last):
                reads.append(_Read(last, False, _steps(instructions, place + 1)))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            _scan(constant, outer & set(constant.co_freevars), reads, stored)


def _is_for_a_closure(code: CodeType, opname: str, name: str) -> bool:
    return opname != "LOAD_DEREF" and name in (*code.co_cellvars, *code.co_freevars)


def _steps(instructions: list[dis.Instruction], place: int) -> tuple[tuple[bool, Any], ...]:
    steps = []
    while place + 1 < len(instructions):
        this, following = instructions[place : place + 2]
        is_subscript = following.opname == "BINARY_SUBSCR" or following.argrepr == "[]"
        if this.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            steps.append((True, this.argval))
            place += 1
        elif this.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and is_subscript and is_plain(this.argval):
            steps.append((False, this.argval))
            place += 2
        else:
            break
    return tuple(steps)
