import itertools
import threading
import time

import pytest

import mmreplay as mr
from mmreplay import errors
from tests.helpers import assert_numbered, eventually, finish, numbered, start


@pytest.fixture
def task(buffer):
    task = buffer.task("a", capacity=100)
    task.extend(numbered(0, 100))
    return task


def threads():
    return [thread for thread in threading.enumerate() if thread.name == "mmreplay-batches"]


@pytest.mark.parametrize("prefetch", [0, 2])
def test_batches_are_those_that_sample_would_give(task, buffer, prefetch):
    state = buffer.rng_state
    expected = [task.sample(8, view=mr.Sequence(2))["ids"].tolist() for _ in range(5)]
    buffer.rng_state = state
    with task.batches(8, view=mr.Sequence(2), prefetch=prefetch) as batches:
        assert [batch["ids"].tolist() for batch in itertools.islice(batches, 5)] == expected
        assert batches.sampled == 40
    assert list(batches) == threads() == []


def test_no_more_than_prefetch_are_drawn_ahead_and_a_forgotten_iterator_stops(task):
    batches = task.batches(1, prefetch=3)
    assert_numbered(next(batches))
    eventually(lambda: batches._producer.drawn == 4)
    time.sleep(0.05)
    assert batches._producer.drawn == 4
    assert threads()
    batches = None
    eventually(lambda: not threads())


@pytest.mark.parametrize("prefetch", [0, 2])
def test_errors_are_passed_on(task, buffer, prefetch):
    with pytest.raises(errors.ArgumentError):
        task.batches(8, view="sequence")
    batches = buffer.batches(8, mix={"a": 1}, prefetch=prefetch)
    assert next(batches)["task_ids"].tolist() == [0] * 8
    task.clear()
    with pytest.raises(errors.EmptyError):
        list(batches)
    assert list(batches) == threads() == []


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize("across_tasks", [False, True])
def test_a_replay_ratio_makes_it_wait_for_the_actors(buffer, prefetch, across_tasks):
    task = buffer.task("b")
    batches = (buffer if across_tasks else task).batches(10, replay_ratio=2, tolerance=15, prefetch=prefetch)
    got = []
    learner = threading.Thread(target=lambda: got.extend(map(len, batches)))
    learner.start()
    for stop, allowed in ((0, 0), (20, 5), (23, 6), (100, 21)):
        task.extend(numbered(task.stop, stop))
        eventually(lambda allowed=allowed: len(got) == allowed)
        time.sleep(0.03)
        assert len(got) == allowed
    batches.close()
    learner.join()


@pytest.mark.parametrize(("sampled", "left"), [(None, 10), (970, 3)])
def test_a_resumed_run_has_no_credit_for_steps_that_are_gone(task, sampled, left):
    task.extend(numbered(100, 1000))
    with task.batches(10, replay_ratio=1, sampled=sampled, prefetch=50) as batches:
        eventually(lambda: batches._producer.drawn == 1000)
        assert batches._producer.ready.qsize() == left


def test_a_forked_child_gets_an_error_and_no_hang(task):
    def child():
        with pytest.raises(errors.ClosedError):
            next(batches)
        batches.close()
        assert_numbered(next(task.batches(4)))

    with task.batches(4) as batches:
        finish(start(child))
        assert_numbered(next(batches))


def test_dropping_a_task_takes_no_credit_back(task, buffer):
    with buffer.batches(100, replay_ratio=1, prefetch=0) as batches:
        next(batches)
        buffer.drop("a")
        buffer.task("b").extend(numbered(0, 100))
        assert set(next(batches)["task_ids"]) == {1}
