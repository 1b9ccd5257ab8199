"""Other Zarr implementations read a buffer, with no warning (warnings are errors here)."""

from urllib.parse import unquote

import numpy as np
import pytest
import tensorstore
import zarr
from hypothesis import given
from hypothesis import strategies as st

import mmreplay as mr
from mmreplay._format.names import escape
from mmreplay._util.trees import flatten
from tests.helpers import assert_same, extra
from tests.schema.test_values import DTYPES

ODD_NAMES = [
    "../x",
    "a/b",
    "zarr.json",
    "ALE/Pong-v5",
    ".",
    "..",
    "_index",
    "_runtime",
    "__x",
    "a%2Fb",
    "c.0",
    "x.__lock",
    "c",
]
ODD_NAMES += [" a ", "a\\b", "a\0b", "ü 日本", "\udc80", ".zattrs", "/etc/passwd", "self", "step", "where"]


@pytest.fixture
def turned_over(buffer):
    rng = np.random.default_rng(0)
    task = buffer.task("walker", capacity=3000)
    for _ in range(10):
        task.extend(
            obs={"image": rng.integers(0, 256, (1111, 4, 5, 3), np.uint8), "q": rng.random((1111, 7))},
            all={np.dtype(name).name: (rng.random(1111) * 100 - 1).clip(0).astype(name) for name in DTYPES},
        )
    buffer.flush()
    expected = task.read()
    del expected["ids"]
    task.extend({name: {key: a[:5] for key, a in group.items()} for name, group in expected.items()})
    return flatten(expected)


def test_zarr_python(turned_over, path):
    root = zarr.open_group(path, mode="r", use_consolidated=False)
    group = root["walker"]
    cursor = group.attrs["cursor"]
    assert cursor == {"start": 8110, "stop": 11110}
    for keys, expected in turned_over.items():
        assert_same(group["/".join(keys)][cursor["start"] : cursor["stop"]], expected)
    assert not group["obs/image"][:1000].any()
    assert group["obs/q"].metadata.dimension_names == ("step", "obs:q_0")
    assert list(root.group_keys()) == ["walker"]
    assert len(root.members(max_depth=None)) == len(turned_over) + 7


def test_tensorstore(turned_over, path):
    for keys, expected in turned_over.items():
        spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(path.joinpath("walker", *keys))}}
        assert_same(tensorstore.open(spec, read=True).result()[8110:11110].read().result(), expected)


def test_odd_names_work_and_stay_inside(tmp_path, path):
    with mr.open(path) as buffer:
        for name in ODD_NAMES:
            buffer.task(name).add({name: {name: 1}})
        buffer.task("fields").add(**dict.fromkeys(ODD_NAMES, 2))
    assert list(tmp_path.iterdir()) == [path]
    root = zarr.open_group(path, mode="r", use_consolidated=False)
    assert {unquote(key, errors="surrogatepass") for key in root.group_keys()} == {*ODD_NAMES, "fields"}
    with mr.open(path) as buffer:
        assert buffer.tasks == [*ODD_NAMES, "fields"] and buffer.verify() == []
        for name in ODD_NAMES:
            assert buffer[name].read(0)[name][name] == root["/".join([escape(name)] * 3)][0] == 1
            assert buffer["fields"].read(0)[name] == root["fields"][escape(name)][0] == 2
            buffer.drop(name)


@given(st.text(st.characters(), min_size=1, max_size=15))
def test_the_escape_is_reversible(name):
    assert unquote(escape(name), errors="surrogatepass") == name


@pytest.mark.parametrize(
    "name", ["walker", "CartPole-v1", "next_obs", "_private", "a.b", "two words", "größe"]
)
def test_ordinary_names_stay(name):
    assert escape(name) == name


@pytest.mark.parametrize("codec", [None, "zstd"])
def test_any_byte_that_numpy_takes_for_true_is_stored_as_one(buffer, path, codec):
    mask = np.array([[0, 255, 2]], np.uint8).view(bool)
    task = buffer.task("a", fields={"mask": mr.Field(3, "bool", codec=codec)})
    task.add(mask=mask[0])
    task.extend(mask=mask)
    buffer.flush()
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(path / "a/mask")}}
    assert tensorstore.open(spec).result().read().result().view(np.uint8).tolist() == [[0, 1, 1]] * 2


def test_xarray_finds_no_two_axes_of_one_name_to_differ(buffer, path):
    xarray = extra("xarray")
    fields = {
        "obs": mr.Field(3, "float32"),
        "goal": {"obs": mr.Field(2, "float32")},
        "left": mr.Field((2, 4), "uint8", dedupe=True, stack=2),
        "right": mr.Field((3, 5), "uint8", dedupe=True, stack=3),
    }
    step = {"obs": np.ones(3), "goal": {"obs": [4, 5]}, "left": np.ones((2, 4)), "right": np.ones((3, 5))}
    buffer.task("a", fields=fields).add(step)
    buffer.flush()
    tree = xarray.open_datatree(path, engine="zarr", consolidated=False)
    assert tree["a/goal/obs"].values.tolist() == [[4, 5]]
