"""A durable replay buffer for Stable-Baselines3's off-policy algorithms.

Saved models and buffers hold these classes' private attributes by name. Those of release 1 also name the
modules `_buffer`, `_checkpoints` and `_converter`. So none of these may be renamed.
"""

from mmreplay._util.imports import needing

with needing("stable-baselines3>=2.7"):
    from stable_baselines3.common.buffers import NStepReplayBuffer as _  # noqa: F401

from mmreplay.integrations.sb3._buffer import DiskReplayBuffer
from mmreplay.integrations.sb3._checkpoints import Checkpoints
from mmreplay.integrations.sb3._converter import Converter
from mmreplay.integrations.sb3._her import DiskHerReplayBuffer
from mmreplay.integrations.sb3._prioritized import PrioritizedDQN

__all__ = ["Checkpoints", "Converter", "DiskHerReplayBuffer", "DiskReplayBuffer", "PrioritizedDQN"]
