"""What the readers of all formats share. `formats/_importing` describes the whole course of an import.

`context` defines what a reader is given and the segments that it yields. `segment_columns` has their columns.
`names` finds the standard names, and `normalize` gives every segment the same form. Each of the other modules
deals with one way to lay out steps in arrays.

Comments here speak of *flags*, which are `terminals` and `truncations`, and of *marks*, which are the other
arrays that tell where episodes end, such as `done`. An import turns marks into flags. The argument `where`
always names a file or a group, for messages.
"""
