"""Bringing other people's data sets into a task.

An import goes through these stages:

1. `formats/_containers` opens each file as a tree of columns, which are read a few rows at a time.
2. The format's module in `formats/_datasets` turns the trees into *segments* of columns with standard names.
3. `formats/_proposing` completes the user's layout from what a segment shows, and `checks` tests that.
4. `formats/_reading` carries that layout out.

`job` runs these stages twice, with the help of `passes`. The first pass settles the fields and writes
nothing. The second fills a task in a staged buffer. That task is then moved into place, or its steps are
appended to an existing task in one commit. `sources` keeps a task from taking in the same source twice.
If a source is refused, `advice` tries the remedies.
"""
