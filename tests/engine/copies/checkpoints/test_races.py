"""Another handle acts at the worst moment of a checkpoint or a rewind."""

import os

import pytest

import mmreplay as mr
from mmreplay import errors
from mmreplay._api.base.buffer import TaskSpec
from mmreplay._api.buffer import Buffer
from mmreplay._api.handles import TaskHandle
from mmreplay._api.internal import uid_of
from mmreplay._api.upload import Upload
from mmreplay._engine.copies.checkpoints import integrity, remote, taking
from mmreplay._engine.durability.store import BufferStore
from mmreplay._format.names import TIMELINE, cursor_name
from tests.helpers import assert_holds, eventually, numbered


@pytest.fixture
def other(buffer, path):
    with mr.open(path) as opened:
        yield opened


@pytest.mark.parametrize("stage", ["pin_buffer", "write_record"])
def test_a_checkpoint_that_a_rewind_overtakes_begins_again(buffer, other, before, stage):
    task = buffer.task("a")
    task.extend(numbered(0, 10))
    buffer.checkpoint()
    task.extend(numbered(10, 20))
    before(taking, stage, other.rewind)
    saved = buffer.checkpoint({"stop": lambda file: file.write(b"%d" % task.stop)})
    assert (saved.stop, saved.files["stop"].read_text()) == ({"a": 10}, "10")
    assert [each.is_undo for each in buffer.checkpoints()] == [False, True, False]


def test_a_checkpoint_that_is_pruned_while_it_is_checked_is_not_called_damaged(buffer, other, before):
    buffer.task("a").extend(numbered(0, 10))
    buffer.checkpoint()
    before(integrity, "cache", lambda: other.checkpoint(keep=1))
    with pytest.raises(errors.NotFoundError, match="displaced"):
        buffer.rewind()


@pytest.fixture
def backup(tmp_path):
    """The backup of another buffer, whose task "a" has ten steps."""
    with mr.open(tmp_path / "old") as old:
        old.task("a").extend(numbered(0, 10))
        old.checkpoint(backup=tmp_path / "backup")
    return tmp_path / "backup"


@pytest.mark.parametrize("name", ["a", "b"])
def test_two_processes_rewind_a_new_buffer_at_once(buffer, other, before, backup, name):
    buffer.task(name)
    before(BufferStore, "log", lambda: other.rewind(backup=backup))
    buffer.rewind(backup=backup)
    assert_holds(buffer["a"], 0, 10)


def test_a_fetch_leaves_the_checkpoint_that_another_process_has_fetched(buffer, other, before, backup):
    """The other process may be in the middle of its rewind, which would fail if the checkpoint went away."""
    fetched = []
    before(remote, "download", lambda: fetched.append(os.open(_folder(other, backup), os.O_RDONLY)))
    buffer.rewind(backup=backup)
    names = os.listdir(fetched[0])
    os.close(fetched[0])
    assert "a" in names


def _folder(buffer, backup):
    return os.path.join(buffer.path, ".checkpoints", buffer.rewind(backup=backup).id)


def test_a_failed_commit_of_the_abandoned_steps_is_not_raised(buffer, path):
    buffer.task("a").extend(numbered(0, 10))
    buffer.checkpoint()
    with mr.open(path, sync_every=0.01) as actor:
        task, store = actor["a"], actor._handle.store
        task.add_field("late", mr.Field((), "int64", default=0))
        task.extend(numbered(10, 11))
        (chunk,) = (path / "a/late").glob("c.*")
        chunk.unlink()
        task.add({name: rows[0] for name, rows in numbered(11, 12).items()})
        eventually(lambda: store._failure is not None)
        buffer.rewind()
        task.extend(numbered(10, 12))
    assert_holds(buffer["a"], 0, 12)


def test_a_reader_without_a_live_cursor_outlasts_a_change_of_permissions(buffer, path):
    buffer.task("a").extend(numbered(0, 10))
    buffer.checkpoint()
    buffer.rewind()
    buffer.close()
    (path / cursor_name(0)).unlink()
    with mr.open(path, "r") as reader:
        task, timeline = reader["a"], path / TIMELINE
        changed_ns = timeline.stat().st_ctime_ns
        eventually(lambda: timeline.chmod(0o664) or timeline.stat().st_ctime_ns != changed_ns)
        assert_holds(task, 0, 10)


@pytest.mark.parametrize(
    ("owner", "name"), [(Buffer, "__getitem__"), (TaskSpec, "require"), (TaskHandle, "change")]
)
def test_an_actor_that_starts_beside_a_rewind_gets_its_task(buffer, other, before, owner, name):
    other.checkpoint()
    before(owner, name, other.rewind)
    buffer.task("a", capacity=5, jumps="allow" if name == "require" else None).extend(numbered(0, 3))
    assert_holds(other["a"], 0, 3)
    assert other["a"].capacity == 5 and other.checkpoints()[-1].is_undo


def test_a_later_rewind_by_another_voids_the_places_of_writers(buffer, other):
    task = buffer.task("a")
    empty = buffer.checkpoint()
    with task.writer() as writer:
        writer.extend(x=[1, 1])
        buffer.checkpoint()
    buffer.rewind(continue_episodes=True)
    other.rewind(empty)
    with other["a"].writer() as writer:
        writer.extend(x=[2, 2])  # They get the ids of the first writer's steps.
    with task.writer() as writer:
        writer.add(x=3)
        writer.end_episode()
    assert task.episodes()["first_ids"].tolist() == [2]


def test_the_uid_is_that_of_the_buffer_that_it_has_become(buffer, other, backup, tmp_path):
    buffer.rewind(backup=backup)
    with mr.open(tmp_path / "old", "r") as old:
        assert uid_of(buffer) == uid_of(other) == uid_of(old)


def test_close_reports_an_upload_that_another_call_has_overlapped(buffer, tmp_path, before):
    """The inner call stands for a signal handler, or for another thread."""
    (tmp_path / "file").touch()
    before(Upload, "__init__", lambda: buffer.checkpoint(backup=tmp_path / "file/backup", wait=False))
    buffer.checkpoint(backup=tmp_path / "backup", wait=False)
    with pytest.raises(errors.StorageError, match="file/backup"):
        buffer.close()
