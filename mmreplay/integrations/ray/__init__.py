"""A buffer that is sharded over the disks of a Ray cluster."""

from mmreplay._util.imports import needing

with needing("ray>=2.40"):
    import ray as _  # noqa: F401

from mmreplay._sharding.task import ShardedTask
from mmreplay._sharding.writer import ShardedWriter
from mmreplay.integrations.ray._buffer import ShardedBuffer

__all__ = ["ShardedBuffer", "ShardedTask", "ShardedWriter"]
