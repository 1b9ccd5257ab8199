"""What `purge` does about the other places that have its steps: checkpoints, copies and staged files."""

import os
import shutil

import numpy as np
import pytest

import mmreplay as mr
from mmreplay._api import editing
from mmreplay._engine.copies.checkpoints import folder
from mmreplay._engine.live.buffer_directory import BufferDirectory
from mmreplay.errors import DamagedError
from mmreplay.types import Purge
from tests.engine.editing import secrets
from tests.engine.editing.secrets import LENGTH, episodes_in, purge, record, traces
from tests.helpers import contents, die, finish, start


@pytest.fixture
def task(buffer, tiny_chunks):
    return buffer.task("robot", 10_000, fields=secrets.fields())


def test_snapshots_and_backups_stay_as_they_are_and_the_next_ones_notice(buffer, task, tmp_path):
    ids = record(task, range(6))
    buffer.snapshot(tmp_path / "before")
    buffer.backup(tmp_path / "backups", keep=1)
    snapshot = contents(tmp_path / "before")
    purge(task, ids[2][0])
    assert contents(tmp_path / "before") == snapshot and traces(tmp_path / "backups", 2)

    buffer.backup(tmp_path / "backups", keep=1)
    buffer.snapshot(tmp_path / "after")
    mr.restore(tmp_path / "backups", tmp_path / "restored")
    assert mr.repair(buffer.path, tmp_path / "repaired") == []
    assert not any(traces(tmp_path / name, 2) for name in ("backups", "after", "restored", "repaired"))
    for place in (tmp_path / "after", tmp_path / "restored", tmp_path / "repaired"):
        with mr.open(place) as copy:
            assert episodes_in(copy["robot"]) == [0, 1, 3, 4, 5] and copy.verify() == []
    with mr.open(f"file://{tmp_path}/backups", "r", cache_dir=tmp_path / "cache") as remote:
        assert episodes_in(remote["robot"]) == [0, 1, 3, 4, 5]


def test_purge_names_the_checkpoints_that_hold_the_steps_and_can_drop_them(buffer, task):
    record(task, [0])
    earlier = buffer.checkpoint().id  # It shares the chunks that the next episode goes into.
    ids = record(task, [1, 2])
    holding = buffer.checkpoint().id
    task.discard(ids[1][0])
    assert task.purge(dry_run=True) == Purge(LENGTH, (holding,))
    assert task.read(ids[1])["ids"].tolist() == ids[1]

    assert task.purge() == Purge(LENGTH, (holding,))
    later = buffer.checkpoint().id
    assert [bool(traces(f"{buffer.path}/.checkpoints/{id}", 1)) for id in (earlier, holding, later)] == [
        0,
        1,
        0,
    ]

    assert task.purge(drop_checkpoints=True) == Purge(0, dropped_checkpoints=(holding,))
    assert traces(buffer.path, 1) == set() and buffer.verify() == []
    for checkpoint_id, episodes in ((earlier, [0]), (later, [0, 2])):
        buffer.rewind(checkpoint_id)
        assert episodes_in(task) == episodes


def test_a_rewind_brings_purged_steps_back(buffer, task):
    ids = record(task, range(3))
    buffer.checkpoint()
    purge(task, ids[1][0])
    buffer.rewind()
    assert episodes_in(task) == [0, 1, 2] and buffer.verify() == []


@pytest.mark.parametrize("steps_left", [0, 3])
def test_a_checkpoint_loses_what_it_has_of_an_evicted_episode(buffer, steps_left):
    task = buffer.task("robot", 2 * LENGTH + steps_left, fields=secrets.fields())
    task.discard(record(task, [0])[0][0])
    record(task, [1, 2])
    checkpoint = buffer.checkpoint().id
    record(task, [3])
    dropped = (checkpoint,) if steps_left else ()
    assert task.purge(drop_checkpoints=True, dry_run=True).dropped_checkpoints == dropped
    assert task.purge(drop_checkpoints=True).dropped_checkpoints == dropped
    assert traces(buffer.path, 0) == set()


def test_a_later_checkpoint_shares_no_chunk_that_has_the_steps(buffer):
    task = buffer.task("robot", 3 * LENGTH, fields=secrets.fields())
    record(task, range(3))
    buffer.checkpoint()
    purge(task, 0)
    task.resize(2 * LENGTH)
    buffer.checkpoint(keep=1)
    assert traces(buffer.path, 0) == set()


@pytest.mark.parametrize("replace", [mr.Buffer.rewind, lambda buffer: buffer.drop("robot")])
def test_a_checkpoint_with_other_steps_under_those_ids_stays(buffer, task, replace):
    record(task, [0])
    buffer.checkpoint()
    record(task, [1])
    replace(buffer)
    task = buffer.task("robot", 10_000, fields=secrets.fields())
    task.discard(record(task, [2])[2][0])
    assert task.purge(drop_checkpoints=True) == Purge(LENGTH) and traces(buffer.path, 2) == set()


def test_an_unreadable_checkpoint_is_named_and_not_dropped(buffer, task):
    record(task, range(2))
    checkpoint = buffer.checkpoint().id
    os.remove(f"{buffer.path}/.checkpoints/{checkpoint}/zarr.json")
    task.discard(0)
    assert task.purge(drop_checkpoints=True) == Purge(LENGTH, (checkpoint,))


def test_a_checkpoint_that_is_taken_meanwhile_leaves_no_trace(buffer, task, before):
    ids = record(task, range(3))
    task.discard(ids[1][0])
    before(editing, "finish_erasure", buffer.checkpoint)
    assert len(task.purge(drop_checkpoints=True).dropped_checkpoints) == 1
    assert traces(buffer.path, 1) == set()

    task.discard(ids[2][0])
    with mr.open(buffer.path) as other:
        before(folder, "publish", other["robot"].purge)
        buffer.rewind(buffer.checkpoint().id)
    assert episodes_in(task) == [0] and traces(buffer.path, 2) == set()


def test_the_staged_files_of_a_killed_rewind_go_too(buffer, task):
    def rewind():
        replace = BufferDirectory.replace
        BufferDirectory.replace = lambda self, files, **options: (
            die() if b"rewinding" in files.get("zarr.json", b"") else replace(self, files, **options)
        )
        buffer.rewind()

    record(task, range(2))
    buffer.checkpoint()
    finish(start(rewind), -9)
    task.discard(0)
    task.purge(drop_checkpoints=True)
    assert traces(buffer.path, 0) == set()


@pytest.mark.parametrize("copy", [shutil.copy, shutil.copy2])
@pytest.mark.parametrize("is_first_edit", [True, False])
@pytest.mark.parametrize("edit", [purge, lambda task, id: task.rewrite(id, number=0)])
@pytest.mark.slow
def test_a_copy_that_straddles_an_edit_is_refused_and_can_be_repaired(
    buffer, tiny_chunks, tmp_path, copy, is_first_edit, edit
):
    task = buffer.task("robot")
    task.extend(number=np.arange(500), terminals=np.ones(500, bool))
    if not is_first_edit:
        purge(task, 499)
    buffer.flush()
    shutil.copytree(buffer.path, tmp_path / "copy", copy_function=copy)
    edit(task, 7)
    for chunk in (tmp_path / "replay.zarr/robot/number").glob("c.*"):
        copy(chunk, tmp_path / "copy/robot/number")
    with pytest.raises(DamagedError, match="copied while in use"), mr.open(tmp_path / "copy", "r") as opened:
        opened["robot"].read(7)
    mr.repair(tmp_path / "copy", tmp_path / "repaired")
    with mr.open(tmp_path / "repaired") as repaired:
        assert repaired["robot"].read()["number"].tolist() == [*range(7), *range(8, 499 + is_first_edit)]
