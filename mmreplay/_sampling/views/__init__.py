"""Views build a row of a batch round each picked step. Each view is one file in this folder.

`view.py` has the contract of all views. Only bridges ask which view they hold. The architecture page shows
how to add one.

A view never joins two streams, never reads outside the stored range, and crosses an episode's end only when
it is told to. Views are immutable, so threads can share them.
"""
