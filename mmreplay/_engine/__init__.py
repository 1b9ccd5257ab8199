"""The only code that touches a buffer's files. Each folder imports only from those below it in this list.

- `repair` checks a buffer, and rebuilds a damaged one.
- `editing` erases and corrects stored steps.
- `copies` copies steps between tasks, and makes snapshots and backups.
- `durability` commits, recovers after a crash, and changes tasks and their metadata.
- `query` answers questions about stored steps.
- `live` has what a process holds open: the directory, its locks, and each task's log.
"""
