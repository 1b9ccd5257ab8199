"""The kinds of field: how the values of each lie on the disk, and how they are encoded and read.

`base.py` has the interface, and `registry.py` lists the kinds. The engine uses them through `values.py`.

A *plain* field's values lie in its chunks as they are. All other kinds use *packs*: chunks that begin with an
index, and hold encoded values of any size. A writer deduplicates and compresses its values before the append
takes its lock. The append then writes them into the packs with system calls.

Each place in a pack's index is an *entry*. A step owns a fixed number of entries, its *lanes*, and may leave
some empty. Entries are numbered by the step that owns them, so they need no cursor of their own: they are
published, committed, evicted and recovered with that step.

A *frame* is what one entry holds: a whole value, or one layer of a value that is a stack. A step's checksum
covers its values as they are read, and so covers all the frames that the step refers to.
"""
