"""Snapshots, and what they share with backups: restoring."""

import errno
import os
import shutil
import signal
import subprocess
import threading

import numpy as np
import pytest
import zarr

import mmreplay as mr
from mmreplay import errors
from mmreplay._engine.copies.buffers import snapshot as snapshots
from mmreplay._files import staging
from mmreplay._kernel import core
from tests.helpers import (
    FORK,
    assert_holds,
    assert_same,
    contents,
    every_kind,
    flip,
    numbered,
    numbered_fields,
    read_all,
    start,
    write_every_kind,
)
from tests.mounts import small_file_system

WAYS = ["snapshot", "backup"]


@pytest.mark.parametrize("mode", ["r+", "r"])
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.slow
def test_every_kind_of_field_comes_back_and_goes_on(buffer, tmp_path, tiny_chunks, way, mode):
    every_kind(buffer)
    with mr.open(buffer.path, mode, seed=1) as source:
        getattr(source, way)(tmp_path / "copy")
        with mr.restore(tmp_path / "copy", tmp_path / "restored") as restored:
            assert restored.rng_state == source.rng_state
            assert restored.verify() == []
            assert_same(read_all(restored), read_all(buffer))
            for name in buffer.tasks:
                ours, theirs = restored[name], buffer[name]
                for key in ("id", "start", "stop", "capacity", "attrs", "alpha", "fields"):
                    assert getattr(ours, key) == getattr(theirs, key)
                assert_same(ours.episodes(), theirs.episodes())
            for options in ({"pick": mr.Prioritized()}, {"view": mr.Episode()}, {"view": mr.Sequence(3)}):
                assert_same(restored["all"].sample(50, **options), source["all"].sample(50, **options))
            for each in (buffer, restored):
                write_every_kind(each["all"], 40)
                each["cleared"].extend(numbered(13, 20))
            assert restored.verify() == []
            assert_same(read_all(restored), read_all(buffer))
    assert sorted(os.listdir(tmp_path)) == ["copy", "replay.zarr", "restored"]
    assert not list((tmp_path / "replay.zarr/_runtime").glob(".*"))


def test_writing_to_one_never_changes_another(buffer, tmp_path, tiny_chunks):
    every_kind(buffer)
    buffer.snapshot(tmp_path / "snapshot")
    mr.restore(tmp_path / "snapshot", tmp_path / "restored").close()
    buffer.close()
    places = [tmp_path / name for name in ("replay.zarr", "snapshot", "restored")]
    assert sum(file.stat().st_nlink == 3 for file in places[1].rglob("c.*")) > 10
    for place in places:
        others = [contents(other) for other in places if other != place]
        with mr.open(place) as opened:
            task = opened["all"]
            task.update(ids := task.read()["ids"], value=np.ones(len(ids)))
            task.update_priorities(ids, 7)
            write_every_kind(task, 5)
            task.end_episode()
            task.drop_field("late")
            task.resize(9)
        assert others == [contents(other) for other in places if other != place]


def test_a_source_that_falls_back_does_not_write_into_shared_chunks(buffer, path, tmp_path, tiny_chunks):
    buffer.task("a").extend(numbered(0, 32))
    buffer.snapshot(tmp_path / "snapshot")
    buffer.close()
    (path / "a/obs/c.3.0").unlink()
    (path / "a/obs/c.3.0").write_bytes((tmp_path / "snapshot/a/obs/c.3.0").read_bytes()[:48].ljust(96, b"\0"))
    shutil.rmtree(path / "_runtime")
    with pytest.warns(errors.StorageWarning, match="0 to 28"), mr.open(path) as source:
        source["a"].extend(numbered(100, 110))
    with mr.open(tmp_path / "snapshot", "r") as snapshot:
        assert_holds(snapshot["a"], 0, 32)


def test_a_snapshot_is_plain_zarr(buffer, tmp_path):
    buffer.task("a", capacity=5, fields=numbered_fields(codec="zstd")).extend(numbered(0, 9))
    buffer.snapshot(tmp_path / "deep/er/snapshot")
    root = zarr.open_group(tmp_path / "deep/er/snapshot", mode="r", use_consolidated=False)
    assert len(root.members(max_depth=None)) == 8
    assert root["a"].attrs["cursor"] == {"start": 4, "stop": 9}
    assert root["a/obs"][4:9, 0].tolist() == [4, 5, 6, 7, 8]


@pytest.mark.parametrize(("way", "mode"), [("snapshot", "r+"), ("snapshot", "r"), ("backup", "r+")])
@pytest.mark.slow
def test_while_another_process_writes_and_evicts(path, tmp_path, way, mode):
    def write():
        task = mr.open(path, sync_every=0.01)["a"]
        while True:
            task.extend(numbered(task.stop, task.stop + 7, 64))

    with mr.open(path) as buffer:
        buffer.task("a", capacity=3000, fields=numbered_fields(64, dedupe=True))
    writer = start(write)
    try:
        with mr.open(path, mode) as buffer:
            buffer["a"].wait(3000, 60)
            for round in range(8):
                before, copy = buffer["a"].stop, tmp_path / f"copy-{round if way == 'snapshot' else 0}"
                getattr(buffer, way)(copy)
                after = buffer["a"].stop
                with mr.restore(copy, tmp_path / "restored", replace=True) as restored:
                    stop = restored["a"].stop
                    assert before <= stop <= after and stop % 7 == 0
                    assert_holds(restored["a"], stop - 3000, stop)
                    assert restored.verify() == []
                    # No writer goes on in the copy, so its last steps are cut, not still being written.
                    assert len(restored["a"].read(view=mr.NStep(3, 1), fields=())["ids"]) == 3000
    finally:
        writer.kill()
        writer.join()
    assert writer.exitcode == -signal.SIGKILL


def test_on_another_file_system(buffer, tmp_path, tiny_chunks):
    every_kind(buffer)
    with small_file_system(tmp_path, "tmpfs") as place:
        buffer.snapshot(place / "snapshot")
        subprocess.run(["mount", "-o", "remount,ro", place], check=True)
        with mr.restore(place / "snapshot", tmp_path / "restored") as restored:
            assert_same(read_all(restored), read_all(buffer))
            assert restored.rng_state == buffer.rng_state
        with mr.open(place / "snapshot", "r") as snapshot:
            assert snapshot.backup(tmp_path / "backup").number == 1


def test_bad_destinations_and_sources(buffer, path, tmp_path):
    buffer.task("a").extend(numbered(0, 5))
    buffer.snapshot(snapshot := tmp_path / "snapshot")
    (other := tmp_path / "other").mkdir()
    (other / "thesis.tex").write_text("years of work")
    before = contents(tmp_path)
    for error, message, call in [
        (FileExistsError, "exists already", lambda: buffer.snapshot(snapshot)),
        (ValueError, "lies in the other", lambda: buffer.snapshot(path / "a/inside")),
        (ValueError, "lies in the other", lambda: buffer.backup(path / "inside")),
        (ValueError, "place of their own", lambda: buffer.backup(snapshot)),
        (ValueError, "not a path", lambda: buffer.snapshot("s3://bucket/key")),
        (ValueError, "cannot be used", lambda: buffer.backup("nonsense://a")),
        (FileExistsError, "replace=True", lambda: mr.restore(snapshot, other)),
        (ValueError, "not an mmreplay buffer", lambda: mr.restore(snapshot, other, replace=True)),
        (ValueError, "are the same", lambda: mr.restore(snapshot, snapshot, replace=True)),
        (
            FileNotFoundError,
            "no backup or snapshot",
            lambda: mr.restore(tmp_path / "none", path, replace=True),
        ),
        (FileNotFoundError, "no backup or snapshot", lambda: mr.restore(other, tmp_path / "new")),
    ]:
        with pytest.raises(error, match=message) as caught:
            call()
        assert isinstance(caught.value, mr.Error)
    assert contents(tmp_path) == before
    (snapshot / "a/obs/c.0.0").unlink()
    with pytest.raises(errors.DamagedError, match=r"c\.0\.0"):
        mr.restore(snapshot, tmp_path / "new")
    assert sorted(os.listdir(tmp_path)) == ["other", "replay.zarr", "snapshot"]


def test_replacing_destroys_nothing_that_is_better(buffer, path, tmp_path):
    buffer.task("a").extend(numbered(0, 1000))
    buffer.snapshot(tmp_path / "snapshot")
    buffer.close()
    (path / "notes.txt").touch()
    with pytest.raises(errors.FormatError, match=r"notes\.txt"):
        mr.restore(tmp_path / "snapshot", path, replace=True)
    (path / "notes.txt").unlink()
    flip(tmp_path / "snapshot/a/obs/c.0.0", 999 * 12)
    with pytest.raises(errors.DamagedError, match="has lost steps"):
        mr.restore(tmp_path / "snapshot", path, replace=True)
    with mr.open(path) as kept:
        assert_holds(kept["a"], 0, 1000)


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_replacing_is_refused_while_it_is_open(buffer, path, tmp_path, mode):
    buffer.task("a").extend(numbered(0, 5))
    buffer.snapshot(tmp_path / "snapshot")
    buffer["a"].extend(numbered(5, 9))
    buffer.close()
    opened = FORK.Event()
    holder = start(lambda: (mr.open(path, mode), opened.set(), threading.Event().wait()))
    opened.wait()
    with pytest.raises(OSError, match="is open") as caught:
        mr.restore(tmp_path / "snapshot", path, replace=True)
    assert caught.value.errno == errno.EBUSY
    holder.kill()
    holder.join()
    flip(path / "zarr.json", 0)  # Damage is no reason to keep it.
    with mr.restore(tmp_path / "snapshot", path, replace=True) as restored:
        assert_holds(restored["a"], 0, 5)


def test_a_writer_goes_on_only_from_a_stream_that_nobody_else_has(buffer):
    task = buffer.task("a")
    assert task.writer(after=-1).last_ids == -1
    first = task.writer(3)
    first.add(x=[0, 1, 2], terminals=[0, 1, 0])
    first.end_episode([False, False, True])
    with pytest.raises(ValueError, match=r"step 0 .* has a successor or a writer"):
        task.writer(3, after=first.last_ids)
    ids = first.last_ids
    first.close()
    with pytest.raises(IndexError, match="step 9 does not exist"):
        task.writer(after=9)
    with task.writer(3, after=ids) as second:
        second.add(x=[3, 4, 5], terminals=[1, 1, 1])
    assert task.episodes()["lengths"].tolist() == [2, 1, 1, 1, 1]
    with pytest.raises(ValueError, match="has a successor"):
        task.writer(after=0)


def test_one_whose_stage_was_swept_away_is_absent(buffer, tmp_path, monkeypatch):
    """As by another host, on a file system whose locks do not reach that far."""
    buffer.task("a").extend(numbered(0, 10))
    settle = snapshots.finish_buffer

    def sweep_and_settle(staged, **options):
        settle(staged, **options)
        staging._delete(os.path.dirname(staged), core.LockFile(core.Directory(staged), None, False))
        os.makedirs(staged)  # As the copying of the next file would.

    monkeypatch.setattr(snapshots, "finish_buffer", sweep_and_settle)
    with pytest.raises(OSError, match="has deleted"):
        buffer.snapshot(tmp_path / "snapshot")
    assert not (tmp_path / "snapshot").exists()
