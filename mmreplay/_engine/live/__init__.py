"""What a process holds open: the directory, its locks, and each task's cursor and columns.

Each writing handle holds a lock on one random byte of `_runtime/lock`: its token. The append lock is a word
in the live cursor that holds its owner's token, so taking it needs no system call. A waiter spins, yields,
and then asks whether that byte is still locked, and takes the lock from a dead owner. The byte locks belong
to a descriptor, which a forked child closes at once, and they work across containers, unlike process ids. One
file serves all tasks, so a thousand tasks cost no more descriptors than one.

Metadata changes under one more byte lock, and only on the handle's background thread. So Ctrl-C cannot part a
change, and a signal handler cannot meet a lock that its own thread holds.

A change of a task's fields or existence makes the cursor's `revision` odd, and then even again. Every call
compares the revision with the one that it knows, and on a difference reads the record again.
"""
