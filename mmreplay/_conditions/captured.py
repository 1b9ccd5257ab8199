"""Finds the values that a user's function reads from outside itself: closure variables, globals and defaults.

They are found in the bytecode, without running the function. Where the code goes on from a variable to
attributes or constant keys, as in `args.version` or `config["goal"]`, the search follows it to that part. It
also goes into the user's own functions that this one refers to, but not into installed libraries.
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
_LIBRARY_PATHS = (
    os.path.dirname(os.__file__),
    *site.getsitepackages(),
    site.getusersitepackages(),
    "<frozen",
)
_ASSIGNING_OPCODES = {"STORE_DEREF", "STORE_GLOBAL", "STORE_ATTR", "DELETE_DEREF", "DELETE_GLOBAL"}

CapturedValues = dict[tuple[str, ...], Any]
"""Values by the names that lead to them. The last name is the one in the code that reads the value, such as
`args.version`. Any names before it are those of the functions through which that code was reached."""

# One `.name` or `[key]` after a variable: (whether it is an attribute, the name or key).
_Accessor = tuple[bool, Any]


class _VariableRead(NamedTuple):
    """An expression such as `config["goal"].x` in a function's code."""

    variable: str
    is_global: bool
    accessors: tuple[_Accessor, ...] = ()


def is_constant(value: Any) -> bool:
    """Return whether the value is data that cannot change, and is the same in any process."""
    if isinstance(value, (tuple, frozenset)):
        return all(map(is_constant, value))
    return isinstance(value, _SCALARS)


def captured_values(function: Callable[..., Any]) -> CapturedValues:
    """Return the values in the order of the code. Those that the function itself assigns are left out."""
    found: CapturedValues = {}
    _collect(function, (), found, set())
    return found


def _collect(callee: Any, reached_by: tuple[str, ...], found: CapturedValues, seen: set[Any]) -> None:
    """Add to `found` what `callee` reads, and what the functions among those values read in turn."""
    function, instance = _python_function(callee)
    if isinstance(callee, partial):
        arguments = {f"args[{i}]": argument for i, argument in enumerate(callee.args)}
        reads = list(({"func": callee.func} | arguments | callee.keywords).items())
    elif function is None or (function, id(instance)) in seen:
        return
    else:
        seen.add((function, id(instance)))
        reads = _values_read_by(function, instance, is_outermost=not reached_by)
    for name, value in reads:
        found[*reached_by, name] = value
        _collect(value, (*reached_by, name), found, seen)


def _python_function(callee: Any) -> tuple[FunctionType | None, Any]:
    """Return (the Python function that a call of `callee` runs, its `self`). Either may be None."""
    if isinstance(callee, FunctionType):
        return callee, None
    if isinstance(callee, MethodType) and isinstance(callee.__func__, FunctionType):
        return callee.__func__, callee.__self__
    call = inspect.getattr_static(type(callee), "__call__", None)
    return (call, callee) if isinstance(call, FunctionType) else (None, None)


def _values_read_by(function: FunctionType, instance: Any, is_outermost: bool) -> list[tuple[str, Any]]:
    """Return (name, value) for the function's default arguments, and for each outside value that it reads."""
    code = function.__code__
    variables = {code.co_varnames[0]: instance} if instance is not None and code.co_argcount else {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            variables[name] = cell.cell_contents
    if not is_outermost and code.co_filename.startswith(_LIBRARY_PATHS):
        # A library's function is of interest only because it may wrap a function of the user's.
        return [(name, value) for name, value in variables.items() if callable(value)]
    parameters = code.co_varnames[: code.co_argcount]
    defaults = dict(zip(reversed(parameters), reversed(function.__defaults__ or ()), strict=False))
    values = list((defaults | (function.__kwdefaults__ or {})).items())
    for read in _variable_reads(code):
        scope = function.__globals__ if read.is_global else variables
        if read.variable in scope:
            values.append(_follow_accessors(read, scope[read.variable]))
    return values


def _follow_accessors(read: _VariableRead, value: Any) -> tuple[str, Any]:
    """Go from a variable's value to the part that the code reads, and return (its name, that part).

    Stop before a part that is computed anew on each access, unless it is a method or cannot change.
    """
    name = read.variable
    for is_attribute, key in read.accessors:
        try:
            part = getattr(value, key) if is_attribute else value[key]
            is_stored = part is (inspect.getattr_static(value, key, None) if is_attribute else value[key])
        except Exception:
            break  # The function may never run this code. If it does, it raises the error itself.
        if not (is_stored or isinstance(part, MethodType) or is_constant(part) or is_frozen(part)):
            break
        name += f".{key}" if is_attribute else f"[{key!r}]"
        value = part
    return name, value


@lru_cache(maxsize=256)
def _variable_reads(code: CodeType) -> tuple[_VariableRead, ...]:
    """Return each distinct read of an outside variable, except those of names that the code assigns."""
    reads: list[_VariableRead] = []
    assigned: set[str] = set()
    # The first parameter may be a method's `self`.
    outer = {*code.co_freevars, *code.co_varnames[: min(code.co_argcount, 1)]}
    _scan_code(code, outer, reads, assigned)
    return tuple(
        read
        for read in dict.fromkeys(reads)
        if assigned.isdisjoint(
            [read.variable, *(key for is_attribute, key in read.accessors if is_attribute)]
        )
    )


def _scan_code(code: CodeType, outer: set[str], reads: list[_VariableRead], assigned: set[str]) -> None:
    """Add the reads of globals and of the variables `outer` to `reads`, and assigned names to `assigned`.

    The code of inner functions and comprehensions is scanned too.
    """
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for index, instruction in enumerate(instructions):
        opname, argument = instruction.opname, instruction.argval
        if opname in _ASSIGNING_OPCODES:
            assigned.add(argument)
        elif opname == "LOAD_GLOBAL":
            reads.append(_VariableRead(argument, is_global=True, accessors=_accessors(instructions, index)))
        elif opname == "LOAD_DEREF" or "LOAD_FAST" in opname:
            # From Python 3.13 on, one instruction may load two variables.
            *first, last = argument if isinstance(argument, tuple) else (argument,)
            reads += [_VariableRead(name, is_global=False) for name in first if name in outer]
            only_builds_closure = opname != "LOAD_DEREF" and last in (*code.co_cellvars, *code.co_freevars)
            if last in outer and not only_builds_closure:
                reads.append(_VariableRead(last, is_global=False, accessors=_accessors(instructions, index)))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            _scan_code(constant, outer & set(constant.co_freevars), reads, assigned)


def _accessors(instructions: list[dis.Instruction], load_index: int) -> tuple[_Accessor, ...]:
    """Return the attributes and constant keys that follow the instruction which loads a variable."""
    accessors = []
    index = load_index + 1
    while index + 1 < len(instructions):
        this, following = instructions[index : index + 2]
        is_subscript = following.opname == "BINARY_SUBSCR" or following.argrepr == "[]"
        if this.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            accessors.append((True, this.argval))
            index += 1
        elif this.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and is_subscript and is_constant(this.argval):
            accessors.append((False, this.argval))
            index += 2
        else:
            break
    return tuple(accessors)
