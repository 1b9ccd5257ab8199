"""`extend_from` copies steps with their streams, episodes and labels."""

import numpy as np
import pytest

import mmreplay as mr
from mmreplay import errors
from mmreplay._engine.copies.steps import source as reading
from tests.helpers import assert_same, every_kind
from tests.sampling.test_selections import episodic


@pytest.fixture(params=[1, 7, 1000])
def blocks(request, monkeypatch):
    monkeypatch.setattr(reading, "_BLOCK_BYTES", request.param * reading._LEAST_ROW_BYTES)


@pytest.fixture
def source(buffer):
    return write_streams(buffer.task("source"))


def write_streams(task):
    """Streams that come and go, with episodes that end by a flag, by a call, or not at all."""
    rng = np.random.default_rng(0)
    for count in (3, 9, 1):
        with task.writer(count) as writer:
            for _ in range(15):
                where = rng.random(count) < 0.8
                writer.add(x=task.stop + where.cumsum() - 1, terminals=rng.random(count) < 0.15, where=where)
                writer.end_episode(rng.random(count) < 0.15)
    task.label(ids := np.arange(0, task.stop, 9), text=ids.astype(str), number=ids)
    return task


def pairs(task, cross):
    return {*map(tuple, task.read(view=mr.Sequence(2, cross_episodes=cross))["x"].tolist())}


def table(source):
    episodes = source.episodes()
    return {name: column for name, column in episodes.items() if name not in ("first_ids", "discarded")}


@pytest.mark.parametrize("choice", ["all", "discards", "episodes"])
def test_streams_episodes_and_labels_are_kept(buffer, source, blocks, choice):
    if choice == "discards":
        source.discard(np.arange(0, source.stop, 20))
    elif choice == "episodes":
        source = source.select(episodes=lambda e: e["lengths"] > 1)
    (copy := buffer.task("copy")).add(x=-1, terminals=False)
    assert copy.extend_from(source) == len(source) > 50
    assert_same(copy[1:]["x"], source.read()["x"])
    assert pairs(copy, False) == pairs(source, False) and pairs(copy, True) == pairs(source, True)
    np.testing.assert_equal(table(copy), table(source))
    copy.add(x=-2, terminals=False)
    assert (-1, -2) in pairs(copy, False) and buffer.verify() == []


def test_an_episode_is_cut_where_steps_are_left_out(buffer, source, blocks):
    (copy := buffer.task("copy")).extend_from(source.select(lambda steps: steps["x"] % 4 > 0))
    for cross in (False, True):
        assert pairs(copy, cross) == {pair for pair in pairs(source, cross) if pair[0] % 4 and pair[1] % 4}


def test_every_kind_of_field_goes_to_another_buffer(buffer, tmp_path):
    every_kind(buffer)
    with mr.open(tmp_path / "other") as other:
        for name in buffer.tasks:
            assert other.task(name).extend_from(buffer[name]) == len(buffer[name])
            assert other[name].fields == buffer[name].fields
            assert_same(other[name].read() | {"ids": 0}, buffer[name].read() | {"ids": 0})
        assert other.verify() == []


def test_refusals(buffer):
    (task := buffer.task("a")).extend(episodic(0, 10))
    (other := buffer.task("b")).add(x=1)
    for source, message in (
        (task.select([1]), "has no field obs"),
        (other.select(), "from itself"),
        (buffer, "a local task or selection"),
    ):
        with pytest.raises(errors.ArgumentError, match=message):
            other.extend_from(source)
    assert len(other) == 1
