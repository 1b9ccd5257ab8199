"""A buffer whose steps lie on several shards, each of which is an ordinary buffer in another process.

Nothing here knows how a shard is reached. That is the job of a `Cluster`: `integrations/ray` has the real
one, and the tests have one that keeps its shards in their own process.

| files | side | job |
| --- | --- | --- |
| `buffer`, `task`, `writer` | client | They are what users hold. |
| `parts` | client | It asks the shards about one task. |
| `sampler`, `source` | client | They draw exactly over all shards, and join the shards' rows into batches. |
| `cluster` | both | It says how shards are called, and how an id names its shard. |
| `shard`, `offers`, `receipts` | shard | They answer calls, propose rows, and store each write once. |
"""
