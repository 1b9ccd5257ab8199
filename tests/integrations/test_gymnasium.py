import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper

import mmreplay as mr
from mmreplay.integrations.gymnasium import Record, VectorRecord, env_fields, space_fields
from tests.helpers import assert_same
from tests.timelines import rewind_elsewhere


class Counter(gym.Env):
    """Counts from 100 times its episode's number, in an array that it reuses."""

    observation_space = spaces.Dict(count=spaces.Box(0, 1e6, (1,)), parts=spaces.Tuple([spaces.Discrete(10)]))
    action_space = spaces.Discrete(3)

    def __init__(self, length, truncates):
        self.length, self.truncates = length, truncates
        self.episode = -1

    def obs(self):
        return {"count": self.count, "parts": (self.length,)}

    def reset(self, *, seed=None, options=None):
        self.episode += 1
        self.count = np.array([100 * self.episode], np.float32)
        return self.obs(), {}

    def step(self, action):
        self.count += 1
        ended = self.count[0] % 100 == self.length
        return self.obs(), 1, ended and not self.truncates, ended and self.truncates, {}


def assert_true_steps(task):
    batch = task.read()
    obs, next_obs, lengths = (
        batch["obs"]["count"][:, 0],
        batch["next_obs"]["count"][:, 0],
        batch["obs"]["parts"]["0"],
    )
    assert (next_obs == obs + 1).all()
    assert (batch["rewards"] == 1).all()
    assert (batch["terminals"] == ((next_obs % 100 == 3) & (lengths == 3))).all()
    assert (batch["truncations"] == (next_obs % 100 == 5)).all()


def test_fields_from_spaces():
    space = spaces.Dict(
        image=spaces.Box(0, 255, (4, 4, 3), np.uint8),
        rest=spaces.Tuple([spaces.Discrete(3), spaces.MultiDiscrete([[2, 3]]), spaces.MultiBinary(5)]),
    )
    assert space_fields(space) == {
        "image": mr.Field((4, 4, 3), "uint8"),
        "rest": {"0": mr.Field((), "int64"), "1": mr.Field((1, 2), "int64"), "2": mr.Field(5, "int8")},
    }
    for space in (spaces.OneOf([spaces.Discrete(2)]), spaces.Dict(x=spaces.Sequence(spaces.Text(2)))):
        with pytest.raises(ValueError, match="cannot be stored"):
            space_fields(space)


def test_a_truncation_keeps_its_true_last_observation(buffer):
    task = buffer.task("a")
    env = Record(Counter(5, truncates=True), task)
    with pytest.raises(gym.error.ResetNeeded):
        env.step(0)
    for steps in (5, 2, 5):
        env.reset()
        for _ in range(steps):
            env.step(1)
    env.close()
    assert_true_steps(task)
    assert task.read(4)["next_obs"]["count"] == 5 and task.read(5)["obs"]["count"] == 100
    assert task.episodes()["lengths"].tolist() == [5, 2, 5]
    assert task.fields == env_fields(env)


@pytest.mark.parametrize("vector", [SyncVectorEnv, AsyncVectorEnv])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_no_step_leads_from_a_final_observation_to_a_reset_one(buffer, mode, vector):
    makers = [lambda: Counter(3, truncates=False), lambda: Counter(5, truncates=True)]
    envs = vector(makers, autoreset_mode=mode, copy=False)
    task = buffer.task("a", fields=env_fields(envs))
    envs = VectorRecord(envs, task)
    envs.reset()
    for _ in range(24 if mode == AutoresetMode.NEXT_STEP else 30):
        _, _, terminated, truncated, _ = envs.step(np.array([0, 2]))
        if mode == AutoresetMode.DISABLED and (terminated | truncated).any():
            envs.reset(options={"reset_mask": terminated | truncated})
    envs.close()
    assert_true_steps(task)
    episodes = task.episodes()
    assert sorted(episodes["lengths"]) == (
        [3] * 6 + [5] * 4 if mode == AutoresetMode.NEXT_STEP else [3] * 10 + [5] * 6
    )
    assert (episodes["terminated"] == (episodes["lengths"] == 3)).all()
    assert episodes["lengths"].sum() == len(task)


def test_a_reset_into_the_same_array_leaves_the_final_observation(buffer):
    class InPlace(Counter):
        count = np.zeros(1, np.float32)

        def reset(self, *, seed=None, options=None):
            self.count[:] = 0
            return self.obs(), {}

    vector = SyncVectorEnv([lambda: InPlace(3, False)], autoreset_mode=AutoresetMode.SAME_STEP)
    envs = VectorRecord(vector, task := buffer.task("a"))
    envs.reset()
    for _ in range(6):
        envs.step([0])
    assert task.read()["next_obs"]["count"].ravel().tolist() == [1, 2, 3] * 2
    assert isinstance(vector.envs[0], InPlace)


def test_a_masked_reset_ends_only_those_episodes(buffer):
    task = buffer.task("a")
    envs = VectorRecord(SyncVectorEnv([lambda: Counter(3, False)] * 2), task)
    envs.reset()
    envs.step([0, 0])
    envs.reset(options={"reset_mask": np.array([True, False])})
    for _ in range(2):
        envs.step([0, 0])
    assert_true_steps(task)
    assert task.episodes()["lengths"].tolist() == [1, 3]


def test_dense_final_observations_without_a_mask(buffer):
    class Dense(VectorWrapper):
        def step(self, actions):
            obs, rewards, terminated, truncated, info = self.env.step(actions)
            final = [
                np.zeros(4, np.float32) if each is None else each
                for each in info.get("final_obs", [None] * 3)
            ]
            return obs, rewards.astype(np.int32), terminated, truncated, {"final_obs": np.stack(final)}

    task = buffer.task("a")
    envs = gym.make_vec("CartPole-v1", 3, "sync", vector_kwargs={"autoreset_mode": AutoresetMode.SAME_STEP})
    envs = VectorRecord(Dense(envs), task)
    envs.reset(seed=0)
    for _ in range(50):
        envs.step(np.ones(3, int))
    batch = task.read()
    assert batch["terminals"].sum() > 5
    assert ((abs(batch["next_obs"][:, 2]) > np.radians(12)) == batch["terminals"]).all()


def test_an_unstated_autoreset_mode_is_not_guessed(buffer):
    envs = gym.make_vec("CartPole-v1", 2)
    envs.metadata = {}
    with pytest.raises(ValueError, match="pass autoreset_mode="):
        VectorRecord(envs, buffer.task("a"))
    envs = VectorRecord(envs, buffer["a"], autoreset_mode="NextStep", until=5)
    envs.reset(seed=0)
    for _ in range(4):
        envs.step(np.ones(2, int))
    assert buffer["a"].stop == 5


def test_the_reset_step_of_the_autoreset_wrapper_is_left_out(buffer):
    env = Record(gym.wrappers.Autoreset(Counter(3, truncates=False)), buffer.task("a"))
    env.reset()
    for _ in range(8):
        env.step(0)
    assert_true_steps(buffer["a"])
    assert buffer["a"].episodes()["lengths"].tolist() == [3, 3]


def test_episodes_that_go_on_past_until_stay_cut(buffer):
    envs = VectorRecord(gym.make_vec("Pendulum-v1", 2), buffer.task("a"), until=10)
    for _ in range(2):
        envs.reset()
        for _ in range(8):
            envs.step(envs.action_space.sample())
    assert (buffer["a"].stop, len(buffer["a"].episodes()["lengths"])) == (10, 0)


@pytest.mark.parametrize("vector", [None, SyncVectorEnv, AsyncVectorEnv])
def test_atari_frames_are_deduplicated_and_exact(buffer, vector):
    gym.register_envs(pytest.importorskip("ale_py", reason="needs the atari extra"))

    def make():
        env = gym.make("ALE/Breakout-v5", frameskip=1, max_episode_steps=120)
        return gym.wrappers.FrameStackObservation(gym.wrappers.AtariPreprocessing(env, noop_max=0), 4)

    task = buffer.task("a")
    env = (
        Record(make(), task)
        if vector is None
        else VectorRecord(vector([make], autoreset_mode="Disabled"), task)
    )
    assert task.fields["next_obs"] == mr.Field((4, 84, 84), "uint8", dedupe=True, stack=4)
    seen = []
    for seed in range(2):
        obs, _ = env.reset(seed=seed)
        for _ in range(30):
            seen.append((obs, obs := env.step(env.action_space.sample())[0]))
    env.close()
    batch = task.read()
    assert (np.stack([batch["obs"], batch["next_obs"]], axis=1) == np.reshape(seen, (60, 2, 4, 84, 84))).all()
    assert batch["truncations"].sum() == 2 and not batch["terminals"].any()


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_ales_own_vector_environment(buffer, mode):
    ale = pytest.importorskip("ale_py", reason="needs the atari extra")
    task = buffer.task("a")
    envs = ale.AtariVectorEnv("pong", 2, autoreset_mode=mode, max_num_frames_per_episode=200, noop_max=0)
    envs = VectorRecord(envs, task)
    envs.reset(seed=0)
    for _ in range(120):
        envs.step(np.full(2, 2))
    envs.close()
    batch = task.read()
    assert task.fields["obs"].stack == 4 and batch["truncations"].sum() == 4
    assert (batch["obs"][:, 1:] == batch["next_obs"][:, :-1]).all()


def test_a_vector_environment_that_ignores_the_reset_mask(buffer):
    envs = VectorRecord(gym.make_vec("CartPole-v1", 2), task := buffer.task("a"))
    envs.reset(seed=0)
    for _ in range(3):
        envs.step(np.array([0, 1]))
    envs.reset(options={"reset_mask": np.array([True, False])})
    envs.step(np.array([0, 1]))
    assert task.episodes()["lengths"].tolist() == [3, 3]


def test_a_dict_of_flags_is_not_taken_for_true(buffer):
    class Agents(Counter):
        def step(self, action):
            return self.obs(), 1, {"a": False}, False, {}

    (env := Record(Agents(3, False), buffer.task("a"))).reset()
    with pytest.raises(mr.errors.ArgumentError, match=r"terminated is \{'a': False\}"):
        env.step(0)


# Rewinds


def recorded(buffer, is_vector):
    """A recorder, and the environments inside it."""
    if not is_vector:
        return Record(env := Counter(5, True), buffer.task("a")), [env]
    vector = SyncVectorEnv([lambda: Counter(3, False), lambda: Counter(5, True)])
    return VectorRecord(vector, buffer.task("a")), vector.envs


@pytest.mark.parametrize("saved_at", [2, 3])
@pytest.mark.parametrize("is_vector", [False, True])
def test_a_restored_recorder_goes_on_with_its_episodes(path, is_vector, saved_at):
    def play(env, count):
        for _ in range(count):
            *_, truncated, _ = env.step(np.zeros(2, np.int64) if is_vector else 0)
            if not is_vector and truncated:
                env.reset()

    with mr.open(path) as buffer:
        env, inner = recorded(buffer, is_vector)
        env.reset()
        play(env, saved_at)
        resets = getattr(env.unwrapped, "_autoreset_envs", None)
        state = pickle.dumps(([vars(each) for each in inner], resets, env.recorder_state))
        buffer.checkpoint({"env": state})
        play(env, 9)
        expected = buffer["a"].read(), buffer["a"].episodes()
    with mr.open(path) as buffer:
        saved = buffer.rewind()
        env, inner = recorded(buffer, is_vector)
        states, env.unwrapped._autoreset_envs, env.recorder_state = pickle.loads(
            saved.files["env"].read_bytes()
        )
        for each, values in zip(inner, states, strict=True):
            vars(each).update(values)
        play(env, 9)
        assert_same(buffer["a"].read(), expected[0])
        assert_same(buffer["a"].episodes(), expected[1])
        with pytest.raises(mr.errors.ArgumentError, match="recorder_state must be"):
            env.recorder_state = {"obs": None}


def test_a_recorder_at_its_limit_records_again_after_a_rewind(buffer, path):
    env = VectorRecord(SyncVectorEnv([lambda: Counter(5, True)] * 2), task := buffer.task("a"), until=13)
    env.reset()
    for step in range(24):
        env.step(np.zeros(2, np.int64))
        if step == 1:
            buffer.checkpoint()
        elif step == 11:
            assert task.stop == 13
            rewind_elsewhere(path, lambda task: None)
    assert task.stop == 13
    assert_true_steps(task)
    assert set(task.read(np.arange(4, 13))["obs"]["count"][:, 0] // 100) == {2}
    assert task.episodes()["lengths"].tolist() == [5]  # The two that were open at the checkpoint are cut.
