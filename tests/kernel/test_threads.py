"""Large batches are made on several threads, and no result depends on how many."""

import itertools
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import mmreplay as mr
from mmreplay import errors
from mmreplay._kernel import core
from tests.helpers import (
    assert_numbered,
    assert_same,
    eventually,
    finish,
    linux_only,
    numbered,
    numbered_fields,
    start,
)

COUNT = 20_000
CORES = [] if core.IS_PORTABLE else sorted(os.sched_getaffinity(0))
by_name = pytest.mark.skipif(core.IS_PORTABLE, reason="only Linux's own build names and places its threads")


@pytest.fixture(autouse=True)
def no_settings(monkeypatch):
    for name in ("OMP_NUM_THREADS", "MMREPLAY_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def task(buffer):
    (task := buffer.task("a", capacity=COUNT)).extend(numbered(0, COUNT))
    for _ in range(3):  # Until it counts as being in memory.
        task.sample(100)
    return task


def helpers():
    found = []
    for thread in Path("/proc/self/task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):  # Another kind of thread may just have ended.
            if (thread / "comm").read_text() == "mmreplay-copy\n":
                found.append(int(thread.name))
    return found


def in_a_child(function):
    """It begins without helpers, even if this process has some."""
    finish(start(function))


@pytest.mark.parametrize(
    ("width", "n", "options"), [(3, 12_000, {}), (3000, 300, {}), (1000, 900, {"dedupe": True})], ids=str
)
def test_any_number_gives_the_same_batch(path, buffer, monkeypatch, width, n, options):
    for name in "ab":
        task = buffer.task(
            name,
            capacity=2000,
            fields=numbered_fields(width, **options) | {"terminals": mr.Field((), "bool")},
        )
        task.extend(numbered(0, 2500, width), terminals=np.arange(2500) % 9 == 8)
    runs = []
    for threads in (1, 2, 7):
        monkeypatch.setenv("MMREPLAY_NUM_THREADS", str(threads))
        with mr.open(path, "r", seed=0) as reader:
            views = [None, None, mr.NStep(3, 0.9), mr.History(2), mr.Sequence(5, pad=True)]
            runs.append(
                {
                    str(i): each.sample(n, view=view)
                    for i, (view, each) in enumerate(itertools.product(views, [reader["a"], reader]))
                }
            )
        assert_numbered(runs[-1]["2"])
        assert_same(runs[-1], runs[0])
    assert core.IS_PORTABLE or len(helpers()) > 1  # That build gives its threads no name.


@pytest.mark.parametrize("budget", [1, 10])
@pytest.mark.slow
def test_chunks_that_are_not_mapped(task, monkeypatch, budget):
    monkeypatch.setenv("MMREPLAY_NUM_THREADS", "3")
    wanted = task.read(ids := np.random.default_rng(0).integers(COUNT - 5, size=COUNT), view=mr.NStep(3, 0.5))
    before = core.set_map_budget(budget)
    try:
        task._handle.last_log.release()
        assert_numbered(task.sample(COUNT))
        assert_same(task.read(ids, view=mr.NStep(3, 0.5)), wanted)
    finally:
        core.set_map_budget(before)


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int8"])
def test_single_rewards_are_summed_as_any_others(buffer, monkeypatch, dtype):
    """They have a loop of their own, for windows that keep their stride."""
    monkeypatch.setenv("MMREPLAY_NUM_THREADS", "3")
    rng = np.random.default_rng(0)
    fields = {
        name: {"rewards": mr.Field(shape, dtype), "terminals": mr.Field((), "bool")}
        for name, shape in (("a", ()), ("b", 2))
    }
    writers = [buffer.task(name, capacity=9000, fields=own).writer(20) for name, own in fields.items()]
    for _ in range(500):
        rewards, ends = (rng.standard_normal(20) * 3).round(1).astype(dtype), rng.random(20) < 0.1
        where = rng.random(20) < 0.9 if rng.random() < 0.1 else None
        for writer, own in zip(writers, (rewards, np.stack([rewards] * 2, 1)), strict=True):
            writer.add(rewards=own, terminals=ends, where=where)
    single, double = (buffer[name].read(view=mr.NStep(4, 0.9)) for name in "ab")
    for name in ("rewards", "discounts"):
        assert single[name].tobytes() == double[name][:, 0].tobytes()
    assert len(single["ids"]) > 8000 and (single["terminals"] == double["terminals"]).all()


@pytest.mark.parametrize(
    ("settings", "cores", "expected"),
    [
        ({}, CORES[:2], len(CORES[:2]) - 1),
        ({}, CORES[:1], 0),
        ({"OMP_NUM_THREADS": "1"}, CORES, 0),
        ({"OMP_NUM_THREADS": " 1,4"}, CORES, 0),
        ({"OMP_NUM_THREADS": "16"}, CORES[:1], 0),
        ({"OMP_NUM_THREADS": "many"}, CORES[:2], len(CORES[:2]) - 1),
        ({"OMP_NUM_THREADS": "1", "MMREPLAY_NUM_THREADS": "4"}, CORES[:1], 3),
    ],
    ids=str,
)
@by_name
def test_how_many_there_are(task, settings, cores, expected):
    def child():
        os.environ.update(settings)
        os.sched_setaffinity(0, cores)
        for view in (None, None, mr.NStep(3, 0.9)):
            task.sample(256, view=view)
        assert helpers() == []
        for _ in range(5):
            assert_numbered(task.sample(100_000))
        assert len(helpers()) == expected

    task.sample(100_000)
    in_a_child(child)


@by_name
def test_they_follow_the_callers_affinity(task):
    def child():
        os.environ["MMREPLAY_NUM_THREADS"] = "2"
        for cores in ({CORES[0]}, {CORES[-1]}):
            os.sched_setaffinity(0, cores)
            eventually(lambda: task.sample(10**6) and [*map(os.sched_getaffinity, helpers())] == [cores])  # noqa: B023

    in_a_child(child)


@pytest.mark.parametrize("value", ["0", "-1", "two", "65", "9" * 5000])
def test_a_wrong_setting_is_refused(task, monkeypatch, value):
    monkeypatch.setenv("MMREPLAY_NUM_THREADS", value)
    with pytest.raises(errors.ArgumentError, match="MMREPLAY_NUM_THREADS must be from 1 to 64"):
        task.sample(COUNT)


def test_other_threads_run_meanwhile(task):
    def child():
        for _ in range(3):
            task.sample(COUNT)
        sys.setswitchinterval(1000)  # Now only a call that lets go of the GIL lets another thread in.
        go, ran = threading.Event(), []
        threading.Thread(target=lambda: go.wait() and ran.append(True)).start()
        go.set()
        assert not ran
        assert any(task.sample(10**6) and ran for _ in range(50))

    in_a_child(child)


@linux_only
@pytest.mark.slow
def test_callers_share_them_while_chunks_are_evicted_and_the_process_forks(buffer, task, monkeypatch):
    monkeypatch.setenv("MMREPLAY_NUM_THREADS", "4")
    done = threading.Event()

    def child():
        maps = Path("/proc/self/maps").read_text().splitlines()
        assert not [line for line in maps if f"{buffer.path}/a/obs" in line and "deleted" not in line]
        for _ in range(3):
            assert_numbered(task.sample(COUNT))

    def draw(view):
        while not done.is_set():
            batch = task.sample(COUNT, view=view)
            sums = batch["ids"] if view is None else 2 * batch["ids"] + 1
            assert (batch["rewards"] == sums).all() and (batch["obs"][:, 2] == batch["ids"]).all()

    with ThreadPoolExecutor() as pool:
        drawing = [pool.submit(draw, view) for view in (None, None, mr.NStep(2, 1))]
        try:
            for _ in range(20):
                task.extend(numbered(task.stop, task.stop + 7000))
                buffer.flush()
                in_a_child(child)
        finally:
            done.set()
        for future in drawing:
            future.result()
