"""Makes sure that a user's function keeps its meaning for as long as its selection lives.

A selection tests each step only once. If the function read other values from outside itself later on, the
selection would hold steps that were chosen by different rules. So such a change raises an error.

Those *captured* values are closure variables, globals and default arguments. They are found in the bytecode,
without running the function. Where the code goes on from a variable to attributes or constant keys, as in
`args.version` or `config["goal"]`, the search follows it to that part. It also goes into the user's own
functions that this one refers to, but not into installed libraries.
"""

import copy
import dis
import inspect
import os
import site
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np

from mmreplay._conditions.fingerprints import fingerprint
from mmreplay._util.arrays import Mask, as_array
from mmreplay._util.frozen import is_frozen
from mmreplay._util.retries import StaleRead
from mmreplay.errors import ArgumentError, Error

_SCALARS = (type(None), bool, int, float, complex, str, bytes, range, np.number, np.bool_)
# Code whose file name begins with one of these belongs to Python or to an installed library.
_LIBRARIES = (os.path.dirname(os.__file__), *site.getsitepackages(), site.getusersitepackages(), "<frozen")
_ASSIGNING_OPCODES = {"STORE_DEREF", "STORE_GLOBAL", "STORE_ATTR", "DELETE_DEREF", "DELETE_GLOBAL"}

_CapturedValues = dict[tuple[str, ...], Any]
"""Values by the names that lead to them. The last name is the one in the code that reads the value, such as
`args.version`. Any names before it are those of the functions through which that code was reached."""

# One `.name` or `[key]` after a variable: (whether it is an attribute, the name or key).
_Accessor = tuple[bool, Any]

# A larger list, set, dict or array is not watched for changes in place, since each call would compare it.
_MOST_WATCHED_ITEMS = 100_000


class _VariableChange(NamedTuple):
    """A change of a value that the function reads, in the words of the error."""

    name: str
    description: str = "changed in place"


class UserFunction:
    """A function that was given to `select`, and the outside values that it read at that time."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function
        self._name = str(getattr(function, "__name__", type(function).__name__))
        self.fingerprint = _fingerprint_with_captured(function)
        self._originals = _captured_values(function)  # These show whether a name has been rebound.
        self._contents = _copy_contents(self._originals)  # These show changes in place.
        # A change that the process which pickled this object had seen.
        self._change_before_pickling: _VariableChange | None = None

    def __str__(self) -> str:
        return f"{self._name} (#{self.fingerprint})"

    def mask(self, what: str, columns: Mapping[str, Any], count: int, row: str) -> Mask:
        """Return the function's bools for `count` rows. Raise if a value that it reads has changed.

        For errors, `what` is the argument that the function was given as, and `row` is "step" or "episode".

        A variable that was rebound is refused at once. If only the inside of an object differs, the call
        runs first, because the function may keep its own records there, such as a cache. Whatever the call
        itself changes is no longer watched.
        """
        captured = _captured_values(self.function)
        rebinding = self._find_rebinding(captured)
        if rebinding is not None and rebinding.name.isidentifier():  # A variable, and not `a.b` or `a[0]`.
            raise self._change_error(rebinding)
        altered = _changed_in_place(captured, self._contents)
        before_call = self._contents | _copy_contents(altered)
        try:
            result = self._checked_call(what, columns, count, row)
        finally:
            written = _changed_in_place(captured, before_call)
            self._contents = {key: content for key, content in self._contents.items() if key not in written}
        change = rebinding or _first_change({key: altered[key] for key in altered if key not in written})
        if change is not None:
            raise self._change_error(change)
        return result

    def _checked_call(self, what: str, columns: Mapping[str, Any], count: int, row: str) -> Mask:
        """Call the function. Raise an `ArgumentError` if it fails, or does not return a bool per row."""
        try:
            result = self.function(columns)
        except (Error, StaleRead):
            raise
        except Exception as error:
            hint = f"; the columns are {', '.join(columns)}" if isinstance(error, KeyError) else ""
            raise ArgumentError(f"the function of {what} raised {error!r:.200}{hint}") from error
        mask = as_array(f"what the function of {what} returned", result)
        if mask.dtype != bool or mask.shape[:1] != (count,) or mask.size != count:
            raise ArgumentError(
                f"the function of {what} must return a bool for each {row}, of shape ({count},), not "
                f"{mask.dtype} of shape {mask.shape}"
            )
        return np.asarray(mask.reshape(count) != 0)

    def change(self) -> _VariableChange | None:
        """Return the first change that the function would meet if it ran now."""
        captured = _captured_values(self.function)
        return self._find_rebinding(captured) or _first_change(_changed_in_place(captured, self._contents))

    def _find_rebinding(self, captured: _CapturedValues) -> _VariableChange | None:
        """Return the first name that now stands for an object with another content, or None.

        A new object with the same content becomes the name's original. A change that was seen before this
        object was pickled counts too.
        """
        for key, value in captured.items():
            original = self._originals.setdefault(key, value)
            if original is value or (isinstance(original, MethodType) and original == value):
                continue
            if _fingerprint_with_captured(original) != _fingerprint_with_captured(value):
                values = f" from {original!r:.60} to {value!r:.60}" if _is_constant((original, value)) else ""
                return _VariableChange(key[-1], f"rebound{values}")
            self._originals[key] = value
        return self._change_before_pickling

    def _change_error(self, change: _VariableChange) -> ArgumentError:
        return ArgumentError(
            f"the selection's function {self._name} reads `{change.name}`, which has been "
            f"{change.description} since the selection was made; make a new selection for each value, and "
            "fix the value in it with a filter, as in select(f'goal = {goal}'), or with a default argument "
            "that nothing changes"
        )

    def __getstate__(self) -> dict[str, Any]:
        """Send the constants along, so that the other process can check that its globals agree.

        That matters for a function that is pickled by its name, which reads the globals where it arrives.
        """
        return vars(self) | {
            "_originals": {key: value for key, value in self._originals.items() if _is_constant(value)},
            "_contents": list(self._contents),
            "_change_before_pickling": self.change(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        captured = _captured_values(self.function)
        self._originals = captured | state["_originals"]
        self._contents = _copy_contents({key: captured[key] for key in state["_contents"] if key in captured})


def _fingerprint_with_captured(value: Any) -> str:
    """Return a fingerprint of the value and, if it is a function, of all that it reads from outside."""
    return fingerprint([value, list(_captured_values(value).values())])


def _first_change(altered: _CapturedValues) -> _VariableChange | None:
    return next((_VariableChange(key[-1]) for key in altered), None)


def _copy_contents(captured: _CapturedValues) -> _CapturedValues:
    """Return shallow copies of the lists, sets, dicts and arrays among the values, unless they are large."""
    contents: _CapturedValues = {}
    for key, value in captured.items():
        if isinstance(value, np.ndarray) and value.size <= _MOST_WATCHED_ITEMS:
            contents[key] = value.tobytes()
        elif isinstance(value, (list, set, dict, deque)) and len(value) <= _MOST_WATCHED_ITEMS:
            contents[key] = copy.copy(value)
    return contents


def _changed_in_place(captured: _CapturedValues, contents: _CapturedValues) -> _CapturedValues:
    """Return the values that differ from the copies which `_copy_contents` has made of them."""
    watched = [key for key in captured if key in contents]
    return {key: captured[key] for key in watched if not _has_content(captured[key], contents[key])}


def _has_content(value: Any, content: Any) -> bool:
    try:
        return bool((value.tobytes() if isinstance(value, np.ndarray) else value) == content)
    except (ValueError, RuntimeError):
        return False  # An array or a tensor inside it was replaced, so the comparison gives no single bool.


# Finding the values that a function reads


class _VariableRead(NamedTuple):
    """An expression such as `config["goal"].x` in a function's code."""

    variable: str
    is_global: bool
    accessors: tuple[_Accessor, ...] = ()

    def names(self) -> list[str]:
        """Return the names of the variable and of the attributes that follow it."""
        return [self.variable, *(key for is_attribute, key in self.accessors if is_attribute)]


def _is_constant(value: Any) -> bool:
    """Return whether the value is data that cannot change, and is the same in any process."""
    if isinstance(value, (tuple, frozenset)):
        return all(map(_is_constant, value))
    return isinstance(value, _SCALARS)


def _captured_values(function: Callable[..., Any]) -> _CapturedValues:
    """Return the values that the function reads from outside itself, in the order of its code.

    Those that the function itself assigns are left out.
    """
    return dict(_walk(function, (), set()))


def _walk(callee: Any, reached_by: tuple[str, ...], seen: set[Any]) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield (names, value) for what `callee` reads, and for what the functions among those values read."""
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
        yield (*reached_by, name), value
        yield from _walk(value, (*reached_by, name), seen)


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
    if not is_outermost and code.co_filename.startswith(_LIBRARIES):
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
        if not (is_stored or isinstance(part, MethodType) or _is_constant(part) or is_frozen(part)):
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
    return tuple(read for read in dict.fromkeys(reads) if assigned.isdisjoint(read.names()))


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
            # A `LOAD_FAST` of a cell only hands the variable to an inner function, which is scanned below.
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
        elif this.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and is_subscript and _is_constant(this.argval):
            accessors.append((False, this.argval))
            index += 2
        else:
            break
    return tuple(accessors)
