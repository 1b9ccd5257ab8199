"""Small helpers for reading and writing files that other libraries use."""

import io
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from errno import ENOENT
from typing import IO

from mmreplay._files import staging
from mmreplay._util.urls import redact_message
from mmreplay.errors import Error, FormatError, NotFoundError

Location = str | os.PathLike[str]
HEAD_BYTES = 520  # This much of a file's beginning is enough to tell its type.
_PIECE_BYTES = 16 << 20
_HDF5_MAGIC = b"\x89HDF\r\n"


def is_hdf5(head: bytes) -> bool:
    """Return whether a file that begins with `head` is HDF5. The signature may be at byte 0 or 512."""
    return head.startswith(_HDF5_MAGIC) or head[512:].startswith(_HDF5_MAGIC)


def read_up_to(file: IO[bytes], size_bytes: int) -> bytes:
    """Read up to a size that the file itself claims. Memory is only allocated as the bytes arrive."""
    if size_bytes <= _PIECE_BYTES:
        return file.read(size_bytes)
    content = io.BytesIO()
    while piece := file.read(min(_PIECE_BYTES, size_bytes - content.tell())):
        content.write(piece)
    return content.getvalue()


@contextmanager
def reading_as(location: Location, kind: str) -> Iterator[None]:
    """Turn whatever a library raises into a `FormatError`, which says that the file is unreadable as `kind`.

    A missing file gives a `NotFoundError` instead, and our own errors pass unchanged.
    """
    try:
        yield
    except Error:
        raise
    except FileNotFoundError as error:
        missing = redact_message(str(error.filename or location))
        raise NotFoundError(ENOENT, f"there is no file {missing}") from error
    except Exception as error:
        reason = redact_message(str(error)) or type(error).__name__
        raise FormatError(f"{location} cannot be read as {kind}; is it cut short? ({reason:.200})") from error


@contextmanager
def replacing_file(location: Location) -> Iterator[str]:
    """Yield a temporary path to write to. The file replaces `location` once it is whole and on the disk."""
    path = os.path.realpath(os.path.expanduser(location))
    with staging.stage(os.path.dirname(path)) as staged:
        yield staged
        staging.sync_tree(staged)
        with suppress(FileNotFoundError):
            shutil.copymode(path, staged)
        staging.replace_file(staged, path)
