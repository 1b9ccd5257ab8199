"""Writers are killed and interrupted at random instructions."""

import ctypes
import os
import random
import signal
import time

import numpy as np
import pytest

import mmreplay as mr
from mmreplay import errors
from tests.helpers import FORK, assert_holds, eventually, finish, numbered, numbered_fields, start

WIDTH = 600
FIELDS = {"who": mr.Field((), "int64"), "count": mr.Field((), "int64"), "obs": mr.Field(WIDTH, "int64")}
MOST_STEPS = 2_000_000


def steps_of(who, first, count):
    counts = np.arange(first, first + count)
    return {"who": np.full(count, who), "count": counts, "obs": obs_of(who << 32 | counts)}


def obs_of(names):
    """Four frames, of which each step shares three with the one before."""
    return (names[:, None] + np.arange(4)).repeat(WIDTH // 4, axis=1)


def assert_whole(batch):
    assert (batch["obs"] == obs_of(batch["who"] << 32 | batch["count"])).all()


def shared(count):
    return np.frombuffer(FORK.RawArray(ctypes.c_int64, count), np.int64)


def write_until_killed(path, who, acknowledged, children, done):
    """Notes, in memory that outlives it, which step each returned id belongs to."""
    task = mr.open(path, sync_every=0.02)["task"]
    rng = random.Random(who)
    count = 0
    while task.stop < MOST_STEPS - 1000:
        # 40 rows go the way without the GIL, and hold the lock for long.
        rows = rng.choice([1, 1, 1, 5, 40])
        steps = steps_of(who, count, rows)
        ids = task.extend(steps) if rows > 1 else task.add({name: array[0] for name, array in steps.items()})
        acknowledged[np.atleast_1d(ids)] = who << 32 | steps["count"]
        if count == 0 and who % 2:
            if (child := os.fork()) == 0:
                try:
                    eventually(lambda: done[0], 900)
                finally:
                    os._exit(0)
            children[who] = child
        count += rows
        time.sleep(rng.choice([0, 0, 0.001]))
    signal.pause()


def read_until_told(path, seen, done):
    """Follows the log, noting each step that it catches, and samples meanwhile."""
    task = mr.open(path, "r")["task"]
    task.wait(1)
    position = 0
    while not done[0]:
        assert_whole(task.sample(32))
        try:
            batch = task.read(np.arange(max(position, task.start), task.stop))
        except errors.IdError:
            continue
        assert_whole(batch)
        seen[batch["ids"]] = batch["who"] << 32 | batch["count"]
        position = batch["ids"].max(initial=position - 1) + 1


@pytest.mark.parametrize("options", [{}, {"codec": "zstd"}, {"dedupe": True, "stack": 4}])
@pytest.mark.slow
def test_three_writers_are_killed_while_a_reader_samples(path, options):
    with mr.open(path) as buffer:
        buffer.task("task", capacity=3000, fields={**FIELDS, "obs": mr.Field(WIDTH, "int64", **options)})
    acknowledged, seen, children, done = shared(MOST_STEPS), shared(MOST_STEPS), shared(1000), shared(1)
    rng = random.Random(0)
    reader = start(read_until_told, path, seen, done)
    writers = [start(write_until_killed, path, who, acknowledged, children, done) for who in (1, 2, 3)]
    watcher, statuses = mr.open(path, "r"), set()
    try:
        for who in range(4, 64):
            # Nobody hangs, whichever lock the last victim held.
            target = min(watcher["task"].stop + rng.randrange(1, 600), MOST_STEPS - 1000)
            eventually(lambda target=target: watcher["task"].stop >= target)
            victims = range(3) if who % 20 == 0 else [rng.randrange(3)]
            for victim in victims:
                writers[victim].kill()
                statuses.add(os.waitpid(writers[victim].pid, 0)[1])
            for victim in victims:
                writers[victim] = start(
                    write_until_killed, path, who + 100 * victim, acknowledged, children, done
                )
    finally:
        for pid in [writer.pid for writer in writers]:
            os.kill(pid, signal.SIGKILL)
            statuses.add(os.waitpid(pid, 0)[1])
        done[0] = 1
        watcher.close()
    finish(reader)
    assert set(map(os.waitstatus_to_exitcode, statuses)) == {-signal.SIGKILL}, "a writer ended by itself"
    assert (children > 0).sum() > 5

    with mr.open(path) as buffer:
        task = buffer["task"]
        assert task.stop > 3 * 3000
        assert buffer.verify() == []
        batch = task.read()
        assert_whole(batch)
        seen[batch["ids"]] = batch["who"] << 32 | batch["count"]
        assert not acknowledged[task.stop :].any()
        acknowledged, seen = acknowledged[: task.stop], seen[: task.stop]
    # No step is lost: each that was acknowledged is what the reader found under its id.
    both = (acknowledged > 0) & (seen > 0)
    assert both.mean() > 0.5 and (acknowledged[both] == seen[both]).all()
    # None is repeated or skipped: a writer's steps count up from 0, and only its last call is in doubt.
    known = np.maximum(acknowledged, seen)
    for who in np.unique(known[known > 0] >> 32):
        counts = known[known >> 32 == who] & 0xFFFFFFFF
        assert (np.diff(counts) > 0).all()
        sure = acknowledged[acknowledged >> 32 == who] & 0xFFFFFFFF
        assert sure.tolist() == list(range(len(sure))) and len(counts) - len(sure) <= 40


def test_a_writer_dies_holding_the_lock_while_its_forked_child_lives(path):
    with mr.open(path) as buffer:
        buffer.task("task", fields=FIELDS, capacity=50_000)
    child = shared(1)

    def main():
        task = mr.open(path)["task"]
        if (pid := os.fork()) == 0:
            time.sleep(60)
            os._exit(0)
        child[0] = pid
        steps = steps_of(1, 0, 5000)
        while True:
            task.extend(steps)

    def lock_word():
        return np.fromfile(path / "_runtime" / "cursor-0", np.int64, 6)[5]

    with mr.open(path) as buffer:
        task = buffer["task"]
        writer = start(main)
        try:
            while True:
                eventually(lock_word)
                os.kill(writer.pid, signal.SIGSTOP)
                os.waitpid(writer.pid, os.WUNTRACED)
                if lock_word():
                    break
                os.kill(writer.pid, signal.SIGCONT)
            assert len(task.read(fields=[])["ids"]) == len(task)  # Reading does not wait.
            writer.kill()
            os.waitpid(writer.pid, 0)
            assert task.extend(steps_of(2, 0, 3))[0] % 5000 == 0
            buffer.flush()
            assert buffer.verify() == []
        finally:
            os.kill(child[0], signal.SIGKILL)


@pytest.mark.parametrize(
    ("rows", "options"),
    [(1, {}), (7, {}), (3000, {}), (1, {"dedupe": True}), (7, {"dedupe": True, "codec": "lz4"})],
)
@pytest.mark.slow
def test_ctrl_c_inside_add_and_extend(path, rows, options):
    def main():
        armed = False

        def interrupt(*_):
            if armed:
                raise KeyboardInterrupt

        signal.signal(signal.SIGINT, interrupt)
        with mr.open(path, sync_every=0.02) as buffer:
            task = buffer.task("a", capacity=10_000, fields=numbered_fields(20, **options))
            task.extend(numbered(0, rows, width=20))
            ready[0] = 1
            for _ in range(150):
                try:
                    armed = True
                    while True:
                        acknowledged = task.stop
                        steps = numbered(acknowledged, acknowledged + rows, width=20)
                        task.extend(steps) if rows > 1 else task.add({k: v[0] for k, v in steps.items()})
                except KeyboardInterrupt:
                    armed = False
                assert task.stop % rows == 0
            task.extend(numbered(task.stop, task.stop + 1, width=20))
            assert_holds(task, max(task.stop - 10_000, 0), task.stop)
            assert buffer.verify() == []
            # The stream moved on with every step that was stored, so all of them are one episode.
            newest = max((path / "a/_index/links").glob("c.*"), key=lambda file: int(file.name.split(".")[1]))
            links = np.fromfile(newest, np.uint32)
            assert links.reshape(-1, 4)[:, 2].max() == task.stop - 1
        signal.signal(signal.SIGINT, signal.SIG_IGN)

    ready = shared(1)
    process = start(main)
    eventually(lambda: ready[0])
    rng = random.Random(rows)
    while process.is_alive():
        time.sleep(0.001 + rng.random() * 0.003)
        os.kill(process.pid, signal.SIGINT)
    finish(process)


@pytest.mark.slow
def test_kills_during_creation_commit_resize_and_drop(tmp_path):
    def main(path):
        while True:
            with mr.open(path) as buffer:
                for task in (buffer.task("kept"), buffer.task("dropped")):
                    task.extend(numbered(task.stop, task.stop + 3000))
                    task.resize(2000 + task.stop % 7000)
                buffer.drop("dropped")

    rng = random.Random(0)
    for attempt in range(60):
        path = tmp_path / str(attempt // 4)
        process = start(main, path)
        time.sleep(rng.random() * 0.1)
        process.kill()
        finish(process, -signal.SIGKILL)
        for mode in ("r", "a") if (path / "zarr.json").exists() else ("a",):
            with mr.open(path, mode) as buffer:
                assert buffer.verify() == []
                for task in map(buffer.task, buffer.tasks):
                    assert task.stop % 3000 == 0
                    if task.stop:
                        assert_holds(task, task.start, task.stop)
                if mode == "a":
                    assert set(os.listdir(path)) == {"zarr.json", "_runtime", *buffer.tasks}
