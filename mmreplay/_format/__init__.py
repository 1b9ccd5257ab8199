"""What is on the disk: the names of files, the documents, and the meaning of their bytes.

`docs/format.md` specifies the format. The modules here encode and decode it, and do no I/O.
"""
