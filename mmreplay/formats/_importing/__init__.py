"""What all data sets share on their way into a task, and out of it.

`formats/_containers` opens any file as a tree of columns that are read a few rows at a time. Each format's
module turns trees into *parts*: consecutive steps of one environment, under the standard names. `checking`
tests each against what its observations say (`trail`), and may reorder or split it. `normalise` gives all of
them one length and two flags. One pass over the parts settles the fields, and a second fills a staged buffer,
whose task is then moved into place. To append, `_engine/copies/steps/splice.py` copies that task past the
other's
`stop`, and commits its steps and its source's entry with one replacement of the record.
"""
