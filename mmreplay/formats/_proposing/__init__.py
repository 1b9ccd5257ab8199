"""Recognising how a source is laid out. Nothing here changes a row: each module only adds to a layout.

What the user has stated is never overruled. Where the data fits several layouts, a `RefusalError` lists
them as remedies. The modules are asked in this order:

- `structure`: where the steps lie in a home-made file, and whether each group is an episode.
- `roles` and `positions`: which array is which field.
- `axes` and `extent`: what a second axis is, which rows are written, and which arrays list the episodes.
- `turns`, `flags` and `episodes`: what the observations show about the rows' order, the flags and the ends.
"""
