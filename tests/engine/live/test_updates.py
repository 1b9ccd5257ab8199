"""A step's update is seen, and left by a kill, wholly or not at all."""

import itertools
import os
import shutil
import signal
import struct
import threading
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
import zarr

import mmreplay as mr
from mmreplay._engine.live.log import TaskLog
from mmreplay._util.trees import flatten, nest
from mmreplay.formats import export_data
from tests.helpers import assert_same, eventually, extra, finish, start

WIDTH, STEPS = 4096, 24
IDS = np.arange(STEPS)
FIELDS = {
    "obs": mr.Field((), "int64"),
    "actions": mr.Field(3, "uint8", codec="zstd"),
    "rewards": mr.Field((), "float32", mutable=True),
    "terminals": mr.Field((), "bool"),
    "state": mr.Field(WIDTH, "float32", mutable=True),
    "next_state": mr.Field(2, "float32", mutable=True),
}
VIEWS = [
    None,
    mr.NStep(1, 1.0),
    mr.Sequence(3),
    mr.Sequence(5, pad=True),
    mr.History(2),
    mr.Episode(),
    mr.Future(0.5),
    mr.Offsets({"state": [0]}),
]


def version(number, count=STEPS):
    """Every element of every mutable field tells which update it is from."""
    return {name: np.full((count, *f.shape), number, f.dtype) for name, f in FIELDS.items() if f.mutable}


def first_steps():
    return version(1) | {"obs": IDS, "actions": np.ones((STEPS, 3), np.uint8), "terminals": IDS % 6 == 5}


def create(buffer, name="a", **options):
    task = buffer.task(name, fields=FIELDS, **options)
    task.extend(first_steps())
    task.prioritize(1)
    buffer.flush()
    return task


def torn(batch):
    """Return how many rows have elements of several updates."""
    rewards = np.asarray(batch["rewards"]).reshape(-1, 1)
    others = [np.asarray(batch[name]).reshape(len(rewards), -1) for name in ("state", "next_state")]
    inside = sum(torn(batch[name]) for name in ("history", "future") if name in batch)
    return inside + (np.hstack(others) != rewards).any(axis=1).sum()


def in_the_chunks(path):
    """Return the mutable values as they lie in the files."""
    found = {}
    for name, like in version(0).items():
        files = sorted((path / "a" / name).glob("c.*"), key=lambda file: int(file.name.split(".")[1]))
        found[name] = np.concatenate([np.fromfile(file, like.dtype, like.size) for file in files])[
            : like.size
        ]
    return found


def keep_updating(path):
    task = mr.open(path, sync_every=3600)["a"]
    values = version(0)
    for number in itertools.count(2):
        for array in values.values():
            array[...] = number % 2**24
        task.update(IDS, values)


@contextmanager
def updating(path):
    updater = start(keep_updating, path)
    try:
        eventually(lambda: in_the_chunks(path)["rewards"].min() > 1)
        yield updater
    finally:
        updater.kill()
        finish(updater, -signal.SIGKILL)


@contextmanager
def stopped_halfway(path):
    """Another process is stopped at an instruction where the chunks hold half an update of some step."""

    def is_caught():
        os.kill(updater.pid, signal.SIGSTOP)
        os.waitpid(updater.pid, os.WUNTRACED)
        if torn(in_the_chunks(path)):
            return True
        os.kill(updater.pid, signal.SIGCONT)
        return False

    with updating(path) as updater:
        eventually(is_caught, 60)
        yield


def kill_halfway(path):
    with stopped_halfway(path):
        pass


@pytest.fixture(params=["stopped", "killed"])
def halted(request, buffer, path):
    """A task whose updater has got no further than the middle of a step."""
    task = create(buffer)
    if request.param == "killed":
        kill_halfway(path)
        yield task
    else:
        with stopped_halfway(path):
            yield task


def batches_of(buffer):
    """Yield a batch for each way to read."""
    task = buffer["a"]
    yield task.read()
    yield task.read(IDS[::-1])
    yield task.select(episodes=True).read()
    yield task.sample(200, out=task.sample(200))
    for view in VIEWS:
        yield task.read(view=view)
        for pick in (None, mr.Prioritized(), mr.Recent(STEPS), mr.Shuffled()):
            yield task.sample(60, view=view, pick=pick)
        yield buffer.sample(60, view=view)
        yield mr.Mix({task: 1, task.select(episodes=True): 1}).sample(60, view=view)


def test_a_reader_beside_a_running_updater_sees_whole_steps(buffer, path):
    create(buffer), create(buffer, "b")
    with updating(path), mr.open(path, "r") as reader:
        seen = set()
        while len(seen) < 3:
            assert not any(map(torn, batches_of(reader)))
            seen.add(reader["a"].read([0])["rewards"][0])


def test_readers_neither_wait_for_a_halted_updater_nor_see_its_half_step(halted, buffer, path):
    create(buffer, "b")
    with mr.open(path, "r") as reader, mr.open(path) as writer:
        for each in (reader, writer, buffer):
            assert not any(map(torn, batches_of(each)))
            assert each.verify() == []
        steps = reader["a"].read()
        assert reader["a"].episodes()["returns"].tolist() == steps["rewards"].reshape(-1, 6).sum(1).tolist()
        sums = reader["a"].read(IDS[::2], view=mr.NStep(2, 0.5))["rewards"]
        assert sums.tolist() == (steps["rewards"][::2] + steps["rewards"][1::2] / 2).tolist()
        with writer["a"].consumer("learner") as consumer:
            assert_same(consumer.take(STEPS), steps)


def test_a_halted_updater_holds_up_no_append_or_commit(halted, buffer):
    halted.extend(version(7, 1), obs=[0], actions=np.ones((1, 3), np.uint8), terminals=[True])
    buffer.flush()
    assert len(halted) == STEPS + 1 and not torn(halted.read())


def test_copies_have_whole_steps(halted, buffer, path, tmp_path):
    wanted = halted.read()
    with mr.open(path, "r") as reader:
        reader.snapshot(tmp_path / "snapshot")
        reader.backup(tmp_path / "backup")
        export_data(reader["a"], tmp_path / "export.npz")
        with mr.open(tmp_path / "copy") as copy:
            copy.task("a").extend_from(reader["a"])
    mr.restore(tmp_path / "backup", tmp_path / "restored").close()
    assert not torn(wanted)
    for name in ("snapshot", "restored", "copy"):
        assert not torn(in_the_chunks(tmp_path / name))
        with mr.open(tmp_path / name, "r") as copy:
            assert_same(copy["a"].read(), wanted)
            assert copy.verify() == []
    with np.load(tmp_path / "export.npz") as exported:
        assert not torn(exported)


def test_copies_that_are_made_beside_a_running_updater_have_whole_steps(buffer, path, tmp_path):
    task = create(buffer)
    with updating(path):
        for number in range(3):
            buffer.snapshot(tmp_path / f"{number}")
            export_data(task, tmp_path / f"{number}.npz")
            with (
                mr.open(tmp_path / f"{number}", "r") as copy,
                np.load(tmp_path / f"{number}.npz") as exported,
            ):
                assert (torn(copy["a"].read()), torn(exported), copy.verify()) == (0, 0, [])


@pytest.mark.parametrize("resident", [False, True])
def test_a_device_gets_whole_steps(halted, resident):
    extra("torch")
    from mmreplay.integrations.torch import OnDevice

    source = OnDevice(halted, "cpu", resident=resident)
    for view in VIEWS:
        batch = source.sample(200, view=view)
        assert not torn(nest((path, np.asarray(value)) for path, value in flatten(batch).items()))


NEXT_CALLS = {
    "commit": lambda buffer: buffer.flush(),
    "update": lambda buffer: buffer["a"].update([0], state=buffer["a"].read([0])["state"]),
    "add_field": lambda buffer: buffer["a"].add_field("late", mr.Field((), "i1", default=0, mutable=True)),
}


@pytest.mark.parametrize("call", NEXT_CALLS)
def test_a_survivor_finishes_the_update_of_a_killed_process(buffer, path, call):
    task = create(buffer)
    kill_halfway(path)
    wanted = task.read(fields=list(FIELDS))
    NEXT_CALLS[call](buffer)
    assert not torn(in_the_chunks(path))
    assert_same(task.read(fields=list(FIELDS)), wanted)
    assert buffer.verify() == []


def test_recovery_and_repair_finish_the_update_of_a_killed_process(buffer, path, tmp_path):
    create(buffer)
    buffer.close()
    kill_halfway(path)
    with mr.open(path, "r") as reader:
        wanted = reader["a"].read()
    assert not torn(wanted) and mr.repair(path, tmp_path / "repaired") == []
    for each in (path, tmp_path / "repaired"):
        with mr.open(each) as opened:
            assert_same(opened["a"].read(), wanted)
            assert opened.verify() == []
        assert_same(zarr.open_group(each, mode="r")["a/state"][:STEPS], wanted["state"])


def test_updaters_of_different_fields_keep_the_checksums_right(buffer, path):
    task = create(buffer)
    with updating(path):
        for number in range(200):
            task.update(IDS, next_state=version(-number)["next_state"])
    assert buffer.verify() == []


@pytest.mark.parametrize("moment", ["before", "after"])
@pytest.mark.parametrize(("device", "pick"), [(None, None), (None, mr.Prioritized()), ("cpu", None)])
def test_an_update_between_a_views_sum_and_its_copy_is_not_seen_in_half(
    buffer, monkeypatch, moment, device, pick
):
    source = task = create(buffer)
    if device:
        extra("torch")
        from mmreplay.integrations.torch import OnDevice

        source = OnDevice(task, device)
    summed = TaskLog.returns

    def returns(*arguments):
        if moment == "before":
            task.update(IDS, version(2))
        found = summed(*arguments)
        task.update(IDS, version(3))
        return found

    monkeypatch.setattr(TaskLog, "returns", returns)
    batch = source.sample(50, view=mr.NStep(1, 1.0), pick=pick)
    assert ("weights" in batch) == (pick is not None)
    assert not torn(batch) and task.read([0])["rewards"] == 3


def test_a_change_of_fields_that_waits_for_a_stopped_updater_holds_up_nobody(buffer, path):
    create(buffer)
    with mr.open(path) as other:
        adding = threading.Thread(
            target=other["a"].add_field, args=("q", mr.Field((), "float32", mutable=True, default=0))
        )
        with stopped_halfway(path):
            revision = (cursor := buffer["a"]._handle.log().cursor).revision
            adding.start()
            eventually(lambda: cursor.revision >= revision + 2)  # It has tried, and let go.
            buffer["a"].extend(first_steps())
            buffer.flush()
            assert not torn(buffer["a"].read()) and adding.is_alive()
        adding.join()
    assert not torn(buffer["a"].read()) and "q" in buffer["a"].fields and buffer.verify() == []


def test_a_snapshot_takes_no_step_whose_half_update_was_abandoned(buffer, path, tmp_path, tiny_chunks):
    task, updater = create(buffer, capacity=STEPS), ExitStack()

    def evict_and_kill(done, total):
        if done == total and task.start == 0:  # All chunks are pinned, and none is copied yet.
            for _ in range(3):
                task.extend(first_steps())
            buffer.flush()
            updater.close()
            task.extend(first_steps())
            buffer.flush()

    with updater, mr.open(path, "r") as reader:
        updater.enter_context(stopped_halfway(path))
        reader.snapshot(tmp_path / "snapshot", progress=evict_and_kill)
    with mr.open(tmp_path / "snapshot", "r") as snapshot:
        assert snapshot["a"].start > 0 and not torn(snapshot["a"].read()) and snapshot.verify() == []


def test_recovery_leaves_out_an_update_whose_mark_a_power_cut_took(path, tmp_path):
    with mr.open(path, sync_every=3600) as buffer:
        task = buffer.task("a", fields=dict.fromkeys("ab", mr.Field((), "int64", mutable=True)))
        task.extend(a=np.zeros(2000, int), b=np.zeros(2000, int))
        task.update([0], a=[0])
        buffer.flush()
        shutil.copytree(path, disk := tmp_path / "disk")
        task.update([1000], a=[1], b=[1])
        task.update([1000], a=[2])
        name = task._handle.log().values.mutable.journal.name
    # The cut comes inside the last update. All of the journal is on the disk, but the page with that mark.
    journal, page = bytearray((path / name).read_bytes()), slice(8192, 12288)
    struct.pack_into("<q", journal, 0, struct.unpack_from("<q", journal)[0] - 1)
    journal[page] = (disk / name).read_bytes()[page]
    (disk / name).write_bytes(journal)
    for mode in ("r", "r+"):
        with mr.open(disk, mode) as buffer:
            assert (buffer["a"][1000]["a"], buffer["a"][1000]["b"], buffer.verify()) == (0, 0, [])
