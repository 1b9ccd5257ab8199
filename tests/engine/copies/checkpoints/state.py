"""Comparing all that a checkpoint holds."""

import os

import numpy as np

from tests.helpers import assert_same, write_every_kind


def state_of(buffer):
    """Each task's steps, priorities, episodes with their labels, and settings."""
    state = {}
    for name in buffer.tasks:
        task = buffer[name]
        facts = repr(
            (task.id, task.start, task.stop, task.capacity, task.alpha, dict(task.attrs), task.fields)
        )
        state[name] = {"facts": facts, "steps": task.read(), "episodes": task.episodes()}
        if task.alpha is not None:
            state[name]["priorities"] = task.priorities()
    return state


def assert_state(buffer, expected):
    assert buffer.tasks == list(expected)
    assert_same(state_of(buffer), expected)


def change_everything(buffer):
    """For a buffer that `every_kind` has filled."""
    task = buffer["all"]
    write_every_kind(task, 25)
    ids = np.arange(task.start, task.stop)
    task.update(ids[::2], value=-ids[::2])
    task.update_priorities(ids[::3], 100)
    task.label(ids[-1], later=True)
    task.discard(ids[3])
    task.update_attrs(gravity=1.6)
    task.drop_field("late")
    task.resize(50)
    buffer.drop("cleared")
    buffer.task("new").add(x=1)


def folder_of(buffer, checkpoint):
    return os.path.join(buffer.path, ".checkpoints", checkpoint.id)
