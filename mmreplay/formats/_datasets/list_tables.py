"""Tables whose cells are lists, because each row is a whole episode or, as in RLlib's JSON, a batch of steps.

`flat.py` asks here before it takes a table's rows for steps.
"""

import base64
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from mmreplay._util.imports import importing
from mmreplay._util.trees import Path, nest
from mmreplay.errors import FormatError
from mmreplay.formats._containers.columns import flatten_tree, is_numeric
from mmreplay.formats._containers.scratch import RowSpool
from mmreplay.formats._containers.unpickling import unpickle
from mmreplay.formats._datasets.lists import episode_columns
from mmreplay.formats._reading import empty_cells, names
from mmreplay.formats._reading.context import ImportContext, Segment, keys_by_role

_PACKED_PREFIX = "BCJNG"  # An LZ4 frame begins with this in base 64.


def has_episodes_as_rows(context: ImportContext, tree: Any, where: str) -> bool:
    """Return whether each row is an episode. Lists of one length are read as arrays with two axes instead."""
    lengths = _list_lengths(context, tree, where)
    if lengths is None or len(np.unique(lengths[lengths > 0])) < 2:
        return False
    return not _has_batches_as_rows(context, tree, where)


def read_episodes(context: ImportContext, table: Any, where: str) -> Iterator[Segment]:
    """Yield an episode for each row whose lists are not empty."""
    context.note("each row is taken as an episode")
    for number in np.flatnonzero(_list_lengths(context, table, where)).tolist():
        name = f"{where}, row {number + 1}"
        episode = empty_cells.fill_next_obs(context, _read_row(table, number, where), name)
        yield Segment(episode_columns(context, episode), name, ends_episode=True)


def join_batches(context: ImportContext, table: Any, where: str) -> Mapping[Any, Any] | None:
    """Return a tree with the steps of all rows end to end, or None if the rows are not batches."""
    if not _has_batches_as_rows(context, table, where):
        return None
    if table.count == 1:
        return _read_row(table, 0, where)
    spools: dict[Path, RowSpool] = {}
    others: dict[Path, Any] = {}
    for number in range(table.count):
        for path, value in flatten_tree(_read_row(table, number, where)).items():
            if not is_numeric(value):
                others[path] = value
                continue
            if path not in spools:
                spools[path] = RowSpool(context.source.scratch.path(), value.shape[1:], value.dtype)
            if value.shape[1:] != spools[path].row_shape or not np.can_cast(value.dtype, spools[path].dtype):
                name = "/".join(path)
                raise FormatError(f"{name} has another shape or dtype in row {number + 1} of {where}")
            spools[path].append(value[:])
    return nest((others | {path: spool.column() for path, spool in spools.items()}).items())


def _list_lengths(context: ImportContext, tree: Any, where: str) -> Any:
    """Return the length of each row's list of rewards, or else of actions. Return None without such lists."""
    keys = keys_by_role(tree) | {ours: theirs for theirs, ours in context.chosen_names.items()}
    key = keys.get("rewards") or keys.get("actions")
    if not key or not hasattr(tree, "list_lengths"):
        return None
    return context.memoize((where, "lengths"), lambda: tree.list_lengths(key))


def _has_batches_as_rows(context: ImportContext, tree: Any, where: str) -> bool:
    """Return whether the rows are batches: there is only one, or each has a list of episode numbers."""

    def find_out() -> bool:
        lengths = _list_lengths(context, tree, where)
        if lengths is None or context.second_axis:
            return False
        numbered = [name for name in tree if names.is_episode_number((name,))]
        return len(lengths) == 1 or any(tree.list_lengths(name) is not None for name in numbered)

    return context.memoize((where, "batches"), find_out)


def _read_row(table: Any, number: int, where: str) -> dict[str, Any]:
    """Return one row's lists as columns. RLlib packs observations as a compressed pickle in base 64."""
    with importing():
        from mmreplay.formats._containers.arrow import open_lz4

    row = dict(table.row(number))
    for name, value in row.items():
        if isinstance(value, str) and value.startswith(_PACKED_PREFIX):
            row[name] = unpickle(open_lz4(base64.b64decode(value)), where)
    return row
