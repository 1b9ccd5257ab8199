"""Finding in a tree what the options `key` and `map` name: by path, by position or by pattern."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from mmreplay._util.trees import Path
from mmreplay.formats._containers.columns import (
    LazyColumn,
    find_stray_text,
    is_numeric,
    is_text,
    stack_columns,
)
from mmreplay.formats._containers.source import natural_sort_key
from mmreplay.formats._containers.unpickling import PickledObject
from mmreplay.formats._containers.values import key_as_text
from mmreplay.formats._reading.layout import EPISODE
from mmreplay.formats._refusals import RefusalError

_POSITIONS = re.compile(r"(-?\d{1,9})?(:)?(-?\d{1,9})?")  # Such as "3", "-1", "0:4" or "4:".


def as_mapping(node: Any) -> Mapping[Any, Any]:
    """Return a node's children: a mapping's items, or a pickled object's attributes. A leaf has none."""
    if isinstance(node, PickledObject):
        return node.attributes
    return node if isinstance(node, Mapping) else {}


def children(node: Any) -> Mapping[str, Any]:
    """Return a node's children by their names. Those of a list are named by their positions."""
    if isinstance(node, (list, tuple)):
        return {str(position): item for position, item in enumerate(node)}
    mapping = as_mapping(node)
    are_named = not isinstance(mapping, dict) or all(isinstance(key, str) for key in mapping)
    return mapping if are_named else {key_as_text(key): value for key, value in mapping.items()}


def length_of(value: Any) -> int | None:
    """Return the length of a list or an array. Anything else has none."""
    shape = getattr(value, "shape", ())
    return len(value) if isinstance(value, (list, tuple)) else shape[0] if shape else None


def find_nodes(node: Any, path: str | None, where: str) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield each node at a path, after the texts that the path's placeholders stand for there.

    A placeholder that is a whole part of the path matches any group or list. Otherwise it matches digits.
    """
    if not path:
        yield (), node
        return
    (name, _, rest), named = path.partition("/"), children(node)
    if EPISODE not in name:
        yield from find_nodes(named[name], rest, where) if name in named else ()
        return
    pattern = re.escape(name).replace(re.escape(EPISODE), "(.*)" if name == EPISODE else r"(\d+)", 1)
    for key in sorted(named, key=natural_sort_key):
        match = re.fullmatch(pattern, key, re.DOTALL)
        if match and (isinstance(named[key], Mapping) or length_of(named[key]) is not None):
            found = list(find_nodes(named[key], rest, where))
            if not found and EPISODE not in rest:
                raise RefusalError(f"{key} in {where} has no {rest}")
            yield from (((match[1], *texts), inner) for texts, inner in found)


def gather_leaves(leaves: dict[Path, Any], chosen: Mapping[str, str], where: str) -> dict[Path, Any]:
    """Make one leaf of each entry of `chosen` that names several arrays, or some positions in one.

    The new leaf is named like the entry, and takes the place of the arrays. An entry lists names with commas,
    and each may have wildcards. Its last part may be a position, such as 4 or 0:4, among the arrays of a
    group or the columns of one array.
    """
    known = {joint.join(path[:size]) for path in leaves for size in range(len(path) + 1) for joint in "/."}
    gathered, taken = dict[Path, Any](), set[Path]()
    for entry in (entry for entry in chosen if entry not in known):
        found = [_find_columns(leaves, name) for name in entry.split(",")]
        parts = [part for each in found for part in each] if all(found) else []
        columns = [getattr(column, "nullable", None) or column for _, column in parts]
        if len(parts) > 1 and chosen[entry]:
            for (path, _), column in zip(parts, columns, strict=True):
                if not is_numeric(column) or column.shape[0] != columns[0].shape[0]:
                    fault = find_stray_text(column) if is_text(column) else None
                    fault = fault or "it has no numbers, or another length"
                    raise RefusalError(f"{entry} in {where} makes no vector with {'/'.join(path)}: {fault}")
            columns = [stack_columns(columns)]
        gathered |= {tuple(entry.split("/")): column for column in columns[:1]}
        taken |= {path for path, _ in parts}
    return gathered | {path: leaf for path, leaf in leaves.items() if path not in taken}


def _find_columns(leaves: dict[Path, Any], name: str) -> list[tuple[Path, Any]]:
    """Return the columns that one name stands for, each after the path of the leaf that it comes from."""
    pattern = re.compile("[^/]*".join(map(re.escape, re.split(r"\*+", name, maxsplit=3))))
    matches = [path for path in leaves if pattern.fullmatch("/".join(path))]
    if matches:
        return [(path, leaves[path]) for path in matches]
    *group, last = name.split("/")
    positions = _POSITIONS.fullmatch(last)
    if not last or not positions:
        return []
    start, stop = (None if text is None else int(text) for text in positions.group(1, 3))
    chosen = slice(start, stop if positions[2] else (start or 0) + 1 or None)
    array = leaves.get(tuple(group))
    if array is None or not is_numeric(array) or len(array.shape) < 2:
        return [(path, leaf) for path, leaf in leaves.items() if list(path[:-1]) == group][chosen]
    width = len(range(array.shape[-1])[chosen])
    shape = (*array.shape[:-1], width) if positions[2] else array.shape[:-1]
    column = LazyColumn(shape, array.dtype, lambda a, b: np.asarray(array[a:b])[..., chosen])
    return [(tuple(group), column)] if width and (stop or 0) <= array.shape[-1] else []
