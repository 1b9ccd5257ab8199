"""The layouts of other libraries' data sets, with one module for each format.

To import a new format, add a module with two functions, and list it in `READERS` in
`formats/_importing/readers.py`. `ogbench.py` is a short example.

- `recognises(context)` returns whether the source is in this format. It may raise a `RefusalError` if the
  source resembles the format, but reading it would be a guess.
- `read(context)` yields `Segment`s: rows of steps, in columns with our standard names. It is called once
  for each pass over the source, and must yield the same segments each time.

To export a new format, add a function `write(export, path)`, and list it in `WRITERS` in
`formats/_exporting.py`. A new type of file, as opposed to a new layout, goes into `formats/_containers/`.
"""
