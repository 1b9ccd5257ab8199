"""A copy with `only_new`, which `copy --append` makes, leaves each step of the source there once."""

import signal
from itertools import count

import numpy as np
import pytest

import mmreplay as mr
from mmreplay._engine.copies.steps import source as reading
from mmreplay._engine.durability import metadata_writer
from mmreplay._engine.live.writes import WriterStreams
from tests.api.test_transfer import pairs, table, write_streams
from tests.helpers import assert_same, die, finish, start


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(reading, "_BLOCK_BYTES", 40 * reading._LEAST_ROW_BYTES)


@pytest.fixture
def source(buffer):
    return write_streams(buffer.task("source"))


def assert_is_copy(copy, source):
    assert_same(copy.read()["x"], source.read()["x"])
    assert pairs(copy, False) == pairs(source, False) and pairs(copy, True) == pairs(source, True)
    np.testing.assert_equal(table(copy), table(source))


@pytest.mark.parametrize(
    "point", [(metadata_writer, "set_labels"), (WriterStreams, "append")], ids=["labels", "steps"]
)
@pytest.mark.parametrize("is_watched", [False, True])
def test_the_same_call_finishes_a_killed_copy(buffer, path, tmp_path, source, point, is_watched):
    source.label(np.arange(source.stop), private=True)

    def copy_and_die(dest, calls):
        real, made = getattr(*point), count(1)

        def call(*arguments):
            result = real(*arguments)
            return die() if next(made) == calls else result

        setattr(*point, call)
        mr.open(dest).task("copy").extend_from(source, only_new=True)

    for calls in (2, 3):
        dest = tmp_path / f"dest{calls}"
        with mr.open(dest) as other:
            if is_watched:  # A handle that stays open leaves no recovery to be done.
                other.task("copy").resize(None)
            finish(start(copy_and_die, dest, calls), -signal.SIGKILL)
            copy = other["copy"]
            had = len(copy)
            assert had < len(source) and (not had or copy.episodes()["private"].all())
            assert copy.extend_from(source, only_new=True) == len(source) - had
            assert copy.extend_from(source, only_new=True) == 0
            assert_is_copy(copy, source)
            assert other.verify() == []


def test_the_labels_of_steps_that_did_not_come_go_to_no_other(buffer, tmp_path):
    (task := buffer.task("a")).extend(x=np.arange(10), terminals=np.arange(10) == 9)
    task.label(0, private=True)

    def die_before_the_steps():
        WriterStreams.append = lambda *_: die()
        mr.open(tmp_path / "dest")["copy"].extend_from(task)

    with mr.open(tmp_path / "dest") as other:
        (copy := other.task("copy")).add(x=-1, terminals=True)
        finish(start(die_before_the_steps), -signal.SIGKILL)
        copy.add(x=-2, terminals=True)
        assert copy.episodes()["private"].tolist() == [False, False]


def test_it_follows_a_source_that_grows(buffer):
    task, copy, rng = buffer.task("a"), buffer.task("copy"), np.random.default_rng(0)
    with task.writer(3) as writer:
        for _ in range(12):
            for _ in range(rng.integers(3)):
                ids = writer.add(x=task.stop + np.arange(3), terminals=rng.random(3) < 0.2)
                task.label(ids, last=ids)
            copy.extend_from(task, only_new=True)
            writer.end_episode(rng.random(3) < 0.3)
    copy.extend_from(task, only_new=True)
    assert_is_copy(copy, task)


def test_a_step_that_comes_by_two_ways_is_taken_once(buffer, source):
    (between := buffer.task("between")).extend_from(source.select(episodes=lambda e: e["lengths"] > 2))
    copy = buffer.task("copy")
    assert copy.extend_from(between, only_new=True) == len(between) > 0
    assert copy.extend_from(source, only_new=True) == len(source) - len(between)
    assert sorted(copy.read()["x"]) == source.read()["x"].tolist()


def test_other_recordings_are_new_even_if_they_went_on_from_one_snapshot(buffer, tmp_path):
    for name in ("a", "same values"):
        buffer.task(name).extend(x=[1, 2])
    buffer.snapshot(tmp_path / "fork")
    with mr.open(tmp_path / "fork") as fork:
        buffer["a"].add(x=3), fork["a"].add(x=4)
        for task in (buffer["a"], fork["a"], buffer["same values"]):
            buffer.task("copy").extend_from(task, only_new=True)
    assert buffer["copy"].read()["x"].tolist() == [1, 2, 3, 4, 1, 2]


def test_a_small_task_keeps_the_newest(buffer, source):
    copy = buffer.task("copy", capacity=25)
    assert [copy.extend_from(source, only_new=True) for _ in range(2)] == [25, 0]
    assert_same(copy.read()["x"], source[-25:]["x"])


def test_copies_at_once_take_turns(buffer, source):
    copy = buffer.task("copy")
    for process in [start(lambda: copy.extend_from(source, only_new=True)) for _ in range(3)]:
        finish(process)
    assert_is_copy(copy, source)
