"""Copies of steps from one task to the end of another.

`extend_from`, `copy`, `repair`, and imports that append all work this way.

`source.py` chooses the steps and reads them in blocks. `copier.py` appends the blocks to a destination. It
can also go on with an earlier copy, or make a whole copy appear at once.

A copy with `join` or `transform` goes episode by episode instead. `episode_source.py` reads the episodes,
`transforms.py` passes them through a user's function, and `episode_store.py` checks and appends them.
`strides.py` finds out whether they were thinned, which changes their frame rate.
"""
