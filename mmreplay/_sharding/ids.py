"""An id of the cluster is its shard's number, above the 48 bits of its id in that shard."""

import numpy as np

from mmreplay._util.arrays import Ids
from mmreplay.errors import IdError

STEP_BITS = 48
MAX_SHARDS = 4096


def joined(shard: int, steps: Ids) -> Ids:
    return np.where(steps < 0, -1, steps | shard << STEP_BITS)


def split(ids: Ids) -> tuple[Ids, Ids]:
    """(shards, steps); both are -1 for padding."""
    return ids >> STEP_BITS, np.where(ids < 0, -1, ids & (1 << STEP_BITS) - 1)


def by_shard(ids: Ids, shard_count: int, least: int) -> dict[int, tuple[Ids, Ids]]:
    """For each shard: (the places of its ids, those in the shard). An id below `least` is refused."""
    shards, steps = split(ids)
    if (odd := (ids < least) | (shards >= shard_count)).any():
        raise IdError(f"step {ids[odd][0]} does not exist; the buffer has {shard_count} shards")
    places = {shard: np.flatnonzero(shards == shard) for shard in set(shards[shards >= 0].tolist())}
    return {shard: (own, steps[own]) for shard, own in places.items()}
