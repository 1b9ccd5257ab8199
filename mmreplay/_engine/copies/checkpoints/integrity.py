"""Finding the damage in a checkpoint.

A rewind cannot afford to read every step. So a checkpoint has *stamps*: the modification time of each chunk
that will not change, and for `forward` and `priorities`, which no step's checksum covers, also a CRC. Before
a rewind, the chunks whose times have changed are read, and so are the newest steps, whose chunks the buffer
has gone on appending to. Damage that leaves a file's time as it was is found only by `verify`.

Stamps are local, and an undo has none.
"""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from errno import EISDIR, ENOENT, ENOTDIR
from functools import cache
from typing import NamedTuple

from mmreplay._engine.copies.checkpoints.folder import read_record, require_present
from mmreplay._engine.copies.checkpoints.user_files import size_and_crc
from mmreplay._engine.live.buffer_directory import BufferDirectory
from mmreplay._engine.live.log import TaskLog, private_log
from mmreplay._engine.live.task_files import has_chunk
from mmreplay._format.arrays import ArraySpec
from mmreplay._format.checkpoint import USER_FILES, CheckpointRecord, is_undo, record_name
from mmreplay._format.documents import MAX_DOCUMENT_BYTES, parsing, seal, unseal
from mmreplay._format.names import CHECKPOINT, ZARR_JSON, escape
from mmreplay._format.record import TaskRecord
from mmreplay._format.record import record_name as task_record_name
from mmreplay._kernel import core
from mmreplay._util import system
from mmreplay._util.arrays import Mask, true_runs
from mmreplay.errors import DamagedError, Error, StorageError

STAMPS = f"{CHECKPOINT}/stamps.json"
_NEWEST_BYTES = 16 << 20  # About so much of the newest steps is read before a rewind, in all tasks together.
_ALTERED = "missing or altered"

Stamps = dict[str, tuple[int, int | None]]
"""For each chunk by its name: its modification time in nanoseconds, and its CRC-32C or None."""
_IsSuspect = Callable[[TaskRecord, ArraySpec, int], bool]


class Flaw(NamedTuple):
    """One finding in a checkpoint. `task` is empty if the file belongs to none.

    It has an `errno` if the system has failed to read the file, which may well be intact.
    """

    task: str
    problem: str
    file: str
    steps: range = range(0)
    errno: int | None = None


def _flaw_for(error: Exception, flaw: Flaw) -> Flaw:
    """Return the flaw that an error in reading a file stands for. It is the given one, if that is damage."""
    code = error.errno if isinstance(error, OSError) and not isinstance(error, DamagedError) else None
    if code is None or code in (ENOENT, ENOTDIR, EISDIR):
        return flaw
    return flaw._replace(problem=f"unreadable ({os.strerror(code)})", errno=code)


# Stamps


def write_stamps(path: str, records: list[TaskRecord], base: Stamps) -> None:
    """Stamp the staged checkpoint at `path`. A chunk that it shares with the base keeps its stamp."""
    directory = core.Directory(path)
    stamps: Stamps = {}
    for record in records:
        for array in record.arrays:
            for chunk in array.needed_chunks(record.start, record.stop):
                name = array.chunk_name(chunk)
                if array.mutable or (chunk + 1) * array.chunk_rows <= record.stop:
                    status = system.stat_in(directory, name)
                    if status.st_nlink > 1 and name in base and base[name][0] == status.st_mtime_ns:
                        stamps[name] = base[name]
                    else:
                        has_crc = array.mutable and array not in record.mutable_arrays
                        stamps[name] = status.st_mtime_ns, _crc(directory, array, chunk) if has_crc else None
    directory.write([STAMPS], [json.dumps(seal({"chunks": stamps})).encode()])


def read_stamps(directory: core.Directory) -> Stamps:
    content = directory.read(STAMPS, 16 * MAX_DOCUMENT_BYTES)
    with parsing(os.path.join(directory.path, STAMPS)):
        chunks = unseal(json.loads(content or b""), ("chunks",))["chunks"]
        return {name: (time_ns, crc) for name, (time_ns, crc) in chunks.items()}


def is_unaltered(directory: core.Directory, stamps: Stamps, name: str) -> bool:
    """Return whether a chunk has a stamp, and still has that time."""
    with suppress(OSError):
        return name in stamps and system.stat_in(directory, name).st_mtime_ns == stamps[name][0]
    return False


def _crc(directory: core.Directory, array: ArraySpec, chunk: int) -> int:
    return core.crc32c(directory.read(array.chunk_name(chunk), array.chunk_bytes) or b"")


# Checks


def require_intact(path: str, record: CheckpointRecord) -> None:
    """Make the quick check of the checkpoint at `path`, and raise `DamagedError` for the first flaw."""
    _raise_first(path, record, _flaws(path, record, checked=None, is_quick=True))


def require_files_intact(path: str, record: CheckpointRecord) -> None:
    """Check only the user's files."""
    _raise_first(path, record, _flaws_in_user_files(path, record))


def _raise_first(path: str, record: CheckpointRecord, flaws: Iterator[Flaw]) -> None:
    try:
        flaw = next(flaws, None)
    except Error:
        require_present(path)
        raise
    if flaw is not None:
        require_present(path)
        task, problem, file, _, errno = flaw
        if errno is not None:
            raise StorageError(
                errno,
                f"{os.strerror(errno)}: {os.path.join(path, file)}. Nothing was changed, and checkpoint "
                f"{record.id} may be intact",
            )
        where = f" in task {task!r}" if task else ""
        raise DamagedError(
            f"checkpoint {record.id} is damaged{where}: {problem}: {os.path.join(path, file)}. Nothing was "
            "changed; rewind to another checkpoint by its id"
        )


def find_all_flaws(path: str, checkpoint_id: str, checked: BufferDirectory | None) -> list[Flaw]:
    """Read a whole checkpoint. The chunks that it shares with the intact buffer `checked` are skipped."""
    try:
        record = read_record(path, checkpoint_id)
    except Error as error:
        return [_flaw_for(error, Flaw("", _ALTERED, record_name(checkpoint_id)))]
    return list(_flaws(path, record, checked, is_quick=False))


def _flaws_in_user_files(path: str, record: CheckpointRecord) -> Iterator[Flaw]:
    for name, content in record.files.contents.items():
        flaw = Flaw("", _ALTERED, f"{USER_FILES}/{name}")
        try:
            if size_and_crc(os.path.join(path, USER_FILES, name)) != content:
                yield flaw
        except OSError as error:
            yield _flaw_for(error, flaw)


def _flaws(
    path: str, record: CheckpointRecord, checked: BufferDirectory | None, is_quick: bool
) -> Iterator[Flaw]:
    yield from _flaws_in_user_files(path, record)
    try:
        root = BufferDirectory(path, "r")
    except Error as error:
        yield _flaw_for(error, Flaw("", _ALTERED, ZARR_JSON))
        return
    with closing(root):
        try:
            stamps = {} if is_undo(record.id) else read_stamps(root.directory)
        except StorageError as error:
            stamps = {}
            yield _flaw_for(error, Flaw("", _ALTERED, STAMPS))

        @cache  # Decoding a record for each chunk would take longer than all the rest.
        def start_in_checked(name: str, task_id: int) -> int:
            assert checked is not None
            return checked.record(name, task_id).start

        def is_suspect(task: TaskRecord, array: ArraySpec, chunk: int) -> bool:
            name = array.chunk_name(chunk)
            if is_quick:
                return name in stamps and not is_unaltered(root.directory, stamps, name)
            # The chunk was checked if the buffer has the very same file, and has evicted none of its rows.
            with suppress(OSError, Error):
                if checked and system.is_same_file_in(checked.directory, root.directory, name):
                    return start_in_checked(task.name, task.id) > max(chunk * array.chunk_rows, task.start)
            return True

        task_ids = root.catalog().task_ids
        for name, task_id in task_ids.items():
            try:
                task = root.record(name, task_id)
            except StorageError as error:
                yield _flaw_for(error, Flaw(name, _ALTERED, task_record_name(name)))
            else:
                yield from _flaws_in_task(root, task, stamps, is_suspect, _NEWEST_BYTES // len(task_ids))


def _flaws_in_task(
    root: BufferDirectory, task: TaskRecord, stamps: Stamps, is_suspect: _IsSuspect, newest_bytes: int
) -> Iterator[Flaw]:
    """Check a task's metadata, the sizes of its chunks, its newest steps, and the suspect chunks."""
    start, stop = task.start, task.stop
    try:
        log = private_log(root.locks.file, task, start, stop)
    except StorageError as error:
        yield _flaw_for(error, Flaw(task.name, _ALTERED, task.erased_list_name))
        return
    for reader in log.metadata_in_use():
        try:
            reader.now()
        except StorageError as error:
            yield _flaw_for(error, Flaw(task.name, _ALTERED, reader.file_name))
    if task.layout is None or start == stop:
        return
    # The ranges of steps to check, for the immutable and the mutable fields.
    newest = max(stop - newest_bytes // task.layout.row_bytes - 1, start)
    immutable = [(newest, stop)]
    mutable = []
    is_whole = True
    for array in task.arrays:
        for chunk in array.needed_chunks(start, stop):
            name = array.chunk_name(chunk)
            first = max(chunk * array.chunk_rows, start)
            last = min((chunk + 1) * array.chunk_rows + array.rows_kept_behind, stop)
            crc = stamps.get(name, (0, None))[1]
            if not has_chunk(root.directory, array, chunk):
                is_whole = False
                yield Flaw(task.name, "missing or of the wrong size", name, range(first, last))
            elif not is_suspect(task, array, chunk):
                continue
            elif array in task.mutable_arrays:
                mutable.append((first, last))
            elif not array.mutable:
                immutable.append((first, last))
            elif crc is not None and crc != _crc(root.directory, array, chunk):
                yield Flaw(task.name, _ALTERED, name, range(first, last))
    if is_whole:
        yield from _altered_steps(log, log.check, immutable, "checksum mismatch")
        if log.values.mutable:
            yield from _altered_steps(
                log, log.values.mutable.check, mutable, "mutable values do not match their checksum"
            )
    log.release()


def _altered_steps(
    log: TaskLog, check: Callable[[int, int], Mask], ranges: list[tuple[int, int]], problem: str
) -> Iterator[Flaw]:
    """Check each step in those ranges once. A flaw names the whole task's folder."""
    folder = escape(log.name)
    position = 0
    for start, stop in sorted(ranges):
        for first, last in log.blocks(max(start, position), stop):
            try:
                runs = true_runs(~check(first, last), first)
            except StorageError as error:
                yield _flaw_for(error, Flaw(log.name, problem, folder, range(first, last)))
            else:
                yield from (Flaw(log.name, problem, folder, range(*run)) for run in runs)
        position = max(position, stop)
