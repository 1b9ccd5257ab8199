"""A buffer that is sharded over the disks of a Ray cluster."""

from mmreplay._util.imports import needing

with needing("ray>=2.40"):
    import ray as _  # noqa: F401

from mmreplay.integrations.ray._buffer import ShardedBuffer
from mmreplay.integrations.ray._task import ShardedTask
from mmreplay.integrations.ray._writer import ShardedWriter

__all__ = ["ShardedBuffer", "ShardedTask", "ShardedWriter"]
