"""Holds a user's function to one meaning for as long as its selection lives.

A selection tests each step only once. If the function read other values from outside itself later on, the
selection would hold steps that were chosen by different rules. So such a change raises an error.
"""

import copy
from collections import deque
from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple, TypeVar

import numpy as np

from mmreplay._conditions.captured import CapturedValues, captured_values, is_constant
from mmreplay._conditions.fingerprints import fingerprint
from mmreplay.errors import ArgumentError

_T = TypeVar("_T")
_Key = tuple[str, ...]  # A key of `CapturedValues`.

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
        self.fingerprint = _fingerprint_with_captured(function)
        self._originals = captured_values(function)
        self._contents = _copy_contents(self._originals)
        # A change that the process which pickled this object had seen.
        self._change_before_pickling: _VariableChange | None = None

    def __str__(self) -> str:
        return f"{self._name} (#{self.fingerprint})"

    @property
    def _name(self) -> str:
        return str(getattr(self.function, "__name__", type(self.function).__name__))

    def guarded(self, call: Callable[[], _T]) -> _T:
        """Return the result of `call`, which runs the function. Raise if a value that it reads has changed.

        A variable that was rebound is refused at once. If only the inside of an object differs, the call
        runs first, because the function may keep its own records there, such as a cache. Whatever the call
        itself changes is no longer watched.
        """
        captured = captured_values(self.function)
        rebinding = self._find_rebinding(captured)
        if rebinding is not None and rebinding.name.isidentifier():
            raise self._change_error(rebinding)
        altered = _with_other_contents(captured, self._contents)
        before_call = self._contents | _copy_contents(altered)
        try:
            result = call()
        finally:
            written = _with_other_contents(captured, before_call)
            self._contents = {key: content for key, content in self._contents.items() if key not in written}
        change = rebinding or _first_change({key: altered[key] for key in altered if key not in written})
        if change is not None:
            raise self._change_error(change)
        return result

    def change(self) -> _VariableChange | None:
        """Return the first change that the function would meet if it ran now."""
        captured = captured_values(self.function)
        return self._find_rebinding(captured) or _first_change(_with_other_contents(captured, self._contents))

    def _find_rebinding(self, captured: CapturedValues) -> _VariableChange | None:
        """Return the first name that now stands for another object with another content."""
        for key, value in captured.items():
            original = self._originals.setdefault(key, value)
            if original is value or (isinstance(original, MethodType) and original == value):
                continue
            if _fingerprint_with_captured(original) != _fingerprint_with_captured(value):
                values = f" from {original!r:.60} to {value!r:.60}" if is_constant((original, value)) else ""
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
            "_originals": {key: value for key, value in self._originals.items() if is_constant(value)},
            "_contents": list(self._contents),
            "_change_before_pickling": self.change(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        captured = captured_values(self.function)
        self._originals = captured | state["_originals"]
        self._contents = _copy_contents({key: captured[key] for key in state["_contents"] if key in captured})


def _fingerprint_with_captured(value: Any) -> str:
    """Return a fingerprint of the value and, if it is a function, of all that it reads from outside."""
    return fingerprint([value, list(captured_values(value).values())])


def _first_change(altered: CapturedValues) -> _VariableChange | None:
    return next((_VariableChange(key[-1]) for key in altered), None)


def _copy_contents(captured: CapturedValues) -> dict[_Key, Any]:
    """Return shallow copies of the lists, sets, dicts and arrays among the values, unless they are large."""
    contents: dict[_Key, Any] = {}
    for key, value in captured.items():
        if isinstance(value, np.ndarray) and value.size <= _MOST_WATCHED_ITEMS:
            contents[key] = value.tobytes()
        elif isinstance(value, (list, set, dict, deque)) and len(value) <= _MOST_WATCHED_ITEMS:
            contents[key] = copy.copy(value)
    return contents


def _with_other_contents(captured: CapturedValues, contents: dict[_Key, Any]) -> CapturedValues:
    """Return the values that differ from the copies which `_copy_contents` has made of them."""
    watched = [key for key in captured if key in contents]
    return {key: captured[key] for key in watched if not _has_content(captured[key], contents[key])}


def _has_content(value: Any, content: Any) -> bool:
    try:
        return bool((value.tobytes() if isinstance(value, np.ndarray) else value) == content)
    except (ValueError, RuntimeError):
        return False  # An array or a tensor inside it was replaced, so the comparison gives no single bool.
