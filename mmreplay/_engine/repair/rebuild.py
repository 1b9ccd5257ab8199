"""Writing the intact steps of a damaged buffer into a new one, with their streams and episodes."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmreplay._base.arguments import Ids, Progress
from mmreplay._base.labels import NO_IDS, moved_labels
from mmreplay._base.retries import attempts
from mmreplay._engine.copies.snapshot import require_apart
from mmreplay._engine.durability import changes, noting, schema
from mmreplay._engine.durability.store import Store
from mmreplay._engine.live import staging
from mmreplay._engine.live.appender import DOUBTS
from mmreplay._engine.live.log import Log
from mmreplay._engine.live.streams import Streams
from mmreplay._engine.repair.salvage import Wreck
from mmreplay._engine.repair.verify import Damage
from mmreplay._format.links import is_marked, marked
from mmreplay._format.names import METADATA
from mmreplay._format.notes import ATTRS, CONSUMERS, LABELS, Place
from mmreplay._format.record import UNBOUNDED, Record
from mmreplay._kernel import core
from mmreplay.errors import StorageError

_Mask = NDArray[np.bool_]
_LEAST_ROW_BYTES = 512  # What following the streams takes for each row of a block.


def rebuild(path: str, dest: str, progress: Progress) -> list[Damage]:
    require_apart(path, dest)
    staging.require_absent(dest)
    wreck = Wreck(path)
    records = wreck.records()
    done, total = 0, 2 * sum(record.stop - record.start for record in records)

    def advance(steps: int) -> None:
        nonlocal done
        done += steps
        progress(min(done, total) // 2, total // 2)

    with staging.stage(os.path.dirname(dest)) as staged:
        os.mkdir(scaffold := f"{staged}.scaffold")
        store = Store(staged, "x", None)
        try:
            for record in records:
                new = _create(store, record)
                old = wreck.log(record, scaffold)
                _copy(old, intact := wreck.intact_steps(record, old, advance), new, advance)
                _copy_notes(wreck.notes(record), old, intact, store, new)
                old.release()
        finally:
            store.close()
        staging.sync_tree(staged)
        staging.publish(staged, dest)
    return wreck.losses


def _create(store: Store, record: Record) -> Log:
    root = store.root

    def create() -> Log:
        # Ids are kept, since programs use them as labels.
        catalog = root.catalog()
        root.replace({METADATA: replace(catalog, next_task_id=max(record.id, catalog.next_task_id)).encode()})
        fields = record.layout.fields if record.layout else None
        changes.create_task(root, record.name, record.capacity, fields, record.attrs)
        log = store.attached(record.name, root.task_id(record.name))
        if record.alpha is not None:
            schema.prioritize(root, log, record.alpha)
            log.cursor.reset(0, 0, record.capacity or UNBOUNDED, record.largest_mass)
        return store.attached(log.name, log.id)

    return store.change(create)


def _blocks(log: Log, intact: _Mask) -> Iterator[tuple[int, int, _Mask, Ids]]:
    """(first, last, which rows are intact, each one's intact predecessor in its stream or -1)."""
    start, stop = log.bounds()
    for first, last in log.blocks(start, stop, max(log.defined.row_bytes, _LEAST_ROW_BYTES)):
        kept = intact[first - start : last - start]
        # Run by run, since what lies between may not be readable.
        for run in (
            (first + np.flatnonzero(np.diff(kept, prepend=False, append=False))).reshape(-1, 2).tolist()
        ):
            before = (links := log.link_rows(*run)).predecessors
            linked = (before >= start) & intact[np.maximum(before - start, 0)]
            yield run[0], run[1], links.positions == 0, np.where(linked, before, -1)


def _copy(old: Log, intact: _Mask, new: Log, advance: Callable[[int], None]) -> None:
    if new.appender is None or not intact.any():
        return
    new.notices.told.update(DOUBTS)  # They were for whoever recorded the steps.
    start = old.bounds()[0]
    goes_on = np.zeros(len(intact), bool)
    for _, _, _, before in _blocks(old, intact):
        goes_on[before[before >= 0] - start] = True
    open_count = most_open = 0
    for first, last, _, before in _blocks(old, intact):
        most_open = max(most_open, open_count := open_count + int((before < 0).sum()))
        open_count -= int((~goes_on[first - start : last - start]).sum())

    streams = Streams(most_open)
    free, stream_of = list(range(most_open)), dict[int, int]()  # By the id of each open stream's last step.
    for first, last, begins_episode, before in _blocks(old, intact):
        for id, predecessor in enumerate(before.tolist(), first):
            stream_of[id] = stream_of[predecessor] if predecessor >= 0 else free.pop()
        envs = np.array([stream_of[id] for id in range(first, last)])
        rows = {path: old.values.as_stored(path, first, last) for path in old.fields}
        # The new task's reach may be shorter than a frame's distance, and then a second try succeeds.
        for _ in attempts():
            if streams.append(new, rows, last - first, envs, begins_episode.view(np.uint8)) >= 0:
                break
        else:
            raise StorageError(f"steps {first} to {last - 1} of task {old.name!r} cannot be stored again")

        ended = np.zeros(most_open, np.uint8)
        ended[envs[~goes_on[first - start : last - start]]] = 1
        new.appender.end(streams.tails, ended, True)
        free += np.flatnonzero(ended).tolist()
        for id in (
            *before[before >= 0].tolist(),
            *(first + np.flatnonzero(~goes_on[first - start : last - start])),
        ):
            del stream_of[id]
        advance(last - first)
    _copy_marks_and_priorities(old, intact, new)


def _copy_marks_and_priorities(old: Log, intact: _Mask, new: Log) -> None:
    new_first = 0
    for first, last, _, _ in _blocks(old, intact):
        ids = np.arange(new_first, new_first := new_first + last - first)
        ends = ids[is_marked(old.forward_words(first, last))]
        core.scatter(
            new.columns[new.defined.forward], ends, marked(new.columns.take(new.defined.forward, ends))
        )
        if old.defined.priorities and new.defined.priorities:
            masses = old.columns[old.defined.priorities].read(first, last)
            sound = (masses >= 0) & np.isfinite(masses) & (masses.view(np.uint32) != 0)
            core.scatter(new.columns[new.defined.priorities], ids[sound], masses[sound])


def _copy_notes(notes: dict[str, dict[str, Any]], old: Log, intact: _Mask, store: Store, new: Log) -> None:
    """Each part of an episode gets its labels, and a consumer goes on at the same step."""

    def change(function: Callable[..., None], *arguments: Any) -> None:
        store.change(lambda: function(store.root, store.attached(new.name, new.id), *arguments))

    if attrs := notes.get(ATTRS.name):
        change(noting.update_attrs, attrs)
    for name, place in notes.get(CONSUMERS.name, {}).items():
        start = old.bounds()[0]
        next_id = int(intact[: max(place.next_id - start, 0)].sum())
        change(noting.set_place, name, Place(next_id, place.missed + max(start - place.next_id, 0)))
    if (labels := notes.get(LABELS.name)) and intact.any():
        old_ids, new_ids, new_first = [NO_IDS], [NO_IDS], 0
        for first, last, begins_episode, before in _blocks(old, intact):
            rows = np.flatnonzero(begins_episode | (before < 0))
            old_ids.append(old.link_rows(first, last).first_ids[rows])
            new_ids.append(new_first + rows)
            new_first += last - first
        change(noting.set_labels, moved_labels(labels, np.concatenate(old_ids), np.concatenate(new_ids)))
