"""Finding resets without `next_obs`, by how far the observation moves from one row to the next."""

import numpy as np

from mmreplay._util.arrays import Array, Mask
from mmreplay.formats._containers.columns import DataColumns, iter_blocks, row_bytes
from mmreplay.formats._reading import names
from mmreplay.formats._reading.context import ImportContext

LEAP = 20  # A move is a leap if it is this many times one that nine in ten stay below.
LEAST_MOVES = 50  # With fewer, no move is known to be usual.
_RESET = 5  # Beside a flag, this many times the usual move is evidence enough.
_MOST_BYTES = 4096


def are_leaps(moves: Array) -> Mask:
    """Return which of those distances are far beyond the usual one."""
    if len(moves) < LEAST_MOVES:
        return np.zeros(len(moves), bool)
    found: Mask = moves > LEAP * (np.quantile(moves, 0.9) or np.inf)
    return found


def moves_in(columns: DataColumns) -> Array | None:
    """Return how far each row's `obs` is from the following one, or None if it has no vector of floats."""
    squares = []
    for path, obs in columns.items():
        if path[0] == "obs" and obs.dtype.kind == "f" and row_bytes(obs) <= _MOST_BYTES and obs.shape[0] > 1:
            own, last = [], None
            for _, block in iter_blocks(obs):
                with np.errstate(all="ignore"):
                    steps = np.diff(block if last is None else np.concatenate([last, block]), axis=0)
                    own.append(np.nan_to_num(np.square(steps, dtype=float).sum(axis=1), posinf=0))
                last = block[-1:]
            squares.append(np.concatenate(own))
    return np.sqrt(sum(squares)) if squares else None


def at_resets(
    context: ImportContext, columns: DataColumns, terminals: Mask, truncations: Mask
) -> tuple[Mask, Mask]:
    """Return the two flags, set right if most of them lie one row before or after a reset.

    If `next_obs` is to be derived, it also counts the leaps that are left inside episodes.
    """
    is_free = not any(map(context.has_chosen, names.FLAGS))
    if not (context.derive_next_obs or (is_free and (terminals | truncations).sum() > 1)):
        return terminals, truncations
    if (moves := moves_in(columns)) is None:
        return terminals, truncations
    if is_free:
        terminals, truncations = _aligned(context, moves, terminals, truncations)
    if context.derive_next_obs:
        context.add_counted_note(
            f"in {{}} steps, the derived next_obs is over {LEAP} times as far from obs as is usual; if the "
            "environment was reset there, name a flag with --map NAME=done",
            are_leaps(moves[~(terminals | truncations)[:-1]]).sum(),
        )
    return terminals, truncations


def _aligned(context: ImportContext, moves: Array, terminals: Mask, truncations: Mask) -> tuple[Mask, Mask]:
    ends, found = terminals | truncations, {"terminals": terminals, "truncations": truncations}
    for name, mask in found.copy().items():
        offset, rows = _offset(moves, mask, ends)
        if not offset:
            continue
        # After a terminal step, the next row may hold the last observation, as with Gymnasium's autoreset.
        is_moved = offset < 0 or name == "truncations"
        found[name] = found[name].copy()
        found[name][rows] = not is_moved
        target = name if is_moved else "truncations"
        found[target] = found[target].copy()
        found[target][rows + offset] = True
        theirs = context.their_name(name if name in context.mapping.values() else "done")
        context.add_counted_note(
            f"{{}} {name} lie one row {'after' if offset < 0 else 'before'} a reset, as the observations "
            f"show, so {'they are moved' if is_moved else 'the following row is marked as truncated'}; "
            f"--map {theirs}={context.mapping.get(theirs, name)} takes them as they are",
            len(rows),
        )
    return found["terminals"], found["truncations"]


def _offset(moves: Array, mask: Mask, ends: Mask) -> tuple[int, Array]:
    """Return how far after most of those flags the reset comes, or 0, and the rows of the flags to move."""
    rows = np.flatnonzero(mask[1:-2]) + 1
    if len(rows) > 1 and (usual := np.quantile(moves, 0.75)):
        least = _RESET * np.maximum(moves[rows], usual)
        for offset in (-1, 1):
            if ((moves[rows + offset] > least) & ~ends[rows + offset]).mean() > 0.5:
                return offset, rows[(moves[rows + offset] > moves[rows]) & ~ends[rows + offset]]
    return 0, rows
