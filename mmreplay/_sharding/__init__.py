"""A buffer whose steps lie on several shards, each of which is an ordinary buffer in another process.

Nothing here knows how a shard is reached. That is the job of a `Cluster`: `integrations/ray` has the real
one, and the tests have one that keeps its shards in their own process.

A *client* is a process that uses the buffer. A *part* is the share of one task that lies on one shard.

| files | side | job |
| --- | --- | --- |
| `buffer`, `task`, `writer` | client | The objects that users hold. |
| `parts` | client | Asking the shards about one task. |
| `editing` | client | Purging and rewriting a task on all shards. |
| `sampler`, `source` | client | Drawing over all shards without bias, and joining their rows into batches. |
| `cluster` | both | How shards are called, and how an id names its shard. |
| `checkpointing`, `checkpoints` | both | Checkpoints and rewinds of all shards, or of none. |
| `timeline` | both | How clients and shards notice a rewind. |
| `shard`, `offers`, `receipts` | shard | Answering calls, proposing rows, and storing each write once. |
"""
