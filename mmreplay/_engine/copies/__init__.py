"""Two kinds of copy.

`buffers/` copies the files of a whole buffer: snapshots, backups, and restoring from them. Steps keep their
ids. `steps/` appends the steps of one task to another, where they get new ids.
"""
