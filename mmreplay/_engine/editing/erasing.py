"""Erases steps: those that are discarded, and those that a task's `keep` has displaced.

1. `mark_erased` adds them to the task's list of erased steps. **This is the step.** From then on nobody reads
   their rows or checks their checksums, so it makes no difference to any reader whether the bytes are there.
2. `ChunkEraser` replaces their chunks one by one, which takes room for only one. Writers go on meanwhile.
3. With writers and updaters held off, it replaces the chunks that those write to, and removes the steps'
   labels. The record then says that the erasure is finished. Until it does, the next one takes it over.

The index keeps the erased steps' rows, so that no other step's id, link or checksum changes.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mmreplay._engine.durability import chunk_edits, edit_records, metadata_writer
from mmreplay._engine.durability.commit import commit
from mmreplay._engine.durability.task_changes import quiesce
from mmreplay._engine.editing import traces
from mmreplay._engine.editing.previews import discarded_episodes
from mmreplay._engine.live import task_files
from mmreplay._engine.live.buffer_directory import BufferDirectory
from mmreplay._engine.live.log import TaskLog
from mmreplay._engine.live.ranking import Ranking
from mmreplay._format.arrays import ArraySpec
from mmreplay._format.erasure import ErasedSteps, Erasure
from mmreplay._format.retention import Retention
from mmreplay._kernel import core
from mmreplay._sampling.steps import episode_ends
from mmreplay._schema.keep import Best
from mmreplay._util.arrays import Ids, blocks
from mmreplay._util.id_runs import NO_RUNS, IdRuns
from mmreplay._util.runs import find


class Doomed(NamedTuple):
    """What an erasure takes away."""

    steps: IdRuns  # They may be erased already. An episode that is evicted is here with its first id.
    retention: Retention | None  # The task's `keep` afterwards.


def find_doomed(log: TaskLog, with_discarded: bool, capacity: int | None = None) -> Doomed:
    """Return the displaced steps, and the discarded ones if they are asked for.

    `capacity` is a new one for a task with a `keep`.
    """
    discarded = _discarded_steps(log) if with_discarded else NO_RUNS
    if log.retention is None:
        return Doomed(discarded, None)
    start, stop = log.bounds()
    capacity = capacity or log.retention.capacity
    ranking = Ranking(log.retention, start)  # What did not fit so far does not come back.
    steps = discarded | ranking.catch_up(log, stop)
    if capacity < log.retention.capacity:
        ranking = Ranking(replace(log.retention, capacity=capacity, cutoff=ranking.cutoff), start)
        steps |= ranking.catch_up(log, stop)
    cutoff = ranking.cutoff and ranking.cutoff._replace(stop=stop)
    held = stop - start - (steps | log.erased).count(start, stop)
    # A reservoir keeps its cutoff even then, or new offers would be favoured over those that it has refused.
    if cutoff and isinstance(log.retention.keep, Best) and held + cutoff.length <= capacity:
        cutoff = None
    return Doomed(steps, replace(log.retention, capacity=capacity, cutoff=cutoff))


def _discarded_steps(log: TaskLog) -> IdRuns:
    """Return the steps of the discarded episodes, by following their links."""
    start, stop = log.bounds()
    evicted, stored = discarded_episodes(log)
    if not len(evicted) + len(stored):
        return NO_RUNS
    ids = core.IdSet(start)
    ids.assign_episodes(log.links, episode_ends(log.links, stored)[0], is_member=True, among=None)
    if len(evicted):  # No link leads to what is left of these.
        for block in blocks(start, stop, row_bytes=64):
            links = log.link_rows(*block)
            ids.add(links.ids[find(evicted, links.first_ids)[1]])
    parts = (ids.at(np.arange(*block), start, stop) for block in blocks(0, ids.count(start, stop), 64))
    return IdRuns.union(map(IdRuns.of_ids, [evicted, *parts]))


def mark_erased(
    root: BufferDirectory, log: TaskLog, with_discarded: bool, capacity: int | None = None
) -> IdRuns:
    """Begin an erasure of what `find_doomed` finds, and return the stored steps that it newly erases."""
    with quiesce(root, log) as (held, record):
        steps, retention = find_doomed(held, with_discarded, capacity)
        old, erasure = held.erased_steps, record.layout and record.layout.erasure
        new = steps.within(record.start, record.stop) - held.erased
        steps |= traces.evicted_steps_in_checkpoints(root, held, steps)
        new_record = replace(record, retention=retention).with_offers(record.offers)
        if steps - old.listed or record.start > (erasure.below if erasure else 0):
            oldest = min(record.start, traces.oldest_checkpointed_id(root, log.name))
            recent = new | (NO_RUNS if not erasure or erasure.is_finished else old.recent)
            erased = ErasedSteps(
                (old.listed | steps).within(oldest, record.stop), recent.within(record.start, record.stop)
            )
            edit_records.store_erased(root, new_record, erased, record.start)
        elif new_record != record:
            root.replace(new_record.documents(), urgent=True)
        floor = (held.erased | new).next_other(record.start)
    if retention is not None and floor > record.start:
        # Evicting the erased steps at its start lets the task drop their index too. This is a change of its
        # own: a reader that attached during the first may have the old record, and so lack the new cutoff.
        with quiesce(root, log, commits=False) as (held, _):
            held.cursor.raise_floor(floor)
            commit(root, [held])
    return new


class ChunkEraser:
    """Finishes a task's last erasure, one chunk for each hold of the metadata lock."""

    def __init__(self) -> None:
        self._erasure: tuple[int, Erasure | None] | None = None  # The timeline and erasure of `_waiting`.
        self._waiting: list[tuple[ArraySpec, int]] = []

    def advance(self, root: BufferDirectory, log: TaskLog) -> bool:
        """Do the next piece of the work, and return whether any is left. After an error, it can go on."""
        if log.layout is None:
            return False
        erasure = log.layout.erasure
        recent = log.erased_steps.recent if erasure and not erasure.is_finished else NO_RUNS
        if self._erasure != (log.timeline, erasure):  # Another erasure, or a rewind, may come in between.
            self._erasure = log.timeline, erasure
            arrays = log.layout.erasable_arrays
            self._waiting = [
                (each, chunk) for each in arrays for chunk in chunk_edits.chunks_to_erase(log, each, recent)
            ]
            # The chunks that are still written to come first in the list, and so are done last.
            self._waiting.sort(key=lambda item: _is_final(log, *item))
        if self._waiting and _is_final(log, *self._waiting[-1]):
            self._erase_next(root, log, recent)
            return True
        with quiesce(root, log, awaits_updaters=True) as (held, record):
            while self._waiting:
                self._erase_next(root, held, recent)
            _remove_leftovers(root, held, recent)
            if erasure and not erasure.is_finished:
                layout = replace(log.layout, erasure=replace(erasure, is_finished=True))
                root.replace(record.with_layout(layout).documents(), urgent=True)
        log.release()
        return False

    def _erase_next(self, root: BufferDirectory, log: TaskLog, recent: IdRuns) -> None:
        array, chunk = self._waiting[-1]
        is_edited = log.edition > 0  # Otherwise nothing is erased, and no reader would expect a new file.
        if is_edited and array in log.arrays and chunk_edits.erase_chunk(root, log, array, chunk, recent):
            log.release()
            log.cursor.count_replaced_chunk()
        self._waiting.pop()


def _is_final(log: TaskLog, array: ArraySpec, chunk: int) -> bool:
    """Return whether nobody writes to a chunk any more."""
    return not array.mutable and (chunk + 1) * array.chunk_rows <= log.cursor.committed[1]


def _remove_leftovers(root: BufferDirectory, log: TaskLog, recent: IdRuns) -> None:
    """Remove what the task has of erased steps outside the rows of its fields."""
    chunk_edits.zero_priorities(log, recent)
    chunk_edits.wipe_update_journal(root, log)
    edit_records.remove_staged_chunks(root, log)
    task_files.remove_unpublished(root.directory, log)
    metadata_writer.forget_erased_labels(root, log, _unfinished_discards(log))


def _unfinished_discards(log: TaskLog) -> Ids:
    """Return the first ids of the discarded episodes that have, or may get, steps which are not erased.

    A writer can go on with an episode that has been cut.
    """
    evicted, stored = discarded_episodes(log)
    if not len(stored):
        return evicted
    last_ids, _ = episode_ends(log.links, stored)
    return np.concatenate([evicted, stored[~(log.erased.contains(last_ids) & log.ends_episode(last_ids))]])
