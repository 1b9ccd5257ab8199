"""Showing a tree that `load` has returned, as `mmreplay inspect` and a refusal do."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np

from mmreplay._util.text import printable
from mmreplay.formats._containers.columns import is_text
from mmreplay.formats._containers.values import describe_value, key_as_text
from mmreplay.formats._reading.layout import EPISODE
from mmreplay.formats._reading.parts import MOST_POSITIONS, are_arrays, template_of

_SHOWN_ITEMS = 3
_MOST_LEVELS = 12
_MOST_LINES = 100_000


def outline(tree: Any, most_lines: int | None) -> list[str]:
    """Return a line for each array or value in a tree, with its path, its shape and dtype, and a few values.

    Unless `most_lines` is None, only the first of many numbered siblings is shown.
    """
    limit = most_lines or _MOST_LINES
    rows = list(islice(_describe("", [tree], most_lines is not None, _MOST_LEVELS), limit + 1))
    wide, narrow = (min(max(len(row[i]) for row in rows), 80) for i in range(2))
    lines = [printable(f"{path:{wide}}  {form:{narrow}}  {values}".rstrip()) for path, form, values in rows]
    return lines if len(lines) <= limit else [*lines[:limit], "..."]


def _describe(path: str, nodes: list[Any], is_brief: bool, levels: int) -> Iterator[tuple[str, str, str]]:
    """Describe the first of some nodes, which lie at one path in a list's items. Show the values of all."""
    node, prefix = nodes[0], f"{path}/" if path else ""
    is_list = isinstance(node, (list, tuple))
    kind = "group" if isinstance(node, Mapping) else type(node).__name__
    if hasattr(node, "dtype"):
        kind = f"{node.shape or ''} {'text' if is_text(node) else node.dtype}".strip()
    elif is_list or kind == "group":
        kind += f" of {len(node)}"
    is_vector = is_list and all(np.isscalar(item) and type(item) is type(node[0]) for item in node[:20])
    if not levels or is_vector or not (is_list or isinstance(node, Mapping)):
        yield path or "/", kind, f"{', '.join(map(describe_value, nodes)):.100}"
        return
    yield path or "/", kind, ""
    for name, value in getattr(node, "attrs", {}).items():
        yield f"{prefix}{name}", "attribute", describe_value(value)
    if is_list and not _is_record(nodes):
        yield from _describe(f"{prefix}*", list(node[:_SHOWN_ITEMS]), is_brief, levels - 1)
        return
    siblings: dict[str, list[Any]] = {}
    for key in range(len(node)) if is_list else node:
        siblings.setdefault(str(key) if is_list else template_of(key_as_text(key)), []).append(key)
    others = [each for each in nodes[1:] if type(each) is type(node) and len(each) == len(node)]
    for template, keys in siblings.items():
        shown = keys[:1] if is_brief and len(keys) > 2 else keys
        for key in shown:
            inner = [node[key], *(each[key] for each in others if is_list or key in each)]
            yield from _describe(prefix + key_as_text(key), inner, is_brief, levels - 1)
        if len(shown) < len(keys):
            yield prefix + template.replace(EPISODE, "*"), f"{len(keys) - 1} more", f"up to {keys[-1]}"


def _is_record(lists: list[Any]) -> bool:
    """Return whether each position in a short list has its own meaning, as in a step's tuple."""
    first = lists[0]
    is_mixed = len(set(map(type, first[:MOST_POSITIONS]))) > 1 or (isinstance(first, tuple) and lists[1:])
    return len(first) <= MOST_POSITIONS and bool(is_mixed or are_arrays(list(first)))
