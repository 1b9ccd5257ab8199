"""A buffer in the lower layer of an overlay, as in a container's image."""

import numpy as np
import pytest

import mmreplay as mr
from tests.helpers import assert_holds, assert_numbered, finish, numbered, numbered_fields, one, start
from tests.mounts import overlay

KINDS = {"plain": {}, "zstd": {"codec": "zstd"}, "dedupe": {"dedupe": True}}


@pytest.fixture
def image(request, tmp_path):
    """The path of a buffer whose tasks "a" and "b" have 100 steps."""
    fields = numbered_fields(**getattr(request, "param", {}))
    fields["value"] = mr.Field((), "float32", default=0, mutable=True)
    with mr.open(tmp_path / "lower/replay.zarr") as buffer:
        for name in "ab":
            buffer.task(name, fields=fields).extend(numbered(0, 100))
            buffer[name].prioritize(1)
    with overlay(tmp_path / "lower", tmp_path) as merged:
        yield merged / "replay.zarr"


def add_more(path, name):
    with mr.open(path) as buffer:
        for number in range(100, 1100):
            buffer[name].add(one(number))


@pytest.mark.parametrize("image", KINDS.values(), ids=KINDS, indirect=True)
def test_a_writer_that_has_sampled_reads_its_new_rows(image):
    with mr.open(image) as buffer:
        (task := buffer["a"]).sample(100, view=mr.Sequence(2))
        for number in range(100, 1100):
            task.add(one(number))
        assert_numbered(task.sample(1000))
        assert_numbered(task.sample(1000, view=mr.Sequence(5)))
        assert_holds(task, 0, 1100)


@pytest.mark.parametrize("image", KINDS.values(), ids=KINDS, indirect=True)
@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_handle_sees_the_rows_of_writers_that_have_come_and_gone(image, mode):
    with mr.open(image, mode) as buffer:
        for name in "ab":
            buffer[name].sample(100)
        for name in "ab":
            finish(start(add_more, image, name))
            batch = buffer[name].sample(1000)
            assert_numbered(batch)
            assert batch["ids"].max() > 1000
            assert_holds(buffer[name], 0, 1100)


def test_a_reader_sees_updates_to_old_chunks_and_open_episodes(tiny_chunks, image):
    with mr.open(image, "r") as reader:
        (seen := reader["a"]).sample(1000, pick=mr.Prioritized())
        with mr.open(image) as buffer:
            (task := buffer["a"]).extend(numbered(100, 110))
            assert_numbered(seen.sample(1000, pick=mr.Prioritized()))
            task.update([3], value=[7])
            task.update_priorities(np.arange(110), np.arange(110) == 3)
            assert seen.sample(50, pick=mr.Prioritized())["value"].tolist() == [7] * 50
            assert seen.read(view=mr.NStep(3, 1))["ids"].max() == 107


def test_tasks_and_fields_of_the_image_can_be_dropped(image):
    with mr.open(image) as buffer:
        buffer.drop("a")
        buffer["b"].drop_field("value")
    assert not (image / "a").exists() and not (image / "b/value").exists()
    with mr.open(image) as buffer:
        buffer.task("a").extend(numbered(0, 5))
        assert buffer.verify() == []


def test_snapshots_work_and_replacing_is_refused_by_name(image, tmp_path):
    with mr.open(image) as buffer:
        buffer["a"].sample(100)
        buffer.snapshot(snapshot := image.with_name("snapshot"))
        buffer["a"].extend(numbered(100, 200))
        assert_holds(buffer["a"], 0, 200)
    with pytest.raises(mr.errors.StorageError, match="move it away first"):
        mr.restore(snapshot, image, replace=True)
    with mr.restore(snapshot, tmp_path / "restored") as restored:
        assert_holds(restored["a"], 0, 100)
