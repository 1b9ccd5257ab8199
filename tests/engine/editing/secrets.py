"""Steps with a field of every kind, whose values can be searched for in a buffer's files.

All follow from the number of a step's episode and its position there.
"""

import os

import numpy as np

import mmreplay as mr
from mmreplay._codecs import parse_codec
from mmreplay._schema.fields import image_codec
from mmreplay._util.trees import flatten
from tests.helpers import assert_same, extra

LENGTH = 7


def fields():
    extra("imagecodecs")
    stack = mr.Field((3, 32), "uint8", dedupe=True, stack=3)
    camera = mr.Field((6, 6, 3), "uint8", codec="png", dedupe=True)
    return {
        "where": mr.Field(2, "int64"),
        "plain": mr.Field(48, "uint8"),
        "mutable": mr.Field(32, "uint8", mutable=True),
        "packed": mr.Field(40, "uint8", codec="zstd"),
        "obs": {"stack": stack, "camera": camera},
        "next_obs": {"stack": stack, "camera": camera},
        "depth": mr.Field((6, 6), "uint16", codec="png"),
        "instruction": mr.Field((), str),
        "tokens": mr.Field((None,), "uint8"),
        "rewards": mr.Field((), "float32"),
        "terminals": mr.Field((), "bool"),
    }


def noise(*key, size):
    return np.random.default_rng([*key]).integers(0, 256, size, np.uint8)


def observation(episode, position, version=0):
    frames = [noise(1, episode, position + age, version, size=32) for age in range(3)]
    return {"stack": np.stack(frames), "camera": noise(2, episode, position, version, size=(6, 6, 3))}


def step(episode, position):
    return {
        "where": np.array([episode, position]),
        "plain": noise(3, episode, position, size=48),
        "mutable": noise(4, episode, position, size=32),
        "packed": noise(5, episode, position, size=40),
        "obs": observation(episode, position),
        "next_obs": observation(episode, position + 1),
        "depth": noise(6, episode, position, size=(6, 12)).view(np.uint16),
        "instruction": f"the secret of episode <{episode}>",
        "tokens": noise(7, episode, position, size=16 + position),
        "rewards": np.float32(episode),
        "terminals": position == LENGTH - 1,
    }


def record(task, episodes, streams=1):
    """Write the episodes, `streams` of them at a time. Return each one's ids."""
    episodes, ids = list(episodes), {}
    for first in range(0, len(episodes), streams):
        writers = {episode: task.writer() for episode in episodes[first : first + streams]}
        for position in range(LENGTH):
            for episode, writer in writers.items():
                ids.setdefault(episode, []).append(writer.add(step(episode, position)))
        for episode in writers:
            task.label(ids[episode][-1], operator=f"the operator of <{episode}>")
    return ids


def purge(task, ids):
    task.discard(ids)
    return task.purge()


def stored_bytes(episode):
    """What the episode's values look like in the files, by field."""
    known = flatten(fields())
    found = {"label": [f"operator of <{episode}>".encode()]}
    for position in range(LENGTH):
        for path, value in flatten(step(episode, position)).items():
            field = known[path]
            if isinstance(value, str):
                parts = [value.encode()]
            elif field.codec:
                parts = [(image_codec(field) or parse_codec(field.codec)).encode(value)]
            else:
                parts = [part.tobytes() for part in np.split(np.atleast_1d(value), field.stack)]
            if path[0] not in ("where", "rewards", "terminals"):
                found.setdefault("/".join(path), []).extend(map(bytes, parts))
    return found


def all_bytes(path):
    files = (os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)
    return b"".join(_read(file) for file in files)


def _read(file):
    with open(file, "rb") as opened:
        return opened.read().rstrip(b"\0") + bytes(64)


def traces(path, episode):
    """The fields of which the files have some value of that episode."""
    content = all_bytes(path)
    return {name for name, values in stored_bytes(episode).items() if any(each in content for each in values)}


def assert_recorded(batch):
    """Each row has the values of the step that it says it is."""
    for row, (episode, position) in enumerate(batch["where"].tolist()):
        assert_same(row_of(batch, row), comparable(step(episode, position)))


def row_of(batch, row):
    values = {
        path: array[row]
        for path, array in flatten(batch).items()
        if path[0] not in ("ids", "tokens", "weights")
    }
    values["tokens",] = batch["tokens"]["values"][row, : batch["tokens"]["lengths"][row]]
    return {"/".join(path): np.asarray(value) for path, value in values.items()}


def comparable(values):
    return {"/".join(path): np.asarray(value) for path, value in flatten(values).items()}


def episodes_in(source):
    batch = source.read()
    assert_recorded(batch)
    return sorted(set(batch["where"][:, 0].tolist()))
