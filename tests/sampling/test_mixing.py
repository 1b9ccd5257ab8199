import numpy as np
import pytest

import mmreplay as mr
from mmreplay import errors
from mmreplay._util import trees
from tests.helpers import assert_frequencies, assert_same


def steps(count, base):
    return {"x": base + np.arange(count), "rewards": np.ones(count), "terminals": np.arange(count) % 5 == 4}


@pytest.fixture
def buffer(buffer):
    buffer.task("real").extend(steps(10, 0))
    buffer.task("empty")
    buffer.task("model").extend(dict(reversed(steps(1000, 20_000).items())))
    return buffer


def assert_right(batch):
    ids = batch["ids"]
    task_ids = batch["task_ids"].reshape(batch["task_ids"].shape + (1,) * (ids.ndim - batch["task_ids"].ndim))
    assert (batch["x"] == np.where(ids >= 0, 10_000 * task_ids + ids, 0)).all()


def test_shares_are_exact_and_grouped(buffer):
    batch = buffer.sample(64, mix={"real": 1, "model": 3, "empty": 0})
    assert batch["task_ids"].tolist() == [0] * 16 + [2] * 48
    assert_right(batch)
    for _ in range(100):
        assert (
            buffer.sample(100, mix={"model": 0.93, "real": 0.07})["task_ids"].tolist() == [2] * 93 + [0] * 7
        )


def test_a_fractional_remainder_is_drawn_at_random(buffer):
    counts = [(buffer.sample(10, mix={"real": 1, "model": 7})["task_ids"] == 0).sum() for _ in range(2000)]
    assert_frequencies(counts, {1: 3, 2: 1})


@pytest.mark.parametrize("n", [200_000, 2000])
def test_without_a_mix_every_step_is_equally_likely_in_every_row(buffer, n):
    batch = buffer.sample(n)
    assert_right(batch)
    assert_frequencies(batch["x"][: n // 2], dict.fromkeys([*range(10), *range(20_000, 21_000)], 1))


def test_without_a_mix_every_window_is_equally_likely(buffer):
    buffer["real"].extend(x=np.arange(10, 310), rewards=np.ones(300), terminals=np.zeros(300))
    batch = buffer.sample(50_000, view=mr.Sequence(5))
    assert_right(batch)
    assert_frequencies(batch["x"][:, 0], dict.fromkeys([0, 5, *range(10, 306), *range(20_000, 21_000, 5)], 1))
    assert set(buffer.sample(50, view=mr.Sequence(299))["x"][:, 0]) == {10, 11}


def test_picks_across_tasks(buffer):
    assert_frequencies(buffer.sample(4000, pick=mr.Recent(2))["x"], dict.fromkeys([8, 9, 20_998, 20_999], 1))
    pick = mr.Shuffled()
    drawn = np.concatenate([buffer.sample(101, pick=pick)["x"] for _ in range(10)])
    assert sorted(drawn) == [*range(10), *range(20_000, 21_000)]
    drawn = np.concatenate([buffer.sample(8, mix={"real": 1, "model": 3}, pick=pick)["x"] for _ in range(5)])
    assert len(set(drawn)) == 40
    buffer.sample(5, pick=pick)
    buffer.drop("model")
    assert set(buffer.sample(30, pick=pick)["x"]) == set(range(10))


def test_priorities_across_tasks(buffer):
    for name in ("real", "model"):
        buffer[name].prioritize(1)
    everything = buffer.sample(1010, pick=mr.Shuffled())
    priorities = {0: 1, 1: 3, 20_000: 2, 20_001: 10}
    buffer.update_priorities(everything, [priorities.get(x, 0) for x in everything["x"]])
    batch = buffer.sample(20_000, pick=mr.Prioritized(1))
    assert_frequencies(batch["x"], priorities)
    np.testing.assert_allclose(batch["weights"], [1 / priorities[x] for x in batch["x"]], rtol=1e-6)

    batch = buffer.sample(20_000, mix={"real": 1, "model": 1}, pick=mr.Prioritized(1))
    chances = {0: 1 / 4, 1: 3 / 4, 20_000: 2 / 12, 20_001: 10 / 12}
    assert_frequencies(batch["x"], chances)
    weights = np.array([1 / (chances[x] * (10 if x < 10 else 1000)) for x in batch["x"]])
    np.testing.assert_allclose(batch["weights"], weights / weights.max(), rtol=1e-6)

    with pytest.raises(errors.ArgumentError, match="priority of step"):
        buffer.update_priorities(batch, np.where(batch["task_ids"] == 0, 0, -1))
    buffer.update_priorities(buffer.sample_tasks(["model"], 3, view=mr.Sequence(2)), np.zeros((1, 3)))
    assert set(buffer["real"].sample(100, pick=mr.Prioritized())["x"]) == {0, 1}


@pytest.mark.parametrize(
    "view", [None, mr.NStep(2, 1), mr.History(2), mr.Sequence(3, pad=True), mr.Episode()]
)
def test_each_row_is_what_its_task_would_give(buffer, view):
    buffer["real"].extend(x=np.arange(10, 18), rewards=np.ones(8), terminals=np.arange(8) == 7)
    for batch, axes in (
        (buffer.sample(300, view=view), 1),
        (buffer.sample(40, mix={"model": 1, "real": 1}, view=view), 1),
        (buffer.sample_tasks(["real", "model", "real"], 20, view=view), 2),
    ):
        assert_right(batch)
        task_ids = batch.pop("task_ids")
        assert task_ids.ndim == axes
        sized = mr.Episode(batch["ids"].shape[-1]) if view == mr.Episode() else view
        for name in ("real", "model"):
            flat = trees.flatten(batch)
            rows = trees.nest((path, array[task_ids == buffer[name].id]) for path, array in flat.items())
            firsts = rows["ids"][:, 0] if rows["ids"].ndim > 1 else rows["ids"]
            assert_same(rows, buffer[name].read(firsts, view=sized))


def test_sample_tasks_draws_from_the_tasks_that_have_data(buffer):
    batch = buffer.sample_tasks(2000, 3)
    assert batch["x"].shape == batch["task_ids"].shape == (2000, 3)
    assert_right(batch)
    assert (batch["task_ids"] == batch["task_ids"][:, :1]).all()
    assert_frequencies(batch["task_ids"][:, 0], {0: 1, 2: 1})
    assert buffer.sample_tasks(2000, 3, out=batch) is batch
    assert_right(batch)
    buffer["real"].extend(x=np.arange(10, 18), rewards=np.ones(8), terminals=np.zeros(8))
    assert (buffer.sample_tasks(20, 2, view=mr.Sequence(8))["task_ids"] == 0).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda buffer: buffer.sample(8, mix={"real": 1000, "empty": 1}), "task 'empty' is empty"),
        (lambda buffer: buffer.sample(8, mix={"unreal": 1}), "no task 'unreal'"),
        (lambda buffer: buffer.sample(8, mix={"real": -1}), "the share of 'real'"),
        (lambda buffer: buffer.sample(8, mix={}), "a share above zero"),
        (lambda buffer: buffer.sample(8, mix=["real"]), "mix must be a dict"),
        (lambda buffer: buffer.sample(8, view=mr.Sequence(6)), "tasks 'real', 'model' have no episode"),
        (lambda buffer: buffer.sample_tasks(2, 8, view=mr.Sequence(6)), "has no episode"),
        (lambda buffer: buffer.sample_tasks(["empty"], 8), "is empty"),
        (lambda buffer: buffer.sample_tasks("real", 8), "a list of at least one name"),
        (lambda buffer: buffer.sample_tasks(0, 8), "at least 1"),
        (lambda buffer: buffer.update_priorities(buffer["real"].sample(2), [1, 1]), "task_ids"),
    ],
)
def test_refusals(buffer, call, message):
    with pytest.raises(mr.Error, match=message):
        call(buffer)


def test_fields_that_differ_are_an_error_unless_left_out(buffer):
    buffer["empty"].add(x=10_000, rewards=[1.0, 2.0])
    with pytest.raises(
        errors.ArgumentError, match=r"rewards is float64 \(\) in task 'real', but float32 \(2,\)"
    ):
        buffer.sample(1)
    assert_right(buffer.sample(3000, fields="x"))


def test_an_empty_buffer_says_so(tmp_path):
    with mr.open(tmp_path / "other") as buffer, pytest.raises(errors.EmptyError, match="buffer is empty"):
        buffer.sample(1)


def test_an_empty_task_with_other_fields_is_passed_over(buffer):
    buffer.task("other", fields={"y": mr.Field((), int)})
    for _ in range(20):
        assert_right(buffer.sample_tasks(3, 2))


def test_steps_that_start_no_window_do_not_tilt_the_weights(buffer):
    for name, length in (("short", 10), ("long", 500)):
        task = buffer.task(name)
        task.prioritize(1)
        task.extend(terminals=np.arange(5000) % length == length - 1)
        task.update_priorities(task.episodes()["first_ids"], 0.1)
    batch = buffer.sample(64, mix={"short": 1, "long": 1}, view=mr.Episode(4), pick=mr.Prioritized(1))
    np.testing.assert_allclose(batch["weights"], 1, rtol=1e-6)
