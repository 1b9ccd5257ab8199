"""`Checkpoint`: what `checkpoint`, `checkpoints` and `rewind` return."""

import atexit
import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from mmreplay._api.upload import Upload
from mmreplay._files import staging
from mmreplay._format.checkpoint import USER_FILES, CheckpointRecord, is_undo
from mmreplay._util import system
from mmreplay._util.arguments import real_number
from mmreplay._util.classes import lazy_property
from mmreplay.errors import ArgumentTypeError


class Checkpoint:
    """One moment of a buffer, with the files that were saved along with it. `Buffer.checkpoint` makes it.

    Two objects are equal if they have the same id.

    Attributes:
        id: Short text that `rewind` takes. Ids sort from oldest to newest.
        taken: When it was taken, as a `datetime` in UTC.
        stop: Each task's `stop` at that moment, by the task's name.
        is_undo: Whether it holds what a rewind has left. An undo has no files, and is never the default.
    """

    def __init__(
        self, record: CheckpointRecord, locate: Callable[[], str], upload: Upload | None = None
    ) -> None:
        """`locate` returns the folder that has the checkpoint's files, and may fetch them first."""
        self._record, self._locate, self._upload = record, locate, upload
        self.id = record.id
        self.taken = datetime.fromtimestamp(record.taken_ns / 1e9, UTC)
        self.stop = {name: stop for name, (_, stop) in record.bounds.items()}
        self.is_undo = is_undo(record.id)

    @lazy_property
    def files(self) -> dict[str, Path]:
        """The path of each file or folder, by the name that it was saved under. Only read them.

        They are checked against their checksums, and last until newer checkpoints displace this one. If it is
        only at a backup, they are fetched into a temporary folder, which lasts until the process exits.
        """
        names = self._record.files.names
        folder = self._locate() if names else ""
        return {name: Path(folder, USER_FILES, name) for name in names}

    def wait(self, timeout: float | None = None) -> None:
        """Wait until a checkpoint that was taken with `wait=False` is at its backup.

        Args:
            timeout: The most seconds to wait. By default there is no limit.

        Raises:
            StorageError: It could not be sent. It is saved locally all the same.
            WaitTimeoutError: The time is up. The sending goes on.
        """
        if self._upload is not None:
            self._upload.wait(None if timeout is None else real_number("timeout", timeout, 0, 1e9))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Checkpoint) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __reduce__(self) -> Any:
        raise ArgumentTypeError("a checkpoint does not pickle; store its id, which rewind takes too")

    def __repr__(self) -> str:
        files = ", ".join(self._record.files.names[:5]) or "no files"
        return f"<mmreplay Checkpoint {self.id}: {sum(self.stop.values()):,} steps added, {files}>"


def record_of(checkpoint: Checkpoint) -> CheckpointRecord:
    return checkpoint._record  # noqa: SLF001


def checked_checkpoint_id(checkpoint: Any) -> str:
    """Return the id that the argument `checkpoint` of `rewind` names."""
    if isinstance(checkpoint, Checkpoint):
        return checkpoint.id
    if not isinstance(checkpoint, str):
        raise ArgumentTypeError(f"checkpoint must be a Checkpoint or its id, not {checkpoint!r:.60}")
    return checkpoint.strip()  # An id that is read from a file may end in a newline.


def path_until_exit() -> str:
    """Return a free path in a temporary folder that is deleted when this process exits."""
    stack, lineage = ExitStack(), system.lineage()
    path = stack.enter_context(staging.stage(os.path.realpath(tempfile.gettempdir())))

    def delete() -> None:
        if lineage == system.lineage():  # A forked child must leave it to its parent.
            stack.close()

    atexit.register(delete)
    return path
