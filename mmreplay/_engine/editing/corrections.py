"""Checks the ids and the values of a rewrite. Nothing here changes anything, or needs a lock."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mmreplay._engine.live.log import TaskLog
from mmreplay._engine.live.writes import require_issued
from mmreplay._sampling.steps import WindowRule
from mmreplay._schema.conversion import conform_each_or_all, encode_images, unpad_ragged
from mmreplay._util.arrays import Array, Ids, blocks
from mmreplay._util.runs import find
from mmreplay._util.trees import Path, format_path
from mmreplay.errors import ArgumentError

_HAS_SUCCESSOR_OR_IS_OVER = WindowRule(length=2, after=1)


def check_rewrite(log: TaskLog, ids: Ids, leaves: Mapping[Path, Any]) -> None:
    """Raise the error with which `rewrite_steps` would refuse these ids or values."""
    corrections_of(log, ids.ravel(), converted_values(log, ids, leaves))


def converted_values(log: TaskLog, ids: Ids, leaves: Mapping[Path, Any]) -> dict[Path, Array]:
    """Return each field's values as they are stored: a row for each id, or a single one for all."""
    require_issued(log, ids)
    leaves = unpad_ragged(leaves, log.fields)
    for path in leaves:
        inside = log.paths_under(path)
        if inside != [path]:
            raise ArgumentError(
                f"{format_path(path)} of task {log.name!r} is a group; pass a dict with values for its "
                f"fields, such as {format_path(inside[0])}"
            )
        if path in log.roles.flags.values():
            raise ArgumentError(
                f"{format_path(path)} ends the episodes of task {log.name!r}, and their ends cannot move. "
                "Copy the task with extend_from(task, transform=...) to give it other flags"
            )
    return encode_images(conform_each_or_all(leaves, ids.shape, log.fields, log.name), log.fields)


def corrections_of(log: TaskLog, ids: Ids, values: Mapping[Path, Array]) -> tuple[Ids, dict[Path, Array]]:
    """Return the ascending ids of the steps that get new values, and a row of each field for each of them.

    Steps that are gone are left out. Of the rows for one step, the last counts.
    """
    unique, from_end = np.unique(log.without_erased(ids)[::-1], return_index=True)
    is_stored = unique >= log.bounds()[0]
    is_stored[is_stored] = ~log.displaced(unique[is_stored])
    rows = len(ids) - 1 - from_end[is_stored]
    chosen = {
        path: np.broadcast_to(array, (len(rows), *array.shape[1:])) if len(array) == 1 else array[rows]
        for path, array in values.items()
    }
    if len(rows):
        _require_no_new_jumps(log, unique[is_stored], chosen)
    return unique[is_stored], chosen


def _require_no_new_jumps(log: TaskLog, ids: Ids, values: Mapping[Path, Array]) -> None:
    """Refuse observations that would part from those of the steps next to them, as windows join those."""

    def take_rewritten(path: Path, wanted: Ids) -> Array:
        stored = log.take_as_stored(path, wanted)
        if path in values:
            rows, is_new = find(ids, wanted)
            stored[is_new] = values[path][rows[is_new]]
        return stored

    pairs = log.roles.cutting_successions()
    if values.keys().isdisjoint([*pairs, *pairs.values()]):
        return
    obs, next_obs = (format_path(log.roles.names[role]) for role in ("obs", "next_obs"))
    remedy = f'If they need not be equal, call buffer.task({log.name!r}, jumps="allow") first'
    if not values.keys().isdisjoint(pairs.values()):
        is_settled = log.which_valid(_HAS_SUCCESSOR_OR_IS_OVER, ids, *log.bounds())
        if is_settled is not None:
            raise ArgumentError(
                f"step {ids[is_settled.argmin()]} of task {log.name!r} is the last of an open episode, whose "
                f"next {obs} must equal its {next_obs}; end the episode first. {remedy}"
            )
    later = np.union1d(ids, log.links.after(ids, 2, cross=False)[0][:, 1])
    later = later[later >= 0]
    before = log.without_erased(log.links.before(later, 1)[:, 0])
    later, before = later[before >= 0], before[before >= 0]
    for first, last in blocks(0, len(later), sum(field.row_bytes for field in log.fields.values())):
        block = before[first:last], later[first:last]
        were = log.jump_detector.stored_jumps(log.take_as_stored, *block)
        is_new_jump = log.jump_detector.stored_jumps(take_rewritten, *block) & ~were
        if is_new_jump.any():
            row = int(is_new_jump.argmax())
            raise ArgumentError(
                f"{obs} of step {block[1][row]} of task {log.name!r} would not be the {next_obs} of step "
                f"{block[0][row]}, so nothing was changed; correct both in one call. {remedy}"
            )
