"""Failures during sharded checkpoints and rewinds that are quick to arrange only on the stand-in for Ray."""

import itertools
import os
from errno import ENOSPC

import numpy as np
import pytest

import mmreplay as mr
from mmreplay import errors
from mmreplay._api.upload import Upload
from mmreplay._engine.copies.checkpoints import folder, rewinding
from mmreplay._engine.durability import rewinding as swapping
from mmreplay._sharding.checkpoints.rewinder import ShardRewinder
from tests.sharding.checkpoint_cases import (
    Killed,
    ids_on,
    kill_when,
    other_client,
    rewind_only_shard_0,
    write,
    xs,
)
from tests.sharding.local_cluster import open_sharded

OLD, NEW = [*range(6), *range(100, 106)], list(range(6))


@pytest.fixture
def buffer(path):
    """It has the steps `OLD`, and a checkpoint with the steps `NEW`."""
    with open_sharded(path, 2) as opened:
        task = write(opened.task("a"), 0)
        opened.checkpoint({"model": b"weights"})
        write(task, 100)
        yield opened


def fill_disk(patch, shard, module, name):
    """That function fails on one shard. Its first argument is a store or a directory."""
    function = getattr(module, name)

    def fail(first, *arguments):
        if getattr(first, "root", first).path.endswith(f"shard-{shard}-of-2"):
            raise errors.StorageError(ENOSPC, "No space left on device")
        return function(first, *arguments)

    patch.setattr(module, name, fail)


@pytest.mark.slow
def test_everything_may_be_killed_before_any_call_of_a_rewind(buffer):
    outcomes = []
    for count in itertools.count():
        calls = itertools.count(-count)
        client = kill_when(
            other_client(buffer), lambda _, call, calls=calls: "poll" not in call and not next(calls)
        )
        try:
            client.rewind()
            break
        except Killed:
            pass
        buffer._cluster.stop()
        outcomes.append(xs(open_sharded(buffer.path, 2)["a"]))
        if outcomes[-1] == NEW:
            write(buffer["a"], 100)
    changes = outcomes.index(NEW)
    assert changes > 3 and outcomes == [OLD] * changes + [NEW] * (len(outcomes) - changes)


@pytest.mark.parametrize("shard", [0, 1])
def test_a_full_disk_leaves_no_part_and_displaces_nothing(buffer, monkeypatch, shard):
    before = ids_on(buffer, 0)
    fill_disk(monkeypatch, shard, folder, "publish")
    with pytest.raises(errors.StorageError, match="No space"):
        buffer.checkpoint(keep=1)
    assert ids_on(buffer, 0) == ids_on(buffer, 1) == before


@pytest.mark.parametrize(("shard", "name"), [(1, "staged_rewind"), (0, "swap_in")])
def test_a_full_disk_before_the_decision_changes_nothing(buffer, monkeypatch, shard, name):
    with monkeypatch.context() as patch, pytest.raises(errors.StorageError, match="No space"):
        fill_disk(patch, shard, rewinding, name)
        buffer.rewind()
    buffer._cluster.restart(0)
    assert xs(buffer["a"]) == OLD


def test_a_full_disk_after_the_decision_only_delays_the_rewind(buffer, monkeypatch):
    with monkeypatch.context() as patch:
        fill_disk(patch, 1, rewinding, "swap_in")
        with pytest.raises(errors.StorageError, match="is decided"):
            buffer.rewind()
        with pytest.raises(errors.StorageError, match="No space"):
            other_client(buffer)["a"].sample(1)
    assert xs(buffer["a"]) == NEW


def test_a_shard_that_dies_just_after_its_swap_knows_of_it(buffer, monkeypatch):
    def die(root):
        if root.catalog().rewinding:
            raise Killed

    with monkeypatch.context() as patch:
        patch.setattr(swapping, "finish", die)
        patch.setattr(ShardRewinder, "_settle", lambda self: None)
        with pytest.raises(Killed):
            buffer.rewind()
    buffer._cluster.restart(0)
    assert xs(buffer["a"]) == NEW


@pytest.mark.filterwarnings("ignore::mmreplay.errors.StorageWarning")
def test_a_shard_that_was_missing_is_rewound_before_it_serves(buffer):
    rewind_only_shard_0(buffer)
    buffer._cluster.lose(1)
    assert set(buffer["a"].sample(99)["x"]) == {0, 1, 2}
    for call in (buffer.checkpoint, buffer.checkpoints, buffer.rewind):
        with pytest.raises(errors.ShardError, match="shard 1 of"):
            call()
    buffer._cluster.start(1)
    buffer._cluster.lose(0)
    assert set(buffer["a"].sample(99)["x"]) == {3, 4, 5}


def test_a_shard_that_was_restored_by_hand_is_not_rewound_again(buffer, tmp_path):
    buffer.rewind()
    write(buffer["a"], 100)
    buffer._cluster.lose(1)
    with mr.open(directory := buffer._cluster.directory(1)) as shard:
        shard.snapshot(tmp_path / "snapshot")
    mr.restore(tmp_path / "snapshot", directory, replace=True).close()
    buffer._cluster.start(1)
    assert xs(buffer["a"]) == OLD


def test_what_belongs_to_another_buffer_is_refused(buffer, tmp_path):
    with open_sharded(tmp_path / "other", 2) as other, mr.open(tmp_path / "local") as local:
        write(other.task("a"), 0)
        saved = other.checkpoint(backup=tmp_path / "others")
        local.checkpoint(backup=tmp_path / "locals")
    for message, call in [
        ("another buffer", lambda: buffer.rewind(saved)),
        ("another buffer", lambda: buffer.rewind(backup=tmp_path / "others")),
        ("another buffer", lambda: buffer.checkpoint(backup=tmp_path / "others")),
        ("without shards", lambda: buffer.rewind(backup=tmp_path / "locals")),
    ]:
        with pytest.raises(errors.ArgumentError, match=message):
            call()
    assert xs(buffer["a"]) == OLD


def test_close_raises_the_failure_of_a_background_upload(buffer, tmp_path):
    os.mkdir(tmp_path / "backup")
    (tmp_path / "backup/shard-1-of-2").touch()
    buffer.checkpoint(backup=tmp_path / "backup", wait=False)
    with pytest.raises(errors.StorageError, match="has not reached its backup"):
        buffer.close()


def test_close_reports_an_upload_that_another_call_has_overlapped(buffer, tmp_path, before):
    """The inner call stands for a signal handler, or for another thread."""
    os.mkdir(tmp_path / "broken")
    (tmp_path / "broken/shard-1-of-2").touch()
    before(Upload, "__init__", lambda: buffer.checkpoint(backup=tmp_path / "broken", wait=False))
    buffer.checkpoint(backup=tmp_path / "backup", wait=False)
    with pytest.raises(errors.StorageError, match="has not reached its backup"):
        buffer.close()


def priorities_in(buffer):
    found = set()
    for number in range(2):
        with mr.open(buffer._cluster.directory(number), "r") as shard:
            found.update(*(shard[name].priorities().round().tolist() for name in shard))
    return found


@pytest.mark.parametrize("knows_the_tasks", [False, True])
@pytest.mark.parametrize("rewinds", [1, 2])
def test_late_priorities_of_several_tasks_reach_no_new_step(buffer, knows_the_tasks, rewinds):
    for name in "ab":
        write(buffer.task(name), 0).prioritize(1)
    saved, learner = buffer.checkpoint(), other_client(buffer)
    for name in "abc":
        write(buffer.task(name), 1000).prioritize(1)
        assert not knows_the_tasks or learner[name]
    batch = learner.sample(256)
    buffer.rewind(saved)
    for name in "abd":  # The task "d" gets the id of "c".
        write(buffer.task(name), 2000).prioritize(1)
    if rewinds == 2:
        buffer.rewind(buffer.checkpoint())
    learner.update_priorities(batch, np.where(batch["x"] >= 1000, 5, 1))
    assert priorities_in(buffer) == {1}
    learner.update_priorities(learner.sample(256), np.full(256, 5))
    assert 5 in priorities_in(buffer)


def test_a_run_that_keeps_rewinding_keeps_few_undos(buffer):
    buffer.checkpoint(keep=1)
    for _ in range(3):
        buffer.rewind()
    assert [each.is_undo for each in buffer.checkpoints()] == [False, True]
    assert len(ids_on(buffer, 0)) == len(ids_on(buffer, 1)) == 2


def test_a_rewind_outlasts_the_lease_of_a_client_that_has_just_heard_from_a_shard(buffer):
    buffer._cluster.lease_s = 0.5
    reader = other_client(buffer)["a"]
    heard = []

    def ask_just_before_the_decision(shard, call):
        if "rewinder.decide" in call:
            heard.append((len(reader), reader._timeline()))

    kill_when(other_client(buffer), ask_just_before_the_decision).rewind()
    assert heard != [(len(OLD), reader._timeline())] and heard[0][0] == len(OLD)


def test_a_selection_forgets_the_episodes_that_it_has_chosen(buffer):
    buffer.rewind()
    task = buffer["a"]
    longest = other_client(buffer)["a"].select(episodes=lambda e: e["lengths"] == e["lengths"].max())
    for lengths in ([4, 1], [1, 4]):  # The tasks look alike from outside.
        for shard in range(2):
            with task.writer(shard=shard) as writer:
                writer.extend(x=[9] * 5, terminals=[each + 1 == n for n in lengths for each in range(n)])
        assert len(longest) == 8
        buffer.rewind()
