"""Numbers that a dtype would destroy, and the dtypes and containers of other libraries."""

import numpy as np
import pytest

import mmreplay as mr
from mmreplay.errors import ArgumentError
from tests.helpers import extra

NOW = 1_800_000_000.0  # float32 happens to hold this one, but not the next 127 seconds.


def test_time_stamps_stay_apart(buffer):
    task, stamps = buffer.task("a"), [NOW + tick / 30 for tick in range(90)]
    for stamp in stamps:
        task.add(time=stamp, pair=[0.5, -stamp], rewards=2**24 + 1, small=0.1, gaps=[np.inf, np.nan])
    assert task.read()["time"].tolist() == stamps
    dtypes = {name: field.dtype.itemsize for name, field in task.fields.items()}
    assert dtypes == {"time": 8, "pair": 8, "rewards": 8, "small": 4, "gaps": 4}


@pytest.mark.parametrize(
    ("dtype", "value", "wider"),
    [
        ("float32", NOW + 7, "float64"),
        ("float32", np.array(NOW + 7), "float64"),
        ("float32", np.float64(NOW + 7), "float64"),
        ("float32", [NOW + 7], "float64"),
        ("float32", 2**24 + 1, "int64"),
        ("float32", np.array(2**24 + 1, np.int32), "int64"),
        ("float16", 4097.5, "float64"),
        ("float64", 2**60 + 1, "int64"),
        ("float64", np.array(2**60 + 1), "int64"),
        ("float64", np.array(2**64 - 1500, np.uint64), "int64"),
        ("complex64", NOW + 7j + 7, "complex128"),
    ],
    ids=repr,
)
def test_a_later_value_that_loses_whole_units_is_refused(buffer, dtype, value, wider):
    task = buffer.task("a", fields={"time": mr.Field((), dtype)})
    for harmless in (0.1, 2048, np.inf, np.nan):
        task.add(time=harmless)
    for write in (lambda: task.add(time=value), lambda: task.extend(time=[value] * 2)):
        with pytest.raises(ArgumentError, match=f"time is {dtype}.*Declare the field as {wider}"):
            write()
    assert len(task) == 4


@pytest.mark.parametrize(
    ("name", "start"), [("t", 604800.0), ("t", 0.0), ("wall_time", 3.0), ("x", 604800.0)]
)
def test_a_clock_keeps_its_ticks(buffer, name, start):
    task, ticks = buffer.task("a"), [start, *(604800.0 + i / 30 for i in range(1, 30))]
    for tick in ticks:
        task.add({name: tick})
    assert task.read()[name].tolist() == ticks


def test_updates_and_added_fields_are_not_rounded_either(buffer):
    task = buffer.task("a", fields={"x": mr.Field((), "float32", mutable=True)})
    task.add(x=0)
    with pytest.raises(ArgumentError, match="x is float32"):
        task.update([0], x=[NOW + 7])
    with pytest.raises(ArgumentError, match="y is float32"):
        task.add_field("y", mr.Field((), "float32"), [NOW + 7])


def test_a_dtype_of_torch_declares_a_field():
    assert mr.Field(2, extra("torch").float32) == mr.Field(2, "float32")


def test_large_integer_rewards_are_imported_exactly(path, tmp_path):
    from mmreplay.formats import import_data

    np.savez(tmp_path / "a.npz", obs=[1, 2], actions=[1, 1], rewards=[1, 2**24 + 1], terminals=[0, 1])
    import_data(tmp_path / "a.npz", path)
    with mr.open(path) as buffer:
        assert buffer["a"].read()["rewards"].tolist() == [1, 2**24 + 1]


@pytest.mark.parametrize("library", ["torch", "ml_dtypes"])
@pytest.mark.parametrize("name", ["bfloat16", "float8_e5m2"])
def test_the_narrow_floats_of_other_libraries(buffer, library, name):
    module, numbers = extra(library), [0.5, -3.0]
    dtype = getattr(module, name)
    value = module.tensor(numbers).to(dtype) if library == "torch" else np.array(numbers, dtype)
    for task in (buffer.task("inferred"), buffer.task("declared", fields={"x": mr.Field(2, "float16")})):
        task.add(x=value)
        task.extend(x=[value, value])
        assert task.read()["x"].tolist() == [numbers] * 3
    assert buffer["inferred"].fields["x"].dtype == np.float32


def test_a_tensordict_with_nested_keys(buffer):
    torch, tensordict = extra("torch"), extra("tensordict")
    steps = tensordict.TensorDict({"obs": {"arm": {"joints": torch.ones(4, 3)}}, "x": torch.arange(4)}, [4])
    task = buffer.task("a")
    task.extend(steps)
    task.add(steps[0])
    task.writer(2).extend(steps.reshape(2, 2))
    task.extend(steps[:0])
    assert task.read()["x"].tolist() == [0, 1, 2, 3, 0, 0, 1, 2, 3]
    assert task.read()["obs"]["arm"]["joints"].shape == (9, 3)
