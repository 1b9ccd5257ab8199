"""Labels, updated attrs and consumers' places: what they hold, and what they outlast."""

import json
import pickle
import shutil
import signal
import threading

import numpy as np
import pytest
import zarr

import mmreplay as mr
from mmreplay import errors
from mmreplay._engine.durability import metadata_writer
from mmreplay._format.task_metadata import HEADER_BYTES, LABELS, JournalHeader, decode_entries
from tests.helpers import (
    FORK,
    assert_numbered,
    assert_same,
    die,
    eventually,
    finish,
    flip,
    run_and_die,
    start,
)
from tests.sampling.test_selections import episodic


@pytest.fixture
def task(buffer):
    (task := buffer.task("a", capacity=100, attrs={"stage": 1})).extend(episodic(0, 40))
    return task


def take_notes(task):
    task.label([5, 25], operator=["left", "ü<"], score=[np.inf, 0.1])
    task.discard(15)
    task.update_attrs(stage=2)
    with task.consumer("learner") as consumer:
        consumer.take(12)
        consumer.ack()
        consumer.take(5)


def assert_notes(buffer):
    table = (task := buffer["a"]).episodes(all=True)
    assert table["operator"].tolist() == ["left", "", "ü<", ""] and table["discarded"].tolist() == [
        0,
        1,
        0,
        0,
    ]
    assert_same(table["score"], np.array([np.inf, np.nan, 0.1, np.nan]))
    assert (len(task), task.attrs, buffer.verify()) == (30, {"stage": 2}, [])
    if buffer.mode != "r":
        with task.consumer("learner") as consumer:
            assert consumer.take(1)["ids"] == 22


def test_kinds_and_defaults(task):
    task.label(
        [[3, 4], [30, -1]], flag=True, count=[7, 8], text=np.array([["a", "b"], ["long one", "x"]]), share=0.5
    )
    table = task.episodes()
    assert list(table) == ["first_ids", "lengths", "returns", "terminated", "flag", "count", "text", "share"]
    assert_same(table["flag"], np.array([True, False, False, True]))
    assert_same(table["count"], np.array([7, np.nan, np.nan, 8]))
    assert_same(table["share"], np.array([0.5, np.nan, np.nan, 0.5]))
    assert table["text"].tolist() == ["b", "", "", "long one"]
    task.label(10, count=0.5, ids="a label may have any name")
    assert_same(task.episodes()["count"], np.array([7, 0.5, np.nan, 8]))


@pytest.mark.parametrize(
    ("ids", "labels", "message"),
    [
        (0, {}, "no label was given"),
        (0, {"returns": 1}, "cannot be called 'returns'"),
        (0, {"flag": "yes"}, "is bool, not text"),
        (0, {"good": True, "flag": 2}, "is bool, not int"),
        (0, {"discarded": 1}, "True or False"),
        ([0, 1], {"x": [1, 2, 3]}, "give one for each"),
        ([0, 1], {"x": ["a", 1]}, "mixes text"),
        (0, {"x": None}, "must be numbers"),
        (0, {"x": 1j}, "real numbers"),
        (0, {"x": 2**63}, "cannot hold"),
        (0, {"x": "a" * 1001}, "at most 1000"),
        (0, {f"x{i}": 1 for i in range(256)}, "up to 256"),
        ([0, 40], {"x": 1}, "step 40 does not exist"),
    ],
)
def test_a_wrong_label_stores_nothing(task, ids, labels, message):
    task.label(0, flag=True)
    before = task.episodes(all=True)
    with pytest.raises(mr.Error, match=message):
        task.label(ids, **labels)
    assert_same(task.episodes(all=True), before)


def test_a_reader_cannot_take_notes(path, task):
    with mr.open(path, "r") as reader:
        for call in (
            lambda t: t.discard(0),
            lambda t: t.update_attrs(a=1),
            lambda t: t.consumer("c"),
            lambda t: t.extend_from(task),
        ):
            with pytest.raises(errors.ReadOnlyError):
                call(reader["a"])


@pytest.mark.parametrize(
    "way",
    [
        "kill",
        "close",
        "no runtime",
        "kill, no runtime",
        "copy",
        "snapshot",
        "reader's snapshot",
        "backup",
        "repair",
    ],
)
def test_they_outlast(path, tmp_path, way):
    with mr.open(path) as buffer:
        buffer.task("a", attrs={"stage": 1}).extend(episodic(0, 40))
    run_and_die(path, lambda buffer: take_notes(buffer["a"]))
    copy = tmp_path / "copy"
    if way in ("close", "no runtime"):
        mr.open(path).close()
    if way.endswith("no runtime"):
        shutil.rmtree(path / "_runtime")
    elif way == "copy":
        shutil.copytree(path, copy)
    elif way == "repair":
        assert mr.repair(path, copy) == []
    elif way not in ("kill", "close"):
        with mr.open(path, "r" if way == "reader's snapshot" else "r+") as buffer:
            buffer.backup(tmp_path / "backup") if way == "backup" else buffer.snapshot(copy)
        if way == "backup":
            mr.restore(tmp_path / "backup", copy).close()
    for mode in ("r", "r+"):
        with mr.open(copy if copy.exists() else path, mode) as buffer:
            assert_notes(buffer)


def committed_entries(path, kind="labels"):
    content = (path / "a/_index/notes" / kind).read_bytes()
    return decode_entries(content[HEADER_BYTES : JournalHeader.decode(content[:HEADER_BYTES]).committed])[0]


def test_the_format_moves_only_with_the_first_note_and_zarr_still_reads_it(path, buffer, task):
    task.select(episodes=True).split(0.5)[0].sample(1)
    assert json.loads((path / "zarr.json").read_text())["attributes"]["mmreplay"]["format"] == 1
    take_notes(task)
    buffer.flush()
    root = zarr.open_group(path, mode="r", use_consolidated=False)
    assert root.attrs["mmreplay"]["format"] == 2
    assert root["a"].attrs["features"] == ["consumers", "labels", "note-journals", "updated-attrs"]
    assert "a/_index/notes" in dict(root.members(max_depth=None))
    score = {"name": "score", "type": "float", "first_ids": [0, 20], "values": ["inf", 0.1]}
    assert committed_entries(path)[0][1] == score
    assert committed_entries(path, "consumers")[-1] == {"learner": {"next_id": 22, "missed": 0}}
    assert committed_entries(path, "updated-attrs")[-1] == {"stage": 2}


def test_the_background_commits_notes_alone(path, task):
    with mr.open(path, sync_every=0.01) as other:
        other.flush()
        other["a"].label(0, late=True)
        eventually(lambda: "late" in str(committed_entries(path)))


@pytest.mark.parametrize("is_committed", [False, True])
def test_nothing_points_at_an_id_that_is_issued_again(path, is_committed):
    with mr.open(path) as buffer:
        buffer.task("a").extend(episodic(0, 20))
    record = (path / "a/zarr.json").read_bytes()

    def work(buffer):
        (task := buffer["a"]).extend(episodic(20, 40))
        task.label([5, 25], good=True)
        task.discard(35)
        (consumer := task.consumer("c")).take(30), consumer.ack()
        if is_committed:  # As a long journal is, ahead of the steps.
            store = buffer._handle.store
            store.change(lambda: metadata_writer.commit_metadata(store.root, task._handle.log()))

    run_and_die(path, work)
    assert (
        json.loads(record)["attributes"]["cursor"]
        == json.loads((path / "a/zarr.json").read_text())["attributes"]["cursor"]
    )
    flip(next((path / "a/actions").glob("c.*")), 20 * 8)  # As if a power cut had lost the new steps.
    with mr.open(path, "r") as reader:
        assert len(reader["a"]) == 20
        run_and_die(path, lambda buffer: buffer["a"].extend(episodic(20, 40)))
        assert (reader["a"].episodes()["good"].tolist(), len(reader["a"])) == (
            [True, False, False, False],
            40,
        )
    with mr.open(path) as buffer:
        assert buffer["a"].consumer("c").position == 20


def test_an_entry_that_was_cut_short_is_passed_over(path, task):
    task.label(0, x=1)
    with open(path / "a/_index/notes/labels", "ab") as journal:
        journal.write(b"\x40\0\0\0torn" * 30)
    with mr.open(path, "r") as reader:
        assert reader["a"].episodes()["x"][0] == 1
        task.label(10, x=2)
        assert reader["a"].episodes()["x"][:2].tolist() == [1, 2]


def test_processes_label_side_by_side_through_new_journals(path, task, monkeypatch):
    monkeypatch.setattr(metadata_writer, "LEAST_BYTES_TO_REWRITE", 300)

    def work(name):
        with mr.open(path, sync_every=0.02) as own:
            for number in range(1, 61):
                own["a"].label(0, **{name: number})

    workers, seen = [start(work, name) for name in "xy"], 0
    with mr.open(path, "r") as reader:
        while any(worker.is_alive() for worker in workers):
            found = reader["a"].episodes().get("x", [0])[0]
            assert found >= seen
            seen = found
        for worker in workers:
            finish(worker)
        assert [reader["a"].episodes()[name][0] for name in "xy"] == [60, 60]
    assert (path / "a/_index/notes/labels").stat().st_size < 1000


def test_labels_go_with_their_episodes_and_discards_with_their_last_step(path, buffer, task):
    slow = task.writer()
    first = slow.add({name: array[0] for name, array in episodic(0, 1).items()})
    task.discard(first)
    for _ in range(100):
        ids = task.extend(episodic(0, 20))
        task.label(ids[0], good=True)
        task.discard(ids[10])
        slow.add({name: array[0] for name, array in episodic(0, 1).items()})
    buffer.flush()
    labels = LABELS.apply_entries({}, committed_entries(path))
    assert len(labels["good"].first_ids) == 4
    assert len(labels["discarded"].first_ids) <= 6 and labels["discarded"].first_ids[0] == first
    assert slow.last_ids not in task.read()["ids"]


def test_damaged_labels_are_an_error_and_repair_says_so(path, tmp_path):
    with mr.open(path) as buffer:
        buffer.task("a").extend(episodic(0, 40))
        take_notes(buffer["a"])
    file = path / "a/_index/notes/labels"
    file.write_bytes(file.read_bytes().replace(b"[10]", b"[30]"))
    with mr.open(path) as buffer:
        assert [damage.files for damage in buffer.verify()] == [("a/_index/notes/labels",)]
        with pytest.raises(errors.DamagedError, match="notes/labels"):
            buffer["a"].sample(1)
        buffer["a"].extend(episodic(40, 50))
    assert "labels are lost, discards among them" in str(*mr.repair(path, tmp_path / "repaired"))


def test_repair_moves_notes_with_their_steps(path, tmp_path):
    with mr.open(path) as buffer:
        buffer.task("a").extend(episodic(0, 40))
        take_notes(buffer["a"])
    for id in (2, 13):
        flip(next((path / "a/actions").glob("c.*")), id * 8)
    mr.repair(path, tmp_path / "repaired")
    with mr.open(tmp_path / "repaired") as buffer:
        assert buffer["a"].read()["actions"].tolist() == [0, 1, *range(3, 10), *range(20, 40)]
        assert buffer["a"].episodes()["operator"].tolist() == ["ü<", ""]
        assert buffer["a"].consumer("learner").take(1)["actions"] == 22


def test_attrs(path, buffer, task):
    task.update_attrs(stage=2, self=[np.int64(1)])
    with pytest.raises(TypeError, match="update_attrs"):
        task.attrs["stage"] = 9
    with mr.open(path) as other:
        for attrs in ({"stage": 1}, {"stage": 2, "self": [1]}, None):
            assert other.task("a", attrs=attrs).attrs == {"stage": 2, "self": [1]}
        with pytest.raises(errors.ArgumentError, match="is 3, but stored as 2"):
            other.task("a", attrs={"stage": 3, "self": [1]})
    for wrong in (object(), float("nan"), "x" * 2**20):
        with pytest.raises(errors.ArgumentError, match="attrs"):
            task.update_attrs(stage=wrong)


def test_notes_may_come_before_the_fields_and_outlast_their_changes(path, buffer, tmp_path):
    (task := buffer.task("a")).update_attrs(early=True)
    consumer = task.consumer("c")
    buffer.snapshot(tmp_path / "empty")
    threading.Timer(0.05, task.extend, [episodic(0, 10)]).start()
    assert_numbered(consumer.take(10))
    task.discard(0)
    task.add_field("more", mr.Field((), "int8", default=0))
    task.drop_field("more")
    task.prioritize()
    for each in (path, tmp_path / "empty"):
        with mr.open(each, "r") as reader:
            assert (reader["a"].attrs, len(reader["a"]), reader.verify()) == ({"early": True}, 0, [])


def test_a_consumer(task):
    with task.consumer("c") as consumer:
        assert (
            consumer.take(7, fields="actions")["actions"].tolist() == list(range(7))
            and consumer.pending == 33
        )
        with pytest.raises(errors.WaitTimeoutError, match="33 of 34"):
            consumer.take(34, timeout=0.01)
        with pytest.raises(errors.ArgumentError, match="capacity of 100"):
            consumer.take(101)
        consumer.ack()
        consumer.take(20)
        task.extend(episodic(40, 130))
        assert (consumer.missed, consumer.position, consumer.pending) == (3, 30, 100)
        assert task.consumer("other").take(1)["ids"] == 30
    with task.consumer("c") as consumer:  # What it took and did not acknowledge is gone by now.
        assert (consumer.missed, consumer.take(0)["obs"].shape) == (23, (0, 3))
        consumer.seek(125), consumer.ack()
        for id in (29, 131):
            with pytest.raises(errors.IdError, match="from 30 to 130"):
                consumer.seek(id)
    assert (task.consumer("c").missed, task.consumer("c").take(5)["ids"][0]) == (23, 125)
    with pytest.raises(errors.ClosedError, match="is closed"):
        consumer.take(1)
    with pytest.raises(errors.ArgumentTypeError, match="does not pickle"):
        pickle.dumps(consumer)


def test_a_name_has_one_holder_until_it_closes_or_dies(path, buffer, task):
    consumer, holds = task.consumer("c"), FORK.Event()

    def refused():
        with pytest.raises(errors.StorageError, match="'c' of task 'a' is held"):
            task.consumer("c")

    def child():
        refused()
        with pytest.raises(errors.ClosedError, match="belongs to the process"):
            consumer.take(1)

    refused(), finish(start(child))
    consumer.close()
    holder = start(lambda: [task.consumer("c"), holds.set(), signal.pause(), die()])
    holds.wait(30), refused()
    holder.kill(), finish(holder, -signal.SIGKILL)
    kept = task.consumer("c")
    buffer.close()
    with mr.open(path) as reopened:
        assert reopened["a"].consumer("c").pending == 40
    with pytest.raises(errors.ClosedError):
        kept.ack()


def test_a_consumer_gives_each_step_once_beside_a_fast_writer(tiny_chunks, path, buffer):
    consumer = (task := buffer.task("a", capacity=64)).consumer("c")
    writer, taken = start(lambda: [task.extend(episodic(id, id + 30)) for id in range(0, 6000, 30)]), []
    while consumer.position < 5990:
        assert_numbered(batch := consumer.take(10))
        taken += batch["ids"].tolist()
    finish(writer)
    assert sorted(set(taken)) == taken and len(taken) + consumer.missed + consumer.pending == 6000
