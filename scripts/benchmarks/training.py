"""Training with Stable-Baselines3, on its own buffer and on the durable one."""

import statistics
from pathlib import Path

import torch
from train_sac import new_model

from benchmarks.harness import Report, seconds

ROUNDS, STEPS_A_ROUND = 150, 20


def run(directory: Path, report: Report) -> None:
    torch.set_num_threads(1)
    models = {"stock ReplayBuffer": new_model(None), "DiskReplayBuffer": new_model(directory)}
    for model in models.values():
        model.learn(200)
    # Short turns, so that both meet the same noise. Totals, so that the commits count.
    times: dict[str, list[float]] = {name: [] for name in models}
    for turn in range(ROUNDS):
        for name in sorted(models, reverse=bool(turn % 2)):
            times[name].append(seconds(lambda: models[name].learn(STEPS_A_ROUND, reset_num_timesteps=False)))  # noqa: B023
    means = {name: statistics.mean(values) / STEPS_A_ROUND for name, values in times.items()}
    report.times("A step of SAC on Pendulum-v1, [64, 64] network, one thread", means)
    report.at_most(
        "time over the stock buffer's", means["DiskReplayBuffer"] / means["stock ReplayBuffer"], 1.02
    )
    models["DiskReplayBuffer"].replay_buffer.close()
