"""`load` and `mmreplay inspect` give any file's tree."""

import collections
import gc
import os
import pickle
import types

import numpy as np
import pytest

import mmreplay as mr
from mmreplay.errors import FormatError, NotFoundError
from mmreplay.formats import load
from tests.formats.advice import run_line
from tests.formats.data import steps, without
from tests.formats.test_flat import write
from tests.formats.test_unpickling import Calls
from tests.helpers import assert_same, extra

Step = collections.namedtuple("Step", "state action")


def shown(source, options=""):
    return [" ".join(line.split()) for line in run_line(f"mmreplay inspect {source} {options}").splitlines()]


@pytest.mark.parametrize("kind", ["h5", "npz", "npy", "folder", "zarr", "parquet", "pkl", "gz"])
def test_a_tree_goes_into_a_task(tmp_path, buffer, kind):
    tree = load(write(tmp_path / f"a.{kind}", steps()))
    buffer.task("a").extend(tree)
    assert_same(without(buffer["a"].read(), "ids"), steps())
    for index in (3, -1, slice(2, 5), slice(None, None, 2), (slice(1, 4), 1), (2, 0), [4, 1]):
        np.testing.assert_array_equal(tree["obs"][index], steps()["obs"][index], strict=True)
    assert (len(tree["obs"]), tree["obs"].shape, len(list(tree["obs"]))) == (9, (9, 2), 9)
    assert "obs (9, 2) float32 [[1, 1.5], [2, 2.5], [3, 3.5], ...]" in shown(tmp_path / f"a.{kind}")


def test_an_array_larger_than_memory_is_not_read(tmp_path):
    with extra("h5py").File(file := tmp_path / "a.h5", "w") as opened:
        opened.create_dataset("x", (1 << 40, 8), "f4", chunks=(16, 8), fillvalue=2)
        opened.attrs["cursor"] = 7
    assert load(file)["x"][1 << 39].tolist() == [2] * 8 and load(file).attrs == {"cursor": 7}
    assert shown(file)[1] == "cursor attribute 7"


def test_files_stay_open_for_as_long_as_their_arrays(tmp_path, monkeypatch):
    extra("duckdb")
    (folder := tmp_path / "runs").mkdir(), (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    for number in range(6):
        (folder / f"{number}.csv").write_text(f"x,y\n{number},1\n")
    arrays = [table["x"] for table in load(folder).values()]
    gc.collect()
    assert [array[0] for array in arrays] == [*range(6)] and os.listdir(scratch)
    del arrays
    gc.collect()
    assert not os.listdir(scratch)


def test_a_tables_odd_cells_come_as_they_are(tmp_path):
    rows = {"tokens": [[1], [2, 3]], "gap": [1.5, None], "words": [["a"], []], "text": ["x", "y"]}
    extra("pyarrow.parquet").write_table(extra("pyarrow").table(rows), file := tmp_path / "a.parquet")
    assert {name: column[:].tolist() for name, column in load(file).items()} == rows


def test_pickled_objects_become_plain_and_nothing_runs(tmp_path):
    agent = types.SimpleNamespace(memory=collections.deque(Step(np.ones(2), n) for n in range(9)), ptr=4)
    agent.me = agent
    (file := tmp_path / "a.pkl").write_bytes(pickle.dumps(agent))
    assert [action for _, action in load(file)["memory"]] == [*range(9)]
    assert {"memory list of 9", "memory/*/1 int 0, 1, 2", "ptr int 4"} <= set(shown(file))
    file.write_bytes(pickle.dumps({"a": Calls(os.system, (f"touch {tmp_path}/ran",))}))
    with pytest.raises(FormatError, match="asks to run"):
        load(file)
    assert not (tmp_path / "ran").exists()
    with pytest.raises(NotFoundError):
        load(tmp_path / "absent")


def test_numbered_siblings_are_shown_once_and_names_are_escaped(tmp_path):
    np.savez(file := tmp_path / "a.npz", **{f"ep_{n}": np.ones(n + 1) for n in range(50)} | {"a\x1b[2J": 1})
    assert shown(file)[2:] == ["ep_* 49 more up to ep_49", "a\\x1b[2J int64 1"]
    assert len(shown(file, "--all")) == 52


def test_a_buffer_is_no_source(buffer):
    with pytest.raises(mr.Error, match="is an mmreplay buffer"):
        load(buffer.path)
