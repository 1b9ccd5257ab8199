"""The part of each campaign in which the fault meets a purge, a rewrite, or offers to a task with a `keep`.

| file | job |
| --- | --- |
| `steps.py` | Steps that say which they are, and whose bytes can be searched for. |
| `history.py` | The buffer that a round begins with, the calls, and the ledger. Start here. |
| `promises.py` | What must hold during the call and after the fault. |
| `company.py` | The reader and the writer that run beside the call. |
| `cases.py` | Choosing the kind of task, the call and the file operation of each round. |
| `sabotage.py` | Taking parts out of mmreplay, to see the campaigns fail. |
| the others | One fault each. |
"""
