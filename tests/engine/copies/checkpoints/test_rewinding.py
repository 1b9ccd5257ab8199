"""A rewind gives back all that the checkpoint held, and destroys nothing."""

import datetime
import os
import pickle

import numpy as np
import pytest
import zarr

import mmreplay as mr
from mmreplay import errors
from mmreplay._format import checkpoint as checkpoint_format
from tests.engine.copies.checkpoints.state import assert_state, change_everything, folder_of, state_of
from tests.helpers import assert_holds, assert_same, contents, every_kind, numbered, write_every_kind

pytestmark = pytest.mark.usefixtures("tiny_chunks")


def test_all_of_it_comes_back_and_can_be_undone(buffer, path):
    every_kind(buffer)
    task = buffer["all"]
    task.label(task.stop - 30, grade="good")
    before, saved = state_of(buffer), buffer.checkpoint()
    drawn = task.sample(20, pick=mr.Prioritized(), view=mr.History(2))
    change_everything(buffer)
    after = state_of(buffer)

    assert buffer.rewind() == saved
    assert_same(task.sample(20, pick=mr.Prioritized(), view=mr.History(2)), drawn)
    assert_state(buffer, before)
    assert saved.stop == {"all": 102, "odd/name": 0, "cleared": 13}
    assert abs(saved.taken - datetime.datetime.now(datetime.UTC)) < datetime.timedelta(minutes=5)

    first, undo = buffer.checkpoints()
    assert (first, first.is_undo, undo.is_undo, undo.files) == (saved, False, True, {})
    buffer.rewind(f"{undo.id}\n")
    assert_state(buffer, after)
    assert buffer.rewind() == saved  # An undo is never the default.
    assert buffer.verify() == []
    buffer.close()
    with mr.open(path) as reopened:
        assert_state(reopened, before)


def test_what_is_written_after_a_rewind_changes_no_checkpoint(buffer):
    every_kind(buffer)
    states = {}
    for _ in range(3):
        write_every_kind(buffer["all"], 4)
        states[buffer.checkpoint(keep=9).id] = state_of(buffer)
    for checkpoint_id in [*states, *reversed(states)]:
        buffer.rewind(checkpoint_id)
        assert_state(buffer, states[checkpoint_id])
        change_everything(buffer)
        buffer["odd/name"].add(y=2)
    assert buffer.verify() == []


def test_without_a_checkpoint_nothing_changes(buffer, path, tmp_path):
    buffer.task("a").extend(numbered(0, 5))
    buffer.flush()
    before, state = contents(path), buffer.rng_state
    assert buffer.rewind() is None and buffer.rewind(backup=tmp_path / "nothing") is None
    assert (contents(path), buffer.rng_state, buffer.checkpoints()) == (before, state, [])


def test_ids_of_steps_and_tasks_are_given_out_again(buffer):
    buffer.task("a").extend(numbered(0, 5))
    buffer.task("empty", fields={"x": mr.Field((), "int64", mutable=True)}).prioritize()
    buffer.checkpoint()
    buffer["a"].extend(numbered(100, 120))
    gone = buffer.task("gone")
    buffer.rewind()
    assert buffer.task("other").id == gone.id
    buffer["a"].extend(numbered(5, 9))
    assert_holds(buffer["a"], 0, 9)
    assert buffer["empty"].add(x=1) == 0
    with pytest.raises(errors.UnknownTaskError, match="rewound to a checkpoint that has no task 'gone'"):
        len(gone)


def test_a_task_object_follows_its_name(buffer):
    buffer.task("a").extend(numbered(0, 5))
    buffer.checkpoint()
    buffer.drop("a")
    task = buffer.task("a")
    task.add(other=1)
    buffer.rewind()
    assert buffer["a"] is task
    assert_holds(task, 0, 5)


def test_a_cleared_task_goes_on_in_its_last_chunk(buffer):
    task = buffer.task("a", fields={"x": mr.Field((), "int64", mutable=True), "t": mr.Field((), str)})
    task.prioritize()
    task.extend(x=np.arange(13), t=["a"] * 13)
    task.clear()
    buffer.checkpoint()
    buffer.rewind()
    assert task.add(x=7, t="b") == 13 and task.read()["x"].tolist() == [7] and buffer.verify() == []


def test_the_newest_stay_and_undos_displace_only_undos(buffer):
    saved = [buffer.checkpoint(keep=2) for _ in range(4)]
    assert buffer.checkpoints() == saved[2:]
    for _ in range(4):
        buffer.rewind()
    assert [each.is_undo for each in buffer.checkpoints()] == [False, False, True, True]
    buffer.checkpoint(keep=2)
    assert [each.is_undo for each in buffer.checkpoints()] == [False, True, False]
    buffer.checkpoint(keep=2)
    assert [each.is_undo for each in buffer.checkpoints()] == [False, False]
    for pruned in (saved[0], saved[0].id, "../..", ""):
        with pytest.raises(errors.NotFoundError, match="pruned"):
            buffer.rewind(pruned)


def test_a_clock_that_goes_back_keeps_the_order(buffer, monkeypatch):
    class Earlier(datetime.datetime):
        @classmethod
        def now(cls, zone):
            return super().now(zone) - datetime.timedelta(days=1)

    first = buffer.checkpoint()
    monkeypatch.setattr(checkpoint_format, "datetime", Earlier)
    second = buffer.checkpoint()
    assert buffer.checkpoints() == [first, second] and buffer.rewind() == second


def test_the_checkpoint_of_another_buffer_is_refused(buffer, tmp_path):
    buffer.task("a").extend(numbered(0, 5))
    with mr.open(tmp_path / "other") as other:
        other.task("a").extend(numbered(0, 9))
        theirs = other.checkpoint(backup=tmp_path / "backup")
    for call in (lambda: buffer.rewind(theirs), lambda: buffer.rewind(backup=tmp_path / "backup")):
        with pytest.raises(errors.ArgumentError, match="belongs to another buffer"):
            call()
    with pytest.raises(errors.NotFoundError, match="another buffer"):
        buffer.rewind(theirs.id)
    assert buffer.checkpoints() == []
    os.rename(tmp_path / "other/.checkpoints", os.path.join(buffer.path, ".checkpoints"))
    with pytest.raises(errors.ArgumentError, match="belongs to another buffer"):
        buffer.rewind()
    assert_holds(buffer["a"], 0, 5)


def test_a_buffer_with_a_checkpoint_of_its_own_is_not_new(buffer, tmp_path):
    with mr.open(tmp_path / "other") as other:
        other.checkpoint(backup=tmp_path / "backup")
    buffer.checkpoint()
    with pytest.raises(errors.ArgumentError, match="belongs to another buffer"):
        buffer.rewind(backup=tmp_path / "backup")


def test_a_damaged_buffer_can_be_rewound(buffer, path):
    buffer.task("a").extend(numbered(0, 20))
    buffer.task("b").extend(numbered(0, 20))
    buffer.checkpoint()
    buffer["a"].extend(numbered(20, 50))
    buffer.close()
    (path / "a/obs/c.5.0").unlink()
    (path / "b/zarr.json").write_text("{")
    with mr.open(path) as damaged:
        damaged.rewind()
        assert_holds(damaged["a"], 0, 20)
        assert_holds(damaged["b"], 0, 20)


def test_picks_go_back_into_their_pass(buffer):
    task = buffer.task("a")
    task.extend(numbered(0, 40))
    pick, fresh, unsaved = mr.Shuffled(), mr.Shuffled(), mr.Shuffled(seed=1)
    seen = task.sample(15, pick=pick)["ids"].tolist()
    buffer.checkpoint(picks={"train": pick})
    task.sample(10, pick=unsaved)
    buffer.rewind(picks={"train": fresh, "new": unsaved})
    assert sorted(seen + task.sample(25, pick=fresh)["ids"].tolist()) == list(range(40))
    assert_same(task.sample(5, pick=unsaved), task.sample(5, pick=mr.Shuffled(seed=1)))
    with pytest.raises(errors.ArgumentTypeError, match="picks must be a dict"):
        buffer.checkpoint(picks=[pick])


def test_a_checkpoint_opens_for_reading_only(buffer, tmp_path):
    buffer.task("a").extend(numbered(0, 5))
    folder = folder_of(buffer, saved := buffer.checkpoint())
    buffer["a"].extend(numbered(5, 7))  # These go into a chunk that the checkpoint shares.
    with pytest.raises(errors.ReadOnlyError, match="is a checkpoint"):
        mr.open(folder)
    with pytest.raises(errors.ArgumentTypeError, match="store its id"):
        pickle.dumps(saved)
    assert mr.repair(folder, tmp_path / "repaired") == []
    for opened in (
        mr.open(folder, "r"),
        mr.restore(folder, tmp_path / "copy"),
        mr.open(tmp_path / "repaired"),
    ):
        with opened:
            assert_holds(opened["a"], 0, 5)


def test_zarr_reads_a_rewound_buffer(buffer, path):
    buffer.task("a").extend(numbered(0, 5))
    buffer.checkpoint()
    buffer["a"].extend(numbered(5, 30))
    buffer.rewind()
    group = zarr.open_group(path, mode="r", use_consolidated=False)
    assert list(group.group_keys()) == ["a"] and group["a/actions"][:].tolist() == [0, 1, 2, 3, 4]


def test_copies_have_the_checkpoints_only_if_asked(buffer, tmp_path):
    task = buffer.task("a")
    task.extend(secret=np.frombuffer(b"very secret data", np.uint8)[None])
    saved = buffer.checkpoint({"model": b"1"})
    task.clear()
    buffer.snapshot(tmp_path / "plain")
    buffer.backup(tmp_path / "backup")
    assert not any(
        b"very secret" in file for name in ("plain", "backup") for file in contents(tmp_path / name).values()
    )

    buffer.snapshot(tmp_path / "whole", checkpoints=True)
    buffer.backup(tmp_path / "backup", checkpoints=True)
    with (
        mr.restore(tmp_path / "whole", tmp_path / "plain", replace=True) as copy,
        mr.open(tmp_path / "new") as new,
    ):
        assert copy.rewind() == new.rewind(backup=tmp_path / "backup") == saved
        assert len(copy["a"]) == len(new["a"]) == 1 and len(task) == 0
    mr.restore(tmp_path / "backup", tmp_path / "plain", replace=True).close()  # It has checkpoints by now.
