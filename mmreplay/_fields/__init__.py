"""The kinds of field: how the values of each lie on the disk, and how they are encoded and read.

`base.py` has the interface, and `registry.py` lists the kinds. The engine uses them through `values.py`.

A writer deduplicates and compresses its values before the append takes its lock. The append then writes them
with system calls, into *packs*: chunks that begin with an index, and hold encoded values of any size. Each
place in that index is an *entry*. Entries are numbered by the step that stored them, so they need no cursor
of their own: they are published, committed, evicted and recovered with that step.

A step's checksum covers its values as they are read, and so covers all the frames that the step refers to.
"""
