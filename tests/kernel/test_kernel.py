"""The kernel checks what it is given, and stores what docs/format.md says."""

import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mmreplay as mr
from mmreplay._format.links import MAX_EPISODE_STEPS, MAX_ID, PRIORITY_BLOCK_ROWS
from mmreplay._kernel import core
from mmreplay.errors import IdError
from tests.helpers import assert_holds, numbered


def test_crc32c_known_values():
    # The check value of the CRC catalogue, and a vector of RFC 3720.
    assert core.crc32c(b"123456789") == 0xE3069283
    assert core.crc32c(bytes(32)) == 0x8A9136AA


@given(st.binary(max_size=100))
def test_crc32c_is_as_defined(data):
    """A build with MMREPLAY_PORTABLE=1 runs this on the table, and any other on the CPU's instruction."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = (crc >> 1) ^ (0x82F63B78 if crc & 1 else 0)
    assert core.crc32c(data) == crc ^ 0xFFFFFFFF


def private_cursor(directory):
    return core.Cursor(core.LockFile(core.Directory(str(directory)), None, False), None, False)


def test_the_kernel_has_the_limits_of_the_format(tmp_path):
    cursor = private_cursor(tmp_path)
    for stop, is_possible in ((MAX_ID - 1, True), (MAX_ID, False)):
        cursor.reset(0, stop, 1)
        assert cursor.initialised == is_possible

    core.WindowChecker(MAX_EPISODE_STEPS, 0, 0, 1, False, core.EPISODE_ANY)
    with pytest.raises(ValueError, match="impossible rule"):
        core.WindowChecker(MAX_EPISODE_STEPS + 1, 0, 0, 1, False, core.EPISODE_ANY)

    core.Priorities(core.Column(cursor, "p", np.dtype("f4"), (), PRIORITY_BLOCK_ROWS, 0, True, 0), 1)
    with pytest.raises(ValueError, match="impossible priorities"):
        core.Priorities(core.Column(cursor, "p", np.dtype("f4"), (), PRIORITY_BLOCK_ROWS // 2, 0, True, 0), 1)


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


def test_gathering_checks_ids_and_arrays(buffer):
    task = buffer.task("a")
    task.extend(numbered(0, 10))
    selection, ids = task._handle.log().full_gatherer, np.arange(4)
    rows = selection.allocate
    for arguments, error, message in [
        ((np.array([10]), rows((1,))), IdError, "step 10 is not stored"),
        ((np.array([-2]), rows((1,))), IdError, "step -2 is not stored"),
        ((ids, rows((3,))), ValueError, "an array does not fit its column"),
        ((ids, rows((4,)), 1), ValueError, "an array does not fit its column"),
        ((ids, rows((4,)), -1), ValueError, "impossible offset"),
        ((ids, rows((4,))[:2]), ValueError, "each column needs one array"),
        ((ids, [None] * 3), ValueError, "an array does not fit its column"),
        ((None, rows((4,))), ValueError, "ids must be a contiguous int64 array"),
        ((ids.astype(np.int32), rows((4,))), ValueError, "ids must be a contiguous int64 array"),
        ((ids[::2], rows((2,))), ValueError, "ids must be a contiguous int64 array"),
    ]:
        with pytest.raises(error, match=message):
            selection.gather(*arguments)
    selection.gather(ids, arrays := rows((5,)), 1)
    assert arrays[1][1:].tolist() == [0, 1, 2, 3]


def test_a_column_checks_its_rows(buffer):
    task = buffer.task("a")
    task.extend(numbered(0, 10))
    task.add_field("value", mr.Field(3, "float32", default=0, mutable=True))
    log, ids, ones = task._handle.log(), np.arange(4), np.ones((4, 3), np.float32)
    fixed, mutable = (log.columns[log.layout.stored[name,].array] for name in ("obs", "value"))
    log.values.mutable.prepare()
    updater = log.values.mutable._updater
    # The message is the same for all, so each differs in one thing from a call below that works.
    for call in (
        lambda: fixed.read(-1, 2),
        lambda: fixed.read(0, 3, np.empty((3, 2), np.float32)),
        lambda: core.scatter_index_rows(fixed, ids, ones),
        lambda: core.scatter_index_rows(mutable, ids, ones),  # That would go round the journal.
        lambda: updater.update(ids, (fixed,), (ones,)),
        lambda: updater.update(ids, (mutable,), (ones[:3],)),
        lambda: core.scatter_index_rows(log.columns[log.layout.forward], ids, np.zeros(3, np.uint32)),
    ):
        with pytest.raises(ValueError, match="the rows do not fit the column"):
            call()
    assert fixed.read(0, 3, np.empty((3, 3), np.float32))[:, 0].tolist() == [0, 1, 2]
    assert not task.read()["value"].any()
    core.scatter_index_rows(log.columns[log.layout.forward], ids, np.ones(4, np.uint32))
    updater.update(ids, (mutable,), (ones,))
    assert task.read()["value"][:, 0].tolist() == [1] * 4 + [0] * 6


def test_a_column_checks_its_layout(buffer):
    task = buffer.task("a")
    task.extend(numbered(0, 10))

    def column(dtype="f4", shape=(3,), chunk_rows=4):
        return core.Column(
            task._handle.log().cursor, "a/obs", np.dtype(dtype), shape, chunk_rows, 0, False, 0
        )

    column()
    for change in ({"chunk_rows": 3}, {"dtype": "O"}, {"shape": (2**62, 4)}):
        with pytest.raises(ValueError, match="impossible layout for a/obs"):
            column(**change)


def test_appending_checks_streams_and_counts(buffer):
    task = buffer.task("a")
    task.extend(numbered(0, 10))
    append, steps = task._handle.log().appender.append, numbered(10, 12)
    for arguments, message in [
        ((np.array([0, 1]),), "no such stream"),
        ((np.array([0]),), "each row needs one stream"),
        ((None, np.zeros(1, np.uint8)), "each row needs one flag"),
    ]:
        with pytest.raises(ValueError, match=message):
            append(core.Streams(1), steps, 2, *arguments)
    assert append(core.Streams(1), steps, 3) == -1
    assert task.stop == 10
    # -1 has other causes too. With the right count, the same steps are stored.
    assert append(core.Streams(1), steps, 2, np.array([0, 0]), np.zeros(2, np.uint8)) == 10
    assert_holds(task, 0, 12)


def test_every_cpu_adds_a_block_of_masses_alike(tmp_path):
    """A build with MMREPLAY_PORTABLE=1 runs this on the plain loop, and any other on AVX2 if it can."""
    cursor = private_cursor(tmp_path)
    cursor.reset(0, 32, 32, 7)
    cursor.known_revision = cursor.revision
    (tmp_path / "p").mkdir()
    column = core.Column(cursor, "p", np.dtype("f4"), (), 32, 0, True, 0)
    rng = np.random.default_rng(0)
    odd = np.array([0.0, -0.0, np.nan, np.inf, -1, 1e-45, 3.4e38], np.float32)
    for _ in range(300):
        block = np.where(
            rng.random(32) < 0.2, rng.choice(odd, 32), rng.lognormal(0, 9, 32).astype(np.float32)
        )
        counted = np.where(
            block.view(np.uint32) == 0, 7, np.where(np.isfinite(block) & (block > 0), block, 0)
        )
        column.write(0, block, create=True)
        pairs = counted.astype(float).reshape(4, 2, 4).sum(axis=1)
        quarters = (pairs[:, 0] + pairs[:, 2]) + (pairs[:, 1] + pairs[:, 3])
        priorities = core.Priorities(column, 1)
        assert priorities.total() == quarters.cumsum()[-1]  # To the last bit.
        ids, masses, total = priorities.draw(core.Random(0), 64)
        targets = core.Random(0).fractions(64) * total
        assert (ids // 8).tolist() == np.searchsorted(quarters.cumsum(), targets, "right").tolist()
        assert masses.tolist() == counted[ids].tolist()


def test_places_in_a_ring():
    ids, out = np.array([17, -1, 26, 20, 19]), np.empty(5, np.int64)
    assert core.id_range(ids) == (17, 27) and core.id_range(ids[1:2])[0] > core.id_range(ids[1:2])[1]
    core.ring_rows(ids, 17, 27, 10, out)
    assert out.tolist() == [7, 10, 6, 0, 9]
    for arguments in (
        (ids, 18, 27, 10, out),
        (ids, 17, 26, 10, out),
        (ids, 17, 27, 9, out),
        (ids, 17, 27, 10, out[:4]),
        (ids * 0 - 2, 17, 27, 10, out),
    ):
        with pytest.raises(ValueError, match="ring"):
            core.ring_rows(*arguments)


def test_a_memory_of_frames_checks_its_sizes():
    memory, frames, streams = core.RecentFrames(2, 3), np.ones((4, 2, 3), np.uint8), np.zeros(4, np.int64)
    references = np.empty((1, 4, 2), np.int64)
    for stacks, own, out in (
        ((frames[:3],), streams, references),
        ((frames[:, ::-1],), streams, references),
        ((frames, frames), streams, np.empty((2, 4, 2), np.int64)),
        ((frames,), streams - 1, references),
        ((frames,), streams[:3], references),
    ):
        with pytest.raises(ValueError, match=r"fit|no such stream"):
            memory.match(stacks, own, 0, 2, out)
    data, sizes = memory.match((frames,), streams, 0, 2, references)
    assert (data, sizes[:, 0].tolist()) == (bytes([1] * 6), [3, -1, -1, 3])  # The first falls out of reach.
    with pytest.raises(ValueError, match="have not been stored"):
        memory.remember((frames,), streams, references)


def test_a_gather_across_tasks_checks_its_sources(buffer):
    for name, width in (("a", 3), ("b", 3), ("c", 4)):
        buffer.task(name).extend(numbered(0, 10, width))
    gatherers = tuple(buffer[name]._handle.log().full_gatherer for name in "abc")
    for sources, ids in (
        ([0, 3], [1, 2]),
        ([0, -1], [1, 2]),
        ([0], [1, 2]),
        ([0, 2], [1, 2]),
        ([0, 1], [1, 10]),
        ([0], [-1]),
    ):
        with pytest.raises((ValueError, LookupError), match=r"one source|differ|not stored"):
            core.gather_across(gatherers, np.array(sources), np.array(ids), {})
    core.gather_across(gatherers, np.array([1, 0]), np.array([9, 2]), batch := {})
    assert batch["actions"].tolist() == [9, 2]
