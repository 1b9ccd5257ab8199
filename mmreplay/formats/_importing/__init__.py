"""Bringing other people's data sets into a task.

An import goes through these stages:

1. `formats/_containers` opens each file as a tree of columns, which are read a few rows at a time.
2. The format's module in `formats/_datasets` turns the trees into *segments*: consecutive steps of one
   environment, under the standard names.
3. `order_check` tests each segment against its own observations, and may correct its flags, reorder it or
   split it into streams.
4. `formats/_reading/normalize.py` gives each segment columns of one length and the two flags.

`api` runs these stages twice, with the help of `passes`. The first pass settles the fields and writes
nothing. The second fills a task in a staged buffer. That task is then moved into place, or its steps are
appended to an existing task in one commit. `sources` keeps a task from taking in the same source twice.
"""
