"""Checkpoints and rewinds of all shards, or of none.

A sharded checkpoint is an ordinary checkpoint on each shard, all with one id and from one timeline. It is
*whole* if every shard has it, on its disk or at the backup. Only whole ones are listed, and only whole ones
displace others. Shard 0's part also holds the user's files.

A rewind has three stages:

1. Each shard fetches, checks and stages its part, and then *votes*: it notes on its disk that it is ready.
   Up to here any failure leaves everything as it was.
2. Shard 0 swaps its part in, and enters the new timeline. **This is the decision.**
3. The others do the same. A shard that is left behind refuses the calls of the new timeline, so the next
   client that meets it has it finish the rewind that it has voted for.

| file | side | job |
| --- | --- | --- |
| `../checkpointing.py` | client | The calls `checkpoint`, `checkpoints` and `rewind`. Start here. |
| `rounds.py` | client | Running a step on all shards, and finding and pruning the whole checkpoints. |
| `transfer.py` | both | Carrying the user's files to shard 0 and back. |
| `keeper.py` | shard | Taking, listing, sending and removing the shard's parts. |
| `rewinder.py` | shard | The shard's timeline, its votes, and the swap. |
| `jobs.py` | shard | Doing the slow steps on threads, so that the shard goes on serving. |
"""
