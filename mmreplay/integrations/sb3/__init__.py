"""A durable replay buffer for Stable-Baselines3's off-policy algorithms."""

from mmreplay._base.extras import needing

with needing("stable-baselines3>=2.7"):
    from stable_baselines3.common.buffers import NStepReplayBuffer as _  # noqa: F401

from mmreplay.integrations.sb3._buffer import DiskReplayBuffer
from mmreplay.integrations.sb3._checkpoints import Checkpoints
from mmreplay.integrations.sb3._converter import Converter

__all__ = ["Checkpoints", "Converter", "DiskReplayBuffer"]
