"""Full disks, power cuts and read-only media, on file systems that the tests mount."""

import errno
import os
import random
import subprocess
import warnings

import numpy as np
import pytest

import mmreplay as mr
from mmreplay import errors
from mmreplay._kernel import core
from tests.helpers import (
    assert_holds,
    assert_numbered,
    finish,
    numbered,
    numbered_fields,
    one,
    run_and_die,
    start,
)
from tests.mounts import make_image, mounted, small_file_system

WIDTH = 500


def fill_up(file):
    """Take every free block."""
    with open(file, "ab", buffering=0) as opened:
        for size in (1 << 20, 4096, 4096):
            with pytest.raises(OSError, match="No space"):
                while True:
                    opened.write(bytes(size))
            os.sync()


def write_until_full(task, rows):
    with pytest.raises(errors.StorageError) as raised:
        while True:
            stop = task.stop
            task.extend(numbered(stop, stop + rows, WIDTH)) if rows > 1 else task.add(one(stop, WIDTH))
    assert raised.value.errno == errno.ENOSPC
    assert task.stop == stop


def test_labels_that_outweigh_the_ballast_are_committed_on_a_full_disk(tmp_path):
    def main(place):
        with mr.open(place / "replay.zarr", sync_every=3600) as buffer:
            ids = (task := buffer.task("a")).extend(terminals=np.ones(3000, bool))
            task.label(ids, text="x" * 1000)
            buffer.flush()
            task.label(0, text="last")
            fill_up(place / "filler")
            buffer.flush()
        with mr.open(place / "replay.zarr") as buffer:
            assert buffer["a"].episodes()["text"][:2].tolist() == ["last", "x" * 1000]

    with small_file_system(tmp_path, "tmpfs") as place:
        finish(start(main, place))


@pytest.mark.parametrize(("rows", "options"), [(1, {}), (200, {}), (50, {"dedupe": True})])
@pytest.mark.parametrize("kind", ["tmpfs", "ext4", "xfs"])
@pytest.mark.slow
def test_a_full_disk(tmp_path, kind, rows, options):
    def main(place):
        (place / "filler").touch()
        (place / "room").write_bytes(bytes(12 << 20))
        with mr.open(place / "replay.zarr") as buffer:
            task = buffer.task(
                "a", capacity=120_000 if kind == "xfs" else 40_000, fields=numbered_fields(WIDTH, **options)
            )
            if kind == "xfs":
                (place / "most").write_bytes(bytes(100 << 20))
            write_until_full(task, rows)
            fill_up(place / "filler")
            write_until_full(task, rows)
            buffer.flush()
            assert_holds(task, 0, stop := task.stop)
            with pytest.raises(OSError, match="No space"):
                buffer.task("b", fields={"x": mr.Field((), int)})
            assert buffer.tasks == ["a"]
        fill_up(place / "filler")
        with mr.open(place / "replay.zarr") as buffer:
            task = buffer["a"]
            assert_numbered(task.sample(1000))
            os.remove(place / "room")
            os.sync()
            write_until_full(task, rows)
            assert task.stop > stop
            for free in (lambda: task.resize(len(task) * 3 // 4), task.clear):
                fill_up(place / "filler")
                free()
                task.extend(numbered(task.stop, task.stop + 300, WIDTH))
                assert_holds(task, task.start, task.stop)
            assert buffer.verify() == []

    with small_file_system(tmp_path, kind) as place:
        finish(start(main, place))


def test_a_disk_that_holds_little_more_than_the_window_keeps_turning_over(tmp_path):
    with small_file_system(tmp_path, "tmpfs") as place, mr.open(place / "replay.zarr") as buffer:
        task = buffer.task("a", capacity=20_000)
        for first in range(0, 200_000, 500):
            task.extend(numbered(first, first + 500, WIDTH))
        assert_holds(task, 180_000, 200_000)


def test_read_only_media(tmp_path):
    with small_file_system(tmp_path, "tmpfs") as place:
        run_and_die(place / "replay.zarr", lambda buffer: buffer.task("a").extend(numbered(0, 10)))
        subprocess.run(["mount", "-o", "remount,ro", place], check=True)
        with mr.open(place / "replay.zarr", "r") as buffer:
            assert_holds(buffer["a"], 0, 10)
        with pytest.raises(errors.StorageError, match="Read-only file system"):
            mr.open(place / "replay.zarr")


@pytest.mark.parametrize(
    ("sync_every", "options"), [(3600, {}), (None, {}), (3600, {"dedupe": True, "codec": "zstd"})]
)
@pytest.mark.slow
def test_power_cuts(tmp_path, sync_every, options):
    """A copy of a mounted image holds what has reached the disk, and nothing of the page cache."""
    rng = random.Random(0)
    image = make_image(tmp_path / "image", "ext4", 64)
    lost = 0
    with (
        mounted(image, tmp_path / "live", "-o", "loop,commit=600") as live,
        mr.open(live / "replay.zarr", sync_every=sync_every) as buffer,
    ):
        task = buffer.task("a", capacity=8000, fields=numbered_fields(**options))
        for _ in range(12):
            task.extend(numbered(task.stop, task.stop + rng.randrange(1, 6000)))
            buffer.flush()
            committed = task.stop
            for number in range(committed, committed + rng.randrange(1, 4000)):
                task.add(one(number))
            if sync_every is None:
                task.resize(8000)  # A commit that syncs no rows.
            for file in sorted(file for file in live.rglob("*") if file.is_file()):
                if rng.random() < 0.8:
                    with open(file, "rb") as opened:
                        os.fsync(opened.fileno())
            # The last cut may still be mounted, in a namespace that another test has made meanwhile.
            # A new mount of the same file would show that one.
            (tmp_path / "cut").unlink(missing_ok=True)
            subprocess.run(["cp", "--sparse=always", image, tmp_path / "cut"], check=True)
            with (
                mounted(tmp_path / "cut", tmp_path / "after", "-o", "loop") as after,
                warnings.catch_warnings(),
            ):
                if sync_every is None:
                    warnings.simplefilter("ignore", errors.StorageWarning)
                for mode in ("r", "a"):
                    with mr.open(after / "replay.zarr", mode) as recovered:
                        found = recovered["a"]
                        assert committed <= found.stop <= task.stop
                        lost += task.stop - found.stop
                        assert_holds(found, found.start, found.stop)
                        assert sync_every is None or len(found) == min(found.stop, 8000)
                        if mode == "a":
                            found.extend(numbered(found.stop, found.stop + 3000))
                            assert recovered.verify() == []
    assert lost > 0, "the cuts were too gentle to show anything"


@pytest.mark.parametrize("kind", ["tmpfs", "ext4"])
def test_an_extend_that_does_not_fit_leaves_no_space_taken(tmp_path, kind):
    with (
        small_file_system(tmp_path, kind) as place,
        mr.open(place / "b") as buffer,
        mr.open(place / "b") as other,
    ):
        task = buffer.task("a")
        task.add(one(0, WIDTH))
        other["a"].add(one(1, WIDTH))
        with pytest.raises(OSError, match="No space"):
            task.extend(numbered(2, 50_000, WIDTH))
        assert task.disk_bytes() < 5 * core.ALLOCATION_BYTES
        for number in range(2, 3000):
            other["a"].add(one(number, WIDTH))
        assert_holds(task, 0, 3000)
