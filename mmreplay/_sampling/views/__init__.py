"""Views build a row of a batch round each picked step. Each view is one file in this folder.

`view.py` has the contract of all views. Only the bridges to other libraries ask which view they hold. The
architecture page shows how to add a view.

A view never joins two streams, never reads outside the stored range, and crosses an episode's end only when
it is told to. Views are immutable, so threads can share them.
"""
