"""Copies of steps from one task to the end of another.

`extend_from`, `copy`, `repair`, and imports that append all work this way.

`source.py` chooses the steps and reads them in blocks. `copier.py` appends the blocks to a destination, and
can go on with an earlier copy. `splice.py` makes a whole copy appear at once.
"""
