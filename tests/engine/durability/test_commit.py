import errno
import json
import time

import pytest

import mmreplay as mr
from mmreplay import errors
from mmreplay._engine.durability import store
from mmreplay._engine.durability.commit import commit
from mmreplay._engine.live import appender_setup
from mmreplay._kernel import core
from mmreplay._util import system
from tests.helpers import (
    assert_holds,
    assert_numbered,
    eventually,
    flip,
    linux_only,
    numbered,
    numbered_fields,
    one,
    run_and_die,
)


def record(path, name="a"):
    return json.loads((path / name / "zarr.json").read_text())["attributes"]


class Spy:
    """Stands before a handle's real directory, to note its calls and to make syncs fail."""

    def __init__(self, buffer):
        root = buffer._handle.store.root
        self.real, root.directory = root.directory, self
        self.calls = []
        self.failing = False

    def __getattr__(self, name):
        def call(names, *more):
            self.calls.append((name, more[0] if name == "rename" else names))
            if self.failing and name == "sync" and any("/c." in each for each in names):
                raise self.real.failure(errno.EIO, names[0])
            return getattr(self.real, name)(names, *more)

        return call if name in ("sync", "rename", "remove") else getattr(self.real, name)

    def index(self, call, file):
        return next(i for i, (name, names) in enumerate(self.calls) if name == call and file in names)


def test_commits_by_time(path):
    with mr.open(path, sync_every=0.05) as buffer:
        buffer.task("a").extend(numbered(0, 5))
        eventually(lambda: record(path)["cursor"] == {"start": 0, "stop": 5})
        assert record(path)["synced"] == 5


@pytest.mark.parametrize("sync_every", [3600, None])
def test_evictions_do_not_wait_for_the_time(path, sync_every):
    with mr.open(path, sync_every=sync_every) as buffer:
        task = buffer.task("a", capacity=10_000)
        task.extend(numbered(0, 500_000))
        eventually(lambda: task.disk_bytes() < 1_000_000)
        assert record(path)["synced"] == (500_000 if sync_every else 0)
    assert record(path)["synced"] == 500_000


@pytest.mark.parametrize("sync_every", [5, None])
@pytest.mark.parametrize("steps_a_call", [1, 8])
@pytest.mark.slow
def test_a_writer_does_not_outrun_slow_commits(path, monkeypatch, sync_every, steps_a_call):
    monkeypatch.setattr(appender_setup, "_LEAST_BACKLOG_BYTES", 2 << 20)
    monkeypatch.setattr(store, "commit", lambda *a, **k: (time.sleep(0.2), commit(*a, **k)))
    with mr.open(path, sync_every=sync_every) as buffer:
        task = buffer.task("a", capacity=16, fields=numbered_fields(16_384))
        while (stop := task.stop) < 200:
            if steps_a_call == 1:
                task.add(one(stop, 16_384))
            else:
                task.extend(numbered(stop, stop + steps_a_call, 16_384))
            # One step a file: the window, 2 MiB of evicted steps, and one call's.
            assert 0 < len(list((path / "a/obs").glob("c.*"))) <= 16 + 32 + steps_a_call
        assert_holds(task, 184, 200)


def test_flush_commits_what_others_wrote(buffer, path):
    run_and_die(path, lambda other: other.task("a").extend(numbered(0, 5)))
    assert record(path)["cursor"]["stop"] == 0
    buffer.flush()
    assert record(path)["cursor"]["stop"] == 5


def test_the_order_of_a_commit(path, tiny_chunks):
    with mr.open(path, sync_every=3600) as buffer:
        task = buffer.task("a", capacity=8)
        task.extend(numbered(0, 21))
        spy = Spy(buffer)
        buffer.flush()
        order = [
            spy.index("sync", "a/rewards/c.5"),
            spy.index("rename", "a/rewards/zarr.json"),
            spy.index("sync", "a/rewards"),
            spy.index("rename", "a/zarr.json"),
            spy.index("sync", "a"),
            spy.index("remove", "a/rewards/c.0"),
        ]
        assert order == sorted(set(order))
        spy.calls.clear()
        task.end_episode()
        buffer.flush()
        assert [names for _, names in spy.calls if names] == [["a/_index/forward/c.5"]]


def test_a_failed_sync_is_raised_by_the_next_call_and_deletes_nothing(path, tiny_chunks):
    with mr.open(path, sync_every=0.02) as buffer:
        task = buffer.task("a", capacity=8)
        spy = Spy(buffer)
        spy.failing = True
        task.extend(numbered(0, 21))
        eventually(lambda: buffer._handle.store._failure)
        with pytest.raises(OSError, match=r"Errno 5\]") as raised:
            task.add(one(21))
        assert raised.value.errno == errno.EIO
        assert record(path)["cursor"]["stop"] == 0 and (path / "a/rewards/c.0").exists()
        spy.failing = False
        task.add(one(21))
    with mr.open(path, "r") as buffer:
        assert_holds(buffer["a"], 14, 22)


def test_rows_that_a_failed_sync_lost_are_never_committed(path):
    buffer = mr.open(path, sync_every=3600)
    buffer.task("a").extend(numbered(0, 10))
    spy = Spy(buffer)
    spy.failing = True
    with pytest.raises(errors.StorageError):
        buffer.flush()
    spy.failing = False
    flip(path / "a/rewards/c.0", 4 * 7)
    with pytest.raises(errors.DamagedError, match="step 7"):
        buffer.close()
    assert record(path)["cursor"]["stop"] == 0


@linux_only
def test_more_chunks_than_the_map_budget(buffer, path, tiny_chunks):
    previous = core.set_map_budget(10)
    try:
        task = buffer.task("a")
        task.extend(numbered(0, 2000))
        for number in range(2000, 2020):
            task.add(one(number))
            assert_numbered(task.sample(200))
        assert_numbered(task.sample(20_000))
        with open("/proc/self/maps") as maps:
            assert 0 < sum(f"{path}/a/" in line for line in maps) <= 10
    finally:
        core.set_map_budget(previous)


def test_one_host_at_a_time(buffer, path, monkeypatch):
    own = system.host_number()
    monkeypatch.setattr(system, "host_number", lambda: own ^ 1)
    for mode in ("a", "r"):
        with pytest.raises(OSError, match="open on another host"):
            mr.open(path, mode)
    buffer.close()
    mr.open(path).close()


def test_a_network_file_system_gets_a_warning(tmp_path, path, monkeypatch):
    monkeypatch.setitem(system.NETWORK_FILE_SYSTEMS, core.Directory(str(tmp_path)).file_system, "NFS")
    with pytest.warns(errors.StorageWarning, match=r"network file system \(NFS\)"):
        mr.open(path).close()


def test_a_scratch_handle_does_not_weaken_anothers_promise(path):
    with mr.open(path, sync_every=3600) as buffer, mr.open(path, sync_every=None) as scratch:
        buffer.task("a").extend(numbered(0, 10))
        scratch["a"].resize(5)
        assert record(path)["synced"] == 10


def test_closing_commits_what_a_dead_writer_left_in_a_task_that_was_never_used(path):
    run_and_die(path, lambda buffer: buffer.task("a").extend(numbered(0, 10)))
    mr.open(path).close()
    assert json.loads((path / "a/zarr.json").read_bytes())["attributes"]["cursor"]["stop"] == 10
