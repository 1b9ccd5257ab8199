"""Make the archives of what the bridges of release 2 stored. It was run once for each, under that release.

python make_bridges.py bridges-2.tar.xz
python make_bridges.py torchrl-pass-2.tar.xz
"""

import json
import os
import sys
import tarfile
import tempfile

import gymnasium as gym
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from tensordict import TensorDict
from torchrl.data import SamplerWithoutReplacement

import mmreplay as mr
from mmreplay.integrations.sb3 import Checkpoints, DiskReplayBuffer
from mmreplay.integrations.torchrl import replay_buffer


def store_sb3():
    """Leave checkpoints after 10 and 20 steps, as snapshots and as backups."""
    for name, dest in [("snapshots", "snapshots"), ("backups", f"file://{os.getcwd()}/backups")]:
        model = DQN(
            "MlpPolicy",
            VecNormalize(DummyVecEnv([lambda: gym.make("CartPole-v1")])),
            buffer_size=100,
            learning_starts=5,
            train_freq=1,
            policy_kwargs={"net_arch": [4]},
            replay_buffer_class=DiskReplayBuffer,
            replay_buffer_kwargs={"path": f"{name}.zarr"},
            seed=0,
        )
        model.learn(20, Checkpoints(dest, every=10)).replay_buffer.close()


def store_torchrl(**options):
    """Leave a dump and a state dict after 5 of 20 steps were drawn, and the ids of the next 15."""
    with mr.open("torchrl.zarr", seed=0) as buffer:
        replay = replay_buffer(buffer.task("a"), 5, **options)
        replay.extend(TensorDict({"observation": torch.arange(20.0)[:, None]}, [20]))
        replay.sample()
        replay.dumps("dump")
        torch.save(replay.state_dict(), "state.pt")
        with open("rest.json", "w") as file:
            json.dump(replay.sample(15)["index"].tolist(), file)


if __name__ == "__main__":
    with tarfile.open(sys.argv[1], "x:xz") as archive, tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        names = ["torchrl.zarr", "dump", "state.pt", "rest.json"]
        if sys.argv[1].endswith("bridges-2.tar.xz"):
            store_sb3()
            store_torchrl(pick=mr.Shuffled())  # Release 2 saved no pass for a pick.
            names += ["snapshots", "backups"]
        else:
            store_torchrl(sampler=SamplerWithoutReplacement())
        for name in names:
            archive.add(name)
