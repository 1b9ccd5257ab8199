"""Getting the files of a backup back."""

import os
import shutil
from contextlib import suppress
from errno import EAGAIN, ENOENT, ENOSPC

from mmreplay._engine.copies.buffers.repository import BackupRepository
from mmreplay._format.manifest import Manifest, Piece
from mmreplay._remote.transfers import run_in_threads
from mmreplay._util.arguments import Progress
from mmreplay.errors import DamagedError, NotFoundError, StorageError


def find(remote: BackupRepository, number: int | None) -> tuple[int, Manifest]:
    """The manifest of that number, or the newest. An older one never stands in for a damaged one."""
    if number is not None:
        with suppress(NotFoundError):
            return number, remote.manifest(number)
    numbers = remote.numbers_to_read()
    if not numbers:
        raise NotFoundError(ENOENT, f"there is no backup or snapshot at {remote.name}")
    if number is not None and number not in numbers:
        raise NotFoundError(ENOENT, f"{remote.name} has no backup {number}; it keeps {numbers[-20:]}")
    return (number := number or numbers[-1]), remote.manifest(number)


def fetch(remote: BackupRepository, number: int, manifest: Manifest, path: str, progress: Progress) -> None:
    """Into a new directory. Each object is checked against its digest."""
    places: dict[Piece, list[tuple[str, int]]] = {}
    done, total_bytes = 0, sum(size for _, pieces in manifest.files.values() for _, size in pieces)
    os.mkdir(path)
    if total_bytes > (free_bytes := shutil.disk_usage(path).free):
        raise StorageError(
            ENOSPC, f"the backup holds {total_bytes} bytes, and the disk has {free_bytes} free"
        )
    for name, (size_bytes, pieces) in manifest.files.items():
        os.makedirs(os.path.dirname(file := os.path.join(path, name)), exist_ok=True)
        with open(file, "xb") as opened:
            opened.truncate(size_bytes)
        offset = 0
        for piece in pieces:
            places.setdefault(piece, []).append((file, offset))
            offset += piece[1]

    def receive(piece: Piece) -> None:
        content = remote.get(piece)
        for file, offset in places[piece]:
            with open(file, "r+b") as opened:
                opened.seek(offset)
                opened.write(content)

    def advance(piece: Piece, _: None) -> None:
        nonlocal done
        progress(done := done + piece[1] * len(places[piece]), total_bytes)

    try:
        run_in_threads(receive, places, advance, remote.threads)
    except DamagedError:
        if number not in remote.numbers_to_read():
            raise StorageError(
                EAGAIN, f"newer backups displaced number {number} meanwhile; try again"
            ) from None
        raise
