import gymnasium as gym
import numpy as np
import pytest

import mmreplay as mr
from mmreplay import presets
from tests.helpers import extra

sb3 = extra("stable_baselines3")
BOX, ACTIONS = gym.spaces.Box(-99, 99, (3,)), gym.spaces.Box(-99, 99, (2,))


def play(replay, task_id, first, count, timeout=False):
    for i in range(first, first + count):
        last = i == first + count - 1
        obs = np.full((1, 3), i, np.float32)
        infos = [{"TimeLimit.truncated": last and timeout}]
        replay.add(obs, obs + 1, np.full((1, 2), -i), np.array([i / 2]), np.array([last]), infos, task_id)


def normalizer():
    vec_env = sb3.common.vec_env
    env = vec_env.VecNormalize(vec_env.DummyVecEnv([lambda: gym.make("Pendulum-v1")]), clip_obs=99)
    env.obs_rms.mean[:], env.obs_rms.var[:], env.ret_rms.var = 5, 4, np.float64(16)
    return env


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("timeouts", [False, True])
def test_tasks_and_options(path, optimize, timeouts):
    def build():
        return presets.MultipleReplayBuffer(path, 6, BOX, ACTIONS, "cpu", 3, optimize, timeouts)

    with build() as replay:
        play(replay, 0, 0, 5)
        play(replay, 0, 10, 3, timeout=True)
        play(replay, 2, 50, 2)
    with build() as replay:
        assert replay.buffer["task-0"].fields["obs"].dedupe == optimize
        batch = replay.sample(300, 0)
        assert isinstance(batch, sb3.common.type_aliases.ReplayBufferSamples)
        numbers = batch.observations[:, :1]
        assert set(numbers[:, 0].tolist()) == {2, 3, 4, 10, 11, 12}
        assert (batch.next_observations == numbers + 1).all()
        assert (batch.rewards == numbers / 2).all()
        assert (batch.dones == ((numbers == 4) | ((numbers == 12) & (not timeouts)))).all()
        batch = replay.sample(9, np.int64(2), normalizer())
        np.testing.assert_allclose(batch.observations[:, :2], (-batch.actions - 5) / 2, rtol=1e-6)
        np.testing.assert_allclose(batch.rewards, -batch.actions[:, :1] / 8, rtol=1e-6)
        with pytest.raises(mr.errors.EmptyError):
            replay.sample(1, 1)
        with pytest.raises(KeyError, match="no task -1"):
            replay.sample(1, -1)


@pytest.mark.parametrize("optimize", [False, True])
def test_discrete_spaces(path, optimize):
    spaces = gym.spaces.Discrete(9), gym.spaces.Discrete(2)
    with presets.HistoryMultipleReplayBuffer(path, 2, 10, *spaces, optimize_memory_usage=optimize) as replay:
        replay.add(np.array([3]), np.array([4]), np.array([1]), np.array([0.5]), np.array([False]), [{}], 0)
        replay.add(4, 5, 0, 1.0, True, [{}], 0)
        batch = replay.sample(40, 0)
    assert batch.observations.shape == batch.actions.shape == (40, 1)
    expected = {3: [[0, 0, 0], [0, 0, 0]], 4: [[0, 0, 0], [3, 1, 0.5]]}
    assert batch.history.tolist() == [expected[obs] for obs in batch.observations[:, 0].tolist()]


@pytest.mark.parametrize("normalized", [False, True])
def test_history(path, normalized):
    with presets.HistoryMultipleReplayBuffer(path, 3, 100, BOX, ACTIONS, n_task=2) as replay:
        play(replay, 1, 10, 5)
        play(replay, 1, 20, 2, timeout=True)
        play(replay, 1, 30, 2)
        batch = replay.sample(200, 1, normalizer() if normalized else None)

    def row(i):
        return [(i - 5) / 2] * 3 + [-i, -i, i / 8] if normalized else [i] * 3 + [-i, -i, i / 2]

    expected = [
        [row(j) if j >= i // 10 * 10 else [0] * 6 for j in range(i - 3, i)]
        for i in (-batch.actions[:, 0]).int().tolist()
    ]
    np.testing.assert_allclose(batch.history, np.float32(expected), rtol=1e-6, strict=True)


def test_the_steps_of_several_environments_are_refused(path):
    with presets.MultipleReplayBuffer(path, 10, BOX, ACTIONS) as replay:
        with pytest.raises(ValueError, match="one environment"):
            replay.add(np.ones((2, 3)), np.ones((2, 3)), np.ones((2, 2)), [0, 0], [0, 0], [{}, {}], 0)
        assert replay.size(0) == 0
