"""Train Stable-Baselines3's SAC on Pendulum-v1 with a durable buffer. Kill it and run it again: it resumes.

    pip install ".[sb3]"
    python scripts/train_sac.py [--dir DIRECTORY] [--backup FOLDER_OR_URL] [--steps N]

The model and the buffer go back to their last checkpoint together. On a new machine, it is fetched from the
backup. The exit status is 1 if the final mean return is below -250.
"""

import argparse
import sys
from pathlib import Path

import gymnasium as gym
import torch
from stable_baselines3 import SAC
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from mmreplay.integrations.sb3 import Checkpoints, DiskReplayBuffer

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


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--dir", type=Path, default=Path("runs/sac"), help="default: %(default)s")
    parser.add_argument("--backup", help="default: the folder 'backup' in --dir")
    parser.add_argument("--steps", type=int, default=5000, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    directory = arguments.dir.resolve()

    checkpoints = Checkpoints(arguments.backup or directory / "backup", every=SAVE_EVERY_STEPS)
    model = checkpoints.restore(SAC, gym.make(ENV_ID), directory / "replay.zarr", device="cpu")
    model = model or new_model(directory, arguments.seed)
    print(
        f"Starting at step {model.num_timesteps}, with {model.replay_buffer.size()} steps stored", flush=True
    )
    model.verbose = 1
    model.learn(arguments.steps - model.num_timesteps, checkpoints, reset_num_timesteps=False)

    env = Monitor(gym.make(ENV_ID))
    env.reset(seed=arguments.seed)
    mean, _ = evaluate_policy(model, env, n_eval_episodes=30)
    print(f"Mean return: {mean:.1f}")
    return int(mean < TARGET_RETURN)


if __name__ == "__main__":
    sys.exit(main())
