"""Reading the key `names` of a LeRobot feature, which may name a vector's elements or an array's axes."""

from collections.abc import Mapping
from typing import Any


def element_names(key: str, feature: Mapping[str, Any]) -> list[Any] | None:
    """Return a feature's names in the order of its elements, or None if they name no elements.

    The list has not been checked, and may have another length than the vector.
    """
    names, shape = _flatten(feature.get("names")), feature.get("shape") or ()
    if not names or len(shape) > 1:
        return None
    # A single name, such as ["state"], is that of the vector's one axis. For a vector of one element it may
    # be either, and is taken for the axis if it only repeats the feature's own name.
    own_name = key.rpartition(".")[2]
    if len(names) == 1 and (list(shape) != [1] or names[0] in (own_name, f"{own_name}s")):
        return None
    return names


def _flatten(names: Any) -> list[Any] | None:
    """Return one list for `["a", "b"]`, `[["a", "b"]]`, `{"motors": ["a", "b"]}` or `{"b": 1, "a": 0}`."""
    if isinstance(names, list):
        return names[0] if len(names) == 1 and isinstance(names[0], list) else names
    if not isinstance(names, dict):
        return None
    if all(type(index) is int for index in names.values()):
        is_complete = sorted(names.values()) == list(range(len(names)))
        return sorted(names, key=names.__getitem__) if is_complete else None
    if not all(isinstance(group, list) for group in names.values()):
        return None
    joined = [name for group in names.values() for name in group]
    # If two arms have joints of one name, only their groups tell them apart.
    if len(set(map(str, joined))) < sum(len(set(map(str, group))) for group in names.values()):
        return [f"{title}.{name}" for title, group in names.items() for name in group]
    return joined
