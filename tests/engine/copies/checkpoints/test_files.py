"""The user's files in a checkpoint."""

import os
import shutil

import pytest

import mmreplay as mr
from mmreplay import errors
from mmreplay._engine.copies.checkpoints import user_files
from tests.helpers import contents


def test_every_kind_of_file_comes_back_on_a_new_machine(buffer, path, tmp_path):
    (tmp_path / "folder/empty").mkdir(parents=True)
    (tmp_path / "one").write_text("one")
    (tmp_path / "folder/link").symlink_to(tmp_path / "one")

    def write_and_close(file):
        with file:
            file.write(b"function")

    files = {"bytes": b"1", "none": b"", "a/é b": memoryview(b"2"), "f": write_and_close}
    files |= {"path": tmp_path / "one", "text path": str(tmp_path / "one"), "tree": tmp_path / "folder"}
    saved = buffer.checkpoint(files, backup=tmp_path / "backup")
    (tmp_path / "one").write_text("changed")
    with mr.open(tmp_path / "new") as new:
        for found in (saved, new.checkpoints(tmp_path / "backup")[0], new.rewind(backup=tmp_path / "backup")):
            assert list(found.files) == list(files)
            read = [found.files[name].read_bytes() for name in list(files)[:-1]]
            assert read == [b"1", b"", b"2", b"function", b"one", b"one"]
            assert (found.files["tree"] / "link").read_text() == "one" and (
                found.files["tree"] / "empty"
            ).is_dir()


@pytest.mark.parametrize(
    "name",
    ["", ".", "..", "../x", "a/../../x", "/tmp/x", "a//b", "a/", "a\\b", "a\0", "\udc80", "x" * 256, 3],
)
def test_a_name_cannot_leave_its_folder(buffer, name):
    with pytest.raises(errors.ArgumentError, match="name"):
        buffer.checkpoint({name: b"x"})
    assert buffer.checkpoints() == []


def test_bad_files_are_refused_and_leave_nothing(buffer, path, tmp_path, monkeypatch):
    def fail(file):
        raise OSError("the model's own error")

    os.mkfifo(tmp_path / "fifo")
    (tmp_path / "loop").mkdir()
    (tmp_path / "loop/again").symlink_to(tmp_path / "loop")
    monkeypatch.setattr(user_files, "MAX_DEPTH", 8)
    before = contents(path, runtime=True)
    for files, message in [
        ([b"x"], "must be a dict"),
        ({"a": {"weights": 1}}, "must be bytes, a path, or a function"),
        ({"a": "some text"}, "pass text as bytes"),
        ({"a": ""}, "pass text as bytes"),
        ({"a": b"", "a/b": b""}, "would lie inside"),
        ({"a": lambda file: b"content"}, "returned its content"),
        ({"a": tmp_path / "fifo"}, "neither a file nor a folder"),
        ({"a": tmp_path / "loop"}, "8 deep"),
        ({"a": tmp_path}, "holds the buffer itself"),
        ({"a": b"", "b": fail}, "the model's own error"),
    ]:
        with pytest.raises(errors.Error, match=message):
            buffer.checkpoint(files)
    assert contents(path, runtime=True) == before


def test_the_files_of_a_pruned_or_altered_checkpoint_are_not_handed_out(buffer):
    first = buffer.checkpoint({"model": b"1"})
    buffer.checkpoint({"model": b"2"}, keep=1).files["model"].write_bytes(b"3")
    with pytest.raises(errors.NotFoundError, match="displaced"):
        first.files  # noqa: B018
    with pytest.raises(errors.DamagedError, match="files/model"):
        buffer.checkpoints()[0].files  # noqa: B018


def test_a_checkpoint_follows_a_renamed_buffer(buffer, path, tmp_path):
    shutil.move(path, tmp_path / "moved")
    assert buffer.checkpoint({"model": b"1"}).files["model"].is_relative_to(tmp_path / "moved")
    assert buffer.rewind().files["model"].read_bytes() == b"1"
