"""Print a digest of the seeded batches that each view and each pick gives, from each kind of source.

A change that must not alter any batch is checked by running this on both checkouts, and comparing:

    PYTHONPATH=../before python scripts/seeded_batches.py > before.txt
    PYTHONPATH=. python scripts/seeded_batches.py | diff before.txt -

It uses only the public interface. With `--ray`, the sources are sharded, on a local cluster of Ray's.
"""

import hashlib
import itertools
import sys
import tempfile
from pathlib import Path

import numpy as np
from campaigns import ray_cluster

import mmreplay as mr

VIEWS = {
    "step": None,
    "nstep": mr.NStep(3, 0.9),
    "history": mr.History(3),
    "sequence": mr.Sequence(4),
    "strided": mr.Sequence(4, stride=3),
    "padded": mr.Sequence(6, pad=True),
    "overhanging": mr.Sequence(5, pad=(1, 2), stride=2, mask=True),
    "crossing": mr.Sequence(9, cross_episodes=True),
    "rare": mr.Sequence(150),
    "episode": mr.Episode(),
    "cut episode": mr.Episode(5),
    "offsets": mr.Offsets({"obs": [-2, 0], "rewards": range(3)}),
    "future": mr.Future(0.8),
    "hindsight": mr.Hindsight(np.subtract),
    "final hindsight": mr.Hindsight(np.subtract, "final"),
}
PICKS = {
    "uniform": lambda: None,
    "recent": lambda: mr.Recent(400),
    "prioritized": lambda: mr.Prioritized(0.7),
    "shuffled": mr.Shuffled,
    "ranked": lambda: mr.Shuffled(3, 1, 2),
}


def fields(is_plain):
    goals = {"achieved_goal": mr.Field((), "float64"), "desired_goal": mr.Field((), "float64")}
    plain = {
        "obs": goals,
        "next_obs": goals,
        "rewards": mr.Field((), "float32", mutable=not is_plain),
        "terminals": mr.Field((), "bool"),
        "coin": mr.Field((), "float64"),
    }
    if is_plain:
        return plain
    return plain | {"said": mr.Field((), "str"), "points": mr.Field((None, 2), "float32")}


def fill(task, seed, **writer_options):
    """Write two interleaved streams of short episodes, with one long episode, and give them priorities."""
    random, count = np.random.default_rng(seed), 1500
    x = np.arange(2.0 * count).reshape(count, 2)
    terminals = random.random((count, 2)) < 0.1
    terminals[1320:1475, 0] = False
    steps = {
        "obs": {"achieved_goal": x, "desired_goal": -x},
        "next_obs": {"achieved_goal": x + 2, "desired_goal": -x - 2},
        "rewards": random.random((count, 2)).astype(np.float32),
        "terminals": terminals,
        "coin": random.random((count, 2)),
    }
    if "said" in task.fields:
        steps["said"] = [[f"step {value}" for value in row] for row in x]
        steps["points"] = [[np.full((int(value) % 3, 2), value, np.float32) for value in row] for row in x]
    with task.writer(2, **writer_options) as writer:
        ids = writer.extend(steps).ravel()
    task.prioritize(0.8)
    task.update_priorities(ids, random.random(len(ids)))


def draws(buffer, suffix):
    """Return the calls that a local and a sharded buffer share, by name."""
    a, b = buffer["a"], buffer["b"]
    selection = a.select("coin > 0.3")

    def prefetched(n, **options):
        with a.batches(n, prefetch=4, **options) as batches:
            return {str(number): next(batches) for number in range(4)}

    calls = {
        "task": a.sample,
        "leading axes": lambda n, **options: a.sample((2, n), **options),
        "discards": b.sample,
        "selection": selection.sample,
        "buffer": buffer.sample,
        "shares": lambda n, **options: buffer.sample(n, mix={"a": 1, "b": 2}, **options),
        "each task": lambda n, **options: buffer.sample_tasks(["b", "a"], n, **options),
        "read": lambda n, view, pick: selection.read(view=view),
    }
    if suffix != "sharded":  # How far a client has drawn ahead depends on the timing.
        calls["prefetched"] = prefetched
        calls["mix"] = mr.Mix({selection: 1, b: 2}).sample
    return {f"{name}, {suffix}": call for name, call in calls.items()}


def local_draws(folder):
    from mmreplay.integrations.torch import OnDevice

    for suffix in ("plain", "varied"):
        with mr.open(folder / suffix, seed=0) as buffer:
            for seed, name in enumerate("ab"):
                fill(buffer.task(name, capacity=2500, fields=fields(suffix == "plain")), seed)
            buffer["b"].discard([700, 1001])
            yield from draws(buffer, suffix).items()
            yield f"device, {suffix}", OnDevice(buffer, "cpu").sample
            yield f"resident, {suffix}", OnDevice(buffer["a"], "cpu", resident=True).sample


def sharded_draws(folder):
    from mmreplay.integrations.ray import ShardedBuffer

    with ray_cluster.running(1) as nodes, ShardedBuffer(folder, shards=2, nodes=nodes.ids, seed=0) as buffer:
        for seed, (name, shard) in enumerate(itertools.product("ab", range(2))):
            fill(buffer.task(name, capacity=5000, fields=fields(False)), seed, shard=shard)
        buffer["b"].discard([700, 1001])
        yield from draws(buffer, "sharded").items()


def describe(value):
    """Return text that holds a batch's names in their order, and its dtypes, shapes and values."""
    if isinstance(value, dict):
        return repr([(name, describe(each)) for name, each in value.items()])
    array = np.asarray(value)
    return f"{array.dtype} {array.shape} {array.tolist()}"


def main():
    is_sharded = "--ray" in sys.argv
    if is_sharded:
        ray_cluster.isolate()
    with tempfile.TemporaryDirectory() as folder:
        for source, draw in (sharded_draws if is_sharded else local_draws)(Path(folder)):
            for view, pick in itertools.product(VIEWS, ["uniform"] if source.startswith("read") else PICKS):
                options = {"view": VIEWS[view], "pick": PICKS[pick]()}
                try:
                    text = "".join(describe(draw(n, **options)) for n in (1, 24))
                    outcome = hashlib.sha256(text.encode()).hexdigest()[:16]
                except mr.Error as error:
                    outcome = type(error).__name__
                print(f"{source}; {view}; {pick}: {outcome}")


if __name__ == "__main__":
    main()
