import pickle
import re
import shutil

import gymnasium as gym
import numpy as np
import pytest

import mmreplay as mr
from tests.helpers import extra

sb3 = extra("stable_baselines3")
torch = extra("torch")

from stable_baselines3.common import buffers, callbacks, vec_env  # noqa: E402

from mmreplay.integrations.sb3 import DiskReplayBuffer  # noqa: E402

IMAGE = gym.spaces.Box(0, 255, (36, 40, 1), np.uint8)
SPACES = {
    "box": gym.spaces.Box(-1, 1, (3,)),
    "float64": gym.spaces.Box(-1, 1, (2, 2), np.float64),
    "discrete": gym.spaces.Discrete(1000),
    "multi-discrete": gym.spaces.MultiDiscrete([100, 100]),
    "multi-binary": gym.spaces.MultiBinary(9),
    "image": IMAGE,
    "dict": gym.spaces.Dict(image=IMAGE, state=gym.spaces.Box(-1, 1, (3,)), mode=gym.spaces.Discrete(5)),
    "boxes": gym.spaces.Dict(
        image=gym.spaces.Box(0, 255, (1, 36, 40), np.uint8), state=gym.spaces.Box(-1, 1, (3,))
    ),
}
ACTIONS = gym.spaces.Box(-1, 1, (2,))


class Noise(gym.Env):
    """Episodes end by termination or, after six steps, by a timeout."""

    def __init__(self, observation_space, action_space=ACTIONS):
        self.observation_space, self.action_space = pickle.loads(
            pickle.dumps((observation_space, action_space))
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.age = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.age += 1
        reward, terminated = 30 * self.np_random.normal(), self.np_random.random() < 0.12
        return self.observation_space.sample(), reward, terminated, self.age == 6, {}


def make_env(space="box", n_envs=1, actions=ACTIONS):
    return vec_env.DummyVecEnv([lambda: Noise(SPACES[space], actions)] * n_envs)


def make_model(algorithm, env, path=None, buffer_kwargs=None, **options):
    if path is not None:
        options["replay_buffer_class"] = DiskReplayBuffer
        buffer_kwargs = {"path": path, **(buffer_kwargs or {})}
    options = {"buffer_size": 24, "learning_starts": 10, "batch_size": 8, "seed": 0, **options}
    policy = "MultiInputPolicy" if isinstance(env.observation_space, gym.spaces.Dict) else "MlpPolicy"
    return algorithm(
        policy,
        env,
        replay_buffer_kwargs=buffer_kwargs,
        policy_kwargs={"net_arch": [8]},
        device="cpu",
        **options,
    )


def assert_same_samples(ours, stock, env=None):
    samples = []
    for replay in (ours, stock):
        np.random.seed(1)
        samples.append(replay.sample(300, env))
    assert type(samples[0]) is type(samples[1])
    torch.testing.assert_close(samples[0]._asdict(), samples[1]._asdict(), rtol=0, atol=0)
    assert (ours.size(), ours.pos, ours.full) == (stock.size(), stock.pos, stock.full)


CONFIGURATIONS = [
    *({"space": space, "n_envs": n_envs} for space in SPACES for n_envs in (1, 3)),
    {"space": "image", "n_envs": 2, "stack": 4},
    {"space": "boxes", "stack": 2},
    {"actions": gym.spaces.Discrete(3), "n_envs": 2},
    {"actions": gym.spaces.Box(-1, 1, (2,), np.float64)},
    {"handle_timeout_termination": False, "n_envs": 2},
    {"normalize": True, "n_envs": 2},
    {"normalize": True, "space": "boxes"},
    {"n_steps": 3},
    {"n_steps": 4, "n_envs": 3, "normalize": True},
    {"n_steps": 3, "n_envs": 2, "handle_timeout_termination": False},
    {"n_steps": 3, "space": "image", "stack": 4},
]


@pytest.mark.parametrize("configuration", CONFIGURATIONS, ids=str)
def test_samples_equal_the_stock_buffers(path, configuration):
    options = dict(configuration)
    space, actions = options.pop("space", "box"), options.pop("actions", ACTIONS)
    stack, normalize, n_envs = (
        options.pop("stack", 1),
        options.pop("normalize", False),
        options.pop("n_envs", 1),
    )
    models = []
    for place in (path, None):
        env = make_env(space, n_envs, actions)
        env = vec_env.VecFrameStack(env, stack) if stack > 1 else env
        if normalize:
            env = vec_env.VecNormalize(env, norm_obs_keys=["state"] if space == "boxes" else None)
        kind = {"replay_buffer_class": buffers.NStepReplayBuffer} if "n_steps" in options else {}
        algorithm = sb3.DQN if isinstance(actions, gym.spaces.Discrete) else sb3.SAC
        models.append(make_model(algorithm, env, place, dict(options), learning_starts=999, **kind))
    for steps in (18, 60):  # Before and after the ring has turned.
        for model in models:
            model.action_space.seed(steps)
            model.learn(steps, reset_num_timesteps=False)
        assert_same_samples(*(model.replay_buffer for model in models), models[0].get_vec_normalize_env())


@pytest.mark.parametrize("name", ["SAC", "TD3", "DDPG", "DQN"])
def test_training_gives_the_stock_buffers_weights(path, name):
    weights = []
    for place in (path, None):
        env = make_env("box", 2, gym.spaces.Discrete(3) if name == "DQN" else ACTIONS)
        model = make_model(getattr(sb3, name), env, place).learn(80)
        assert model._n_updates > 5
        weights.append(model.policy.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("channels", [1, 3])
def test_stacked_frames_are_stored_once(path, channels, transposed):
    space = gym.spaces.Box(0, 255, (36, 40, channels), np.uint8)
    env = vec_env.VecFrameStack(vec_env.DummyVecEnv([lambda: Noise(space)] * 2), 4)
    env = vec_env.VecTransposeImage(env, skip=not transposed)
    model = make_model(sb3.SAC, env, path, buffer_size=1000, learning_starts=999).learn(400)
    model.replay_buffer.close()
    frames = sum(file.stat().st_size for file in path.glob("replay/_index/frames-*/c.*"))
    assert 0 < frames < 400 * 36 * 40 * channels * 1.7  # A reset adds a frame, and the zeros before it.


def test_windows_stop_where_the_environment_was_reset_unannounced(path):
    class Stop(callbacks.BaseCallback):
        def _on_step(self):
            return self.num_timesteps != 5

    model = make_model(
        sb3.SAC, gym.make("Pendulum-v1"), path, {"n_steps": 3, "gamma": 0.5}, learning_starts=99
    )
    model.learn(10, Stop())
    model.learn(3)
    batch = model.replay_buffer.read(np.arange(7))
    assert (1 / batch.discounts[:, 0]).tolist() == [8, 8, 4, 2, 8, 4, 2]
    assert not batch.dones.any()


@pytest.mark.filterwarnings("ignore:`n_steps=3` is ignored")
@pytest.mark.parametrize(("of_model", "of_buffer"), [({"n_steps": 3}, {}), ({}, {"n_steps": 3})])
def test_returns_that_do_not_reach_the_buffer_are_refused(path, of_model, of_buffer):
    with pytest.raises(mr.errors.ArgumentError, match=r"Add \{'n_steps': 3, 'gamma': 0\.5\}"):
        make_model(sb3.SAC, make_env(), path, of_buffer, gamma=0.5, **of_model).learn(1)
    model = make_model(sb3.SAC, make_env(), path, {"n_steps": 3, "gamma": 0.5}, gamma=0.5, **of_model)
    assert model.learn(1).replay_buffer.read([0]).discounts.item() == 0.5


def test_optimize_memory_usage_loses_nothing(tmp_path):
    models = [
        make_model(sb3.SAC, make_env(), tmp_path / str(flag), optimize_memory_usage=flag).learn(30)
        for flag in (True, False)
    ]
    assert models[0].replay_buffer.task.fields["obs"].dedupe
    assert_same_samples(*(model.replay_buffer for model in models))
    with pytest.warns(UserWarning, match="last trajectory"):
        models[0].learn(1)


def test_loading_is_harmless_and_resuming_finds_the_steps(path, tmp_path):
    model = make_model(sb3.SAC, make_env(), path, buffer_size=101)
    assert (model.replay_buffer.size(), path.exists()) == (0, False)
    model.learn(20).save(file := tmp_path / "model.zip")
    model.save_replay_buffer(handle := tmp_path / "handle.pkl")
    assert handle.stat().st_size < 5000

    resumed = sb3.SAC.load(file, make_env(n_envs=3), device="cpu")  # While the first one lives.
    resumed.learn(6, reset_num_timesteps=False)
    resumed.load_replay_buffer(handle)
    resumed.learn(6, reset_num_timesteps=False)
    assert len(model.replay_buffer.task) == 32
    drawn = resumed.replay_buffer.sample(2000).rewards[:, 0]
    assert set(drawn.tolist()) == set(model.replay_buffer.task.read()["rewards"].tolist())

    model.replay_buffer.close()
    resumed.replay_buffer.close()
    shutil.rmtree(path)
    elsewhere = sb3.SAC.load(file, device="cpu")
    elsewhere.predict(np.zeros(3, np.float32))
    elsewhere.load_replay_buffer(handle)
    with pytest.raises(mr.errors.EmptyError):
        elsewhere.replay_buffer.sample(1)
    assert not path.exists()
    for reset in (False, True):
        resumed = sb3.SAC.load(file, make_env(), device="cpu")
        with pytest.raises(mr.errors.NotFoundError, match=r"empty replay buffer.*reset\(\)"):
            resumed.learn(2, reset_num_timesteps=reset)
        assert not path.exists()
        resumed.replay_buffer.reset()
        assert resumed.learn(2, reset_num_timesteps=reset).replay_buffer.size() == 2
        resumed.replay_buffer.close()
        shutil.rmtree(path)
    fresh = make_model(sb3.SAC, make_env(), tmp_path / "unused")
    fresh.load_replay_buffer(handle)
    with pytest.raises(mr.errors.NotFoundError, match="empty replay buffer"):
        fresh.learn(2)


def test_another_environments_task_is_refused(path):
    replay = make_model(sb3.SAC, make_env(), path).learn(3).replay_buffer
    with pytest.raises(ValueError, match=r"need obs as float64 \(2, 2\)"):
        make_model(sb3.SAC, make_env("float64"), path).learn(3)
    assert replay.size() == 3
    replay.reset()
    assert (replay.size(), replay.pos) == (0, 0)


@pytest.mark.parametrize("count", [0, 3, 5, 12])
@pytest.mark.parametrize("is_dict", [False, True])
def test_the_arrays_read_as_the_stock_ones(path, count, is_dict):
    buffers, rng = extra("stable_baselines3.common.buffers"), np.random.default_rng(0)
    box = gym.spaces.Box(0, 1, (2, 4))
    arguments = (16, gym.spaces.Dict(a=box) if is_dict else box, gym.spaces.Discrete(5), "cpu", 3)
    stock = (buffers.DictReplayBuffer if is_dict else buffers.ReplayBuffer)(*arguments)
    ours = DiskReplayBuffer(*arguments, path=path)
    for _ in range(count):
        obs = [{"a": each} if is_dict else each for each in rng.random((2, 3, 2, 4), np.float32)]
        done = rng.random(3) < 0.5
        infos = [{"TimeLimit.truncated": bool(flag)} for flag in done & (rng.random(3) < 0.5)]
        step = (*obs, rng.integers(5, size=3), rng.random(3), done, infos)
        stock.add(*step), ours.add(*step)
    assert (ours.pos, ours.full) == (stock.pos, stock.full)
    keys = np.s_[
        :, 1, -1, ::2, [3, 0], ..., None, (2, 1), (slice(3), 0), ([1, 2], [0, 2]), (..., 0), stock.dones > 0
    ]
    for name in ("observations", "next_observations", "actions", "rewards", "dones", "timeouts"):
        found, wanted = (
            getattr(b, name)["a"] if is_dict and "obs" in name else getattr(b, name) for b in (ours, stock)
        )
        for key in (*keys, *[np.s_[1, :, 0], np.s_[[1, 2], :, 0]] * (wanted.ndim > 2)):
            np.testing.assert_array_equal(found[key], wanted[key], strict=True)
        assert (
            np.allclose(found, wanted)
            and (found + 1).mean() == (wanted + 1).mean()
            and found.max() == wanted.max()
        )
        for assign in (
            lambda: found.__setitem__(0, 0),  # noqa: B023
            lambda: found[:2].fill(0),  # noqa: B023
            lambda: np.add(found, 1, out=found),  # noqa: B023
            lambda: setattr(ours, name, wanted),  # noqa: B023
        ):
            with pytest.raises((TypeError, ValueError, AttributeError)):
                assign()
    assert path.exists() == bool(count)


def test_another_buffer_size_on_an_old_path(path):
    def resumed(size):
        return DiskReplayBuffer(size, gym.spaces.Discrete(9), gym.spaces.Discrete(2), path=path)

    for number in range(6):
        resumed(4).add(
            np.array([number]), np.array([number + 1]), np.zeros(1), np.zeros(1), np.zeros(1), [{}]
        )
    assert (resumed(8).task.capacity, resumed(8).observations[:5].ravel().tolist()) == (8, [2, 3, 4, 5, 0])
    with pytest.raises(ValueError, match="resize") as raised:
        resumed(2).size()
    exec(re.search(r"run (.*) once", str(raised.value))[1], {"mmreplay": mr})
    assert resumed(2).size() == 2


def test_pos_and_full_are_set_or_refused(path):
    replay = DiskReplayBuffer(4, gym.spaces.Discrete(9), gym.spaces.Discrete(2), path=path)
    replay.add(np.array([7]), np.array([8]), np.zeros(1), np.ones(1), np.zeros(1), [{}])
    replay.pos, replay.full = 1, False
    with pytest.raises(ValueError, match="follows from the stored steps"):
        replay.pos = 0
    assert replay._get_samples(np.array([0])).observations.tolist() == [[7]]
    with pytest.raises(ValueError, match="full follows from the stored steps"):
        replay.full = True
    assert set(replay.sample(40).observations.ravel().tolist()) == {7}
    assert (replay.size(), replay.pos, len(replay.task)) == (1, 1, 1)
    replay.dones[0] = True
    assert (replay.dones[0], replay.timeouts[0], replay.read([0]).dones) == (1, 1, 0)
    replay.close()
