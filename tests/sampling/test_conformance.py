"""Every pick and every view, through every kind of source. To test a new one, add it to `PICKS` or `VIEWS`.

Each source holds the same 40 steps in ten episodes, spread in its own way. `steps` has their fields, of
which `x` numbers them from 0 to 39, in the order of their writing.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from typing import NamedTuple

import numpy as np
import pytest

import mmreplay as mr
from mmreplay import errors
from mmreplay._api.internal import steps_of
from mmreplay._util.trees import flatten_batch
from mmreplay.types import Pick, View
from tests.helpers import assert_frequencies, extra
from tests.sampling.examples import ByAge, ByField, EvenIds, SoFar
from tests.sharding.local_cluster import open_sharded


class PickCase(NamedTuple):
    """`make()` returns a new pick. `chance(x, age)` returns numbers in proportion to some steps' chances.

    A step's `age` is the number of later steps in its task, or in its shard's part of the task.
    """

    make: Callable
    chance: Callable = lambda x, age: np.ones(len(x))


PICKS = {
    "default": PickCase(lambda: None),
    "recent": PickCase(lambda: mr.Recent(10)),  # The tests apply a pick's `newest` themselves.
    "prioritized": PickCase(lambda: mr.Prioritized(0.5), lambda x, age: x % 3),
    "shuffled": PickCase(mr.Shuffled),
    "by field": PickCase(lambda: ByField("score"), lambda x, age: x % 4),
    "by age": PickCase(ByAge, lambda x, age: 1 / (1 + age)),
    "even ids": PickCase(EvenIds, lambda x, age: 1 - x % 2),
}
VIEWS = [
    mr.NStep(3, 0.5),
    mr.History(2),
    mr.Sequence(3, stride=2),
    mr.Sequence(4, pad=True),
    mr.Sequence(4, pad=(2, 1), mask=True),
    mr.Episode(),
    mr.Episode(3),
    mr.Offsets({"obs": [-1, 2]}),
    mr.Future(1),
    mr.Hindsight(np.subtract, "episode", ratio=0.5),
    SoFar(),
]

EPISODE_LENGTHS = [2, 6, 4, 3, 5, 4, 1, 7, 2, 6]
LAST_STEPS = np.cumsum(EPISODE_LENGTHS) - 1
ALL, FIRST_HALF, SECOND_HALF = range(40), range(20), range(20, 40)
LEFT_OUT = range(100, 106)  # This is one more episode, which no source may ever give.
GOALS = {"achieved_goal": mr.Field((), "float64"), "desired_goal": mr.Field((), "float64")}
FIELDS = {
    "x": mr.Field((), "int64"),
    "obs": GOALS,
    "next_obs": GOALS,
    "rewards": mr.Field((), "float32"),
    "terminals": mr.Field((), "bool"),
    "score": mr.Field((), "float32", mutable=True),
    "said": mr.Field((), "str"),
    "points": mr.Field((None,), "int16"),
}


def steps(numbers):
    x = np.array(numbers)
    return {
        "x": x,
        "obs": {"achieved_goal": x, "desired_goal": -x},
        "next_obs": {"achieved_goal": x + 1, "desired_goal": -x - 1},
        "rewards": x / 4,
        "terminals": np.isin(x, [*LAST_STEPS, LEFT_OUT[-1]]),
        "score": x % 4,
        "said": [f"step {each}" for each in x],
        "points": [[each] * (each % 3) for each in x],
    }


class Spread:
    """A source, and where its steps lie."""

    def __init__(self):
        self.source = None
        self.tasks = {}  # By a task's number in the batch, a list of the `x` in each of its parts.
        self.x_of_id = {}  # By that number and an id.
        self.has_equal_shares = False  # Whether each task gets as many rows, whatever its steps' chances.

    def fill(self, buffer, name, *parts, number=0, left_out=None):
        """Make a task with a part on each shard. `left_out` is "discarded" or "selected" away."""
        task = buffer.task(name, fields=FIELDS)
        task.prioritize(1)
        self.tasks[number] = parts
        for shard, part in enumerate(parts):
            with task.writer(**({"shard": shard} if len(parts) > 1 else {})) as writer:
                unwanted = writer.extend(steps(LEFT_OUT)) if left_out else []
                ids = writer.extend(steps(part))
            task.update_priorities(ids, np.array(part) % 3)
            self.x_of_id |= {(number, id): x for id, x in zip(ids.tolist(), part, strict=True)}
            if left_out == "discarded":
                task.discard(unwanted)
        return task.select("x < 100") if left_out == "selected" else task

    def masses(self, case, x):
        ages = {x: part[-1] - x for parts in self.tasks.values() for part in parts for x in part}
        return case.chance(x, np.array([ages[each] for each in x.tolist()])).astype(float)

    def chances(self, case, starts):
        """Return the chance of each `x`, if only those in `starts` begin a window."""
        newest, chances = getattr(case.make(), "newest", None), {}
        for parts in self.tasks.values():
            fraction = 1 if newest is None else newest / sum(map(len, parts))
            x = np.array([x for part in parts for x in part[-round(len(part) * fraction) :] if x in starts])
            own = self.masses(case, x)
            own /= own.sum() if self.has_equal_shares else 1
            chances |= dict(zip(x.tolist(), own.tolist(), strict=True))
        return chances


def build(kind, folder, stack):
    spread, is_sharded = Spread(), kind.startswith("sharded")
    buffer = stack.enter_context(open_sharded(folder, 2, seed=0) if is_sharded else mr.open(folder, seed=0))
    left_out = {"discards": "discarded", "selection": "selected"}.get(kind.split()[-1])
    if kind.endswith("buffer"):
        first = [range(12), range(12, 20)] if is_sharded else [FIRST_HALF]
        second = [range(20, 32), range(32, 40)] if is_sharded else [SECOND_HALF]
        for number, parts in enumerate([first, second]):
            assert spread.fill(buffer, f"task {number}", *parts, number=number).id == number
        spread.source = buffer
    elif kind.endswith("mix"):
        first = spread.fill(buffer, "a", FIRST_HALF)
        second = spread.fill(buffer, "b", SECOND_HALF, number=1, left_out="selected")
        spread.source, spread.has_equal_shares = mr.Mix({first: 1, second: 1}), True
    else:
        parts = [FIRST_HALF, SECOND_HALF] if is_sharded else [ALL]
        spread.source = spread.fill(buffer, "a", *parts, left_out=left_out)
    if kind.startswith(("device", "resident")):
        extra("torch")
        from mmreplay.integrations.torch import OnDevice

        spread.source = OnDevice(spread.source, "cpu", resident=kind.startswith("resident"))
    return spread


SOURCES = [
    *("task", "discards", "selection", "buffer", "mix"),
    *("device task", "device mix", "resident task", "resident buffer"),
    *("sharded task", "sharded discards", "sharded selection", "sharded buffer"),
]


@pytest.fixture(scope="module")
def spread_as(tmp_path_factory):
    with ExitStack() as stack:
        yield cache(lambda kind: build(kind, tmp_path_factory.mktemp("source"), stack))


@pytest.fixture(params=SOURCES)
def spread(request, spread_as):
    return spread_as(request.param)


def arrays_of(batch):
    return {path: np.asarray(array) for path, array in flatten_batch(batch).items()}


def pop_task_numbers(arrays, count):
    return arrays.pop(("task_ids",), arrays.pop(("sources",), np.zeros(count, int))).ravel()


def padded(array, axis, size, filler):
    missing = np.full((*array.shape[:axis], size - array.shape[axis], *array.shape[axis + 1 :]), filler)
    return np.concatenate([array, missing.astype(array.dtype)], axis)


def rows_of(batch, view, spread):
    """Return the rows as text that does not depend on the source, nor on the other rows of the batch."""
    arrays = arrays_of(batch)
    numbers = pop_task_numbers(arrays, len(batch["ids"])).tolist()
    for path, array in arrays.items():
        if path[-1] == "ids":
            x = [
                [spread.x_of_id[n, id] if id >= 0 else -1 for id in np.ravel(ids).tolist()]
                for n, ids in zip(numbers, array, strict=True)
            ]
            array = np.reshape(x, array.shape)
        if path[-2:] == ("points", "values"):
            array = padded(array, array.ndim - 1, 2, 0)
        if view.pads_to_batch and path != ("lengths",) and view.time_axes_of(path):
            assert array.shape[1] == arrays["lengths",].max()
            filler = {"ids": -1, "said": ""}.get(path[-1], 0)
            array = padded(array, 1, max(EPISODE_LENGTHS), filler)
        arrays[path] = array
    names = str([(path, array.dtype) for path, array in sorted(arrays.items())])
    return [names + str(row) for row in zip(*(a.tolist() for _, a in sorted(arrays.items())), strict=True)]


@pytest.fixture(scope="module")
def possible_rows(spread_as):
    """The rows that a view gives on one plain task. Other tests check those against the model."""
    plain = spread_as("task")

    @cache
    def rows(view):
        first, second = (set(rows_of(plain.source.read(view=view), view, plain)) for _ in range(2))
        if first == second:
            return first
        return set(rows_of(plain.source.sample(8000, view=view), view, plain))  # The view draws at random.

    return rows


@pytest.mark.parametrize("view", VIEWS, ids=str)
def test_a_view_gives_the_rows_that_it_gives_on_a_task(spread, view, possible_rows):
    source, possible = spread.source, possible_rows(view)
    rows = set(rows_of(source.sample(600, view=view), view, spread))
    assert rows <= possible and len(rows) >= min(len(possible), 40)
    with source.batches(2, view=view, prefetch=4) as batches:
        drawn = [next(batches) for _ in range(8)]
    drawn += [source.sample(n, view=view, pick=mr.Shuffled()) for n in (1, 7)]
    if len(spread.tasks) == 1:
        drawn.append(source.read(view=view))
    for batch in drawn:
        assert set(rows_of(batch, view, spread)) <= possible
    stacked = arrays_of(
        source.sample((2, 3), view=view, pick=mr.Prioritized() if view.rule is None else None)
    )
    assert all(array.shape[:2] == (2, 3) for array in stacked.values())


@pytest.mark.parametrize("view", VIEWS, ids=str)
@pytest.mark.parametrize("kind", ["mix", "device mix", "resident buffer"])
def test_a_view_is_right_where_a_task_gives_no_row(spread_as, kind, view, possible_rows):
    spread = spread_as(kind)
    for _ in range(12):
        assert set(rows_of(spread.source.sample(1, view=view), view, spread)) <= possible_rows(view)


@pytest.mark.parametrize("length", [None, 3], ids=["steps", "windows"])
@pytest.mark.parametrize("case", PICKS.values(), ids=PICKS)
def test_a_pick_draws_by_its_chances_and_gives_its_weights(spread, case, length):
    pick, view, count = case.make(), length and mr.Sequence(length), 4000
    arrays = arrays_of(spread.source.sample(count, view=view, pick=pick, fields=["x", "rewards"]))
    x = arrays["x",].reshape(count, -1)[:, 0]
    starts = [x for x in ALL if LAST_STEPS[LAST_STEPS.searchsorted(x)] - x + 1 >= (length or 1)]
    assert_frequencies(x, spread.chances(case, starts))
    assert (("weights",) in arrays) == (pick is not None and "weights" in pick.adds)
    if ("weights",) in arrays:
        assert arrays["weights",].shape == ((count, 1) if length else (count,))
        ratios = arrays["weights",].ravel() / pick.weights(spread.masses(case, x))
        # Where the shares are given, each task's weights have a scale of their own.
        scales = pop_task_numbers(arrays, count) * spread.has_equal_shares
        for scale in set(scales.tolist()):
            np.testing.assert_allclose(ratios[scales == scale], ratios[scales == scale][0], rtol=1e-5)


@pytest.mark.parametrize("case", PICKS.values(), ids=PICKS)
def test_a_pick_works_with_prefetching_and_padding_and_says_when_nothing_can_be_drawn(spread, case):
    pick, chances = case.make(), spread.chances(case, ALL)
    with spread.source.batches(4, view=SoFar(), pick=pick, prefetch=3) as batches:
        for _ in range(6):
            arrays = arrays_of(next(batches))
            assert all(chances.get(x) for x in arrays["x",].tolist())
            assert (arrays["past", "x"].max(axis=1) == arrays["x",]).all()
            assert (("weights",) in arrays) == (pick is not None and "weights" in pick.adds)
    with pytest.raises(errors.EmptyError, match="no episode with 8 stored steps"):
        spread.source.sample(2, view=mr.Sequence(8), pick=pick)


@pytest.mark.parametrize("case", PICKS.values(), ids=PICKS)
def test_an_independent_pick_declares_the_masses_that_it_draws_by(spread_as, case):
    pick, x, plain = case.make(), np.array(ALL), spread_as("task")
    if pick is not None and pick.is_independent:
        masses, expected = pick.masses(steps_of(plain.source), x), plain.masses(case, x)
        np.testing.assert_allclose(masses / masses.sum(), expected / expected.sum(), rtol=1e-6)


@pytest.mark.parametrize("is_sharded", [False, True])
@pytest.mark.parametrize(
    ("scores", "message"),
    [([0, 0], "a chance of zero on all"), ([1, np.nan], "or NaN mass"), ([2, -1], "a negative")],
)
def test_masses_that_give_no_chances_are_refused(path, is_sharded, scores, message):
    with open_sharded(path) if is_sharded else mr.open(path) as buffer:
        buffer.task("a").extend(score=scores)
        with pytest.raises(errors.Error, match=message):
            buffer["a"].sample(1, pick=ByField("score"))


def test_an_independent_pick_cannot_have_a_position():
    with pytest.raises(TypeError, match="must derive from Pick"):
        type("Counting", (ByAge,), {"is_stateless": False})


def test_the_view_of_the_tests_is_right(spread_as):
    batch = spread_as("task").source.read([1, 4], view=SoFar())
    assert batch["past"]["x"].tolist() == [[0, 1, 0], [2, 3, 4]] and batch["lengths"].tolist() == [2, 3]
    assert batch["past"]["ids"].tolist() == [[0, 1, -1], [2, 3, 4]] and batch["x"].tolist() == [1, 4]


def test_every_public_pick_and_view_is_tested_here():
    tested = {type(each) for each in [*VIEWS, *(case.make() for case in PICKS.values())]}
    classes = [each for each in map(vars(mr).get, mr.__all__) if isinstance(each, type)]
    assert {each for each in classes if issubclass(each, (Pick, View))} <= tested
