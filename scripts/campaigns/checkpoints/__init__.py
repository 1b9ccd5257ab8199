"""The part of each campaign in which the fault meets a checkpoint or a rewind.

A rewind gives ids out again, so the ledger of "steps", which goes by id, is of no use here. This ledger
holds the whole state of the buffer at each checkpoint, and just before the call that the fault meets.

| file | job |
| --- | --- |
| `history.py` | The buffer that a round begins with, the calls, and the ledger. Start here. |
| `promises.py` | What must hold after the fault. |
| `cases.py` | Choosing the kind of task, the call and the file operation of each round. |
| `company.py` | The campaign in which other processes keep running. |
| the others | One fault each. |
"""
