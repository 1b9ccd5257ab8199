"""Reading a task's notes, at a cost that follows what has changed. It takes no lock.

The live cursor has two counters for each kind. One rises with each entry. The other is odd while a document
is being replaced by one that begins a new journal; after any change of it, all is read anew.

A change is appended to a journal under the metadata lock, and counted in the live cursor; readers see the
count, and read on from where they were. The last stage of a commit folds the journal into its document, so no
durable note names a step that is not. A consumer's name is a byte lock.
"""

import os
from errno import ENOENT
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from mmreplay._base.retries import attempts
from mmreplay._engine.live.staging import system_calls
from mmreplay._format.documents import MAX_DOCUMENT_BYTES, parsing
from mmreplay._format.notes import NOTE_KINDS, NoteKind, Position, unframed
from mmreplay._format.record import Record
from mmreplay._kernel import core
from mmreplay.errors import StorageError

_S = TypeVar("_S")


class Reading(NamedTuple, Generic[_S]):
    state: dict[str, _S]
    counters: tuple[int, int] = (0, 0)
    position: Position | None = None  # After the last entry. None if there is no document.
    folded: int = 0  # The offset up to which the document was known to have the entries.
    document_bytes: int = 0


class Notes(Generic[_S]):
    """Of one kind. Safe between threads: each reading is made from an earlier one, and none changes."""

    def __init__(
        self, kind: NoteKind[_S], directory: core.Directory, record: Record, cursor: core.Cursor
    ) -> None:
        self.kind, self.record = kind, record
        self._directory, self._cursor = directory, cursor
        self.last: Reading[_S] | None = None

    def now(self) -> dict[str, _S]:
        return self.reading().state

    def reading(self, look: bool = False) -> Reading[_S]:
        """With `look`, the journal is read even if no counter has moved: a writer may have died too soon."""
        counters, last = self._cursor.note_counters(self.kind.number), self.last
        if last is not None and last.counters == counters and not look:
            return last
        if self.kind.name not in self.record.features and counters == (0, 0):
            return Reading({})
        for _ in attempts():
            if last is None or last.position is None or last.counters[0] != counters[0] or counters[0] & 1:
                last = self._document()
            last = self._continued(last)._replace(counters=counters)
            counters, began = self._cursor.note_counters(self.kind.number), counters
            if counters[0] == began[0]:
                self.last = last
                return last
        raise StorageError(
            f"the {self.kind.name} of task {self.record.name!r} change faster than they can be read"
        )

    def _document(self) -> Reading[_S]:
        name = self.kind.document_name(self.record.name)
        if (content := self._directory.read(name, MAX_DOCUMENT_BYTES)) is None:
            if self.kind.name in self.record.features:
                raise self._directory.failure(ENOENT, name)
            return Reading({})
        state, position = self.kind.decode(content, os.path.join(self._directory.path, name))
        return Reading(state, position=position, folded=position.offset, document_bytes=len(content))

    def _continued(self, reading: Reading[_S]) -> Reading[_S]:
        if (position := reading.position) is None:
            return reading
        name = self.kind.journal_name(self.record.id, position.journal)
        with system_calls(self._directory.path):
            try:
                with open(name, "rb", opener=partial(open_in, self._directory)) as file:
                    file.seek(min(position.offset, file.seek(0, os.SEEK_END)))
                    content = file.read()
            except FileNotFoundError:
                return reading
        with parsing(os.path.join(self._directory.path, name)):
            entries, size = unframed(content)
            state = self.kind.applied(reading.state, entries) if entries else reading.state
        return reading._replace(state=state, position=position._replace(offset=position.offset + size))


def open_in(directory: core.Directory, name: str, flags: int) -> int:
    """Neither a link nor a FIFO in a file's place does any harm."""
    return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666, dir_fd=directory.fd)


def notes_of(directory: core.Directory, record: Record) -> list[Notes[Any]]:
    """Those that the record lists, to be read from the files whatever the live cursor says."""
    cursor = core.Cursor(core.LockFile(directory, None, False), None, False)
    return [Notes(kind, directory, record, cursor) for kind in NOTE_KINDS if kind.name in record.features]
