"""Rows a second from three shards, beside NumPy arrays in the RAM of one Ray actor."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import ray
from benchmarks.harness import race, require_free, states

from campaigns.ray_cluster import Nodes
from mmreplay.integrations.ray import ShardedBuffer

TOGETHER = {"states": 256, "pixels": 16}
BATCH = {"states": 256, "pixels": 32}


def _steps(kind: str, scale: int) -> dict[str, np.ndarray]:
    if kind == "states":
        return states(30_000 * scale)
    frames = np.random.default_rng(0).integers(0, 256, (600 * scale + 4, 84, 84), np.uint8)
    stacks = np.lib.stride_tricks.sliding_window_view(frames, 4, axis=0).transpose(0, 3, 1, 2)
    small = {name: array for name, array in states(len(stacks) - 1).items() if "obs" not in name}
    return {"obs": stacks[:-1].copy(), "next_obs": stacks[1:].copy(), **small}


class _InRam:
    def __init__(self, kind: str, scale: int) -> None:
        self.arrays, self.rng = _steps(kind, scale), np.random.default_rng(0)

    def sample(self, count: int) -> dict[str, np.ndarray]:
        rows = self.rng.integers(0, len(self.arrays["rewards"]), count)
        return {name: array.take(rows, axis=0) for name, array in self.arrays.items()}


def _ahead(actor: object, size: int, together: int, calls: int) -> Iterator[dict[str, np.ndarray]]:
    """With some calls always under way, and `together` batches in each."""
    refs = deque(actor.sample.remote(size * together) for _ in range(calls))
    while True:
        refs.append(actor.sample.remote(size * together))
        arrays = ray.get(refs.popleft())
        for first in range(0, size * together, size):
            yield {name: array[first : first + size] for name, array in arrays.items()}


def _using(batches: Callable[[], dict[str, np.ndarray]]) -> Callable[[], object]:
    """A learner reads its batch, and the pages of Ray's object store are mapped only then."""
    return lambda: [array.ravel()[:: max(1024 // array.itemsize, 1)].sum() for array in batches().values()]


def run(directory: Path, nodes: Nodes, scale: int, rounds: int) -> dict[str, float]:
    require_free(directory, 2)
    figures = {}
    for kind, size in BATCH.items():
        steps = _steps(kind, scale)
        actor = ray.remote(num_cpus=0, resources={"node-0": 1})(_InRam).remote(kind, scale)
        with ShardedBuffer(directory / kind, nodes=nodes.ids) as buffer:
            task = buffer.task(kind)
            for shard, rows in zip(
                itertools.cycle(range(3)), np.array_split(range(len(steps["rewards"])), 30)
            ):
                task.writer(shard=shard).extend({name: array[rows] for name, array in steps.items()})
            buffer.flush()
            with task.batches(size, prefetch=TOGETHER[kind]) as batches:
                contenders = {
                    "actor": lambda: ray.get(actor.sample.remote(size)),  # noqa: B023
                    "actor_ahead": _ahead(actor, size, 1, 4).__next__,
                    "actor_batching": _ahead(actor, size, TOGETHER[kind], 2).__next__,
                    "sample": lambda: task.sample(size),  # noqa: B023
                    "batches": batches.__next__,
                }
                times = race({name: _using(call) for name, call in contenders.items()}, rounds, 0.8)
            if kind == "states":
                one, writer = {name: array[:1] for name, array in steps.items()}, task.writer()
                step = {name: array[0] for name, array in one.items()}
                costs = {"len": task.__len__, "extend": lambda: writer.extend(one)}  # noqa: B023
                costs["add"] = lambda: writer.add(step)  # noqa: B023
                for name, time_s in race(costs, rounds, 0.3).items():
                    figures[f"{name}_us"] = round(time_s * 1e6)
        ray.kill(actor)
        figures |= {f"{kind}_{name}_rows_per_s": round(size / time_s) for name, time_s in times.items()}
    return figures
