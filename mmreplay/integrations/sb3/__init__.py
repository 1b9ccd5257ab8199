"""A durable replay buffer for Stable-Baselines3's off-policy algorithms."""

from mmreplay.extras import needing

with needing("stable-baselines3>=2.7"):
    from stable_baselines3.common.buffers import NStepReplayBuffer as _  # noqa: F401

from mmreplay.integrations.sb3.buffer import DiskReplayBuffer
from mmreplay.integrations.sb3.checkpoints import Checkpoints
from mmreplay.integrations.sb3.converter import Converter

__all__ = ["Checkpoints", "Converter", "DiskReplayBuffer"]
