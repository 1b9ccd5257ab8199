"""Copies of whole buffers: snapshots and backups, and restoring from them.

Every copy begins as a *capture* (`snapshot.py`), which is a hidden folder that holds the buffer as it stood
at one moment. Under the metadata lock, the buffer is committed and every needed chunk is hard-linked into the
folder, so that none can be evicted. After the lock is released, the links to chunks that may still change are
replaced by copies. The folder is locked while it is in use, and the next capture in the same place deletes
the folders of dead processes.

A snapshot is a capture that is synced and then renamed.

A backup (`backup.py`) cuts the files of a capture into pieces, and sends those that its repository
(`repository.py`) lacks. It can be opened where it lies, through a local cache (`backup_reader.py`).

A restore (`restore.py`) builds the new buffer beside the old one, locks all handles out, and swaps the two
directories in one call. Whoever was waiting to open the buffer notices that the path now leads elsewhere, and
starts again.
"""
