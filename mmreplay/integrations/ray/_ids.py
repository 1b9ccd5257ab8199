"""An id of the cluster is its shard's number, above the 48 bits of its id in that shard."""

import numpy as np

from mmreplay._base.arguments import Ids

STEP_BITS = 48
MAX_SHARDS = 4096


def joined(shard: int, steps: Ids) -> Ids:
    return np.where(steps < 0, -1, steps | shard << STEP_BITS)


def split(ids: Ids) -> tuple[Ids, Ids]:
    """(shards, steps); both are -1 for padding."""
    return ids >> STEP_BITS, np.where(ids < 0, -1, ids & (1 << STEP_BITS) - 1)
