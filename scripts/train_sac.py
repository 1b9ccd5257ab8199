"""Train Stable-Baselines3's SAC on Pendulum-v1 with a durable buffer. Kill it and run it again: it resumes.

    pip install ".[sb3]"
    python scripts/train_sac.py [--dir DIRECTORY] [--steps N]

The exit status is 1 if the final mean return is below -250.
"""

import argparse
import os
import sys
from pathlib import Path

import gymnasium as gym
import torch
from stable_baselines3 import SAC
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from mmreplay.integrations.sb3 import DiskReplayBuffer

ENV_ID = "Pendulum-v1"
TARGET_RETURN = -250
SAVE_EVERY_STEPS = 400


def new_model(directory: Path | None, seed: int = 0) -> SAC:
    """Without a directory, it has the stock buffer."""
    return SAC(
        "MlpPolicy",
        ENV_ID,
        learning_rate=1e-3,
        policy_kwargs={"net_arch": [64, 64]},
        replay_buffer_class=directory and DiskReplayBuffer,
        replay_buffer_kwargs=directory and {"path": directory / "replay.zarr"},
        seed=seed,
        device="cpu",
    )


def save(model: SAC, file: Path) -> None:
    """Whole or not at all. The buffer needs no saving."""
    with open(partial := file.with_suffix(".partial"), "wb") as opened:
        model.save(opened)
        opened.flush()
        os.fsync(opened.fileno())
    partial.replace(file)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--dir", type=Path, default=Path("runs/sac"), help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=5000, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    directory, file = arguments.dir.resolve(), arguments.dir / "model.zip"

    if file.exists():
        model = SAC.load(
            file, gym.make(ENV_ID), "cpu", replay_buffer_kwargs={"path": directory / "replay.zarr"}
        )
        # Or it would start the same episodes again.
        model.set_random_seed(arguments.seed + model.num_timesteps)
    else:
        model = new_model(directory, arguments.seed)
    print(
        f"Starting at step {model.num_timesteps}, with {model.replay_buffer.size()} steps stored", flush=True
    )
    while model.num_timesteps < arguments.steps:
        model.learn(min(SAVE_EVERY_STEPS, arguments.steps - model.num_timesteps), reset_num_timesteps=False)
        save(model, file)
        print(f"Saved the model at step {model.num_timesteps}", flush=True)

    env = Monitor(gym.make(ENV_ID))
    env.reset(seed=arguments.seed)
    mean, _ = evaluate_policy(model, env, n_eval_episodes=30)
    print(f"Mean return: {mean:.1f}")
    return int(mean < TARGET_RETURN)


if __name__ == "__main__":
    sys.exit(main())
