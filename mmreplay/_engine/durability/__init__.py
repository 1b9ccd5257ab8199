"""All that changes metadata: commits, recovery, changes of tasks, and the thread that makes them.

The rows' files get new times and are synced, then the arrays' shapes, then the record; only then are evicted
chunks deleted. The background thread commits all due tasks stage by stage, and each stage is one kernel call
without the GIL: a thread that released the GIL for each system call would wait 5 ms each time beside a busy
training loop. An append that finds too many evicted rows undeleted waits for a commit; otherwise each commit
on a slow disk would leave more to the next.

A writer that has found a task's live cursor right *vouches* for it, by a byte lock. Whoever opens a task that
nobody vouches for checks the rows past the commit: a writer then mends the cursor, and a reader keeps a
private one. The cursor holds a stamp of the lock file's inode and change time, by which a copy is told from
the original.
"""
