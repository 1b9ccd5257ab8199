"""What is accepted as a value, and how it comes back."""

import collections
import types

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import mmreplay as mr
from mmreplay import errors
from mmreplay._schema.conversion import conform_value
from tests.helpers import assert_same, contents

DTYPES = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16"]


def test_dtypes_and_nesting_survive_reopening(path):
    rng = np.random.default_rng(0)
    steps = {
        "obs": {
            "arm": {
                "q": rng.random((5, 7), np.float32),
                "image": rng.integers(0, 256, (5, 8, 8, 3), np.uint8),
            }
        },
        "all": {name: (rng.random((5, 2)) * 100).astype(name) for name in DTYPES},
    }
    with mr.open(path) as buffer:
        buffer.task("a").extend(steps)
    with mr.open(path, "r") as buffer:
        assert_same(buffer["a"].read(), {**steps, "ids": np.arange(5)})
        assert_same(buffer["a"].read(range(5)), {**steps, "ids": np.arange(5)})
        assert buffer["a"].fields["obs"]["arm"]["image"] == mr.Field((8, 8, 3), np.uint8)


def test_inference(buffer):
    task = buffer.task("a")
    task.add(
        a=1.5,
        b=np.float64(1.5),
        c=[1, 2.5],
        d=3,
        e=True,
        f=np.ones(2, ">i2"),
        g=[np.ones(2)],
        h=1j,
        rewards=0,
    )
    assert {name: (field.shape, field.dtype.str) for name, field in task.fields.items()} == {
        "a": ((), "<f4"),
        "b": ((), "<f8"),
        "c": ((2,), "<f4"),
        "d": ((), "<i8"),
        "e": ((), "|b1"),
        "f": ((2,), "<i2"),
        "g": ((1, 2), "<f8"),
        "h": ((), "<c8"),
        "rewards": ((), "<f4"),
    }
    assert task.read(0)["f"].tolist() == [1, 1]


class Tensor:
    def __array__(self, dtype=None, copy=None):
        return np.array([1.0, 2.0, 3.0])


@pytest.mark.parametrize(
    "value",
    [
        [1, 2, 3],
        (1.0, 2.0, 3.0),
        range(1, 4),
        Tensor(),
        np.array([[1], [2], [3]], np.int8),
        np.array([[1.0, 2.0, 3.0]]),
        np.array([1, 0, 2, 0, 3, 0], np.float32)[::2],
        np.array([3, 2, 1], np.float32)[::-1],
        np.array([1, 2, 3], ">f4"),
        np.array([1, 2, 3], complex),
        np.frombuffer(b"\0" + np.array([1, 2, 3], np.float32).tobytes(), np.float32, offset=1),
    ],
)
def test_values_in_other_forms(buffer, value):
    task = buffer.task("a", fields={"obs": mr.Field(3, "float32")})
    task.add(obs=value)
    task.extend(obs=[value, value])
    assert_same(task.read()["obs"], np.array([[1, 2, 3]] * 3, np.float32))


def test_any_mapping_is_a_step(buffer):
    task = buffer.task("a")
    for _ in range(2):
        task.add(types.MappingProxyType({"obs": collections.OrderedDict(b=1, a=2)}), rewards=1)
    assert task.read()["obs"]["a"].tolist() == [2, 2]


def test_what_was_passed_at_the_time_is_stored(buffer):
    task = buffer.task("a")
    obs = np.arange(12.0).reshape(3, 4)
    for _ in range(2):
        task.add(obs=obs.T)
        obs += 100
    assert task.read()["obs"][:, 1, 0].tolist() == [1, 101]


def test_defaults(path):
    fields = {
        "x": mr.Field((), "int32"),
        "weight": mr.Field(2, "float32", default=float("nan")),
        "info": {"goal": mr.Field(2, "int8", default=[1, 2])},
    }
    with mr.open(path) as buffer:
        buffer.task("a", fields=fields).add(x=0)
    with mr.open(path) as buffer:
        task = buffer.task("a", fields=fields)
        task.extend(x=[1, 2])
        task.add(x=3, weight=[1, 1], info={"goal": [5, 6]})
        task.add(x=4, info={"goal": np.array([7, 8], np.int8)})
        batch = task.read()
    assert np.isnan(batch["weight"]).all(axis=1).tolist() == [True, True, True, False, True]
    assert batch["info"]["goal"].tolist() == [[1, 2]] * 3 + [[5, 6], [7, 8]]


GOOD = {"obs": np.zeros((2, 3), np.float32), "actions": 1, "info": {"flag": False}}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"obs": np.zeros((3, 2), np.float32)}, r"obs has shape \(3, 2\), but task 'a' stores \(2, 3\)"),
        ({"obs": np.zeros(6, np.float32)}, "has shape"),
        ({"obs": 0.0}, "has shape"),
        ({"obs": np.zeros((1, 3))}, "has shape"),
        ({"obs": np.full((2, 3), 1e300)}, "float32 cannot hold"),
        ({"obs": np.full((2, 3), 1j)}, "cannot hold"),
        ({"obs": [[1, 2, 3], [4]]}, "cannot be read as an array"),
        ({"obs": np.ma.masked_all((2, 3))}, "masked"),
        ({"obs": {"q": 1}}, r"no field obs\['q'\]"),
        ({"actions": 0.5}, "actions holds 0.5, which uint8 cannot hold"),
        ({"actions": 256}, "cannot hold"),
        ({"actions": -1}, "cannot hold"),
        ({"actions": np.int64(300)}, "cannot hold"),
        ({"actions": float("nan")}, "cannot hold"),
        ({"actions": 2**80}, "must be numbers"),
        ({"actions": "1"}, "must be numbers"),
        ({"actions": None}, "must be numbers"),
        ({"actions": np.datetime64("2020")}, "must be numbers"),
        ({"actions": np.timedelta64(1, "s")}, "must be numbers"),
        ({"actions": ...}, "actions is missing"),
        ({"info": {"flag": 2}}, "bool cannot hold"),
        ({"info": {"flag": False, "more": 1}}, r"no field info\['more'\]"),
        ({"info": {}}, "empty mapping"),
        ({"info": False}, "no field info;"),
        ({"extra": 1}, "no field extra; its fields are obs, actions"),
        ({1: 1}, "must be text"),
    ],
)
def test_a_bad_step_is_refused_and_stores_nothing(buffer, path, change, message):
    task = buffer.task("a", capacity=10)
    task.add({**GOOD, "actions": np.uint8(1)})
    buffer.flush()
    before = contents(path)
    with pytest.raises(errors.ArgumentError, match=message):
        task.add({name: value for name, value in {**GOOD, **change}.items() if value is not ...})
    buffer.flush()
    assert contents(path) == before
    assert task.add(GOOD) == 1


@pytest.mark.parametrize(
    "call",
    [
        lambda task: task.add(),
        lambda task: task.add([1, 2]),
        lambda task: task.add({"x": 1}, x=2),
        lambda task: task.add(ids=1),
        lambda task: task.add(x=1, y=None),
        lambda task: task.add(x=1, y=2**80),
        lambda task: task.add(x=[]),
        lambda task: task.add(x=np.longdouble(1)),
        lambda task: task.add({"": 1}),
        lambda task: task.extend(),
        lambda task: task.extend(x=1),
        lambda task: task.extend(x=[1, 2], y=[1, 2, 3]),
        lambda task: task.extend(x=[1, 2], y=1),
    ],
)
def test_a_refused_first_write_fixes_no_fields(buffer, call):
    task = buffer.task("a")
    with pytest.raises(errors.ArgumentError):
        call(task)
    assert (task.fields, task.stop) == ({}, 0)


def test_a_mapping_that_holds_itself_is_refused(buffer):
    step = {}
    step["again"] = step
    for write in (buffer.task("a").add, buffer.task("a").extend):
        with pytest.raises(errors.ArgumentError):
            write(step)


def test_extend_is_all_or_nothing(buffer):
    task = buffer.task("a", fields={"x": mr.Field((), "int8"), "y": mr.Field((), "int8")})
    for y in ([1, 2, 300], np.array([1, 2], np.int8)):
        with pytest.raises(errors.ArgumentError):
            task.extend(x=np.array([1, 2, 3], np.int8), y=y)
    assert task.extend(x=[], y=[]).tolist() == []
    assert task.stop == 0


@pytest.mark.parametrize(
    "arguments",
    [(-1, "f4"), ((2, 0), "f4"), ((2.5,), "f4"), ("ab", "f4"), ((1,) * 17, "f4"), ((2**20, 2**20), "f4")]
    + [((), dtype) for dtype in (bytes, object, None, "no such", "M8[s]", "f4,f4", ("f4", 3))],
)
def test_bad_fields(arguments):
    with pytest.raises(errors.ArgumentError):
        mr.Field(*arguments)


@pytest.mark.parametrize("default", [0.5, [1, 2, 3], "x"])
def test_bad_defaults(default):
    with pytest.raises(errors.ArgumentError, match="default"):
        mr.Field(2, "int8", default=default)


def test_the_kernels_shortcuts_agree_with_the_general_conversion(buffer):
    tasks = {name: buffer.task(name, fields={"x": mr.Field((), name)}) for name in DTYPES}
    scalars = st.sampled_from(DTYPES).flatmap(lambda name: hnp.from_dtype(np.dtype(name)))
    edges = st.builds(
        lambda bits, sign, by: sign * 2**bits + by, *map(st.sampled_from, ([7, 8, 31, 63], [1, -1], [0, -1]))
    )

    @settings(max_examples=500)
    @given(st.booleans() | st.integers() | edges | st.floats() | scalars | scalars.map(np.atleast_1d))
    def check(value):
        for task in tasks.values():
            try:
                expected = conform_value(("x",), value, (), task.fields["x"], "a").reshape(())
            except errors.ArgumentError:
                with pytest.raises(errors.ArgumentError):
                    task.add(x=value)
                continue
            found = task.read(task.add(x=value))["x"]
            assert_same(found, expected)
            assert found.dtype.kind in "fc" or found.item() == np.asarray(value).item()

    check()


@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "uint8", "int32", "uint64", "float16", "float32", "float64"]
)
@pytest.mark.parametrize("form", [list, tuple, np.array])
def test_whole_numbers_are_stored_exactly_or_not_without_a_word(buffer, dtype, form):
    for number, value in enumerate(
        [0, 1, 2, -1, 127, 128, 256, -129, 2049, 2**24 + 1, 2**31, 2**53 + 1, -(2**63)]
    ):
        task = buffer.task(str(number), fields={"x": mr.Field(2, dtype)})
        with np.errstate(all="ignore"):
            is_held = np.array(value).astype(dtype).item() == value
        if is_held:
            task.add(x=form([1, value]))
            assert task.read()["x"].tolist() == [[1, value]]
        else:
            with pytest.raises(errors.ArgumentError):
                task.add(x=form([1, value]))
