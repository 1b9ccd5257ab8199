"""Copies by rsync, cp and tar, each made again and again onto the one before."""

import os
import shutil
import subprocess
import time

import numpy as np
import pytest

import mmreplay as mr
from mmreplay import errors
from tests.helpers import assert_holds, numbered, numbered_fields, one

pytestmark = pytest.mark.slow

TOOLS = {
    "rsync": 'rsync -a "$0/" "$1"',
    "rsync --delete": 'rsync -aS --delete "$0/" "$1"',
    "rsync --update": 'rsync -au "$0/" "$1"',
    "cp": 'cp -a "$0/." "$1"',
    "cp --update": 'cp -au "$0/." "$1"',
    "tar": 'mkdir -p "$1" && tar -cS -C "$0" . | tar -x -C "$1"',
}


def copy(tool, source, dest):
    if not shutil.which(program := tool.split()[0]) and not os.environ.get("MMREPLAY_TEST_MOUNTS"):
        pytest.skip(f"it needs {program}")
    subprocess.run(["sh", "-c", TOOLS[tool], source, dest], check=True)


def add(task, count):
    for _ in range(count):
        task.add(one(task.stop))


@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.parametrize("between", ["nothing", "flush", "close"])
def test_a_repeated_copy_has_every_committed_step(path, tmp_path, tool, between):
    buffer = mr.open(path)
    for stop in range(5, 30, 5):
        add(buffer.task("a"), 5)
        if between == "flush":
            buffer.flush()
        elif between == "close":
            buffer.close()
            buffer = mr.open(path)
        copy(tool, path, tmp_path / "copy")
        if between != "nothing":
            with mr.open(tmp_path / "copy", "r") as copied:
                assert_holds(copied["a"], 0, stop)
    add(buffer["a"], 5)
    buffer.close()
    copy(tool, path, tmp_path / "copy")
    with mr.open(tmp_path / "copy") as copied:
        assert_holds(copied["a"], 0, 30)
        assert copied.verify() == []


@pytest.mark.parametrize("tool", ["rsync", "rsync --delete", "cp", "tar"])
def test_it_follows_evictions_updates_and_changes(path, tmp_path, tiny_chunks, tool):
    fields = numbered_fields(codec="zstd") | {"value": mr.Field((), "int32", default=0, mutable=True)}
    for round in range(1, 6):
        with mr.open(path) as buffer:
            task = buffer.task("a", capacity=20, fields=fields)
            add(task, 9 * (round < 4))
            task.update(ids := np.arange(task.start, task.stop), value=np.full(len(ids), round))
            for name in buffer.tasks[1:]:
                buffer.drop(name)
            buffer.task(f"task {round}")
        copy(tool, path, tmp_path / "copy")
        with mr.open(tmp_path / "copy") as copied:
            assert copied.tasks == ["a", f"task {round}"]
            assert_holds(copied["a"], ids[0], ids[-1] + 1)
            assert set(copied["a"].read()["value"]) == {round}
            assert copied.verify() == []


def test_times_stay_near_the_clock_and_a_full_chunk_gets_a_new_second(buffer, path, tiny_chunks):
    task, seen = buffer.task("a"), {}
    for _ in range(100):
        add(task, 1)
        buffer.flush()
        chunk, row = divmod(task.stop - 1, 8)
        second = int((path / f"a/actions/c.{chunk}").stat().st_mtime)
        assert second <= time.time() + 61 and (row < 7 or second > max(seen[chunk]))
        seen.setdefault(chunk, []).append(second)


def test_tar_with_the_manuals_flags_leaves_the_holes_out(path, tmp_path):
    with mr.open(path) as buffer:
        buffer.task("a").extend(numbered(0, 100, width=100))
    subprocess.run(["tar", "-cSzf", archive := tmp_path / "replay.tgz", "-C", path, "."], check=True)
    assert archive.stat().st_size < 100 * 100 * 4
    (tmp_path / "copy").mkdir()
    subprocess.run(["tar", "-xf", archive, "-C", tmp_path / "copy"], check=True)
    with mr.open(tmp_path / "copy", "r") as copied:
        assert_holds(copied["a"], 0, 100)
        assert copied.disk_bytes() < (path / "a/obs/c.0.0").stat().st_size / 2


def test_a_copy_by_hard_links_cannot_be_written_to_until_it_is_copied(path, tmp_path):
    with mr.open(path) as buffer:
        add(buffer.task("a"), 5)
    subprocess.run(["cp", "-al", path, linked := tmp_path / "linked"], check=True)
    for each in (path, linked):
        with pytest.raises(errors.StorageError, match=r"hard links.*cp -a"):
            mr.open(each)
    subprocess.run(["cp", "-a", linked, tmp_path / "copy"], check=True)
    with mr.open(tmp_path / "copy") as copied, mr.open(path, "r") as original:
        add(copied["a"], 5)
        assert_holds(copied["a"], 0, 10)
        assert_holds(original["a"], 0, 5)
