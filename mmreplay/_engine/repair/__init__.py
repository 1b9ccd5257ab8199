"""Finding damage in a buffer, and saving what is intact.

`verify.py` checks a buffer in place and lists its damage. The other two files are `mmreplay repair`:
`salvage.py` reads what is left, and `rebuild.py` copies that into a new buffer. It forms a task's episodes
anew on the way, if the user gives other roles, `ends` or `jumps`.
"""
