"""Reading a task's notes, at a cost that follows what has changed. It takes no lock.

A change is appended to its kind's journal under the metadata lock, and counted in the live cursor. Readers
see the count, and read on from where they were. Once a journal has doubled, it is replaced by one that has
only the state, and readers read that from its start. A consumer's name is a byte lock.

The live cursor has two counters for each kind. The second rises with each entry. The first is odd while the
journal is being synced or replaced, and stays odd if that fails.
"""

import io
import os
from collections.abc import Callable
from errno import ENOENT
from functools import partial
from typing import Any, BinaryIO, Generic, NamedTuple, TypeVar

from mmreplay._files.staging import system_calls
from mmreplay._format import metadata_files
from mmreplay._format.documents import MAX_DOCUMENT_BYTES, parsing
from mmreplay._format.features import METADATA_JOURNALS
from mmreplay._format.metadata_files import HEADER_BYTES, JournalHeader, decode_entries
from mmreplay._format.record import TaskRecord
from mmreplay._format.task_metadata import METADATA_KINDS, MetadataKind
from mmreplay._kernel import core
from mmreplay._util import system
from mmreplay._util.arguments import MAX_COUNT
from mmreplay._util.retries import StaleRead, attempts
from mmreplay.errors import StorageError

_S = TypeVar("_S")
_T = TypeVar("_T")

_TRIES_FOR_A_LULL = 4


class MetadataSnapshot(NamedTuple, Generic[_S]):
    state: dict[str, _S]
    header: JournalHeader | None = None  # None if there is no file.
    offset: int = 0  # Where the whole entries end.
    size: int = 0  # Of the file, which is more if a death or a full disk has left part of an entry.
    counters: tuple[int, int] = (0, 0)
    is_old: bool = False  # Whether it is stored as by release 2. The sizes are then of the later entries.

    @property
    def uid(self) -> bytes | None:
        """It changes when the journal is replaced."""
        return None if self.header is None else self.header.uid


class MetadataReader(Generic[_S]):
    """Of one kind. Safe between threads: each reading is made from an earlier one, and none changes."""

    def __init__(
        self, kind: MetadataKind[_S], directory: core.Directory, record: TaskRecord, cursor: core.Cursor
    ) -> None:
        self.kind, self.record = kind, record
        self._directory, self._cursor = directory, cursor
        self.last: MetadataSnapshot[_S] | None = None
        self.pinned: dict[str, _S] | None = None  # The state that goes with a frozen cursor.

    @property
    def has_journals(self) -> bool:
        return METADATA_JOURNALS in self.record.features

    @property
    def file_name(self) -> str:
        name_of = metadata_files.journal_name if self.has_journals else metadata_files.legacy_document_name
        return name_of(self.record.name, self.kind)

    def now(self) -> dict[str, _S]:
        return self.reading().state if self.pinned is None else self.pinned

    def read_along_with(self, look: Callable[[], _T]) -> tuple[_T, dict[str, _S]]:
        """Return what `look` finds of the stored range, and the state of the same moment.

        A state that is merely read afterwards may be far newer, and a new journal leaves out what has been
        evicted. If every attempt meets a change, it may have some later entries, but it never lacks one.
        """
        if self.pinned is not None:
            return look(), self.pinned
        after = self.reading()
        for made, _ in enumerate(attempts(), 1):
            before, found, after = after, look(), self.reading()
            if before.uid == after.uid and (before.counters == after.counters or made >= _TRIES_FOR_A_LULL):
                return found, after.state
        raise StaleRead

    def reading(self, look: bool = False) -> MetadataSnapshot[_S]:
        """With `look`, the journal is read even if no counter has moved: a writer may have died too soon."""
        counters, last = self._cursor.metadata_counters(self.kind.number), self.last
        if last is not None and last.is_old and self.has_journals:
            last = None
        if last is not None and last.counters == counters and not look:
            return last
        if self.kind.name not in self.record.features and counters == (0, 0):
            return MetadataSnapshot({})
        # The record may be older than the files.
        found = None if self.has_journals else self._from_old_files()
        found = found or self._from_journal(last)
        if found is None and self.kind.name in self.record.features:
            raise self._directory.failure(ENOENT, self.file_name)
        self.last = found = (found or MetadataSnapshot({}))._replace(counters=counters)
        return found

    def _from_journal(self, last: MetadataSnapshot[_S] | None) -> MetadataSnapshot[_S] | None:
        name = metadata_files.journal_name(self.record.name, self.kind)
        with system_calls(self._directory.path):
            file = self._opened(name)
            if file is None:
                return None
            with file, parsing(os.path.join(self._directory.path, name)):
                header = _header_of(file)
                if last is None or last.is_old or last.header is None or last.header.uid != header.uid:
                    last = MetadataSnapshot({}, header, HEADER_BYTES)
                found = self._continued(last._replace(header=header), file)
                # A copy of a running buffer may end at an earlier entry than its header says.
                if found.offset < header.base or found.offset < min(header.committed, found.size):
                    raise ValueError(f"it has no whole entry at byte {found.offset}")
                return found

    def _from_old_files(self) -> MetadataSnapshot[_S] | None:
        name = metadata_files.legacy_document_name(self.record.name, self.kind)
        for _ in attempts():
            replacements = self._cursor.metadata_counters(self.kind.number)[0]
            content = self._directory.read(name, MAX_DOCUMENT_BYTES)
            if content is None:
                return None
            with system_calls(self._directory.path), parsing(os.path.join(self._directory.path, name)):
                entry, uid, offset = metadata_files.decode_legacy_document(content)
                found = MetadataSnapshot(
                    self.kind.apply_entries({}, [entry]), JournalHeader(uid, 0, offset), offset, is_old=True
                )
                file = self._opened(metadata_files.legacy_entries_name(self.record.id, self.kind, uid))
                if file is not None:
                    with file:
                        found = self._continued(found, file)
            if replacements == self._cursor.metadata_counters(self.kind.number)[0]:
                return found
        raise StorageError(
            f"the {self.kind.name} of task {self.record.name!r} change faster than they can be read"
        )

    def _opened(self, name: str) -> BinaryIO | None:
        if self._directory.is_remote:
            content = self._directory.read(name, MAX_COUNT)
            return None if content is None else io.BytesIO(content)
        try:
            return open(name, "rb", buffering=0, opener=partial(system.open_in, self._directory))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def _continued(self, reading: MetadataSnapshot[_S], file: BinaryIO) -> MetadataSnapshot[_S]:
        start = file.seek(min(reading.offset, file.seek(0, os.SEEK_END)))
        content = file.read()
        entries, size = decode_entries(content)
        state = self.kind.apply_entries(reading.state, entries) if entries else reading.state
        return reading._replace(state=state, offset=reading.offset + size, size=start + len(content))


def _header_of(file: BinaryIO) -> JournalHeader:
    """A commit may be overwriting it, so it is damaged only if it reads the same again."""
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
    """Those that the record lists, to be read from the files whatever the live cursor says."""
    cursor = core.Cursor(core.LockFile(directory, None, False), None, False)
    return [
        MetadataReader(kind, directory, record, cursor)
        for kind in METADATA_KINDS
        if kind.name in record.features
    ]
