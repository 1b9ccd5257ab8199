import os
import random
import signal
import time

import numpy as np
import pytest

import mmreplay as mr
from mmreplay import errors
from tests.helpers import assert_frequencies, assert_numbered, eventually, numbered, one, run_and_die, start

PICK = mr.Prioritized()


@pytest.fixture
def task(buffer):
    task = buffer.task("a", capacity=100)
    task.extend(numbered(0, 130))
    task.prioritize(alpha=0.5)
    return task


def masses(task):
    return task._handle.log().priorities.masses(np.arange(task.start, task.stop))


def assert_tree_is_right(task):
    assert task._handle.log().priorities.total() == pytest.approx(masses(task).sum(), rel=1e-12)


def test_frequencies_and_weights(task):
    ids = np.arange(30, 130)
    task.update_priorities(ids, ids % 10)
    batch = task.sample(100_000, pick=mr.Prioritized(beta=0.7))
    assert_numbered(batch)
    assert_frequencies(batch["ids"], {id: (id % 10) ** 0.5 for id in ids.tolist()})
    np.testing.assert_allclose(batch["weights"], (batch["ids"] % 10) ** (-0.5 * 0.7), rtol=1e-5)
    assert batch["weights"].dtype == np.float32 and task.sample(1, pick=PICK)["weights"].tolist() == [1]


def test_new_steps_get_the_largest_priority_so_far(task, path):
    task.update_priorities([50], [16])
    task.update_priorities([50], [1])
    task.add(one(130))
    with mr.open(path) as other:
        other["a"].extend(numbered(131, 133))
    assert masses(task).tolist() == [1] * 97 + [4] * 3


def test_a_late_update_is_skipped_and_hits_no_other_step(task):
    task.update_priorities([5, -1, 29], [100, float("nan"), 100])
    task.add(one(130))
    assert (masses(task) == 1).all()


@pytest.mark.parametrize("bad", [float("nan"), -1, float("inf"), 1e300])
def test_a_bad_priority_is_refused_and_none_is_changed(task, bad):
    with pytest.raises(errors.ArgumentError, match="the priority of step 41 is"):
        task.update_priorities([40, 41], [9, bad])
    assert (masses(task) == 1).all()


def test_other_refusals(task, buffer, path):
    with pytest.raises(errors.IdError, match="step 130 does not exist"):
        task.update_priorities([130], [1])
    with pytest.raises(errors.ArgumentError, match="one for each id"):
        task.update_priorities([40, 41], [1, 2, 3])
    with pytest.raises(errors.ArgumentError, match=r"has priorities with alpha 0\.5"):
        task.prioritize(0.6)
    with pytest.raises(errors.ArgumentError, match="has no priorities"):
        buffer.task("b").update_priorities([], [])
    with mr.open(path, "r") as reader:
        reader["a"].prioritize(0.5)  # It changes nothing, and so is allowed.
        with pytest.raises(errors.ReadOnlyError):
            reader["a"].update_priorities([40], [1])


def test_all_zero_priorities_are_an_error(task, buffer):
    task.update_priorities(range(30, 130), 0)
    for source in (task, buffer):
        with pytest.raises(errors.EmptyError, match="priority of zero"):
            source.sample(1, pick=PICK)
    task.update_priorities([129], [1e-300])
    assert set(task.sample(50, pick=PICK)["ids"]) == {129}
    with pytest.raises(errors.EmptyError, match="priority of zero"):
        task.sample(1, pick=PICK, view=mr.Sequence(2))


def test_a_window_has_its_first_steps_priority(task):
    view = mr.Sequence(10, stride=20)
    batch = task.read(view=view)
    assert batch["ids"][:, 0].tolist() == [40, 60, 80, 100, 120]
    # All other steps keep a priority that dwarfs these.
    task.update_priorities(batch["ids"], np.array([[1], [4], [9], [0], [16]]) * 1e-12)
    batch = task.sample(20_000, view=view, pick=mr.Prioritized(1))
    assert_frequencies(batch["ids"][:, 0], {40: 1, 60: 2, 80: 3, 120: 4})
    assert batch["weights"].shape == (20_000, 1) and batch["weights"].min() == pytest.approx(0.25)


def test_the_tree_follows_growth_eviction_and_other_handles_updates(buffer, path, tiny_chunks):
    rng = np.random.default_rng(0)
    task = buffer.task("b", capacity=20_000)
    task.prioritize(1)
    with mr.open(path, "r") as reader:
        for round in range(150):
            task.extend(x=np.zeros((rng.choice([1, 31, 2000]), 1), np.int8))
            ids = rng.integers(task.start, task.stop, rng.choice([1, 300, 1500, 9000]))
            task.update_priorities(ids, rng.random(len(ids)) ** 20)
            if round % 40 == 39:
                task.resize(rng.choice([7, 600, 9000]))
            assert_tree_is_right(task)
            if rng.random() < 0.4:
                assert_tree_is_right(reader["b"])
        task.resize(None)
        task.extend(x=np.zeros((20_000, 1), np.int8))
        task.update_priorities(np.arange(task.start, task.stop), 0)
        chosen = {int(id): weight for weight, id in enumerate(np.linspace(task.start, task.stop - 1, 30))}
        task.update_priorities(list(chosen), list(chosen.values()))
        assert_frequencies(reader["b"].sample(30_000, pick=PICK)["ids"], chosen)


def test_priorities_outlast_a_kill_and_lost_ones_become_the_largest(path):
    def work(buffer):
        task = buffer.task("a")
        task.prioritize(1)
        task.extend(numbered(0, 3))
        task.update_priorities([0], [8])
        buffer.flush()
        task.extend(numbered(3, 6))
        task.update_priorities([1, 3, 4], [0.5, 0, 2])

    run_and_die(path, work)
    with open(path / "a/_index/priorities/c.0", "r+b") as file:
        file.seek(4 * 5)
        file.write(bytes(4))
    for mode in ("r", "a"):
        with mr.open(path, mode) as buffer:
            assert masses(buffer["a"]).tolist() == [8, 0.5, 1, 0, 2, 8]
            assert_tree_is_right(buffer["a"])


@pytest.mark.slow
def test_actors_and_learners_are_killed(path):
    def act():
        task = mr.open(path, sync_every=0.05)["a"]
        while True:
            task.extend(x=np.ones(20))
            time.sleep(0.0005)

    def learn():
        task = mr.open(path, sync_every=0.05)["a"]
        while True:
            batch = task.sample(2000, pick=PICK)
            assert (batch["x"] == 1).all() and batch["weights"].max() == 1
            task.update_priorities(batch["ids"], 1 / (1 + batch["ids"] % 7))

    rng = random.Random(0)
    with mr.open(path) as buffer:
        task = buffer.task("a", capacity=20_000)
        task.prioritize(1)
        task.extend(x=np.ones(20_000))
        roles = [act, learn, learn]
        processes = [start(role) for role in roles]
        try:
            for _ in range(40):
                eventually(lambda stop=task.stop: task.stop > stop + 400)
                victim = rng.randrange(3)
                processes[victim].kill()
                processes[victim].join()
                assert processes[victim].exitcode == -signal.SIGKILL
                processes[victim] = start(roles[victim])
                task.sample(10, pick=PICK)
        finally:
            for process in processes:
                os.kill(process.pid, signal.SIGKILL)
                process.join()
        assert [process.exitcode for process in processes] == [-signal.SIGKILL] * 3
        assert_tree_is_right(task)
        found, ids = masses(task), np.arange(task.start, task.stop)
        updated = found == (1 / (1 + ids % 7)).astype(np.float32)
        assert (updated | (found == 1)).all() and updated.mean() > 0.5
        task.update_priorities(ids[:1], [5])
        assert_tree_is_right(task)
        assert buffer.verify() == []
