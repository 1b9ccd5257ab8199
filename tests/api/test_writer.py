import numpy as np
import pytest

import mmreplay as mr
from mmreplay import errors


def episodes(task):
    found = task.episodes()
    return list(zip(found["first_ids"].tolist(), found["lengths"].tolist(), strict=True))


def test_reopening_starts_a_new_episode(path):
    with mr.open(path) as buffer:
        buffer.task("a").extend(terminals=[False] * 3)
    with mr.open(path) as buffer:
        buffer["a"].extend(terminals=[False] * 6 + [True])
        assert episodes(buffer["a"]) == [(3, 7)]


@pytest.mark.parametrize(
    ("flag", "ends"),
    [(-0.0, False), (0.25, True), (np.float16(-0.0), False), (256, True), ([0, 1], True), ([0, 0], False)],
)
def test_any_non_zero_flag_ends_the_episode(buffer, flag, ends):
    task = buffer.task("a", ends="any")
    task.add(truncations=flag)
    assert episodes(task) == ([(0, 1)] if ends else [])


def test_end_episode_ends_only_an_open_one(buffer):
    task = buffer.task("a")
    task.end_episode()
    task.extend(x=[1, 2])
    task.end_episode()
    task.end_episode()
    task.add(x=3)
    assert episodes(task) == [(0, 2)]
    assert task.episodes()["terminated"].tolist() == [False]


def test_a_vector_writer_keeps_an_episode_for_each_environment(buffer):
    task = buffer.task("a")
    with task.writer(2) as writer:
        assert writer.add(rewards=[1, 10], terminals=[False, False]).tolist() == [0, 1]
        assert writer.add(rewards=[2, 20], terminals=[True, True], where=[False, True]).tolist() == [-1, 2]
        assert writer.add(rewards=[3, 30], terminals=[True, True], where=[0, 0]).tolist() == [-1, -1]
        writer.add(rewards=[4, 40], terminals=[True, False])
    assert task.episodes()["returns"].tolist() == [5, 30]
    with pytest.raises(errors.ClosedError):
        writer.add(rewards=[1, 1], terminals=[True, True])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda task: task.writer(0), "num_envs must be at least 1"),
        (lambda task: task.writer(2).add(x=[1, 2, 3]), r"x has shape \(3,\), .* leading axes \(2,\)"),
        (lambda task: task.writer(2).add(x=1), r"x has shape \(\), .* leading axes \(2,\)"),
        (lambda task: task.writer(2).add(x=[1, 2], where=[True]), r"where has shape \(1,\)"),
        (lambda task: task.writer(2).add(x=[1, 2], where=[0, 2]), "where holds 2"),
        (lambda task: task.writer(2).extend(x=[1, 2]), r"x has shape \(2,\), .* leading axes \(2, 2\)"),
        (lambda task: task.writer().add(x=1, where=[True]), "where= needs a writer for several"),
        (lambda task: task.writer(cut_on_jump=True).add(x=1), "the steps have no obs"),
    ],
)
def test_bad_uses_of_writers(buffer, call, message):
    for task in (buffer.task("declared", fields={"x": mr.Field((), int)}), buffer.task("inferred")):
        with pytest.raises(errors.ArgumentError, match=message):
            call(task)
        assert task.stop == 0


def test_cut_on_jump(buffer):
    task = buffer.task("a")
    writer = task.writer(cut_on_jump=True)
    nan = float("nan")
    writer.add(obs={"q": 0.0}, next_obs={"q": 1.0}, terminals=False)
    writer.add(obs={"q": 7.0}, next_obs={"q": nan}, terminals=False)
    writer.extend(obs={"q": [nan, 9, 20, 21]}, next_obs={"q": [9, 10, 21, 22]}, terminals=[0, 1, 0, 0])
    writer.extend(obs={"q": [22, 50]}, next_obs={"q": [23, 51]}, terminals=[0, 1])
    assert episodes(task) == [(1, 3), (7, 1)]


def test_cut_on_jump_follows_each_environment(buffer):
    task = buffer.task("a")
    writer = task.writer(2, cut_on_jump=True)
    writer.add(obs=[0, 10], next_obs=[1, 11])
    writer.add(obs=[5, 11], next_obs=[6, 12], where=[False, True])
    writer.extend(obs=[[1, 12], [2, 99]], next_obs=[[2, 13], [3, 100]])
    writer.end_episode()
    assert episodes(task) == [(0, 3), (6, 1)]


def test_thousands_of_environments_cost_no_more_files(buffer, path):
    buffer.task("one").writer(1).extend(x=np.zeros((8192, 1)))
    writer = buffer.task("many").writer(4096)
    writer.extend(x=np.zeros((2, 4096)))
    writer.end_episode()
    assert len(list((path / "one").rglob("*"))) == len(list((path / "many").rglob("*")))
    assert episodes(buffer["many"]) == [(env, 2) for env in range(4096)]
