import pytest

import mmreplay as mr
from mmreplay import errors
from tests.helpers import extra
from tests.sources.conformance import COUNT, Sinks, Sources, steps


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
