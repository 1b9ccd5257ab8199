"""What a power cut or a copy can leave, made by hand. test_file_systems.py has the real thing."""

import os
import random
import shutil
import signal
import warnings

import numpy as np
import pytest

import mmreplay as mr
from mmreplay import errors
from tests.helpers import (
    assert_holds,
    assert_numbered,
    contents,
    eventually,
    flip,
    numbered,
    one,
    run_and_die,
    start,
)


@pytest.fixture
def crashed(path, tiny_chunks):
    """Steps 0 to 9 are committed; 10 to 19 were added one by one, and 20 to 29 in one call."""

    def work(buffer):
        task = buffer.task("a")
        task.extend(numbered(0, 10))
        buffer.flush()
        for number in range(10, 20):
            task.add(one(number))
        task.extend(numbered(20, 30))

    run_and_die(path, work)
    return path


def assert_recovers(path, stop):
    before = contents(path, runtime=True)
    with mr.open(path, "r") as reader:
        seen = reader["a"]
        assert_holds(seen, 0, stop)
        assert contents(path, runtime=True) == before
        with mr.open(path) as buffer:
            assert_holds(buffer["a"], 0, stop)
            buffer["a"].extend(numbered(stop, 40))
            assert buffer.verify() == []
        assert_holds(seen, 0, 40)


def test_a_kill_loses_nothing(crashed):
    assert_recovers(crashed, 30)


@pytest.mark.parametrize("file", ["rewards/c.1", "_index/links/c.1.0"])
def test_the_tail_ends_before_the_first_bad_row(crashed, file):
    flip(crashed / "a" / file, 7 * (crashed / "a" / file).stat().st_size // 8)
    assert_recovers(crashed, 15)


def test_an_extend_is_recovered_whole_or_not_at_all(crashed):
    flip(crashed / "a/rewards/c.3", 4 * 5)
    assert_recovers(crashed, 20)


@pytest.mark.parametrize("file", ["obs/c.2.0", "_index/forward/c.2"])
@pytest.mark.parametrize("fate", [os.remove, lambda file: os.truncate(file, 0)])
def test_a_chunk_of_the_tail_never_reached_the_disk(crashed, file, fate):
    fate(crashed / "a" / file)
    assert_recovers(crashed, 16)


@pytest.mark.parametrize(
    "fate",
    [
        lambda runtime: shutil.rmtree(runtime),
        lambda runtime: os.remove(runtime / "cursor-0"),
        lambda runtime: os.truncate(runtime / "cursor-0", 100),
        lambda runtime: (runtime / "cursor-0").write_bytes(random.Random(0).randbytes(4096)),
    ],
)
def test_the_runtime_files_are_disposable(crashed, fate):
    fate(crashed / "_runtime")
    assert_recovers(crashed, 30)


def test_rows_that_a_dead_writer_left_do_not_come_back(crashed):
    cursor = (crashed / "_runtime/cursor-0").read_bytes()
    flip(crashed / "a/rewards/c.1", 4 * 4)
    run_and_die(crashed, lambda buffer: buffer["a"].add({**one(12), "actions": -1}))
    # Steps 13 to 29 of the first life are still in the files, and this old cursor claims them.
    (crashed / "_runtime/cursor-0").write_bytes(cursor)
    with mr.open(crashed) as buffer:
        assert buffer["a"].read()["actions"].tolist() == [*range(12), -1]


def test_lost_forward_words_are_restored(crashed):
    file = crashed / "a/_index/forward/c.1"
    file.write_bytes(np.array([1] + [0] * 7, np.uint32).tobytes())
    with mr.open(crashed) as buffer:
        assert len(buffer["a"]) == 30
    assert np.fromfile(file, np.uint32).tolist() == [1] * 8


def test_a_missing_committed_chunk_does_not_cost_the_tail(crashed, tmp_path):
    shutil.move(crashed / "a/obs/c.1.0", tmp_path / "away")
    with mr.open(crashed) as buffer, pytest.raises(errors.DamagedError, match=r"obs/c\.1\.0 is missing"):
        buffer["a"]
    shutil.move(tmp_path / "away", crashed / "a/obs/c.1.0")
    assert_recovers(crashed, 30)


def test_recovery_reads_only_the_tail(crashed):
    # It would stumble over this if it looked.
    os.remove(crashed / "a/obs/c.0.0")
    with mr.open(crashed) as buffer:
        assert_numbered(buffer["a"].read(range(8, 30)))


@pytest.mark.parametrize("closed", [False, True])
def test_a_copy_whose_record_is_newer_than_its_chunks(buffer, path, tmp_path, closed):
    task = buffer.task("a")
    task.extend(numbered(0, 10))
    shutil.copytree(path / "a/obs", tmp_path / "obs")
    task.extend(numbered(10, 30))
    buffer.close() if closed else buffer.flush()
    copy = shutil.copytree(path, tmp_path / "copy")
    shutil.copytree(tmp_path / "obs", copy / "a/obs", dirs_exist_ok=True)
    with pytest.warns(errors.StorageWarning, match="copied while in use, and only steps 0 to 10 are whole"):
        with mr.open(copy, "r") as reader:
            assert [damage.steps for damage in reader.verify() if damage.steps] == [range(10, 30)]
        assert_recovers(copy, 10)


@pytest.mark.parametrize(("added", "start"), [(12, 13), (100, 101)])
def test_a_copy_whose_record_is_older_than_the_evictions(buffer, path, tmp_path, tiny_chunks, added, start):
    task = buffer.task("a", capacity=20)
    task.extend(numbered(0, 20))
    buffer.flush()
    old = {name: (path / name).read_bytes() for name in ("a/zarr.json", "_runtime/cursor-0")}
    task.extend(numbered(20, 21 + added))
    buffer.flush()
    copy = shutil.copytree(path, tmp_path / "copy")
    for name, content in old.items():
        (copy / name).write_bytes(content)
    with pytest.warns(errors.StorageWarning, match="copied while in use"), mr.open(copy) as opened:
        found = opened["a"]
        assert len(found) == max(20 - start, 0)
        found.extend(numbered(found.stop, found.stop + 5))
        assert_holds(found, found.start, found.stop)
        assert opened.verify() == []


@pytest.mark.slow
def test_copies_of_a_running_buffer_open_and_hold_no_wrong_step(path, tmp_path):
    def write():
        with mr.open(path, sync_every=0.01) as buffer:
            task = buffer.task("a", capacity=60_000)
            while True:
                task.extend(numbered(task.stop, task.stop + 10))

    def copy_in_any_order(destination):
        files = [os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names]
        rng.shuffle(files)
        for file in files:
            target = destination / os.path.relpath(file, path)
            target.parent.mkdir(parents=True, exist_ok=True)
            try:
                shutil.copyfile(file, target)
            except FileNotFoundError:
                continue

    rng = random.Random(0)
    writer = start(write)
    kept = 0
    try:
        eventually(lambda: (path / "a/obs/c.3.0").exists())
        for attempt in range(25):
            copy_in_any_order(copy := tmp_path / str(attempt))
            for mode in ("r", "a"):
                with (
                    warnings.catch_warnings(action="ignore", category=errors.StorageWarning),
                    mr.open(copy, mode) as buffer,
                ):
                    task = buffer["a"]
                    kept += len(task)
                    assert_holds(task, task.start, task.stop)
                    if mode == "a":
                        task.extend(numbered(task.stop, task.stop + 5000))
                        assert buffer.verify() == []
            shutil.rmtree(copy)
    finally:
        writer.kill()
        writer.join()
    assert writer.exitcode == -signal.SIGKILL
    assert kept > 0


def test_a_copy_whose_sparse_field_was_taken_early(buffer, path, tmp_path):
    """Unwritten rows look right wherever the true value is zero."""
    task = buffer.task("a")
    steps = {"obs": np.ones((3000, 30_000), np.uint8), "terminals": np.arange(3000) == 20}
    task.extend({name: array[:10] for name, array in steps.items()})
    early = (path / "a/terminals/c.0").read_bytes()
    task.extend({name: array[10:] for name, array in steps.items()})
    buffer.flush()
    copy = shutil.copytree(path, tmp_path / "copy")
    (copy / "a/terminals/c.0").write_bytes(early)
    with pytest.warns(errors.StorageWarning), mr.open(copy, "r") as opened:
        assert opened["a"].stop == 20


def test_a_copy_that_the_writers_close_overtook(buffer, path, tmp_path):
    task = buffer.task("a")
    task.extend(numbered(0, 10))
    early = (path / "a/obs/c.0.0").read_bytes()
    task.extend(numbered(10, 15))
    buffer.close()
    copy = shutil.copytree(path, tmp_path / "copy")
    (copy / "a/obs/c.0.0").write_bytes(early)
    with pytest.warns(errors.StorageWarning):
        assert_recovers(copy, 10)


def test_the_loss_of_uncommitted_steps_is_logged(crashed, caplog):
    flip(crashed / "a/rewards/c.3", 0)
    assert_recovers(crashed, 20)
    assert "uncommitted steps 20 to 30 are lost" in caplog.text
