"""Selections, splits and discards draw from exactly their steps, whatever else happens to the task."""

import pickle
import signal
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import numpy as np
import pytest

import mmreplay as mr
from mmreplay import errors
from mmreplay._kernel import core
from tests.helpers import FORK, assert_frequencies, assert_numbered, assert_same, die, finish, numbered, start
from tests.sampling.expected import shares_priorities


def episodic(first, last, length=10):
    return numbered(first, last) | {"terminals": np.arange(first, last) % length == length - 1}


@pytest.fixture
def task(buffer):
    (task := buffer.task("a", capacity=200)).extend(episodic(0, 100))
    return task


def ids_of(source, **options):
    return source.read(**options)["ids"].tolist()


def test_a_set_of_ids_is_like_pythons():
    start = 100
    rng, found, wanted = np.random.default_rng(0), core.IdSet(start), set()
    for _ in range(150):
        first, count = int(rng.integers(0, 30_000)), int(rng.choice([1, 70, 9000]))
        flags = rng.random(count) < rng.choice([0, 0.001, 0.5, 1])
        found = found.copy() if rng.random() < 0.2 else found
        found.assign(first, flags.view(np.uint8))
        wanted = wanted - set(range(first, first + count)) | set((first + np.flatnonzero(flags)).tolist())
        start += int(rng.choice([0, 0, 0, 3, 1000]))
        found.drop_below(start)
        wanted = {id for id in wanted if id >= start}
        low, high = sorted(rng.integers(-5, 45_000, 2).tolist())
        inside = sorted(id for id in wanted if low <= id < high)
        for _ in range(3):  # The later searches mostly go by a table.
            assert found.at(np.arange(found.count(low, high)), low, high).tolist() == inside
        assert np.flatnonzero(found.contains(np.arange(45_000))).tolist() == sorted(wanted)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"where": lambda steps: steps["obs"][:, 0] % 25 == 3}, [3, 28, 53, 78]),
        ({"where": lambda steps: steps["ids"][:, None] < 2}, [0, 1]),
        ({"where": {"obs": 7, "terminals": False}}, [7]),
        ({"where": {"obs": [7, 7, 7]}}, [7]),
        ({"where": {"actions": 2.5}}, []),
        ({"where": [[5, 3], [5, -1]]}, [3, 5]),
        ({"where": {9, 4}}, [4, 9]),
        ({"where": []}, []),
        ({"episodes": [13, 19]}, range(10, 20)),
        ({"episodes": {"first_ids": 30, "terminated": True}}, range(30, 40)),
        ({"episodes": lambda e: e["returns"] >= np.quantile(e["returns"], 0.9)}, range(90, 100)),
        ({"episodes": True}, range(100)),
        ({"episodes": [13], "where": {"terminals": True}}, [19]),
        ({}, range(103)),
    ],
)
def test_ways_to_choose(task, options, expected):
    task.extend(episodic(100, 103))
    selection = task.select(**options)
    assert (ids_of(selection), len(selection), bool(selection)) == (list(expected), len(expected), True)
    assert selection.episodes()["first_ids"].tolist() == sorted(
        {id // 10 * 10 for id in expected if id < 100}
    )


def test_a_float_equals_what_was_stored_of_it_and_groups_nest(buffer):
    (task := buffer.task("a")).extend(info={"gravity": [0.1, 0.2, np.nan]})
    for where, id in (
        ({"info": {"gravity": 0.2}}, 1),
        ({("info", "gravity"): np.nan}, 2),
        (lambda s: s["info"]["gravity"] < 0.15, 0),
    ):
        assert ids_of(task.select(where)) == [id]


@pytest.mark.parametrize("every", [2, 500])
@pytest.mark.parametrize(
    "view", [None, mr.NStep(3, 0.5), mr.Sequence(4), mr.Sequence(3, pad=(2, 0), mask=True)], ids=str
)
def test_frequencies(path, buffer, every, view):
    """A half is drawn by proposing, and a five-hundredth under priorities from a list."""
    (task := buffer.task("a", capacity=40 * every)).extend(episodic(0, 20 * every))
    task.prioritize(1)
    selection = task.select(lambda steps: steps["actions"] // 4 % every == 0)
    with mr.open(path) as other:
        other["a"].extend(episodic(20 * every, 50 * every))
        other["a"].update_priorities(ids := np.arange(50 * every), ids % 3)
        other["a"].discard(20 * every)
    windows = task.read(view=view)["ids"]
    firsts = [int(row[row >= 0][0]) for row in windows.reshape(len(windows), -1)]
    assert 20 * every not in firsts
    names = [
        (first, row.tobytes()) for first, row in zip(firsts, windows, strict=True) if first // 4 % every == 0
    ]
    numbers = {name: number for number, (_, name) in enumerate(names)}
    newest = ids_of(selection)[-9]
    for pick, weight in (
        (None, lambda id: 1),
        (mr.Prioritized(), lambda id: id % 3),
        (mr.Recent(9), lambda id: id >= newest),
    ):
        if pick == mr.Prioritized() and shares_priorities(view):
            continue
        drawn = [numbers[row.tobytes()] for row in selection.sample(6000, view=view, pick=pick)["ids"]]
        assert_frequencies(drawn, {numbers[name]: weight(first) for first, name in names})
    one_pass = selection.sample(len(names), view=view, pick=mr.Shuffled())["ids"]
    assert sorted(numbers[row.tobytes()] for row in one_pass) == list(range(len(names)))


def test_the_best_episodes_change_with_the_task_and_its_labels(path, task):
    best = task.select(episodes=lambda e: e["returns"] >= np.sort(e["returns"])[-2])
    marked = task.select(episodes={"success": True})
    assert (ids_of(best), len(marked)) == (list(range(80, 100)), 0)
    with mr.open(path) as other:
        other["a"].extend(episodic(100, 115))
        assert ids_of(best) == list(range(90, 110))
        other["a"].end_episode()
        other["a"].label([5, 112], success=True)
        assert ids_of(marked) == [*range(10), *range(110, 115)]
        other["a"].discard(105)
        assert ids_of(best) == list(range(80, 100))
        other["a"].extend(episodic(115, 201))
        assert ids_of(marked) == list(range(110, 115))


def test_returns_follow_mutable_rewards(buffer):
    fields = {"rewards": mr.Field((), "float32", mutable=True), "terminals": mr.Field((), "bool")}
    (task := buffer.task("a", fields=fields)).extend(rewards=[0, 0, 1], terminals=[True] * 3)
    good = task.select(episodes=lambda e: e["returns"] > 0)
    task.update([0, 2], rewards=[5, 0])
    assert ids_of(good) == [0]
    with pytest.raises(errors.ArgumentError, match="rewards, which is mutable"):
        task.select({"rewards": 1})


def test_only_new_steps_are_judged_and_episodes_only_when_they_change(task):
    steps, tables = [], []
    selection = task.select(
        lambda s: steps.extend(s["ids"].tolist()) or s["ids"] >= 0,
        episodes=lambda e: tables.append(e) or e["lengths"] > 0,
    )
    for id in range(100, 112):
        task.add({name: array[0] for name, array in episodic(id, id + 1).items()})
        selection.sample(3), len(selection)
    assert steps == list(range(112)) and len(tables) == 2


def test_a_selection_of_episodes_takes_memory_by_the_episode(buffer):
    (task := buffer.task("a")).extend(terminals=np.arange(2_000_000) % 100_000 == 99_999)
    tracemalloc.start()
    try:
        selection = task.select(episodes=lambda e: np.arange(len(e["lengths"])) % 2 == 0)
        assert len(selection) == 1_000_000
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert held < 80_000


def test_a_split_never_moves_an_episode(path, buffer):
    task, sides = buffer.task("a", capacity=300), {}
    train, val = task.split(0.25, seed=3)
    with task.writer(3) as writer:
        for step in range(700):
            writer.add(episode=step // 7 * 3 + np.arange(3), terminals=[step % 7 == 6] * 3)
            if step % 20 == 0:
                with mr.open(path, "r") as reopened:
                    for parts in ((train, val), reopened["a"].split(0.25, seed=3)):
                        assert sorted(ids_of(parts[0]) + ids_of(parts[1])) == ids_of(task)
                        for side, part in enumerate(parts):
                            assert all(
                                sides.setdefault(each, side) == side
                                for each in part.read()["episode"].tolist()
                            )
    assert_frequencies(list(sides.values()), {0: 3, 1: 1})
    assert ids_of(task.split(0.25, seed=4)[1]) != ids_of(val)


def test_the_hash_of_a_split_is_for_good(task):
    def mixed(value):
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            value = (value ^ value >> shift) * factor % 2**64
        return value ^ value >> 31

    def hashed(first_id, seed):
        return mixed((mixed(seed) + (first_id + 1) * 0x9E3779B97F4A7C15) % 2**64)

    assert hashed(0, 0) == 0xE220A8397B1DCDAF  # SplitMix64's first output.
    for seed in (0, 7, 2**64 - 1):
        wanted = [first for first in range(0, 100, 10) if hashed(first, seed) >> 11 < 0.6 * 2**53]
        assert wanted and task.split(0.6, seed)[1].episodes()["first_ids"].tolist() == wanted


def test_a_split_by_count(task):
    task.extend(episodic(100, 104))
    train, val = task.select(episodes=lambda e: e["first_ids"] >= 0).split(3)
    everything = task.split(3)
    for more in range(104, 400, 37):
        assert len(val.episodes()["lengths"]) == 3 and len(val) == 30 and ids_of(val) == ids_of(everything[1])
        assert sorted(ids_of(everything[0]) + ids_of(val)) == ids_of(task)
        assert sorted(ids_of(train) + ids_of(val)) == ids_of(task.select(episodes=True))
        task.extend(episodic(more, more + 37))


def test_no_window_runs_on_into_an_episode_that_is_left_out(task):
    task.discard(15)
    view = mr.Sequence(4, cross_episodes=True)
    assert {row[0] for row in task.sample(3000, view=view)["ids"].tolist()} == {*range(7), *range(20, 97)}
    for side in task.split(0.5):
        for view in (mr.Sequence(4, cross_episodes=True), mr.Sequence(12, pad=True, cross_episodes=True)):
            assert set(side.read(view=view)["ids"].ravel().tolist()) <= {-1, *ids_of(side)}
    assert task.select([9]).sample(1, view=mr.History(2))["history"]["ids"].tolist() == [[7, 8]]


def test_what_discarding_changes_and_what_not(buffer, task):
    task.extend(episodic(100, 103))
    task.discard([15, 101])
    task.extend(episodic(103, 205))
    kept = [*range(5, 10), *range(20, 100), *range(110, 205)]
    assert (len(task), task.start, task.stop, ids_of(task)) == (len(kept), 5, 205, kept)
    assert_numbered(task.read([15, 101]))
    assert task.stats("actions")["mean"] == pytest.approx(np.mean(kept))
    assert set(task.sample(5000)["ids"]) == set(buffer.sample(5000)["ids"]) == set(kept)
    assert set(buffer.sample_tasks(2, 3000)["ids"].ravel()) == set(kept)
    assert set(buffer.sample(900, pick=mr.Recent(100))["ids"]) <= set(kept[-100:])
    assert 10 not in task.episodes()["first_ids"]
    table = task.episodes(all=True)
    assert table["first_ids"][table["discarded"]].tolist() == [10, 100]
    task.extend(episodic(205, 213))  # The first of them is partly evicted now.
    assert ids_of(task)[0] == 20
    task.label([15, 101], discarded=False)
    assert ids_of(task) == list(range(13, 213))
    task.discard(13)
    assert ids_of(task)[0] == 20


def test_positions(task):
    task.resize(95)
    task.discard(10)
    assert_same(task[0], task.read(5))
    assert [task[5]["ids"], task[-1]["ids"], task[np.int64(2)]["ids"]] == [20, 99, 7]
    assert task[3:7]["ids"].tolist() == [8, 9, 20, 21] and task[::-40]["ids"].tolist() == [99, 59, 9]
    assert task.select({"terminals": True})[[0, -1]]["actions"].tolist() == [9, 99]
    assert task[200:]["obs"].shape == (0, 3)
    for index in (85, -86, 10**30):
        with pytest.raises(IndexError, match="out of range for 85 steps"):
            task[index]
    for index in ("obs", 1.5, slice("a", None), slice(0, 5, 0)):
        with pytest.raises(errors.ArgumentTypeError):
            task[index]


def test_priorities_are_read_back(task):
    with pytest.raises(errors.ArgumentError, match="prioritize"):
        task.priorities()
    task.prioritize(0.5)
    (selection := task.select([1, 2, 3])).update_priorities([1, 2], [9, 0])
    np.testing.assert_allclose(task.priorities([[1, 2], [3, 4]]), [[9, 0], [1, 1]], rtol=1e-6)
    np.testing.assert_allclose(selection.priorities(), [9, 0, 1], rtol=1e-6)
    assert task.priorities().shape == (100,)
    with pytest.raises(errors.IdError):
        task.priorities([100])


def test_quantiles(buffer, monkeypatch):
    values = np.random.default_rng(0).standard_cauchy((50_000, 2))
    (task := buffer.task("a")).extend(group={"x": values})
    stats = task.select(lambda s: s["ids"] % 2 == 0).stats("group", quantiles=(0.01, 0.99))["x"]
    assert_same(stats["quantiles"], np.quantile(values[::2], (0.01, 0.99), axis=0))
    assert stats["quantile_error"] == 0 and (stats["max"] == values[::2].max(axis=0)).all()
    monkeypatch.setattr("mmreplay._engine.query.statistics.MOST_SAMPLED_ROWS", 5000)
    stats = task.stats(("group", "x"), quantiles=0.3)
    assert 0 < np.abs((values < stats["quantiles"]).mean(axis=0) - 0.3).max() < stats["quantile_error"] < 0.03
    assert "quantiles" not in task.stats(("group", "x"))
    for wrong in (5, (0.5, -1), [], "median", [[0.5]], np.nan):
        with pytest.raises(errors.ArgumentError, match="quantiles"):
            task.stats("group", wrong)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"where": lambda s: s["rewards"] > 1000},
            "0 of its 100 steps are selected: 0 steps meet where=<lambda>",
        ),
        ({"episodes": lambda e: e["lengths"] > 10}, "keeps 0 of 9 ended episodes; 1 episodes are discarded"),
        ({"episodes": {"sucess": True}}, "no episode has the label 'sucess'"),
    ],
)
def test_an_empty_selection_says_what_it_left_out(task, options, message):
    task.discard(0)
    task.prioritize()
    selection = task.select(**options)
    for pick in (None, mr.Prioritized(), mr.Shuffled(), mr.Recent(3)):
        with pytest.raises(errors.EmptyError, match=message):
            selection.sample(1, pick=pick)
    with pytest.raises(errors.EmptyError, match=message):
        selection.stats("obs")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda task: task.select(lambda s: 1 / 0), "where= raised ZeroDivisionError"),
        (
            lambda task: task.select(lambda s: s["obs"] > 0),
            r"bool for each step, of shape \(100,\), not bool of shape \(100, 3\)",
        ),
        (lambda task: task.select(lambda s: s["actions"]), "not int64"),
        (lambda task: task.select(lambda s: None), "returned is None"),
        (lambda task: task.select(lambda s: s["reward"] > 0), "has no field reward;"),
        (
            lambda task: task.select(episodes=lambda e: e["return"] > 0),
            "the columns are first_ids, lengths, returns",
        ),
        (lambda task: task.select(episodes=lambda e: True), "bool for each episode"),
        (lambda task: task.select({"actions": [1, 2]}), "pass a filter"),
        (lambda task: task.select(episodes={"lengths": "ten"}), "but the column is int64"),
        (lambda task: task.select(np.ones(100, bool)), "a function, a dict of values or ids"),
        (lambda task: task.select(episodes=False), "a function, a dict of values or ids"),
        (lambda task: task.select([100]), "step 100 does not exist"),
        (lambda task: task.select([1]).read([2]), "step 2 is not in this selection"),
        (lambda task: task.split(1.0), "between 0 and 1"),
        (lambda task: task.split(11), "only 10 have ended"),
        (lambda task: task.split(True), "whole number"),
        (lambda task: task.sample((2, -1)), "each size in n"),
        (lambda task: task.sample((2**30, 2**30, 0)), "the product of n"),
    ],
)
def test_refusals(task, call, message):
    with pytest.raises(mr.Error, match=message):
        call(task)


def test_a_function_that_fails_later_or_changes_its_input_harms_nothing(task):
    broken = []

    def judge(columns):
        mask = (
            next(iter(columns.values())).reshape(
                len(columns["terminals" if "ids" in columns else "lengths"]), -1
            )[:, 0]
            >= 50
        )
        for array in columns.values():
            array[...] = 0
        return mask if not broken else broken[0]

    for selection in (task.select(judge), task.select(episodes=judge)):
        task.extend(episodic(task.stop, task.stop + 10))
        broken.append("no mask")
        with pytest.raises(errors.ArgumentError, match="returned is 'no mask'"):
            selection.sample(1)
        broken.clear()
        assert ids_of(selection) == list(range(50, task.stop))
        assert_numbered(selection.read())


def is_even(episodes):
    return episodes["first_ids"] % 20 == 0


def test_it_pickles_forks_and_outlasts_a_change_of_fields(task):
    selection = task.select(episodes=is_even).split(0.5)[0]
    wanted, pick = ids_of(selection), mr.Shuffled()
    first = selection.sample(7, pick=pick)["ids"].tolist()
    task.sample(50, pick=pick)  # Each source has a pass of its own.
    copy, pick = pickle.loads(pickle.dumps((selection, pick)))
    assert sorted(first + copy.sample(len(wanted) - 7, pick=pick)["ids"].tolist()) == wanted
    finish(start(lambda: assert_same(selection.read(), task.read(wanted))))
    task.add_field("more", mr.Field((), "int8", default=1))
    assert selection.read()["more"].tolist() == [1] * len(wanted)
    task.clear()
    assert len(selection) == 0


def keep_writing(path, stop):
    task = mr.open(path)["a"]
    while not stop.is_set():
        ids = task.extend(episodic(task.stop, task.stop + 40))
        task.label(ids[::10], odd=ids[::10] % 20 == 10)
    die()


def test_threads_draw_while_another_process_writes_labels_and_evicts(tiny_chunks, path, buffer):
    (task := buffer.task("a", capacity=400)).extend(episodic(0, 400))
    task.label(np.arange(10, 400, 20), odd=True)
    selections = [task.select(episodes={"odd": True}), task.select(lambda s: s["actions"] % 20 >= 10)]
    writer = start(keep_writing, path, stop := FORK.Event())

    def draw(selection, view):
        while (batch := selection.sample(32, view=view))["ids"].max() < 12_000:
            assert_numbered(batch)
            assert (batch["ids"] % 20 >= 10).all()
            assert (selection.read()["ids"] % 20 >= 10).all()

    try:
        with ThreadPoolExecutor() as pool:
            list(pool.map(draw, selections * 2, [None, None, mr.Episode(), mr.Sequence(3)]))
    finally:
        stop.set()
        finish(writer, -signal.SIGKILL)
    assert ids_of(selections[1]) == [id for id in range(task.start, task.stop) if id % 20 >= 10]
    assert ids_of(selections[0]) == ids_of(task.select(episodes={"odd": True}))


def test_summaries_in_a_notebook_keep_text_as_text(buffer, task):
    odd = buffer.task("<b>$x$", attrs={"<i>": 1})
    odd.add({"<u>": 1, "terminals": True})
    odd.label(0, **{"<s>": 1})
    task.discard(0)
    task.consumer("learner")
    assert "90, of 100 ever added" in (html := task._repr_html_()) and "learner at 0" in html
    assert "10 of 100" in task.select(episodes=[10])._repr_html_()
    for html in (buffer._repr_html_(), odd._repr_html_(), odd.select({"<u>": 1})._repr_html_()):
        assert "&lt;b&gt;" in html and not any(tag in html for tag in ("<i>", "<u>", "<s>", "$x$"))
    buffer.close()
    assert "closed" in buffer._repr_html_()


@pytest.mark.parametrize("first", [0.2, 400])
def test_a_side_is_split_again_by_other_hashes(buffer, first):
    (task := buffer.task("many")).extend(terminals=np.ones(2000, bool))
    for side in task.split(first):
        assert_frequencies(np.isin(ids_of(side), ids_of(side.split(0.2)[1])), {False: 4, True: 1})


def is_in_class(columns, number):
    return columns["ids"] % 2 == number


def test_selections_that_one_loop_has_made_have_their_own_passes(task):
    for make in (lambda n: lambda steps: steps["ids"] % 2 == n, lambda n: partial(is_in_class, number=n)):
        pick, selections = mr.Shuffled(), [task.select(make(number)) for number in (0, 1)]
        drawn = [each.sample(5, pick=pick)["ids"] for _ in range(10) for each in selections]
        assert sorted(np.concatenate(drawn)) == list(range(100))


def test_a_window_that_is_read_enters_no_episode_that_is_left_out(task):
    selection, view = task.select(episodes=[0, 20]), mr.Sequence(4, cross_episodes=True)
    assert selection.read([6], view=view)["ids"].tolist() == [[6, 7, 8, 9]]
    with pytest.raises(errors.IdError, match="cannot start"):
        selection.read([8], view=view)


def test_positions_and_consumers_keep_up_with_evictions(buffer):
    (task := buffer.task("busy", capacity=300)).extend(terminals=np.ones(10, bool))
    task.discard(0)
    queue, taken = task.consumer("learner"), 0

    def write():
        while task.stop < 60_000:
            task.extend(terminals=np.ones(37, bool))

    (writer := threading.Thread(target=write)).start()
    while writer.is_alive():
        assert task[0]["terminals"] and (np.diff(task[:]["ids"]) == 1).all()
        with suppress(errors.WaitTimeoutError):
            taken += len(queue.take(5, timeout=0)["ids"])
    assert queue.position - taken - queue.missed in (0, 1)  # The discarded step may count as missed.


def test_an_open_episode_stays_discarded_through_clear(buffer):
    (task := buffer.task("open")).extend(x=np.arange(5))
    task.discard(0)
    task.clear()
    task.extend(x=np.arange(5))
    assert len(task) == 0


def test_labels_keep_their_meaning(buffer, task):
    task.label(0, rate=np.float32(0.1), serial=2**60 + 1)
    assert len(task.select(episodes={"rate": 0.1})) == 10
    with pytest.raises(errors.ArgumentError, match="too large to become floats"):
        task.label(10, serial=0.5)
    for values, message in (({"name": ["a", "b"]}, "pass a filter"), ({"discarded": True}, "all=True")):
        with pytest.raises(errors.ArgumentError, match=message):
            task.select(episodes=values)
    (copy := buffer.task("copy")).extend(episodic(0, 10))
    copy.label(0, rate="fast")
    with pytest.raises(errors.ArgumentError, match="is text"):
        copy.extend_from(task)
    assert len(copy) == 10
