"""Wherever a rewind comes in, a call answers for the buffer before it, or for the buffer after it.

A tracer stops the call before each of its lines in turn, and another handle rewinds. Each rewind is given up
at its worst moment, when the old tasks have been moved out and the new ones are not in their place yet.
"""

import itertools
from functools import partial

import numpy as np
import pytest

import mmreplay as mr
from mmreplay._api import internal
from mmreplay._engine.durability import rewinding
from tests.tracing import Tracer


class GivenUp(Exception):
    pass


@pytest.fixture
def rewind(buffer, monkeypatch):
    """Gives a function that begins a rewind to checkpoint 0 or 1. Each has its number in all its values."""
    saved = []
    for number, names in enumerate(["ab", "ba"]):  # So the tasks have other ids in the second.
        for name in buffer.tasks:
            buffer.drop(name)
        for task in map(buffer.task, names):
            task.extend(obs=np.full(10, number), terminals=np.ones(10, bool))
            task.label(0, **{f"label{number}": True})
            task.update_attrs(number=number)
            with task.consumer("queue") as queue:
                queue.take(number + 1)
                queue.ack()
        saved.append(buffer.checkpoint())
    move_tree = rewinding._move_tree

    def move_and_give_up(root, source, target):
        move_tree(root, source, target)
        if not any(rewinding._exists(root, name) for name in "ab"):
            raise GivenUp

    def begin(number):
        with monkeypatch.context() as patch, pytest.raises(GivenUp):
            patch.setattr(rewinding, "_move_tree", move_and_give_up)
            buffer.rewind(saved[number])

    return begin


def results(path, mode, rewind, prepare, traced):
    """Yield the result of the call that `prepare` returns, for each line that a rewind can come before."""
    tracer = Tracer([traced])
    for place in itertools.count():
        rewind(0)
        with mr.open(path, mode) as reader:
            result, has_acted = tracer.interrupted(prepare(reader), place, lambda _: rewind(1))
        yield result
        if not has_acted:
            return


DRAWS = {
    "sample": lambda reader: partial(reader.sample, 64),
    "sample_tasks": lambda reader: partial(reader.sample_tasks, ["a", "b"], 8),
    "Mix": lambda reader: partial(mr.Mix({reader[name]: 1 for name in "ab"}).sample, 8),
}


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["r", "r+"])
@pytest.mark.parametrize("draw", DRAWS)
def test_a_batch_of_several_tasks_is_from_one_timeline(path, rewind, mode, draw):
    batches = results(path, mode, rewind, DRAWS[draw], "_api/handles")
    assert {tuple(np.unique(batch["obs"])) for batch in batches} == {(0,), (1,)}


def test_a_mix_takes_buffers_that_were_rewound_unequally_often(buffer, tmp_path):
    buffer.task("a").add(obs=0)
    buffer.rewind(buffer.checkpoint())
    with mr.open(tmp_path / "other") as other:
        other.task("a").add(obs=1)
        assert mr.Mix({buffer["a"]: 1, other["a"]: 1}).sample(2)["obs"].tolist() == [0, 1]


def shown_number(source):
    return lambda: int("label1" in source._repr_html_())


def position(task, rewind):
    queue = task.consumer("queue")
    rewind(0)  # Only after a rewind does an open consumer read its offset again.
    return lambda: queue.position - 1


# Each makes a call that reads a task's metadata by the names of its files, and returns the number in it.
METADATA = {
    "attrs": lambda task, _: lambda: task.attrs["number"],
    "attrs_of": lambda task, _: lambda: internal.attrs_of(task)["number"],
    "labels_of": lambda task, _: lambda: int("label1" in internal.labels_of(task)),
    "task in a notebook": lambda task, _: shown_number(task),
    "selection in a notebook": lambda task, _: shown_number(task.select("obs >= 0")),
    "position": position,
}


@pytest.mark.slow
@pytest.mark.parametrize("call", METADATA)
def test_metadata_that_is_moved_is_not_taken_for_damaged(path, rewind, call):
    def prepare(reader):
        return METADATA[call](reader["a"], rewind)

    assert set(results(path, "r+", rewind, prepare, "_engine/live/metadata_reader")) == {0, 1}


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_task_that_is_moved_has_a_size(path, rewind, mode):
    assert min(results(path, mode, rewind, lambda reader: reader["a"].disk_bytes, "_api/task")) > 0
