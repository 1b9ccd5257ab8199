"""Copies of a task's settings that refuse to be changed, since the change would not be stored."""

from typing import Any, NoReturn

from mmreplay.errors import ArgumentTypeError


def freeze(value: Any, advice: str) -> Any:
    """Copy nested dicts and lists into ones that raise with that advice when changed.

    A copy or a pickle of the result is plain again.
    """
    if isinstance(value, dict):
        return _FrozenDict({key: freeze(item, advice) for key, item in value.items()}, advice)
    if isinstance(value, list):
        return _FrozenList([freeze(item, advice) for item in value], advice)
    return value


def is_frozen(value: Any) -> bool:
    return isinstance(value, (_FrozenDict, _FrozenList))


def thaw(value: Any) -> Any:
    """Copy nested dicts and lists, frozen or not, into plain ones."""
    if isinstance(value, dict):
        return {key: thaw(item) for key, item in value.items()}
    return [thaw(item) for item in value] if isinstance(value, list) else value


def _refuse(self: Any, *arguments: Any, **keywords: Any) -> NoReturn:
    raise ArgumentTypeError(self.advice)


class _FrozenDict(dict[Any, Any]):
    """A dict that refuses every change with its `advice`."""

    def __init__(self, items: Any = (), advice: str = "this dict is read-only") -> None:
        super().__init__(items)
        self.advice = advice

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse
    copy = thaw

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (thaw(self),)


class _FrozenList(list[Any]):
    """A list that refuses every change with its `advice`."""

    def __init__(self, items: Any = (), advice: str = "this list is read-only") -> None:
        super().__init__(items)
        self.advice = advice

    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse
    copy = thaw

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (thaw(self),)
