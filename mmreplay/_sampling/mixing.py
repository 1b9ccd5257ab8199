"""How a batch is shared out among tasks."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mmreplay._sampling.batches import Quota, sample_quotas, sample_task_group
from mmreplay._sampling.request import MAX_BATCH, SampleRequest
from mmreplay._sampling.steps import Random, Steps
from mmreplay._sampling.task_group import TaskGroup
from mmreplay._schema.conversion import conform_priorities
from mmreplay._util.arguments import real_number, whole_number
from mmreplay._util.arrays import Array, Ids, as_ids
from mmreplay._util.tensors import copy_to_host
from mmreplay._util.trees import Batch
from mmreplay.errors import ArgumentError, ArgumentTypeError, EmptyError

EMPTY_BUFFER = "the buffer is empty; add steps first, or wait for them with task.wait(n)"


def check_mix(mix: Any) -> dict[str, float] | None:
    """The shares that are not zero."""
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
    """What `sample_tasks` is to draw `n` rows from: a count of tasks, or their names."""
    if not isinstance(tasks, Iterable):
        return whole_number("tasks", tasks, 1, MAX_BATCH // max(n, 1))
    if isinstance(tasks, str) or not (names := list(tasks)):
        raise ArgumentError(f"tasks must be a count, or a list of at least one name, not {tasks!r:.60}")
    return names


def sample_shares(
    groups: Sequence[Quota], shares: Sequence[float], request: SampleRequest, count: int
) -> Batch:
    """From a task or selection for each share. Those hold along the batch's last axis."""
    width = request.leading[-1] if request.leading else count
    counts = apportion(width, shares, request.random, count // width if count else 1) * bool(count)
    sized = [
        group._replace(size=size) for group, size in zip(groups, counts.sum(axis=0).tolist(), strict=True)
    ]
    if len(counts) > 1:
        sized = [group._replace(places=own) for group, own in zip(sized, places_of(counts), strict=True)]
    return sample_quotas(sized, request, (count,))


def places_of(counts: Ids) -> list[Ids]:
    """For each group, where its rows lie in batches that each have their counts of the groups in turn."""
    owners = np.repeat(np.tile(np.arange(counts.shape[1]), len(counts)), counts.ravel())
    return np.split(np.argsort(owners, kind="stable"), counts.sum(axis=0).cumsum()[:-1])


def sample_together(crowd: TaskGroup, request: SampleRequest, count: int) -> Batch:
    """From all their steps together."""
    if not crowd:
        raise EmptyError(EMPTY_BUFFER)
    return sample_task_group(crowd, request, count)


def sample_each(tasks: Sequence[Steps], request: SampleRequest, count: int) -> Batch:
    return sample_quotas([Quota([steps], count, True) for steps in tasks], request, (len(tasks), count))


def split_priorities(batch: Any, priorities: Any, key: str = "task_ids") -> Iterator[tuple[int, Ids, Array]]:
    """(task id, ids, priorities) for each task in a batch; or the like for each of its sources."""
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


def apportion(count: int, shares: Sequence[float], random: Random, batches: int) -> Ids:
    """For each batch: each share rounded down or up, at random and without bias, to add up to `count`."""
    edges = np.cumsum(shares) / math.fsum(shares) * count
    # An edge that is whole but for rounding must not move.
    edges = np.where(np.abs(edges - edges.round()) < 1e-9 * max(count, 1), edges.round(), edges)
    ends = np.minimum(np.floor(edges + random.fractions(batches)[:, None]), np.ceil(edges)).astype(np.int64)
    ends[:, -1] = count
    return np.asarray(np.diff(ends, prepend=0))
