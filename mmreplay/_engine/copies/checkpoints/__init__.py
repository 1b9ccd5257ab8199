"""Checkpoints: moments of a buffer that it keeps in its own directory, and can go back to.

A checkpoint is a pinned buffer (`buffers/pinning.py`) in the folder `.checkpoints/<id>`, with its record and
the user's files. It is built aside and then renamed, so it is there whole or not at all. Nothing ever writes
to it. So it can share every immutable chunk with the buffer, and every unchanged mutable one with its
predecessor.

| file | job |
| --- | --- |
| `taking.py` | Taking a checkpoint. Start here. |
| `rewinding.py` | Going back to one. `durability/rewinding.py` has the step that swaps the files. |
| `folder.py` | Adding checkpoints to the buffer's folder of them, and removing them. |
| `user_files.py` | Saving the user's files. |
| `integrity.py` | Finding damage, quickly before a rewind and thoroughly for `verify`. |
| `remote.py` | Sending a checkpoint to a backup, and fetching it. |
"""
