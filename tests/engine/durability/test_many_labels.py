"""Labels cost by what has changed, and take the room that they need."""

import json
import os
import shutil
import tarfile
import tracemalloc
from itertools import count
from pathlib import Path

import numpy as np
import pytest

import mmreplay as mr
from mmreplay._engine.durability import metadata_writer
from mmreplay._engine.live.buffer_directory import BufferDirectory
from tests.helpers import ROOT, assert_same, die, extra, finish, start


def labelled(buffer, episodes):
    (task := buffer.task("a")).extend(terminals=np.ones(episodes, bool))
    task.label(np.arange(episodes), score=np.arange(episodes) % 7, name="short")
    task.discard(np.arange(0, episodes, 10))
    buffer.flush()
    return task


def peak_bytes(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_one_more_episode_touches_nothing_of_the_others(path, buffer):
    """Any pass over them would need at least a byte for each."""
    task = labelled(buffer, episodes := 200_000)
    journal = path / "a/_index/notes/labels"
    with mr.open(path, "r") as reader:
        selections = [reader["a"].select(episodes=each) for each in ("score > 3", {"name": "long"})]
        selections += [reader["a"], reader["a"].select(episodes=True).split(0.5)[0]]

        def work():
            id = task.add(terminals=True)
            task.label([id, id - 1005], score=6, name="long")
            task.discard(id - 5003)
            buffer.flush()
            return [len(each) for each in selections]

        work()
        before = journal.stat()
        assert peak_bytes(work) < episodes
        assert journal.stat().st_ino == before.st_ino and journal.stat().st_size - before.st_size < 500
        table = task.episodes()
        assert [len(each) for each in selections[:3]] == [(table["score"] > 3).sum(), 4, len(table["score"])]


def test_one_long_text_takes_only_its_own_room(path, buffer):
    task = labelled(buffer, 20_000)

    def read():
        with mr.open(path, "r") as reader:
            assert len(reader["a"].episodes()["name"]) == 18_000

    task.label(1, name="brief")
    before = peak_bytes(read)
    task.label(1, name="x" * 1000)
    assert peak_bytes(read) < before + 100_000
    assert task.episodes()["name"][:2].tolist() == ["x" * 1000, "short"]


def test_a_task_with_all_its_labels_can_discard(buffer):
    (task := buffer.task("a")).extend(terminals=np.ones(3, bool))
    task.label(0, **{f"x{number}": number for number in range(256)})
    task.discard(1)
    task.label(2, x0=1)
    assert task.read()["ids"].tolist() == [0, 2]


def test_a_snapshot_shares_no_journal_with_its_source_or_what_is_restored(buffer, tmp_path):
    task = labelled(buffer, 20)
    buffer.snapshot(tmp_path / "snapshot")
    task.discard(1)
    with mr.restore(tmp_path / "snapshot", tmp_path / "restored") as restored:
        restored["a"].discard([2, 3])
        with mr.open(tmp_path / "snapshot", "r") as snapshot:
            assert (len(task), len(restored["a"]), len(snapshot["a"])) == (17, 16, 18)


@pytest.mark.parametrize("has_runtime", [True, False])
@pytest.mark.slow
def test_what_release_2_stored_moves_to_journals_wherever_it_is_killed(tmp_path, has_runtime):
    extra("imagecodecs")

    def notes(folder, mode):
        with mr.open(folder, mode) as buffer:
            assert buffer.verify() == []
            table = buffer["arm"].episodes(all=True)
            places = buffer["arm"]._handle.log().consumers.now()
            return table.pop("new", np.zeros(1)).sum(), table, (dict(buffer["arm"].attrs), places)

    def label_and_die(folder, calls):
        task, replace, made = mr.open(folder, sync_every=None)["arm"], BufferDirectory.replace, count(1)
        BufferDirectory.replace = lambda *args, **options: [
            replace(*args, **options),
            next(made) == calls and die(),
        ]
        task.label(14, new=True)
        die()

    for calls in count(1):
        with tarfile.open(ROOT / "tests/releases/version-2.tar.xz") as archive:
            archive.extraction_filter = getattr(tarfile, "data_filter", None)
            archive.extractall(tmp_path / str(calls))
        folder = Path(tmp_path, str(calls), "killed" if has_runtime else "snapshot")
        _, table, rest = notes(folder, "r")
        finish(start(label_and_die, folder, calls), -9)
        for mode in ("r", "r+"):
            has_label, found, found_rest = notes(folder, mode)
            assert_same(found, table)
            assert found_rest == rest
        if has_label:
            break
    assert calls > 3 and not (folder / "arm/_index/labels").exists()
    assert "note-journals" in json.loads((folder / "arm/zarr.json").read_text())["attributes"]["features"]


def test_steps_that_a_power_cut_brings_back_have_their_labels(path, tmp_path):
    with mr.open(path, sync_every=3600) as buffer:
        (task := buffer.task("a", capacity=10_000)).extend(terminals=np.ones(10_000, bool))
        task.label(np.arange(10_000), good=True)
        buffer.flush()
        shutil.copytree(path, disk := tmp_path / "disk")
        (journal,) = path.glob("a/*/notes/labels")
        with journal.open("rb") as committed:
            task.extend(terminals=np.ones(3000, bool))
            for number in range(4):
                task.label(np.arange(3000, 13_000), other=number)
            assert os.fstat(committed.fileno()).st_nlink == 0  # Its successor is synced, and no step is.
        shutil.copy(journal, disk / journal.relative_to(path))
    with mr.open(disk) as buffer:
        assert buffer["a"].episodes()["good"].tolist() == [True] * 10_000


def test_a_snapshot_has_the_labels_of_steps_that_are_evicted_during_its_commit(path, tmp_path, monkeypatch):
    def append_and_fold(root, log):
        task.extend(terminals=np.ones(90, bool))
        fold(root, log)

    with mr.open(path, sync_every=3600) as buffer:
        (task := buffer.task("a", capacity=100)).extend(terminals=np.ones(100, bool))
        task.label(np.arange(100), good=True)
        fold = metadata_writer.commit_metadata
        with monkeypatch.context() as patch:
            patch.setattr(metadata_writer, "commit_metadata", append_and_fold)
            buffer.snapshot(tmp_path / "snapshot")
    with mr.open(tmp_path / "snapshot", "r") as snapshot:
        episodes = snapshot["a"].episodes()
        assert episodes["good"].any() and (episodes["good"] == (episodes["first_ids"] < 100)).all()


def test_the_first_labels_of_a_release_2_task_do_not_end_a_copys_pause(tmp_path, monkeypatch):
    """Another writer would get the ids that the copy has labelled."""
    extra("imagecodecs")
    with tarfile.open(ROOT / "tests/releases/version-2.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(tmp_path)
    set_labels, is_paused = metadata_writer.set_labels, []

    def set_and_look(root, log, labels):
        set_labels(root, log, labels)
        is_paused.append(log.cursor.revision % 2 == 1)

    monkeypatch.setattr(metadata_writer, "set_labels", set_and_look)
    with mr.open(tmp_path / "closed") as target, mr.open(tmp_path / "snapshot", "r") as source:
        target["arm"].extend_from(source["arm"])
    assert is_paused and all(is_paused)
