"""Appending blocks of another task's steps to a destination.

A step keeps its stream, its position, its identity, and whether it ends its episode. The append stores all of
those with the step, so no kill can part them. The labels of a block are written just before its steps.

Where the step before was left out, a step begins a new stream but keeps its position. What follows a gap is
therefore the remnant of an episode, as after an eviction, and never a whole one.
"""

from collections.abc import Mapping
from contextlib import closing, suppress
from typing import NamedTuple

import numpy as np

from mmreplay._engine.copies.steps.destination import Destination, declare_labels, label_copies
from mmreplay._engine.copies.steps.source import LogAccess, StepBlock, StepsToCopy
from mmreplay._engine.durability import schema_changes
from mmreplay._engine.live.log import TaskLog
from mmreplay._engine.live.streams import WriterStreams
from mmreplay._engine.query.boundaries import stored_ends
from mmreplay._engine.query.identities import StepIndex
from mmreplay._format.links import is_marked_end, position_words
from mmreplay._kernel import core
from mmreplay._schema.conversion import conform
from mmreplay._schema.labels import NO_IDS, Label, move_labels
from mmreplay._util.arrays import Ids, Mask
from mmreplay._util.retries import StaleRead
from mmreplay._util.runs import find

_ROWS_AT_ONCE = 1 << 16


class StepCopier:
    """Appends blocks to a task, in their order. Closing it cuts the episodes that are still open.

    A *chain* is a run of a block's steps that follow each other in one of the source's streams, and its first
    step is its *head*. Each chain goes to one of the copier's own streams. That stream stays taken while a
    later block is to continue the chain, and is free again afterwards.
    """

    def __init__(self, dest: Destination, keeps_identities: bool = True) -> None:
        """Without `keeps_identities`, the steps count as if they had been recorded in the destination."""
        self._dest = dest
        self._keeps_identities = keeps_identities
        self._streams = WriterStreams(1)
        # For each chain that a later block continues: its last step's id in the source, and its stream.
        self._open_ids = self._open_streams = NO_IDS

    def store(self, block: StepBlock, labels: Mapping[str, Label], copied_before: Ids | None = None) -> int:
        """Append the block, and return the id that its first step gets.

        `labels` are all that the source has. `copied_before` has the id that each step's predecessor got in
        an earlier copy, or -1.
        """
        if self._keeps_identities and not self._dest.log().known_layout.has_identities:
            self._dest.change(schema_changes.enable_identities)
        declare_labels(self._dest, labels)

        # Give each head the stream of the open chain that it continues, or else a free one.
        previous_rows, follows_row = find(block.ids, block.predecessors)
        heads = np.flatnonzero(~follows_row)
        open_rows, follows_open = find(self._open_ids, block.predecessors[heads])
        streams = np.empty(len(block.ids), np.int64)
        streams[heads[follows_open]] = self._open_streams[open_rows[follows_open]]
        new_heads = heads[~follows_open]
        streams[new_heads] = self._free_streams(len(new_heads))
        streams = streams[core.chain_heads(np.where(follows_row, previous_rows, -1))]

        # Find the steps that begin an episode in the destination, since labels go by those.
        begins = block.positions == 0
        if copied_before is not None:
            is_resumed = self._resume_streams(streams[new_heads], copied_before[new_heads])
            # An episode that was open at the earlier copy may have got its labels since.
            continuing = new_heads[is_resumed & ~begins[new_heads]]
            label_copies(self._dest, labels, block.first_ids[continuing], copied_before[continuing])
            new_heads = new_heads[~is_resumed]
        begins[new_heads] = True
        first_rows = np.flatnonzero(begins)
        first_id = self._append(block, streams, move_labels(labels, block.first_ids[first_rows], first_rows))

        # Free the streams of the chains that end here, and remember the others for the next block.
        is_tail = np.ones(len(block.ids), bool)
        is_tail[previous_rows[follows_row]] = False
        self._end_streams(streams[is_tail & ~block.is_continued], abandon=True)
        stays_open = np.ones(len(self._open_ids), bool)
        stays_open[open_rows[follows_open]] = False
        is_open = is_tail & block.is_continued
        self._open_ids = np.concatenate([self._open_ids[stays_open], block.ids[is_open]])
        self._open_streams = np.concatenate([self._open_streams[stays_open], streams[is_open]])
        return first_id

    def end_after(self, ids: Ids) -> None:
        """End the cut episodes whose last steps in the destination are these, as `end_episode` would have."""
        streams = self._free_streams(len(ids))
        resumed = streams[self._resume_streams(streams, ids)]
        self._end_streams(resumed, abandon=False)
        self._end_streams(resumed, abandon=True)

    def close(self) -> None:
        self._end_streams(np.flatnonzero(self._streams.tails.last_ids() >= 0), abandon=True)

    def _append(self, block: StepBlock, streams: Ids, labels: dict[str, Label]) -> int:
        """Append each step to its stream. `labels` names each episode by its first row in the block."""
        labels = {name: label for name, label in labels.items() if len(label.first_ids)}
        begins = (block.positions == 0).view(np.uint8)
        positions = position_words(block.positions, block.ends)
        identities = block.identities if self._keeps_identities else None

        def append(log: TaskLog) -> int:
            rows = conform(block.values, block.ids.shape, log.fields, log.name)
            return self._streams.append(log, rows, len(block.ids), streams, begins, positions, identities)

        def labels_from(first_id: int) -> dict[str, Label]:
            return {name: Label(label.first_ids + first_id, label.values) for name, label in labels.items()}

        return self._dest.write(append, labels_from if labels else None)

    # The copier's streams

    def _free_streams(self, count: int) -> Ids:
        """Return that many streams that no open chain has. Add streams if there are too few."""
        needed = len(self._open_streams) + count
        if needed > self._streams.count:
            last_ids = self._streams.tails.last_ids()[self._open_streams]
            self.close()
            self._streams = WriterStreams(2 * needed)
            self._resume_streams(self._open_streams, last_ids)
        return np.flatnonzero(~self._mask(self._open_streams))[:count]

    def _resume_streams(self, streams: Ids, last_ids: Ids) -> Mask:
        """Have free streams go on from steps of the destination, and return which of them do.

        A step is not continued if it is -1, or is evicted, or has a successor or a writer.
        """
        wanted = np.full(self._streams.count, -1)
        wanted[streams] = last_ids

        def resume(log: TaskLog) -> int:
            with suppress(StaleRead):
                while log.appender is not None:
                    refused_stream = log.appender.resume(self._streams.tails, wanted)
                    if refused_stream < 0:
                        return 0
                    wanted[refused_stream] = -1
            return -1

        if (last_ids >= 0).any():
            self._dest.write(resume)
        return self._streams.tails.last_ids()[streams] >= 0

    def _end_streams(self, streams: Ids, abandon: bool) -> None:
        """End the episodes of these streams. With `abandon`, cut them instead, and free the streams."""

        def end(log: TaskLog) -> int:
            mask = self._mask(streams).view(np.uint8)
            return 0 if log.appender is None or log.appender.end(self._streams.tails, mask, abandon) else -1

        if len(streams):
            self._dest.write(end)

    def _mask(self, streams: Ids) -> Mask:
        mask = np.zeros(self._streams.count, bool)
        mask[streams] = True
        return mask


# Going on with an earlier copy, because it was killed or because the source has grown since


class MarkedEnds(NamedTuple):
    """Copied steps after which `end_episode` was called in the source, perhaps only after the copy."""

    first_ids: Ids  # The first id of each one's episode in the source.
    copies: Ids  # The id of each in the destination.


def leave_out_copied(access: LogAccess, steps: StepsToCopy, copied: StepIndex) -> MarkedEnds:
    """Remove from `steps` those that the destination has already, and return the marked ends among those."""

    def look_up(log: TaskLog, ids: Ids) -> tuple[Ids, MarkedEnds]:
        copies = copied.find(log, ids)
        is_marked = (copies >= 0) & is_marked_end(log.forward_words_at(ids))
        return copies, MarkedEnds(log.links.first_ids(ids[is_marked]), copies[is_marked])

    parts = [MarkedEnds(NO_IDS, NO_IDS)]
    for ids, (copies, ends) in steps.scan(access, look_up, _ROWS_AT_ONCE):
        is_missing = np.zeros(ids[-1] + 1 - ids[0], np.uint8)
        is_missing[ids - ids[0]] = copies < 0
        steps.ids.assign(int(ids[0]), is_missing)
        parts.append(ends)
    return MarkedEnds(*map(np.concatenate, zip(*parts, strict=True)))


def end_copied_episodes(dest: Destination, ends: MarkedEnds, labels: Mapping[str, Label]) -> None:
    """End the episodes that were still open when their last step was copied. They get their labels first."""
    log = dest.log()
    is_stored = ends.copies >= log.bounds()[0]
    if not is_stored.any():
        return
    first_ids, copies = ends.first_ids[is_stored], ends.copies[is_stored]
    is_open = ~stored_ends(log, copies)
    if is_open.any():
        label_copies(dest, labels, first_ids[is_open], copies[is_open])
        with closing(StepCopier(dest)) as copier:
            copier.end_after(copies[is_open])
