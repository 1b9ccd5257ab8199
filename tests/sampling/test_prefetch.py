import itertools
import json
import pickle
import threading
import time

import numpy as np
import pytest

import mmreplay as mr
from mmreplay import errors
from tests.helpers import PATIENCE_S, assert_numbered, assert_same, eventually, finish, numbered, start
from tests.timelines import rewind_elsewhere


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


def take(batches, count):
    """Their ids, once the thread has drawn ahead again."""
    ids = [batch["ids"].tolist() for batch in itertools.islice(batches, count)]
    producer = batches._producer
    eventually(lambda: not producer.has_thread or producer.ready.qsize() == batches._prefetch)
    return ids


@pytest.mark.parametrize("seed", [None, 3])
@pytest.mark.parametrize("source", ["task", "buffer", "mix"])
def test_a_pass_goes_on_from_the_first_batch_not_delivered(task, buffer, seed, source):
    source = {"task": task, "buffer": buffer, "mix": mr.Mix({task: 1})}[source]
    with source.batches(5, pick=(pick := mr.Shuffled(seed)), prefetch=3) as batches:
        before = take(batches, 8)
        saved_beside = pickle.loads(pickle.dumps(pick))
    for resumed in (saved_beside, pick):
        with source.batches(5, pick=resumed) as batches:
            assert sorted(itertools.chain(*before, *take(batches, 12))) == list(range(100))


def test_a_pass_is_shared_with_other_calls(task):
    pick, ids = mr.Shuffled(), []
    with task.batches(5, pick=pick) as first, task.batches(3, pick=pick) as second:
        for _ in range(10):
            ids += take(first, 1) + take(second, 1) + [task.sample(2, pick=pick)["ids"].tolist()]
    assert sorted(itertools.chain(*ids)) == list(range(100))


def test_the_random_state_goes_on_from_the_first_batch_not_delivered(task, buffer, tmp_path):
    with task.batches(8) as batches:
        take(batches, 3)
        beside = buffer.rng_state
        buffer.snapshot(tmp_path / "saved")
        following = take(batches, 4)
        buffer.rng_state = beside  # An open iterator goes back too.
        assert take(batches, 2) == following[:2]
    assert task.sample(8)["ids"].tolist() == following[2]
    with mr.restore(tmp_path / "saved", tmp_path / "restored") as restored:
        assert take(restored["a"].batches(8), 4) == following


@pytest.mark.parametrize("stop", range(4))
def test_iterators_and_other_draws_resume_together(task, buffer, path, stop):
    def run(task, rounds):
        with task.batches(8) as first, task.batches(8, pick=mr.Recent(99)) as second:
            for _ in range(rounds):
                yield [*take(first, 2), task.sample(8)["ids"].tolist(), *take(second, 1)]

    states, whole = [buffer.rng_state], []
    for ids in run(task, 4):
        whole.append(ids)
        states.append(buffer.rng_state)
    assert len({tuple(ids) for ids in itertools.chain(*whole)}) == 16
    with mr.open(path, "r") as resumed:
        resumed.rng_state = json.loads(json.dumps(states[stop]))
        assert list(run(resumed["a"], 4 - stop)) == whole[stop:]


def test_iterators_that_follow_each_other_repeat_no_batch(task):
    ids = []
    for _ in range(4):
        with task.batches(8) as first, task.batches(8) as second:
            ids += take(first, 2) + take(second, 2)
    assert len(set(map(tuple, ids))) == 16


@pytest.mark.parametrize("branches", [3, {"x": {}}, {"0": None}])
def test_a_malformed_random_state_changes_nothing(task, buffer, branches):
    state = buffer.rng_state
    task.sample(1)
    now = buffer.rng_state
    with pytest.raises(errors.ArgumentError, match="rng_state must be"):
        buffer.rng_state = state | {"batches": branches}
    assert buffer.rng_state == now


def test_where_no_thread_can_start_the_caller_draws_the_same_batches(task, buffer, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    state = buffer.rng_state
    expected = [task.sample(8)["ids"].tolist() for _ in range(3)]
    buffer.rng_state = state
    monkeypatch.setattr(threading.Thread, "start", refuse)
    with task.batches(8) as batches:
        assert [next(batches)["ids"].tolist() for _ in range(3)] == expected


@pytest.mark.parametrize("is_inside_its_lock", [False, True])
def test_an_interrupt_while_the_thread_starts_anew_loses_no_batch(task, monkeypatch, is_inside_its_lock):
    def interrupt(thread):
        try:
            raise KeyboardInterrupt
        finally:
            if is_inside_its_lock:
                threading.Lock().release()

    with task.batches(10, pick=(pick := mr.Shuffled(0))) as batches:
        seen = [next(batches), task.sample(10, pick=pick)]
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(threading.Thread, "start", interrupt)
            while True:
                seen.append(next(batches))
        seen += [next(batches) for _ in range(10 - len(seen))]
    assert sorted(id for batch in seen for id in batch["ids"]) == list(range(100))


# Writes between the batches


def drawn_ahead(batches):
    """Wait for all that the thread will draw, so that a batch which ought to be dropped is there."""
    take(batches, 0)


def learnable(buffer):
    fields = {"obs": mr.Field((), "int64"), "value": mr.Field((), "int64", mutable=True)}
    task = buffer.task("a", capacity=60, fields=fields)
    task.prioritize()
    return task


def add_episode(task, count=7):
    task.extend(obs=task.stop + np.arange(count), value=np.zeros(count, np.int64))
    task.end_episode()


def copy_labelled(task, buffer):
    """The buffer's own thread appends steps that have labels."""
    other = buffer.task("other", fields=task.fields)
    other.clear()
    add_episode(other)
    other.label([other.start], good=True)
    task.extend_from(other)


WRITES = {
    "add": lambda task, buffer, ids: add_episode(task),
    "copy": lambda task, buffer, ids: copy_labelled(task, buffer),
    "update": lambda task, buffer, ids: task.update(ids, value=ids + ids.sum()),
    "priorities": lambda task, buffer, ids: task.update_priorities(ids, 1 + ids % 5 * ids[0]),
    "discard": lambda task, buffer, ids: task.label(ids[:1], discarded=True),
    "resize": lambda task, buffer, ids: task.resize(len(task) - 7),
}


@pytest.mark.parametrize("write", WRITES)
def test_after_its_own_write_a_seeded_run_gets_what_sample_would_give(tmp_path, write):
    def run(prefetch):
        with mr.open(tmp_path / str(prefetch), seed=0, sync_every=None) as buffer:
            task = learnable(buffer)
            with task.batches(16, pick=mr.Prioritized(), prefetch=prefetch) as batches:
                eventually(lambda: not prefetch or batches._producer.ready.qsize())
                for _ in range(9):  # The thread has found the task empty by now.
                    add_episode(task)
                for count in (1, 1, 6, 1, 6, 2):
                    for _ in range(count):
                        yield (batch := next(batches))
                    drawn_ahead(batches)
                    WRITES[write](task, buffer, batch["ids"])

    for found, expected in zip(run(2), run(0), strict=True):
        assert_same(found, expected)


def test_a_loop_that_writes_before_each_batch_has_no_thread_until_it_stops_writing(task):
    with task.batches(8) as batches:
        for _ in range(10):
            task.extend(numbered(task.stop, task.stop + 1))
            next(batches), next(batches)
            assert not threads()
        take(batches, 4)
        assert threads()


def test_a_run_that_cannot_be_repeated_keeps_drawing_ahead(task, path):
    def has_thread_after_writes(source, write):
        with source.batches(8) as batches:
            for _ in range(8):
                write()
                next(batches)
            return bool(threads())

    def add():
        task.extend(numbered(task.stop, task.stop + 1))

    def add_beside_an_actor():
        (actor := threading.Thread(target=add)).start()
        actor.join()
        add()

    assert not has_thread_after_writes(task, add)
    assert has_thread_after_writes(task, add_beside_an_actor)
    with mr.open(path) as unseeded:
        assert has_thread_after_writes(unseeded, add)
        unseeded.checkpoint()
        assert not has_thread_after_writes(unseeded, add)


@pytest.mark.parametrize("is_made_first", [False, True])
@pytest.mark.parametrize("saved_at", [0, 4])
def test_a_run_with_several_iterators_ends_the_same_after_a_rewind(tmp_path, saved_at, is_made_first):
    def run(name, first, last, checkpoint_at=None):
        with mr.open(tmp_path / name, seed=0, sync_every=None) as buffer:
            task, picks = learnable(buffer), {"pass": mr.Shuffled()}

            def iterators():
                return task.batches(4, pick=mr.Prioritized()), buffer.batches(5, pick=picks["pass"])

            made = iterators() if is_made_first else None
            buffer.rewind(picks=picks)
            prioritized, shuffled = made or iterators()
            with prioritized, shuffled:
                for turn in range(first, last):
                    if turn == checkpoint_at:
                        buffer.checkpoint(picks=picks)
                    add_episode(task, 20)
                    ids = take(prioritized, 1 + turn % 2 * 5) + take(shuffled, 2)
                    task.update_priorities(ids[0], 1 + turn)
                    yield [*ids, *take(prioritized, 1), task.sample(turn // 3)["ids"].tolist()]

    whole = list(run("undisturbed", 0, 7))
    assert list(run("resumed", 0, 6, saved_at)) == whole[:6]
    assert list(run("resumed", saved_at, 7)) == whole[saved_at:]


# Rewinds


@pytest.mark.parametrize(
    ("source", "mode"), [("task", "r"), ("selection", "r+"), ("buffer", "r"), ("mix", "r+")]
)
def test_nothing_that_was_drawn_ahead_outlasts_a_rewind(task, buffer, path, source, mode):
    buffer.checkpoint()
    task.extend(numbered(1000, 1100))
    with mr.open(path, mode) as reader:
        steps = reader["a"]
        sources = {"task": steps, "selection": steps.select("rewards > 0"), "mix": mr.Mix({steps: 1})}
        with sources.get(source, reader).batches(8) as batches:
            drawn_ahead(batches)
            rewind_elsewhere(path, lambda task: task.extend(numbered(100, 150)))
            for _ in range(4):
                assert_numbered(next(batches))


def rows_until_it_waits(batches, task):
    """How many rows a replay ratio of 2 allows. The last batch is paid for with new steps."""
    rows = 2 * task.stop - batches.sampled
    take_all = threading.Thread(target=lambda: [next(batches) for _ in range(rows // 10 + 1)], daemon=True)
    take_all.start()
    eventually(lambda: batches.sampled == 2 * task.stop)
    take_all.join(0.03)
    assert take_all.is_alive()
    task.extend(numbered(task.stop, task.stop + 5))
    take_all.join(PATIENCE_S)
    assert not take_all.is_alive()
    return rows


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize("across_tasks", [False, True])
def test_a_rewind_leaves_the_iterator_as_far_behind_the_writers(task, buffer, path, prefetch, across_tasks):
    buffer.checkpoint()
    with (buffer if across_tasks else task).batches(10, replay_ratio=2, prefetch=prefetch) as batches:
        task.extend(numbered(100, 300))
        assert rows_until_it_waits(batches, task) == 600
        task.extend(numbered(305, 320))  # These earn 30 rows, and the steps after the rewind 40.
        rewind_elsewhere(path, lambda task: task.extend(numbered(100, 120)))
        assert rows_until_it_waits(batches, task) == 70
        buffer.rewind()
        batches.sampled = 150
        assert rows_until_it_waits(batches, task) == 50


@pytest.mark.parametrize("prefetch", [0, 2])
def test_an_iterator_that_waits_during_a_rewind_goes_on_with_the_next_steps(task, buffer, path, prefetch):
    buffer.checkpoint()
    task.extend(numbered(1000, 1200))
    with task.batches(10, replay_ratio=2, sampled=600, prefetch=prefetch) as batches:
        got = []
        (learner := threading.Thread(target=lambda: got.extend(batches))).start()
        rewind_elsewhere(path, lambda task: task.extend(numbered(100, 110)))
        eventually(lambda: len(got) == 2)
        assert batches.sampled == 220
    learner.join()
    assert len(got) == 2
    assert_numbered(got[0])
