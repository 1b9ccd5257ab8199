"""A task as one process has it open: its live cursor, its columns and its metadata.

Three terms concern damage. Each stored value has a CRC. A step's *digest* is a weighted sum of the CRCs of
its immutable fields. Its *checksum*, which the index stores, covers the digest and the step's place in the
log. `docs/format.md` has the formulas.
"""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, TypeVar, cast

import numpy as np

from mmreplay._engine.live.appender_setup import appender_for
from mmreplay._engine.live.buffer_directory import read_erased, read_timeline
from mmreplay._engine.live.jump_detector import JumpDetector
from mmreplay._engine.live.metadata_reader import MetadataReader
from mmreplay._engine.live.selector import Selector
from mmreplay._fields.columns import ColumnSet
from mmreplay._fields.values import FieldValues
from mmreplay._format.erasure import ErasedSteps
from mmreplay._format.features import REPLACING_CHUNKS
from mmreplay._format.layout import Layout
from mmreplay._format.links import INDEX_ROW_BYTES, MAX_ID, LinkRows, Words
from mmreplay._format.names import STAGED_SUFFIX
from mmreplay._format.record import SOURCES_ATTR, SPLICING_ATTR, UNBOUNDED, TaskRecord
from mmreplay._format.task_metadata import ATTRS, CONSUMERS, LABELS
from mmreplay._kernel import core
from mmreplay._sampling.ambiguities import AmbiguityChecker
from mmreplay._sampling.steps import Frames, Gatherer, Steps, StepSet, WindowRule
from mmreplay._schema.labels import discards_in
from mmreplay._schema.roles import Roles
from mmreplay._util.arrays import Array, Ids, Mask, blocks
from mmreplay._util.classes import lazy_property
from mmreplay._util.id_runs import IdRuns
from mmreplay._util.retries import StaleRead
from mmreplay._util.trees import Path
from mmreplay.errors import ArgumentError

_T = TypeVar("_T")

_EPISODE_RULES = {"any": core.EPISODE_ANY, "settled": core.EPISODE_SETTLED, "complete": core.EPISODE_COMPLETE}


class TaskLog(Steps):
    """An open task, with the fields that its record gave it. Sampling sees it as `Steps`.

    Threads may share it. It is valid until `cursor.stale` is true, which means that the task's record has
    changed. The store then supplies a newer log.
    """

    def __init__(
        self, record: TaskRecord, cursor: core.Cursor, writable: bool, erased: ErasedSteps | None = None
    ) -> None:
        """`erased` is the content of the record's list of erased steps, if the caller has it."""
        self.cursor = cursor
        self.bounds = cursor.bounds
        self.name, self.id, self.buffer_uid = record.name, record.id, record.buffer_uid
        self.timeline = read_timeline(cursor.locks.directory)  # Within one timeline, an id means one step.
        self.alpha = record.alpha  # The exponent of the priorities, or None if the task has none.
        self.semantics = record.semantics
        self.layout = layout = record.layout  # It is None until the task has fields.
        self.fields = layout.fields if layout else {}
        self.arrays = layout.arrays if layout else ()
        self.mutable_paths = tuple(layout.mutable_fields if layout else ())
        self.retention = record.retention  # The task's `keep`, if it has one.
        self.has_windows = not (self.retention and self.retention.keep.unit == "step")
        self.stores_only_ended = self.retention is not None and self.has_windows
        self.edition = edition_of(record, cursor)
        self.erased_steps = erased or read_erased(cursor.locks.directory, record)
        self.erased = self.erased_steps.listed
        if layout and layout.erasure:
            self.erased |= IdRuns([(0, layout.erasure.below)])
        staged_suffix = STAGED_SUFFIX if layout and layout.has_staged_chunks else ""
        self.columns = ColumnSet(cursor, self.arrays, self.erased, staged_suffix)
        self.values = FieldValues(layout, self.columns, self.id)
        self.appender = None
        if writable and layout:
            is_encoded = bool(self.values.not_plain)
            self.appender = appender_for(
                layout, self.columns, self.jump_detector, self.id, self.timeline, is_encoded
            )
        self.full_gatherer = self.gatherer(tuple(self.fields))  # It gathers all the fields.
        self.cache = {}
        self.is_retired = False  # Whether no later call will use this log.
        self._undiscarded = Selector(())

        directory = cursor.locks.directory
        self.labels = MetadataReader(LABELS, directory, record, cursor)
        self.consumers = MetadataReader(CONSUMERS, directory, record, cursor)
        self.updated_attrs = MetadataReader(ATTRS, directory, record, cursor)
        self.metadata_readers: list[MetadataReader[Any]] = [self.labels, self.consumers, self.updated_attrs]
        self.adopt_record(record)

        # The code in `durability/` maintains the attributes below.
        # If a reader could not trust the live cursor, this holds what the cursor's file contained then.
        # The content is None if there was no such file, and the tuple tells that from a trusted cursor.
        self.distrusted_cursor: tuple[bytes | None] | None = None
        self.has_deleted_evicted = False  # Whether a commit through this log has deleted evicted chunks.
        self.discards_kept = 0  # How many discards of old episodes the last scan found to be still needed.
        self.chunks_replaced = cursor.chunks_replaced  # The count when all chunks were last unmapped.

    @property
    def known_layout(self) -> Layout:
        """The layout, for a caller that has seen steps. Raise `StaleRead` if this log has none yet."""
        if self.layout is None:
            raise StaleRead
        return self.layout

    @property
    def capacity(self) -> int | None:
        capacity = self.cursor.capacity
        return None if capacity >= UNBOUNDED else capacity

    @property
    def most_steps(self) -> int | None:
        """The capacity as users know it. `capacity` is None with a `keep`, which evicts by score."""
        return self.retention.capacity if self.retention else self.capacity

    def current_attrs(self) -> dict[str, Any]:
        """Return the record's attrs, overridden by those that `update_attrs` has stored."""
        attrs = self.attrs | self.updated_attrs.now()
        if SOURCES_ATTR in self.attrs:
            attrs[SOURCES_ATTR] = self.attrs[SOURCES_ATTR]  # Only the record can change this one.
        return attrs

    def metadata_in_use(self) -> list[MetadataReader[Any]]:
        """Return the readers for the kinds of metadata that the task has stored."""
        return [reader for reader in self.metadata_readers if reader.kind.name in reader.record.features]

    def adopt_record(self, record: TaskRecord) -> None:
        """Take the attrs and the features of a newer record, which must have the same fields."""
        self.attrs = {name: value for name, value in record.attrs.items() if name != SPLICING_ATTR}
        self._record = self.labels.record = self.consumers.record = self.updated_attrs.record = record

    def with_frozen_bounds(self, function: Callable[..., _T], *arguments: Any) -> _T:
        """Return `function(log, *arguments)` for a log that is fixed to the present steps and labels.

        All stored chunks are mapped first, so they stay readable whatever a writer evicts meanwhile.
        """
        cursor, labels = self.labels.read_along_with(self.cursor.freeze)
        frozen = TaskLog(self._record, cursor, writable=False, erased=self.erased_steps)
        frozen.is_retired, frozen.timeline, frozen.edition = True, self.timeline, self.edition
        frozen.labels.pinned = labels
        try:
            for array in frozen.arrays:
                frozen.columns[array].map_stored_chunks()
            return function(frozen, *arguments)
        finally:
            frozen.release()

    @lazy_property
    def jump_detector(self) -> JumpDetector:
        return JumpDetector(self.roles)

    # The members of `Steps`, which documents them

    @lazy_property
    def roles(self) -> Roles:
        return Roles(self.fields, self.semantics)

    @property
    def buffer_path(self) -> str:
        return self.cursor.locks.directory.path

    @lazy_property
    def _ambiguities(self) -> AmbiguityChecker:
        return AmbiguityChecker(self.roles)

    def require_episodes(self) -> int:
        checker = self._ambiguities
        if self.bounds()[1] >= checker.next_check:
            try:
                checker.require_episodes(self)
            except StaleRead:
                if self.cursor.stale or self.is_retired:
                    raise
                # A writer is evicting the steps faster than they can be checked.
                self.with_frozen_bounds(checker.require_episodes)
        return checker.next_check

    @property
    def revision(self) -> int:
        return self.timeline * MAX_ID + self.cursor.known_revision

    @lazy_property
    def links(self) -> core.Links:
        return core.Links(self.columns[self.known_layout.links], self.columns[self.known_layout.forward])

    @lazy_property
    def priorities(self) -> core.Priorities:
        alpha = self.require_priorities()
        if self.known_layout.priorities is None:
            raise StaleRead
        tree = core.Priorities(self.columns[self.known_layout.priorities], alpha)
        is_remote = self.cursor.locks.directory.is_remote
        return cast("core.Priorities", _LockedPriorities(tree)) if is_remote else tree

    def require_priorities(self) -> float:
        """Return the task's alpha, or raise if it has no priorities."""
        if self.alpha is None:
            raise ArgumentError(f"task {self.name!r} has no priorities; call task.prioritize() first")
        return self.alpha

    def undiscarded(self) -> StepSet | None:
        if self.cursor.has_no_discards:
            return None
        if not (self.retention or self.erased):
            version = self.cursor.labels_version  # It is read first, so that no later discard is missed.
            if not discards_in(self.labels.now()).true_count:
                self.cursor.raise_if_changed()  # The discards may be gone because their steps are erased.
                self.cursor.no_discards_at = version
                return None
        return self._undiscarded.members(self)

    def displaced(self, ids: Ids) -> Mask:
        if self.retention is None or not ids.size:
            return np.zeros(ids.shape, bool)
        return self._undiscarded.members(self).displaced(self.links.first_ids(ids))

    def without_erased(self, ids: Ids) -> Ids:
        """Return the ids with -1 for the erased steps, which a write skips as it does evicted ones."""
        return np.where(self.erased.contains(ids), -1, ids) if self.erased else ids

    def gatherer(self, paths: tuple[Path, ...]) -> Gatherer:
        return self.values.gatherer(paths)

    def frames(self, path: Path) -> Frames | None:
        return cast("Frames | None", self.values.kinds[path].shared_frames(self.columns))

    def read(self, path: Path, start: int, stop: int, out: Array | None = None) -> Array:
        return self.values.read(path, start, stop, out)

    def read_into(self, outs: Mapping[Path, Array], start: int, stop: int) -> None:
        self.values.read_into(outs, start, stop)

    def update_sequence(self) -> int:
        return self.values.mutable.journal.sequence() if self.values.mutable else 0

    def which_valid(self, rule: WindowRule | None, slots: Ids, first: int, last: int) -> Mask | None:
        if core.first_outside(slots, first, last) is None:
            return None if rule is None else _window_checker(rule).which_valid(self.links, slots)
        inside = (slots >= first) & (slots < last)
        if rule is None:
            return inside
        return _window_checker(rule).which_valid(self.links, np.where(inside, slots, -1))

    def draw_valid(
        self, rule: WindowRule, random: Any, first: int, last: int, count: int, patience: int, rarest: int
    ) -> Ids:
        return _window_checker(rule).draw(self.links, random, first, last, count, patience, rarest)

    def window_ends(self, rule: WindowRule, start: int, stop: int) -> Ids:
        return _window_checker(rule).window_ends(self.links, start, stop)

    def returns(
        self, ids: Ids, n: int, gamma: float, rewards: Sequence[Path]
    ) -> tuple[Ids, list[Array], Array]:
        columns, terminals = self._columns_for_returns
        first = core.n_step_returns(self.links, ids, n, gamma, columns[rewards[0]], terminals)
        if first is None:
            raise StaleRead
        last_ids, sums, discounts = first[0], [first[1]], first[2]
        for path in rewards[1:]:
            other = core.n_step_returns(self.links, ids, n, gamma, columns[path], None)
            if other is None or (other[0] != last_ids).any():
                raise StaleRead
            sums.append(other[1])
        if terminals is None and "terminals" in self.roles.names:
            discounts[self.terminated(last_ids)] = 0
        return last_ids, sums, discounts

    @lazy_property
    def _columns_for_returns(self) -> tuple[dict[Path, core.Column], core.Column | None]:
        """The column of each field, and the column of the terminals if the kernel can read those by itself.

        It can if the terminals are one field, and any element that is set makes the step terminal.
        """
        columns = {path: self.columns[stored.array] for path, stored in self.known_layout.stored.items()}
        terminals = self.roles.flags.get(("terminals",))
        if terminals is None or self.roles.is_done or self.semantics.ends == "all":
            return columns, None
        return columns, columns[terminals]

    # The rows as they are stored, for the engine

    def blocks(self, start: int, stop: int, step_bytes: int | None = None) -> Iterator[tuple[int, int]]:
        """Split a range of ids into blocks (first, last) whose values take little memory.

        `step_bytes` is the memory that the caller needs for each step, apart from values of variable length.
        By default it is that of all fields and the index.
        """
        if step_bytes is None:
            step_bytes = INDEX_ROW_BYTES + sum(field.row_bytes for field in self.fields.values())
        for first, last in blocks(start, stop, step_bytes):
            longest = self.values.max_value_bytes(self.values.variable_length, first, last)
            yield from blocks(first, last, step_bytes + longest)

    def take_as_stored(self, path: Path, ids: Ids) -> Array:
        """Like `take`, but do not decode a field that stores encoded values, such as images."""
        kind = self.values.kinds[path]
        if not kind.stores_encoded:
            return self.take(path, ids)
        self.gatherer(()).gather(ids, [])  # Gathering no fields only checks the ids.
        return kind.take_encoded(self.columns, ids)

    def link_rows(self, start: int, stop: int) -> LinkRows:
        """Read the index rows of a range of steps. Each links its step to earlier ones."""
        return LinkRows(start, self.columns[self.known_layout.links].read(start, stop))

    def forward_words(self, start: int, stop: int) -> Words:
        """Read the forward words of a range of steps. Each leads to the next step of its stream."""
        return self.columns[self.known_layout.forward].read(start, stop)

    def forward_words_at(self, ids: Ids) -> Words:
        return self.columns.take(self.known_layout.forward, ids)

    def checksums_at(self, ids: Ids) -> Words:
        return LinkRows(0, self.columns.take(self.known_layout.links, ids)).checksums

    def ends_episode(self, ids: Ids) -> Mask:
        """Return whether each stored step ends its episode, by a flag or by `end_episode`."""
        return LinkRows(0, self.columns.take(self.known_layout.links, ids)).ends(self.forward_words_at(ids))

    def amends(self, start: int, stop: int) -> Words:
        """Return what must be added to each step's digest, because fields were dropped or added later."""
        array = self.known_layout.amends
        return np.zeros(stop - start, np.uint32) if array is None else self.columns[array].read(start, stop)

    def scores(self, start: int, stop: int) -> Array:
        """Read the scores of a range of steps, in a task that has a `keep`."""
        assert self.known_layout.scores is not None
        return self.columns[self.known_layout.scores].read(start, stop)

    def identities(self, ids: Ids, first_ids: Ids) -> Ids:
        """Return the identity of each stored step's episode, which begins at `first_ids`."""
        if self.layout is None or self.layout.identities is None or not len(ids):
            return first_ids
        # Look at the episode's first step if it is stored. A writer may have continued a copied episode, and
        # the steps that it added store no identity.
        ids = np.where(first_ids >= self.bounds()[0], first_ids, ids)
        identities, fingerprints = self.columns.take(self.layout.identities, ids).T
        return np.where(fingerprints != 0, identities, first_ids)  # Only a copied step has a fingerprint.

    def check(self, start: int, stop: int) -> Mask:
        """Read a range of steps, and return whether each matches its checksum or is erased."""
        is_erased = self.erased.mask(start, stop)
        if is_erased.all():
            return is_erased
        digests = np.zeros(stop - start, np.uint32)
        readable = self.values.add_stored_digests(digests, start, stop)
        return self.matches(start, digests) & readable | is_erased

    def matches(self, start: int, digests: Words) -> Mask:
        """Return whether each step from `start` on matches its checksum, given the digest of its fields."""
        stop = start + len(digests)
        before = min(start, 1)  # A step's checksum is chained to that of the step before it.
        links = self.link_rows(start - before, stop)
        digests = digests + self.amends(start, stop)
        if self.known_layout.identities is not None:
            rows = self.columns[self.known_layout.identities].read(start, stop)
            of_identities = np.zeros_like(digests)
            core.add_digests(of_identities, rows, 1)
            of_identities[(rows[:, 0] | rows[:, 1]) == 0] = 0  # A row of zeros adds nothing.
            digests += of_identities
        if self.known_layout.scores is not None:
            core.add_digests(digests, self.scores(start, stop), self.known_layout.scores.factor)
        previous = int(links.checksums[0]) if before else 0
        return core.intact_rows(start, previous, links.words[before:], digests)

    def release_evicted(self) -> None:
        """Unmap the chunks behind the stored range. A deleted file takes up space until nobody maps it."""
        if start := self.bounds()[0]:
            for array in self.arrays:
                self.columns[array].release(array.first_needed_row(start))

    def release(self) -> None:
        """Unmap all chunks. They are mapped again when they are read."""
        for array in self.arrays:
            self.columns[array].release(MAX_ID)

    def retire(self) -> None:
        """Unmap all chunks, and mark the log as one that no later call will use."""
        self.is_retired = True
        self.release()


class _LockedPriorities:
    """Lets only one thread at a time into the sum tree of a remote buffer.

    The tree relies on holding the GIL, but a download in the middle of a call releases it.
    """

    def __init__(self, tree: core.Priorities) -> None:
        self._tree = tree
        self._lock = threading.RLock()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            with self._lock:
                return getattr(self._tree, name)(*arguments)

        return call


@contextmanager
def announce_change(cursor: core.Cursor) -> Iterator[None]:
    """Hold off the appends of all processes, and have every handle read the record again afterwards."""
    cursor.begin_change()
    try:
        yield
    finally:
        cursor.end_change()


def edition_of(record: TaskRecord, cursor: core.Cursor) -> int:
    """Return a number that differs between two logs of a task if its chunks may have been replaced between.

    Neither a map nor what an encoder remembers of stored steps may outlast an edition.
    """
    return 0 if record.features.isdisjoint(REPLACING_CHUNKS) else cursor.known_revision


def private_log(
    locks: core.LockFile, record: TaskRecord, start: int, stop: int, erased: ErasedSteps | None = None
) -> TaskLog:
    """Return a read-only log whose stored range is the given one, and which no writer moves."""
    cursor = core.Cursor(locks, name=None, writable=False)
    cursor.reset(start, stop, record.capacity or UNBOUNDED, record.largest_mass)
    cursor.known_revision = cursor.revision
    return TaskLog(record, cursor, writable=False, erased=erased)


@lru_cache(maxsize=256)
def _window_checker(rule: WindowRule) -> core.WindowChecker:
    return core.WindowChecker(
        rule.length, rule.before, rule.after, rule.stride, rule.cross, _EPISODE_RULES[rule.episode]
    )
