"""An open buffer stays the one that was opened, whatever becomes of its path."""

import pickle
import shutil

import pytest

import mmreplay as mr
from mmreplay import errors
from mmreplay._engine.copies.buffers import chunk_files
from tests.helpers import assert_holds, contents, finish, numbered, start


@pytest.fixture(params=["r", "r+"])
def displaced(request, path, tmp_path):
    """An open buffer of 10 steps that was renamed. Another has taken its path, and must stay as it is."""
    with mr.open(path) as buffer:
        buffer.task("a").extend(numbered(0, 10))
    with mr.open(path, request.param) as buffer:
        len(buffer["a"])
        path.rename(tmp_path / "moved")
        with mr.open(path) as other:
            other.task("a").extend(numbered(500, 520))
        before = contents(path, runtime=True)
        yield buffer
        assert contents(path, runtime=True) == before


@pytest.mark.parametrize("call", ["snapshot", "backup"])
@pytest.mark.parametrize("has_links", [True, False])
def test_its_copies_are_its_own(displaced, tmp_path, monkeypatch, call, has_links):
    if not has_links:
        monkeypatch.setattr(chunk_files, "_link", lambda *_: False)
    getattr(displaced, call)(tmp_path / "saved")
    with mr.restore(tmp_path / "saved", tmp_path / "restored") as restored:
        assert_holds(restored["a"], 0, 10)
    with pytest.raises(errors.ArgumentError, match="keep them apart"):
        getattr(displaced, call)(tmp_path / "moved/inside")


def test_forked_and_unpickled_copies_follow_it(displaced, tmp_path):
    assert displaced.path == str(tmp_path / "moved")
    finish(start(assert_holds, displaced["a"], 0, 10))
    with pickle.loads(pickle.dumps(displaced)) as copy:
        assert_holds(copy["a"], 0, 10)


def test_one_that_was_deleted_does_not_pass_for_its_successor(path, tmp_path):
    def in_a_child():
        with pytest.raises(errors.ClosedError, match="replaced by another"):
            len(task)

    with mr.open(path) as buffer:
        buffer.task("a").extend(numbered(0, 10))
    with mr.open(path, "r") as reader:
        task = reader["a"]
        shutil.rmtree(path)
        with mr.open(path) as other:
            other.task("a").extend(numbered(500, 520))
        finish(start(in_a_child))
        with pytest.raises(errors.StorageError):
            reader.snapshot(tmp_path / "saved")


def test_a_reader_of_a_buffer_without_runtime_files_hears_of_a_later_writer(path):
    with mr.open(path) as buffer:
        buffer.task("a").extend(numbered(0, 10))
    shutil.rmtree(path / "_runtime")
    with mr.open(path, "r") as reader:
        assert len(reader["a"]) == 10
        with mr.open(path) as buffer:
            buffer["a"].extend(numbered(10, 20))
            assert reader["a"].read(view=mr.NStep(3, 1))["ids"].max() == 17  # The episode is open, not cut.
