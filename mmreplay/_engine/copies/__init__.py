"""Snapshots and backups, and restoring from them; and copies of steps, which `steps.py` explains.

Under the metadata lock, a snapshot commits and hard-links every needed chunk into a hidden folder, so that
none can be evicted. It then lets go, and replaces the links to mutable and last chunks by copies of their
rows below `stop`. The folder is synced and renamed. It is locked while in use, and the next one in the same
place sweeps away those of dead processes.

A backup reads such a folder. A piece's size is a sixteenth to a thirty-second of its offset in the array, so
that pieces are few, and the last one, which is sent again when it has grown, is a small share. Digests of
linked chunks are remembered by inode, size and time.

A restore builds the new buffer beside the old, takes all the host locks, and swaps the two in one call.
Whoever was waiting to open it notices that the path leads elsewhere, and starts again.
"""
