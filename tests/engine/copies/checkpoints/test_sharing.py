"""A checkpoint takes room only for what has changed."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import mmreplay as mr
from mmreplay import errors
from mmreplay._engine.copies.buffers import chunk_files
from tests.engine.copies.checkpoints.state import assert_state, change_everything, folder_of, state_of
from tests.helpers import assert_holds, contents, every_kind, linux_only, noise, numbered
from tests.mounts import overlay, small_file_system


def own_chunks(buffer, checkpoint):
    folder = Path(folder_of(buffer, checkpoint))
    return sorted(str(file.relative_to(folder)) for file in folder.rglob("c.*") if file.stat().st_nlink == 1)


def test_only_the_chunks_that_changed_are_copied(buffer, tiny_chunks):
    mutable = mr.Field(4, "float32", mutable=True, default=0)
    task = buffer.task("a", fields={"obs": mr.Field(20, "float32"), "latent": mutable, "value": mutable})
    task.prioritize()
    task.extend(noise(100, 0))
    buffer.checkpoint()
    assert own_chunks(buffer, buffer.checkpoint()) == []
    task.update([9], latent=np.ones((1, 4)))
    task.update_priorities([40], 3)
    changed = ["a/_index/mutable-checksums-3/c.1", "a/_index/priorities/c.1", "a/latent/c.1.0"]
    assert own_chunks(buffer, buffer.checkpoint()) == changed
    task.add(obs=np.zeros(20))
    last = ["a/_index/forward/c.12", "a/_index/mutable-checksums-3/c.12", "a/_index/priorities/c.3"]
    assert own_chunks(buffer, buffer.checkpoint()) == [*last, "a/latent/c.12.0", "a/value/c.12.0"]


def test_an_old_stream_that_goes_on_changes_no_copy(buffer, tmp_path, tiny_chunks):
    """The chunks of `forward` are shared with the buffer, but for those in which a stream ends."""
    task = buffer.task("a")
    with task.writer() as writer:
        last_id = writer.extend(numbered(0, 10))[-1]
    task.extend(numbered(10, 40))
    saved = buffer.checkpoint()
    buffer.snapshot(tmp_path / "snapshot")
    assert own_chunks(buffer, saved) == ["a/_index/forward/c.1", "a/_index/forward/c.4"]
    before = contents(tmp_path / "snapshot"), contents(folder_of(buffer, saved))
    for _ in range(2):
        with task.writer(after=last_id) as writer:
            writer.end_episode()
        assert len(task.episodes()["lengths"]) == 1
        buffer.rewind(continue_episodes=False)
    assert (contents(tmp_path / "snapshot"), contents(folder_of(buffer, saved))) == before


def test_a_word_that_a_failed_append_has_left_is_not_taken_for_final(buffer, path, tiny_chunks):
    task = buffer.task("a")
    with task.writer() as writer:
        writer.extend(numbered(0, 10))
    task.extend(numbered(10, 40))
    with open(path / "a/_index/forward/c.1", "r+b") as file:
        file.seek(4)
        file.write((1).to_bytes(4, "little"))  # Step 9 points to step 10, which another writer has got.
    assert "a/_index/forward/c.1" in own_chunks(buffer, buffer.checkpoint())


def test_disk_bytes_counts_a_shared_chunk_once(buffer):
    buffer.task("a").extend(noise(200_000, 0))
    before = buffer.disk_bytes()
    buffer.checkpoint()
    assert before < buffer.disk_bytes() < 1.1 * before


@pytest.mark.parametrize("count", [3, 2000])
def test_scattered_updates(buffer, count):
    task = buffer.task("a", fields={"x": mr.Field(8, "int64", mutable=True)})
    task.prioritize()
    task.extend(x=np.zeros((5000, 8), np.int64))
    buffer.checkpoint()
    ids = np.random.default_rng(0).choice(5000, count, replace=False)
    task.update(ids, x=np.repeat(ids[:, None], 8, axis=1))
    task.update_priorities(ids, ids)
    expected = state_of(buffer)
    buffer.checkpoint()
    buffer.rewind()
    assert_state(buffer, expected)


def test_without_hard_links(buffer, tmp_path, tiny_chunks, monkeypatch):
    monkeypatch.setattr(chunk_files, "_link", lambda *_: False)
    every_kind(buffer)
    buffer.checkpoint()
    expected = state_of(buffer)
    buffer.checkpoint(backup=tmp_path / "backup")
    change_everything(buffer)
    buffer.rewind()
    assert_state(buffer, expected)


@linux_only
@pytest.mark.slow
def test_xfs_shares_the_unchanged_blocks_and_a_full_disk_is_still_an_error(tmp_path):
    with small_file_system(tmp_path, "xfs") as place, mr.open(place / "replay.zarr") as buffer:
        task = buffer.task("a", fields={"obs": mr.Field(2048, "float32", mutable=True)})
        task.extend(noise(4000, 0, width=2048))
        buffer.checkpoint()
        ids, free = np.arange(0, 4000, 100), shutil.disk_usage(place).free
        task.update(ids, obs=np.ones((40, 2048)))
        buffer.checkpoint()
        buffer.rewind()
        assert free - shutil.disk_usage(place).free < 8e6  # One copy of the field takes 33 MB.
        with open(place / "filler", "wb") as filler:
            os.posix_fallocate(filler.fileno(), 0, shutil.disk_usage(place).free - (4 << 20))
        with pytest.raises(errors.StorageError, match="No space"):
            task.update(np.arange(4000), obs=np.zeros((4000, 2048)))
        os.remove(place / "filler")
        assert buffer.verify() == []


@linux_only
@pytest.mark.slow
def test_a_buffer_in_a_containers_image_can_be_rewound(tmp_path):
    with mr.open(tmp_path / "lower/replay.zarr") as buffer:
        buffer.task("a").extend(numbered(0, 10))
        buffer.checkpoint()
        buffer["a"].extend(numbered(10, 20))
    (tmp_path / "layers").mkdir()
    with (
        overlay(tmp_path / "lower", tmp_path / "layers") as place,
        mr.open(place / "replay.zarr", "r") as reader,
        mr.open(place / "replay.zarr") as buffer,
    ):
        assert_holds(reader["a"], 0, 20)
        buffer.rewind()
        assert_holds(reader["a"], 0, 10)
        buffer.rewind(buffer.checkpoints()[-1])
        assert_holds(reader["a"], 0, 20)
