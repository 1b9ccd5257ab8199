import collections
import gzip
import io
import os
import pickle
import random
import struct
import subprocess
import tracemalloc

import numpy as np
import pytest

import mmreplay as mr
from mmreplay.formats import save_arrays
from mmreplay.formats._containers import pickles
from mmreplay.formats._containers.unpickling import PickledObject, unpickle
from tests.helpers import assert_same, finish, start

ARRAYS = {
    "plain": np.arange(12, dtype=np.float32).reshape(3, 4),
    "fortran": np.asfortranarray(np.arange(12).reshape(3, 4)),
    "permuted": np.arange(24).reshape(2, 3, 4).transpose(1, 2, 0),
    "strided": np.arange(10)[::3],
    "empty": np.zeros((0, 3), bool),
    "scalar": np.float16(1.5),
    "text": np.array(["a", "bc"]),
}
Step = collections.namedtuple("Step", "state action")


class Holder:
    built = 0

    def __init__(self):
        self.memory = collections.deque([Step(np.ones(2), 1)], maxlen=5)

    def __setstate__(self, state):
        Holder.built += 1


class Calls:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def loaded(content):
    return unpickle(io.BytesIO(content), "file")


@pytest.mark.parametrize("protocol", range(6))
def test_arrays_and_containers_are_rebuilt(protocol):
    ragged = np.array([np.ones(2), np.ones(3), {"a": 1}], object)
    content = {"arrays": collections.OrderedDict(ARRAYS), "ragged": ragged, "set": {3}, "holder": Holder()}
    content["big-endian"] = np.arange(3, dtype=">i4")
    found = loaded(pickle.dumps(content, protocol))
    assert_same(found["arrays"], ARRAYS)
    assert found["big-endian"].tolist() == [0, 1, 2]
    assert [np.shape(item) for item in found["ragged"]] == [(2,), (3,), ()]
    assert found["set"] == [3]
    (step,) = found["holder"].attributes["memory"]
    assert (found["holder"].kind, step.kind) == (f"{__name__}.Holder", f"{__name__}.Step")
    assert step.arguments[0].tolist() == [1, 1]
    assert Holder.built == 0


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_no_code_runs(tmp_path, protocol):
    mark = tmp_path / "mark"
    for call in (Calls(os.system, (f"touch {mark}",)), Calls(eval, (f"open({str(mark)!r}, 'w')",))):
        with pytest.raises(mr.errors.FormatError, match=r"asks to run (posix.system|builtins.eval)"):
            loaded(pickle.dumps({"rewards": call}, protocol))
    assert isinstance(loaded(pickle.dumps(Calls(np.save, (str(mark), 1)), protocol)), PickledObject)
    assert not list(tmp_path.iterdir())


def test_plain_values_of_the_system_are_no_code(tmp_path):
    found = [os.stat(tmp_path), os.statvfs(tmp_path), os.uname(), subprocess.CompletedProcess([], 0)]
    content = loaded(pickle.dumps({"rewards": np.ones(2), "found": found}))
    assert content["rewards"].tolist() == [1, 1]
    assert content["found"][0].kind == "os.stat_result"


def array_state(shape, dtype, data):
    return pickle.dumps(Calls(*np.zeros(1).__reduce__()[:2], (1, shape, dtype, False, data)))


def nested_arrays(depth):
    head = b"\x80\x02cnumpy.core.multiarray\n_reconstruct\nq\x000" + pickle.dumps(np.dtype(object), 0)[
        :-1
    ].replace(b"p0\n", b"")
    return head + b"q\xf00" + b"h\x00)R(K\x01K\x01\x85h\xf0\x89]" * depth + b"N" + b"atb" * depth + b"."


HOSTILE = {
    "pointers from bytes": (array_state((1,), np.dtype(object), b"AAAAAAAA"), "wrong number of objects"),
    "a byte for each object": (array_state((8,), np.dtype(object), b"AAAAAAAA"), "wrong number of objects"),
    "too few objects": (array_state((1000,), np.dtype(object), [1]), "wrong number of objects"),
    "too few bytes": (array_state((2**40,), np.dtype("f4"), b"1234"), "wrong number of bytes"),
    # Python words the reason for these three.
    "huge bytes": (b"\x80\x05\x96" + (2**45).to_bytes(8, "little") + b"x", ""),
    "cut": (pickle.dumps(ARRAYS)[:200], ""),
    "empty": (b"", ""),
    "nested arrays": (nested_arrays(100_000), "nested too deep"),
}


@pytest.mark.parametrize("name", HOSTILE)
def test_hostile_files_get_an_error(tmp_path, name):
    content, reason = HOSTILE[name]
    (file := tmp_path / "data.pkl").write_bytes(content)
    with pytest.raises(mr.errors.FormatError, match=rf"data.pkl cannot be read.*{reason}") as caught:
        pickles.load(file)
    assert ("nested too deep" in str(caught.value)) == (name == "nested arrays")


@pytest.mark.slow
def test_what_would_crash_the_c_unpickler():
    def main():
        assert len(loaded(b"})" + b"\x85" * 1_000_000 + b"Ns.")) == 1  # A deep tuple as a key.
        assert loaded(b"Nr\xff\xff\xff\x7f.") is None  # A far memo entry.

    finish(start(main))


def test_altered_pickles_never_crash(tmp_path):
    def main():
        rng, file, refused = random.Random(0), tmp_path / "data.pkl", 0
        for _ in range(1500):
            content = bytearray(pickle.dumps([ARRAYS, Holder(), np.array([None, 1])], rng.randrange(2, 6)))
            for _ in range(rng.randint(1, 3)):
                content[rng.randrange(len(content))] = rng.randrange(256)
            file.write_bytes(content)
            try:
                pickles.load(file)
            except mr.errors.FormatError:
                refused += 1
        assert 500 < refused < 1500

    finish(start(main))


@pytest.mark.parametrize("name", ["data.npy", "data.pkl.gz", "data"])
def test_what_is_saved_is_read_by_us_and_by_the_usual_tools(tmp_path, name):
    save_arrays(ARRAYS, file := tmp_path / name, format="npy" if name.endswith(".npy") else "pickle")
    assert_same(pickles.load(file), ARRAYS)
    theirs = np.load(file, allow_pickle=True).item() if name.endswith("npy") else None
    assert_same(theirs or pickle.loads(gzip.decompress(file.read_bytes())), ARRAYS)
    assert os.listdir(tmp_path) == [name]


@pytest.mark.parametrize(
    "content",
    [
        b"\x80\x04B" + struct.pack("<I", 1 << 31),
        b"\x80\x04\x8e" + struct.pack("<Q", 1 << 31),
        b"\x80\x05\x96" + struct.pack("<Q", 1 << 31),
        b"\x80\x04\x95" + struct.pack("<Q", 1 << 31),
        b"\x93NUMPY\x02\x00" + struct.pack("<I", 1 << 31),
        b"\x93NUMPY\x01\x00\x40\x00"
        + b"{'descr':'u1','fortran_order':False,'shape':(2147483648,)}".ljust(64),
    ],
    ids=["bytes", "long bytes", "bytearray", "frame", "npy header", "npy"],
)
def test_a_size_that_the_file_only_claims_takes_no_memory(tmp_path, content):
    (file := tmp_path / "steps.pkl").write_bytes(content + b"few")
    tracemalloc.start()
    try:
        with pytest.raises(mr.errors.FormatError, match="cut short"):
            pickles.load(file)
        assert tracemalloc.get_traced_memory()[1] < 100 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("save", [np.save, lambda file, array: pickle.dump(array, file)])
def test_an_array_of_several_pieces_is_whole(tmp_path, save):
    with open(path := tmp_path / "steps", "wb") as file:
        save(file, array := np.arange(5_000_001))
    assert np.array_equal(pickles.load(path), array)
