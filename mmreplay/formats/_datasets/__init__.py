"""One module for each format: `recognises` and `read` to import it, `write` to export it.

To import one, add a module to `formats/_datasets/` that recognises a tree of columns and yields its parts,
and name it in `READERS` in `formats/_importing/readers.py`. To export one, give the module a function that
takes an
`Export`, and name it in `WRITERS` in `formats/_exporting.py`. `ogbench.py` is the shortest example. A new
type of file goes into `formats/_containers/`.
"""
