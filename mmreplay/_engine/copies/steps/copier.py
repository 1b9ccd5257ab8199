"""Appending blocks of another task's steps to a destination.

A step keeps its stream, its position, its identity, and whether it ends its episode. The append stores all of
those with the step, so no crash can part them. The labels of a block are written just before its steps.

Where the step before was left out, a step begins a new stream but keeps its position. What follows a gap is
therefore the remnant of an episode, as after an eviction, and never a whole one.
"""

from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from mmreplay._engine.copies.steps.source import LogAccess, StepBlock, StepsToCopy, direct_access, read_blocks
from mmreplay._engine.durability import metadata_writer, task_changes
from mmreplay._engine.durability.commit import commit_unpublished
from mmreplay._engine.live import task_files
from mmreplay._engine.live.buffer_directory import BufferDirectory
from mmreplay._engine.live.log import TaskLog
from mmreplay._engine.live.writes import WriterStreams, resume_streams
from mmreplay._engine.query.boundaries import describe_moved_boundary, stored_ends
from mmreplay._engine.query.identities import StepIndex
from mmreplay._format.links import is_marked_end, position_words
from mmreplay._format.names import RUNTIME, cursor_name
from mmreplay._format.record import SOURCES_ATTR, SPLICING_ATTR, UNBOUNDED, TaskRecord, checked_attrs
from mmreplay._kernel import core
from mmreplay._schema.conversion import conform
from mmreplay._schema.labels import NO_IDS, Label, move_labels, require_compatible
from mmreplay._schema.roles import Roles
from mmreplay._schema.semantics import TaskSemantics
from mmreplay._util.arrays import Ids, Mask
from mmreplay._util.retries import StaleRead, attempts
from mmreplay._util.runs import find
from mmreplay.errors import ArgumentError, Error, StorageError

WriteAttempt = Callable[[TaskLog], int]
"""One try at a write to the destination's log.

A negative result says that nothing was written, and that the caller must try again.
"""
BlockLabels = Callable[[int], dict[str, Label]]
"""Returns the labels of a block of steps, given the id that its first step will get."""


_Attrs = dict[str, Any]

_ROWS_AT_ONCE = 1 << 16  # How many steps `leave_out_copied` looks up together.
_HIDDEN_CURSOR = f"{RUNTIME}/splicing"


# The destination, and how it gets the source's settings and labels


class Destination(Protocol):
    """The task that steps are copied into."""

    def log(self) -> TaskLog:
        """Return the task's current log."""

    def change(self, function: Callable[..., None], *arguments: Any) -> None:
        """Call `function(root, log, *arguments)` under the metadata lock."""

    def write(self, attempt: WriteAttempt, labels: BlockLabels | None = None) -> int:
        """Call `attempt` until it succeeds, and return its result.

        If it appends steps, `labels` gives their labels, which must be stored if the steps are.
        """


class ExclusiveDestination:
    """A `Destination` that nobody else writes to, and that is thrown away or mended if the copy fails."""

    def __init__(self, log: Callable[[], TaskLog], change: Callable[..., None]) -> None:
        self.log = log
        self.change = change

    def write(self, attempt: WriteAttempt, labels: BlockLabels | None = None) -> int:
        if labels is not None:
            self.change(metadata_writer.set_labels, labels(self.log().bounds()[1]))
        # An append fails if it refers to a deduplicated frame too far back. A second try stores that anew.
        for _ in attempts():
            result = attempt(self.log())
            if result >= 0:
                return result
        raise StorageError(f"task {self.log().name!r} does not take the steps that are copied into it")


def append_with_labels(root: BufferDirectory, log: TaskLog, append: WriteAttempt, labels: BlockLabels) -> int:
    """Store steps and their labels in a task that others write to, and return what `append` does.

    It needs the metadata lock. The other writers are paused, so the ids that the steps will get are known,
    and the labels are written first. After a failure or a crash, the task's revision stays odd. Whoever
    attaches next then forgets the labels of the steps that did not come, before any of their ids is given
    out.
    """
    # Creating the journal is a change of the task, which would end the pause. So it comes first.
    metadata_writer.create_journal(root, log, log.labels)
    cursor = core.Cursor(root.locks.file, cursor_name(log.id), writable=True)
    pausing_log = TaskLog(root.record(log.name, log.id), cursor, writable=True)
    cursor.begin_pause()
    try:
        metadata_writer.set_labels(root, log, labels(pausing_log.bounds()[1]))
        first_id = append(pausing_log)
    finally:
        pausing_log.release()
    if first_id >= 0:
        cursor.end_pause()
    return first_id


def adopt_settings(dest: Destination, source: TaskLog, scan_source: LogAccess) -> None:
    """Give a new task the source's fields, roles, `ends` and `jumps`.

    A task that has fields already keeps its own settings. Either way, raise `ArgumentError` if the task's
    settings would divide the source's steps into other episodes.
    """

    def require_same_episodes(log: TaskLog, semantics: TaskSemantics) -> None:
        if reason := describe_moved_boundary(log, log.roles, Roles(log.fields, semantics)):
            suggested = replace(semantics, jumps=semantics.jumps or "cut")
            raise ArgumentError(
                f"task {dest.log().name!r} and the source differ in roles, ends or jumps, so that in the "
                f"source {reason}. Copy into a new task, or first give a copy of the source this task's "
                f"meaning: {suggested.repair_command(log.buffer_path, log.name)}"
            )

    if source.fields and not dest.log().fields:
        semantics = source.semantics.updated(dest.log().semantics)
        scan_source(require_same_episodes, semantics)
        dest.change(task_changes.define_fields, source.fields, semantics)
        if dest.log().semantics == semantics:  # Otherwise another writer has defined the fields first.
            return
    scan_source(require_same_episodes, dest.log().semantics)


def declare_labels(dest: Destination, labels: Mapping[str, Label]) -> None:
    """Make the source's labels known, even those that no copied episode has.

    A filter on such a label then works on the copy too, and a bool label that was never set reads as false.
    """
    known = dest.log().labels.now()
    new = {name: Label.empty(label.dtype) for name, label in labels.items() if name not in known}
    if new:
        dest.change(metadata_writer.set_labels, new)


def prepare_for_copies(dest: Destination, labels: Mapping[str, Label], keeps_identities: bool = True) -> None:
    """Give the destination the source's labels and an array for identities, unless it has them."""
    if keeps_identities and not dest.log().known_layout.has_identities:
        dest.change(task_changes.enable_identities)
    declare_labels(dest, labels)


def label_copies(dest: Destination, labels: Mapping[str, Label], first_ids: Ids, copies: Ids) -> None:
    """Give the labels of the source's episodes `first_ids` to the episodes of the new steps `copies`."""
    for name, by_row in move_labels(labels, first_ids, np.arange(len(copies))).items():
        if len(by_row.first_ids):
            dest.change(metadata_writer.label_episodes, copies[by_row.first_ids], {name: by_row.values})


# The copier


class OpenChains:
    """The chains that a later block is to continue, with one value for each.

    A *chain* is a run of a block's steps that follow each other in one of the source's streams, and its first
    step is its *head*. `last_ids` has the source's id of each open chain's last step, in ascending order.
    """

    def __init__(self) -> None:
        self.last_ids = self.values = NO_IDS

    def carry_over(self, block: StepBlock, values: Ids) -> None:
        """Forget the chains that the block continues, and add those that it leaves open.

        `values` has a value for each step of the block. An open chain gets that of its last step.
        """
        ids = np.concatenate([self.last_ids, block.ids[block.is_continued]])
        values = np.concatenate([self.values, values[block.is_continued]])
        rows, is_found = find(ids, block.predecessors)
        self.last_ids, self.values = np.delete(ids, rows[is_found]), np.delete(values, rows[is_found])


class StepCopier:
    """Appends blocks to a task, in their order. Closing it cuts the episodes that are still open.

    Each chain of a block goes to one of the copier's own streams. That stream stays taken while the chain is
    open, and is free again afterwards.
    """

    def __init__(self, dest: Destination, keeps_identities: bool = True) -> None:
        """Without `keeps_identities`, the steps count as if they had been recorded in the destination."""
        self._dest = dest
        self._keeps_identities = keeps_identities
        self._streams = WriterStreams(1)
        self._open = OpenChains()  # The value of each is its stream.

    def store(self, block: StepBlock, labels: Mapping[str, Label], copied_before: Ids | None = None) -> int:
        """Append the block, and return the id that its first step gets.

        `labels` are all that the source has. `copied_before` has the id that each step's predecessor got in
        an earlier copy, or -1.
        """
        prepare_for_copies(self._dest, labels, self._keeps_identities)

        # Give each head the stream of the open chain that it continues, or else a free one.
        previous_rows, follows_row = find(block.ids, block.predecessors)
        heads = np.flatnonzero(~follows_row)
        open_rows, follows_open = find(self._open.last_ids, block.predecessors[heads])
        streams = np.empty(len(block.ids), np.int64)
        streams[heads[follows_open]] = self._open.values[open_rows[follows_open]]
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
        is_last = ~block.is_continued
        is_last[previous_rows[follows_row]] = False
        self._end_streams(streams[is_last], abandon=True)
        self._open.carry_over(block, streams)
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
            return self._streams.append(
                log,
                rows,
                len(block.ids),
                streams,
                begins,
                positions,
                identities,
                block.scores if log.retention else None,
            )

        def labels_from(first_id: int) -> dict[str, Label]:
            return {name: Label(label.first_ids + first_id, label.values) for name, label in labels.items()}

        return self._dest.write(append, labels_from if labels else None)

    # The copier's streams

    def _free_streams(self, count: int) -> Ids:
        """Return that many streams that no open chain has. Add streams if there are too few."""
        needed = len(self._open.values) + count
        if needed > self._streams.count:
            last_ids = self._streams.tails.last_ids()[self._open.values]
            self.close()
            self._streams = WriterStreams(2 * needed)
            self._resume_streams(self._open.values, last_ids)
        return np.flatnonzero(~self._mask(self._open.values))[:count]

    def _resume_streams(self, streams: Ids, last_ids: Ids) -> Mask:
        """Have each free stream go on from its step in `last_ids`, and return which of the streams do.

        The ids are the destination's. A step is not continued if its id is -1, if it is evicted, if it has a
        successor, or if a writer's stream ends there.
        """
        wanted = np.full(self._streams.count, -1)
        wanted[streams] = last_ids

        def resume(log: TaskLog) -> int:
            with suppress(StaleRead):
                while log.appender is not None:
                    refused_stream = resume_streams(log, self._streams.tails, wanted, checks_encoded=False)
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


# Making a whole copy appear at once


def splice(
    root: BufferDirectory, log: TaskLog, source: TaskLog, new_attrs: Callable[[_Attrs], _Attrs | None]
) -> bool:
    """Append all steps of `source` to the task, and return whether that was done. Needs the metadata lock.

    A crash at any point leaves all of the steps there or none. They are written past `stop`, through a cursor
    that no other handle knows, and are synced. The replacement of the record commits them together with the
    new attrs. The live cursor is then moved up to the record; if the process dies before that, the next
    writer moves it. The labels are durable before the steps, and are forgotten if those do not come.

    `new_attrs` gets the record's attrs, and returns those to commit with the steps, or None to append
    nothing.
    """

    def change(function: Callable[..., None], *arguments: Any) -> None:
        function(root, log, *arguments)

    require_compatible(log.labels.now(), source.labels.now())
    declare_labels(ExclusiveDestination(lambda: log, change), source.labels.now())
    with task_changes.quiesce(root, log) as (held, record):
        # A task that `extend_from` has filled has its list of sources among the updated attrs.
        inherited = {key: value for key, value in log.current_attrs().items() if key == SOURCES_ATTR}
        attrs = new_attrs(inherited | held.attrs)
        if attrs is None:
            return False
        if held.fields != source.fields:
            raise StorageError(f"the fields of task {log.name!r} have changed meanwhile; try again")
        marked = replace(record, attrs=checked_attrs(record.attrs | {SPLICING_ATTR: record.stop}))
        record = replace(record, attrs=checked_attrs(attrs))
        # If the live cursor is lost, this mark tells recovery that the rows past `stop` do not count.
        root.replace(marked.documents())
        hidden = TaskLog(record, _hidden_cursor(root, record), writable=True)
        try:
            hidden.labels = log.labels
            dest = ExclusiveDestination(lambda: hidden, change)
            with closing(StepCopier(dest, keeps_identities=False)) as copier:
                steps = StepsToCopy.of_step_set(source, None)
                for block in read_blocks(direct_access(source), steps, hidden.fields):
                    copier.store(block, source.labels.now())
            metadata_writer.commit_metadata(root, log)
            commit_unpublished(root, hidden, record)
        finally:
            hidden.release()
            # The stored record decides, since a commit that fails may have got as far as replacing it.
            held.cursor.raise_stop(root.record(log.name, log.id).stop)
            if held.bounds()[1] == marked.stop:  # No step was added, so forget the labels that were written.
                metadata_writer.recover_metadata(root, log)
            with suppress(Error):
                task_files.remove_unpublished(root.directory, held)
    return True


def _hidden_cursor(root: BufferDirectory, record: TaskRecord) -> core.Cursor:
    """Return a cursor at the record's range that evicts nothing, and has no file that others can open."""
    root.directory.remove([_HIDDEN_CURSOR])
    root.directory.allocate(_HIDDEN_CURSOR, core.CURSOR_BYTES)
    cursor = core.Cursor(root.locks.file, _HIDDEN_CURSOR, writable=True)
    root.directory.remove([_HIDDEN_CURSOR])
    cursor.reset(record.start, record.stop, UNBOUNDED, record.largest_mass)
    cursor.known_revision = cursor.revision
    cursor.committed = (record.start, record.stop)
    return cursor
