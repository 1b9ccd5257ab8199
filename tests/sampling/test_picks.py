"""Recent and Shuffled."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mmreplay as mr
from mmreplay._kernel import core
from tests.helpers import assert_frequencies, assert_numbered, numbered


@pytest.fixture
def task(buffer):
    task = buffer.task("a", capacity=100)
    task.extend(numbered(0, 130))
    return task


def ids(task, n, pick):
    batch = task.sample(n, pick=pick)
    assert_numbered(batch)
    return batch["ids"].tolist()


@pytest.mark.parametrize(("k", "oldest"), [(10, 120), (10**6, 30)])
def test_recent(task, k, oldest):
    assert_frequencies(ids(task, 30_000, mr.Recent(k)), dict.fromkeys(range(oldest, 130), 1))


@given(st.integers(1, 3000), st.integers(0, 2**62))
def test_the_permutation_is_one(size, key):
    permuted = core.Random(0).permute(np.arange(size), size, key)
    assert (
        sorted(permuted)
        == core.Random(0).permute(permuted, size, key, inverse=True).tolist()
        == list(range(size))
    )


def test_each_pass_covers_the_window_in_a_new_order(task):
    pick = mr.Shuffled()
    drawn = [id for _ in range(10) for id in ids(task, 30, pick)]
    passes = [drawn[:100], drawn[100:200], drawn[200:]]
    assert all(sorted(each) == list(range(30, 130)) for each in passes)
    assert passes[0] != passes[1] != passes[2]


def test_every_order_is_as_likely(buffer):
    task = buffer.task("b")
    task.extend(numbered(0, 4))
    orders = np.reshape(ids(task, 4 * 4800, mr.Shuffled()), (-1, 4)) @ [1000, 100, 10, 1]
    assert len(set(orders)) == 24
    assert_frequencies(orders, dict.fromkeys(orders.tolist(), 1))


def test_a_pass_skips_evicted_steps_and_leaves_new_ones_to_the_next(task):
    pick = mr.Shuffled()
    first = ids(task, 20, pick)
    task.extend(numbered(130, 180))
    rest = set(range(80, 130)) - set(first)
    assert set(ids(task, len(rest), pick)) == rest
    assert sorted(ids(task, 100, pick)) == list(range(80, 180))
    ids(task, 1, pick)
    task.clear()
    task.extend(numbered(180, 183))
    assert sorted(ids(task, 3, pick)) == [180, 181, 182]


def test_the_position_pickles_and_a_failed_call_uses_none_up(task, path):
    pick = pickle.loads(pickle.dumps(mr.Shuffled()))
    first = ids(task, 40, pick)
    with pytest.raises(mr.errors.ArgumentError, match="out must hold obs"):
        task.sample(10, pick=pick, out={})
    data = pickle.dumps(pick)
    assert len(data) < 300
    with mr.open(path, "r") as other:
        rest = ids(other["a"], 60, pickle.loads(data))
    assert rest == ids(task, 60, pick) and sorted(first + rest) == list(range(30, 130))


def test_threads_share_one_pass(task):
    pick = mr.Shuffled()
    with ThreadPoolExecutor(4) as pool:
        drawn = np.concatenate(list(pool.map(lambda _: ids(task, 5, pick), range(400))))
    assert (np.bincount(drawn)[30:] == 20).all()
