"""An episode keeps its side of a split wherever it is copied."""

import numpy as np
import pytest

import mmreplay as mr
from mmreplay._cli import main
from mmreplay._conditions.criteria import EpisodeCriterion, LowestHashes, SplitSide, split_hashes
from mmreplay._engine.live.selector import Selector
from tests.sampling.test_selections import episodic


@pytest.fixture
def task(buffer):
    (task := buffer.task("a")).extend(episodic(0, 1000))
    task.discard(0)
    return task


def numbers(source):
    """Return the ids that its steps had where they were recorded."""
    return source.read(fields="actions")["actions"].tolist()


def test_recorded_episodes_have_the_sides_that_release_2_gave_them(task):
    assert task.split(0.1, seed=3)[1].episodes()["first_ids"].tolist() == [
        230,
        390,
        490,
        520,
        560,
        690,
        840,
        930,
        990,
    ]
    assert task.split(4, seed=3)[1].episodes()["first_ids"].tolist() == [230, 560, 840, 930]


@pytest.mark.parametrize("way", ["extend_from", "twice", "command", "repair"])
def test_no_episode_changes_sides_in_a_copy(buffer, task, tmp_path, way, monkeypatch):
    if way == "repair":
        task.resize(985)
        buffer.flush()
        mr.repair(buffer.path, tmp_path / "copy")
    elif way == "command":
        monkeypatch.setattr("warnings.showwarning", None)  # The command sets it.
        with pytest.raises(SystemExit, match="0"):
            main(["copy", str(buffer.path), str(tmp_path / "copy")])
    with mr.open(tmp_path / "copy") as other:
        if way == "twice":
            other.task("first").extend_from(task)
        if way in ("extend_from", "twice"):
            other.task("a").extend_from(other["first"] if way == "twice" else task)
        assert other["a"].start != other["a"][0]["actions"]
        for split in (
            lambda source: source.split(0.3, seed=1),
            lambda source: source.split(20),
            lambda source: source.select(episodes=True).split(0.3),
            lambda source: source.split(0.5)[0].split(5),
        ):
            for ours, theirs in zip(split(other["a"]), split(task), strict=True):
                assert numbers(ours) == numbers(theirs)
                assert ours.episodes()["returns"].tolist() == theirs.episodes()["returns"].tolist()


def test_a_part_of_an_episode_keeps_its_side(buffer, task):
    (copy := buffer.task("copy", capacity=333)).extend_from(task.select(lambda s: s["ids"] % 10 % 4 != 0))
    for seed in range(5):
        assert set(numbers(copy.split(0.5, seed)[1])) == {*numbers(task.split(0.5, seed)[1])} & {
            *numbers(copy)
        }


def test_a_window_stays_on_its_side_in_a_copy(buffer, task):
    (copy := buffer.task("copy")).extend_from(task)
    view = mr.Sequence(4, cross_episodes=True, pad=True)
    ours, theirs = (each.split(0.5)[1].read(view=view)["actions"].tolist() for each in (copy, task))
    assert ours == theirs


def test_a_copied_episode_that_a_writer_continues_has_one_side(buffer, task):
    task.extend(episodic(1000, 1005))
    (copy := buffer.task("copy")).extend_from(task)
    copy.writer(after=copy.stop - 1).extend(episodic(1005, 1010))
    task.extend(episodic(1005, 1010))
    (again := buffer.task("again")).extend_from(copy.select("actions > 1006"))
    for seed in range(10):
        val = numbers(task.split(0.5, seed)[1])
        assert numbers(copy.split(0.5, seed)[1]) == val
        assert numbers(again.split(0.5, seed)[1]) == [number for number in val if number > 1006]


def test_a_count_is_exact_among_episodes_of_one_identity(buffer, task):
    for _ in range(3):
        buffer.task("copy").extend_from(task.select(episodes=[10, 20]))
    train, val = buffer["copy"].split(4)
    assert (len(train), len(val)) == (20, 40)
    assert sorted([*train.read()["ids"], *val.read()["ids"]]) == list(range(60))


def test_a_shard_and_its_copy_hash_the_ids_of_the_cluster(buffer, task):
    (copy := buffer.task("copy")).extend_from(task)
    first_ids, offset = task.episodes()["first_ids"], 3 << 48
    own = split_hashes(first_ids + offset, 0)
    for each in (task, copy):
        log = each._handle.log()
        for criterion, is_val in (
            (SplitSide(0.5, 0, True), own < 2**63),
            (EpisodeCriterion(LowestHashes(7, 0)), own < np.sort(own)[7]),
        ):
            found = Selector([criterion], offset).members(log).episodes(log).for_cluster()
            assert found.identities.tolist() == (first_ids[is_val] + offset).tolist()
