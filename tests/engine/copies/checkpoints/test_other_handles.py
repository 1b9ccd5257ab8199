"""Writers, readers and consumers beside a checkpoint, and after a rewind."""

import itertools
import signal

import numpy as np
import pytest

import mmreplay as mr
from mmreplay._engine.durability import rewinding
from tests.engine.copies.checkpoints.state import assert_state, change_everything, folder_of, state_of
from tests.helpers import FORK, assert_holds, die, eventually, every_kind, finish, numbered, start


@pytest.fixture
def other(buffer, path):
    with mr.open(path) as opened:
        yield opened


def test_it_is_one_moment_of_all_tasks_beside_a_writer(buffer, path):
    """The writer's calls go round, so at any moment their counts fall by at most one in all."""
    counter = mr.Field(64, "int64", mutable=True)
    for name in "ab":
        buffer.task(name, fields={"count": counter}).prioritize(1)
        buffer[name].add(count=np.zeros(64))
    stop = FORK.Event()

    def write():
        a, b = buffer["a"], buffer["b"]
        for count in itertools.takewhile(lambda _: not stop.is_set(), itertools.count(1)):
            b.add(count=np.zeros(64))
            a.update([0], count=np.full((1, 64), count))
            b.update_priorities([0], count)
            a.add(count=np.zeros(64))

    writer = start(write)
    try:
        for _ in range(8):
            eventually(lambda seen=buffer["a"].stop: buffer["a"].stop > seen)
            with mr.open(folder_of(buffer, buffer.checkpoint(keep=1)), "r") as saved:
                a, b = saved["a"], saved["b"]
                (updated,) = set(a.read([0])["count"].ravel().tolist())
                counts = [b.stop - 1, updated, round(b.priorities([0])[0]), a.stop - 1]
                assert counts == sorted(counts, reverse=True) and counts[0] - counts[-1] <= 1
    finally:
        stop.set()
    finish(writer)


@pytest.mark.parametrize(
    "field", [mr.Field((), "int64"), mr.Field((), "int64", dedupe=True), mr.Field((), str)], ids=repr
)
def test_a_writer_begins_a_new_episode_and_refers_to_no_abandoned_value(buffer, other, field):
    def value(number):
        return str(number) if field.dtype.name == "str" else number

    theirs = other.task("a", fields={"x": field})
    theirs.extend(x=[value(0), value(1)])
    buffer.checkpoint()
    theirs.add(x=value(2))
    buffer.rewind()
    buffer["a"].add(x=value(9))  # It gets the id of the other handle's last step.
    assert theirs.add(x=value(2)) == 3
    theirs.end_episode()
    assert theirs.read()["x"].tolist() == [*map(value, [0, 1, 9, 2])]
    assert theirs.episodes()["first_ids"].tolist() == [3] and buffer.verify() == []


def test_a_writer_creates_its_task_again(buffer, other):
    buffer.checkpoint()
    task = other.task("a", capacity=9, attrs={"k": 1})
    task.prioritize(0.3)
    with task.writer() as writer, task.writer() as idle:
        writer.extend(numbered(0, 5))
        buffer.rewind()
        idle.end_episode()
        assert buffer.tasks == [] and writer.last_ids == -1
        writer.extend(numbered(0, 2))
    assert_holds(buffer["a"], 0, 2)
    assert (task.capacity, task.alpha, task.attrs) == (9, 0.3, {"k": 1})


def test_a_consumer_goes_back_to_its_acknowledged_place(buffer, other):
    buffer.task("a").extend(numbered(0, 10))
    with other["a"].consumer("old") as old:
        old.take(3)
        old.ack()
        old.take(2)
        buffer.checkpoint()
        buffer["a"].extend(numbered(10, 20))
        with other["a"].consumer("new") as new:
            for consumer in (old, new):
                consumer.take(12)
            buffer.rewind()
            old.ack()
            assert (old.position, old.pending, old.take(2)["ids"].tolist()) == (3, 7, [3, 4])
            assert new.take(2)["ids"].tolist() == [0, 1]
    with buffer["a"].consumer("old") as again:
        assert again.position == 3


@pytest.mark.parametrize("goes_back_twice", [False, True])
def test_a_late_update_skips_the_steps_of_another_future(buffer, other, goes_back_twice):
    task = buffer.task("a", fields={"x": mr.Field((), "int64"), "y": mr.Field((), "int64", mutable=True)})
    task.extend(x=[1, 2], y=[0, 0])
    first = buffer.checkpoint()
    task.extend(x=[3, 4], y=[0, 0])
    second = buffer.checkpoint()
    if not goes_back_twice:
        buffer.rewind(first)
        task.extend(x=[5, 6], y=[0, 0])
        buffer.flush()
    theirs = other["a"]
    ids = theirs.read([1, 2, 3])["ids"]
    buffer.rewind(second)
    if goes_back_twice:
        buffer.rewind(first)
        task.extend(x=[5, 6], y=[0, 0])
    theirs.update(ids, y=[7, 7, 7])
    assert task.read()["y"].tolist() == [0, 0 if goes_back_twice else 7, 0, 0]


def test_late_updates_skip_the_abandoned_steps(buffer, other):
    task = buffer.task(
        "a", fields={"x": mr.Field((), "int64", mutable=True), "terminals": mr.Field((), "bool")}
    )
    task.prioritize(1)

    def add(count):
        task.extend(x=np.zeros(count, np.int64), terminals=np.ones(count, bool))

    add(2)
    buffer.checkpoint()
    add(4)
    theirs = other["a"]
    ids = theirs.read([1, 2, 5])["ids"]
    buffer.rewind()
    add(1)
    theirs.update(ids, x=[7, 7, 7])
    theirs.update_priorities(ids, 7)
    theirs.label(ids, late=True)
    assert task.read()["x"].tolist() == [0, 7, 0] and task.priorities().tolist() == [1, 7, 1]
    assert task.episodes()["late"].tolist() == [False, True, False]
    theirs.update([2, 4], x=[8, 8])
    assert task.read()["x"].tolist() == [0, 7, 8]
    with pytest.raises(mr.errors.IdError):
        theirs.update([6], x=[8])


@pytest.mark.parametrize("stage", ["before", "after", "half moved"])
def test_a_killed_rewind_is_not_done_or_done_for_everyone(buffer, path, tmp_path, tiny_chunks, stage):
    every_kind(buffer)
    old = state_of(buffer)
    buffer.checkpoint()
    change_everything(buffer)
    new = state_of(buffer)
    buffer.close()

    def rewind_and_die():
        dying, move = mr.open(path), rewinding._move_tree
        if stage == "before":
            rewinding._commit_old_tasks = lambda *_: die()
        elif stage == "after":
            rewinding.finish = lambda root: root.catalog().rewinding and die()
        else:
            rewinding._move_tree = lambda *arguments: move(*arguments) or die()
        dying.rewind()

    expected = new if stage == "before" else old
    with mr.open(path, "r") as reader:
        assert_state(reader, new)
        finish(start(rewind_and_die), -signal.SIGKILL)
        assert_state(reader, expected)
        assert reader.verify() == [] and mr.repair(path, tmp_path / "repaired") == []
        reader.snapshot(tmp_path / "snapshot")
        with mr.open(tmp_path / "snapshot") as snapshot, mr.open(tmp_path / "repaired") as repaired:
            assert_state(snapshot, expected)
            assert repaired.tasks == list(expected)
        with mr.open(path) as writer:
            assert_state(writer, expected)
            writer["all"].clear()
            assert len(reader["all"]) == 0
            assert len(writer.checkpoints()) == (1 if stage == "before" else 2)


@pytest.mark.slow
def test_no_call_of_a_busy_process_fails_or_gives_the_future(buffer, path, tiny_chunks):
    """Each step names its writer, which counts its own calls. An undo tells which calls were abandoned."""
    fields = {name: mr.Field((), "int64") for name in ("writer", "call")}
    task = buffer.task(
        "a", capacity=200, fields={**fields, "x": mr.Field(8, "int64", mutable=True, default=0)}
    )
    task.prioritize()
    task.extend(writer=np.zeros(50, np.int64), call=np.ones(50, np.int64))
    buffer.checkpoint()
    abandoned, calls, stop = FORK.RawArray("q", 3), FORK.RawArray("q", 3), FORK.Event()

    def run(number, mode):
        with mr.open(path, mode) as own:
            theirs = own["a"]
            selection = theirs.select("call > 0")
            while not stop.is_set():
                last_abandoned = np.array(abandoned)
                batches = [theirs.sample(8), own.sample(8, pick=mr.Prioritized()), selection.sample(8)]
                for batch in (*batches, theirs.read(), theirs.sample(4, view=mr.Sequence(3))):
                    assert (batch["call"] > last_abandoned[batch["writer"]]).all()
                theirs.episodes()
                calls[number] += 1
                if mode != "r":
                    theirs.update(batches[0]["ids"], x=np.ones((8, 8)))
                    theirs.update_priorities(batches[0]["ids"], 2)
                    theirs.label(batches[0]["ids"], seen=True)
                    theirs.extend(writer=np.full(9, number), call=np.full(9, calls[number]))

    processes = [start(run, number, mode) for number, mode in enumerate(["r", "r+", "r+"])]
    try:
        for _ in range(12):
            wanted = np.array(calls) + 2
            eventually(
                lambda wanted=wanted: (calls >= wanted).all() or any(each.exitcode for each in processes)
            )
            buffer.rewind()
            with mr.open(folder_of(buffer, buffer.checkpoints()[-1]), "r") as undo:
                steps = undo["a"].read()
            for number in (1, 2):
                abandoned[number] = steps["call"][steps["writer"] == number].max(initial=abandoned[number])
    finally:
        stop.set()
    for process in processes:
        finish(process)
    assert min(abandoned[1:]) > 10 and buffer.verify() == []
