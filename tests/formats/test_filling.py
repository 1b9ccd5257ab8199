"""Of arrays that were allocated whole, only the written rows are steps."""

import numpy as np
import pytest

from tests.formats.data import imported, without
from tests.formats.layouts import assert_episodes, joined, random_episodes, refused, saved

EPISODES = random_episodes(np.random.default_rng(0), (6,) * 4)


def with_room(array, rows):
    return np.concatenate([array, np.zeros((rows - len(array), *array.shape[1:]), array.dtype)])


def allocated(episodes, room):
    """There is room for one more observation than steps."""
    arrays = without(joined(episodes), "next_obs", "done")
    return {name: with_room(array, room + (name == "obs")) for name, array in arrays.items()}


@pytest.mark.parametrize("stated", [{}, {"idx": 24, "_full": False}])
@pytest.mark.parametrize("room", [24, 48])
def test_last_observations_that_lie_apart(tmp_path, stated, room):
    lasts = with_room(np.array([episode["next_obs"][-1] for episode in EPISODES]), room // 6)
    assert_episodes(saved(tmp_path, allocated(EPISODES, room) | stated | {"_last_obs": lasts}), EPISODES)


def test_last_observations_that_fit_no_length(tmp_path):
    file = saved(tmp_path, allocated(EPISODES, 48) | {"last_obs": np.ones((5, 3))})
    refused(file, "last_obs .* does not fit.*--map last_obs=")
    assert imported(file, "flat", map={"last_obs": ""})[0].steps == 24


def test_room_for_one_more_observation(tmp_path):
    arrays = allocated(EPISODES[:1], 20)
    arrays["obs"][6] = EPISODES[0]["next_obs"][-1]
    assert_episodes(saved(tmp_path, arrays), EPISODES[:1])
    flagged = allocated(EPISODES, 30) | {"done": with_room(joined(EPISODES)["done"], 30)}
    flagged["obs"][24] = 1  # The next episode has been reset, and has no step yet.
    assert imported(saved(tmp_path, flagged), "flat")[1]["rewards"].tolist() == [*joined(EPISODES)["rewards"]]


def test_files_of_one_episode_that_are_filled_up_with_zeros(tmp_path):
    (folder := tmp_path / "runs").mkdir()
    for number, episode in enumerate(EPISODES):
        np.savez(folder / f"{number}", **{k: with_room(v, 10) for k, v in without(episode, "done").items()})
    assert_episodes(folder, EPISODES)


def test_a_last_step_of_zeros_among_discrete_observations(tmp_path):
    arrays = {"obs": [0, 0, 1, 2, 0, 0], "actions": [0, 1, 1, 1, 0, 0], "done": [0, 0, 0, 1, 0, 0]}
    assert imported(saved(tmp_path, arrays), "flat")[0].steps == 6
    assert imported(saved(tmp_path, arrays | {"ptr": 4}), "flat")[0].steps == 4
    roomy = {name: with_room(np.array(values[:4]), 20) for name, values in arrays.items()}
    assert imported(saved(tmp_path, roomy), "flat")[0].steps == 4
