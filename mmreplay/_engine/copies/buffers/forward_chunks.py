"""The chunks of the array `forward` in a pinned buffer, which begin as hard links to the buffer's own.

A step's word changes only until the step has a successor. So a chunk in which all have one is *final*, and
stays linked. Any other is replaced by a copy without the words that lead past `stop`. All that such a copy
can have gained since the buffer was pinned is that `end_episode` was called after a stream's last step.
"""

import os
from contextlib import suppress

import numpy as np

from mmreplay._engine.copies.buffers.chunk_files import PinnedChunk, read_rows, replace_by_copy
from mmreplay._engine.copies.buffers.mutable_copy import Base
from mmreplay._format.links import LinkRows, Words, cut_forward_words, forward_distances
from mmreplay._kernel import core
from mmreplay._util import system
from mmreplay.errors import StorageError


def is_final_chunk(path: str, chunk: PinnedChunk, related: core.Directory | None) -> bool:
    """Return whether each step of a full chunk has a durable successor.

    A buffer and its checkpoints share only final chunks. So one that the `related` one has too is not read.
    """
    with suppress(OSError):
        if related and os.path.samestat(
            os.stat(os.path.join(path, chunk.name)), system.stat_in(related, chunk.name)
        ):
            return True
    if chunk.rows < chunk.array.chunk_rows or chunk.first_id < chunk.record.start:
        return False
    distances = forward_distances(_read_words(path, chunk))
    longest = int(distances.max())
    # The limit on the distance bounds what is read below.
    if distances.min() == 0 or longest > chunk.rows or chunk.first_id + chunk.rows + longest > chunk.synced:
        return False
    # An append that failed may have left a word whose step does not link back.
    assert chunk.record.layout is not None
    links = read_rows(path, chunk.record.layout.links, chunk.first_id, chunk.first_id + chunk.rows + longest)
    back = LinkRows(chunk.first_id, links).back_distances
    return np.array_equal(back[np.arange(chunk.rows) + distances], distances)


def cut_chunk(path: str, chunk: PinnedChunk, is_frozen: bool, base: Base | None) -> None:
    """Put a file in the place of a chunk that is not final, in which no word leads past `stop`.

    A file that has the right words already is shared, if it is the base's or the source `is_frozen`.
    """
    file = os.path.join(path, chunk.name)
    words = _read_words(path, chunk)
    content = cut_forward_words(words, chunk.first_id, chunk.record.stop).tobytes()
    if is_frozen and content == words.tobytes():
        return
    if base is not None and base.is_unaltered(chunk.name):
        with suppress(StorageError):  # The base may have been pruned, or the file system may have no links.
            theirs = base.directory.read(chunk.name, chunk.array.chunk_bytes) or b""
            if theirs.startswith(content):
                base.directory.link([chunk.name], [f"{file}.copy"])
                os.rename(f"{file}.copy", file)
                return
    replace_by_copy(file, chunk.array.chunk_bytes, [], content)


def _read_words(path: str, chunk: PinnedChunk) -> Words:
    return read_rows(path, chunk.array, chunk.first_id, chunk.first_id + chunk.rows)
