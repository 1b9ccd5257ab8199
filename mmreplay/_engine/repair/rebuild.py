"""Writing the intact steps of a damaged buffer into a new one, with their streams and episodes."""

import os
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from mmreplay._engine.copies.steps.copier import ExclusiveDestination, StepCopier
from mmreplay._engine.copies.steps.source import StepsToCopy, direct_access, read_blocks
from mmreplay._engine.durability import metadata_changes
from mmreplay._engine.durability import schema_changes as schema
from mmreplay._engine.durability import task_lifecycle as changes
from mmreplay._engine.durability.store import BufferStore
from mmreplay._engine.live.log import TaskLog
from mmreplay._engine.repair.episodes import EpisodeRebuilder
from mmreplay._engine.repair.salvage import DamagedBuffer
from mmreplay._engine.repair.verify import Damage
from mmreplay._files import staging
from mmreplay._format.names import ZARR_JSON
from mmreplay._format.record import UNBOUNDED, TaskRecord
from mmreplay._format.task_metadata import ATTRS, CONSUMERS, LABELS, ConsumerOffset
from mmreplay._kernel import core
from mmreplay._schema.labels import Label
from mmreplay._schema.meaning import Meaning
from mmreplay._schema.roles import Roles, require_roles_fit, with_usual_flags
from mmreplay._util.arguments import Progress
from mmreplay._util.arrays import Ids, Mask
from mmreplay.errors import UnknownTaskError


def rebuild(path: str, dest: str, progress: Progress, wishes: Mapping[str, Meaning]) -> list[Damage]:
    """The tasks that `wishes` names get that meaning, and their episodes are found anew."""
    staging.require_apart(path, dest)
    staging.require_absent(dest)
    wreck = DamagedBuffer(path)
    records = wreck.records()
    meanings = {record.name: _semantics(record, wishes.get(record.name)) for record in records}
    for name in wishes.keys() - meanings.keys():
        raise UnknownTaskError(f"{path} has no task {name!r}; its tasks are {', '.join(map(repr, meanings))}")
    done, total = 0, 2 * sum(record.stop - record.start for record in records)

    def advance(steps: int) -> None:
        nonlocal done
        done += steps
        progress(min(done, total) // 2, total // 2)

    with staging.stage(os.path.dirname(dest)) as staged:
        os.mkdir(scaffold := f"{staged}.scaffold")
        store = BufferStore(staged, "x", None)
        try:
            for record in records:
                old = wreck.log(record, scaffold)
                intact, notes = wreck.intact_steps(record, old, advance), wreck.notes(record)
                new = _create(store, record, old, meanings[record.name])
                _copy_steps(old, intact, notes.get(LABELS.name, {}), new, advance, record.name in wishes)
                _copy_notes(notes, old.bounds()[0], intact, new)
                old.release()
        finally:
            store.close()
        staging.sync_tree(staged)
        staging.publish(staged, dest)
    return wreck.losses


def _semantics(record: TaskRecord, wished: Meaning | None) -> Meaning:
    if wished is None:
        return record.meaning
    meaning, fields = record.meaning.updated(wished), record.layout.fields if record.layout else {}
    if fields:
        require_roles_fit(fields, meaning, wished.given)
    return with_usual_flags(fields, meaning)


def _create(store: BufferStore, record: TaskRecord, old: TaskLog, meaning: Meaning) -> ExclusiveDestination:
    root = store.root

    def create() -> int:
        # Ids are kept, since programs use them as labels.
        catalog = root.catalog()
        root.replace(
            {ZARR_JSON: replace(catalog, next_task_id=max(record.id, catalog.next_task_id)).encode()}
        )
        changes.create_task(root, record.name, record.capacity, None, record.attrs, meaning)
        return root.task_id(record.name)

    def change(function: Callable[..., None], *arguments: Any) -> None:
        store.change(lambda: function(root, store.attached(record.name, task_id), *arguments))

    task_id = store.change(create)
    dest = ExclusiveDestination(lambda: store.log(record.name, task_id, True), change)
    if old.fields:
        dest.change(schema.define_fields, old.fields, meaning)
    if record.alpha is not None:
        dest.change(schema.prioritize, record.alpha)
        dest.log().cursor.reset(0, 0, record.capacity or UNBOUNDED, record.largest_mass)
    return dest


def _copy_steps(
    old: TaskLog,
    intact: Mask,
    labels: dict[str, Label],
    dest: ExclusiveDestination,
    advance: Callable[[int], None],
    recuts: bool,
) -> None:
    chosen = StepsToCopy.of_intact(old, intact)
    recutter = EpisodeRebuilder(old, chosen, Roles(old.fields, dest.log().meaning)) if recuts else None
    with closing(StepCopier(dest)) as copier:
        for block in read_blocks(direct_access(old), chosen, old.fields):
            first = copier.store(recutter.revise(block) if recutter else block, labels)
            _copy_priorities(old, block.ids, dest.log(), first)
            advance(len(block.ids))


def _copy_priorities(old: TaskLog, ids: Ids, new: TaskLog, first: int) -> None:
    """They have no checksum. One that cannot be a priority stays the largest."""
    if old.defined.priorities and new.defined.priorities:
        masses = old.columns.take(old.defined.priorities, ids)
        sound = (masses >= 0) & np.isfinite(masses) & (masses.view(np.uint32) != 0)
        core.scatter_index_rows(
            new.columns[new.defined.priorities], first + np.flatnonzero(sound), masses[sound]
        )


def _copy_notes(
    notes: dict[str, dict[str, Any]], start: int, intact: Mask, dest: ExclusiveDestination
) -> None:
    """The attrs are kept, and a consumer goes on at the same step."""
    if attrs := notes.get(ATTRS.name):
        dest.change(metadata_changes.update_attrs, attrs)
    for name, place in notes.get(CONSUMERS.name, {}).items():
        next_id = int(intact[: max(place.next_id - start, 0)].sum())
        dest.change(
            metadata_changes.set_consumer_offset,
            name,
            ConsumerOffset(next_id, place.missed + max(start - place.next_id, 0)),
        )
