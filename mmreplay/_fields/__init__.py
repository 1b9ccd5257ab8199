"""The kinds of field: how each is laid out, encoded and read. `kinds.py` lists them.

Values are deduplicated and compressed before the append takes its lock, and written by system calls. Frames
are numbered by the step that stored them, so they need no cursor of their own: they are published, committed,
evicted and recovered with that step. A step's checksum covers its values as they are read, and so all the
frames that it refers to.

Steps of a text or ragged field share an entry only within one pack, which is evicted whole. Their parts of a
batch stay cells until all are together, also from shards, so each batch is padded to its own longest. A batch
from one plan skips that: one kernel call pads it.
"""
