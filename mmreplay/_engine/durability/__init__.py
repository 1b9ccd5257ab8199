"""Everything that makes steps durable or changes a buffer's documents, and the thread that does it.

| file | job |
| --- | --- |
| `store.py` | One process's open buffer: its logs, and when they are committed. Start here. |
| `worker.py` | The background thread, on which every commit and change runs. |
| `attaching.py` | Opening (*attaching to*) a task, so that its log can be trusted. |
| `recovery.py` | Finding a task's intact steps after a crash or in a copy. |
| `commit.py` | Making a task's steps durable, and deleting the evicted ones. |
| `metadata_writer.py` | Changing a task's labels, consumer offsets and attrs, and making them durable. |
| `task_creation.py` | Creating and dropping tasks. |
| `task_changes.py` | Changing a task's fields and settings. |
| `chunk_edits.py`, `edit_records.py` | The new chunk files and the records of erasures and rewrites. |
| `rewinding.py` | Putting other tasks in the place of all of a buffer's, in one step. |
| `settled.py` | Reading the files by their names, beside such a rewind. |
| `divergence.py` | Finding the first id that means another step after a rewind. |

**Commits.** A commit syncs the rows, then the arrays' shapes, then the record. Only then does it delete
evicted chunks. The background thread commits all tasks that are due stage by stage, and each stage is one
kernel call without the GIL. A thread that released the GIL for each system call would wait 5 ms each time
beside a busy training loop. An append that finds too many evicted rows undeleted waits for a commit.
Otherwise each commit on a slow disk would leave more work to the next.

**Recovery.** A live cursor may be wrong after a power cut, or in a copy of the buffer. A writer that has
found it right *vouches* for it, by holding a byte lock. Whoever opens a task that nobody vouches for checks
the rows past the last commit. A writer then corrects the live cursor, and a reader keeps a private one. The
cursor's `home` is a hash of the lock file's inode and change time, which tells a copy from the original.
"""
