"""A preset follows a rewind of its buffer, and a `load` that fails loses no steps."""

import resource
from contextlib import contextmanager

import numpy as np
import pytest

import mmreplay as mr
from mmreplay.formats import save_arrays
from mmreplay.presets import BootstrapReplayBuffer, EnvironmentsReplayBuffer, Episode, LatentReplayBuffer
from tests.helpers import assert_same, extra


def write_offline_file(file, count, width=1):
    numbers = np.arange(count, dtype=np.float32)[:, None]
    arrays = dict.fromkeys(("actions", "rewards", "data_policy_mean", "data_policy_logvar"), numbers)
    arrays |= dict.fromkeys(("observations", "next_observations"), numbers.repeat(width, axis=1))
    save_arrays({**arrays, "terminals": np.ones_like(numbers)}, file, format="npy")


@contextmanager
def small_files(size_bytes):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_masks_and_batches_repeat_after_a_rewind(path, tmp_path):
    def go_on(replay):
        first = replay.sample(200, with_data_policy=True)
        for number in range(6):
            replay.add(([number], [number], [0], 0, 0))
        return first, replay.sample(50), replay.sample(50, with_data_policy=True)

    write_offline_file(tmp_path / "a.npy", 10)
    with BootstrapReplayBuffer(path, capacity=10, seed=0) as replay:
        replay.load(tmp_path / "a.npy")
        replay.buffer.checkpoint()
        wanted = go_on(replay)
        assert len(np.unique(replay.buffer["steps"].read()["bootstrap_mask"][-6:], axis=0)) > 1
    with BootstrapReplayBuffer(path, capacity=10) as replay:
        assert set(replay.sample(200, with_data_policy=True)[0].ravel()) == {6, 7, 8, 9}
        replay.buffer.rewind()  # This brings back the six steps that were evicted.
        np.testing.assert_equal(go_on(replay), wanted)


def test_the_choice_of_environments_repeats_after_a_rewind(path):
    with EnvironmentsReplayBuffer(path, [0.0, 1.0, 2.0], 1, 1, 30, seed=0) as replay:
        for param in range(3):
            episode = Episode()
            episode.append([[param]], [[0]], [[0]], [[0]], [1], [[param]])
            replay.store(episode)
        replay.buffer.checkpoint()
        wanted = replay.sample_batch(20, 2)
        assert (replay.sample_batch(20, 2)["env_params"] != wanted["env_params"]).any()
        replay.buffer.rewind()
        assert_same(replay.sample_batch(20, 2), wanted)


def test_offline_steps_stay_if_a_file_cannot_be_stored(path, tmp_path):
    write_offline_file(tmp_path / "small.npy", 5)
    write_offline_file(tmp_path / "large.npy", 3, width=300_000)
    with BootstrapReplayBuffer(path, capacity=100) as replay:
        replay.load(tmp_path / "small.npy")
        wanted = replay.buffer["steps"].read()
        with small_files(1 << 20), pytest.raises(mr.errors.StorageError):
            replay.load(tmp_path / "large.npy")
        assert_same(replay.buffer["steps"].read(), wanted)
        assert len(replay.sample(3, with_data_policy=True)) == 8


def test_real_steps_stay_if_a_file_cannot_be_stored(path, tmp_path):
    extra("h5py")

    def filled(path, count):
        replay = LatentReplayBuffer(path, 5000, 1, 1000, 1, silent=True)
        obs, zeros = np.full((count, 1000), count), np.zeros((count, 1))
        replay.add_samples(obs, zeros, obs, zeros, zeros, "real")
        return replay

    for count in (2, 5000):
        with filled(tmp_path / f"{count}.zarr", count) as source:
            source.save(tmp_path / f"{count}.h5")
    with filled(path, 3) as replay:
        real = replay.buffer["real"]
        with small_files(1 << 16), pytest.raises(mr.errors.StorageError):
            replay.load(tmp_path / "5000.h5")
        assert real.read()["obs"][:, 0].tolist() == [3, 3, 3]
        replay.load(tmp_path / "2.h5")
        assert (real.read()["obs"][:, 0].tolist(), real.capacity) == ([2, 2], 5000)
