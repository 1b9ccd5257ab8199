"""What a buffer remembers of its tasks between calls never changes a batch."""

import numpy as np
import pytest

import mmreplay as mr
from mmreplay import errors
from tests.helpers import assert_frequencies, assert_numbered, assert_same, numbered


@pytest.fixture
def other(path, buffer):
    with mr.open(path) as other:
        for number in range(12):
            other.task(f"t{number}", capacity=20).extend(numbered(0, 3 * number))
            other[f"t{number}"].prioritize(1)
        yield other


def stored(buffer):
    return {
        buffer[name].id * 1000 + id: 1
        for name in buffer
        for id in range(buffer[name].start, buffer[name].stop)
    }


@pytest.mark.parametrize("pick", [lambda: None, lambda: mr.Recent(4), mr.Shuffled, mr.Prioritized])
@pytest.mark.parametrize("fields", [None, "obs", ()], ids=str)
def test_single_steps_in_one_call_are_those_of_a_plan_for_each_task(buffer, other, pick, fields):
    other["t5"].update_priorities([3, 4], [50, 0])
    state, out = buffer.rng_state, buffer.sample(300, pick=pick(), fields=fields)
    planned = buffer.sample(300, pick=pick(), fields=fields, out=out)
    buffer.rng_state = state
    buffer.sample(300, pick=pick(), fields=fields)
    assert_same(batch := buffer.sample(300, pick=pick(), fields=fields), planned)
    assert list(batch) == list(planned) and len(set(batch["task_ids"])) == 11


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_each_call_sees_what_others_have_done(path, other, mode):
    with mr.open(path, mode, seed=0) as buffer:
        for change in (
            lambda: None,
            lambda: other["t0"].extend(numbered(0, 5)),
            lambda: other["t11"].extend(numbered(33, 60)),
            lambda: other["t3"].clear(),
            lambda: other["t4"].resize(2),
            lambda: other.drop("t7"),
            lambda: other.task("t7").extend(numbered(0, 9)),
        ):
            change()
            assert_numbered(batch := buffer.sample(20_000))
            assert_frequencies(batch["task_ids"] * 1000 + batch["ids"], stored(other))
        other["t9"].add_field("more", mr.Field((), "int8", default=0))
        with pytest.raises(errors.ArgumentError, match="more is absent in task 't0'"):
            buffer.sample(1)
        assert list(buffer.sample(1, fields="obs")) == ["obs", "ids", "task_ids"]
    with pytest.raises(errors.ClosedError):
        buffer.sample(1, fields="obs")


def test_the_list_of_tasks_is_the_same_written_in_parts_or_whole(path, buffer):
    names = ['"tasks":0', "ü\\", "a]b", "x" * 100]
    for name in names:
        buffer.task(name)
    catalog = buffer._handle.store.root.catalog()
    assert (path / "zarr.json").read_bytes() == type(catalog).decode(catalog.encode(), "").encode()
    with mr.open(path, "r") as reader:
        assert reader.tasks == names


def test_out_is_filled_as_a_new_batch_would_be(buffer):
    (task := buffer.task("a")).extend(group=numbered(0, 50), flag=np.arange(50) % 2 == 0)
    out, state = task.sample(9), buffer.rng_state
    arrays, new = [out["ids"], out["group"]["obs"]], task.sample(9)
    buffer.rng_state = state
    assert task.sample(9, out=out) is out and arrays[0] is out["ids"] and arrays[1] is out["group"]["obs"]
    assert_same(out, new)
    for wrong in (
        out | {"more": np.zeros(9)},
        out | {"empty": {}},
        out | {"flag": out["flag"].view(np.int8)},
        out | {"flag": out["flag"][:, None]},
        out | {"ids": np.zeros(18, np.int64)[::2]},
        out | {"ids": out["group"]["actions"]},
        out | {"group": out["group"]["obs"], "obs": 1, "other": 2},
    ):
        with pytest.raises(errors.ArgumentError, match=r"out|empty"):
            task.sample(9, out=wrong)
