"""Writing the intact steps of a damaged buffer into a new one, with their streams and episodes."""

import os
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from mmreplay._engine.copies.steps.copier import StepCopier
from mmreplay._engine.copies.steps.destination import ExclusiveDestination
from mmreplay._engine.copies.steps.source import StepsToCopy, direct_access, read_blocks
from mmreplay._engine.durability import metadata_changes, schema_changes, task_lifecycle
from mmreplay._engine.durability.store import BufferStore
from mmreplay._engine.live.log import TaskLog
from mmreplay._engine.repair.episodes import EpisodeRebuilder
from mmreplay._engine.repair.salvage import DamagedBuffer
from mmreplay._engine.repair.verify import Damage
from mmreplay._files import staging
from mmreplay._format.names import ZARR_JSON
from mmreplay._format.record import UNBOUNDED, TaskRecord
from mmreplay._format.task_metadata import ATTRS, CONSUMERS, LABELS, ConsumerOffset, MetadataStates
from mmreplay._kernel import core
from mmreplay._schema.labels import Label
from mmreplay._schema.meaning import Meaning
from mmreplay._schema.roles import Roles, require_roles_fit, with_usual_flags
from mmreplay._util.arguments import Progress
from mmreplay._util.arrays import Ids, Mask
from mmreplay.errors import UnknownTaskError


def rebuild(path: str, dest: str, progress: Progress, requested: Mapping[str, Meaning]) -> list[Damage]:
    """Build a new buffer at `dest` from the one at `path`, and return what was lost.

    `requested` has new roles, `ends` or `jumps` for some tasks, by name. Their episodes are formed anew.
    """
    staging.require_apart(path, dest)
    staging.require_absent(dest)
    damaged = DamagedBuffer(path)
    records = damaged.records()
    meanings = {record.name: _new_semantics(record, requested.get(record.name)) for record in records}
    if unknown := requested.keys() - meanings.keys():
        names = ", ".join(map(repr, meanings))
        raise UnknownTaskError(f"{path} has no task {min(unknown)!r}; its tasks are {names}")
    total = sum(record.stop - record.start for record in records)
    done = 0

    def advance(steps: int) -> None:
        nonlocal done
        done += steps
        progress(min(done // 2, total), total)  # Each step is counted when it is checked, and when copied.

    with staging.stage(os.path.dirname(dest)) as staged:
        scaffold = f"{staged}.scaffold"
        os.mkdir(scaffold)
        with closing(BufferStore(staged, "x", sync_every_s=None)) as store:
            for record in records:
                old = damaged.open_log(record, scaffold)
                intact = damaged.find_intact_steps(record, old, advance)
                metadata = damaged.read_metadata(record)
                new = _create_task(store, record, old, meanings[record.name])
                labels = metadata.get(LABELS, {})
                _copy_steps(old, intact, labels, new, advance, new_episodes=record.name in requested)
                _copy_metadata(metadata, old.bounds()[0], intact, new)
                old.release()
        staging.sync_tree(staged)
        staging.publish(staged, dest)
    return damaged.losses


def _new_semantics(record: TaskRecord, requested: Meaning | None) -> Meaning:
    """Return the roles, `ends` and `jumps` of the new task. Refuse requested roles that fit no field."""
    if requested is None:
        return record.meaning
    meaning = record.meaning.updated(requested)
    fields = record.layout.fields if record.layout else {}
    if fields:
        require_roles_fit(fields, meaning, requested.given)
    return with_usual_flags(fields, meaning)


def _create_task(
    store: BufferStore, record: TaskRecord, old: TaskLog, meaning: Meaning
) -> ExclusiveDestination:
    """Create an empty task with the id, fields and settings of the old one."""
    root = store.root

    def create() -> int:
        # Ids are kept, since programs use them as labels.
        catalog = root.catalog()
        catalog = replace(catalog, next_task_id=max(record.id, catalog.next_task_id))
        root.replace({ZARR_JSON: catalog.encode()})
        task_lifecycle.create_task(root, record.name, record.capacity, None, record.attrs, meaning)
        return root.task_id(record.name)

    def change(function: Callable[..., None], *arguments: Any) -> None:
        store.change(lambda: function(root, store.attach(record.name, task_id), *arguments))

    task_id = store.change(create)
    dest = ExclusiveDestination(lambda: store.log(record.name, task_id, writing=True), change)
    if old.fields:
        dest.change(schema_changes.define_fields, old.fields, meaning)
    if record.alpha is not None:
        dest.change(schema_changes.prioritize, record.alpha)
        dest.log().cursor.reset(0, 0, record.capacity or UNBOUNDED, record.largest_mass)
    return dest


def _copy_steps(
    old: TaskLog,
    intact: Mask,
    labels: dict[str, Label],
    dest: ExclusiveDestination,
    advance: Callable[[int], None],
    new_episodes: bool,
) -> None:
    """Append the intact steps with their labels and priorities. `intact` covers the whole of `old`."""
    steps = StepsToCopy.of_intact(old, intact)
    rebuilder = EpisodeRebuilder(old, steps, Roles(old.fields, dest.log().meaning)) if new_episodes else None
    with closing(StepCopier(dest)) as copier:
        for block in read_blocks(direct_access(old), steps, old.fields):
            first_id = copier.store(rebuilder.rewrite(block) if rebuilder else block, labels)
            _copy_priorities(old, block.ids, dest.log(), first_id)
            advance(len(block.ids))


def _copy_priorities(old: TaskLog, ids: Ids, new: TaskLog, first_id: int) -> None:
    """Copy the priorities of the steps `ids` to their copies, which begin at `first_id`.

    Priorities have no checksum. Where the stored value cannot be a priority, the copy keeps the largest.
    """
    if old.known_layout.priorities and new.known_layout.priorities:
        masses = old.columns.take(old.known_layout.priorities, ids)
        # A priority of zero is stored as -0.0, so a word of zeros was never written.
        is_valid = (masses >= 0) & np.isfinite(masses) & (masses.view(np.uint32) != 0)
        column = new.columns[new.known_layout.priorities]
        core.scatter_index_rows(column, first_id + np.flatnonzero(is_valid), masses[is_valid])


def _copy_metadata(metadata: MetadataStates, start: int, intact: Mask, dest: ExclusiveDestination) -> None:
    """Copy the updated attrs, and have each consumer go on at the same step. `intact` begins at `start`."""
    if attrs := metadata.get(ATTRS):
        dest.change(metadata_changes.update_attrs, attrs)
    for name, offset in metadata.get(CONSUMERS, {}).items():
        next_id = int(intact[: max(offset.next_id - start, 0)].sum())
        missed = offset.missed + max(start - offset.next_id, 0)
        dest.change(metadata_changes.set_consumer_offset, name, ConsumerOffset(next_id, missed))
