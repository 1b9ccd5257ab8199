"""Opens or creates a buffer's directory, and reads and replaces the documents in it.

One file in the directory holds *reserved space*, so that a commit is possible even on a full disk. Evicted
chunks are deleted only after a commit, so without the reserve a full disk could never be freed.
"""

import dataclasses
import os
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from errno import EDQUOT, EEXIST, ENOENT, ENOSPC, EROFS

from mmreplay._engine.live.locks import LOCK_FILE, Locks
from mmreplay._fields.registry import KINDS
from mmreplay._files import staging
from mmreplay._format.catalog import FORMAT_VERSION, Catalog
from mmreplay._format.checkpoint import CHECKPOINT_ID
from mmreplay._format.documents import MAX_DOCUMENT_BYTES, array_document, parsing
from mmreplay._format.erasure import ErasedSteps
from mmreplay._format.names import CHECKPOINT, CHECKPOINTS, RUNTIME, TIMELINE, ZARR_JSON
from mmreplay._format.record import TaskRecord, record_name
from mmreplay._kernel import core
from mmreplay._util import system
from mmreplay._util.retries import attempts
from mmreplay.errors import (
    DamagedError,
    ExistsError,
    FormatError,
    NotFoundError,
    ReadOnlyError,
    StorageError,
    UnknownTaskError,
)

# A directory that holds only these may become a buffer. An interrupted creation leaves the runtime folder,
# and a mount point has `lost+found`.
_HARMLESS_NAMES = {RUNTIME, "lost+found"}
_DOCUMENTS_AT_ONCE = 256  # How many documents `replace` stages and syncs together.
SECOND_NS = 10**9
LONGEST_LEAD_S = 60  # How far ahead of the clock a modification time may lie.
# This makes a folder an empty array to Zarr, which then ignores the other files in it.
RUNTIME_DOCUMENT = array_document(["none"], [0], "uint8", 1)

_RESERVE_FILE = f"{RUNTIME}/ballast"
_RESERVE_BYTES = 2 << 20  # XFS wants some hundred kilobytes free before it creates a file.
# The reserve is spent one slice at a time, since another program may take whatever is freed.
_SLICE_BYTES = 64 << 10


class BufferDirectory:
    """An open buffer directory, with its locks. Elsewhere a variable of this class is called `root`.

    Files are reached through a descriptor of the directory, so it may be renamed while it is open. Any thread
    may read. A caller that writes must hold the metadata lock.
    """

    directory: core.Directory
    is_frozen = True  # Whether its steps can never change, as those of a checkpoint or a backup cannot.

    def __init__(self, path: str, mode: str) -> None:
        self.path = path
        self.writable = mode != "r"
        # The `BufferStore` that uses this directory puts a function here that unmaps all chunks.
        self.unmap_chunks: Callable[[], None] = lambda: None
        self._cached_catalog: tuple[bytes, Catalog] | None = None  # (its document, the catalog)
        # Until the lock file is held, a restore may put another directory in this one's place.
        for _ in attempts():
            if self._open(mode):
                return
            self.close()
        raise StorageError(f"{path} leads to another directory each time that it is opened")

    def _open(self, mode: str) -> bool:
        """Open the directory and its lock file. Return whether `path` still leads to that directory."""
        path = self.path
        if mode in ("a", "x"):
            staging.make_directories(path)
        if not os.path.isdir(path):
            if os.path.lexists(path):
                raise FormatError(f"{path} is a file, and a buffer is a directory; use another path")
            raise self._not_found()
        self.directory = core.Directory(path)
        self._check_content(mode)
        self.is_frozen = is_checkpoint(self.directory)
        if self.writable and self.is_frozen:
            raise ReadOnlyError(
                EROFS,
                f'{path} is a checkpoint, which shares files with its buffer. Open it in mode "r", `rewind` '
                "the buffer to it, or `restore` a copy of it",
            )
        if self.writable:
            self.make_directory(RUNTIME)
        self.locks = Locks(self.directory, self.writable)
        return system.is_at(self.directory, path)

    def _not_found(self) -> NotFoundError:
        return NotFoundError(ENOENT, f'there is no buffer at {self.path}; mode "a" would create one')

    def _check_content(self, mode: str) -> bool:
        """Return whether the directory holds a buffer. Raise if `mode` forbids using it as it is."""
        # List before reading: a process that is creating the buffer writes the catalog before any task.
        others = set(self.directory.names(".")) - _HARMLESS_NAMES
        if self.directory.read(ZARR_JSON, MAX_DOCUMENT_BYTES) is not None:
            self.catalog()
            if mode == "x":
                raise ExistsError(EEXIST, f'there is a buffer at {self.path} already; mode "a" resumes it')
            return True
        if others and self.directory.has(LOCK_FILE, 0):  # This is a buffer that has lost its catalog.
            raise self.directory.failure(ENOENT, ZARR_JSON)
        if {"manifests", "objects"} <= set(others):
            raise FormatError(
                f"{self.path} holds backups or a publication, and is not an mmreplay buffer; restore it, or "
                f'open file://{os.path.abspath(self.path)} in mode "r"'
            )
        if others:
            raise FormatError(
                f"{self.path} is not an mmreplay buffer, and holds other files (such as {min(others)!r}); "
                "use a new or empty directory"
            )
        if mode in ("r", "r+"):
            raise self._not_found()
        return False

    def prepare(self, mode: str) -> None:
        """Finish opening for writing: create the buffer if it is new, and any missing runtime file."""
        if self.directory.read(f"{RUNTIME}/{ZARR_JSON}", MAX_DOCUMENT_BYTES) is None:
            self.replace({f"{RUNTIME}/{ZARR_JSON}": RUNTIME_DOCUMENT})
            self.directory.sync([LOCK_FILE, "."])
        if not self._check_content(mode):
            self.replace({ZARR_JSON: Catalog().encode()})
        self.fill_reserve()

    def location(self) -> str:
        """Return the directory's present path. After a rename, `path` may lead to another buffer."""
        if system.is_at(self.directory, self.path):
            return self.path
        moved = system.path_of(self.directory)
        if moved and system.is_at(self.directory, moved):
            return moved
        raise NotFoundError(ENOENT, f"the buffer that was opened at {self.path} is no longer there")

    def run_upkeep(self) -> None:
        """Do periodic upkeep. The background thread calls this about once a second; subclasses use it."""

    def close(self) -> None:
        self.locks.file.close()
        self.directory.close()

    # Reading

    def read(self, name: str) -> bytes:
        """Return the content of a document that must exist."""
        content = self.directory.read(name, MAX_DOCUMENT_BYTES)
        if content is None:
            raise self.directory.failure(ENOENT, name)
        return content

    def catalog(self) -> Catalog:
        """Read the catalog. For as long as its bytes are the same, the same object is returned."""
        content = self.read(ZARR_JSON)
        cached = self._cached_catalog
        if cached is None or cached[0] != content:
            self._cached_catalog = cached = content, Catalog.decode(content, self.path)
        return cached[1]

    def timeline(self) -> int:
        """Return a number that rises with each rewind, from the moment at which the rewind counts as done."""
        rewinding = self.catalog().rewinding
        return rewinding.timeline if rewinding else read_timeline(self.directory)

    def checkpoint_ids(self) -> list[str]:
        """Return the ids of the checkpoints in the buffer's directory, oldest first."""
        try:
            return sorted(filter(CHECKPOINT_ID.fullmatch, self.directory.names(CHECKPOINTS)))
        except DamagedError:  # The kernel raises this for a missing folder.
            return []

    def checkpoint_path(self, checkpoint_id: str) -> str:
        return os.path.join(self.location(), CHECKPOINTS, checkpoint_id)

    def task_id(self, name: str, expected_id: int | None = None) -> int:
        """Return a task's id, or raise `UnknownTaskError`.

        With `expected_id`, a later task of the same name counts as missing.
        """
        task_ids = self.catalog().task_ids
        if expected_id is not None and task_ids.get(name) != expected_id:
            raise UnknownTaskError(f"task {name!r} was dropped from {self.path}; ask the buffer for it anew")
        if name not in task_ids:
            listed = ", ".join(map(repr, list(task_ids)[:10])) + (", ..." if len(task_ids) > 10 else "")
            raise UnknownTaskError(f"{self.path} has no task {name!r}; its tasks are: {listed or 'none'}")
        return task_ids[name]

    def record(self, name: str, task_id: int) -> TaskRecord:
        """Read a task's record, and check that it belongs to that task of this buffer."""
        path = os.path.join(self.path, record_name(name))
        try:
            record = TaskRecord.decode(self.read(record_name(name)), path, KINDS)
            if (record.buffer_uid, record.name, record.id) != (self.catalog().uid, name, task_id):
                raise DamagedError(f"{path} belongs to another task or buffer; restore it from a copy")
        except DamagedError:
            self.task_id(name, task_id)  # It raises another error if the task was only dropped meanwhile.
            raise
        return record

    def disk_bytes(self, name: str = ".") -> int:
        with self.system_calls():
            return system.disk_bytes_in(self.directory, name)

    # Writing

    def replace(self, documents: Mapping[str, bytes], *, urgent: bool = False, later: bool = True) -> None:
        """Replace or create each of these files atomically and durably.

        If the disk is full, an `urgent` replacement may spend the reserved space. That is meant for commits,
        and for changes that free space. With `later`, each file's modification time is put in a later second
        than the old file's, so that copying tools notice the change.
        """
        names = list(documents)
        for offset in range(0, len(names), _DOCUMENTS_AT_ONCE):
            group = {name: documents[name] for name in names[offset : offset + _DOCUMENTS_AT_ONCE]}
            try:
                self._replace(group, later)
            except StorageError as error:
                if not (urgent and is_disk_full(error)):
                    raise
                self._replace_on_full_disk(group, later)

    def next_mtime_ns(self, name: str) -> int:
        """Return a modification time in a later second than both the present and that file's time.

        Copying tools tell by a file's time that it has changed, and rsync compares whole seconds. A store
        through a memory map does not reliably move the time, and a chunk's size never changes. So a commit
        gives its files a second that they have not had before.

        If commits come more often than once a second, those times would run ever further ahead of the clock.
        Their lead stops at `LONGEST_LEAD_S`. From then on, only a chunk that has become full is sure to get
        a new time.
        """
        now_s, fraction_ns = divmod(int(time.time_ns()), SECOND_NS)
        try:
            last_s = system.stat_in(self.directory, name).st_mtime_ns // SECOND_NS
        except OSError:
            last_s = now_s
        return min(max(now_s, last_s) + 1, now_s + LONGEST_LEAD_S) * SECOND_NS + fraction_ns

    def add_to_catalog(self, catalog: Catalog, record: TaskRecord) -> None:
        """Store the catalog with one more task, and cache it so that it need not be parsed again."""
        catalog = catalog.with_task(record.name, record.id)
        content = catalog.encode()
        self.replace({ZARR_JSON: content})
        self._cached_catalog = content, catalog

    def upgrade_format_for(self, record: TaskRecord) -> Catalog:
        """Increase the format version if a record about to be written needs that. Return the catalog."""
        if record.features and self.catalog().format < FORMAT_VERSION:
            self.replace({ZARR_JSON: dataclasses.replace(self.catalog(), format=FORMAT_VERSION).encode()})
        return self.catalog()

    def _replace(self, documents: Mapping[str, bytes], later: bool) -> None:
        """Write the files under other names, sync them, rename them, and sync their directories."""
        staged = [f"{RUNTIME}/staged-{number}" for number in range(len(documents))]
        try:
            self.directory.write(staged, list(documents.values()))
            if later:
                self.directory.set_times(staged, [self.next_mtime_ns(name) for name in documents])
            self.directory.sync(staged)
            self.directory.rename(staged, list(documents))
        except StorageError:
            self.directory.remove(staged)
            raise
        self.directory.sync(sorted({os.path.dirname(name) or "." for name in documents}))

    def _replace_on_full_disk(self, documents: Mapping[str, bytes], later: bool) -> None:
        """Replace the files, and free a slice of the reserved space whenever the disk is full.

        They are replaced one at a time, since each replacement frees the room that the next one needs.
        """
        for name, content in documents.items():
            while True:
                try:
                    self._replace({name: content}, later)
                    break
                except StorageError as error:
                    if not (is_disk_full(error) and self._spend_reserve()):
                        raise
        self.fill_reserve()

    def make_directory(self, name: str) -> None:
        with self.system_calls(), suppress(FileExistsError):
            system.mkdir_in(self.directory, name)

    def remove_tree(self, name: str) -> None:
        with self.system_calls(), suppress(FileNotFoundError):
            system.rmtree_in(self.directory, name)

    def system_calls(self) -> AbstractContextManager[None]:
        """Return a context that turns the errors of `os` functions into `StorageError`s."""
        return staging.system_calls(self.path)

    # The reserved space

    def fill_reserve(self) -> None:
        """Reserve the full amount, or as much of it as there is room for."""
        if self.directory.has(_RESERVE_FILE, _RESERVE_BYTES) and self._reserved_bytes() == _RESERVE_BYTES:
            return
        with suppress(StorageError):
            for offset in range(self._reserved_bytes(), _RESERVE_BYTES, _SLICE_BYTES):
                self.directory.allocate(_RESERVE_FILE, offset + _SLICE_BYTES, offset, is_blank=True)

    def _spend_reserve(self) -> bool:
        """Free one slice of the reserve. Return False if there was none left."""
        held_bytes = self._reserved_bytes()
        if held_bytes > _SLICE_BYTES:
            self.directory.allocate(_RESERVE_FILE, held_bytes - _SLICE_BYTES)
        else:
            self.directory.remove([_RESERVE_FILE])
        return held_bytes > 0

    def _reserved_bytes(self) -> int:
        """Return how much is reserved, in whole slices.

        The file's blocks are counted, since a failed allocation or a sparse copy leaves a size with no space
        behind it.
        """
        try:
            status = system.stat_in(self.directory, _RESERVE_FILE)
        except OSError:
            return 0
        return min(status.st_blocks * 512, status.st_size, _RESERVE_BYTES) // _SLICE_BYTES * _SLICE_BYTES


def is_checkpoint(directory: core.Directory) -> bool:
    """Return whether a directory is a checkpoint. Release 2 restores one with runtime files, as a buffer."""
    return system.exists_in(directory, CHECKPOINT) and not system.exists_in(directory, RUNTIME)


def read_timeline(directory: core.Directory) -> int:
    """Return the number of the timeline whose files the directory has. It is 0 until the first rewind."""
    content = directory.read(TIMELINE, MAX_DOCUMENT_BYTES) or b""
    return int(content) if content.isdigit() and len(content) < 10 else 0


def read_erased(directory: core.Directory, record: TaskRecord) -> ErasedSteps:
    """Read the list of erased steps that a record names. Raise `DamagedError` if it is missing or altered."""
    if record.layout is None or record.layout.erasure is None:
        return ErasedSteps()
    erasure = record.layout.erasure
    name = record.erased_list_name
    content = directory.read(name, erasure.size_bytes)
    if content is None:
        raise directory.failure(ENOENT, name)
    with parsing(os.path.join(directory.path, name)):
        return erasure.parse(content, record.stop)


def is_disk_full(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and error.errno in (ENOSPC, EDQUOT)
