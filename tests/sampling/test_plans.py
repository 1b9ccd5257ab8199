"""Views and picks need no storage, and the quick ways to a batch give what the general way gives."""

import numpy as np
import pytest

import mmreplay as mr
from mmreplay._sampling.batches import sample_task
from mmreplay._sampling.executor import seeded_random
from mmreplay._sampling.picks.independent import Uniform
from mmreplay._sampling.reading import read
from mmreplay._sampling.request import SampleRequest
from mmreplay._util.trees import flatten
from tests.helpers import assert_frequencies, assert_same
from tests.sampling.listed import Listed

X = np.arange(30)
GOALS = {"achieved_goal": X + 1.0, "desired_goal": -X / 1}
STEPS = {"obs": GOALS, "next_obs": GOALS, "rewards": X / 4, "terminals": np.isin(X, [0, 3, 10, 12, 29])}
VIEWS = [
    None,
    mr.NStep(3, 0.5),
    mr.History(2),
    mr.Sequence(3, stride=2),
    mr.Sequence(4, pad=True),
    mr.Sequence(4, pad=(2, 1), mask=True),
    mr.Sequence(5, cross_episodes=True),
    mr.Episode(),
    mr.Offsets({"obs": [-2, 0], "rewards": [3, 1]}),
    mr.Future(0.5),
    mr.Hindsight(np.subtract, "episode"),
]


@pytest.fixture
def listed():
    return Listed([{path: values[id] for path, values in flatten(STEPS).items()} for id in X])


@pytest.mark.parametrize("view", VIEWS, ids=str)
def test_a_view_gives_on_a_list_what_it_gives_on_a_task(buffer, listed, view):
    buffer.task("a", jumps="allow").extend(STEPS)
    assert_same(read(listed, SampleRequest(seeded_random(0), view), None), buffer["a"].read(view=view))


@pytest.mark.parametrize(
    ("pick", "weight"),
    [(None, np.ones(30)), (mr.Shuffled(), np.ones(30)), (mr.Recent(9), X > 20), (mr.Prioritized(), X % 3)],
)
def test_a_pick_draws_from_a_list(listed, pick, weight):
    batch = sample_task(listed, SampleRequest(seeded_random(0), mr.Sequence(3), pick), 3000)
    starts = [1, *range(4, 9), *range(13, 28)]
    assert_frequencies(batch["obs"]["achieved_goal"][:, 0] - 1, {id: float(weight[id]) for id in starts})


@pytest.mark.parametrize("stored", [27, 30], ids=["open", "ended"])
@pytest.mark.parametrize("view", [None, mr.NStep(3, 0.5)], ids=str)
def test_the_quick_ways_equal_the_general_one(buffer, view, stored):
    task = buffer.task("a")
    task.extend({name: STEPS[name][:stored] for name in ("rewards", "terminals")}, obs=X[:stored])
    for n in (0, 1, 2, 3, 5, 100):
        state = buffer.rng_state
        quick, after = task.sample(n, view=view), buffer.rng_state
        buffer.rng_state = state
        general = task.sample(n, view=view, pick=Uniform())  # As uniform, but the planner cannot know.
        assert_same(quick, general)
        assert list(quick) == list(general) and buffer.rng_state == after
