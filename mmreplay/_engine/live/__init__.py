"""What a process holds open: a buffer's directory, its locks, and each task's log. Start with `log.py`.

A *handle* is one opening of a buffer, and a process may have several. A *document* is a JSON file, such as
the catalog or a task's record. A task's stored steps have the ids from `start` to before `stop`. Where a
block of ids is called `first, last`, `last` is excluded too.

**The append lock.** Each writing handle holds a lock on one random byte of `_runtime/lock`. That byte's
offset is the handle's token. A task's append lock is a word in its live cursor that holds the owner's token,
so taking it needs no system call. A waiter spins, then yields, and then asks whether the owner's byte is
still locked. If it is not, the owner has died, and the waiter takes the lock over.

Byte locks belong to a file descriptor, which a forked child closes at once. Unlike process ids, they work
across containers. One lock file serves all tasks, so a thousand tasks need no more descriptors than one.

**The metadata lock** is another byte of that file. Documents and metadata change only under it, and only on
the handle's background thread. So Ctrl-C cannot stop a change halfway, and a signal handler cannot wait for a
lock that its own thread holds.

**Revisions.** When a task's fields change or the task is dropped, the `revision` in its live cursor becomes
odd, and then even again. Every call compares it with the revision that its log was opened at. If they differ,
the call reads the task's record again.

**Timelines.** A rewind begins a new *timeline*, in which ids are given out again. It replaces each task's
directory and live cursor, and the old cursor stays stale for good. So a log never outlasts its timeline, and
neither does anything that is kept in a log or by its `revision`.
"""
