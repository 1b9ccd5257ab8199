"""What knows a task by its id, when another handle's rewind gives that id to another task."""

import pickle

import numpy as np
import pytest

import mmreplay as mr
from mmreplay import errors
from mmreplay._engine.durability.store import BufferStore
from tests.helpers import assert_holds, numbered


@pytest.fixture
def swap_ids(buffer):
    """Gives a function that rewinds to a checkpoint in which the tasks "a" and "b" have each other's ids."""
    empty, saved = buffer.checkpoint(), []
    for names in ("ba", "ab"):
        buffer.rewind(empty)
        for task in map(buffer.task, names):
            task.extend(numbered(0, 4))
            task.prioritize(1)
        saved.append(buffer.checkpoint(keep=9))
    return lambda: buffer.rewind(saved[0])


@pytest.fixture
def other(path, swap_ids):
    with mr.open(path) as opened:
        yield opened


def test_late_priorities_reach_no_other_task(buffer, other, swap_ids):
    batch = other.sample(32, mix={"a": 1})
    swap_ids()
    other.update_priorities(batch, np.full(32, 5))
    assert buffer["b"].priorities().tolist() == [1] * 4
    other.update_priorities(batch, np.full(32, 5))  # Now it is a batch of "b", as from a loader's worker.
    assert buffer["b"].priorities().max() == pytest.approx(5)


def test_priorities_that_a_rewind_overtakes_reach_no_new_step(buffer, other, swap_ids, monkeypatch):
    buffer["a"].extend(numbered(4, 8))
    buffer.task("gone").extend(numbered(0, 8))
    buffer["gone"].prioritize(1)
    batch, task_ids = other.sample(64), other._task_ids

    def rewind_after_the_look():
        found = task_ids()
        monkeypatch.undo()
        swap_ids()
        buffer["a"].extend(numbered(4, 8))
        return found

    monkeypatch.setattr(other, "_task_ids", rewind_after_the_look)
    other.update_priorities(batch, np.where(batch["ids"] >= 4, 5, 1))
    assert buffer["a"].priorities().tolist() == [1] * 8


def test_a_task_that_has_the_id_of_one_that_was_rewound_away_gets_its_priorities(buffer):
    saved, gone = buffer.checkpoint(), buffer.task("gone")
    buffer.rewind(saved)
    (task := buffer.task("new")).add(obs=0)
    task.prioritize(1)
    buffer.update_priorities(buffer.sample(1), [5])
    assert task.id == gone.id and task.priorities() == pytest.approx([5])


@pytest.mark.parametrize(("call", "start"), [(lambda task: task.resize(2), 2), (mr.Task.clear, 4)])
def test_a_change_follows_its_task(buffer, other, swap_ids, before, call, start):
    task = other["a"]
    before(BufferStore, "change", swap_ids)
    call(task)
    assert (buffer["a"].start, buffer["b"].start) == (start, 0)


def test_a_pickle_follows_its_task(buffer, other, swap_ids):
    task = other["a"]
    things = task, task.select("rewards >= 1"), task.writer()
    pickles = [pickle.dumps(things)]
    swap_ids()
    pickles.append(pickle.dumps(things))
    for number, (task, selection, writer) in enumerate(map(pickle.loads, pickles)):
        writer.extend(numbered(4 + number, 5 + number))
        assert (len(task), len(selection)) == (5 + number, 4 + number)
    assert_holds(buffer["b"], 0, 4)


def test_a_consumer_keeps_its_name_and_blocks_no_other_task(buffer, other, swap_ids):
    queue = other["a"].consumer("queue")
    swap_ids()
    with buffer["b"].consumer("queue"):
        assert queue.take(2)["ids"].tolist() == [0, 1]
    with pytest.raises(errors.StorageError, match="is held"):
        buffer["a"].consumer("queue")
    queue.close()
    buffer["a"].consumer("queue").close()


def test_a_consumer_whose_name_was_taken_meanwhile_takes_no_step(buffer, other, swap_ids):
    queue = other["a"].consumer("queue")
    swap_ids()
    with buffer["a"].consumer("queue"), pytest.raises(errors.StorageError, match="is held"):
        queue.take(2)


def test_selections_of_two_tasks_differ(other, swap_ids):
    of_a = other["a"].select("rewards >= 0")
    swap_ids()
    assert of_a != other["b"].select("rewards >= 0")
