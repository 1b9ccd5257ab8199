"""A stand-in for Ray: a cluster whose shards live in the test's own process.

Arguments and results go through pickle, and each shard takes one call at a time on a thread of its own, as
an actor does. So all of `_sharding` runs as it would on Ray, in milliseconds.
"""

import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import cloudpickle

from mmreplay._sharding.buffer import ClusterBuffer
from mmreplay._sharding.cluster import Cluster
from mmreplay._sharding.shard import Shard
from mmreplay.errors import ClosedError, Error

RUNNING = {}  # Each shard and its thread, by its directory. Unpickled clusters find the same shards here.


def sent(value):
    return pickle.loads(cloudpickle.dumps(value))


class LocalCluster(Cluster):
    lease_s = 0.02

    def __init__(self, path, count, sync_every, strict):
        super().__init__(path, [f"node-{number}" for number in range(count)], sync_every, strict)
        for number in range(count):
            self.start(number)

    def start(self, number):
        shard = Shard(self.directory(number), number, self.sync_every, f"node-{number}")
        RUNNING.setdefault(self.directory(number), (shard, ThreadPoolExecutor(1)))

    def lose(self, number):
        """The shard forgets all that is not in its directory, and is missing until it is started again."""
        if self.directory(number) in RUNNING:
            shard, thread = RUNNING.pop(self.directory(number))
            with thread:
                thread.submit(shard.call, "on_buffer", "close").result()

    def restart(self, number):
        self.lose(number)
        self.start(number)

    def stop(self):
        for number in range(self.count):
            self.lose(number)

    def own_node(self):
        return "the client's node"

    def present(self):
        if self.closed:
            raise ClosedError(f"the sharded buffer at {self.path} is closed")
        return [number for number in range(self.count) if self.directory(number) in RUNNING]

    def call(self, calls, retry=None, patient=False):
        answers = {}
        for number in sorted(calls.keys() & self.present()):
            shard, thread = RUNNING[self.directory(number)]
            answers[number] = sent(thread.submit(shard.call, *sent(calls[number])).result())
        for answer in answers.values():
            if isinstance(answer, Error):
                raise answer
        return answers


def open_sharded(path, shards=None, *, seed=None, sync_every=5.0, if_missing="warn"):
    """Open a buffer as `ShardedBuffer` would on three nodes."""
    is_new = not (os.path.isdir(path) and os.listdir(path))
    cluster = LocalCluster(str(path), shards or 3, sync_every, strict=if_missing == "fail")
    return ClusterBuffer(cluster, seed, is_new=is_new)
