"""Writers, an updater, a consumer and readers keep running through checkpoints and rewinds.

Some of those calls are killed. Each rewind ends a timeline, and its undo shows what that timeline held. Each
process notes the steps that it has written or read, with the timelines that the call may have been in. The
notes are compared at the end.
"""

import itertools
import mmap
import pickle
import random
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

import mmreplay as mr
from campaigns import system, updates, workload
from campaigns.checkpoints.promises import require_no_damage
from campaigns.roles import OnDevice
from campaigns.system import Child, apart, require
from campaigns.workload import TASK
from mmreplay._format.names import CHECKPOINTS
from mmreplay._util.trees import flatten, nest

ROUNDS_A_BUFFER = 12
_CAPACITY = 400
_OPERATIONS = 2500  # About so many file operations are made by either call.

Steps = set[tuple[int, int, int]]
"""Each step's id, its writer, and its count."""


def _steps_in(batch: dict) -> Steps:
    return set(zip(*(batch[name].ravel().tolist() for name in ("ids", "writer", "count")), strict=True))


@dataclass
class _Run:
    """What the processes share. The present timeline is between the two numbers of `timelines`."""

    directory: Path
    kind: str
    timelines: np.ndarray = field(default_factory=lambda: np.frombuffer(mmap.mmap(-1, 16), np.int64))
    turns: np.ndarray = field(default_factory=lambda: np.frombuffer(mmap.mmap(-1, 64), np.int64))
    is_over: np.ndarray = field(default_factory=lambda: np.frombuffer(mmap.mmap(-1, 1), bool))

    @property
    def path(self) -> Path:
        return self.directory / "replay.zarr"

    def task(self, mode: str = "r+") -> mr.Task:
        return mr.open(self.path, mode, sync_every=0.2)[TASK]


def run(directory: Path, rounds: int, rng: random.Random) -> Counter[str]:
    tally: Counter[str] = Counter()
    kinds = itertools.cycle(rng.sample(list(workload.KINDS), len(workload.KINDS)))
    while tally["rounds"] < rounds:
        shared = _Run(directory / "world", next(kinds))
        tally += _play(shared, min(ROUNDS_A_BUFFER, rounds - tally["rounds"]), rng)
        shutil.rmtree(shared.directory)
    return tally


def _play(shared: _Run, rounds: int, rng: random.Random) -> Counter[str]:
    saved = apart(_create, shared)
    begins, ends = [*saved.values()], []  # What each timeline held at its beginning, and at its end.
    tally, taken = Counter(rounds=rounds), []
    with ExitStack() as stack:
        companions = [stack.enter_context(Child(_keep_running, shared, n)) for n in range(len(_COMPANIONS))]
        listed = list(saved)
        for _ in range(rounds):
            _wait_for_turns(shared, companions)
            target = rng.choice(listed) if rng.random() < 0.6 else None
            shared.timelines[1] += target is not None
            chosen = rng.randrange(1, _OPERATIONS) if rng.random() < 0.4 else 0
            with Child(_call, shared, target, chosen) as child:
                child.wait()
            listed, new = apart(_list, shared, list(saved))
            saved |= new
            if target is None:
                taken += [(len(ends), len(ends), steps) for steps in new.values()]
            elif new:
                begins.append(saved[target])
                ends += new.values()
            require(shared.timelines[0] <= len(ends), "a rewind that has returned has left an undo")
            shared.timelines[:] = len(ends)
            tally.update(killed=child.status != 0, rewinds=bool(target and new))
        _wait_for_turns(shared, companions)
        shared.is_over[0] = True
        for companion in companions:
            companion.wait()
    ends.append(apart(_finish, shared))
    notes = [pickle.loads(file.read_bytes()) for file in sorted(shared.directory.glob("notes-*"))]
    _compare(begins, ends, [*itertools.chain(*notes[:2])], [*itertools.chain(taken, *notes[2:])])
    tally["reads"] = sum(map(len, notes[2:]))
    return tally


def _compare(begins: list[Steps], ends: list[Steps], written: list, read: list) -> None:
    held = [begin | end for begin, end in zip(begins, ends, strict=True)]
    starts = [min(end)[0] for end in ends]
    for begin, end, start in zip(begins, ends, starts, strict=True):
        require(
            {step for step in begin if step[0] >= start} <= end, "a timeline keeps its checkpoint's steps"
        )
    for first, last, steps in written:
        timelines = range(first, min(last + 1, len(ends)))
        for step in steps:
            if not any(step in ends[timeline] for timeline in timelines):
                evicting = [timeline for timeline in timelines if step[0] < starts[timeline]]
                require(evicting, f"the acknowledged step {step} is in the buffer or in the undo")
                for timeline in evicting:
                    held[timeline].add(step)
    for first, last, steps in read:
        for timeline in held[first : last + 1]:
            steps = steps - timeline
        require(not steps, f"no read gives a step of an abandoned future, such as {min(steps, default=0)}")


def _wait_for_turns(shared: _Run, companions: list[Child]) -> None:
    wanted, deadline = shared.turns + 3, time.monotonic() + system.PATIENCE_S
    while (shared.turns < wanted)[: len(companions)].any():
        require(not any(companion.has_ended() for companion in companions), "no other process crashes")
        require(time.monotonic() < deadline, "no other process hangs")
        time.sleep(0.005)


# The process that takes checkpoints and rewinds


def _create(shared: _Run) -> dict[str, Steps]:
    with mr.open(shared.path) as buffer:
        task = workload.create(buffer, shared.kind, _CAPACITY)
        workload.Stream(task, None, 100).write(60)
        updates.add_fields(task)
        buffer.checkpoint()
    return _list(shared, [])[1]


def _call(shared: _Run, target: str | None, chosen: int) -> None:
    buffer = mr.open(shared.path)
    stop = buffer[TASK].stop
    system.arm(shared.directory, system.KILL, chosen)
    if target is None:
        require(buffer.checkpoint().stop[TASK] >= stop, "a checkpoint has the steps from before its call")
    else:
        buffer.rewind(target)
        shared.timelines[0] = shared.timelines[1]


def _list(shared: _Run, known: list[str]) -> tuple[list[str], dict[str, Steps]]:
    """Return the ids of the checkpoints, and the steps of those that are new."""
    with mr.open(shared.path) as buffer:
        ids = [each.id for each in buffer.checkpoints()]
    return ids, {id: _stored_steps(shared.path / CHECKPOINTS / id) for id in ids if id not in known}


def _stored_steps(path: Path) -> Steps:
    with mr.open(path, "r") as buffer:
        return _checked(buffer[TASK].read())


def _finish(shared: _Run) -> Steps:
    with mr.open(shared.path, "r") as buffer:
        require_no_damage(buffer)
    return _stored_steps(shared.path)


# The others. Each yields the steps of one call after another.


def _keep_running(shared: _Run, number: int) -> None:
    calls, notes = _COMPANIONS[number](shared), []
    while not shared.is_over[0]:
        first, steps = int(shared.timelines[0]), next(calls)
        notes.append((first, int(shared.timelines[1]), steps))
        shared.turns[number] += 1
        time.sleep(0.01)
    (shared.directory / f"notes-{number}").write_bytes(pickle.dumps(notes))


def _checked(batch: dict) -> Steps:
    workload.check_batch(batch)
    updates.check_batch(batch)
    return _steps_in(batch)


def _write(shared: _Run, number: int) -> Iterator[Steps]:
    stream = workload.Stream(shared.task(), None, number)
    for count in itertools.cycle((1, 1, 1, 6)):
        stream.write(count)
        yield {(stream.last_id - back, number, stream.count - 1 - back) for back in range(count)}


def _update(shared: _Run) -> Iterator[Steps]:
    """It pauses between drawing and updating, as a learner does, so that a rewind can fall in between."""
    task = shared.task()
    for serial in itertools.count(1):
        batch = task.sample(32)
        yield _checked(batch)
        task.update(batch["ids"], state=updates.values(np.full(32, serial), batch["count"]))
        if task.alpha is not None:
            task.update_priorities(batch["ids"], serial % 5 + 1)


def _consume(shared: _Run) -> Iterator[Steps]:
    consumer = shared.task().consumer("learner")
    for turn in itertools.count():
        steps = set()
        with suppress(mr.errors.WaitTimeoutError):
            steps = _checked(consumer.take(4, timeout=0))
        if turn % 10 == 0:
            consumer.ack()
        yield steps


def _read(shared: _Run) -> Iterator[Steps]:
    task = shared.task("r")
    pick = None if task.alpha is None else mr.Prioritized()
    selection = task.select(lambda steps: steps["count"] % 2 == 1)
    batches = task.batches(32, prefetch=2)
    while True:
        yield _checked(task.sample(32, pick=pick))
        yield _checked(task.sample(8, view=mr.Sequence(3)))
        yield _checked(next(batches))
        batch = selection.sample(32)
        require((batch["count"] % 2 == 1).all(), "a selection gives only its own steps")
        yield _checked(batch)


def _mirror(shared: _Run) -> Iterator[Steps]:
    """Without PyTorch, it draws from the task."""
    task = shared.task("r")
    source = task if OnDevice is None else OnDevice(task, "cpu", resident=True)
    while True:
        yield _checked(nest((path, np.asarray(value)) for path, value in flatten(source.sample(32)).items()))


_COMPANIONS: list[Callable[[_Run], Iterator[Steps]]] = [
    partial(_write, number=1),
    partial(_write, number=2),
    _update,
    _consume,
    _read,
    _mirror,
]
