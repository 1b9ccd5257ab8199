"""The layouts of imitation, d3rlpy, RLDS and Dopamine, and what Tianshou and TorchRL save."""

import gzip
import io
import json
import pickle
import struct
import warnings
import zlib

import numpy as np
import pytest

import mmreplay as mr
from mmreplay._files.checksum import checksum
from mmreplay.formats import export_data, import_data
from tests.formats.data import episodes, imported, steps, without
from tests.formats.layouts import assert_episodes, joined, random_episodes, refused, taken
from tests.helpers import assert_same, extra, flip, import_torchrl

h5py = extra("h5py")


def test_imitation(tmp_path):
    each = joined(episodes())
    arrays = {"obs": each["obs"], "acts": each["actions"], "rews": each["rewards"], "indices": [3, 7]}
    np.savez(tmp_path / "a.npz", **arrays, terminal=[True, False, False], infos=np.array([{}] * 9))
    imported(tmp_path / "a.npz", "imitation", steps(ended=True))


def test_imitation_as_hugging_face_saves_it(tmp_path):
    rows = [
        {
            "obs": e["obs"],
            "acts": e["actions"],
            "rews": e["rewards"],
            "terminal": e["terminals"][-1],
            "infos": ["{}"],
        }
        for e in episodes()
    ]
    extra("datasets").Dataset.from_list(rows).save_to_disk(tmp_path / "rollouts", num_shards=1)
    imported(tmp_path / "rollouts", "flat", steps(ended=True))


@pytest.mark.parametrize("is_tuple", [False, True])
@pytest.mark.slow
def test_d3rlpy_both_ways(tmp_path, is_tuple):
    dataset = extra("d3rlpy").dataset
    flat = without(steps(ended=True), "next_obs")
    obs = [flat["obs"], -flat["obs"]] if is_tuple else flat["obs"]
    theirs = dataset.MDPDataset(obs, flat["actions"], flat["rewards"], flat["terminals"], flat["truncations"])
    with open(tmp_path / "a.h5", "w+b") as file:
        theirs.dump(file)
    imported(tmp_path / "a.h5", "d3rlpy2", flat | ({"obs": {"0": obs[0], "1": obs[1]}} if is_tuple else {}))
    import_data(tmp_path / "a.h5", tmp_path / "buffer", format="d3rlpy")
    export_data(tmp_path / "buffer", tmp_path / "b.h5", format="d3rlpy")
    with open(tmp_path / "b.h5", "rb") as file:
        again = dataset.ReplayBuffer.load(file, dataset.InfiniteBuffer())
    assert again.transition_count == theirs.transition_count and len(again.sample_transition_batch(4)) == 4
    for one, other in zip(again.episodes, theirs.episodes, strict=True):
        np.testing.assert_equal(one.serialize(), other.serialize())


@pytest.mark.parametrize("kind", ["ring", "vector", "from_data"])
@pytest.mark.parametrize("name", ["a.h5", "a.pkl"])
@pytest.mark.slow
def test_tianshou_as_it_loads_them(tmp_path, kind, name):
    data, flat = extra("tianshou.data"), steps()
    theirs = ("obs", "act", "rew", "terminated", "truncated", "obs_next")
    arrays = dict(zip(theirs, flat.values(), strict=True))
    if kind == "from_data":
        buffer = data.ReplayBuffer.from_data(**arrays, done=flat["terminals"] | flat["truncations"])
    else:
        buffer = data.ReplayBuffer(7) if kind == "ring" else data.VectorReplayBuffer(14, 2)
        for row in range(9):
            buffer.add(data.Batch(taken(arrays, row if kind == "ring" else [row, row])))
    file = tmp_path / name
    buffer.save_hdf5(str(file)) if name == "a.h5" else file.write_bytes(pickle.dumps(buffer))
    loaded = buffer[buffer.sample_indices(0)]
    imported(file, "tianshou", {ours: loaded[key] for ours, key in zip(flat, theirs, strict=True)})


@pytest.mark.parametrize("kind", ["Flat", "Nested", "H5"])
@pytest.mark.parametrize(("capacity", "envs"), [(20, 1), (7, 1), (20, 2), (7, 2)])
def test_torchrl_checkpointers(tmp_path, kind, capacity, envs):
    import_torchrl()
    data, torch, flat = extra("torchrl.data"), extra("torch"), steps()
    done = {"terminated": flat["terminals"], "truncated": flat["truncations"]}
    done = {k: v[:, None] for k, v in (done | {"done": flat["terminals"] | flat["truncations"]}).items()}
    following = {"observation": flat["next_obs"], "reward": flat["rewards"][:, None], **done}
    rows = extra("tensordict").TensorDict(
        {"observation": flat["obs"], "action": flat["actions"], "next": following}, [9]
    )
    rows = torch.stack([rows] * envs) if envs > 1 else rows
    storage = data.LazyTensorStorage(capacity * envs, ndim=rows.ndim)
    storage.checkpointer = getattr(data, f"{kind}StorageCheckpointer")()
    replay = data.ReplayBuffer(storage=storage)
    with warnings.catch_warnings(action="ignore"):
        replay.extend(rows[..., :5]), replay.extend(rows[..., 5:])
        replay.dumps(tmp_path / "saved")
    imported(tmp_path / "saved", "torchrl", joined([taken(flat, slice(-capacity, None))] * envs))


def test_minari_episodes_without_their_last_observation(tmp_path):
    with h5py.File(file := tmp_path / "main_data.hdf5", "w") as opened:
        for number, episode in enumerate(episodes((3, 4, 2, 3))):
            obs = episode["obs"][: None if number > 1 else -1]
            episode |= {"observations": obs, "infos/qpos": -obs, "terminations": episode["terminals"]}
            opened.create_group(f"episode_{number}").update(without(episode, "obs", "terminals"))
    done, stored = imported(file, "minari")
    expected = taken(steps((3, 4, 2, 3), ended=True), np.arange(12) != 6)
    expected["truncations"][5], expected["next_obs"][2] = True, expected["obs"][2]
    assert_same(
        stored,
        expected | {"infos": {"qpos": -expected["obs"]}, "next_infos": {"qpos": -expected["next_obs"]}},
    )
    assert "1 last steps have no next_obs" in done.notes[-1]


def test_a_soft_link_leads_to_no_other_file(tmp_path):
    with h5py.File(tmp_path / "private.h5", "w") as opened:
        opened["inner/obs"] = np.ones(9)
    with h5py.File(file := tmp_path / "a.h5", "w") as opened:
        opened.update(without(steps(), "obs", "next_obs") | {"kept/x": np.arange(9)})
        opened.update(door=h5py.ExternalLink("private.h5", "inner"), obs=h5py.SoftLink("/door/obs"))
        opened.update(alias=h5py.SoftLink("kept/x"), circle=h5py.SoftLink("/circle"))
    refused(file, "obs cannot be stored: it lies in another file")
    assert imported(file, "flat", map={"obs": ""})[1]["alias"].tolist() == [*range(9)]


def test_dopamine(tmp_path):
    made = random_episodes(np.random.default_rng(0), (5, 6, 4, 7))
    made[1]["done"][-1] = made[3]["done"][-1] = False  # A time limit, and the tail.
    rows = joined([{k: np.concatenate([np.zeros_like(v[:3]), v]) for k, v in e.items()} for e in made])
    (folder := tmp_path / "replay_logs").mkdir()
    for number, added in enumerate((20, 34)):
        ring = taken(rows, np.roll(np.arange(added - 20, added), added))
        names = {"observation": "obs", "action": "actions", "reward": "rewards", "terminal": "done"}
        for name, array in (
            {f"$store$_{k}": ring[v] for k, v in names.items()} | {"add_count": added}
        ).items():
            with gzip.open(folder / f"{name}_ckpt.{number}.gz", "wb") as file:
                np.save(file, array)
    done = assert_episodes(folder, made[:3], made[3:], lacks=["next_obs"])
    assert (done.format, done.terminated) == ("dopamine", 2)


def varint(value):
    value &= (1 << 64) - 1
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def part(number, content):
    return varint(number << 3 | 2) + varint(len(content)) + content


def record(features):
    def encoded(values):
        if isinstance(values, list):
            return part(1, b"".join(part(1, value) for value in values))
        if values.dtype.kind == "f":
            return part(2, part(1, values.astype("<f4").tobytes()))
        return part(3, part(1, b"".join(varint(int(value)) for value in values.ravel())))

    def summed(content):
        value = checksum(content)
        return content + struct.pack("<I", ((value >> 15 | value << 17) + 0xA282EAD8) % 2**32)

    content = part(
        1, b"".join(part(1, part(1, k.encode()) + part(2, encoded(v))) for k, v in features.items())
    )
    return summed(struct.pack("<Q", len(content))) + summed(content)


def rlds(folder, acts_last, lengths=(3, 4, 2), last_reward=0):
    def tensor(dtype, *shape, encoding="none"):
        return {"tensor": {"shape": {"dimensions": [*map(str, shape)]}, "dtype": dtype, "encoding": encoding}}

    def group(**features):
        return {"featuresDict": {"features": features}}

    def png(value):
        extra("PIL.Image").new("RGB", (5, 4), (int(value),) * 3).save(file := io.BytesIO(), "PNG")
        return file.getvalue()

    flag = tensor("bool")
    observation = group(state=tensor("float32", 2), image={"image": {"dtype": "uint8"}})
    step = group(observation=observation, action=tensor("float32", 3), reward=tensor("float32"), is_last=flag)
    step["featuresDict"]["features"] |= {
        "is_terminal": flag,
        "instruction": {"text": {}},
        "count": tensor("int64"),
    }
    step["featuresDict"]["features"] |= {"exact": tensor("float64", encoding="zlib")}
    folder.mkdir()
    described = group(steps={"sequence": {"feature": step}}, episode_metadata=group(scene={"text": {}}))
    (folder / "features.json").write_text(json.dumps(described))
    records = []
    for number, episode in enumerate(episodes(lengths)):
        obs = episode["obs"][: -1 if acts_last else None]
        last = np.arange(len(obs)) == len(obs) - 1
        features = {
            "observation/state": obs,
            "observation/image": [png(row[0] % 256) for row in obs],
            "action": np.vstack([episode["actions"], np.zeros(3)])[: len(obs)],
            "reward": np.append(episode["rewards"], last_reward * (number == len(lengths) - 1))[: len(obs)],
            "is_last": last,
            "is_terminal": last & episode["terminals"][-1],
            "instruction": ["öffne".encode()] * len(obs),
            "count": -(obs[:, 0].astype(int) << 40),
            "exact": [zlib.compress(np.float64(0.1).tobytes())] * len(obs),
        }
        records.append(
            record(
                {f"steps/{k}": v for k, v in features.items()} | {"episode_metadata/scene": [b"%d" % number]}
            )
        )
    (folder / "robot-train.tfrecord-00000-of-00001").write_bytes(b"".join(records))
    (folder / "robot-val.tfrecord-00000-of-00001").write_bytes(records[0])
    return folder


def test_a_reward_in_the_last_row_of_a_late_episode_of_rlds(tmp_path):
    extra("imagecodecs")
    _, stored = imported(rlds(tmp_path / "robot", False, (2,) * 25, last_reward=0.25), "rlds")
    assert stored["rewards"][-1] == 0.25


@pytest.mark.parametrize("acts_last", [False, True])
def test_rlds(tmp_path, acts_last):
    extra("imagecodecs")
    folder, flat = rlds(tmp_path / "robot", acts_last), steps(ended=True)
    _, stored = imported(folder, "rlds")
    assert ("next_obs" in stored) != acts_last
    for name in ("obs", "next_obs")[: 2 - acts_last]:
        assert_same(stored[name]["state"], flat[name])
        assert (stored[name]["image"] == flat[name][:, :1, None, None]).all()
    assert all(
        (stored[name] == flat[name]).all() for name in ("actions", "rewards", "terminals", "truncations")
    )
    assert (stored["count"] == -(flat["obs"][:, 0].astype(int) << 40)).all() and (
        stored["exact"] == 0.1
    ).all()
    assert set(stored["instruction"]) == {"öffne"}
    assert mr.open(next(tmp_path.glob("*.buffer")), "r")["robot"].episodes()["scene"].tolist() == [*"012"]
    assert imported(folder, "rlds", key="val", codec="keep")[0].fields["obs"]["image"].codec == "png"
    flip(folder / "robot-train.tfrecord-00000-of-00001", 500)
    refused(folder, "checksum")
