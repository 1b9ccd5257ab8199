"""A client's side of `purge` and `rewrite`. Each shard does them on its part, as a local task does."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

from mmreplay._api.base.editing import Purge
from mmreplay._schema.conversion import conform_each_or_all, mark_pre_encoded, unpad_ragged
from mmreplay._sharding.checkpoints.jobs import run_jobs
from mmreplay._sharding.checkpoints.rounds import CheckpointRounds
from mmreplay._sharding.parts import TaskParts
from mmreplay._util.arrays import Ids
from mmreplay._util.trees import Path


def purge(parts: TaskParts, drop_checkpoints: bool, dry_run: bool) -> Purge:
    """Purge the task on all shards. A checkpoint holds erased steps if any shard's part of it does."""
    cluster = parts.cluster
    dropped: set[str] = set()

    def on_all_shards(dry_run: bool) -> tuple[int, set[str]]:
        calls = dict.fromkeys(range(cluster.count), (parts.name, dry_run))
        reports = run_jobs(partial(cluster.ask, of_all=True, patient=True), "poll_purge", calls)
        return sum(each.steps for each in reports), {id for each in reports for id in each.checkpoints}

    def drop(ids: Collection[str]) -> None:
        if not dry_run:
            CheckpointRounds(cluster, backup=None).remove_from_all(cluster.own_timeline(), ids)
        dropped.update(ids)

    def run() -> Purge:
        parts.infos(of_all=True)  # No shard may change if another is missing, or if the task was dropped.
        if drop_checkpoints:  # This comes first, since a chunk that a checkpoint shares would free no space.
            drop(on_all_shards(dry_run=True)[1])
        count, holders = on_all_shards(dry_run)
        if not drop_checkpoints:
            return Purge(count, tuple(sorted(holders)))
        drop(holders)  # One that was being taken may have appeared meanwhile.
        return Purge(count, dropped_checkpoints=tuple(sorted(dropped)))

    return cluster.in_one_timeline(run)


def rewrite(parts: TaskParts, ids: Ids, leaves: Mapping[Path, Any]) -> int:
    """Have every shard check its share of the call, and then carry it out. Return how many steps changed."""
    cluster, began_in = parts.cluster, parts.cluster.timeline
    parts.infos()  # This raises an error if the task was dropped.
    fields = parts.fields()
    rows = conform_each_or_all(unpad_ragged(leaves, fields), ids.shape, fields, parts.name)
    shares = {}
    for shard, (indices, local_ids) in cluster.ids_by_shard(ids.ravel()).items():
        own = {path: array if len(array) == 1 else array[indices] for path, array in rows.items()}
        shares[shard] = local_ids, dict(mark_pre_encoded(own))

    def send() -> int:
        rewinds = cluster.own_timeline().number - began_in.number
        if rewinds > 1:
            return 0  # A shard knows only which ids its last rewind has taken back.
        for only_checks in (True, False):
            calls = {
                n: ("rewrite", parts.name, *share, rewinds > 0, only_checks) for n, share in shares.items()
            }
            counts = cluster.ask(calls, of_all=True, patient=True)
        return sum(counts.values())

    return cluster.in_one_timeline(send)
