import threading

import numpy as np
import pytest

import mmreplay as mr
from mmreplay import errors
from tests.helpers import (
    assert_frequencies,
    assert_holds,
    assert_numbered,
    assert_same,
    linux_only,
    numbered,
    one,
)


@pytest.fixture
def task(buffer, tiny_chunks):
    task = buffer.task("walker", capacity=50)
    task.extend(numbered(0, 80))
    return task


def test_sampling_is_uniform_over_the_window(task):
    batch = task.sample(50_000)
    assert_numbered(batch)
    assert_frequencies(batch["ids"], dict.fromkeys(range(30, 80), 1))


def test_no_unwritten_row_is_drawn(buffer):
    task = buffer.task("a", capacity=100)
    task.extend(numbered(0, 3))
    assert set(task.sample(1000)["ids"]) == {0, 1, 2}


def test_an_empty_task_says_so(buffer, task):
    task.clear()
    for empty in (task, buffer.task("undefined")):
        with pytest.raises(errors.EmptyError, match="is empty"):
            empty.sample(1)
        assert empty.read()["ids"].shape == empty.episodes()["lengths"].shape == (0,)
        assert empty
    assert task.read()["obs"].shape == (0, 3)


def test_batches_are_the_callers_own(task):
    batch = task.sample(10)
    batch["obs"][:] = -1
    task.read()["obs"][:] = -1
    assert_holds(task, 30, 80)


def test_fields_selects_fields_and_groups(buffer):
    task = buffer.task("a")
    task.add(obs={"q": 1, "image": 2}, rewards=3)
    assert list(task.sample(2, fields=["rewards"])) == ["rewards", "ids"]
    assert list(task.sample(2, fields="obs")["obs"]) == ["q", "image"]
    assert list(task.read(fields=[("obs", "q")])["obs"]) == ["q"]
    assert list(task.read([0], fields=[])) == ["ids"]
    with pytest.raises(ValueError, match="no field reward; its fields are"):
        task.sample(2, fields=["reward"])
    with pytest.raises(TypeError, match="a field is named by text"):
        task.sample(2, fields=[3])


def test_out_is_filled_in_place(task):
    out = task.sample(8)
    arrays = dict(out)
    first = out["ids"].copy()
    assert task.sample(8, out=out) is out
    assert all(out[name] is arrays[name] for name in out)
    assert (out["ids"] != first).any()
    assert_numbered(out)


@pytest.mark.parametrize(
    "obs",
    [None, np.zeros((7, 3), np.float32), np.zeros((8, 3)), np.zeros((3, 8), np.float32).T, [[0.0] * 3] * 8],
)
def test_an_unfit_out_is_refused(task, obs):
    with pytest.raises(errors.ArgumentError, match="out must hold obs"):
        task.sample(8, out={**task.sample(8), "obs": obs})


def test_out_with_more_fields_than_are_drawn_is_refused(task):
    with pytest.raises(errors.ArgumentError, match="would belong to other steps"):
        task.sample(8, fields=["obs"], out=task.sample(8))


@pytest.mark.parametrize("n", [-1, 1.5, "3", None, True, 2**64])
def test_a_bad_batch_size_is_refused(task, n):
    with pytest.raises(errors.ArgumentError):
        task.sample(n)


def test_read_keeps_the_shape_of_the_ids(task):
    assert task.read(40)["obs"].shape == (3,)
    assert task.read([])["obs"].shape == task.sample(0)["obs"].shape == (0, 3)
    batch = task.read(np.array([[79, 30], [31, 31]], np.uint8).T)
    assert batch["ids"].tolist() == [[79, 31], [30, 31]]
    assert_numbered(batch)


@pytest.mark.parametrize(
    ("id", "message"), [(29, "was evicted"), (80, "does not exist"), (-2, "does not exist")]
)
def test_read_refuses_ids_outside_the_window(task, id, message):
    with pytest.raises(IndexError, match=f"step {id} {message}; task 'walker' holds steps 30 to 79"):
        task.read([40, id])


def test_read_says_that_minus_one_is_padding(task):
    ids = task.read([30], view=mr.History(2))["history"]["ids"]
    with pytest.raises(IndexError, match=r"-1 is the id of padding.* pass ids\[ids >= 0\]"):
        task.read(ids)


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([1.5], "must be integers, not float64"),
        ([True], "must be integers, not bool"),
        ("x", "must be numbers"),
        ([2**64 - 1], f"step {2**64 - 1} does not exist"),
        ([2**80], "must be numbers"),
    ],
)
def test_read_refuses_what_is_no_id(task, ids, message):
    with pytest.raises(mr.Error, match=message):
        task.read(ids)


def test_resize_keeps_ids_and_brings_nothing_back(task, path):
    task.resize(10)
    assert_holds(task, 70, 80)
    task.resize(None)
    task.extend(numbered(80, 200))
    with mr.open(path, "r") as reader:
        assert reader["walker"].capacity is None
        assert_holds(reader["walker"], 70, 200)


def test_clear_frees_the_disk_and_ids_go_on(task):
    before = task.disk_bytes()
    task.clear()
    assert task.disk_bytes() < before / 2
    assert task.add(one(80)) == 80
    assert_holds(task, 80, 81)


def test_wait(buffer):
    task = buffer.task("a", capacity=10)
    with pytest.raises(TimeoutError, match="0 of 3"):
        task.wait(3, timeout=0.01)
    with pytest.raises(ValueError, match="never holds 11"):
        task.wait(11)
    timer = threading.Timer(0.05, task.extend, [numbered(0, 3)])
    timer.start()
    task.wait(3)
    assert len(task) == 3
    timer.join()


def test_episodes_are_listed_across_blocks(buffer):
    task = buffer.task("a", capacity=400_000)
    steps = np.arange(150_000)[:, None]
    ends = steps % [1000, 70_000, 7] == [999, 69_999, 6]
    task.writer(3).extend(rewards=np.ones((150_000, 3, 2)), terminals=ends)
    found = task.episodes()
    expected = sorted(
        (3 * first + env, length)
        for env, length in enumerate([1000, 70_000, 7])
        for first in range(0, 150_000 - length + 1, length)
        if 3 * first + env >= task.start
    )
    assert list(zip(found["first_ids"].tolist(), found["lengths"].tolist(), strict=True)) == expected
    assert (found["returns"] == found["lengths"][:, None]).all() and found["returns"].shape[1:] == (2,)


@linux_only
def test_anonymous_memory_stays_flat(buffer):
    def anonymous_kb():
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith("RssAnon"))

    task = buffer.task("a")
    for first in range(0, 500_000, 50_000):
        task.extend(numbered(first, first + 50_000, width=32))
    before = anonymous_kb()
    for _ in range(10_000):
        task.sample(64)
    assert anonymous_kb() - before < 4000


def test_a_copy_keeps_streams_apart(buffer):
    source, dest = buffer.task("source", capacity=50), buffer.task("dest")
    with source.writer(3) as writer:
        for step in range(20):
            writer.add(x={"env": np.arange(3), "step": [step] * 3}, terminals=step % np.arange(4, 7) == 3)
            writer.end_episode([False, step == 10, False])
    dest.extend_from(source.select(episodes=lambda episodes: episodes["lengths"] > 0))
    original, copied = (task.read(view=mr.Episode()) for task in (source, dest))
    assert len(copied["ids"]) > 5
    assert_same(copied | {"ids": 0}, original | {"ids": 0})
