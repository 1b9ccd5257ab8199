"""A TorchRL replay buffer that keeps its steps in a task."""

from mmreplay._util.imports import needing

with needing("torchrl>=0.15"):
    from torchrl.data import TensorDictReplayBuffer as _  # noqa: F401

from mmreplay.integrations.torchrl._buffer import replay_buffer

__all__ = ["replay_buffer"]
