"""A task with a future that a rewind abandons, and a process that rewinds it."""

import numpy as np

import mmreplay as mr
from tests.helpers import assert_numbered, finish, numbered, start

ABANDONED = 1000  # The steps after the checkpoint are numbered from here, and all others by their ids.


def add_episodes(task, first, last):
    """Add numbered steps, in episodes of 10."""
    task.extend(numbered(first, last), terminals=np.arange(first, last) % 10 == 9)


def with_a_future(buffer):
    """Return the task "a", with 100 steps before the buffer's checkpoint and 100 after it."""
    add_episodes(task := buffer.task("a"), 0, 100)
    task.prioritize()
    buffer.checkpoint()
    add_episodes(task, ABANDONED, ABANDONED + 100)
    return task


def rewind_elsewhere(path, then=lambda task: add_episodes(task, 100, 150)):
    """Have another process rewind the buffer, and then call `then` with its task "a"."""

    def rewind():
        with mr.open(path) as buffer:
            buffer.rewind()
            then(buffer["a"])

    finish(start(rewind))


def assert_not_abandoned(batch):
    """Check a batch of arrays or tensors, and return its ids."""
    assert_numbered({name: np.asarray(values) for name, values in batch.items()})
    return np.asarray(batch["ids"])
