"""The calls of the groups `states`, `views` and `pixels`, beside another release. See `releases.py`."""

import itertools
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import mmreplay as mr
from benchmarks.atari import play
from benchmarks.harness import STEPS, require_free, states
from benchmarks.releases import compare
from benchmarks.report import Report


def run(directory: Path, report: Report, steps: int = STEPS) -> None:
    require_free(directory, 3)
    compare("baseline", directory, report, steps, {"`add`": 1.05, "`sample(256)`": 1.05})


def calls(buffer: mr.Buffer, count: int) -> dict[str, Callable[[], object]]:
    steps = states(count)
    task, growing, prioritized = (buffer.task(name, capacity=count) for name in "abc")
    for each in (task, growing, prioritized):
        each.extend(steps)
    prioritized.prioritize(alpha=0.6)
    names = [f"task-{number}" for number in range(16)]
    for seed, name in enumerate(names):
        buffer.task(name, capacity=count // 50).extend(states(count // 50, seed))
    there, back, actions = steps["obs"][0].copy(), steps["obs"][1].copy(), steps["actions"][0].copy()
    moves = itertools.cycle([(there, back), (back, there)])
    priorities, pick = np.random.default_rng(0).random(256, np.float32), mr.Prioritized(beta=0.4)
    sequence, n_step = mr.Sequence(64), mr.NStep(3, gamma=0.99)

    def add() -> None:
        obs, next_obs = next(moves)
        growing.add(
            obs=obs, actions=actions, rewards=1.0, next_obs=next_obs, terminals=False, truncations=False
        )

    vector = buffer.task("vector", capacity=count).writer(4096)
    rows = {name: np.resize(values, (4096, *values.shape[1:])) for name, values in steps.items()}
    rows["next_obs"] = rows["obs"]
    return {
        "`sample(256)`": lambda: task.sample(256),
        "`add`": add,
        "prioritized `sample(256)` and update": lambda: prioritized.update_priorities(
            prioritized.sample(256, pick=pick)["ids"], priorities
        ),
        "16 sequences of 64": lambda: task.sample(16, view=sequence),
        "`sample(256)` with `NStep(3)`": lambda: task.sample(256, view=n_step),
        "`sample_tasks`: 64 steps of each of 16": lambda: buffer.sample_tasks(names, 64),
        "vector `add` of 4,096": lambda: vector.add(rows),
        **pixel_calls(buffer, count // 500),
    }


def pixel_calls(buffer: mr.Buffer, count: int) -> dict[str, Callable[[], object]]:
    steps, found = play("Pong", count), {}
    fields = {name: mr.Field(array.shape[1:], array.dtype) for name, array in steps.items()}
    for name, codec in (("deduplicated", None), ("with zstd", "zstd")):
        obs = mr.Field((4, 84, 84), "uint8", dedupe=True, stack=4, codec=codec)
        task = buffer.task(name, fields={**fields, "obs": obs})
        for _ in range(10):
            task.extend(steps)
        found[f"`sample(32)` of Atari frames, {name}"] = partial(task.sample, 32)
    return found
