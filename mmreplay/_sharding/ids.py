"""The ids of a sharded task. One has its shard's number above the 48 bits of the step's id in that shard."""

import numpy as np

from mmreplay._util.arrays import Ids
from mmreplay.errors import IdError

STEP_BITS = 48
MAX_SHARDS = 4096


def join(shard: int, local_ids: Ids) -> Ids:
    """Turn the ids of a shard's own buffer into the cluster's. Padding stays -1."""
    return np.where(local_ids < 0, -1, local_ids | (shard << STEP_BITS))


def split(ids: Ids) -> tuple[Ids, Ids]:
    """Return the shard of each id, and its id in that shard. Both are -1 for padding."""
    return ids >> STEP_BITS, np.where(ids < 0, -1, ids & ((1 << STEP_BITS) - 1))


def by_shard(ids: Ids, shard_count: int, *, allow_padding: bool = True) -> dict[int, tuple[Ids, Ids]]:
    """For each shard that has some of the ids, return their indices in `ids` and their ids in that shard."""
    shards, local_ids = split(ids)
    is_wrong = (ids < (-1 if allow_padding else 0)) | (shards >= shard_count)
    if is_wrong.any():
        raise IdError(f"step {ids[is_wrong][0]} does not exist; the buffer has {shard_count} shards")
    indices = {shard: np.flatnonzero(shards == shard) for shard in set(shards[shards >= 0].tolist())}
    return {shard: (own, local_ids[own]) for shard, own in indices.items()}
