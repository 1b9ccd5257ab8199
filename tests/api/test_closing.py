"""Nothing of a buffer stays in memory once it is closed and its user lets go."""

import gc
import pickle
import weakref

import pytest

import mmreplay as mr
from tests.helpers import eventually, numbered, one

USES = {
    "nothing": lambda task: None,
    "add": lambda task: task.add(one(0)),
    "extend": lambda task: task.extend(numbered(0, 3)),
    "writer": lambda task: task.writer(3).add(numbered(0, 3)),
    "label": lambda task: task.label([0], good=True),
    "sample": lambda task: task.sample(2, view=mr.Sequence(2)),
    "batches": lambda task: next(task.batches(2)),
    "selection": lambda task: task.select(lambda steps: steps["actions"] > 0).sample(2),
    "consumer": lambda task: task.consumer("a").take(1),
    "pickle": pickle.dumps,
}


def use_and_let_go(path, use, is_closed):
    """Returns weak references to the buffer's parts."""
    buffer = mr.open(path, sync_every=None)
    buffer.task("a").extend(numbered(0, 5))
    USES[use](buffer["a"])
    if is_closed:
        buffer.close()
    return [weakref.ref(buffer._handle), weakref.ref(buffer._handle.store)]


@pytest.mark.parametrize("is_closed", [True, False])
def test_a_buffer_that_was_used_is_collected(tmp_path, is_closed):
    parts = {use: use_and_let_go(tmp_path / use, use, is_closed) for use in USES}

    def is_collected():
        gc.collect()
        return not any(part() for own in parts.values() for part in own)

    eventually(is_collected)
