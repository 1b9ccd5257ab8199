"""Identifies episodes and steps in a way that survives copying them to another task.

An episode's *identity* is the id that its first step had in the task that recorded it. A split hashes the
identity, so a copied episode stays on the same side of the split.

A step's *fingerprint* is a hash of the task that recorded it, and of the step's id and checksum there. So two
recordings differ even if both went on from one snapshot. A fingerprint is never 0.

A copied step stores both numbers in the array `identities`. For any other step they are computed.
"""

import hashlib
from typing import NamedTuple

import numpy as np

from mmreplay._engine.live.log import TaskLog
from mmreplay._format.links import LinkRows
from mmreplay._schema.labels import NO_IDS
from mmreplay._util.arrays import Ids, splitmix64


def identity_rows(log: TaskLog, ids: Ids) -> Ids:
    """Return a row (identity, fingerprint) for each stored step, as a copy of it must store them."""
    links = LinkRows(0, log.columns.take(log.known_layout.links, ids))
    # `links` numbers its rows from 0, so only its distances back to the episodes' first steps are right.
    first_ids = ids - (links.ids - links.first_ids)
    task_hash = hashlib.sha256(f"{log.buffer_uid}/{log.id}".encode()).digest()
    id_hashes = splitmix64(np.frombuffer(task_hash, "<u8", 1) + ids.astype(np.uint64))
    hashes = splitmix64(id_hashes ^ links.checksums)
    rows = np.stack([log.identities(ids, first_ids), np.maximum(hashes, 1).view(np.int64)], axis=1)
    if log.known_layout.identities is not None:
        stored = log.columns.take(log.known_layout.identities, ids)
        rows = np.where(stored[:, 1:] != 0, stored, rows)
    return rows


class StepIndex(NamedTuple):
    """Finds the steps that a task held at one moment by their fingerprints. It takes 16 bytes a step."""

    fingerprints: Ids  # They are sorted.
    ids: Ids  # The step that has each of those fingerprints.

    @classmethod
    def of(cls, log: TaskLog) -> "StepIndex":
        """Read the fingerprints of all stored steps."""
        start, stop = log.bounds()
        # Hashing takes about 128 bytes of memory for each step of a block.
        parts = [identity_rows(log, np.arange(*block))[:, 1] for block in log.blocks(start, stop, 128)]
        fingerprints = np.concatenate([NO_IDS, *parts])
        order = np.argsort(fingerprints, kind="stable")
        return cls(fingerprints[order], start + order)

    def find(self, source: TaskLog, ids: Ids) -> Ids:
        """Return this task's id for each of the source's steps. It is -1 if either task lacks the step."""
        copies = np.full(len(ids), -1)
        rows = np.flatnonzero(ids >= source.bounds()[0])
        if len(rows) and len(self.ids):
            wanted = identity_rows(source, ids[rows])[:, 1]
            indices = self.fingerprints.searchsorted(wanted, "right") - 1
            copies[rows] = np.where(self.fingerprints[indices] == wanted, self.ids[indices], -1)
        return copies
