import subprocess
import sys

import numcodecs
import numpy as np
import pytest

from mmreplay._base import compression
from mmreplay._base.codecs import Codec


@pytest.mark.parametrize("directly", [True, False])
@pytest.mark.parametrize("codec", ["zstd", "lz4", numcodecs.GZip(), numcodecs.Blosc("zstd", shuffle=2)])
@pytest.mark.parametrize("size", [8, 300, 70_000])
def test_only_an_entry_that_fills_its_row_is_decoded(monkeypatch, directly, codec, size):
    if not directly:
        monkeypatch.setattr(compression, "_zstd_functions", tuple)
        monkeypatch.setattr(compression, "_blosc_functions", tuple)
    config, values = Codec.of(codec).config, np.arange(size + 4).astype(np.uint8).tobytes()
    short, right, long = (compression.encode(config, values[:n], np.dtype("i4")) for n in (4, size, size + 4))
    assert bytes(numcodecs.get_codec(config).decode(right)) == values[:size]

    def decode(entry):
        edges = np.array([0, len(right), len(right) + len(entry)])
        return compression.decode(config, np.frombuffer(right + entry, np.uint8), edges, out)

    out = np.zeros((2, size), np.uint8)
    assert decode(right) == -1 and out.tobytes() == 2 * values[:size]
    assert [decode(entry) for entry in (short, long, b"", right[:-3])] == [1] * 4


def test_blosc_leaves_the_start_method_open(path):
    program = f"""
import multiprocessing, mmreplay as mr
task = mr.open({str(path)!r}).task("a", fields={{"x": mr.Field(99, "int8", codec="lz4")}})
task.add(x=range(99))
task.sample(1)
multiprocessing.set_start_method("spawn")
"""
    subprocess.run([sys.executable, "-c", program], check=True)
