"""Finding resets without `next_obs`, by how far the observation moves from one row to the next."""

import numpy as np

from mmreplay._util.arrays import Array, Ids, Mask
from mmreplay.formats._containers.columns import DataColumn, DataColumns, iter_blocks, row_bytes
from mmreplay.formats._reading import names
from mmreplay.formats._reading.context import ImportContext

LEAP_FACTOR = 20  # A move is a *leap* if it is this many times the one that nine in ten stay below.
_LEAST_MOVES = 50  # With fewer moves, it is not known how far a usual one goes.
_RESET_FACTOR = 5  # Beside a flag, a move of this many times the usual one is evidence enough of a reset.
_MOST_VECTOR_BYTES = 4096


def are_leaps(moves: Array) -> Mask:
    """Return which of those distances are far beyond the usual one."""
    if len(moves) < _LEAST_MOVES:
        return np.zeros(len(moves), bool)
    found: Mask = moves > LEAP_FACTOR * (np.quantile(moves, 0.9) or np.inf)
    return found


def is_float_vector(obs: DataColumn) -> bool:
    """Return whether an observation is a few floats, so that distances between its rows mean something."""
    return obs.dtype.kind == "f" and row_bytes(obs) <= _MOST_VECTOR_BYTES


def align_flags(
    context: ImportContext, columns: DataColumns, terminals: Mask, truncations: Mask
) -> tuple[Mask, Mask]:
    """Return the terminals and the truncations, corrected if most lie one row before or after a reset.

    If `next_obs` is to be derived, also count the leaps that remain inside episodes, for a note.
    """
    may_move = not any(map(context.has_chosen, names.FLAGS))
    if not (context.derive_next_obs or (may_move and (terminals | truncations).sum() > 1)):
        return terminals, truncations
    vectors = [obs for path, obs in columns.items() if path[0] == "obs" and is_float_vector(obs)]
    if not vectors or len(terminals) < 2:
        return terminals, truncations
    moves = np.sqrt(sum(map(_squared_moves, vectors)))
    if may_move:
        terminals, truncations = _move_to_resets(context, moves, terminals, truncations)
    if context.derive_next_obs:
        context.add_counted_note(
            f"in {{}} steps, the derived next_obs is over {LEAP_FACTOR} times as far from obs as is usual; "
            "if the environment was reset there, name a flag with --map NAME=done",
            are_leaps(moves[~(terminals | truncations)[:-1]]).sum(),
        )
    return terminals, truncations


def _squared_moves(obs: DataColumn) -> Array:
    """Return the squared distance from each row but the last to the following one."""
    squares, last_row = [], None
    for _, block in iter_blocks(obs):
        with np.errstate(all="ignore"):
            moves = np.diff(block if last_row is None else np.concatenate([last_row, block]), axis=0)
            squares.append(np.nan_to_num(np.square(moves, dtype=float).sum(axis=1), posinf=0))
        last_row = block[-1:]
    return np.concatenate(squares)


def _move_to_resets(
    context: ImportContext, moves: Array, terminals: Mask, truncations: Mask
) -> tuple[Mask, Mask]:
    given = {"terminals": terminals, "truncations": truncations}
    aligned = {name: mask.copy() for name, mask in given.items()}
    for name, mask in given.items():
        offset, rows = _find_offset(moves, mask, terminals | truncations)
        if not offset:
            continue
        if name == "terminals" and offset > 0:
            # The row after a terminal step may hold the last observation, as with Gymnasium's autoreset.
            aligned["truncations"][rows + offset] = True
            outcome = "the following row is marked as truncated"
        else:
            aligned[name][rows] = False
            aligned[name][rows + offset] = True
            outcome = "they are moved"
        theirs = context.their_name(name if name in context.mapping.values() else "done")
        context.add_counted_note(
            f"{{}} {name} lie one row {'after' if offset < 0 else 'before'} a reset, as the observations "
            f"show, so {outcome}; --map {theirs}={context.mapping.get(theirs, name)} takes them as they are",
            len(rows),
        )
    return aligned["terminals"], aligned["truncations"]


def _find_offset(moves: Array, flags: Mask, ends: Mask) -> tuple[int, Ids]:
    """Return how many rows after most of the flags the reset comes (-1, 0 or 1), and the rows to correct."""
    rows = np.flatnonzero(flags[1:-2]) + 1
    usual = np.quantile(moves, 0.75) if len(rows) > 1 else 0
    if usual:
        least_reset = _RESET_FACTOR * np.maximum(moves[rows], usual)
        for offset in (-1, 1):
            is_unflagged = ~ends[rows + offset]
            if ((moves[rows + offset] > least_reset) & is_unflagged).mean() > 0.5:
                return offset, rows[(moves[rows + offset] > moves[rows]) & is_unflagged]
    return 0, rows
