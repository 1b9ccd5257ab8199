"""Nested mappings, such as steps and batches, and the paths that lead to their leaves."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeVar

from mmreplay.errors import ArgumentError, ArgumentTypeError

Path = tuple[str, ...]
"""The keys that lead to a field in a nested step."""
Batch = dict[str, Any]
"""Arrays by the names of their fields, nested like a step."""

MAX_DEPTH = 12

_T = TypeVar("_T")


def field_path(name: Any) -> Path:
    """Return the path for a name that a user gave: a string, or a tuple of them for a field in a group."""
    path = name if isinstance(name, tuple) else (name,)
    if not path or not all(isinstance(key, str) for key in path):
        raise ArgumentTypeError(
            f"a field is named by text, or by a tuple such as ('obs', 'image'), not {name!r:.60}"
        )
    return path


def format_path(path: Path) -> str:
    """Return a field's path as it is written in messages, such as `obs['image']`."""
    return path[0] + "".join(f"[{key!r}]" for key in path[1:])


def path_as_name(path: Path | None) -> str | Path | None:
    """Return a field's name as users give it: a string, or a tuple if it lies in a group."""
    return path[0] if path and len(path) == 1 else path


def resolve_path(fields: Collection[Path], name: Path) -> Path:
    """Return the path of the field or group that a name stands for, or else the name as it is.

    A name may be written as it is printed: `obs/top` or `obs['top']`. A field that has that very name
    comes first.
    """
    if any(path[: len(name)] == name for path in fields):
        return name
    prefixes = {path[:depth] for path in fields for depth in range(2, len(path) + 1)}
    matches = [prefix for prefix in prefixes if "/".join(name) in ("/".join(prefix), format_path(prefix))]
    return matches[0] if len(matches) == 1 else name


def flatten(tree: Mapping[str, Any], prefix: Path = (), deepest: int = MAX_DEPTH) -> dict[Path, Any]:
    """Return the leaves of a nested mapping by their paths, which may have up to `deepest` keys."""
    leaves: dict[Path, Any] = {}
    for key, value in tree.items():
        if not isinstance(key, str):
            raise ArgumentTypeError(f"a field's name must be text, not {key!r}")
        path = (*prefix, key)
        if not isinstance(value, Mapping):
            leaves[path] = value
        elif is_empty(value):
            raise ArgumentError(f"{format_path(path)} is an empty mapping; give it a field or leave it out")
        elif len(path) == deepest:
            raise ArgumentError(f"{format_path(path)} nests fields more than {MAX_DEPTH} deep; flatten them")
        else:
            leaves.update(flatten(value, path, deepest))
    return leaves


def flatten_batch(batch: Mapping[str, Any]) -> dict[Path, Any]:
    """Flatten a batch. It may nest two levels deeper than a step: a view and a ragged field each add one."""
    return flatten(batch, (), MAX_DEPTH + 2)


def is_empty(tree: Mapping[str, Any]) -> bool:
    """Return whether a mapping has no keys. A TensorDict has no truth value, and its `len` counts rows."""
    return not any(True for _ in tree.items())


def nest(leaves: Iterable[tuple[Path, _T]]) -> dict[str, Any]:
    """Build a nested dict from (path, value) pairs. This is the inverse of `flatten`."""
    tree: dict[str, Any] = {}
    for path, value in leaves:
        set_leaf(tree, path, value)
    return tree


def set_leaf(tree: dict[str, Any], path: Path, value: Any) -> None:
    """Store a value at a path in a nested dict, and create the groups on the way."""
    for key in path[:-1]:
        tree = tree.setdefault(key, {})
    tree[path[-1]] = value
