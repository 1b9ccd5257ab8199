"""Reads a task's metadata (labels, consumer offsets, updated attrs) without taking a lock.

Each kind of metadata has a journal. A writer appends a change to it under the metadata lock, and counts the
change in the live cursor. A reader sees the count, and reads on from where it was, so it pays only for what
has changed. Once a journal has doubled in size, it is replaced by one that holds only the present state, and
readers read that from its start.

The live cursor has two counters for each kind, `journals` and `entries`. The first is odd while the journal
is being synced or replaced, and stays odd if that fails. The second rises with each entry.

Release 2 had no journals. Its *legacy* files are a document with the state, and a file of later entries.
"""

import io
import os
from collections.abc import Callable
from errno import ENOENT
from functools import partial
from typing import Any, BinaryIO, Generic, NamedTuple, TypeVar

from mmreplay._files.staging import system_calls
from mmreplay._format import task_metadata
from mmreplay._format.documents import MAX_DOCUMENT_BYTES, parsing
from mmreplay._format.features import METADATA_JOURNALS
from mmreplay._format.record import TaskRecord
from mmreplay._format.task_metadata import HEADER_BYTES, METADATA_KINDS, JournalHeader, MetadataKind
from mmreplay._kernel import core
from mmreplay._util import system
from mmreplay._util.arguments import MAX_COUNT
from mmreplay._util.retries import StaleRead, attempts
from mmreplay.errors import StorageError

_S = TypeVar("_S")
_T = TypeVar("_T")

# How many times `read_along_with` tries to find a moment at which no entry is being appended.
_TRIES_FOR_NO_CHANGE = 4


class MetadataSnapshot(NamedTuple, Generic[_S]):
    """One kind of metadata at one moment, and how far its journal has been read. It is immutable."""

    state: dict[str, _S]
    header: JournalHeader | None = None  # It is None if there is no file.
    offset: int = 0  # Where the last whole entry ends.
    size: int = 0  # The file's size. It exceeds `offset` if a crash or a full disk has left part of an entry.
    counters: tuple[int, int] = (0, 0)  # The live cursor's counters from just before it was read.
    is_legacy: bool = False  # Whether it is from legacy files. The sizes then describe the file of entries.

    @property
    def uid(self) -> bytes | None:
        """The journal's random id, which changes when the journal is replaced."""
        return None if self.header is None else self.header.uid


class MetadataReader(Generic[_S]):
    """Reads one kind of metadata. Threads may share it, since it only ever swaps immutable snapshots."""

    def __init__(
        self, kind: MetadataKind[_S], directory: core.Directory, record: TaskRecord, cursor: core.Cursor
    ) -> None:
        self.kind, self.record = kind, record
        self._directory, self._cursor = directory, cursor
        self.last: MetadataSnapshot[_S] | None = None  # The snapshot that was read most recently.
        self.pinned: dict[str, _S] | None = None  # A frozen log has this state, whatever the files say.

    @property
    def has_journals(self) -> bool:
        """Whether the task stores its metadata in journals, and not in the legacy files of release 2."""
        return METADATA_JOURNALS in self.record.features

    @property
    def file_name(self) -> str:
        name_of = task_metadata.journal_name if self.has_journals else task_metadata.legacy_document_name
        return name_of(self.record.name, self.kind)

    def now(self) -> dict[str, _S]:
        """Return the present state, which the caller must not change."""
        return self.snapshot().state if self.pinned is None else self.pinned

    def read_along_with(self, look: Callable[[], _T]) -> tuple[_T, dict[str, _S]]:
        """Call `look`, which reads the stored range, and return (its result, the state of the same moment).

        A state that was simply read afterwards could be far newer, and a new journal leaves out the metadata
        of evicted steps. If every attempt meets a change, the state may include some later entries, but it
        never lacks an earlier one.
        """
        if self.pinned is not None:
            return look(), self.pinned
        after = self.snapshot()
        for tries, _ in enumerate(attempts(), 1):
            before = after
            result = look()
            after = self.snapshot()
            is_unchanged = before.counters == after.counters
            if before.uid == after.uid and (is_unchanged or tries >= _TRIES_FOR_NO_CHANGE):
                return result, after.state
        raise StaleRead

    def snapshot(self, reread: bool = False) -> MetadataSnapshot[_S]:
        """Return the present snapshot. The files are read only if a counter in the live cursor has moved.

        With `reread` they are read in any case, since a writer may have died between appending an entry and
        counting it.
        """
        counters = self._cursor.metadata_counters(self.kind.number)
        last = self.last
        if last is not None and last.is_legacy and self.has_journals:
            last = None
        if last is not None and last.counters == counters and not reread:
            return last
        if self.kind.name not in self.record.features and counters == (0, 0):
            return MetadataSnapshot({})
        # The record may be out of date, so look for a journal even if it says that there is none.
        snapshot = None if self.has_journals else self._read_legacy_files()
        snapshot = snapshot or self._read_journal(last)
        if self._cursor.abandoned_from is not None:
            raise StaleRead  # A rewind has moved the files, or put those of another timeline in their place.
        if snapshot is None and self.kind.name in self.record.features:
            raise self._directory.failure(ENOENT, self.file_name)
        self.last = snapshot = (snapshot or MetadataSnapshot({}))._replace(counters=counters)
        return snapshot

    def _read_journal(self, last: MetadataSnapshot[_S] | None) -> MetadataSnapshot[_S] | None:
        """Read on from `last`, or from the start if the journal was replaced. Return None if it is absent."""
        name = task_metadata.journal_name(self.record.name, self.kind)
        with system_calls(self._directory.path):
            file = self._open(name)
            if file is None:
                return None
            with file, parsing(os.path.join(self._directory.path, name)):
                header = _read_header(file)
                if last is None or last.is_legacy or last.header is None or last.header.uid != header.uid:
                    last = MetadataSnapshot({}, header, HEADER_BYTES)
                snapshot = self._read_new_entries(last._replace(header=header), file)
                # The entries that the file was written with (`base`) must be whole, and so must the committed
                # ones. But in a copy of a running buffer, the file may end before all committed entries.
                if snapshot.offset < header.base or snapshot.offset < min(header.committed, snapshot.size):
                    raise ValueError(f"it has no whole entry at byte {snapshot.offset}")
                return snapshot

    def _read_legacy_files(self) -> MetadataSnapshot[_S] | None:
        """Read release 2's document and the entries that followed it. Return None if there is no document."""
        name = task_metadata.legacy_document_name(self.record.name, self.kind)
        for _ in attempts():
            replacements = self._cursor.metadata_counters(self.kind.number)[0]
            content = self._directory.read(name, MAX_DOCUMENT_BYTES)
            if content is None:
                return None
            with system_calls(self._directory.path), parsing(os.path.join(self._directory.path, name)):
                entry, uid, offset = task_metadata.decode_legacy_document(content)
                state = self.kind.apply_entries({}, [entry])
                snapshot = MetadataSnapshot(state, JournalHeader(uid, 0, offset), offset, is_legacy=True)
                if file := self._open(task_metadata.legacy_entries_name(self.record.id, self.kind, uid)):
                    with file:
                        snapshot = self._read_new_entries(snapshot, file)
            if replacements == self._cursor.metadata_counters(self.kind.number)[0]:
                return snapshot
        raise StorageError(
            f"the {self.kind.name} of task {self.record.name!r} change faster than they can be read"
        )

    def _open(self, name: str) -> BinaryIO | None:
        """Open a file for reading, or return None if it does not exist."""
        if self._directory.is_remote:
            content = self._directory.read(name, MAX_COUNT)
            return None if content is None else io.BytesIO(content)
        try:
            return open(name, "rb", buffering=0, opener=partial(system.open_in, self._directory))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def _read_new_entries(self, snapshot: MetadataSnapshot[_S], file: BinaryIO) -> MetadataSnapshot[_S]:
        """Return the snapshot with all whole entries after its offset applied."""
        start = file.seek(min(snapshot.offset, file.seek(0, os.SEEK_END)))
        content = file.read()
        entries, size = task_metadata.decode_entries(content)
        state = self.kind.apply_entries(snapshot.state, entries) if entries else snapshot.state
        return snapshot._replace(state=state, offset=snapshot.offset + size, size=start + len(content))


def _read_header(file: BinaryIO) -> JournalHeader:
    """Read a journal's header. A commit may be overwriting it, so raise only if it stays wrong."""
    content = file.read(HEADER_BYTES)
    while True:
        try:
            return JournalHeader.decode(content)
        except ValueError:
            file.seek(0)
            earlier, content = content, file.read(HEADER_BYTES)
            if content == earlier:
                raise


def metadata_readers_of(directory: core.Directory, record: TaskRecord) -> list[MetadataReader[Any]]:
    """Return a reader for each kind that the record lists. They ignore the task's live cursor."""
    cursor = core.Cursor(core.LockFile(directory, name=None, writable=False), name=None, writable=False)
    kinds = [kind for kind in METADATA_KINDS if kind.name in record.features]
    return [MetadataReader(kind, directory, record, cursor) for kind in kinds]
