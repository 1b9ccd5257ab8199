import gzip
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

import mmreplay as mr
from mmreplay.presets import (
    BootstrapReplayBuffer,
    EnvironmentsReplayBuffer,
    Episode,
    Experience,
    LatentReplayBuffer,
)
from tests.formats.test_unpickling import Calls
from tests.helpers import assert_frequencies, extra


def columns(start, stop, *widths):
    return [np.repeat(np.arange(start, stop, dtype=float)[:, None], width, axis=1) for width in widths]


def transitions(start, stop):
    obs, actions, rewards = columns(start, stop, 3, 2, 1)
    return obs, actions, obs + 1, rewards, np.zeros(stop - start, bool)


def test_importing_them_needs_no_extra():
    code = "import sys, mmreplay.presets; assert not {'torch', 'h5py', 'gymnasium'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


class TestLatent:
    def test_real_rows_then_latent_ones(self, path):
        with LatentReplayBuffer(path, 10, 20, 3, 2) as replay:
            replay.add_samples(*transitions(0, 13), sample_type="real")
            with pytest.raises(mr.errors.EmptyError, match="latent"):
                replay.sample(4)
            replay.add_samples(*transitions(100, 105))
            with pytest.raises(ValueError, match="sample_type"):
                replay.add_samples(*transitions(0, 1), sample_type="model")
        with LatentReplayBuffer(path, 10, 20, 3, 2, immutable=True) as replay:
            with pytest.raises(ValueError, match="immutable"):
                replay.add_samples(*transitions(0, 1))
            assert (len(replay), replay.obs_dim, replay.action_dim) == (15, 3, 2)
            batch = replay.sample(200)
        widths = {"obs": 3, "actions": 2, "next_obs": 3, "rewards": 1, "terminals": 1}
        assert {k: (v.shape, v.dtype) for k, v in batch.items()} == {
            name: ((400, width), np.float32) for name, width in widths.items()
        }
        assert set(batch["rewards"][:200, 0]) == set(range(3, 13))
        assert set(batch["rewards"][200:, 0]) == set(range(100, 105))
        assert (batch["next_obs"] == batch["rewards"] + 1).all()

    def test_files(self, tmp_path, capsys):
        h5py, file = extra("h5py"), tmp_path / "real.h5"
        with LatentReplayBuffer(tmp_path / "a", 10, 5, 3, 2, silent=True) as replay:
            replay.save(file)
            replay.load(file)
            replay.add_samples(*transitions(0, 13), sample_type="real")
            replay.save(file)
        assert not capsys.readouterr().out
        with h5py.File(file) as saved:
            assert {name: saved[name].compression for name in saved} == dict.fromkeys(
                ["obs", "actions", "next_obs", "rewards", "terminals"], "lzf"
            )
            assert saved["rewards"][:, 0].tolist() == list(range(3, 13))

        def stored(replay):
            return replay.buffer["real"].read()["rewards"][:, 0].tolist()

        with LatentReplayBuffer(tmp_path / "b", 4, 5, 3, 2, load_from=file) as replay:
            assert stored(replay) == [9, 10, 11, 12]
            replay.add_samples(*transitions(50, 51), sample_type="real")
        assert "4 of 10" in capsys.readouterr().out
        with LatentReplayBuffer(tmp_path / "b", 4, 5, 3, 2, load_from=file) as replay:
            assert stored(replay) == [10, 11, 12, 50]
            replay.load(file)
            with h5py.File(file, "r+") as saved:
                del saved["actions"]
                saved["actions"] = np.zeros((10, 5))
            (tmp_path / "cut").write_bytes(file.read_bytes()[:900])
            for name, message in {"real.h5": "actions in", "cut": "cut short", "none": "no file"}.items():
                with pytest.raises(mr.Error, match=message):
                    replay.load(tmp_path / name)
            assert stored(replay) == [9, 10, 11, 12]


def data_set(count=12, **more):
    obs, actions, next_obs, rewards, _ = transitions(0, count)
    return {
        "observations": obs,
        "next_observations": next_obs,
        "actions": actions,
        "rewards": rewards[:, 0],
        "terminals": np.arange(count) % 5 == 4,
        **more,
    }


def pickled(file, content):
    file.write_bytes(gzip.compress(pickle.dumps(content)))
    return file


class TestBootstrap:
    def test_masks_stay_with_their_steps(self, path):
        with BootstrapReplayBuffer(path, 3, 2, seed=0) as replay:
            with pytest.raises(mr.errors.EmptyError):
                replay.sample(1)
            for obs, action, next_obs, reward, done in zip(*transitions(0, 500), strict=True):
                replay.add((obs, next_obs, action, float(reward[0]), done))
            masks = replay.buffer["steps"].read()["bootstrap_mask"]
        assert_frequencies(masks, {0: 0.2, 1: 0.8})
        with pytest.raises(ValueError, match=r"stores \(3, 2\)"):
            BootstrapReplayBuffer(path, 4, 2)
        with BootstrapReplayBuffer(path, 3, 2) as replay:
            batch = replay.sample(64)
            with pytest.raises(mr.errors.EmptyError, match="data policy"):
                replay.sample(1, with_data_policy=True)
        assert [(a.shape, a.dtype) for a in batch] == [((64, n), np.float32) for n in (3, 3, 2, 1, 1, 4)]
        assert (batch[1] == batch[3] + 1).all()
        assert (batch[5] == masks[batch[3][:, 0].astype(int)]).all()

    @pytest.mark.parametrize("name", ["saved.npy", "saved.gz"])
    def test_files(self, path, tmp_path, name, capsys):
        mean, mask = columns(0, 12, 2, 7)
        content = data_set(bootstrap_mask=mask, data_policy_mean=mean, data_policy_logvar=-mean)
        with BootstrapReplayBuffer(path, capacity=10) as replay:
            assert replay.load(pickled(tmp_path / "data", content)) == sum(range(10)) / 2
            assert "22.5" in capsys.readouterr().out
            replay.add((np.zeros(3), np.ones(3), np.zeros(2), 99, False))
            replay.save(tmp_path / name)
        for place in (path, tmp_path / "other"):
            with BootstrapReplayBuffer(place, capacity=10) as replay:
                if place != path:
                    replay.load(tmp_path / name)
                assert set(replay.sample(300)[3][:, 0]) == {*range(3, 12), 99}
                *_, reward, _, mask, mean, logvar = replay.sample(300, with_data_policy=True)
                assert set(reward[:, 0]) == set(range(3, 12))
                assert mask.shape == (300, 7)
                assert all((values == reward).all() for values in (mask, mean, -logvar))
                replay.load(tmp_path / name, bootstrap_dim=2)
                assert replay.sample(5)[5].shape == (5, 2)
                replay.load(pickled(tmp_path / "plain", data_set()))
                assert replay.sample(5)[5].shape == (5, 4)

    @pytest.mark.parametrize(
        ("content", "message"),
        [
            ([1, 2], "not a dict"),
            ({"rewards": np.zeros(3)}, "lacks observations"),
            (data_set(rewards=np.zeros(11)), "differ in length"),
            (data_set(actions=np.zeros((12, 3))), "actions in"),
            (data_set(actions=[[1], [1, 2]]), "actions in"),
            (data_set(data_policy_mean=np.zeros((12, 2))), "lacks data_policy_logvar"),
            (data_set(rewards=Calls(os.system, ("true",))), "asks to run"),
        ],
    )
    def test_a_refused_file_changes_nothing(self, path, tmp_path, content, message):
        with BootstrapReplayBuffer(path, 3, 2) as replay:
            replay.load(pickled(tmp_path / "good", data_set()))
            with pytest.raises(mr.Error, match=message):
                replay.load(pickled(tmp_path / "bad", content))
            assert len(replay) == 12


class TestExperience:
    @pytest.mark.parametrize("state_dims", [[9, 9, 9, 2, 5], [2, 5], {4: 5, 3: 2}])
    def test_steps_and_trajectories(self, path, state_dims):
        def build():
            return Experience(path, state_dims, 6, 3, [3, 4], 100)

        def play(replay, first, count):
            for i in range(first, first + count):
                replay.store(np.full(5, i), i, np.full(6, i), np.full(5, i + 1), i, i == first + count - 1, 4)

        with build() as replay:
            play(replay, 10, 2)
            with pytest.raises(mr.errors.EmptyError, match="no episode"):
                replay.sample_traj(1, 4)
            replay.finish(4)
            replay.finish(4)
            play(replay, 20, 6)
            replay.finish(4)
            play(replay, 30, 3)  # Never finished.
        with build() as replay:
            play(replay, 40, 4)
            replay.finish(4)
            assert (replay.get_size(4), replay.get_traj_size(4), replay.get_size(3)) == (15, 3, 0)
            states, actions, lengths = replay.sample_traj(10**9, 4)
            assert sorted(zip(actions.tolist(), lengths.tolist(), strict=True)) == [
                ([10, 11, 0, 0], 2),
                ([20, 21, 22, 23], 4),
                ([40, 41, 42, 43], 4),
            ]
            assert (states == actions[..., None]).all()
            assert all(len(set(replay.sample_traj(2, 4)[1][:, 0])) == 2 for _ in range(30))
            batch = replay.sample(7, 4)
            assert [a.shape[1:] for a in batch] == [(5,), (), (6,), (5,), (), ()]
            assert "".join(a.dtype.kind for a in batch) == "fifffi"
            assert (batch[3][:, 0] == batch[1] + 1).all()
            for call in (replay.sample, replay.sample_traj):
                with pytest.raises(mr.errors.EmptyError):
                    call(1, 3)
                with pytest.raises(KeyError, match="no task 0"):
                    call(1, 0)


def episode_of(param, first, count):
    episode = Episode()
    obs = np.zeros((1, 3))
    for i in range(first, first + count):
        obs[:] = i
        episode.append(
            obs, np.full((1, 2), i), obs + 1, np.array([i]), np.array([False]), np.float32([param])
        )
    return episode


class TestEnvironments:
    @pytest.mark.parametrize("params", [[0.1, 0.2, 0.3], [(0.1, 1), (0.1, 2), (0.3, 1)]])
    @pytest.mark.parametrize("encoding", ["1hot", None])
    def test_batches(self, path, params, encoding):
        with EnvironmentsReplayBuffer(path, params, 3, 2, 31, encoding) as replay:
            with pytest.raises(mr.errors.EmptyError):
                replay.sample_batch(2, 2)
            replay.store(episode_of(params[0], 0, 13))
            replay.store(episode_of(params[2], 200, 2))
            with pytest.raises(KeyError, match="no task has the parameter"):
                replay.store(episode_of(np.add(params[0], 5), 0, 1))
            with pytest.raises(mr.errors.EmptyError):
                replay.store(Episode())
        with pytest.raises(ValueError, match="env_param"):
            EnvironmentsReplayBuffer(path, params[::-1], 3, 2, 31, encoding)
        with EnvironmentsReplayBuffer(path, params, 3, 2, 31, encoding, seed=0) as replay:
            batch = replay.sample_batch(400, 5)
            labels = np.eye(3) if encoding else np.float32(params).reshape(3, -1)
            assert (replay.encode_env_idx(1) == labels[1]).all()
            assert (replay.encode_env_param(np.float32([params[2], params[0]])) == labels[2]).all()
        inner = {"observations": (3,), "next_observations": (3,), "actions": (2,), "rewards": (1,)}
        inner |= {"terminals": (), "env_params": labels.shape[1:]}
        assert {k: (v.shape, v.dtype) for k, v in batch.items()} == {
            name: ((400, 5, *shape), np.float32) for name, shape in inner.items()
        }
        assert set(batch["rewards"].ravel()) == {*range(3, 13), 200, 201}
        assert (batch["observations"] == batch["rewards"]).all()
        positions = batch["rewards"][..., 0].astype(int) // 100
        assert (positions == positions[:, :1]).all()
        assert (batch["env_params"] == labels[positions]).all()
        assert_frequencies(positions[:, 0], {0: 1, 2: 1})

    def test_parameters_must_differ(self, path):
        with pytest.raises(ValueError, match="differ as float32"):
            EnvironmentsReplayBuffer(path, [0.1, 0.1 + 1e-12], 3, 2, 10)
        assert not path.exists()
