"""Replaces Stable-Baselines3's replay buffers with buffers on the disk."""

import re

import stable_baselines3
from stable_baselines3 import her
from stable_baselines3.common import buffers, off_policy_algorithm

from mmreplay.integrations import sb3
from swaps.plugin import new_path


class ScratchBuffer(sb3.DiskReplayBuffer):
    """Takes the arguments of a stock buffer, and chooses its own path."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options, path=new_path())
        self.reset()  # The tests expect a loaded model to go on with an empty buffer.


class ScratchHerBuffer(sb3.DiskHerReplayBuffer, ScratchBuffer):
    """Takes the arguments of `HerReplayBuffer`, and chooses its own path."""


def swap():
    for module in (buffers, off_policy_algorithm):
        module.DictReplayBuffer = module.NStepReplayBuffer = module.ReplayBuffer = ScratchBuffer
    for module in (stable_baselines3, her, her.her_replay_buffer):
        module.HerReplayBuffer = ScratchHerBuffer


def may_use_a_buffer(parameters, source):
    is_on_policy = re.search(r"\b(A2C|PPO)\b", parameters)
    return not is_on_policy and re.search(r"SAC|TD3|DDPG|DQN|[Bb]uffer", parameters + source)
