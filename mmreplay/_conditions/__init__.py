"""The conditions that decide which steps and episodes a selection holds.

`criteria.py` turns the arguments of `select` and `split` into criteria, and `columns.py` has the data that
they are tested on. A criterion may hold a filter (`filters.py`) or a user's function (`functions.py`).
Nothing here remembers which steps have matched; the engine's `Selector` does that.
"""
