import numpy as np
import pytest

import mmreplay as mr
from mmreplay import errors
from tests.api.conformance import COUNT, Sinks, Sources, assert_whole, steps
from tests.helpers import assert_frequencies, extra


def filled(task, first=0, last=COUNT):
    task.extend(steps(first, last))
    task.prioritize(1)
    return task


class TestTask(Sources):
    @pytest.fixture(params=[{}, {"codec": "zstd"}, {"dedupe": True, "stack": 3}], ids=str)
    def source(self, request, buffer):
        obs = {"x": mr.Field((), "int64"), "wide": mr.Field(3, "float64", **request.param)}
        fields = {"obs": obs, "rewards": mr.Field((), "float64"), "terminals": mr.Field((), "bool")}
        return filled(buffer.task("a", fields=fields))


class TestBuffer(Sources):
    @pytest.fixture
    def source(self, buffer):
        filled(buffer.task("a"), 0, 14), filled(buffer.task("b"), 14)
        return buffer


def with_others(task):
    """`steps()` in its middle, between episodes that must never be drawn."""
    for part in (steps(70, 84), steps(), steps(140, 147)):
        task.extend(part)
    task.prioritize(1)
    return task


class TestSelection(Sources):
    @pytest.fixture(params=["where", "episodes", "discards", "both"])
    def source(self, request, buffer):
        task, wanted = with_others(buffer.task("a")), np.arange(14, 14 + COUNT)
        if request.param == "discards":
            task.discard([0, 7, 60])
            return task
        if request.param == "both":
            return task.select(episodes=is_before_the_last).select(wanted[0] + np.arange(45))
        return task.select(is_small) if request.param == "where" else task.select(episodes=wanted)


def is_small(columns):
    return columns["obs"]["x"] < COUNT


def is_before_the_last(episodes):
    return episodes["first_ids"] < episodes["first_ids"].max()


class TestBufferWithDiscards(Sources):
    @pytest.fixture
    def source(self, buffer):
        filled(buffer.task("a"), 0, 14)
        filled(buffer.task("b"), 14, 49).discard(30)
        filled(buffer.task("c"), 70, 77).discard(0)
        return buffer


class TestMix(Sources):
    @pytest.fixture
    def source(self, buffer, tmp_path):
        with mr.open(tmp_path / "other") as other:
            second = filled(other.task("a"), 21, 49).select(is_small)
            yield mr.Mix({filled(buffer.task("a"), 0, 21): 1, buffer.task("unused"): 0, second: 1})

    def test_draws_are_uniform_and_whole(self, source):
        """Its sources have ids of their own."""
        assert_whole(batch := source.sample(4000))
        assert_frequencies(batch["obs"]["x"], dict.fromkeys(range(COUNT), 1))
        assert (batch["sources"] == np.repeat([0, 2], 2000)).all() and "task_ids" not in batch
        assert (batch["ids"] == batch["obs"]["x"] % 21).all()

    def test_a_shuffled_pass_has_each_step_once(self, source):
        pick = mr.Shuffled()
        assert sorted(np.concatenate([source.sample(6, pick=pick)["obs"]["x"] for _ in range(7)])) == list(
            range(COUNT)
        )

    def test_a_dataset_takes_it(self, source):
        extra("torch")
        from mmreplay.integrations.torch import ReplayDataset

        batches = ReplayDataset(source, (3, 2), pick=mr.Shuffled(), length=7)
        assert sorted(x for batch in batches for x in batch["obs"]["x"].ravel().tolist()) == list(
            range(COUNT)
        )


class TestSink(Sinks):
    @pytest.fixture
    def sink(self, buffer):
        return buffer.task("a")


def test_bridges_refuse_what_is_neither(buffer):
    gymnasium, _ = extra("gymnasium"), extra("torch")
    from mmreplay.integrations.gymnasium import Record
    from mmreplay.integrations.torch import ReplayDataset

    with pytest.raises(errors.ArgumentTypeError, match="task must be a task"):
        Record(gymnasium.make("CartPole-v1"), buffer)
    with pytest.raises(errors.ArgumentTypeError, match="source must be a task or a buffer"):
        ReplayDataset([1, 2], 1)
