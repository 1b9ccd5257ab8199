"""A user's function in a selection, which must mean the same for as long as the selection lives.

A step is judged only once. If the function read other values later, the selection would hold steps by
several rules.
"""

import copy
from collections import deque
from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple, TypeVar

import numpy as np

from mmreplay._conditions.captured import Capture, captures_of, is_plain
from mmreplay._conditions.fingerprints import fingerprint
from mmreplay.errors import ArgumentError

_T = TypeVar("_T")
_Key = tuple[str, ...]

# A larger list, set, dict or array is not watched for changes in place, since each call would compare it.
_MOST_WATCHED_ITEMS = 100_000


class _Change(NamedTuple):
    name: str
    text: str


class UserFunction:
    """It remembers what the function read from outside at first, and refuses it once that differs."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function
        captures = _used_by(function)
        self.fingerprint = _fingerprint_of(function)
        self._first = {key: capture.value for key, capture in captures.items()}
        self._contents = _contents_of(captures)
        self._change_at_source: _Change | None = None

    def __str__(self) -> str:
        return f"{self._name} (#{self.fingerprint})"

    @property
    def _name(self) -> str:
        return str(getattr(self.function, "__name__", type(self.function).__name__))

    def guarded(self, call: Callable[[], _T]) -> _T:
        """Return the result of a call that runs the function, unless what it reads has changed.

        A rebound variable is refused at once. Where only the inside of an object differs, the call comes
        first: the function may keep its own records there.
        """
        captures = _used_by(self.function)
        rebound = self._rebound(captures)
        if rebound is not None and rebound.name.isidentifier():
            raise self._refusal(rebound)
        altered = self._altered(captures, self._contents)
        before = self._contents | _contents_of(altered)
        try:
            result = call()
        finally:
            own = self._altered(captures, before)
            self._contents = {key: content for key, content in self._contents.items() if key not in own}
        change = rebound or _in_place([capture for key, capture in altered.items() if key not in own])
        if change is not None:
            raise self._refusal(change)
        return result

    def change(self) -> _Change | None:
        """Return the first thing that the function would now find changed."""
        captures = _used_by(self.function)
        return self._rebound(captures) or _in_place(list(self._altered(captures, self._contents).values()))

    def _rebound(self, captures: dict[_Key, Capture]) -> _Change | None:
        for key, (name, value, *_) in captures.items():
            first = self._first.setdefault(key, value)
            if first is value or (isinstance(first, MethodType) and first == value):
                continue
            if _fingerprint_of(first) != _fingerprint_of(value):
                values = f" from {first!r:.60} to {value!r:.60}" if is_plain((first, value)) else ""
                return _Change(name, f"rebound{values}")
            self._first[key] = value
        return self._change_at_source

    @staticmethod
    def _altered(captures: dict[_Key, Capture], contents: dict[_Key, Any]) -> dict[_Key, Capture]:
        return {
            key: capture
            for key, capture in captures.items()
            if key in contents and not _has_content(capture.value, contents[key])
        }

    def _refusal(self, change: _Change) -> ArgumentError:
        return ArgumentError(
            f"the selection's function {self._name} reads `{change.name}`, which has been {change.text} "
            "since the selection was made; make a new selection for each value, and fix the value in it with "
            "a filter, as in select(f'goal = {goal}'), or with a default argument that nothing changes"
        )

    def __getstate__(self) -> dict[str, Any]:
        """A function that is pickled by its name finds the other process's globals, which must agree."""
        plain = {key: value for key, value in self._first.items() if is_plain(value)}
        state = {"_first": plain, "_contents": list(self._contents), "_change_at_source": self.change()}
        return vars(self) | state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        captures = _used_by(self.function)
        self._first = {key: capture.value for key, capture in captures.items()} | state["_first"]
        self._contents = _contents_of({key: captures[key] for key in state["_contents"] if key in captures})


def _used_by(function: Callable[[Any], Any]) -> dict[_Key, Capture]:
    return {(*each.place, each.name): each for each in captures_of(function) if each.is_used}


def _fingerprint_of(value: Any) -> str:
    """With all that it reads from outside, if it is a function."""
    return fingerprint([value, [capture.value for capture in _used_by(value).values()]])


def _in_place(altered: list[Capture]) -> _Change | None:
    return _Change(altered[0].name, "changed in place") if altered else None


def _contents_of(captures: dict[_Key, Capture]) -> dict[_Key, Any]:
    """Return shallow copies of the lists, sets, dicts and arrays among them."""
    contents: dict[_Key, Any] = {}
    for key, (_, value, *_) in captures.items():
        if isinstance(value, np.ndarray) and value.size <= _MOST_WATCHED_ITEMS:
            contents[key] = value.tobytes()
        elif isinstance(value, (list, set, dict, deque)) and len(value) <= _MOST_WATCHED_ITEMS:
            contents[key] = copy.copy(value)
    return contents


def _has_content(value: Any, content: Any) -> bool:
    try:
        return bool((value.tobytes() if isinstance(value, np.ndarray) else value) == content)
    except (ValueError, RuntimeError):
        return False  # An array or a tensor in it was replaced, and so gives no single truth.
