"""Collectors and a learner run while shards and a node are killed, also in the middle of rewinds.

It also checks the draws from uneven shards.
"""

import os
import random
import signal
import threading
import time
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import ray

import mmreplay as mr
from campaigns import workload
from campaigns.ray_cluster import Nodes, shard_pids
from campaigns.system import require
from mmreplay._util.trees import flatten, nest
from mmreplay.integrations.ray import ShardedBuffer, ShardedTask


def _collect(task: ShardedTask, number: int, shard: int | None, directory: Path) -> None:
    """It notes each acknowledged range in a file, which outlasts it."""
    warnings.simplefilter("ignore", mr.errors.StorageWarning)
    writer, rng, count = task.writer(shard=shard), random.Random(number), 1
    with open(directory / f"acknowledged-{number}", "a", buffering=1) as ledger:
        while not (directory / "stop").exists():
            counts = np.arange(count, count := count + rng.randrange(1, 40))
            steps = workload.steps(np.full(len(counts), number), counts)
            try:
                if rng.random() < 0.5:
                    writer.extend(steps)
                else:
                    for row in range(len(counts)):
                        writer.add(nest((path, array[row]) for path, array in flatten(steps).items()))
                    writer.flush()
                print(counts[0], count, file=ledger)
            except mr.errors.ShardError:
                pass  # Not acknowledged: they may be stored, or not.
            time.sleep(0.01)


def _missing_shard_warnings(caught: list[warnings.WarningMessage]) -> int:
    """Ray's own warnings are caught too, and say nothing."""
    return sum("the others go on" in str(each.message) for each in caught)


def _learn(task: ShardedTask, directory: Path) -> tuple[int, int]:
    """(batches, warnings of a missing shard)."""
    batches = 0
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", mr.errors.StorageWarning)
        task.wait(200, 60)
        while not (directory / "stop").exists():
            workload.check_batch(batch := task.sample(64, pick=mr.Prioritized()))
            task.update_priorities(batch["ids"], batch["count"] % 5 + 1)
            workload.check_batch(task.sample(8, view=mr.Sequence(3)))
            batches += 2
            time.sleep(0.02)
    return batches, _missing_shard_warnings(caught)


def _await(condition, promise: str) -> None:
    deadline = time.monotonic() + 90
    while not condition():
        require(time.monotonic() < deadline, promise)
        time.sleep(0.1)


def kills(directory: Path, nodes: Nodes, rounds: int, rng: random.Random) -> dict[str, int]:
    buffer = ShardedBuffer(path := directory / "kills", nodes=nodes.ids)
    task = buffer.task("steps", roles=workload.FIELD_ROLES)
    task.prioritize()
    collect = ray.remote(num_cpus=0, max_retries=0)(_collect)
    # One on each node, and one on the head that writes to the node which will be killed.
    collectors = [
        collect.options(resources={f"node-{n}": 1}).remote(task, n + 1, None, directory) for n in range(3)
    ]
    on_head = {"resources": {"node:__internal_head__": 0.01}}
    collectors.append(collect.options(**on_head).remote(task, 4, 2, directory))
    learner = ray.remote(num_cpus=0, max_retries=0)(_learn).options(**on_head).remote(task, directory)

    def grows(shards: range | list[int]) -> None:
        before = task.sizes()
        _await(
            lambda: all(task.sizes().get(n, 0) > before.get(n, 0) + 100 for n in shards), "writing goes on"
        )

    grows(range(3))
    for _ in range(rounds):
        os.kill(shard_pids(path)[shard := rng.randrange(3)], signal.SIGKILL)
        grows([shard])
    nodes.kill(2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", mr.errors.StorageWarning)
        _await(
            lambda: 2 not in task.sizes() and _missing_shard_warnings(caught), "a missing shard is warned of"
        )
        grows([0, 1])
        time.sleep(1)
        nodes.start(2)
        _await(lambda: 2 in task.sizes(), "a node that comes back brings its shard")
    collectors[2] = collect.options(resources={"node-2": 1}).remote(buffer["steps"], 5, 2, directory)
    grows(range(3))
    (directory / "stop").touch()
    ray.get(collectors, timeout=60)
    batches, warned = ray.get(learner, timeout=60)
    require(batches and warned, "the learner goes on, and is told")

    buffer.backup(directory / "backup")
    buffer.close()
    with ShardedBuffer(path, nodes=nodes.ids) as resumed:
        workload.check_batch(steps := resumed["steps"].read())
    with ShardedBuffer.restore(directory / "backup", directory / "restored", nodes=nodes.ids[:2]) as restored:
        require(
            np.array_equal(restored["steps"].read()["count"], steps["count"]), "a backup holds every step"
        )
    stored, acknowledged = steps["writer"] << 32 | steps["count"], 0
    require(len(np.unique(stored)) == len(stored), "no step is repeated")
    for number in range(1, 6):
        ranges = np.loadtxt(directory / f"acknowledged-{number}", int, ndmin=2)
        counts = np.concatenate([np.arange(*each) for each in ranges])
        require(np.isin(number << 32 | counts, stored).all(), "no acknowledged step is lost")
        acknowledged += len(counts)
    return {
        "shard_kills": rounds,
        "node_kills": 1,
        "acknowledged": acknowledged,
        "stored": len(stored),
        "batches": batches,
    }


def _collect_through_rewinds(task: ShardedTask, shard: int, directory: Path) -> None:
    writer, count = task.writer(shard=shard), 1
    while not (directory / "stop rewinds").exists():
        steps = workload.steps(np.full(20, shard + 1), np.arange(count, count := count + 20))
        for row in range(20):
            writer.add(nest((path, array[row]) for path, array in flatten(steps).items()))
        writer.flush()
        time.sleep(0.02)


def _marks(task: ShardedTask, batch: dict) -> set[int]:
    """Each shard holds one step of the task "marks", and outside `set_marks` all have the same value."""
    require(len(set(ShardedBuffer.locate(batch["ids"])[0])) == 3, f"every shard of {task} is drawn from")
    return set(batch["mark"].tolist())


def _draw_through_rewinds(buffer: ShardedBuffer, directory: Path) -> int:
    count, marks = 0, buffer["marks"]
    with buffer["steps"].batches(16, view=mr.Sequence(3), pick=mr.Prioritized(), prefetch=4) as batches:
        while not (directory / "stop rewinds").exists():
            workload.check_batch(batch := next(batches))
            buffer["steps"].update_priorities(batch["ids"][:, 0], batch["count"][:, 0] % 5 + 1)
            before = (directory / "marking").read_text()
            drawn = _marks(marks, marks.sample(200))
            if before == (directory / "marking").read_text() and len(before) % 2 == 0:
                require(len(drawn) == 1, f"no batch is a mixture of timelines, but one has the marks {drawn}")
            count += 2
            time.sleep(0.01)
    return count


class _Controller:
    """The client that checkpoints and rewinds. It has a process of its own, so that it can be killed."""

    def __init__(self, buffer: ShardedBuffer, backup: Path) -> None:
        self._buffer, self._backup = buffer, backup

    def pid(self) -> int:
        return os.getpid()

    def checkpoint(self, mark: int) -> None:
        self._buffer.checkpoint({"mark": b"%d" % mark}, keep=2, backup=self._backup)

    def rewind(self) -> None:
        self._buffer.rewind(backup=self._backup)


def rewinds(directory: Path, nodes: Nodes, rounds: int, rng: random.Random) -> dict[str, int]:
    """Each round kills the controller, a shard, or both, during a checkpoint and then during a rewind."""
    buffer = ShardedBuffer(path := directory / "rewinds", nodes=nodes.ids)
    backup, marks = directory / "checkpoints", buffer.task("marks", capacity=3)
    task = buffer.task("steps", roles=workload.FIELD_ROLES)
    task.prioritize()
    on_head = {"num_cpus": 0, "resources": {"node:__internal_head__": 0.01}}

    def set_marks(mark: int) -> None:
        """The file "marking" has an odd length while the shards' marks may differ."""
        with open(directory / "marking", "ab", buffering=0) as file:
            file.write(b".")
            for shard in range(3):
                marks.writer(shard=shard).extend(mark=[mark])
            file.write(b".")

    def disturb(method: str, *arguments: int) -> bool:
        """Return whether the call has returned all the same."""
        controller = ray.remote(_Controller).options(**on_head).remote(buffer, backup)
        _await(lambda: len(task.sizes()) == len(shard_pids(path)) == 3, "all shards run")
        own, shard = ray.get(controller.pid.remote()), shard_pids(path)[rng.randrange(3)]
        victims = rng.choice([[own], [own], [shard], [own, shard]])
        killer = threading.Timer(
            rng.uniform(0, seconds[method]), lambda: [os.kill(pid, signal.SIGKILL) for pid in victims]
        )
        killer.start()
        try:
            with suppress(ray.exceptions.RayActorError):
                ray.get(getattr(controller, method).remote(*arguments))
                return True
            return False
        finally:
            killer.join()

    set_marks(0)
    buffer.checkpoint({"mark": b"0"}, backup=backup)
    collect = ray.remote(max_retries=0, **on_head)(_collect_through_rewinds)
    others = [collect.remote(task, shard, directory) for shard in range(3)]
    _await(lambda: min(task.sizes().values()) > 20, "writing begins")
    buffer.checkpoint({"mark": b"0"}, backup=backup)
    others.append(ray.remote(max_retries=0, **on_head)(_draw_through_rewinds).remote(buffer, directory))
    seconds = {}  # A kill comes within the time that the call takes if it is not disturbed.
    for method, arguments in {"checkpoint": [0], "rewind": []}.items():
        began = time.monotonic()
        getattr(_Controller(buffer, backup), method)(*arguments)
        seconds[method] = time.monotonic() - began
    newest = interrupted = finished = 0
    for mark in range(1, rounds + 1):
        set_marks(mark)
        has_returned = disturb("checkpoint", mark)
        if not has_returned:
            time.sleep(2)  # The shards may still be taking their parts.
        saved = int([each for each in buffer.checkpoints() if not each.is_undo][-1].files["mark"].read_text())
        require(
            saved == mark or (saved == newest and not has_returned), "the newest whole checkpoint survives"
        )
        newest, interrupted = saved, interrupted + (not has_returned)
        set_marks(-mark)
        has_returned = disturb("rewind")
        found = _marks(marks, marks.read())
        require(found == {newest} or (found == {-mark} and not has_returned), "all shards rewind, or none")
        interrupted += not has_returned
        finished += found == {newest} and not has_returned
        ray.get(ray.wait(others, timeout=0)[0])  # It raises the failure of another client.
    (directory / "stop rewinds").touch()
    batches = ray.get(others, timeout=60)[-1]

    set_marks(rounds + 1)
    buffer.checkpoint({"mark": b"last"}, backup=backup)
    workload.check_batch(steps := task.read())
    buffer.close()
    with ShardedBuffer(directory / "empty disks", shards=3, nodes=nodes.ids[:2]) as new:
        require(new.rewind(backup=backup).files["mark"].read_text() == "last", "the backup has the files")
        require(np.array_equal(new["steps"].read()["count"], steps["count"]), "the backup has the steps")
    return {
        "checkpoints_and_rewinds": 2 * rounds,
        "interrupted": interrupted,
        "rewinds_finished_by_others": finished,
        "batches_meanwhile": batches,
    }


def frequencies(directory: Path, nodes: Nodes, draws: int) -> dict[str, float]:
    """Against one ordinary buffer with the same steps. Deviations are in standard deviations."""
    worst = 0.0
    with (
        ShardedBuffer(directory / "uneven", nodes=nodes.ids, seed=0) as buffer,
        mr.open(directory / "one") as one,
    ):
        task, model, first = buffer.task("a"), one.task("a"), 0
        for each in (task, model):
            each.prioritize(1)
        for shard, lengths in enumerate([[2], [1, 1, 3, 9], [30, 30, 2, 60]]):
            x = np.arange(first, first := first + sum(lengths))
            steps = {"x": x, "rewards": x / 1, "terminals": np.isin(x - x[0] + 1, np.cumsum(lengths))}
            task.update_priorities(task.writer(shard=shard).extend(steps), (x % 4) * (9 - 4 * shard))
            model.extend(steps)
        priorities = np.arange(first) % 4 * np.repeat([9, 5, 1], [2, 14, 122])
        for view in (None, mr.NStep(3, 0.9), mr.Sequence(8), mr.Sequence(25), mr.Episode()):
            starts = model.read(view=view)["x"].reshape(len(model.read(view=view)["ids"]), -1)[:, 0]
            for pick in (None, mr.Prioritized(1)):
                chances = np.zeros(first)
                chances[starts] = priorities[starts] if pick else 1
                chances /= chances.sum()
                counts = np.zeros(first)
                for _ in range(draws // 500):
                    batch = task.sample(500, view=view, pick=pick, fields="x")
                    np.add.at(counts, drawn := batch["x"].reshape(500, -1)[:, 0], 1)
                    if pick:
                        wanted = priorities[drawn].min() / priorities[drawn]
                        require(
                            np.allclose(batch["weights"].ravel(), wanted), "the weights are the cluster's"
                        )
                require(not counts[chances == 0].any(), f"only what exists is drawn, with {view}")
                spread = np.sqrt(counts.sum() * chances * (1 - chances))[chances > 0]
                worst = max(worst, (np.abs(counts - counts.sum() * chances)[chances > 0] / spread).max())
                require(worst < 5, f"the frequencies are right, with {view} and {pick}")
    return {"largest_deviation": round(float(worst), 2)}
