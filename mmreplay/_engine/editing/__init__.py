"""Erasing and correcting stored steps. Both write new chunk files, and rename them over the old ones.

| file | job |
| --- | --- |
| `erasing.py` | Erasing the steps that are discarded or displaced. |
| `traces.py` | Finding and removing what else holds erased steps: checkpoints and staged files. |
| `previews.py` | Counting what an erasure would take, and what is left. |
| `corrections.py` | Checking the ids and values of a rewrite. |
| `rewriting.py` | Giving stored steps other values. |
| `publishing.py` | Making a copy that has nothing discarded or private. |

A reader must never meet a new file under its old knowledge of the task. The kernel checks the task's revision
after it opens a chunk. So each edit first stores a record that tells readers what to expect, then moves the
revision, and only then renames files. A reader from before goes on with the old files that it has mapped, or
begins its call again.
"""
