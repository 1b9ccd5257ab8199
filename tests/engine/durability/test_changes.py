"""Mutable fields, adding and dropping fields, and statistics."""

import os
import random
import time

import numpy as np
import pytest
import zarr

import mmreplay as mr
from mmreplay import errors
from tests.helpers import (
    assert_holds,
    assert_numbered,
    assert_same,
    contents,
    flip,
    numbered,
    one,
    run_and_die,
    start,
)

STATE = {"h": mr.Field(2, "float32", default=0, mutable=True)}


@pytest.fixture
def task(buffer, tiny_chunks):
    task = buffer.task("a", capacity=20)
    task.extend(numbered(0, 30))
    return task


def test_updates_are_shared_outlast_a_kill_and_break_no_checksum(task, buffer, path):
    task.add_field("state", STATE)
    ids = [[3, -1], [12, 29]]
    run_and_die(path, lambda other: other["a"].update(ids, state={"h": np.arange(8).reshape(2, 2, 2)}))
    assert task.read([10, 12, 29])["state"]["h"].tolist() == [[0, 0], [4, 5], [6, 7]]
    assert buffer.verify() == []
    buffer.flush()
    assert zarr.open_group(path, mode="r")["a/state/h"][12].tolist() == [4, 5]


@pytest.mark.parametrize(
    ("ids", "values", "message"),
    [
        ([12], {"rewards": [1]}, "rewards of task 'a' is not mutable"),
        ([12], {"state": [[1, 1]]}, "state of task 'a' is a group"),
        ([12], {"state": {"h": [[1, 1]]}, "nothing": [1]}, "no field nothing"),
        ([12, 13], {"state": {"h": [[1, 1]]}}, "leading axes"),
        ([12, 30], {"state": {"h": [[1, 1], [1, 1]]}}, "step 30 does not exist"),
        ([-2], {"state": {"h": [[1, 1]]}}, "step -2 does not exist"),
    ],
)
def test_a_bad_update_changes_nothing(task, ids, values, message):
    task.add_field("state", STATE)
    with pytest.raises(mr.Error, match=message):
        task.update(ids, **values)
    assert not task.read()["state"]["h"].any()


def test_an_added_field_reaches_other_handles_and_has_checksums(task, buffer, path):
    with mr.open(path) as other, mr.open(path, "r") as reader:
        other["a"].add(one(30))
        reader["a"].sample(1)
        task.add_field(("info", "double"), mr.Field((), "int16"), 2 * np.arange(11, 31))
        with pytest.raises(errors.ArgumentError, match=r"info\['double'\] is missing"):
            other["a"].add(one(31))
        other["a"].add(one(31), info={"double": 62})
        task.add_field(("info", "more"), mr.Field((), "int8", default=3))
        batch = reader["a"].sample(100)
        assert (batch["info"]["double"] == 2 * batch["ids"]).all() and (batch["info"]["more"] == 3).all()
        # The change cuts nobody's episode.
        assert reader["a"].read(30, view=mr.Sequence(2))["ids"].tolist() == [30, 31]
    assert buffer.verify() == []
    flip(path / "a/info/double/c.1", 2 * 5)
    assert [damage.steps for damage in buffer.verify()] == [range(13, 14)]


def test_a_dropped_field_is_gone_and_the_rest_still_checked(task, buffer, path):
    with mr.open(path, "r") as reader:
        reader["a"].sample(1)
        task.drop_field("obs")
        assert not (path / "a/obs").exists() and "obs" not in reader["a"].sample(1)
        task.add_field("obs", mr.Field((), "int8", default=1))
        task.add(actions=30, rewards=30)
        assert reader["a"].read()["obs"].tolist() == [1] * 20
    assert buffer.verify() == []
    flip(path / "a/actions/c.6", 0)
    assert [damage.steps for damage in buffer.verify()] == [range(12, 13)]


def test_changes_of_an_empty_task(task, buffer):
    task.clear()
    for each in (task, buffer.task("undefined")):
        each.add_field("x", mr.Field(3, "int8"))
        each.prioritize()
    task.drop_field("obs")
    task.add(actions=1, rewards=1, x=[1, 2, 3])
    assert task.sample(1, pick=mr.Prioritized())["x"].tolist() == [[1, 2, 3]]
    assert buffer["undefined"].fields == {"x": mr.Field(3, "int8")} and buffer.verify() == []


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda task: task.add_field("obs", mr.Field((), int, default=0)), "has obs already"),
        (lambda task: task.add_field(("obs", "x"), mr.Field((), int, default=0)), "has obs already"),
        (lambda task: task.add_field("x", mr.Field((), int)), "needs a default, or values"),
        (lambda task: task.add_field("x", mr.Field((), int), [1, 2]), r"leading axes \(20,\)"),
        (lambda task: task.add_field("x", mr.Field((), int), [0.5] * 20), "cannot hold"),
        (lambda task: task.add_field("x", "float32"), "must be a Field"),
        (lambda task: task.add_field("ids", mr.Field((), int, default=0)), "reserved"),
        (lambda task: task.add_field("terminals", mr.Field((), bool), [True] * 20), "cannot move the ends"),
        (lambda task: task.add_field("terminals", mr.Field((), bool, mutable=True)), "cannot be mutable"),
        (lambda task: task.drop_field("x"), "no field x"),
        (lambda task: task.drop_field(()), "named by text"),
    ],
)
def test_a_refused_change_changes_nothing(task, buffer, path, call, message):
    buffer.flush()
    before = contents(path)
    with pytest.raises(errors.ArgumentError, match=message):
        call(task)
    assert contents(path) == before
    task.add(one(30))


@pytest.mark.slow
def test_kills_during_changes_under_a_reader(path):
    def main():
        task = mr.open(path)["a"]
        while True:
            if "twice" in task.fields:
                task.drop_field("twice")
            task.extend(numbered(task.stop, task.stop + 500))
            task.add_field("twice", mr.Field((), int), 2 * np.arange(task.start, task.stop))

    def check(batch):
        assert_numbered(batch)
        if "twice" in batch:
            assert (batch["twice"] == 2 * batch["ids"]).all()
            seen.append(1)

    with mr.open(path) as buffer:
        buffer.task("a", capacity=5000).extend(numbered(0, 5000))
    rng, seen = random.Random(0), []
    with mr.open(path, "r") as reader:
        for number in range(60):
            if number >= 30 and seen and reader["a"].stop > 6000:
                break
            process = start(main)
            # A slow machine gets further rounds, and longer ones.
            deadline = time.monotonic() + rng.random() * 0.15 * max(number - 29, 1)
            while time.monotonic() < deadline:
                check(reader["a"].sample(64))
            assert process.is_alive()
            process.kill()
            process.join()
            check(reader["a"].read())
            assert reader.verify() == []
    assert seen, "the reader never met the added field"
    with mr.open(path) as buffer:
        task = buffer["a"]
        assert task.stop > 6000
        task.add_field("last", mr.Field((), int, default=0))
        assert set(os.listdir(path / "a")) == {*task.fields, "_index", "zarr.json"}
        assert len(os.listdir(path / "a/_index")) == 4
        assert_holds(task, task.stop - 5000, task.stop)


def test_stats(buffer):
    rng = np.random.default_rng(0)
    steps = {
        "obs": {
            "far": 1e9 + rng.standard_normal((300_000, 8)),
            "image": rng.integers(0, 256, (300_000, 2, 2), "u1"),
        }
    }
    task = buffer.task("a", capacity=250_000)
    with pytest.raises(errors.EmptyError):
        task.stats("obs")
    task.extend(steps, terminals=np.arange(300_000) % 4 == 0)
    for name, found in task.stats("obs").items():
        rows = steps["obs"][name][50_000:]
        assert (found["min"] == rows.min(axis=0)).all() and (found["max"] == rows.max(axis=0)).all()
        np.testing.assert_allclose(found["mean"], rows.mean(axis=0), rtol=1e-12)
        np.testing.assert_allclose(found["std"], rows.std(axis=0), rtol=1e-6)
    assert task.stats(("obs", "image"))["min"].dtype == np.uint8
    assert task.stats("terminals")["mean"] == 0.25
    with pytest.raises(errors.ArgumentError, match="no field"):
        task.stats("actions")


def test_values_for_a_window_that_has_moved_on_are_refused(task):
    batch = task.read()
    task.add(one(30))
    with pytest.raises(errors.ArgumentError, match="begin at step 10, but task 'a' now begins at step 11"):
        task.add_field("again", mr.Field((), int), batch["actions"], start=batch["ids"][0])


OPTIONS = [{}, {"codec": "lz4"}, {"dedupe": True}, {"dedupe": True, "stack": 2, "codec": "zstd"}]


@pytest.mark.parametrize("first", ["obs", "next_obs"])
@pytest.mark.parametrize("earlier", OPTIONS, ids=str)
@pytest.mark.parametrize("later", OPTIONS, ids=str)
@pytest.mark.slow
def test_a_task_accepts_its_own_fields_and_is_repaired_with_them(
    buffer, path, tmp_path, first, earlier, later
):
    task = buffer.task("a", fields={first: mr.Field(4, "uint8", **earlier)})
    task.extend({first: (rows := np.arange(4, 16).reshape(3, 4))})
    second, field = {"obs": "next_obs", "next_obs": "obs"}[first], mr.Field(4, "uint8", **later)
    try:
        task.add_field(second, field, rows + (4 if second == "next_obs" else -4))
    except errors.ArgumentError as error:
        assert "must not differ in codec" in str(error) and list(task.fields) == [first]
    assert buffer.task("a", fields=task.fields) is task
    assert buffer.task("b", fields=task.fields) is buffer.task("b", fields=task.fields)
    with pytest.raises(errors.ArgumentError, match="exists and differs"):
        buffer.task("a", fields=task.fields | {first: mr.Field(5, "uint8")})
    buffer.flush()
    assert mr.repair(path, tmp_path / "repaired") == []
    with mr.open(tmp_path / "repaired") as repaired:
        assert_same(repaired.task("a", fields=task.fields).read(), task.read())


@pytest.mark.parametrize(
    ("name", "value", "advice"),
    [
        ("prompt", "b", "is text, and such values cannot be updated"),
        ("tokens", [1], "is ragged, and such values cannot be updated"),
        ("terminals", True, "their ends cannot move"),
        ("packed", [1, 1], "mutable=True and no codec or dedupe"),
    ],
)
def test_the_advice_for_a_refused_update_can_be_followed(buffer, name, value, advice):
    fields = {
        "prompt": mr.Field((), str),
        "tokens": mr.Field((None,), "int64"),
        "terminals": mr.Field((), "bool"),
        "packed": mr.Field(2, "int64", codec="zstd"),
    }
    task = buffer.task("a", fields=fields)
    task.add(prompt="a", tokens=[0], terminals=False, packed=[0, 0])
    with pytest.raises(errors.ArgumentError, match=advice) as refusal:
        task.update([0], {name: [value]})
    assert ("mutable=True" in str(refusal.value)) == (name == "packed")
