"""The layouts that the recorders of ALOHA and ManiSkill write."""

import io

import numpy as np
import pytest

from mmreplay.formats import import_data
from tests.formats.advice import stored
from tests.helpers import extra, nested_items

h5py, Image = extra("h5py"), extra("PIL.Image")

RED = np.tile(np.uint8([250, 0, 0]), (16, 24, 1))


def aloha(file, count, is_compressed):
    """Mobile ALOHA gives RGB to an encoder that expects BGR, and pads the files with zeros."""
    frames = np.stack([RED] * count)
    if is_compressed:
        Image.fromarray(RED[..., ::-1]).save(encoded := io.BytesIO(), "JPEG")
        frames = np.tile(np.frombuffer(encoded.getvalue() + bytes(count), np.uint8), (count, 1))
    with h5py.File(file, "w") as opened:
        opened.attrs.update(sim=False, compress=is_compressed)
        observed = {"qpos": np.arange(count * 14.0).reshape(count, 14), "images": {"cam_high": frames}}
        opened.update(nested_items({"observations": observed, "action": np.ones((count, 14), "f4")}))
        if is_compressed:
            opened["compress_len"] = np.full((1, count), len(encoded.getvalue()), "f4")


@pytest.mark.parametrize("is_compressed", [False, True])
def test_aloha(tmp_path, path, is_compressed):
    (folder := tmp_path / "demos").mkdir()
    for number, count in ((10, 4), (2, 6)):
        aloha(folder / f"episode_{number}.hdf5", count, is_compressed)
    assert import_data(folder, path).terminated == 0
    steps, lengths = stored(path)
    assert lengths == [6, 4] and steps["obs"]["qpos"][6, 0] == 0
    assert np.abs(steps["obs"]["images"]["cam_high"].astype(int) - RED).max() < 8
    assert import_data(folder / "episode_2.hdf5", tmp_path / "one").episodes == 1


@pytest.mark.parametrize("has_obs", [False, True])
def test_maniskill(tmp_path, path, has_obs):
    """Success sets `terminated`, and the recording goes on."""
    successes = [[0, 1, 0, 1, 1], [0, 1, 0]]
    with h5py.File(tmp_path / "trajectory.h5", "w") as opened:
        for number, success in enumerate(map(np.bool_, successes)):
            count = len(success)
            states = np.arange(count + 1.0)[:, None] + np.zeros(13)
            group = opened.create_group(f"traj_{number}")
            group.update(actions=np.ones((count, 8)), success=success, terminated=success)
            group.update({"truncated": np.arange(count) >= 2, "env_states/actors/cube": states})
            group.create_group("obs").update({"agent/qpos": states} if has_obs else {})
    (tmp_path / "trajectory.json").write_text('{"env_info": {"env_id": "PickCube-v1"}, "episodes": []}')
    assert import_data(tmp_path, path).terminated == 1
    steps, lengths = stored(path)
    assert lengths == [5, 3] and steps["success"].tolist() == [*successes[0], *successes[1]]
    after = steps["next_obs"]["agent"]["qpos"] if has_obs else steps["next_env_states"]["actors"]["cube"]
    assert after[:, 0].tolist() == [1, 2, 3, 4, 5, 1, 2, 3]
