"""A task's log as one handle sees it: its live cursor and its columns. To sampling, it is the `Steps`."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeVar, cast

import numpy as np

from mmreplay._engine.live.appender import appender_for
from mmreplay._engine.live.jump_detector import JumpDetector
from mmreplay._engine.live.metadata_reader import MetadataReader
from mmreplay._engine.live.selector import Selector
from mmreplay._fields.columns import Columns
from mmreplay._fields.values import FieldValues
from mmreplay._format.layout import Layout
from mmreplay._format.links import INDEX_ROW_BYTES, MAX_ID, LinkRows, Words
from mmreplay._format.record import SOURCES_ATTR, SPLICING_ATTR, UNBOUNDED, TaskRecord
from mmreplay._format.task_metadata import ATTRS, CONSUMERS, LABELS
from mmreplay._kernel import core
from mmreplay._sampling.ambiguities import AmbiguityChecker
from mmreplay._sampling.steps import Frames, Gatherer, Steps, StepSet, WindowRule
from mmreplay._schema.labels import DISCARDED
from mmreplay._schema.roles import Roles
from mmreplay._util.arrays import Array, Ids, Mask, blocks
from mmreplay._util.classes import lazy_property
from mmreplay._util.retries import StaleRead
from mmreplay._util.trees import Path
from mmreplay.errors import ArgumentError

_T = TypeVar("_T")

_EPISODES = {"any": 0, "settled": core.EPISODE_SETTLED, "complete": core.EPISODE_COMPLETE}


class TaskLog(Steps):
    """Valid while `cursor.stale` is false; the store then has a newer one. Safe between threads."""

    def __init__(self, record: TaskRecord, cursor: core.Cursor, writable: bool) -> None:
        self._record = record
        self.name = record.name
        self.id = record.id
        self.attrs = _without(record.attrs, SPLICING_ATTR)
        self.layout = layout = record.layout
        self.alpha, self.meaning = record.alpha, record.meaning
        self.buffer_uid = record.buffer_uid
        self.cursor = cursor
        self.bounds = cursor.bounds
        self.fields = layout.fields if layout else {}
        self.arrays = layout.arrays if layout else ()
        self.columns = Columns(cursor, self.arrays)
        self.values = FieldValues(layout, self.columns, self.id)
        self.mutable_paths = tuple(layout.mutable_fields if layout else ())
        self.appender = None
        if writable and layout:
            self.appender = appender_for(
                self.id, layout, self.roles, self.successions, self.columns, bool(self.values.encoded)
            )
        self.everything = self.gatherer(tuple(self.fields))
        self.cache = {}
        # For a reader that could not trust the live cursor: what its file held at the time.
        self.distrusted_cursor: tuple[bytes | None] | None = None
        self.has_deleted_evicted = self.is_retired = False
        self.labels = MetadataReader(LABELS, cursor.locks.directory, record, cursor)
        self.consumers = MetadataReader(CONSUMERS, cursor.locks.directory, record, cursor)
        self.updated_attrs = MetadataReader(ATTRS, cursor.locks.directory, record, cursor)
        self.notes: list[MetadataReader[Any]] = [self.labels, self.consumers, self.updated_attrs]
        self.discards_kept = 0  # Of episodes that began long ago, by the last scan for such.
        self.selector = Selector(())

    @property
    def defined(self) -> Layout:
        """The layout of a task that is known to have steps."""
        if self.layout is None:
            raise StaleRead
        return self.layout

    @property
    def capacity(self) -> int | None:
        capacity = self.cursor.capacity
        return None if capacity >= UNBOUNDED else capacity

    def current_attrs(self) -> dict[str, Any]:
        return (
            self.attrs
            | self.updated_attrs.now()
            | ({SOURCES_ATTR: self.attrs[SOURCES_ATTR]} if SOURCES_ATTR in self.attrs else {})
        )

    def metadata_in_use(self) -> list[MetadataReader[Any]]:
        return [notes for notes in self.notes if notes.kind.name in notes.record.features]

    def adopt_record(self, record: TaskRecord) -> None:
        """Of a later record with the same fields."""
        self.attrs = _without(record.attrs, SPLICING_ATTR)
        self._record = self.labels.record = self.consumers.record = self.updated_attrs.record = record

    def with_frozen_bounds(self, function: Callable[..., _T], *arguments: Any) -> _T:
        """`function(log, *arguments)` on the present steps and labels, whatever is evicted meanwhile."""
        cursor, labels = self.labels.read_along_with(self.cursor.freeze)
        frozen = TaskLog(self._record, cursor, False)
        frozen.is_retired, frozen.labels.pinned = True, labels
        try:
            for array in frozen.arrays:
                frozen.columns[array].map_stored_chunks()
            return function(frozen, *arguments)
        finally:
            frozen.release()

    @lazy_property
    def successions(self) -> JumpDetector:
        return JumpDetector(self.roles)

    # As `Steps`

    @lazy_property
    def roles(self) -> Roles:
        return Roles(self.fields, self.meaning)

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
                self.with_frozen_bounds(checker.require_episodes)  # A writer evicts what it looks at.
        return checker.next_check

    @property
    def revision(self) -> int:
        return self.cursor.known_revision

    @lazy_property
    def links(self) -> core.Links:
        return core.Links(self.columns[self.defined.links], self.columns[self.defined.forward])

    @lazy_property
    def priorities(self) -> core.Priorities:
        alpha = self.require_priorities()
        if self.defined.priorities is None:
            raise StaleRead
        tree = core.Priorities(self.columns[self.defined.priorities], alpha)
        return cast("core.Priorities", _OneAtATime(tree)) if self.cursor.locks.directory.is_remote else tree

    def require_priorities(self) -> float:
        """The task's alpha."""
        if self.alpha is None:
            raise ArgumentError(f"task {self.name!r} has no priorities; call task.prioritize() first")
        return self.alpha

    def undiscarded(self) -> StepSet | None:
        if self.cursor.is_whole:
            return None
        version, discarded = self.cursor.labels_version, self.labels.now().get(DISCARDED)
        if discarded is None or not discarded.true_count:
            self.cursor.no_discards_at = version
            return None
        return self.selector.members(self)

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
            return None if rule is None else _compiled(rule).which_valid(self.links, slots)
        inside = (slots >= first) & (slots < last)
        return (
            inside if rule is None else _compiled(rule).which_valid(self.links, np.where(inside, slots, -1))
        )

    def draw_valid(
        self, rule: WindowRule, random: Any, first: int, last: int, count: int, patience: int, rarest: int
    ) -> Ids:
        return _compiled(rule).draw(self.links, random, first, last, count, patience, rarest)

    def window_ends(self, rule: WindowRule, start: int, stop: int) -> Ids:
        return _compiled(rule).window_ends(self.links, start, stop)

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
        """Return each field's own column, and that of the terminals if any set element makes a terminal."""
        columns = {path: self.columns[stored.array] for path, stored in self.defined.stored.items()}
        terminals = self.roles.flags.get(("terminals",))
        if terminals is None or self.roles.is_done or self.meaning.ends == "all":
            return columns, None
        return columns, columns[terminals]

    # The rows as they lie

    def blocks(self, start: int, stop: int, step_bytes: int | None = None) -> Iterator[tuple[int, int]]:
        """The range in pieces whose steps take little memory. `step_bytes` leaves out what varies."""
        if step_bytes is None:
            step_bytes = INDEX_ROW_BYTES + sum(field.row_bytes for field in self.fields.values())
        for first, last in blocks(start, stop, step_bytes):
            yield from blocks(
                first, last, step_bytes + self.values.max_value_bytes(self.values.varied, first, last)
            )

    def take_as_stored(self, path: Path, ids: Ids) -> Array:
        """Like `take`, but with the entries of a field that keeps them."""
        if not (kind := self.values.kinds[path]).stores_encoded:
            return self.take(path, ids)
        self.gatherer(()).gather(ids, [])  # It checks the ids.
        return kind.entries(self.columns, ids)

    def link_rows(self, start: int, stop: int) -> LinkRows:
        return LinkRows(start, self.columns[self.defined.links].read(start, stop))

    def forward_words(self, start: int, stop: int) -> Words:
        return self.columns[self.defined.forward].read(start, stop)

    def forward_words_at(self, ids: Ids) -> Words:
        return self.columns.take(self.defined.forward, ids)

    def amends(self, start: int, stop: int) -> Words:
        """What each row's digest lacks, or has too much, since fields were dropped or added."""
        array = self.defined.amends
        return np.zeros(stop - start, np.uint32) if array is None else self.columns[array].read(start, stop)

    def identities(self, ids: Ids, first_ids: Ids) -> Ids:
        """Return those of the episodes of some stored steps, which have those first ids."""
        if self.layout is None or self.layout.identities is None or not len(ids):
            return first_ids
        # A writer may have continued a copied episode, and its steps have no row of their own.
        ids = np.where(first_ids >= self.bounds()[0], first_ids, ids)
        identities, fingerprints = self.columns.take(self.layout.identities, ids).T
        return np.where(fingerprints != 0, identities, first_ids)

    def check(self, start: int, stop: int) -> Mask:
        """Whether each row matches its checksum."""
        digests = np.zeros(stop - start, np.uint32)
        readable = self.values.add_stored_digests(digests, start, stop)
        return self.matches(start, digests) & readable

    def matches(self, start: int, digests: Words) -> Mask:
        """Whether each row from `start` on matches its checksum, if its fields give that digest."""
        before, stop = min(start, 1), start + len(digests)
        links, digests = self.link_rows(start - before, stop), digests + self.amends(start, stop)
        if self.defined.identities is not None:
            rows = self.columns[self.defined.identities].read(start, stop)
            of_identities = np.zeros_like(digests)
            core.add_digests(of_identities, rows, 1)
            digests += of_identities * ((rows[:, 0] | rows[:, 1]) != 0)
        previous = int(links.checksums[0]) if before else 0
        return core.intact_rows(start, previous, links.words[before:], digests)

    def release_evicted(self) -> None:
        """Unmap what lies behind the stored range; a deleted file takes up space until nobody maps it."""
        if start := self.bounds()[0]:
            for array in self.arrays:
                self.columns[array].release(array.first_needed_row(start))

    def release(self) -> None:
        for array in self.arrays:
            self.columns[array].release(MAX_ID)

    def retire(self) -> None:
        self.is_retired = True
        self.release()


class _OneAtATime:
    """A sum tree counts on holding the GIL, and a download in the middle of a call lets go of that."""

    def __init__(self, tree: core.Priorities) -> None:
        self._tree, self._lock = tree, threading.RLock()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            with self._lock:
                return getattr(self._tree, name)(*arguments)

        return call


def _without(attrs: dict[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in attrs.items() if key != name}


def private_log(locks: core.LockFile, record: TaskRecord, start: int, stop: int) -> TaskLog:
    """A log with a stored range of its own, which no writer moves."""
    cursor = core.Cursor(locks, None, False)
    cursor.reset(start, stop, record.capacity or UNBOUNDED, record.largest_mass)
    cursor.known_revision = cursor.revision
    return TaskLog(record, cursor, False)


@lru_cache(maxsize=256)
def _compiled(rule: WindowRule) -> core.WindowChecker:
    return core.WindowChecker(
        rule.length, rule.before, rule.after, rule.stride, rule.cross, _EPISODES[rule.episode]
    )
