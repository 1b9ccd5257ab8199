"""Carrying the user's files between the client's disk and shard 0's, in calls of a limited size."""

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from mmreplay._engine.copies.checkpoints.user_files import size_and_crc
from mmreplay._files import staging
from mmreplay._format.checkpoint import USER_FILES, UserFiles

_CALL_BYTES = 8 << 20


class FileSpan(NamedTuple):
    """A run of bytes in one of the user's files."""

    name: str
    offset: int
    size_bytes: int


def spans_by_call(files: UserFiles) -> Iterator[list[FileSpan]]:
    """Cut the files into spans, and yield those of each call. An empty file has one empty span."""
    spans: list[FileSpan] = []
    total_bytes = 0
    for name, (file_bytes, _) in files.contents.items():
        for offset in range(0, max(file_bytes, 1), _CALL_BYTES):
            spans.append(FileSpan(name, offset, min(file_bytes - offset, _CALL_BYTES)))
            total_bytes += spans[-1].size_bytes
            if total_bytes >= _CALL_BYTES:
                yield spans
                spans, total_bytes = [], 0
    if spans:
        yield spans


def read_spans(path: str, spans: list[FileSpan]) -> list[bytes]:
    """Read from the files of the checkpoint at `path`."""
    contents = []
    with staging.system_calls(path):
        for name, offset, size_bytes in spans:
            with open(os.path.join(path, USER_FILES, name), "rb") as file:
                file.seek(offset)
                contents.append(file.read(size_bytes))
    return contents


def write_spans(path: str, spans: list[FileSpan], contents: list[bytes]) -> None:
    """Write to the files in the folder `path`, which is laid out like a checkpoint."""
    with staging.system_calls(path):
        for (name, offset, _), content in zip(spans, contents, strict=True):
            target = os.path.join(path, USER_FILES, name)
            os.makedirs(os.path.dirname(target), exist_ok=True)
            with open(target, "r+b" if os.path.exists(target) else "wb") as file:
                file.seek(offset)
                file.write(content)


def finish_files(path: str, files: UserFiles) -> bool:
    """Create the empty folders, and return whether all files have arrived unaltered."""
    with staging.system_calls(path):
        for name in files.folders:
            os.makedirs(os.path.join(path, USER_FILES, name), exist_ok=True)
        with suppress(FileNotFoundError):
            return all(
                size_and_crc(os.path.join(path, USER_FILES, name)) == content
                for name, content in files.contents.items()
            )
    return False
