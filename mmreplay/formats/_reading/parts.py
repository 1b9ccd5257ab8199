"""Taking a home-made file apart, as the options `key`, `map` and `second_axis` say.

A *part* is the whole file's steps, or those of one group. It is given as a dict with an array or a list under
each name, whether the file has it so, or as a list of steps, a table or a matrix.
"""

import base64
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from mmreplay._util.imports import importing
from mmreplay._util.trees import Path, nest
from mmreplay.formats._containers.columns import DataTable, LazyColumn, is_numeric
from mmreplay.formats._containers.scratch import RowSpool
from mmreplay.formats._containers.source import natural_sort_key
from mmreplay.formats._containers.unpickling import unpickle
from mmreplay.formats._containers.values import flatten_tree, group_by_key, stack_values
from mmreplay.formats._reading import names
from mmreplay.formats._reading.context import ImportContext, keys_by_role
from mmreplay.formats._reading.layout import EPISODE, SourceLayout
from mmreplay.formats._reading.numbered_columns import join_numbered_columns
from mmreplay.formats._reading.selecting import as_mapping, children, find_nodes, length_of
from mmreplay.formats._reading.words import likely_role
from mmreplay.formats._refusals import RefusalError

MOST_POSITIONS = 12  # A tuple of a step's values, or of whole arrays, is at most this long.
_MOST_COLUMNS = 20_000
_PACKED_PREFIX = "BCJNG"  # RLlib packs arrays as LZ4 frames, which begin with this in base 64.


class SourcePart(NamedTuple):
    """The node with some steps, and its name for messages. `beside` has what else its episode holds."""

    where: str
    node: Any
    is_group: bool
    beside: Mapping[str, Any] = {}


def find_parts(context: ImportContext, root: Any, layout: SourceLayout, where: str) -> Iterator[SourcePart]:
    """Yield the parts of one file."""
    patterns = [name for name in layout.map if EPISODE in name]
    above, _, last = (layout.key or "").rpartition("/")
    holders = dict(find_nodes(root, above, where)) if EPISODE in above and EPISODE not in last else {}
    for texts, node in context.find_key(root, layout.key, where):
        name = f"{where}, episode {'/'.join(texts)}" if texts else where
        rows = _split_rows(node, layout) if layout.second_axis in ("steps", "batches") else None
        if patterns:
            tops = {template_of(pattern.partition("/")[0]) for pattern in patterns}
            others = {template_of(key) for key in children(node)} - tops
            context.skipped |= dict.fromkeys(sorted(others), "no pattern in --map names it")
            yield from _match_patterns(node, patterns, name)
        elif rows is None:
            beside = children(holders[texts]) if isinstance(holders.get(texts), dict) else {}
            yield SourcePart(name, node, bool(texts), {key: beside[key] for key in beside if key != last})
        else:
            context.used.add("--second-axis")
            if layout.second_axis == "batches":
                yield SourcePart(name, _join_batches(context, rows, name), False)
            else:
                yield from (SourcePart(f"{name}, row {number + 1}", row, True) for number, row in rows)


def _match_patterns(node: Any, patterns: list[str], where: str) -> Iterator[SourcePart]:
    """Yield a part for each episode that names such as `states_{episode}` have."""
    found = {pattern: dict(find_nodes(node, pattern, where)) for pattern in patterns}
    for texts in {texts: None for matches in found.values() for texts in matches}:
        if lacking := [pattern for pattern in patterns if texts not in found[pattern]]:
            raise RefusalError(f"{where} lacks {lacking[0].replace(EPISODE, texts[0])}")
        tree = nest((tuple(pattern.split("/")), found[pattern][texts]) for pattern in patterns)
        yield SourcePart(f"{where}, episode {texts[0]}", tree, True)


def template_of(name: str) -> str:
    """Return a name with the placeholder in the place of its first number."""
    return re.sub(r"\d+", EPISODE, name, count=1)


def as_list(node: Any) -> list[Any]:
    """Return the items of a list, or of a dict of numbered dicts. None fills unused room, and is left out."""
    if isinstance(node, dict) and all(isinstance(item, dict) for item in node.values()):
        named = children(node)
        if len(named) > 1 and len(set(map(template_of, named))) == 1:
            return [named[key] for key in sorted(named, key=natural_sort_key)]
    return [item for item in node if item is not None] if isinstance(node, (list, tuple)) else []


def likely_keys(node: Any, layout: SourceLayout) -> dict[str, str]:
    """Map standard names to a tree's keys: those that `map` gives them, spell them, or suggest them."""
    keys = [key for key in as_mapping(node) if isinstance(key, str)]
    tops = ((theirs.partition("/")[0], ours.partition("/")[0]) for theirs, ours in layout.map.items())
    chosen = {role: key for key, role in tops if role in names.CORE and key in keys}
    return {role: key for key in keys if (role := likely_role(key))} | keys_by_role(node) | chosen


def row_lengths(tree: Any, role: str, layout: SourceLayout) -> Any:
    """Return the length of the list in each row of the array that has a role, or None if it has no lists."""
    named = children(tree) if isinstance(tree, Mapping) or are_arrays(as_list(tree)) else {}
    key = likely_keys(named, layout).get(role, "")
    if hasattr(tree, "list_lengths"):
        return tree.list_lengths(key)
    rows = named.get(key)
    if not isinstance(rows, (list, tuple)) or not rows or length_of(rows[0]) is None:
        return None
    return np.array([length_of(row) or 0 for row in rows])


def are_arrays(items: list[Any]) -> bool:
    """Return whether a few lists or arrays each hold one field of all steps, as in (states, actions)."""
    lengths = [length_of(item) or 0 for item in items[: MOST_POSITIONS + 1]]
    if not 1 < len(items) <= MOST_POSITIONS or not min(lengths) or np.ptp(lengths) > 1:
        return False
    is_step = isinstance(items[0], tuple) and lengths[0] <= MOST_POSITIONS
    forms = {(length_of(first), isinstance(first, (str, bool))) for (first,) in (item[:1] for item in items)}
    return len(forms) > 1 and not is_step


def _split_rows(node: Any, layout: SourceLayout) -> Iterator[tuple[int, Any]] | None:
    """Return the rows of a table or of lists, each after its number. Return None for arrays with two axes."""
    items = as_list(node)
    if items and not are_arrays(items):
        return enumerate(items)
    lengths = row_lengths(node, "rewards", layout)
    lengths = row_lengths(node, "actions", layout) if lengths is None else lengths
    if lengths is None:
        return None
    numbers = np.flatnonzero(lengths).tolist()
    if hasattr(node, "row"):
        is_even = layout.second_axis == "steps" and len(set(lengths.tolist())) == 1 and len(lengths) > 1
        return None if is_even else ((number, node.row(number)) for number in numbers)
    lists = {key: rows for key, rows in children(node).items() if isinstance(rows, (list, tuple, np.ndarray))}
    lists = {key: rows for key, rows in lists.items() if length_of(rows) == len(lengths)}
    return ((number, {key: rows[number] for key, rows in lists.items()}) for number in numbers)


def _join_batches(context: ImportContext, rows: Iterator[tuple[int, Any]], where: str) -> dict[str, Any]:
    """Return a tree with the steps of all rows end to end."""
    spools: dict[Path, RowSpool] = {}
    others: dict[Path, Any] = {}
    for number, row in rows:
        for path, value in flatten_tree(as_tree(row, SourceLayout(), where)).items():
            if not is_numeric(value):
                others[path] = value
                continue
            if path not in spools:
                spools[path] = RowSpool(context.source.scratch.path(), value.shape[1:], value.dtype)
            if value.shape[1:] != spools[path].row_shape or not np.can_cast(value.dtype, spools[path].dtype):
                raise RefusalError(
                    f"{'/'.join(path)} has another shape or dtype in row {number + 1} of {where}"
                )
            spools[path].append(value[:])
    return nest((others | {path: spool.column() for path, spool in spools.items()}).items())


def as_tree(node: Any, layout: SourceLayout, where: str) -> dict[str, Any]:
    """Return a part as a dict of arrays or lists. The values of tuples and matrices go by their positions."""
    items = as_list(node)
    if len(items) > MOST_POSITIONS and isinstance(items[0], np.ndarray):
        node = stack_values(items)
    if items and all(isinstance(item, (Mapping, list, tuple)) for item in items) and not are_arrays(items):
        return dict(children(group_by_key(items)))
    if is_numeric(node) and 1 < len(node.shape) < 4 and node.shape[-1] <= _MOST_COLUMNS:
        return {str(position): _last_axis(node, position) for position in range(node.shape[-1])}
    tree = dict(children(node)) if isinstance(node, Mapping) or len(items) <= MOST_POSITIONS else {}
    if isinstance(node, DataTable):
        join_numbered_columns(tree, layout.map, where)
    for name, value in tree.items():
        if isinstance(value, str) and value.startswith(_PACKED_PREFIX):
            with importing():
                from mmreplay.formats._containers.arrow import open_lz4

            tree[name] = unpickle(open_lz4(base64.b64decode(value)), where)
    return tree


def _last_axis(matrix: Any, position: int) -> LazyColumn:
    return LazyColumn(matrix.shape[:-1], matrix.dtype, lambda a, b: np.asarray(matrix[a:b])[..., position])
