"""Filters as text, and what a missing label matches."""

import pickle

import numpy as np
import pytest

import mmreplay as mr
from mmreplay import errors
from tests.sampling.test_selections import episodic, ids_of


@pytest.fixture
def steps(buffer):
    task = buffer.task("steps")
    ids = np.arange(6)
    task.extend(
        version=45 + ids,
        share=(ids / 10).astype(np.float32),
        serial=2**62 + ids,
        obs={"arm": np.stack([ids, -ids], axis=1)},
        said=["a", "b", "a b", "", "B", "a"],
        terminals=ids % 3 == 2,
    )
    return task


@pytest.fixture
def task(buffer):
    """Of its five episodes, the last two have no label."""
    (task := buffer.task("a")).extend(episodic(0, 50))
    task.label([0, 10, 20], quality=[0, 2, 5], operator=["left", "", "right"], private=[True, False, False])
    return task


def first_ids(selection):
    return selection.episodes()["first_ids"].tolist()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("version >= 47", [2, 3, 4, 5]),
        ("\ufeffVersion\xa0≥ 47.0\r\n", [2, 3, 4, 5]),
        ("46 < version <= 48", [2, 3]),
        ("version between 46 and 47 or ids = 5", [1, 2, 5]),
        ("(version > 45) & ~terminals", [1, 3, 4]),
        ("version > 46 and terminals or ids = 0", [0, 2, 5]),
        ("version not in (45, 47.0, 48.5, 1e30)", [1, 3, 4, 5]),
        ("share = 0.1", [1]),
        ("share <= 0.3", [0, 1, 2, 3]),
        (f"serial = {2**62 + 1}", [1]),
        ("obs/arm[1] < -3", [4, 5]),
        ("obs['arm'][0] = 1", [1]),
        ("said = a or said = 'a b'", [0, 2, 5]),
        ("said in (b, '')", [1, 3]),
    ],
)
def test_a_filter_of_steps(steps, text, expected):
    assert ids_of(steps.select(text)) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("versoin > 1", "has no field versoin"),
        ("returns > 1", "pass episodes="),
        ("obs/arm > 1", r"name one element, such as obs/arm\[0\]"),
        ("obs/arm[2] > 1", r"has the shape \(2,\)"),
        ("obs > 1", "is a group"),
        ("version > share", "version is a number"),
        ("version > 45 + 1", "where it needs and, or"),
        ("version", "compare it with a value"),
    ],
)
def test_a_wrong_filter_is_refused(steps, text, message):
    with pytest.raises(errors.ArgumentError, match=message):
        steps.select(text)


def test_a_filter_follows_the_task_and_pickles_and_compares(task):
    selection = task.select("actions >= 47", episodes="lengths = 10")
    copy = pickle.loads(pickle.dumps(selection))
    assert len({selection, copy, task.select("actions>=47", episodes="(lengths == 10)")}) == 1
    assert selection != task.select("actions >= 48", episodes="lengths = 10")
    task.extend(episodic(50, 65))
    assert ids_of(selection) == ids_of(copy) == list(range(47, 60))


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("quality < 3", [0, 10]),
        ("not quality >= 3", [0, 10]),
        ("quality != 2", [0, 20]),
        ("quality is missing", [30, 40]),
        ("quality < 1 or first_ids = 40", [0, 40]),
        ("operator != left", [10, 20]),
        ("not private", [10, 20, 30, 40]),
        ("not privat", []),
        ("privat is missing", []),
        ({"quality": 0}, [0]),
        ({"quality": np.nan}, [30, 40]),
        ({"operator": ""}, [10]),
        ({"private": False}, [10, 20, 30, 40]),
        ({"privat": False}, []),
        (lambda episodes: episodes["quality"] < 3, [0, 10]),
    ],
)
def test_a_missing_label_matches_nothing(task, condition, expected):
    assert first_ids(task.select(episodes=condition)) == expected


@pytest.mark.parametrize("condition", [{"privat": False}, "not privat"])
def test_the_error_for_a_misspelt_label_lists_the_labels(task, condition):
    selection = task.select(episodes=condition)
    with pytest.raises(
        errors.EmptyError, match=r"no episode has the label 'privat'.*quality, operator, private"
    ):
        selection.sample(1)
    task.label(0, privat=True)
    assert first_ids(selection) == [10, 20, 30, 40]


def test_whole_numbers_stay_exact_beside_missing_ones(task):
    task.label(0, serial=2**60 + 1)
    assert task.episodes()["serial"][0] == 2**60 + 1 and np.isnan(task.episodes()["serial"][1])
    assert task.select(episodes=[0]).episodes()["serial"].dtype == np.int64
    assert first_ids(task.select(episodes=f"serial = {2**60}")) == []


def test_texts_that_differ_late_have_their_own_passes(buffer):
    texts, pick = ["x" * 300 + end for end in "ab"], mr.Shuffled()
    (task := buffer.task("long")).extend(said=texts * 50)
    for make in (lambda text: {"said": text}, lambda text: f"said = {text}"):
        selections = [task.select(make(text)) for text in texts]
        drawn = [each.sample(5, pick=pick)["ids"] for _ in range(10) for each in selections]
        assert sorted(np.concatenate(drawn)) == list(range(100))


@pytest.mark.parametrize("text", ["hand == None", "hand = missing", "hand != NULL", "success is missing"])
def test_a_test_for_absence_that_would_always_fail_is_refused(buffer, text):
    (task := buffer.task("a")).extend(terminals=[True, True])
    task.label(0, hand="None", success=True)
    with pytest.raises(errors.ArgumentError, match="missing"):
        task.select(episodes=text)
    assert len(task.select(episodes="hand = 'None' and lengths => 1")) == 1
