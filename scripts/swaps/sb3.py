"""Stable-Baselines3 with buffers on the disk."""

import re

import stable_baselines3
from stable_baselines3 import her
from stable_baselines3.common import buffers, off_policy_algorithm

from mmreplay.integrations import sb3
from swaps.plugin import new_path


class Buffer(sb3.DiskReplayBuffer):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options, path=new_path())
        self.reset()  # The tests expect a loaded model to go on with an empty buffer.


class HerBuffer(sb3.DiskHerReplayBuffer, Buffer):
    pass


def swap():
    for module in (buffers, off_policy_algorithm):
        module.DictReplayBuffer = module.NStepReplayBuffer = module.ReplayBuffer = Buffer
    stable_baselines3.HerReplayBuffer = her.HerReplayBuffer = her.her_replay_buffer.HerReplayBuffer = (
        HerBuffer
    )


def may_use_a_buffer(parameters, source):
    is_on_policy = re.search(r"\b(A2C|PPO)\b", parameters)
    return not is_on_policy and re.search(r"SAC|TD3|DDPG|DQN|[Bb]uffer", parameters + source)
