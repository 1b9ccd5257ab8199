"""Writing the intact steps of a damaged buffer into a new one, with their streams and episodes."""

import os
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from mmreplay._base.arguments import Ids, Mask, Progress
from mmreplay._base.labels import Label
from mmreplay._engine.copies.reading import Chosen, directly, read_blocks
from mmreplay._engine.copies.snapshot import require_apart
from mmreplay._engine.copies.steps import Copier, SoleDestination, adopt_settings
from mmreplay._engine.durability import changes, noting, schema
from mmreplay._engine.durability.store import Store
from mmreplay._engine.live import staging
from mmreplay._engine.live.log import Log
from mmreplay._engine.repair.salvage import Wreck
from mmreplay._engine.repair.verify import Damage
from mmreplay._format.names import METADATA
from mmreplay._format.notes import ATTRS, CONSUMERS, LABELS, Place
from mmreplay._format.record import UNBOUNDED, Record
from mmreplay._kernel import core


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
                old = wreck.log(record, scaffold)
                intact, notes = wreck.intact_steps(record, old, advance), wreck.notes(record)
                new = _create(store, record, old)
                _copy_steps(old, intact, notes.get(LABELS.name, {}), new, advance)
                _copy_notes(notes, old.bounds()[0], intact, new)
                old.release()
        finally:
            store.close()
        staging.sync_tree(staged)
        staging.publish(staged, dest)
    return wreck.losses


def _create(store: Store, record: Record, old: Log) -> SoleDestination:
    root = store.root

    def create() -> int:
        # Ids are kept, since programs use them as labels.
        catalog = root.catalog()
        root.replace({METADATA: replace(catalog, next_task_id=max(record.id, catalog.next_task_id)).encode()})
        changes.create_task(root, record.name, record.capacity, None, record.attrs)
        return root.task_id(record.name)

    def change(function: Callable[..., None], *arguments: Any) -> None:
        store.change(lambda: function(root, store.attached(record.name, task_id), *arguments))

    task_id = store.change(create)
    dest = SoleDestination(lambda: store.log(record.name, task_id, True), change)
    adopt_settings(dest, old)
    if record.alpha is not None:
        dest.change(schema.prioritize, record.alpha)
        dest.log().cursor.reset(0, 0, record.capacity or UNBOUNDED, record.largest_mass)
    return dest


def _copy_steps(
    old: Log, intact: Mask, labels: dict[str, Label], dest: SoleDestination, advance: Callable[[int], None]
) -> None:
    with closing(Copier(dest)) as copier:
        for block in read_blocks(directly(old), Chosen.of_intact(old, intact), old.fields):
            first = copier.store(block, labels)
            _copy_priorities(old, block.ids, dest.log(), first)
            advance(len(block.ids))


def _copy_priorities(old: Log, ids: Ids, new: Log, first: int) -> None:
    """They have no checksum. One that cannot be a priority stays the largest."""
    if old.defined.priorities and new.defined.priorities:
        masses = old.columns.take(old.defined.priorities, ids)
        sound = (masses >= 0) & np.isfinite(masses) & (masses.view(np.uint32) != 0)
        core.scatter(new.columns[new.defined.priorities], first + np.flatnonzero(sound), masses[sound])


def _copy_notes(notes: dict[str, dict[str, Any]], start: int, intact: Mask, dest: SoleDestination) -> None:
    """The attrs are kept, and a consumer goes on at the same step."""
    if attrs := notes.get(ATTRS.name):
        dest.change(noting.update_attrs, attrs)
    for name, place in notes.get(CONSUMERS.name, {}).items():
        next_id = int(intact[: max(place.next_id - start, 0)].sum())
        dest.change(noting.set_place, name, Place(next_id, place.missed + max(start - place.next_id, 0)))
