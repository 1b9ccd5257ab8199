"""`mmreplay repair`: writing the intact steps of a damaged buffer into a new one, with their episodes.

Only the steps' checksums decide what is intact. The damaged buffer is never written to. Its chunks are seen
through a *scaffold*: a directory with a symbolic link to each chunk. Where a chunk is missing or cut short,
the scaffold has a file of the full size instead, which holds what could be read.
"""

import json
import os
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from errno import ENOENT
from itertools import chain
from typing import Any
from urllib.parse import unquote

import numpy as np

from mmreplay._engine.copies.steps.copier import ExclusiveDestination, OpenChains, StepCopier
from mmreplay._engine.copies.steps.source import StepBlock, StepsToCopy, direct_access, read_blocks
from mmreplay._engine.durability import metadata_writer, task_changes
from mmreplay._engine.durability.store import BufferStore
from mmreplay._engine.live.jump_detector import JumpDetector
from mmreplay._engine.live.log import TaskLog, private_log
from mmreplay._engine.live.metadata_reader import metadata_readers_of
from mmreplay._engine.live.task_files import has_chunk, list_chunks
from mmreplay._engine.query.boundaries import stored_ends
from mmreplay._engine.repair.verify import Damage
from mmreplay._fields.mutable import MutableValues
from mmreplay._fields.registry import KINDS
from mmreplay._files import staging
from mmreplay._format.arrays import ArraySpec
from mmreplay._format.catalog import Catalog
from mmreplay._format.documents import MALFORMED, MAX_DOCUMENT_BYTES
from mmreplay._format.links import MAX_ID, Words
from mmreplay._format.names import INDEX, RUNTIME, SPARE_RECORD, ZARR_JSON, cursor_name, escape
from mmreplay._format.record import UNBOUNDED, TaskRecord
from mmreplay._format.task_metadata import ATTRS, CONSUMERS, LABELS, ConsumerOffset, MetadataStates
from mmreplay._kernel import core
from mmreplay._schema.labels import Label
from mmreplay._schema.roles import Roles, require_roles_fit, with_usual_flags
from mmreplay._schema.semantics import TaskSemantics
from mmreplay._util.arguments import Progress, progress_counter
from mmreplay._util.arrays import Array, Ids, Mask, true_runs
from mmreplay._util.runs import find
from mmreplay._util.trees import Path
from mmreplay.errors import (
    ArgumentError,
    DamagedError,
    FormatError,
    NotFoundError,
    StorageError,
    UnknownTaskError,
)

_RESET = "kept, but with their mutable values reset, which did not match their checksum"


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
                new = _create_task(store, record, old, semantics_of[record.name])
                labels = metadata.get(LABELS, {})
                _copy_steps(old, intact, labels, new, advance, new_episodes=record.name in requested)
                _copy_metadata(metadata, old.bounds()[0], intact, new)
                old.release()
        staging.sync_tree(staged)
        staging.publish(staged, dest)
    return damaged.losses


# Reading what is left


class DamagedBuffer:
    """A buffer that is read for a repair. `losses` grows with each thing that is found missing."""

    def __init__(self, path: str) -> None:
        if not os.path.isdir(path):
            raise NotFoundError(ENOENT, f"there is no buffer at {path}")
        self.path = path
        self.losses: list[Damage] = []
        self._directory = core.Directory(path)

    # Documents

    def records(self) -> list[TaskRecord]:
        """Return the records that survive, in the order of their tasks' ids."""
        records = []
        for folder in self._task_folders():
            if record := self._record_or_spare(folder):
                records.append(record)
            else:
                files = (f"{folder}/{ZARR_JSON}",)
                self.losses.append(Damage(unquote(folder), "all steps are lost with the metadata", files))
        return sorted(records, key=lambda record: record.id)

    def _task_folders(self) -> list[str]:
        """Return the folders that the catalog lists. If that is lost, return those that look like tasks."""
        try:
            return list(map(escape, Catalog.decode(self._read(ZARR_JSON), self.path).task_ids))
        except (DamagedError, FormatError) as error:
            names = sorted(set(self._directory.names(".")) - {RUNTIME})
            folders = [name for name in names if os.path.isdir(os.path.join(self.path, name, INDEX))]
            folders += [name for name in names if name not in folders and self._record(f"{name}/{ZARR_JSON}")]
            if not any(map(self._record_or_spare, folders)):
                raise FormatError(f"{self.path} holds nothing that can be repaired") from error
            return folders

    def _record_or_spare(self, folder: str) -> TaskRecord | None:
        """Return a task's record, or None if it is lost.

        If the record is damaged, return the spare copy of it, brought up to date as far as possible.
        """
        if record := self._record(f"{folder}/{ZARR_JSON}"):
            return record
        spare = self._record(f"{folder}/{SPARE_RECORD}")
        if spare is None or spare.layout is None:
            return None
        # The spare is not rewritten by each commit, but the arrays' lengths are.
        stop = spare.stop
        with suppress(*MALFORMED):
            stop = max(stop, int(json.loads(self._read(spare.layout.links.document_name))["shape"][0]))
        return replace(spare, start=spare.oldest_id(stop), stop=stop)

    def _record(self, name: str) -> TaskRecord | None:
        """Return the record in that file, unless it is damaged or belongs in another task's folder."""
        try:
            record = TaskRecord.decode(self._read(name), name, KINDS)
            return record if name.startswith(f"{escape(record.name)}/") else None
        except (DamagedError, ArgumentError):
            return None

    def _read(self, name: str) -> bytes:
        """Return a document's content, which is empty if the file is missing or cannot be read."""
        try:
            return self._directory.read(name, MAX_DOCUMENT_BYTES) or b""
        except StorageError:
            return b""

    def read_metadata(self, record: TaskRecord) -> MetadataStates:
        """Return the state of each kind of the task's metadata that can still be read."""
        states = {}
        for reader in metadata_readers_of(self._directory, record):
            try:
                states[reader.kind] = reader.now()
            except StorageError:
                problem = f"its {reader.kind.name} are lost"
                if reader.kind is LABELS:
                    problem += ", discards among them"
                self.losses.append(Damage(record.name, problem, (reader.file_name,)))
        return states

    # Steps

    def open_log(self, record: TaskRecord, scaffold: str) -> TaskLog:
        """Put a task's chunks into the scaffold, and return a log of all rows that may be intact."""
        start, stop = self._indexed_range(record)
        unchecked = []
        for array in record.arrays:
            os.makedirs(os.path.join(scaffold, array.directory))
            for chunk in array.needed_chunks(start, stop):
                lost = self._add_to_scaffold(array, chunk, scaffold)
                if lost is not None and array.mutable:
                    self._report_lost_values(record, array, chunk, lost)
                    if array in record.mutable_arrays:
                        unchecked.append(lost)
        locks = core.LockFile(core.Directory(scaffold), None, writable=False)
        log = private_log(locks, replace(record, capacity=None), start, stop)
        if log.values.mutable:
            log.values.mutable = _SalvagedValues(log, unchecked)
            log.values.mutable.journal.directory = self._directory
        return log

    def _indexed_range(self, record: TaskRecord) -> tuple[int, int]:
        """Return the start and stop of the rows that the index has chunks for, uncommitted ones included."""
        chunks: list[int] = []
        with suppress(StorageError):
            chunks = list_chunks(self._directory, record.layout.links) if record.layout else []
        if not (record.layout and chunks):
            return record.start, record.start
        chunk_rows = record.layout.links.chunk_rows
        # Past the commit, a gap in the index ends the task.
        end_chunk = max((chunk + 1 for chunk in chunks if chunk * chunk_rows < record.stop), default=0)
        while end_chunk in chunks:
            end_chunk += 1
        start = max(record.start, chunks[0] * chunk_rows)
        stop = min(max(record.stop, self._live_stop(record)), end_chunk * chunk_rows)
        return start, max(stop, start)

    def _live_stop(self, record: TaskRecord) -> int:
        """Return the `stop` of the task's live cursor. If that cannot be read, return the largest id."""
        with suppress(StorageError):
            locks = core.LockFile(self._directory, None, writable=False)
            cursor = core.Cursor(locks, cursor_name(record.id), writable=False)
            if cursor.initialised:
                return cursor.bounds()[1]
        return MAX_ID - 1

    def _add_to_scaffold(self, array: ArraySpec, chunk: int, scaffold: str) -> range | None:
        """Link a whole chunk and return None, or write a stand-in and return the ids of the rows it lacks."""
        source = os.path.join(self.path, array.chunk_name(chunk))
        target = os.path.join(scaffold, array.chunk_name(chunk))
        with suppress(StorageError):
            if has_chunk(self._directory, array, chunk):
                os.symlink(source, target)
                return None
        content = b""
        if os.path.isfile(source):
            with suppress(OSError), open(source, "rb") as file:
                content = file.read(array.chunk_bytes)
        whole_rows = len(content) // array.field.row_bytes
        if array.mutable:
            content = content[: whole_rows * array.field.row_bytes]
            if array.field.default is not None:
                default = np.broadcast_to(array.field.default, array.field.shape)
                content += default.tobytes() * (array.chunk_rows - whole_rows)
        with open(target, "xb") as file:
            file.write(content)
            file.truncate(array.chunk_bytes)
        return range(chunk * array.chunk_rows + whole_rows, (chunk + 1) * array.chunk_rows)

    def _report_lost_values(self, record: TaskRecord, array: ArraySpec, chunk: int, rows: range) -> None:
        """Report that the steps `rows` have lost their values in a mutable array, if they were committed."""
        if steps := range(max(rows.start, record.start), min(rows.stop, record.stop)):
            is_checksums = record.layout and array == record.layout.mutable_checksums
            effect = "mutable values unchecked" if is_checksums else "these values reset"
            files = (array.chunk_name(chunk),)
            self.losses.append(Damage(record.name, f"kept, but with {effect}", files, steps))

    def find_intact_steps(self, record: TaskRecord, log: TaskLog, advance: Callable[[int], None]) -> Mask:
        """Return which rows of a log from `open_log` to keep, and add lost and reset steps to `losses`.

        After each block, `advance` is called with the number of steps that were checked.
        """
        start, stop = log.bounds()
        intact = np.zeros(stop - start, bool)
        for first, last in log.blocks(start, stop):
            intact[first - start : last - start] = _check_rows(log, first, last)
            advance(last - first)
        kept_rows = _rows_of_whole_appends(log, intact, record.stop)
        intact[kept_rows:] = False
        expected_stop = max(start + kept_rows, record.stop)
        oldest = record.oldest_id(expected_stop)
        intact[: max(oldest - start, 0)] = False
        # The runs of intact steps alternate with the gaps between them.
        edges = [oldest, *chain.from_iterable(true_runs(intact, start)), expected_stop]
        gaps = map(range, edges[::2], edges[1::2])
        self.losses += [Damage(record.name, "lost", (), gap) for gap in gaps if gap]
        self.losses += [Damage(record.name, _RESET, (), range(*run)) for run in _reset_runs(log, intact)]
        return intact


class _SalvagedValues(MutableValues):
    """Reads mutable values that do not match their checksum as their fields' defaults, or as zeros."""

    def __init__(self, log: TaskLog, unchecked: list[range]) -> None:
        """`unchecked` has the steps that have lost a chunk of a mutable array, and so cannot be checked."""
        super().__init__(log.known_layout, log.columns, log.id)
        self._unchecked = unchecked

    def read_damaged(self, start: int, stop: int) -> tuple[dict[Path, Array], Mask]:
        """Return the values as they lie on the disk, and which steps' values are to be reset."""
        values, differences = super().read_checked(start, stop)
        for steps in self._unchecked:
            differences[max(steps.start - start, 0) : max(steps.stop - start, 0)] = 0
        return values, differences != 0

    def read_checked(self, start: int, stop: int) -> tuple[dict[Path, Array], Words]:
        values, damaged = self.read_damaged(start, stop)
        for path, array in self.arrays.items():
            values[path][damaged] = 0 if array.field.default is None else array.field.default
        return values, np.zeros(stop - start, np.uint32)


def _check_rows(log: TaskLog, start: int, stop: int) -> Mask:
    """Return whether each row matches its checksum. After a read error, halve the range to find the row."""
    try:
        return log.check(start, stop)
    except StorageError:
        if stop - start == 1:
            return np.zeros(1, bool)
    middle = (start + stop) // 2
    return np.concatenate([_check_rows(log, start, middle), _check_rows(log, middle, stop)])


def _reset_runs(log: TaskLog, intact: Mask) -> list[tuple[int, int]]:
    """Return the start and stop of each run of intact steps whose mutable values will be reset."""
    start = log.bounds()[0]
    is_reset = np.zeros_like(intact)
    if isinstance(log.values.mutable, _SalvagedValues):
        for run in true_runs(intact, start):
            for first, last in log.blocks(*run):
                is_reset[first - start : last - start] = log.values.mutable.read_damaged(first, last)[1]
    return true_runs(is_reset, start)


def _rows_of_whole_appends(log: TaskLog, intact: Mask, committed_stop: int) -> int:
    """Return how many of the log's rows count.

    As in any recovery, rows past the commit count only up to the last intact one that closes an append.
    """
    start = log.bounds()[0]
    committed_rows = min(max(committed_stop - start, 0), len(intact))
    for row in reversed(np.flatnonzero(intact[committed_rows:]) + committed_rows):
        if log.link_rows(start + row, start + row + 1).closes_append[0]:
            return int(row) + 1
    return committed_rows


# Writing the new buffer


def _new_semantics(record: TaskRecord, requested: TaskSemantics | None) -> TaskSemantics:
    """Return the roles, `ends` and `jumps` of the new task. Refuse requested roles that fit no field."""
    if requested is None:
        return record.semantics
    semantics = record.semantics.updated(requested)
    fields = record.layout.fields if record.layout else {}
    if fields:
        require_roles_fit(fields, semantics, requested.given)
    return with_usual_flags(fields, semantics)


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
        task_changes.create_task(root, record.name, record.capacity, None, record.attrs, semantics)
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
