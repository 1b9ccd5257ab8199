"""A damaged checkpoint is refused or does no harm, and `verify` names it."""

import shutil
from pathlib import Path

import pytest

import mmreplay as mr
from mmreplay import errors
from tests.engine.copies.checkpoints.state import assert_state, folder_of, state_of
from tests.helpers import assert_holds, flip, numbered, numbered_fields


@pytest.fixture
def saved(buffer, tiny_chunks, tmp_path):
    """A checkpoint that shares no file with the buffer, since all its steps are evicted."""
    task = buffer.task("a", capacity=16, fields=numbered_fields(mutable=True))
    task.prioritize()
    task.extend(numbered(0, 16))
    task.label(0, grade=1)
    saved = buffer.checkpoint({"model": b"weights"}, backup=tmp_path / "backup")
    task.extend(numbered(16, 64))
    buffer.flush()
    return saved


@pytest.mark.parametrize("harm", ["flip", "cut", "delete"])
def test_each_file(buffer, saved, harm):
    now, folder = state_of(buffer), Path(folder_of(buffer, saved))
    # A rewind writes the arrays' documents and the spare record anew.
    documents = {folder / "zarr.json", folder / "a/zarr.json"}
    files = [file for file in folder.rglob("*") if file.is_file() and file.name != "record.json"]
    for file in (file for file in files if file.name != "zarr.json" or file in documents):
        content = file.read_bytes()
        if harm == "flip":
            flip(
                file,
                content.index(b"checksum") if file.suffix == ".json" else 1 + 20 * (file.name == "labels"),
            )
        elif harm == "cut":
            file.write_bytes(content[: len(content) // 2])
        else:
            file.unlink()
        with pytest.raises(errors.DamagedError):
            buffer.rewind()
        assert {damage.checkpoint for damage in buffer.verify()} == {saved.id}, file
        file.write_bytes(content)
    assert len(files) > 20 and buffer.checkpoints() == [saved] and buffer.verify() == []
    assert_state(buffer, now)


def test_the_backup_stands_in_for_it(buffer, saved, tmp_path):
    flip(f"{folder_of(buffer, saved)}/a/actions/c.1", 0)
    (damage,) = buffer.verify()
    assert str(damage).startswith(f"checkpoint {saved.id}: task 'a': step 2: checksum mismatch")
    assert buffer.rewind(backup=tmp_path / "backup").files["model"].read_bytes() == b"weights"
    assert_holds(buffer["a"], 0, 16)
    assert buffer.verify() == []


def test_an_older_one_never_stands_in_and_never_blocks(buffer, saved):
    newer = buffer.checkpoint()
    record = Path(folder_of(buffer, newer), f".checkpoint/{newer.id}.json")
    record.write_text("{}")
    for call in (buffer.rewind, buffer.checkpoints):
        with pytest.raises(errors.DamagedError, match=newer.id):
            call()
    newest = buffer.checkpoint()
    assert buffer.checkpoints() == [saved, newest] and buffer.rewind(saved) == saved


def test_its_damage_is_not_passed_on(buffer, saved):
    older = buffer.checkpoint()
    for chunk in Path(folder_of(buffer, older)).glob("a/obs/c.*"):
        flip(chunk, 0)
    buffer.checkpoint()
    buffer.rewind()
    assert_holds(buffer["a"], 48, 64)


def test_a_plain_copy_of_the_buffer_has_its_checkpoints(buffer, saved, path, tmp_path):
    buffer.close()
    shutil.copytree(path, tmp_path / "copy", copy_function=shutil.copyfile)  # It keeps no links or times.
    with mr.open(tmp_path / "copy") as copy:
        assert copy.rewind() == saved
        assert_holds(copy["a"], 0, 16)
