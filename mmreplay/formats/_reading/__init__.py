"""Carrying out a `SourceLayout`, for all formats. Nothing here guesses: that is left to `formats/_proposing`.

A reader yields `Segment`s of named columns. `flattening` gives a segment one row for each step, `ordering`
puts the rows in order and finds the episodes' ends, and `finishing` makes the columns that are stored.

Comments here speak of *flags*, which are `terminals` and `truncations`, and of *marks*, which are the other
arrays that tell where episodes end, such as `done`. An import turns marks into flags. The argument `where`
always names a file or a group, for messages.
"""
