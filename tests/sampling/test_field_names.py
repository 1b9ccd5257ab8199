"""A field can be named as `mmreplay info` and the messages print it."""

import numpy as np
import pytest

import mmreplay as mr
from mmreplay import errors


@pytest.fixture
def task(buffer):
    steps = np.arange(4)
    (task := buffer.task("a")).extend(obs={"top": steps, "arm": {"x": -steps, "y": 2 * steps}}, actions=steps)
    return task


@pytest.mark.parametrize("name", ["obs/top", "obs['top']", ("obs", "top")])
def test_a_printed_name_is_taken(task, name):
    batch = task.sample(5, fields=[name])
    assert list(batch["obs"]) == ["top"] and (batch["obs"]["top"] == batch["ids"]).all()
    assert task.stats(name)["mean"] == 1.5
    batch = task.read([1], view=mr.Offsets({name: [-1, 0]}))
    assert (batch["obs"]["top"].tolist(), batch["masks"]["obs"]["top"].shape) == ([[0, 1]], (1, 2))


def test_a_printed_name_of_a_group(task):
    assert list(task.read(fields="obs/arm")["obs"]["arm"]) == ["x", "y"]
    assert task.stats("obs/arm")["y"]["max"] == 6
    with pytest.raises(errors.ArgumentError, match="twice"):
        task.read([1], view=mr.Offsets({"obs": [0], "obs/top": [-1]}))
    with pytest.raises(errors.ArgumentError, match="has no field obs/tip"):
        task.stats("obs/tip")


def test_a_field_with_a_slash_in_its_name_comes_first(buffer):
    (task := buffer.task("a")).add({"obs/top": 1, "obs": {"top": 2}})
    assert (task.stats("obs/top")["max"], task.stats(("obs", "top"))["max"]) == (1, 2)
