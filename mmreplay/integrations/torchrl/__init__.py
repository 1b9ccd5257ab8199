"""A TorchRL replay buffer on a task."""

from mmreplay.extras import needing

with needing("torchrl>=0.15"):
    from torchrl.data import TensorDictReplayBuffer as _  # noqa: F401

from mmreplay.integrations.torchrl.buffer import replay_buffer

__all__ = ["replay_buffer"]
