"""A selection's function means the same for as long as the selection lives, or is refused."""

import os
import pickle
import subprocess
import sys
from collections import deque
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import mmreplay as mr
from mmreplay import errors
from tests.sampling.test_selections import episodic, ids_of

LOWEST = 0


@pytest.fixture
def task(buffer):
    (task := buffer.task("a")).extend(episodic(0, 100))
    return task


def grow(task):
    task.extend(episodic(task.stop, task.stop + 10))


def is_recent(steps):
    return steps["actions"] >= LOWEST


def test_the_variable_of_a_loop_is_named(task):
    by_goal = {g: task.select(lambda steps: steps["actions"] % 2 == g) for g in (0, 1)}  # noqa: B023
    assert ids_of(by_goal[0]) == list(range(0, 100, 2))
    grow(task)
    with pytest.raises(errors.ArgumentError, match="`g`, which has been rebound from 0 to 1"):
        by_goal[0].sample(1)
    assert ids_of(by_goal[1]) == list(range(1, 110, 2))


@pytest.mark.parametrize(("kind", "column"), [("where", "actions"), ("episodes", "first_ids")])
def test_a_rising_version_is_named(task, kind, column):
    version = 2
    selection = task.select(**{kind: lambda rows: rows[column] >= version - 2})
    version = 49
    grow(task)
    with pytest.raises(errors.ArgumentError, match="`version`"):
        selection.sample(1)


def test_a_global_is_named_even_behind_another_function_or_in_a_pickle(task, monkeypatch):
    selections = [task.select(is_recent), task.select(lambda steps: ~is_recent(steps))]
    pickled = pickle.dumps(selections[0])
    monkeypatch.setitem(globals(), "LOWEST", 50)
    grow(task)
    for selection in (*selections, pickle.loads(pickled)):
        with pytest.raises(errors.ArgumentError, match="`LOWEST`"):
            len(selection)


class Learner:
    def __init__(self):
        self.version, self.updates = 0, 0

    def is_fresh(self, steps):
        return steps["actions"] >= self.version


def test_a_part_of_an_object_is_named_and_its_other_parts_may_change(task):
    learner, config, goals = Learner(), {"goal": 1, "step": 0}, {3}
    args = SimpleNamespace(limits=np.array([5]))
    selections = {
        "self.version": task.select(learner.is_fresh),
        r"config\['goal'\]": task.select(lambda steps: steps["actions"] == config["goal"]),
        "goals": task.select(lambda steps: np.isin(steps["actions"], list(goals))),
        "args.limits": task.select(lambda steps: steps["actions"] < args.limits),
    }
    learner.updates, config["step"], args.more = 1, 1, 1
    grow(task)
    assert [len(each) for each in selections.values()] == [110, 1, 1, 5]
    learner.version, config["goal"], args.limits[0] = 9, 2, 6
    goals.add(4)
    grow(task)
    for name, selection in selections.items():
        with pytest.raises(errors.ArgumentError, match=f"`{name}`"):
            len(selection)


def test_what_keeps_its_meaning_is_not_refused(task):
    limit, calls, seen = 10**6, 0, []

    def counting(steps):
        nonlocal calls
        calls += 1
        seen.append(len(steps["ids"]))
        return steps["actions"] < limit

    selections = [task.select(counting)]
    selections += [task.select(lambda steps, g=g: steps["actions"] % 2 == g) for g in (0, 1)]
    limit = int("1000000")
    for _ in range(2):
        grow(task)
        assert [len(each) for each in selections] == [task.stop, task.stop // 2, task.stop // 2]
    assert seen == [100, 10, 10]


def is_among(steps, wanted):
    return np.isin(steps["ids"] % 2, list(wanted))


@pytest.mark.parametrize(
    "make",
    [
        lambda wanted: lambda steps: is_among(steps, wanted),
        lambda wanted: partial(is_among, wanted=wanted),
        lambda wanted: partial(is_among, wanted=[*[7] * 200, *wanted]),
    ],
)
def test_functions_that_hold_different_sets_have_their_own_passes(task, make):
    pick, selections = mr.Shuffled(), [task.select(make({number})) for number in (0, 1)]
    drawn = [each.sample(5, pick=pick)["ids"] for _ in range(10) for each in selections]
    assert sorted(np.concatenate(drawn)) == list(range(100))


def test_a_function_is_the_same_in_every_process():
    program = """if True:
        import numpy as np
        from mmreplay._conditions.functions import UserFunction
        names = {"left", "right", "up", "down"}
        print(UserFunction(lambda e: np.isin(e["by"], list(names)) | (e["by"][0] in {"a", "b", "c"})))
    """
    found = {
        subprocess.check_output([sys.executable, "-c", program], env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "12"
    }
    assert len(found) == 1


def test_a_change_of_attrs_or_of_a_deque_is_refused(buffer, task):
    (settings := buffer.task("settings")).update_attrs(lowest=5)
    recent = deque([1], maxlen=1)
    by_attrs = task.select(lambda steps: steps["ids"] >= settings.attrs["lowest"])
    by_deque = task.select(lambda steps: np.isin(steps["ids"], recent))
    settings.update_attrs(lowest=7), recent.append(2), task.extend(episodic(100, 110))
    for selection, name in ((by_attrs, "lowest"), (by_deque, "recent")):
        with pytest.raises(errors.ArgumentError, match=name):
            len(selection)
