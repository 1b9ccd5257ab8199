"""Training with Stable-Baselines3, on its own buffer and on the durable one.

These are means, so that commits count.
"""

import statistics
from pathlib import Path

import torch
from train_sac import new_model

from benchmarks.harness import seconds
from benchmarks.report import Report, duration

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
    stock_s, ours_s = (statistics.mean(values) / STEPS_A_ROUND for values in times.values())
    report.table(
        ["a step with `DiskReplayBuffer`", "with the stock buffer", "ratio"],
        [[duration(ours_s), duration(stock_s), report.at_most(ours_s / stock_s, 1.02)]],
    )
    models["DiskReplayBuffer"].replay_buffer.close()
