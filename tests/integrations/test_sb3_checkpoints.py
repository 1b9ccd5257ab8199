"""`Checkpoints` keeps a model and its buffer together, and the buffers follow a rewind."""

import shutil
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest

import mmreplay as mr
from tests.helpers import assert_same
from tests.integrations.stored import unpack_release_2
from tests.integrations.test_sb3 import make_env, make_model, sb3, torch

# isort: split
from stable_baselines3.common import callbacks, envs, vec_env

from mmreplay.integrations.sb3 import Checkpoints, DiskHerReplayBuffer, PrioritizedDQN


class Crash(callbacks.BaseCallback):
    def __init__(self, at):
        super().__init__()
        self.at, self.means = at, {}

    def _on_step(self):
        if self.num_timesteps == self.at:
            raise KeyboardInterrupt
        self.means[self.num_timesteps] = self.training_env.obs_rms.mean.copy()
        return True


def env(space="box"):
    return vec_env.VecNormalize(make_env(space))


def crashed_run(path, checkpoints, at):
    """Train until that step, and return the means of `VecNormalize` by step."""
    model, crash = make_model(sb3.SAC, env(), path, learning_starts=27), Crash(at)
    with pytest.raises(KeyboardInterrupt):
        model.learn(100, [checkpoints, crash])
    model.replay_buffer.close()
    return crash.means


def stop_at(path):
    with mr.open(path, "r") as buffer:
        return buffer["replay"].stop


@pytest.mark.parametrize(("scheme", "is_lost"), [("", True), ("file://", False)])
def test_model_and_buffer_stay_together(path, tmp_path, scheme, is_lost):
    checkpoints = Checkpoints(f"{scheme}{tmp_path}/saved", every=10)
    assert checkpoints.restore(sb3.SAC, env(), path) is None and not path.exists()
    means = crashed_run(path, checkpoints, at=37)
    assert len(list((tmp_path / "saved").glob("manifests/*"))) == 2
    if is_lost:
        shutil.rmtree(path)
        path = tmp_path / "elsewhere"

    # A folder is the same place with and without "file://".
    checkpoints = Checkpoints(f"{'' if scheme else 'file://'}{tmp_path}/saved", every=10)
    resumed = checkpoints.restore(sb3.SAC, env(), path, device="cpu")
    replay = resumed.replay_buffer
    assert (resumed.num_timesteps, resumed._n_updates, replay.task.stop) == (30, 3, 30)
    assert replay.buffer.tasks == ["replay"]
    assert (resumed.get_vec_normalize_env().obs_rms.mean == means[30]).all()
    checkpoints.stop()
    resumed.learn(100, checkpoints, reset_num_timesteps=False)
    # The step that was dropped must not make a false one of the next.
    with mock.patch.object(resumed.env, "reset", wraps=resumed.env.reset) as reset:
        resumed.learn(1, reset_num_timesteps=False)
    assert reset.call_count == 1
    replay.buffer.checkpoint(backup=tmp_path / "saved")  # A newer checkpoint without a model is passed over.
    assert checkpoints.restore(sb3.SAC, env(), path).num_timesteps == 31
    assert replay.task.stop == 30
    replay.close()


def test_what_is_refused_changes_nothing(path, tmp_path):
    checkpoints = Checkpoints(tmp_path / "saved", every=10)
    crashed_run(path, checkpoints, at=14)
    with pytest.raises(ValueError, match="trained with VecNormalize"):
        checkpoints.restore(sb3.SAC, make_env(), path)
    with pytest.raises(ValueError, match="spaces do not match"):
        checkpoints.restore(sb3.SAC, env("float64"), path)
    assert stop_at(path) == 13

    other = make_model(sb3.SAC, env(), tmp_path / "other")
    with pytest.raises(ValueError, match="which this one would displace"):
        other.learn(1, checkpoints)
    assert other.replay_buffer.buffer.checkpoints() == []
    other.learn(2).replay_buffer.buffer.backup(tmp_path / "plain")
    with pytest.raises(ValueError, match="belongs to another buffer"):
        checkpoints.restore(sb3.SAC, env(), tmp_path / "other")
    assert stop_at(tmp_path / "other") == 2
    with pytest.raises(mr.errors.FormatError, match="hold no model"):
        Checkpoints(tmp_path / "plain", 1).restore(sb3.SAC, env(), path)

    stock = sb3.SAC("MlpPolicy", env(), buffer_size=50, device="cpu")
    with pytest.raises(ValueError, match="needs a model with replay_buffer_class"):
        stock.learn(20, checkpoints)
    assert stock.num_timesteps == 0


def test_a_run_that_died_before_its_first_model_leaves_no_steps(path, tmp_path):
    checkpoints = Checkpoints(tmp_path / "saved", every=10)
    for _ in range(2):
        crashed_run(path, checkpoints, at=7)
        assert stop_at(path) == 6
        assert checkpoints.restore(sb3.SAC, env(), path) is None
        assert stop_at(path) == 0


def test_a_new_dest_does_not_resume_the_model_of_an_old_one(path, tmp_path):
    crashed_run(path, Checkpoints(tmp_path / "first", every=5), at=7)
    assert Checkpoints(tmp_path / "second", every=5).restore(sb3.SAC, env(), path) is None
    assert stop_at(path) == 6


@pytest.mark.slow
@pytest.mark.skipif(np.__version__ < "2", reason="the stored models hold pickles of NumPy 2")
@pytest.mark.parametrize(("scheme", "name"), [("", "snapshots"), ("file://", "backups")])
def test_a_run_of_release_2_goes_on(path, tmp_path, scheme, name):
    def cart_pole():
        return vec_env.VecNormalize(vec_env.DummyVecEnv([lambda: gym.make("CartPole-v1")]))

    checkpoints = Checkpoints(f"{scheme}{unpack_release_2(tmp_path) / name}", every=10)
    with pytest.raises(ValueError, match="which this one would displace"):
        make_model(sb3.DQN, cart_pole(), tmp_path / "other").learn(1, checkpoints)
    model = checkpoints.restore(sb3.DQN, cart_pole(), path)
    assert (model.num_timesteps, stop_at(path)) == (20, 20)
    assert model.replay_buffer.buffer.tasks == ["replay"]
    assert round(model.get_vec_normalize_env().obs_rms.count) == 21
    with pytest.raises(KeyboardInterrupt):
        model.learn(100, [checkpoints, Crash(24)], reset_num_timesteps=False)
    model.replay_buffer.close()
    with pytest.raises(ValueError, match="trained with VecNormalize"):
        checkpoints.restore(sb3.DQN, gym.make("CartPole-v1"), path)
    assert stop_at(path) == 23

    model = checkpoints.restore(sb3.DQN, cart_pole(), path)
    assert (model.num_timesteps, stop_at(path)) == (20, 20)
    model.learn(3, checkpoints, reset_num_timesteps=False).replay_buffer.close()
    shutil.rmtree(path)
    assert (checkpoints.restore(sb3.DQN, cart_pole(), path).num_timesteps, stop_at(path)) == (23, 23)


@pytest.mark.parametrize("kind", ["n-step", "prioritized", "hindsight"])
def test_an_open_buffer_follows_a_rewind(tmp_path, kind):
    """A model whose buffer had another future ends as one whose buffer had none."""

    def build(path):
        if kind == "hindsight":
            flips = vec_env.DummyVecEnv([lambda: envs.BitFlippingEnv(4, max_steps=5)] * 2)
            return make_model(sb3.DQN, flips, None, {"path": path}, replay_buffer_class=DiskHerReplayBuffer)
        noise = make_env(n_envs=2, actions=gym.spaces.Discrete(3))
        if kind == "prioritized":
            return make_model(PrioritizedDQN, noise, path)
        return make_model(sb3.DQN, noise, path, {"n_steps": 3})

    def run(path, has_detour):
        model = build(path).learn(32)
        replay = model.replay_buffer
        if has_detour:
            replay.buffer.checkpoint()
            other = build(path)
            other.replay_buffer = replay
            other.set_random_seed(1)
            other.learn(40)
            replay.buffer.rewind()
        model.set_random_seed(2)
        position = replay.pos, replay.size(), replay.full
        model.learn(8, reset_num_timesteps=False)
        windows = replay.task.read(view=mr.Sequence(3, pad=True))
        replay.close()
        return position, windows, model.policy.state_dict()

    found, wanted = run(tmp_path / "a", has_detour=True), run(tmp_path / "b", has_detour=False)
    assert found[0] == wanted[0]
    assert_same(found[1], wanted[1])
    torch.testing.assert_close(found[2], wanted[2], rtol=0, atol=0)
