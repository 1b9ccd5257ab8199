"""Saving the user's files in a checkpoint. They are copied and checksummed, and never parsed."""

import os
import shutil
import zlib
from collections.abc import Callable, Mapping
from errno import ENOENT
from typing import Any, BinaryIO, cast

from mmreplay._files import staging
from mmreplay._format.checkpoint import USER_FILES, UserFiles, is_relative_name
from mmreplay._format.names import MAX_NAME_BYTES
from mmreplay.errors import ArgumentError, ArgumentTypeError, NotFoundError

MAX_FILES = 100_000
MAX_DEPTH = 64
_BLOCK_BYTES = 4 << 20

FileSource = bytes | bytearray | memoryview | str | os.PathLike[str] | Callable[[BinaryIO], Any]
"""A file's content, the path of a file or folder to copy, or a function that writes to an open file."""


def checked_files(files: Any) -> dict[str, FileSource]:
    """Check the argument `files` of `checkpoint`, and return it with absolute paths."""
    if files is None:
        return {}
    if not isinstance(files, Mapping):
        raise ArgumentTypeError(f'files must be a dict, such as {{"model.pt": content}}, not {files!r:.60}')
    for name in files:
        _require_safe_name(name)
    for name in files:
        parts = name.split("/")
        for folder in ("/".join(parts[:depth]) for depth in range(1, len(parts))):
            if folder in files:
                raise ArgumentError(f"the file {name!r} would lie inside {folder!r}; give it another name")
    return {name: _checked_source(name, source) for name, source in files.items()}


def _require_safe_name(name: Any) -> None:
    if not isinstance(name, str):
        raise ArgumentTypeError(f"a file's name must be text, not {name!r:.60}")
    if not is_relative_name(name) or "\\" in name or not name.isprintable():
        raise ArgumentError(
            f'a file\'s name must be printable and stay inside its folder, as "policy/model.pt" does, '
            f"not {name!r:.60}"
        )
    parts = name.encode().split(b"/")
    if len(parts) > MAX_DEPTH or max(map(len, parts)) > MAX_NAME_BYTES:
        raise ArgumentError(
            f"a file's name may have {MAX_DEPTH} parts of {MAX_NAME_BYTES} bytes each, not {name!r:.60}"
        )


def _checked_source(name: str, source: Any) -> FileSource:
    if isinstance(source, (str, os.PathLike)):
        path = os.path.realpath(os.path.expanduser(source)) if source and "\0" not in str(source) else ""
        if not os.path.exists(path):
            raise NotFoundError(
                ENOENT, f"files[{name!r}] is the path {source!r:.200}, where nothing is; pass text as bytes"
            )
        return path
    if isinstance(source, (bytes, bytearray, memoryview)) or callable(source):
        return cast("FileSource", source)
    raise ArgumentTypeError(
        f"files[{name!r}] must be bytes, a path, or a function that writes to an open file, such as "
        f"lambda f: torch.save(state, f), not {source!r:.60}"
    )


def save_files(files: Mapping[str, FileSource], path: str) -> UserFiles:
    """Write what `checked_files` has returned into the staged checkpoint at `path`, and describe it."""
    saved = UserFiles(names=list(files))
    folder = os.path.join(path, USER_FILES)
    os.makedirs(folder)
    for name, source in files.items():
        target = os.path.join(folder, name)
        os.makedirs(os.path.dirname(target), exist_ok=True)
        if isinstance(source, (str, os.PathLike)):
            _copy(os.fspath(source), folder, name, saved)
            continue
        with open(target, "x+b") as file:
            if callable(source):
                _write_by_function(name, source, file)
            else:
                file.write(source)
        _describe(folder, name, saved)
    return saved


def _write_by_function(name: str, write: Callable[[BinaryIO], Any], file: BinaryIO) -> None:
    result = write(file)
    if (
        isinstance(result, (bytes, str))
        and result
        and not os.path.getsize(file.name)
        and not (file.closed or file.tell())
    ):
        raise ArgumentError(
            f"files[{name!r}] returned its content; it must write that to the file that it is given"
        )


def _copy(source: str, folder: str, name: str, saved: UserFiles) -> None:
    """Copy a file or a folder. Symbolic links are followed, so that the copy stands by itself."""
    target = os.path.join(folder, name)
    if os.path.isfile(source):
        shutil.copyfile(source, target)
        _describe(folder, name, saved)
    elif not os.path.isdir(source):
        raise ArgumentError(f"{source} is neither a file nor a folder, so a checkpoint cannot hold it")
    elif staging.is_within(os.path.realpath(folder), os.path.realpath(source)):
        raise ArgumentError(f"{source} holds the buffer itself; name the files in it, or move the buffer out")
    elif name.count("/") >= MAX_DEPTH or len(saved.folders) >= MAX_FILES:
        raise ArgumentError(
            f"a checkpoint holds up to {MAX_FILES} folders, {MAX_DEPTH} deep, and {source} is past that"
        )
    else:
        os.mkdir(target)
        saved.folders.append(name)
        for entry in sorted(os.listdir(source)):
            _copy(os.path.join(source, entry), folder, f"{name}/{entry}", saved)


def _describe(folder: str, name: str, saved: UserFiles) -> None:
    if len(saved.contents) >= MAX_FILES:
        raise ArgumentError(f"a checkpoint holds up to {MAX_FILES} files; put them into an archive")
    saved.contents[name] = size_and_crc(os.path.join(folder, name))


def size_and_crc(file: str) -> tuple[int, int]:
    """Read a file, and return its size and its CRC-32."""
    size_bytes = crc = 0
    with open(file, "rb") as opened:
        while block := opened.read(_BLOCK_BYTES):
            size_bytes, crc = size_bytes + len(block), zlib.crc32(block, crc)
    return size_bytes, crc
