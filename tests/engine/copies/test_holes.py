"""Erased steps take no disk in a copy either, and nothing else becomes a hole."""

import errno
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import mmreplay as mr
from mmreplay import errors
from mmreplay._engine.copies.buffers import chunk_files
from mmreplay._engine.copies.buffers.holes import PAGE_BYTES, parts_to_write
from mmreplay._util.id_runs import IdRuns
from tests.helpers import assert_same, read_all

ROW_BYTES, STEPS = 8192, 100
FIELDS = {
    "plain": mr.Field(ROW_BYTES, "uint8"),
    "mutable": mr.Field(ROW_BYTES, "uint8", mutable=True),
    "packed": mr.Field(ROW_BYTES, "uint8", codec="lz4"),
    "zeros": mr.Field(ROW_BYTES, "uint8", mutable=True),
}


@pytest.fixture
def tmp_path(tmp_path_factory):
    return tmp_path_factory.mktemp("holes")


@pytest.fixture
def purged(buffer):
    """Task "a" keeps only its first and last five steps. Task "b" has zeros, and has erased nothing."""
    task = buffer.task("a", fields=FIELDS | {"terminals": mr.Field((), "bool")})
    noise = np.random.default_rng(0).integers(0, 256, (STEPS, ROW_BYTES), np.uint8)
    task.extend(dict.fromkeys(FIELDS, noise), terminals=np.arange(STEPS) % 5 == 4)
    task.update(np.arange(STEPS), zeros=0 * noise)
    task.discard(np.arange(5, STEPS - 5))
    task.purge()
    buffer.task("b").extend(zeros=0 * noise)
    return buffer


def rows_on_disk(folder):
    return sum(file.stat().st_blocks * 512 for file in Path(folder).iterdir()) / ROW_BYTES


def across_mounts(buffer, dest, monkeypatch):
    def fail_once(*_):
        monkeypatch.undo()
        raise OSError(errno.EXDEV, "another mount")

    rename = os.rename
    is_last = lambda source, target: source.endswith("staged") and target.endswith("staged")  # noqa: E731
    monkeypatch.setattr(os, "rename", lambda *names: fail_once() if is_last(*names) else rename(*names))
    buffer.snapshot(dest)
    assert os.rename is rename


def without_links(buffer, dest, monkeypatch):
    monkeypatch.setattr(chunk_files, "_link", lambda *_: False)
    buffer.snapshot(dest)


def from_a_backup(buffer, dest, _):
    buffer.backup(dest.with_name("backup"))
    mr.restore(dest.with_name("backup"), dest).close()


def from_a_checkpoint(buffer, dest, _):
    mr.restore(Path(buffer.path, ".checkpoints", buffer.checkpoint().id), dest).close()


@pytest.mark.parametrize("copy", [across_mounts, without_links, from_a_backup, from_a_checkpoint])
def test_a_copy_has_holes_only_for_erased_steps(purged, tmp_path, monkeypatch, copy):
    copy(purged, tmp_path / "copy", monkeypatch)
    for name in FIELDS:
        assert 10 <= rows_on_disk(tmp_path / "copy/a" / name) < 35, name
    assert rows_on_disk(tmp_path / "copy/b/zeros") >= STEPS
    with mr.open(tmp_path / "copy") as opened:
        assert_same(read_all(opened), read_all(purged))
        assert opened.verify() == []


def test_a_checkpoint_has_holes_in_its_mutable_values(purged, path):
    assert rows_on_disk(path / ".checkpoints" / purged.checkpoint().id / "a/mutable") < 25


def test_the_download_cache_has_holes(purged, tmp_path):
    purged.backup(tmp_path / "backup")
    with mr.open(f"file://{tmp_path}/backup", "r", cache_dir=tmp_path / "cache") as opened:
        assert_same(opened["a"].read(), purged["a"].read())
    assert 30 <= rows_on_disk(next((tmp_path / "cache").iterdir())) < STEPS


def test_a_restore_asks_for_no_room_for_holes(purged, tmp_path, monkeypatch):
    total_bytes = purged.backup(tmp_path / "backup").total_bytes
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=total_bytes // 10))
    with pytest.raises(errors.StorageError, match="holds at least"):
        mr.restore(tmp_path / "backup", tmp_path / "copy")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=total_bytes // 2))
    mr.restore(tmp_path / "backup", tmp_path / "copy").close()


@pytest.mark.parametrize("offset", [0, 1, PAGE_BYTES - 1, PAGE_BYTES])
def test_only_whole_pages_of_zeros_are_left_out(offset):
    file = bytearray(8 * PAGE_BYTES - 1)
    file[4 * PAGE_BYTES - 1] = 1
    holes = IdRuns([(PAGE_BYTES, 5 * PAGE_BYTES), (6 * PAGE_BYTES, 9 * PAGE_BYTES)])
    parts = parts_to_write(bytes(file[offset:]), offset, holes)
    assert all(part == file[start : start + len(part)] for start, part in parts)
    written = IdRuns([(start, start + len(part)) for start, part in parts])
    assert (written.gaps(offset, len(file)).runs / PAGE_BYTES).tolist() == [[1, 3], [4, 5], [6, 7]]
