import ctypes.util
import subprocess
import sys

import numcodecs
import numpy as np
import pytest
import zstandard

from mmreplay._codecs import Undecodable, parse_codec


@pytest.mark.parametrize("together", [True, False])
@pytest.mark.parametrize("codec", ["zstd", "lz4", numcodecs.GZip(), numcodecs.Blosc("zstd", shuffle=2)])
@pytest.mark.parametrize("size", [8, 300, 70_000])
def test_only_an_entry_of_the_right_size_is_decoded(monkeypatch, together, codec, size):
    if not together:
        monkeypatch.setattr(zstandard, "backend_features", set())  # As in a build on the system's zstd.
    ours, values = parse_codec(codec), np.arange(size + 4).astype(np.uint8).tobytes()
    short, right, long = (ours.encode(np.frombuffer(values[:n], "i4")) for n in (4, size, size + 4))
    theirs = numcodecs.get_codec(ours.config)
    assert bytes(theirs.decode(right)) == values[:size]

    def decode(*entries):
        edges = np.cumsum([0, *map(len, entries)])
        return ours.decode(np.frombuffer(b"".join(entries), np.uint8), edges, size)

    assert list(map(bytes, decode(right, bytes(theirs.encode(values[:size]))))) == 2 * [values[:size]]
    assert decode() == []
    for entry in (short, long, b"", right[:-3], bytes(len(right))):
        for entries in ([right, entry], [entry]):
            with pytest.raises(Undecodable) as caught:
                decode(*entries)
            assert caught.value.index == len(entries) - 1


@pytest.mark.parametrize("codec", ["'zstd'", "'lz4'", "{'id': 'blosc', 'cname': 'zstd'}", "{'id': 'gzip'}"])
def test_other_copies_of_the_c_libraries_do_no_harm(path, codec):
    libraries = list(filter(None, map(ctypes.util.find_library, ("zstd", "lz4", "z"))))
    if not any("zstd" in name for name in libraries):
        pytest.skip("the system has no libzstd")
    program = f"""
import ctypes, numpy as np
for name in {libraries}:
    ctypes.CDLL(name, ctypes.RTLD_GLOBAL)
import mmreplay as mr
task = mr.open({str(path)!r}).task("a", fields={{"x": mr.Field(7000, "uint8", codec={codec})}})
task.extend(x=(x := np.random.default_rng(0).integers(0, 4, (200, 7000), np.uint8)))
batch = task.sample(256)
assert (batch["x"] == x[batch["ids"]]).all()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_blosc_leaves_the_start_method_open(path):
    program = f"""
import multiprocessing, mmreplay as mr
task = mr.open({str(path)!r}).task("a", fields={{"x": mr.Field(99, "int8", codec="lz4")}})
task.add(x=range(99))
task.sample(1)
multiprocessing.set_start_method("spawn")
"""
    subprocess.run([sys.executable, "-c", program], check=True)
