"""The names of a buffer's own files, and of the directories of its tasks and fields."""

import re
from typing import Any

from mmreplay.errors import ArgumentError, ArgumentTypeError

RUNTIME = "_runtime"  # The directory of what is disposable: locks, live cursors and staged files.
INDEX = "_index"  # The group in a task for the arrays that are not fields.
ZARR_JSON = "zarr.json"
SPARE_RECORD = f"{INDEX}/links/record.json"  # It lies inside an array, where Zarr ignores it.
# `escape` gives no name that begins with a dot, so these two can never be a task's.
CHECKPOINTS = ".checkpoints"  # The directory of a buffer's checkpoints.
CHECKPOINT = ".checkpoint"  # The directory in a checkpoint for what is not part of the buffer.
TIMELINE = f"{RUNTIME}/timeline"  # The file that counts the rewinds, for the processes that live through one.
PURGED = f"{RUNTIME}/purged"  # Each purge changes this file, for the checkpoints that are being taken.

STAGED_SUFFIX = ".new"  # This ends the name of a chunk's new file, until a rewrite has renamed that.

MAX_NAME_BYTES = 255

# This matches the characters that a file system, a URL, a glob or a Zarr reader would take for something
# else. Zarr reserves a leading "__" and names made of dots, and its stores strip a path of white space.
# TensorStore reserves the ending ".__lock".
_SPECIAL = re.compile(r'[\x00-\x1f\x7f/\\%:*?"<>|\ud800-\udfff]|\A(?:[.\s]|_(?=_))|[.\s]\Z|\.(?=__lock\Z)')


def escape(name: Any) -> str:
    """Return the directory name for a task or field. `urllib.parse.unquote` reverses it.

    Refuse a name that is not text, or is empty or too long.
    """
    if not isinstance(name, str):
        raise ArgumentTypeError(f"a name must be text, not {name!r}")
    if not name:
        raise ArgumentError("a name must not be empty")
    if name.lower() in (RUNTIME, INDEX, ZARR_JSON, "lost+found"):
        return _percent_encode(name[0]) + name[1:]
    escaped = _SPECIAL.sub(lambda match: _percent_encode(match[0]), name)
    if len(escaped.encode()) > MAX_NAME_BYTES:
        raise ArgumentError(
            f"the name {name[:40]!r}... takes {len(escaped.encode())} bytes on disk, over the limit of "
            f"{MAX_NAME_BYTES}; choose a shorter one"
        )
    return escaped


def _percent_encode(text: str) -> str:
    return "".join(f"%{byte:02X}" for byte in text.encode(errors="surrogatepass"))


def cursor_name(task_id: int) -> str:
    """Return the name of the file that holds a task's live cursor."""
    return f"{RUNTIME}/cursor-{task_id}"
