"""`mmreplay repair`: writing the intact steps of a damaged buffer into a new one, with their episodes.

`salvage.py` finds those steps.
"""

import os
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from mmreplay._engine.copies.steps.copier import ExclusiveDestination, OpenChains, StepCopier
from mmreplay._engine.copies.steps.source import StepBlock, StepsToCopy, direct_access, read_blocks
from mmreplay._engine.durability import metadata_writer, task_changes, task_creation
from mmreplay._engine.durability.store import BufferStore
from mmreplay._engine.live.jump_detector import JumpDetector
from mmreplay._engine.live.log import TaskLog
from mmreplay._engine.query.boundaries import stored_ends
from mmreplay._engine.repair.salvage import DamagedBuffer
from mmreplay._engine.repair.verify import Damage
from mmreplay._files import staging
from mmreplay._format.names import ZARR_JSON
from mmreplay._format.record import UNBOUNDED, TaskRecord
from mmreplay._format.task_metadata import ATTRS, CONSUMERS, LABELS, ConsumerOffset, MetadataStates
from mmreplay._kernel import core
from mmreplay._schema.labels import Label
from mmreplay._schema.roles import Roles, require_roles_fit, with_usual_flags
from mmreplay._schema.semantics import TaskSemantics
from mmreplay._util.arguments import Progress, progress_counter
from mmreplay._util.arrays import Ids, Mask
from mmreplay._util.runs import find
from mmreplay.errors import (
    UnknownTaskError,
)


def rebuild(path: str, dest: str, progress: Progress, requested: Mapping[str, TaskSemantics]) -> list[Damage]:
    """Build a new buffer at `dest` from the one at `path`, and return what was lost.

    `requested` has new roles, `ends` or `jumps` for some tasks, by name. Their episodes are formed anew.
    """
    staging.require_apart(path, dest)
    staging.require_absent(dest)
    damaged = DamagedBuffer(path)
    records = damaged.records()
    semantics_of = {record.name: _new_semantics(record, requested.get(record.name)) for record in records}
    if unknown := requested.keys() - semantics_of.keys():
        names = ", ".join(map(repr, semantics_of))
        raise UnknownTaskError(f"{path} has no task {min(unknown)!r}; its tasks are {names}")
    total = sum(record.stop - record.start for record in records)
    # Each step is counted twice: when it is checked, and when it is copied.
    advance = progress_counter(lambda done, _: progress(min(done // 2, total), total), 2 * total)

    with staging.stage(os.path.dirname(dest)) as staged:
        scaffold = f"{staged}.scaffold"
        os.mkdir(scaffold)
        with closing(BufferStore(staged, "x", sync_every_s=None)) as store:
            for record in records:
                old = damaged.open_log(record, scaffold)
                intact = damaged.find_intact_steps(record, old, advance)
                metadata = damaged.read_metadata(record)
                new = _create_task(store, _with_new_ids(record, old, intact), old, semantics_of[record.name])
                labels = metadata.get(LABELS, {})
                _copy_steps(old, intact, labels, new, advance, new_episodes=record.name in requested)
                _copy_metadata(metadata, old.bounds()[0], intact, new)
                old.release()
        staging.sync_tree(staged)
        staging.publish(staged, dest)
    return damaged.losses


def _new_semantics(record: TaskRecord, requested: TaskSemantics | None) -> TaskSemantics:
    """Return the roles, `ends` and `jumps` of the new task. Refuse requested roles that fit no field."""
    if requested is None:
        return record.semantics
    semantics = record.semantics.updated(requested)
    fields = record.layout.fields if record.layout else {}
    if fields:
        require_roles_fit(fields, semantics, requested.given)
    return with_usual_flags(fields, semantics)


def _with_new_ids(record: TaskRecord, old: TaskLog, intact: Mask) -> TaskRecord:
    """Return the record with the cutoff of its `keep` as it must be once the intact steps begin at id 0."""
    retention, start = record.retention, old.bounds()[0]
    if retention is None or retention.cutoff is None:
        return record
    stop = int(intact[: max(retention.cutoff.stop - start, 0)].sum())
    return replace(
        record, retention=replace(retention, cutoff=retention.cutoff._replace(stop=stop) if stop else None)
    )


def _create_task(
    store: BufferStore, record: TaskRecord, old: TaskLog, semantics: TaskSemantics
) -> ExclusiveDestination:
    """Create an empty task with the id, fields and settings of the old one."""
    root = store.root

    def create() -> int:
        # A task keeps its id, since programs use that to tell tasks apart.
        catalog = root.catalog()
        catalog = replace(catalog, next_task_id=max(record.id, catalog.next_task_id))
        root.replace({ZARR_JSON: catalog.encode()})
        task_creation.create_task(
            root, record.name, record.capacity, None, record.attrs, semantics, record.retention
        )
        return root.task_id(record.name)

    def change(function: Callable[..., None], *arguments: Any) -> None:
        store.change(lambda: function(root, store.attach(record.name, task_id), *arguments))

    task_id = store.change(create)
    dest = ExclusiveDestination(lambda: store.log(record.name, task_id, writing=True), change)
    if old.fields:
        dest.change(task_changes.define_fields, old.fields, semantics)
    if record.alpha is not None:
        dest.change(task_changes.prioritize, record.alpha)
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
    """Append the intact steps with their labels and priorities. `intact` covers the whole of `old`.

    With `new_episodes`, the episodes are formed anew by the destination's roles, `ends` and `jumps`.
    """
    steps = StepsToCopy.of_intact(old, intact)
    rebuilder = EpisodeRebuilder(old, steps, dest.log().semantics) if new_episodes else None
    with closing(StepCopier(dest)) as copier:
        for block in read_blocks(direct_access(old), steps, old.fields):
            first_id = copier.store(rebuilder.rewrite(block) if rebuilder else block, labels)
            _copy_priorities(old, block.ids, dest.log(), first_id)
            advance(len(block.ids))


def _copy_priorities(old: TaskLog, ids: Ids, new: TaskLog, first_id: int) -> None:
    """Copy the priorities of the steps `ids` to their copies, which begin at `first_id`.

    Priorities have no checksum. Where the stored value cannot be a priority, the copy keeps the largest
    priority, which every new step gets.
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
        dest.change(metadata_writer.update_attrs, attrs)
    for name, offset in metadata.get(CONSUMERS, {}).items():
        next_id = int(intact[: max(offset.next_id - start, 0)].sum())
        missed = offset.missed + max(start - offset.next_id, 0)
        dest.change(metadata_writer.set_consumer_offset, name, ConsumerOffset(next_id, missed))


class EpisodeRebuilder:
    """Gives copied steps the episodes that they would have had under other roles, `ends` or `jumps`.

    An episode that begins where one of the source's did keeps that one's identity, and so its side of a
    split. Each episode gets the labels that its first step had. Nobody may change the log, and its blocks
    must come in their order.
    """

    def __init__(self, log: TaskLog, steps: StepsToCopy, semantics: TaskSemantics) -> None:
        self._log = log
        self._steps = steps
        self._new_roles = Roles(log.fields, semantics)
        cutting = self._new_roles.cutting_successions()
        self._jump_detector = JumpDetector(self._new_roles) if cutting else None
        # A cut in the source may have had another cause than a jump. So cuts stay, unless the new roles allow
        # a kind of jump at which the source was cut.
        self._keeps_cuts = log.roles.cutting_successions().items() <= cutting.items()
        self._open = OpenChains()  # The value of each is the identity of its episode.

    def rewrite(self, block: StepBlock) -> StepBlock:
        """Return the block with the positions, ends and identities of the new episodes."""
        # A step is linked if its predecessor is copied too. All other steps keep their positions.
        is_linked = self._steps.ids.contains(block.predecessors)
        predecessors = block.predecessors[is_linked]
        begins = self._ends(predecessors)
        if self._keeps_cuts:
            begins |= (block.positions[is_linked] == 0) & ~stored_ends(self._log, predecessors)
        if self._jump_detector is not None:
            ids = block.ids[is_linked]
            begins |= self._jump_detector.stored_jumps(self._log.take_as_stored, predecessors, ids)
        positions = block.positions.copy()
        # Any position but 0 will do for a step that continues an episode, since the append numbers it.
        positions[is_linked] = ~begins
        identities = block.identities.copy()
        identities[:, 0] = self._identities(block, is_linked & (positions == 0), is_linked & (positions > 0))
        return block._replace(positions=positions, ends=self._ends(block.ids), identities=identities)

    def _ends(self, ids: Ids) -> Mask:
        """Return whether each step ends its episode, by `end_episode` or by its flags under the new roles."""
        log = self._log
        is_marked = stored_ends(log, ids) & ~log.roles.ended(log.take, ids)
        return is_marked | self._new_roles.ended(log.take, ids)

    def _identities(self, block: StepBlock, begins: Mask, continues: Mask) -> Ids:
        """Return the identity of each step's new episode, and remember those that a later block continues.

        `begins` and `continues` say which linked steps begin an episode, and which continue one.
        """
        # An episode that begins inside an old one is identified by its first step's id.
        identities = np.where(begins & (block.positions > 0), block.ids, block.identities[:, 0])
        open_rows, follows_open = find(self._open.last_ids, block.predecessors)
        identities[follows_open & continues] = self._open.values[open_rows[follows_open & continues]]
        previous_rows, follows_row = find(block.ids, block.predecessors)
        identities = identities[core.chain_heads(np.where(follows_row & continues, previous_rows, -1))]
        self._open.carry_over(block, identities)
        return identities
