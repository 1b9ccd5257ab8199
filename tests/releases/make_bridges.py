"""Make the archive of what the bridges of release 2 stored. It was run once, under that release.

python make_bridges.py ARCHIVE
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


def store_torchrl():
    """Leave a dump and a state dict from the middle of a pass over 20 steps, and the rest of that pass."""
    with mr.open("torchrl.zarr", seed=0) as buffer:
        replay = replay_buffer(buffer.task("a"), 5, pick=mr.Shuffled())
        replay.extend(TensorDict({"observation": torch.arange(20.0)[:, None]}, [20]))
        replay.sample()
        replay.dumps("dump")
        torch.save(replay.state_dict(), "state.pt")
        with open("rest.json", "w") as file:
            json.dump(replay.sample(15)["index"].tolist(), file)


if __name__ == "__main__":
    with tarfile.open(sys.argv[1], "x:xz") as archive, tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        store_sb3()
        store_torchrl()
        for name in ("snapshots", "backups", "torchrl.zarr", "dump", "state.pt", "rest.json"):
            archive.add(name)
