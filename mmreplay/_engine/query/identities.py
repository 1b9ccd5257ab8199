"""What tells an episode and a step from others, in whichever task they lie.

An episode's *identity* is the id that its first step had in the task that recorded it. A split hashes it.
A step's *fingerprint* is a hash of that task, and of the step's id and checksum there. So two recordings
differ even if they went on from one snapshot. A copied step stores both, and any other gives them by itself.
"""

import hashlib
from typing import NamedTuple

import numpy as np

from mmreplay._engine.live.log import TaskLog
from mmreplay._format.links import LinkRows
from mmreplay._schema.labels import NO_IDS
from mmreplay._util.arrays import Ids, splitmix64


def identity_rows(log: TaskLog, ids: Ids) -> Ids:
    """Return what copies of those stored steps get in the array `identities`."""
    links = LinkRows(0, log.columns.take(log.defined.links, ids))
    first_ids = ids - (links.ids - links.first_ids)
    task = hashlib.sha256(f"{log.buffer_uid}/{log.id}".encode()).digest()
    hashes = splitmix64(splitmix64(np.frombuffer(task, "<u8", 1) + ids.astype(np.uint64)) ^ links.checksums)
    rows = np.stack([log.identities(ids, first_ids), np.maximum(hashes, 1).view(np.int64)], axis=1)
    if log.defined.identities is not None:
        stored = log.columns.take(log.defined.identities, ids)
        rows = np.where(stored[:, 1:] != 0, stored, rows)
    return rows


def fingerprints_of(log: TaskLog, ids: Ids) -> Ids:
    """Return those of some stored steps."""
    return identity_rows(log, ids)[:, 1]


class StepIndex(NamedTuple):
    """The steps that a task had at one moment, by their fingerprints. It takes 16 bytes a step."""

    fingerprints: Ids  # In order.
    ids: Ids

    @classmethod
    def of(cls, log: TaskLog) -> "StepIndex":
        start, stop = log.bounds()
        parts = [fingerprints_of(log, np.arange(*block)) for block in log.blocks(start, stop, 128)]
        fingerprints = np.concatenate([NO_IDS, *parts])
        order = np.argsort(fingerprints, kind="stable")
        return cls(fingerprints[order], start + order)

    def find(self, source: TaskLog, ids: Ids) -> Ids:
        """Return the id that each of the source's steps has in this task, or -1. An evicted one has -1."""
        found = np.full(len(ids), -1)
        rows = np.flatnonzero(ids >= source.bounds()[0])
        if len(rows) and len(self.ids):
            wanted = fingerprints_of(source, ids[rows])
            places = self.fingerprints.searchsorted(wanted, "right") - 1
            found[rows] = np.where(self.fingerprints[places] == wanted, self.ids[places], -1)
        return found
