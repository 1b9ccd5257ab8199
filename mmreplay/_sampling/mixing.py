"""Sharing a batch's rows out among tasks, for `mix=`, `sample_tasks` and `Mix`.

`split_priorities` goes the other way: it sorts the new priorities of such a batch by their tasks.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mmreplay._sampling.batches import Quota, sample_quotas
from mmreplay._sampling.request import MAX_BATCH, SampleRequest
from mmreplay._sampling.steps import Random, Steps
from mmreplay._schema.conversion import conform_priorities
from mmreplay._util.arguments import real_number, whole_number
from mmreplay._util.arrays import Array, Ids, as_ids, copy_to_host
from mmreplay._util.trees import Batch
from mmreplay.errors import ArgumentError, ArgumentTypeError


def check_mix(mix: Any) -> dict[str, float] | None:
    """Check the argument `mix=`, and return the shares that are not zero."""
    if mix is None:
        return None
    if not isinstance(mix, Mapping):
        raise ArgumentTypeError(
            f'mix must be a dict of shares, such as {{"real": 1, "model": 3}}, not {mix!r:.60}'
        )
    shares = {name: real_number(f"the share of {name!r}", share, 0, 1e300) for name, share in mix.items()}
    if not any(shares.values()):
        raise ArgumentError(f"mix must give some task a share above zero, not {mix!r:.60}")
    return {name: share for name, share in shares.items() if share}


def check_tasks(tasks: Any, n: int) -> int | list[str]:
    """Check the first argument of `sample_tasks`, and return a count of tasks or their names."""
    if not isinstance(tasks, Iterable):
        return whole_number("tasks", tasks, 1, MAX_BATCH // max(n, 1))
    names = [] if isinstance(tasks, str) else list(tasks)
    if not names:
        raise ArgumentError(f"tasks must be a count, or a list of at least one name, not {tasks!r:.60}")
    return names


def sample_shares(
    quotas: Sequence[Quota], shares: Sequence[float], request: SampleRequest, count: int
) -> Batch:
    """Size each quota by its share of `count` rows, and sample them.

    If the request has several leading axes, the shares hold within each run along the last one.
    """
    width = request.leading[-1] if request.leading else count
    counts = apportion(width, shares, request.random, count // width if count else 1)
    if not count:
        counts[:] = 0
    sizes = counts.sum(axis=0).tolist()
    rows = rows_of_quotas(counts) if len(counts) > 1 else [None] * len(quotas)
    sized = [quota._replace(size=size, rows=at) for quota, size, at in zip(quotas, sizes, rows, strict=True)]
    return sample_quotas(sized, request, (count,))


def sample_each(tasks: Sequence[Steps], request: SampleRequest, count: int) -> Batch:
    """Sample `count` rows from each task, into a batch with the leading axes (tasks, count)."""
    return sample_quotas([Quota([steps], count) for steps in tasks], request, (len(tasks), count))


def apportion(count: int, shares: Sequence[float], random: Random, batches: int) -> Ids:
    """Return how many of `count` rows each share gets in each batch, in an array of (batches, shares).

    Each share is rounded down or up at random and without bias, so that a batch's numbers add up to `count`.
    """
    # This is systematic sampling: the edges between the shares all move by one random fraction, and are then
    # rounded down.
    edges = np.cumsum(shares) / math.fsum(shares) * count
    # An edge that misses a whole number only by a rounding error must stay at that number.
    edges = np.where(np.abs(edges - edges.round()) < 1e-9 * max(count, 1), edges.round(), edges)
    ends = np.minimum(np.floor(edges + random.fractions(batches)[:, None]), np.ceil(edges)).astype(np.int64)
    ends[:, -1] = count
    return np.asarray(np.diff(ends, prepend=0))


def rows_of_quotas(counts: Ids) -> list[Ids]:
    """Return the rows that each quota fills, when several batches are laid end to end.

    `counts[batch, quota]` is the number of rows that the quota has in that batch.
    """
    owners = np.repeat(np.tile(np.arange(counts.shape[1]), len(counts)), counts.ravel())
    return np.split(np.argsort(owners, kind="stable"), counts.sum(axis=0).cumsum()[:-1])


def split_priorities(batch: Any, priorities: Any, key: str = "task_ids") -> Iterator[tuple[int, Ids, Array]]:
    """Yield each task id in a batch, with its rows' ids and priorities. For a `Mix`, `key` is "sources"."""
    if not isinstance(batch, Mapping) or not {"ids", key} <= batch.keys():
        raise ArgumentError(
            f'the batch must have "ids" and "{key}"; for one task, use task.update_priorities'
        )
    ids, task_ids, priorities = copy_to_host(batch["ids"], batch[key], priorities)
    ids, values = conform_priorities(ids, priorities)
    task_ids = as_ids(task_ids)
    if ids.shape[: task_ids.ndim] != task_ids.shape:
        raise ArgumentError(
            f"{key} have shape {task_ids.shape}, and the priorities {values.shape}; give one for each row"
        )
    for task_id in sorted(set(task_ids.ravel().tolist())):
        yield task_id, ids[task_ids == task_id], values[task_ids == task_id]
