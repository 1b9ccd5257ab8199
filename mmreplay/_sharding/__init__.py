"""One draw from tasks that lie in other processes, the shards. It knows no way to reach them but `Shards`.

`offers.py` is a shard's side, and `drawer.py` a client's.
"""
