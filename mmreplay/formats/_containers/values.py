"""Python's own values, as pickles and JSON documents hold them, and how lists of those become columns."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import IO, Any

import numpy as np

from mmreplay._schema.fields import Field
from mmreplay._schema.forms import object_array
from mmreplay._util.arrays import Array
from mmreplay._util.trees import MAX_DEPTH, Path
from mmreplay.errors import FormatError
from mmreplay.formats._containers import pickles
from mmreplay.formats._containers.columns import (
    DataTable,
    LazyColumn,
    NotAColumn,
    column_of_cells,
    is_numeric,
)
from mmreplay.formats._containers.unpickling import PickledObject

MAX_DOCUMENT_BYTES = 256 << 20
_VALUES_IF_ABSENT = {"TimeLimit.truncated": False}  # Gym wrote this key only at the time limit.
_MOST_PARTS = 32  # A longer tuple is not taken apart into a field for each position.
_MOST_LEVELS = 50
_NO_SPACE = re.compile(r"\S")


class ObjectState(dict[Any, Any]):
    """The attributes of an object that was pickled."""


def read_json(file: IO[bytes], where: str) -> Any:
    """Return a file's JSON value, or a list of its values if it has several, as JSON Lines does."""
    content = file.read(MAX_DOCUMENT_BYTES + 1)
    if len(content) > MAX_DOCUMENT_BYTES:
        raise FormatError(f"{where} is over {MAX_DOCUMENT_BYTES >> 20} MiB; save it with a step on each line")
    decoder, values = json.JSONDecoder(object_hook=_numbered_as_list), []
    try:
        text, position = content.decode("utf-8-sig"), 0
        while start := _NO_SPACE.search(text, position):
            value, position = decoder.raw_decode(text, start.start())
            values.append(value)
    except UnicodeDecodeError as error:
        raise FormatError(f"{where} cannot be read as JSON, which must be UTF-8: {error.reason}") from None
    except json.JSONDecodeError as error:
        found = text[error.pos : error.pos + 40].partition("\n")[0]
        raise FormatError(f"line {error.lineno} of {where} is no JSON at {found!r}: {error.msg}") from None
    return values[0] if len(values) == 1 else values


def _numbered_as_list(entries: dict[str, Any]) -> Any:
    """Turn {"0": a, "1": b} into [a, b]. That is how pandas writes a column."""
    is_numbered = entries and all(key == str(number) for number, key in enumerate(entries))
    return list(entries.values()) if is_numbered else entries


def as_plain(content: Any, where: str, leaf: Callable[[Any], Any] = lambda value: value) -> Any:
    """Replace each pickled object by a dict, a list or a tuple of what it holds, and call `leaf` on the rest.

    A DataFrame becomes a table, an array of objects a list, and a member of an enum its value.
    """
    # A pickle may refer to one object many times. Each is kept beside its result, so no id is reused.
    converted: dict[int, tuple[Any, Any]] = {}

    def convert(node: Any, level: int) -> Any:
        is_container = isinstance(node, (dict, list, tuple, PickledObject)) and not hasattr(node, "row")
        if not (is_container or (isinstance(node, np.ndarray) and node.dtype.hasobject)):
            return leaf(node)
        if id(node) not in converted:
            converted[id(node)] = (node, NotAColumn("it holds itself, or is nested too deep"))
            if level < _MOST_LEVELS:
                converted[id(node)] = (node, rebuild(node, level + 1))
        return converted[id(node)][1]

    def rebuild(node: Any, level: int) -> Any:
        if pickles.is_dataframe(node):
            node = pickles.dataframe_as_table(node, where)
        elif isinstance(node, np.ndarray):
            return convert(node.tolist(), level)
        elif isinstance(node, PickledObject):
            arguments = node.arguments[0] if len(node.arguments) == 1 else node.arguments
            return convert(node.items or ObjectState(node.attributes) or arguments, level)
        if isinstance(node, dict):
            kind = type(node) if isinstance(node, (DataTable, ObjectState)) else dict
            return kind({key: convert(value, level) for key, value in node.items()})
        return type(node)([convert(item, level) for item in node])

    return convert(content, 0)


def key_as_text(key: Any) -> str:
    """Return the name by which options call a dict's key."""
    return key.decode("latin-1") if isinstance(key, bytes) else str(key)


def flatten_tree(tree: Mapping[Any, Any], prefix: Path = ()) -> dict[Path, Any]:
    """Return a tree's leaves by their paths. Each list becomes what `stack_values` makes of it.

    The tree may hold anything that a file can, so a leaf may also be a single value or `NotAColumn`.
    """
    leaves: dict[Path, Any] = {}
    for key, value in tree.items():
        path = (*prefix, key_as_text(key))
        value = stack_values(value, len(path))
        if not isinstance(value, Mapping):
            leaves[path] = value
        elif len(path) < MAX_DEPTH - 1:
            leaves |= flatten_tree(value, path)
        else:
            leaves[path] = NotAColumn("nested too deep")
    return leaves


def group_by_key(items: Sequence[Any]) -> dict[Any, list[Any]]:
    """Turn a list of dicts or tuples into a dict of lists. A tuple's keys are its positions.

    A missing value is None, or is from `_VALUES_IF_ABSENT`.
    """
    dicts = [item if isinstance(item, Mapping) else dict(enumerate(item or ())) for item in items]
    keys = {key: None for item in dicts for key in item}
    return {key: [item.get(key, _VALUES_IF_ABSENT.get(str(key))) for item in dicts] for key in keys}


def stack_values(items: Any, depth: int = 0) -> Any:
    """Turn a list with a value for each step into a column, a dict of columns, or `NotAColumn`.

    Integers among floats become floats. Dicts give a dict of columns, and so do tuples whose values make no
    array together. Anything but a list, a tuple or an array of objects is returned as it is.
    """
    if isinstance(items, np.ndarray) and items.dtype.hasobject:
        items = items.tolist()
    if not isinstance(items, (list, tuple)):
        return items
    present = [item for item in items if item is not None]
    if items and not present:
        return NotAColumn("it is empty")
    if not (present and all(isinstance(item, Mapping) for item in present)):
        column = _stack_alike(items, present)
        if column is not None and len(present) < len(items):
            gap = next(row for row, item in enumerate(items, 1) if item is None)
            return NotAColumn(f"it holds None in row {gap}", column)
        if column is not None:
            return column
        sizes = {len(item) if isinstance(item, (list, tuple)) else 0 for item in present}
        # If some rows are plain vectors, the others are faulty, and no position has a kind of its own.
        vectors = (item for item in present if _as_numbers(item) is not None)
        if len(sizes) > 1 or not 0 < sizes.pop() <= _MOST_PARTS:
            return NotAColumn(_describe_odd_item(items, present[0]))
        if (vector := next(vectors, None)) is not None:
            return NotAColumn(_describe_odd_item(items, vector))
    if depth >= MAX_DEPTH:
        return NotAColumn("nested too deep")
    return {key: stack_values(values, depth + 1) for key, values in group_by_key(items).items()}


def _stack_alike(items: Sequence[Any], present: list[Any]) -> Any:
    """Return a column of numbers, of text or of ragged values. Return None if the items make none."""
    if present and all(isinstance(item, str) for item in present):
        return column_of_cells(items, Field((), str))
    if present and all(isinstance(item, bytes) for item in items):  # They may be images.
        return LazyColumn((len(items),), np.dtype(object), lambda a, b: object_array(present[a:b]))
    if present and isinstance(present[0], (str, bytes)):
        return None
    array = _as_numbers(present)
    if array is None:  # A reset may give the shape (1, n) where a step gives (n,).
        with suppress(ValueError):
            array = _as_numbers([np.squeeze(item) for item in present])
    if array is not None:
        field = None if len(present) == len(items) else Field(array.shape[1:], array.dtype)
        return array if field is None else column_of_cells(items, field)
    rows = [_as_numbers(item) for item in present]
    filled = [row for row in rows if row is not None and row.size]
    if any(row is None for row in rows) or len({row.shape[1:] for row in filled}) != 1:
        return None
    dtype = np.result_type(*{row.dtype for row in filled})
    return column_of_cells(items, Field((None, *filled[0].shape[1:]), dtype))


def _as_numbers(items: Any) -> Array | None:
    """Return a list as an array of numbers, or None if it makes none."""
    try:
        array = np.asarray(items)
    except ValueError:
        return None
    return array if is_numeric(array) and all(array.shape[1:]) else None


def _describe_odd_item(items: Sequence[Any], usual: Any) -> str:
    """Name the first item that is not of the kind and shape of the `usual`, or else say what all are not."""

    def form(item: Any) -> Any:
        array = _as_numbers([item])
        return type(item) if array is None else array.shape

    wanted = form(usual)
    for row, item in enumerate(items, 1):
        if item is not None and form(item) != wanted:
            return f"row {row} holds {describe_value(item)}, and another {describe_value(usual)}"
    return "not numbers"


def describe_value(value: Any, depth: int = 0) -> str:
    """Return the beginning of a value as one short line."""
    if isinstance(value, Mapping):
        return f"a dict of {len(value)}"
    if len(getattr(value, "shape", ())) > 2:
        value = np.ravel(value[:1])
    if isinstance(value, (list, tuple)) or getattr(value, "shape", None):
        shown = [describe_value(item, depth + 1) for item in value[: max(3 - depth, 0)]]
        return "[" + ", ".join(shown + ["..."] * (len(value) > len(shown))) + "]"
    if isinstance(value, (float, np.floating)):
        return f"{value:.4g}"
    return f"{value.item() if isinstance(value, (np.generic, np.ndarray)) else value!r:.40}"
