"""Writing the intact steps of a damaged buffer into a new one, with their streams and episodes."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from mmreplay._base.arguments import Mask, Progress
from mmreplay._base.labels import NO_IDS, moved_labels
from mmreplay._engine.copies.snapshot import require_apart
from mmreplay._engine.copies.steps import copy_steps, runs_of
from mmreplay._engine.durability import changes, noting, schema
from mmreplay._engine.durability.store import Store
from mmreplay._engine.live import staging
from mmreplay._engine.live.log import Log
from mmreplay._engine.repair.salvage import Wreck
from mmreplay._engine.repair.verify import Damage
from mmreplay._format.names import METADATA
from mmreplay._format.notes import ATTRS, CONSUMERS, LABELS, Place
from mmreplay._format.record import UNBOUNDED, Record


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
                copy_steps(old, intact := wreck.intact_steps(record, old, advance), new, advance)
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
        if record.ends:
            schema.set_ends(root, log, record.ends)
            log = store.attached(log.name, log.id)
        if record.alpha is not None:
            schema.prioritize(root, log, record.alpha)
            log.cursor.reset(0, 0, record.capacity or UNBOUNDED, record.largest_mass)
        return store.attached(log.name, log.id)

    return store.change(create)


def _copy_notes(notes: dict[str, dict[str, Any]], old: Log, intact: Mask, store: Store, new: Log) -> None:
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
        for first, last, begins_episode, before in runs_of(old, intact):
            rows = np.flatnonzero(begins_episode | (before < 0))
            old_ids.append(old.link_rows(first, last).first_ids[rows])
            new_ids.append(new_first + rows)
            new_first += last - first
        change(noting.set_labels, moved_labels(labels, np.concatenate(old_ids), np.concatenate(new_ids)))
