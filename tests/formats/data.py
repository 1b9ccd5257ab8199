"""A data set to write in each format: a terminated, a truncated and an unfinished episode."""

import numpy as np

import mmreplay as mr
from mmreplay.formats import import_data
from tests.helpers import assert_same

LENGTHS = (3, 4, 2)


def episodes(lengths=LENGTHS):
    """With one more observation than steps."""
    return [
        {
            "obs": (100 * number + 1 + np.arange(length + 1)[:, None] + np.array([0, 0.5])).astype(
                np.float32
            ),
            "actions": (-100 * number - 1 - np.arange(length)[:, None] * np.ones(3)).astype(np.float32),
            "rewards": 10.0 * number + 1 + np.arange(length),
            "terminals": (np.arange(length) == length - 1) & (number % 3 == 0),
            "truncations": (np.arange(length) == length - 1) & (number % 3 == 1),
        }
        for number, length in enumerate(lengths)
    ]


def steps(lengths=LENGTHS, ended=False):
    """As they should be stored. With `ended`, the file says that every episode ends."""
    each = [{**e, "obs": e["obs"][:-1], "next_obs": e["obs"][1:]} for e in episodes(lengths)]
    flat = {name: np.concatenate([episode[name] for episode in each]) for name in each[0]}
    if ended:
        last = np.cumsum(lengths) - 1
        flat["truncations"][last] = ~flat["terminals"][last]
    return flat


def without(arrays, *names):
    return {name: array for name, array in arrays.items() if name not in names}


def imported(source, format, expected=None, **options):
    """(what was understood, the stored steps), which must be the expected ones."""
    path = source.with_name(f"{source.name}-{len(list(source.parent.iterdir()))}.buffer")
    done = import_data(source, path, **options)
    with mr.open(path, "r") as buffer:
        assert buffer.verify() == []
        stored, ended = without(buffer[done.task].read(), "ids"), buffer[done.task].episodes()
    assert (done.format, done.steps) == (format, len(stored["terminals"]))
    assert (done.episodes, done.terminated) == (len(ended["lengths"]), ended["terminated"].sum())
    if expected is not None:
        assert_same(stored, expected)
    return done, stored
