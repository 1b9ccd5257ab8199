"""The one copier of steps, for `extend_from`, `copy`, `repair` and imports that append.

A step keeps its stream, its position, its identity, and whether it ends its episode. The append stores all of
those with the step, so no kill can part them. The labels of a block are written just before its steps.

Where the step before was left out, a step begins a new stream but keeps its position. What follows a gap is
therefore a remnant, as after an eviction, and never a whole episode.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from mmreplay._engine.copies.steps.source import LogAccess, StepBlock
from mmreplay._engine.durability import metadata_changes
from mmreplay._engine.durability import schema_changes as schema
from mmreplay._engine.live.log import TaskLog
from mmreplay._engine.live.streams import WriterStreams
from mmreplay._engine.query.boundaries import describe_moved_boundary
from mmreplay._format.links import position_words
from mmreplay._kernel import core
from mmreplay._schema.conversion import conform
from mmreplay._schema.labels import NO_IDS, Label, move_labels
from mmreplay._schema.meaning import Meaning
from mmreplay._schema.roles import Roles
from mmreplay._util.arrays import Ids, Mask
from mmreplay._util.retries import StaleRead, attempts
from mmreplay._util.runs import find
from mmreplay.errors import ArgumentError, StorageError

WriteAttempt = Callable[[TaskLog], int]
"""A write to the destination's log. Its result is negative if it did nothing, and is to be tried again."""
BlockLabels = Callable[[int], dict[str, Label]]
"""Gives the labels of a block, for the id that its first step gets."""


class Destination(Protocol):
    """The task that steps are copied into."""

    def log(self) -> TaskLog:
        """Return its current log."""

    def change(self, function: Callable[..., None], *arguments: Any) -> None:
        """Call `function(root, log, *arguments)` under the metadata lock."""

    def write(self, attempt: WriteAttempt, labels: BlockLabels | None = None) -> int:
        """Try until it succeeds, and return its result. An append's labels are stored if its steps are."""


class ExclusiveDestination:
    """One that nobody else writes to, and that is thrown away or mended if the copy fails."""

    def __init__(self, log: Callable[[], TaskLog], change: Callable[..., None]) -> None:
        self.log, self.change = log, change

    def write(self, attempt: WriteAttempt, labels: BlockLabels | None = None) -> int:
        if labels is not None:
            self.change(metadata_changes.set_labels, labels(self.log().bounds()[1]))
        # The new task's reach may be shorter than a frame's distance, and then a second try succeeds.
        for _ in attempts():
            result = attempt(self.log())
            if result >= 0:
                return result
        raise StorageError(f"task {self.log().name!r} does not take the steps that are copied into it")


def adopt_settings(dest: Destination, source: TaskLog, run_scan: LogAccess) -> None:
    """Give a new task the source's fields and meaning. Refuse a task that would form other episodes."""

    def require_same_episodes(log: TaskLog, meaning: Meaning) -> None:
        if reason := describe_moved_boundary(log, log.roles, Roles(log.fields, meaning)):
            wished = replace(meaning, jumps=meaning.jumps or "cut")
            raise ArgumentError(
                f"task {dest.log().name!r} and the source differ in roles, ends or jumps, so that in the "
                f"source {reason}. Copy into a new task, or first give a copy of the source this task's "
                f"meaning: {wished.repair_command(log.buffer_path, log.name)}"
            )

    if source.fields and not dest.log().fields:
        meaning = source.meaning.updated(dest.log().meaning)
        run_scan(require_same_episodes, meaning)
        dest.change(schema.define_fields, source.fields, meaning)
        if dest.log().meaning == meaning:
            return
    run_scan(require_same_episodes, dest.log().meaning)


def declare_labels(dest: Destination, labels: Mapping[str, Label]) -> None:
    """Make the source's labels known, even those that no copied episode has: an unset bool stays false."""
    known = dest.log().labels.now()
    new = {name: Label.empty(label.dtype) for name, label in labels.items() if name not in known}
    if new:
        dest.change(metadata_changes.set_labels, new)


class StepCopier:
    """Appends blocks to a task. Closing it cuts the episodes that are still open.

    A *chain* is a run of a block's steps that follow each other in one of the source's streams. Each goes to
    one of the copier's streams, which is free again once no step of that chain is to come.
    """

    def __init__(self, dest: Destination, keeps_identities: bool = True) -> None:
        self._dest, self._keeps_identities = dest, keeps_identities
        self._streams = WriterStreams(1)
        # For each chain that a later block continues: its last step's id in the source, and its stream.
        self._open_ids = self._open_streams = NO_IDS

    def store(self, block: StepBlock, labels: Mapping[str, Label], copied_before: Ids | None = None) -> int:
        """Append the block, and return the id of its first step.

        `labels` are all that the source has. `copied_before` has the id that each step's predecessor got in
        an earlier copy, or -1.
        """
        if self._keeps_identities and not self._dest.log().defined.has_identities:
            self._dest.change(schema.enable_identities)
        declare_labels(self._dest, labels)
        earlier, is_inside = find(block.ids, block.predecessors)
        heads = np.flatnonzero(~is_inside)
        waiting, goes_on = find(self._open_ids, block.predecessors[heads])
        streams = np.empty(len(block.ids), np.int64)
        streams[heads[goes_on]] = self._open_streams[waiting[goes_on]]
        new_heads = heads[~goes_on]
        streams[new_heads] = self._free_streams(len(new_heads))
        streams = streams[core.chain_heads(np.where(is_inside, earlier, -1))]

        is_first = block.positions == 0
        if copied_before is not None:
            joined = self._join(streams[new_heads], copied_before[new_heads])
            # An episode that was open at the earlier copy may have got its labels since.
            going_on = new_heads[joined & ~is_first[new_heads]]
            label_copies(self._dest, labels, block.first_ids[going_on], copied_before[going_on])
            new_heads = new_heads[~joined]
        is_first[new_heads] = True
        first_rows = np.flatnonzero(is_first)
        first = self._append(block, streams, carried_labels(labels, block.first_ids[first_rows], first_rows))

        is_tail = np.ones(len(block.ids), bool)
        is_tail[earlier[is_inside]] = False
        self._end(streams[is_tail & ~block.is_continued], abandon=True)
        still_open = np.ones(len(self._open_ids), bool)
        still_open[waiting[goes_on]] = False
        kept = is_tail & block.is_continued
        self._open_ids = np.concatenate([self._open_ids[still_open], block.ids[kept]])
        self._open_streams = np.concatenate([self._open_streams[still_open], streams[kept]])
        return first

    def end_after(self, ids: Ids) -> None:
        """End the cut episodes of those steps in the destination, as `end_episode` would have."""
        streams = self._free_streams(len(ids))
        joined = streams[self._join(streams, ids)]
        self._end(joined, abandon=False)
        self._end(joined, abandon=True)

    def close(self) -> None:
        self._end(np.flatnonzero(self._streams.tails.last_ids() >= 0), abandon=True)

    def _append(self, block: StepBlock, streams: Ids, by_row: dict[str, Label]) -> int:
        begins, ends = block.positions == 0, block.ends
        identities = block.identities if self._keeps_identities else None

        def append(log: TaskLog) -> int:
            rows = conform(block.values, block.ids.shape, log.fields, log.name)
            jumps = begins.view(np.uint8)
            return self._streams.append(
                log, rows, len(block.ids), streams, jumps, position_words(block.positions, ends), identities
            )

        def labels(first: int) -> dict[str, Label]:
            return {name: Label(own.first_ids + first, own.values) for name, own in by_row.items()}

        return self._dest.write(append, labels if by_row else None)

    # The copier's streams

    def _free_streams(self, count: int) -> Ids:
        needed = len(self._open_streams) + count
        if needed > self._streams.count:
            last_ids = self._streams.tails.last_ids()[self._open_streams]
            self.close()
            self._streams = WriterStreams(2 * needed)
            self._join(self._open_streams, last_ids)
        return np.flatnonzero(~self._mask(self._open_streams))[:count]

    def _join(self, streams: Ids, last_ids: Ids) -> Mask:
        """Have free streams go on from steps of the destination, and return which of them do.

        A step that is -1, or evicted, or has a successor or a writer, is not continued.
        """
        wanted = np.full(self._streams.count, -1)
        wanted[streams] = last_ids

        def resume(log: TaskLog) -> int:
            try:
                while log.appender is not None:
                    refused = log.appender.resume(self._streams.tails, wanted)
                    if refused < 0:
                        return 0
                    wanted[refused] = -1
            except StaleRead:
                pass
            return -1

        if (last_ids >= 0).any():
            self._dest.write(resume)
        return self._streams.tails.last_ids()[streams] >= 0

    def _end(self, streams: Ids, abandon: bool) -> None:
        def end(log: TaskLog) -> int:
            where = self._mask(streams).view(np.uint8)
            return 0 if log.appender is None or log.appender.end(self._streams.tails, where, abandon) else -1

        if len(streams):
            self._dest.write(end)

    def _mask(self, streams: Ids) -> Mask:
        mask = np.zeros(self._streams.count, bool)
        mask[streams] = True
        return mask


def carried_labels(labels: Mapping[str, Label], old_ids: Ids, new_ids: Ids) -> dict[str, Label]:
    """Return the labels of the episodes with those old first ids, by their new ones, which are in order."""
    return {name: own for name, own in move_labels(labels, old_ids, new_ids).items() if len(own.first_ids)}


def label_copies(dest: Destination, labels: Mapping[str, Label], first_ids: Ids, copies: Ids) -> None:
    """Give the labels of some of the source's episodes to the episodes of those steps in the destination."""
    for name, own in carried_labels(labels, first_ids, np.arange(len(copies))).items():
        dest.change(metadata_changes.label_episodes, copies[own.first_ids], {name: own.values})
