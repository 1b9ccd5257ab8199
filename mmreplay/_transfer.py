"""Copying steps from one task to the end of another, with their streams, episodes and labels."""

import numpy as np

from mmreplay._appending import Appending
from mmreplay._base.arguments import Ids, Mask, nest
from mmreplay._base.entries import take_alike, verbatim
from mmreplay._base.fields import Field
from mmreplay._base.labels import DISCARDED, NO_IDS, Label, find, moved_labels, require_compatible
from mmreplay._engine.durability import noting
from mmreplay._engine.live import chains
from mmreplay._engine.live.log import Log
from mmreplay._handles import TaskHandle
from mmreplay._selection import LocalSteps, handle_of, members_of
from mmreplay.errors import ArgumentError

_BLOCK_BYTES = 16 << 20
_OTHER = Field((), "bool")
_LEAST_ROW_BYTES = 128  # What following the streams takes for each row of a block.


def transfer(source: LocalSteps, dest: TaskHandle) -> int:
    """The steps that the source has at the beginning, unless they are evicted first. Returns how many."""
    origin, members = handle_of(source), members_of(source)
    if (origin.handle.path, origin.id) == (dest.handle.path, dest.id):
        raise ArgumentError(f"task {dest.name!r} cannot be extended from itself; copy into another")
    require_compatible(dest.log().labels.now(), origin.log().labels.now())
    position, stop = origin.log().bounds()
    step_bytes = sum(field.row_bytes for field in origin.log().fields.values())
    rows = max(_BLOCK_BYTES // max(step_bytes, _LEAST_ROW_BYTES), 1)
    copier, count, theirs = _Copier(dest), 0, dest.log().fields

    def read(log: Log, start: int) -> chains.Block | None:
        # An image that was encoded again would lose quality again.
        alike = [path for path, field in log.fields.items() if take_alike(field, theirs.get(path, _OTHER))]
        block = chains.read_block(log, members(log), start, stop, rows, alike)
        return block and block._replace(
            values=block.values | dict(verbatim({p: block.values[p] for p in alike}))
        )

    try:
        while position < stop:
            block = origin.reading(read, position)
            if block is None:
                break
            copier.store(block)
            position, count = int(block.ids[-1]) + 1, count + len(block.ids)
    finally:
        copier.close()
    return count


class _Copier:
    """Each chain of steps that follow each other goes to one stream, which is free again after its last."""

    def __init__(self, dest: TaskHandle) -> None:
        self._dest = dest
        self._appending = Appending(dest, 1, None)
        self._open_ids = self._open_streams = (
            NO_IDS  # The source's id of each open chain's last step, in order.
        )

    def store(self, block: chains.Block) -> None:
        places, goes_on = find(self._open_ids, block.before_heads)
        streams = np.empty(len(goes_on), np.int64)
        streams[goes_on] = self._open_streams[places[goes_on]]
        streams[~goes_on] = self._free_streams(int((~goes_on).sum()))
        envs, values = streams[block.chains], nest(block.values.items())
        first = self._appending.convert_and_add(values, (len(envs),), envs, None, block.begins.view(np.uint8))

        is_first = block.begins.copy()  # In the copy, an episode also begins after each gap.
        is_first[block.heads[~goes_on]] = True
        self._label(first + np.flatnonzero(is_first), block.first_ids[is_first], block.labels)
        is_tail = np.zeros(len(envs), bool)
        is_tail[block.tails] = True
        if len(inner := np.flatnonzero(block.marked & ~is_tail)):
            self._dest.writing(chains.mark_ends, first + inner)
        if block.marked[block.tails].any():
            self._appending.end(self._mask(envs[block.tails[block.marked[block.tails]]]))
        self._appending.abandon(self._mask(envs[block.tails[~block.go_on]]))

        waiting = np.ones(len(self._open_ids), bool)
        waiting[places[goes_on]] = False
        kept = block.tails[block.go_on]
        ids = np.concatenate([self._open_ids[waiting], block.ids[kept]])
        self._open_ids, self._open_streams = ids, np.concatenate([self._open_streams[waiting], envs[kept]])

    def _mask(self, streams: Ids) -> Mask:
        mask = np.zeros(self._appending.tails.count, bool)
        mask[streams] = True
        return mask

    def _free_streams(self, count: int) -> Ids:
        if (needed := len(self._open_streams) + count) > self._appending.tails.count:
            known = self._appending.tails.last_ids()
            self._appending.close()
            self._appending = Appending(self._dest, 2 * needed, None)
            self._appending.resume(np.concatenate([known, np.full(2 * needed - len(known), -1)]))
        return np.flatnonzero(~self._mask(self._open_streams))[:count]

    def _label(self, new_ids: Ids, old_ids: Ids, labels: dict[str, Label]) -> None:
        moved = moved_labels(labels, old_ids, new_ids)
        if changes := {name: own for name, own in moved.items() if len(own.first_ids) and name != DISCARDED}:
            self._dest.change(noting.set_labels, changes)

    def close(self) -> None:
        self._appending.close()
