"""The kernel checks what it is given, and stores what docs/format.md says."""

import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmreplay._kernel import core
from tests.helpers import numbered


def test_crc32c_known_values():
    # The check value of the CRC catalogue, and a vector of RFC 3720.
    for portable in (False, True):
        assert core.crc32c(b"123456789", portable) == 0xE3069283
        assert core.crc32c(bytes(32), portable) == 0x8A9136AA


@given(st.binary(max_size=100))
def test_the_cpus_crc_equals_the_portable_one(data):
    assert core.crc32c(data) == core.crc32c(data, True)


def test_the_index_is_as_specified(buffer, path):
    task = buffer.task("a")
    steps = {
        "x": np.arange(12, dtype=np.int16).reshape(2, 2, 3),
        "terminals": np.array([[0, 1], [0, 0]], bool),
    }
    with task.writer(2) as writer:
        writer.extend(steps)
        writer.end_episode([True, False])
    links = np.fromfile(path / "a/_index/links/c.0.0", np.uint32, 16).reshape(4, 4).tolist()
    assert [row[1:] for row in links] == [[0, 0, 0], [0, 0, 1 << 31], [2, 2, 1], [2, 0, 1 << 30]]
    assert np.fromfile(path / "a/_index/forward/c.0", np.uint32, 4).tolist() == [2, 2, 1 << 31, 0]
    previous = 0
    for id, (checksum, *link) in enumerate(links):
        rows = [array.reshape(4, -1)[id].tobytes() for array in steps.values()]
        digest = sum((2 * number + 1) * core.crc32c(row) for number, row in enumerate(rows)) % 2**32
        previous = core.crc32c(struct.pack("<q5I", id, digest, *link, previous))
        assert checksum == previous


def test_sizes_and_ids_are_checked(buffer):
    task = buffer.task("a")
    task.extend(numbered(0, 10))
    log = task._handle.log()
    selection, column, ids = log.everything, log.field_column(("obs",)), np.arange(4)
    steps = numbered(10, 12)
    for call in (
        lambda: selection.gather(np.array([10]), selection.allocate((1,))),
        lambda: selection.gather(np.array([-2]), selection.allocate((1,))),
        lambda: selection.gather(ids, selection.allocate((3,))),
        lambda: selection.gather(ids, selection.allocate((4,)), 1),
        lambda: selection.gather(ids, selection.allocate((4,)), -1),
        lambda: selection.gather(ids, selection.allocate((4,))[:2]),
        lambda: selection.gather(ids, [None] * 3),
        lambda: selection.gather(None, selection.allocate((4,))),
        lambda: selection.gather(ids.astype(np.int32), selection.allocate((4,))),
        lambda: selection.gather(ids[::2], selection.allocate((2,))),
        lambda: column.read(-1, 3),
        lambda: column.read(0, 3, np.empty((3, 2), np.float32)),
        lambda: core.scatter(column, ids, np.zeros((4, 3), np.float32)),
        lambda: core.scatter(log.column(log.layout.forward), ids, np.zeros(3, np.uint32)),
        lambda: log.appender.append(core.Streams(1), steps, 2, np.array([0, 1])),
        lambda: log.appender.append(core.Streams(1), steps, 2, np.array([0])),
        lambda: log.appender.append(core.Streams(1), steps, 2, None, np.zeros(1, np.uint8)),
        lambda: core.Column(log.cursor, "a/obs", np.dtype("f4"), (3,), 3, 0, False, 0),
        lambda: core.Column(log.cursor, "a/obs", np.dtype("O"), (3,), 4, 0, False, 0),
        lambda: core.Column(log.cursor, "a/obs", np.dtype("f4"), (2**62, 4), 4, 0, False, 0),
    ):
        with pytest.raises((ValueError, IndexError, TypeError)):
            call()
    assert log.appender.append(core.Streams(1), steps, 3) == -1
    assert task.stop == 10
