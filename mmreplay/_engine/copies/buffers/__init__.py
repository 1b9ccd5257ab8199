"""Copies of whole buffers: snapshots and backups, and restoring from them.

Every copy begins by *pinning* the buffer (`pinning.py`) in a hidden folder, which then holds it as it stood
at one moment. Immutable chunks are hard-linked there, and mutable ones are copied (`mutable_copy.py`). The
folder is locked while it is in use, and the next one in the same place deletes the folders of dead processes.

A *capture* (`capture.py`) is a pinned buffer in which the chunks that may still grow, or that hold evicted
steps, have been replaced by copies.

The steps that a task has erased are holes in its files, and stay so in every copy (`holes.py`).

A snapshot is a capture that is synced and then renamed.

A backup (`backup.py`) cuts the files of a capture into pieces, and sends those that its repository
(`repository.py`) lacks. It can be opened where it lies, through a local cache (`backup_reader.py`).

A restore (`restore.py`) builds the new buffer beside the old one, locks all handles out, and swaps the two
directories in one call. Whoever was waiting to open the buffer notices that the path now leads elsewhere, and
starts again.
"""
