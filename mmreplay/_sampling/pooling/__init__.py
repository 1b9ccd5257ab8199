"""One draw from tasks that lie in other processes, the shards. It knows no way to reach them but `Shards`.

A shard proposes slots from a set that holds all its valid ones, and says what that set weighs. The client
gives each proposal a uniform number before it knows the weights, and shares the numbers out by the weights
that come with the answers. So a stale guess costs another round of calls, never a bias.
The pieces go through the usual executor.
"""
