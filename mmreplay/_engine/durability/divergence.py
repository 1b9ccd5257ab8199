"""Finding the first id that means another step after a rewind than before it.

Usually that is the checkpoint's `stop`. But an undo, or a checkpoint from a future that an earlier rewind has
abandoned, has steps of its own at lower ids too. A late update must not reach those.
"""

import numpy as np

from mmreplay._engine.live.buffer_directory import BufferDirectory
from mmreplay._format.record import TaskRecord
from mmreplay._kernel import core
from mmreplay._util import system
from mmreplay.errors import Error


def first_changed_id(root: BufferDirectory, staged: BufferDirectory, name: str) -> int:
    """Compare the index of the buffer's task with that of the staged one. Return 0 if one is unreadable."""
    try:
        old, new = (each.record(name, each.task_id(name)) for each in (root, staged))
        return _compare(root.directory, old, staged.directory, new)
    except (Error, OSError):
        return 0


def _compare(old_files: core.Directory, old: TaskRecord, new_files: core.Directory, new: TaskRecord) -> int:
    start, stop = max(old.start, new.start), min(old.stop, new.stop)
    if old.layout is None or new.layout is None or old.layout.links != new.layout.links:
        return 0
    links = new.layout.links
    for chunk in links.chunks(start, stop) if start < stop else ():
        name, first = links.chunk_name(chunk), chunk * links.chunk_rows
        if system.is_same_file_in(old_files, new_files, name):
            continue
        contents = [files.read(name, links.chunk_bytes) or b"" for files in (old_files, new_files)]
        if any(len(content) != links.chunk_bytes for content in contents):
            return 0
        old_rows, new_rows = (
            np.frombuffer(each, np.uint8).reshape(links.chunk_rows, -1) for each in contents
        )
        ids = first + np.flatnonzero((old_rows != new_rows).any(axis=1))
        ids = ids[(ids >= start) & (ids < stop)]
        if len(ids):
            # If the first step that both have is different, the evicted ones before it may be too.
            return int(ids[0]) if ids[0] > start else 0
    return stop
