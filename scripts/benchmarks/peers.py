"""Other libraries' buffers, filled with the same steps, each in its fastest setting."""

import logging
from pathlib import Path
from typing import Any

import cpprb
import numpy as np
import torch
from gymnasium.spaces import Box
from stable_baselines3.common.buffers import ReplayBuffer as Sb3Buffer
from tensordict import TensorDict
from torchrl.data import LazyMemmapStorage, ReplayBuffer

from benchmarks.harness import ACTIONS, OBS

Steps = dict[str, np.ndarray]

# Batches this small are gathered fastest by one thread.
torch.set_num_threads(1)
logging.getLogger("torchrl").setLevel(logging.WARNING)


def cpprb_buffer(steps: Steps, kind: Any = cpprb.ReplayBuffer, **options: Any) -> Any:
    fields = {name: {"shape": array.shape[1:] or 1, "dtype": array.dtype} for name, array in steps.items()}
    buffer = kind(len(steps["obs"]), fields, **options)
    buffer.add(**steps)
    return buffer


def sb3_buffer(steps: Steps) -> Sb3Buffer:
    # Without timeout handling it stores one flag less than the others, and adds faster.
    buffer = Sb3Buffer(
        len(steps["obs"]), Box(-9, 9, (OBS,)), Box(-9, 9, (ACTIONS,)), "cpu", handle_timeout_termination=False
    )
    buffer.observations[:, 0] = steps["obs"]
    buffer.next_observations[:, 0] = steps["next_obs"]
    buffer.actions[:, 0] = steps["actions"]
    buffer.rewards[:, 0] = steps["rewards"]
    buffer.dones[:, 0] = steps["terminals"]
    buffer.full = True
    return buffer


def tensors(steps: Steps) -> TensorDict:
    count = len(next(iter(steps.values())))
    return TensorDict({name: torch.from_numpy(array) for name, array in steps.items()}, [count])


def torchrl_buffer(steps: Steps, directory: Path, **options: Any) -> ReplayBuffer:
    # The plain ReplayBuffer is faster than TensorDictReplayBuffer, which adds an index to each batch.
    data = tensors(steps)
    buffer = ReplayBuffer(storage=LazyMemmapStorage(len(data), scratch_dir=directory), **options)
    buffer.extend(data)
    return buffer
