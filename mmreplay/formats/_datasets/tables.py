"""Tables whose rows are not steps, but episodes, or batches as in RLlib's JSON."""

import base64
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from mmreplay._util.imports import importing
from mmreplay._util.trees import Path, nest
from mmreplay.errors import FormatError
from mmreplay.formats._containers.columns import DataTable, flatten_tree, is_numeric
from mmreplay.formats._containers.scratch import RowSpool
from mmreplay.formats._containers.unpickling import unpickle
from mmreplay.formats._datasets.lists import episode_columns
from mmreplay.formats._reading import empty_cells, names
from mmreplay.formats._reading.context import ImportContext, Segment, keys_by_role

_PACKED = "BCJNG"  # How an LZ4 frame begins, in base 64.


def as_exported(context: ImportContext, tree: Any, fixed: Mapping[Path, Path]) -> Mapping[Any, Any]:
    """One of our own tables, without the column that only numbers its episodes."""
    if not isinstance(tree, DataTable):
        return tree  # type: ignore[no-any-return]
    table: Any = tree
    return {
        name: table.ragged(name) if name in context.ragged_groups else table[name]
        for name in table
        if (name,) in fixed
    }


def _lengths(context: ImportContext, tree: Any, where: str) -> Any:
    """Of each row's list of rewards, or else of actions. None without such lists."""
    keys = keys_by_role(tree) | {ours: theirs for theirs, ours in context.chosen_names.items()}
    if not hasattr(tree, "list_lengths") or not (key := keys.get("rewards") or keys.get("actions")):
        return None
    return context.memoize((where, "lengths"), lambda: tree.list_lengths(key))


def _has_batches(context: ImportContext, tree: Any, where: str) -> bool:
    if (lengths := _lengths(context, tree, where)) is None or context.second_axis:
        return False
    numbered = [name for name in tree if names.is_episode_number((name,))]
    return len(lengths) == 1 or any(tree.list_lengths(name) is not None for name in numbered)


def has_an_episode_a_row(context: ImportContext, tree: Any, where: str) -> bool:
    """With lists of one length, it is for the two axes of flat arrays to tell."""
    lengths = _lengths(context, tree, where)
    is_varied = lengths is not None and len(np.unique(lengths[lengths > 0])) > 1
    return is_varied and not context.memoize((where, "batches"), lambda: _has_batches(context, tree, where))


def episodes(context: ImportContext, table: Any, where: str) -> Iterator[Segment]:
    context.note("each row is taken as an episode")
    for number in np.flatnonzero(_lengths(context, table, where)).tolist():
        row = empty_cells.fill_next_obs(
            context, _row(table, number, where), name := f"{where}, row {number + 1}"
        )
        yield Segment(episode_columns(context, row), name, ends_episode=True)


def batches_joined(context: ImportContext, table: Any, where: str) -> Mapping[Any, Any] | None:
    """The steps of all rows, end to end. None unless the rows are batches."""
    if not context.memoize((where, "batches"), lambda: _has_batches(context, table, where)):
        return None
    if table.count == 1:
        return _row(table, 0, where)
    spools: dict[Path, RowSpool] = {}
    others: dict[Path, Any] = {}
    for number in range(table.count):
        for path, value in flatten_tree(_row(table, number, where)).items():
            if not is_numeric(value):
                others[path] = value
                continue
            if (spool := spools.get(path)) is None:
                spool = spools[path] = RowSpool(context.source.scratch.path(), value.shape[1:], value.dtype)
            if value.shape[1:] != spool.row_shape or not np.can_cast(value.dtype, spool.dtype):
                raise FormatError(
                    f"{'/'.join(path)} has another shape or dtype in row {number + 1} of {where}"
                )
            spool.append(value[:])
    return nest((others | {path: spool.column() for path, spool in spools.items()}).items())


def _row(table: Any, number: int, where: str) -> dict[str, Any]:
    """RLlib packs observations: a pickle, compressed, as text."""
    with importing():
        from mmreplay.formats._containers.arrow import open_lz4

    return {
        name: unpickle(open_lz4(base64.b64decode(value)), where)
        if isinstance(value, str) and value.startswith(_PACKED)
        else value
        for name, value in table.row(number).items()
    }
