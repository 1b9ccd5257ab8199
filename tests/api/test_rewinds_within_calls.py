"""Calls of several steps, when another handle's rewind comes just before them or between two of the steps."""

import numpy as np
import pytest

import mmreplay as mr
from mmreplay import errors
from mmreplay._api.handles import TaskHandle
from mmreplay._api.open_episodes import WriterRegistry
from mmreplay._api.stream_appender import StreamAppender
from mmreplay._engine.durability.store import BufferStore
from mmreplay._engine.live.log import TaskLog

FIELDS = {"obs": mr.Field((), int), "terminals": mr.Field((), bool), "value": mr.Field((), int, mutable=True)}


def add(buffer, name, obs, ends=True):
    task = buffer.task(name, fields=FIELDS)
    task.extend(obs=obs, terminals=np.full(len(obs), ends), value=np.zeros(len(obs), int))
    return task


@pytest.fixture
def other(buffer, path):
    with mr.open(path) as opened:
        yield opened


@pytest.fixture
def reissue(buffer):
    """Gives a function that rewinds, and gives the ids 2 and 3 of the task "a" to other steps."""
    add(buffer, "a", [0, 1]).prioritize(1)
    saved = buffer.checkpoint()
    add(buffer, "a", [2, 3])
    return lambda: (buffer.rewind(saved), add(buffer, "a", [8, 9]))


def test_late_priorities_from_two_selections_of_a_task_reach_no_new_step(buffer, other, reissue):
    mix = mr.Mix({other["a"].select(f"obs == {obs}"): 1 for obs in (2, 3)})
    batch = mix.sample(2)
    reissue()
    mix.update_priorities(batch, [5, 5])
    assert buffer["a"].priorities().tolist() == [1] * 4


def test_an_update_that_first_prepares_the_task_reaches_no_new_step(buffer, other, reissue, before):
    task = other["a"]
    before(TaskHandle, "change", reissue)
    task.update([0, 3], value=[5, 5])
    assert buffer["a"].read()["value"].tolist() == [5, 0, 0, 0]


def test_a_late_discard_reaches_no_new_step_after_a_second_rewind(buffer, other, reissue, before):
    task = other["a"]
    reissue()
    later = buffer.checkpoint()
    before(TaskHandle, "change", lambda: buffer.rewind(later))
    task.discard([3])
    assert len(buffer["a"]) == 4


def test_attrs_are_of_one_timeline(buffer, other, before):
    saved = []
    for number in range(2):
        buffer.task("a", attrs={"first": number}).update_attrs(later=number)
        saved.append(buffer.checkpoint())
        buffer.drop("a")
    buffer.rewind(saved[0])
    task = other["a"]
    before(TaskLog, "current_attrs", lambda: buffer.rewind(saved[1]))
    assert task.attrs == {"first": 1, "later": 1}


def after_the_next_change(before, action):
    """Have the action run when the next change is done, and before its caller looks at the task again."""
    before(BufferStore, "change", lambda: before(TaskHandle, "refresh", action))


def test_prioritize_outlasts_a_rewind(buffer, other, before):
    add(buffer, "a", [0])
    buffer.checkpoint()
    task = other["a"]
    after_the_next_change(before, buffer.rewind)
    task.prioritize(0.5)
    assert buffer["a"].alpha == 0.5 and buffer.checkpoints()[-1].is_undo


def test_a_writer_creates_its_task_as_often_as_it_is_rewound_away(buffer, other, before):
    buffer.checkpoint()
    task = add(other, "a", [0])
    buffer.rewind()
    after_the_next_change(before, buffer.rewind)
    assert task.add(obs=1, terminals=True, value=0) == 0
    assert [each.is_undo for each in buffer.checkpoints()] == [False, True, True]


def test_a_writer_does_not_create_a_task_that_was_dropped_after_the_rewind(buffer, other, reissue):
    task = other["a"]
    reissue()
    buffer.drop("a")
    with pytest.raises(errors.UnknownTaskError, match="dropped"):
        task.add(obs=1, terminals=True, value=0)
    assert buffer.tasks == []


@pytest.mark.parametrize("place", [(WriterRegistry, "restore"), (StreamAppender, "go_on_after_rewind")])
def test_an_episode_does_not_go_on_in_the_timeline_of_a_later_rewind(buffer, other, before, place):
    empty = other.checkpoint(keep=9)
    add(other, "a", [9, 9], ends=False)
    theirs = other.checkpoint(keep=9)
    buffer.rewind(empty)
    task = add(buffer, "a", [1, 1], ends=False)
    ours = buffer.checkpoint(keep=9)
    before(*place, lambda: other.rewind(theirs, continue_episodes=False))
    buffer.rewind(ours, continue_episodes=True)
    task.add(obs=1, terminals=True, value=0)
    assert task.read()["obs"].tolist() == [9, 9, 1] and task.episodes()["lengths"].tolist() == [1]


def test_a_readers_checkpoint_has_the_stops_of_one_timeline(buffer, path, tmp_path, before):
    for name in "ab":
        add(buffer, name, [0])
    buffer.checkpoint()
    for name in "abc":
        add(buffer, name, [1])
    with mr.open(path, "r") as reader:
        before(BufferStore, "log", lambda: before(BufferStore, "log", buffer.rewind))
        assert reader.checkpoint(backup=tmp_path / "backup").stop == {"a": 1, "b": 1}
