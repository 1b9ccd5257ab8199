"""Reading parts of a remote file fetches about as much as is read, in few requests."""

import io
import re
import socket

import numpy as np
import pytest

from mmreplay import errors
from mmreplay._remote import ranges
from mmreplay._remote.files import RemoteFiles
from mmreplay.formats import import_data
from tests.helpers import extra
from tests.servers import relaying


def reader(content):
    """A reader of the content, and the list of the sizes that it has asked for."""
    sizes = []

    def read(start, end):
        sizes.append(end - start)
        return content[start:end]

    return ranges.RangeReader(read, len(content)), sizes


def test_any_reads_give_the_files_bytes(monkeypatch):
    for name, value in {"_BLOCK_BYTES": 7, "_MAX_BLOCKS_AHEAD": 4, "_MAX_CACHED_BLOCKS": 6}.items():
        monkeypatch.setattr(ranges, name, value)
    rng = np.random.default_rng(0)
    file, plain = reader(content := rng.bytes(500))[0], io.BytesIO(content)
    for _ in range(3000):
        if rng.random() < 0.3:
            file.seek(plain.seek(rng.integers(520)))
        count = rng.choice([-1, 0, 1, 7, 10, 90])
        assert file.read(count) == plain.read(count)


def test_reading_straight_through_takes_few_requests():
    file, sizes = reader(bytes(40 << 20))
    while file.read(10_000):
        pass
    assert sum(sizes) == 40 << 20 and len(sizes) < 14


def test_an_answer_that_is_too_short_is_an_error():
    with pytest.raises(errors.StorageError, match="changed"):
        ranges.RangeReader(lambda start, end: b"abc", 10).read(5)


def test_hdf5_on_s3_costs_about_its_size(s3, path):
    """Its arrays are read in turns, so nearly every read is a jump."""
    rows, asked = 400, []
    with extra("h5py").File(file := io.BytesIO(), "w") as opened:
        for name in ("observations", "next_observations", "actions"):
            opened.create_dataset(name, data=np.ones((rows, 2000), "f4"), chunks=(20, 2000))
        opened.update(rewards=np.ones(rows), terminals=np.arange(rows) % 100 == 99)
    s3.write("a.h5", file.getvalue())
    port = int(s3.options["endpoint_url"].rpartition(":")[2])
    with relaying(lambda: socket.create_connection(("127.0.0.1", port))) as relay:
        relay.on_request = lambda data: asked.extend(re.findall(rb"bytes=(\d+)-(\d+)", data))
        options = s3.options | {"endpoint_url": f"http://127.0.0.1:{relay.port}"}
        assert import_data(f"{s3.url}/a.h5", path, storage_options=options).steps == rows
    ratio = sum(int(last) + 1 - int(first) for first, last in asked) / len(file.getvalue())
    assert 1 <= ratio < 2


def test_an_object_that_is_replaced_while_it_is_read_is_an_error(s3):
    s3.write("a", bytes(1 << 20))
    with RemoteFiles(f"{s3.url}/a", s3.options) as place, place.open(place.root) as file:
        assert file.read(1) == b"\0"
        s3.write("a", b"x" * (1 << 20))
        with pytest.raises(errors.StorageError, match="FileExpired"):
            file.read()
