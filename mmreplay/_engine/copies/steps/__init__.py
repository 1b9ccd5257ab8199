"""Copies of steps from one task to the end of another.

`extend_from`, `copy`, `repair`, and imports that append all work this way.

`source.py` chooses the steps and reads them in blocks. `copier.py` appends the blocks to a destination. It
can also go on with an earlier copy, or make a whole copy appear at once.
"""
