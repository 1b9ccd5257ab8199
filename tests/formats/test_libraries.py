"""The formats of particular libraries, written by the library itself wherever it installs."""

import collections
import io
import json
import pickle
import shutil
import types

import gymnasium as gym
import numpy as np
import pytest
import zarr

import mmreplay as mr
from mmreplay.formats import import_data
from tests.formats.data import episodes, imported, steps, without
from tests.helpers import assert_same, extra, import_torchrl, nested_items

Transition = collections.namedtuple("Transition", "state action next_state reward done")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari", "ignore::DeprecationWarning")


def dumped(file, content):
    file.write_bytes(pickle.dumps(content))
    return file


@pytest.mark.parametrize("storage", ["hdf5", "arrow", "parquet"])
@pytest.mark.parametrize("flat_image", [False, True])
def test_minari(tmp_path, monkeypatch, storage, flat_image):
    minari, _ = extra("minari"), extra("pyarrow")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    lengths, spaces = (3, 4, 2) * 4, gym.spaces
    pair = spaces.Tuple([spaces.Discrete(9), spaces.Box(-1e4, 1e4, (2, 1))])
    space = spaces.Dict(image=spaces.Box(0, 255, (32, 40, 3), np.uint8), pair=pair)
    buffers = []
    for each in episodes(lengths):
        count = len(each["obs"])
        # Images that compress to one size are stored as a 2-D array.
        images = np.random.default_rng(count).integers(
            0, 1 if flat_image else 256, (count, 32, 40, 3), np.uint8
        )
        buffers.append(
            minari.data_collector.EpisodeBuffer(
                observations={"image": images, "pair": (np.arange(count), each["obs"][..., None])},
                actions=each["actions"],
                rewards=list(each["rewards"]),
                terminations=list(each["terminals"]),
                truncations=list(each["truncations"]),
                infos={"grid": np.arange(count * 4).reshape(count, 2, 2)},
            )
        )
    dataset = minari.create_dataset_from_buffers(
        "demo-v0",
        buffers,
        observation_space=space,
        action_space=spaces.Box(-1e4, 1e4, (3,)),
        data_format=storage,
    )
    _, stored = imported(tmp_path / "datasets/demo-v0", "minari")
    expected = steps(lengths, ended=True)
    for name, rows in {"obs": slice(-1), "next_obs": slice(1, None)}.items():
        expected[name] = {
            "image": np.concatenate([e.observations["image"][rows] for e in dataset]),
            "pair": {
                "0": np.concatenate([np.arange(n + 1)[rows] for n in lengths]),
                "1": expected[name][..., None],
            },
        }
        expected[name.replace("obs", "infos")] = {
            "grid": np.concatenate([b.infos["grid"][rows] for b in buffers])
        }
    assert_same(stored, expected)


@pytest.mark.parametrize("adds", [7, 13])
@pytest.mark.parametrize("kind", ["plain", "dict", "optimized"])
def test_stable_baselines3(tmp_path, kind, adds):
    buffers = extra("stable_baselines3.common.buffers")
    box, data = gym.spaces.Box(-1e4, 1e4, (2,)), steps((3, 4, 9))
    wrap = (lambda obs: {"x": obs}) if kind == "dict" else (lambda obs: obs)
    options = (
        {"optimize_memory_usage": True, "handle_timeout_termination": False} if kind == "optimized" else {}
    )
    replay = (buffers.DictReplayBuffer if kind == "dict" else buffers.ReplayBuffer)(
        20,
        gym.spaces.Dict(x=box) if kind == "dict" else box,
        gym.spaces.Box(-1e4, 1e4, (3,)),
        n_envs=2,
        **options,
    )
    for i in range(adds):
        obs, next_obs = (wrap(data[name][i] + np.float32([[0], [1000]])) for name in ("obs", "next_obs"))
        done, infos = (
            data["terminals"][i] | data["truncations"][i],
            [{"TimeLimit.truncated": data["truncations"][i]}],
        )
        replay.add(
            obs, next_obs, data["actions"][[i, i]], data["rewards"][[i, i]], np.array([done] * 2), infos * 2
        )
    rows = np.arange(max(adds - 10 + (kind == "optimized"), 0), adds)
    expected = {name: array[np.tile(rows, 2)] for name, array in data.items()}
    expected["rewards"] = expected["rewards"].astype(np.float32)
    for name in ("obs", "next_obs"):
        expected[name] = wrap(expected[name] + np.float32([0, 1000]).repeat(len(rows))[:, None])
    if kind == "optimized":
        expected["terminals"] |= expected["truncations"]
        expected = without(expected, "next_obs") | {"truncations": np.zeros(2 * len(rows), bool)}
    imported(dumped(tmp_path / "replay.pkl", replay), "sb3", expected)


@pytest.mark.parametrize("capacity", [12, 40])
@pytest.mark.parametrize("layout", ["flattened", "two axes"])
def test_torchrl(tmp_path, layout, capacity):
    _, data, torch = import_torchrl(), extra("torchrl.data"), extra("torch")
    flat = steps()
    both = {
        name: torch.from_numpy(np.stack([a, a + 1000 if "obs" in name else a])) for name, a in flat.items()
    }
    ends = both["terminals"] | both["truncations"]
    outcome = {
        "reward": both["rewards"],
        "terminated": both["terminals"],
        "truncated": both["truncations"],
        "done": ends,
    }
    numbers = ends.cumsum(1) - ends.long() + torch.tensor([[0], [10]])
    following = {"observation": both["next_obs"], **{key: value[..., None] for key, value in outcome.items()}}
    batch = extra("tensordict").TensorDict(
        {
            "observation": both["obs"],
            "action": both["actions"],
            "next": following,
            ("collector", "traj_ids"): numbers,
        },
        [2, 9],
    )
    replay = data.TensorDictReplayBuffer(
        storage=data.LazyMemmapStorage(capacity, ndim=1 + (layout == "two axes"))
    )
    for piece in batch.split(3, dim=1):
        replay.extend(piece.reshape(-1) if layout == "flattened" else piece)
    replay.dumps(tmp_path / "dump")
    done = import_data(tmp_path / "dump", tmp_path / "buffer")
    task = mr.open(tmp_path / "buffer", "r")["dump"]
    stored, first = task.read(), 3 * (capacity == 12)
    order = np.argsort(stored["obs"][:, 0])
    for name in flat:
        assert_same(stored[name][order], both[name][:, first:].flatten(0, 1).numpy())
    assert (done.format, sorted(task.episodes()["lengths"])) == ("torchrl", [3, 3, 4, 4][2 * bool(first) :])


def test_tianshou(tmp_path):
    data = steps()
    names = {
        "obs": "obs",
        "act": "actions",
        "rew": "rewards",
        "obs_next": "next_obs",
        "terminated": "terminals",
    }

    def laid_out(array):
        # A full ring whose oldest row is its third, one that is partly filled, and an empty one.
        return np.concatenate(
            [np.roll(array[:7], 2, axis=0), array[7:], np.zeros((12, *array.shape[1:]), array.dtype)]
        )

    meta = {theirs: laid_out(data[ours]) for theirs, ours in names.items()}
    meta |= {"done": laid_out(data["terminals"] | data["truncations"]), "policy": {}}
    replay = types.SimpleNamespace(
        _meta=types.SimpleNamespace(**meta), maxsize=21, last_index=np.array([1, 8, 14])
    )
    replay._offset, replay._lengths = np.array([0, 7, 14]), np.array([7, 2, 0])
    imported(dumped(tmp_path / "replay.pkl", replay), "tianshou", data)


def test_robomimic(tmp_path):
    lengths = (3, 4, 2) * 4
    with extra("h5py").File(file := tmp_path / "demo.hdf5", "w") as opened:
        opened["mask/train"] = [b"demo_0"]
        for number, each in enumerate(episodes(lengths)):
            demo = {"obs": {"eef": each["obs"][:-1]}, "actions": each["actions"], "states": each["rewards"]}
            demo |= {"dones": np.ones(len(each["rewards"]), int), "initial_state": {"pose": np.ones((1, 7))}}
            opened.update(nested_items({"data": {f"demo_{number}": demo}}))
    flat = steps(lengths, ended=True)
    expected = {"obs": {"eef": flat["obs"]}, "actions": flat["actions"], "states": flat["rewards"]}
    expected |= {"dones": np.ones(36, int), "terminals": np.zeros(36, bool)}
    done, _ = imported(file, "robomimic", expected | {"truncations": flat["terminals"] | flat["truncations"]})
    assert list(done.skipped) == ["initial_state/pose"]


@pytest.mark.parametrize("zipped", [False, True])
def test_diffusion_policy(tmp_path, zipped):
    codecs = extra("imagecodecs.numcodecs")
    codecs.register_codecs(verbose=False)
    root = zarr.create_group(source := tmp_path / "demo.zarr", zarr_format=2)
    images = np.random.default_rng(0).integers(0, 256, (9, 32, 32, 3), np.uint8)
    root.create_array(
        "data/camera0_rgb", data=images, chunks=(1, 32, 32, 3), compressors=codecs.Jpeg2k(reversible=True)
    )
    root.create_array("data/eef_pos", data=steps()["obs"], chunks=(4, 2))
    root.create_array("meta/episode_ends", data=np.array([3, 7, 9]))
    source = type(source)(shutil.make_archive(source, "zip", source)) if zipped else source
    flags = {"terminals": np.zeros(9, bool), "truncations": np.isin(np.arange(9), [2, 6, 8])}
    imported(
        source, "diffusion-policy", {"camera0_rgb": images, "eef_pos": steps()["obs"], **flags}, codec="zstd"
    )


def padded(array, before):
    dummy = np.full((1, *array.shape[1:]), 7 * (array.ndim > 1), array.dtype)
    return np.concatenate([dummy, array] if before else [array, dummy])


@pytest.mark.parametrize("spelled", [str, str.title, "{}s".format])
def test_drq(tmp_path, spelled):
    (folder := tmp_path / "buffer").mkdir()
    for number, each in zip((9, 10, 11), episodes(), strict=True):
        late = {"action": padded(each["actions"], True), "reward": padded(each["rewards"], True)[:, None]}
        discount = 1.0 - padded(each["terminals"], True)[:, None]
        arrays = {"observation": each["obs"], "discount": discount, **late}
        np.savez(folder / f"20240101T000000_{number}_4.npz", **{spelled(k): v for k, v in arrays.items()})
    imported(folder, "drq", steps(ended=True) | {"discount": 1.0 - steps()["terminals"][:, None]})


@pytest.mark.parametrize("size", [3, 4, 5])
def test_dreamer_v3(tmp_path, size):
    (folder := tmp_path / "replay").mkdir()
    each = [
        {
            "vector": e["obs"],
            "action": padded(e["actions"], False),
            "reward": padded(e["rewards"], True),
            "is_first": np.arange(len(e["obs"])) == 0,
            "is_last": padded(e["terminals"] | e["truncations"], True),
            "is_terminal": padded(e["terminals"], True),
            "stepid": np.ones((len(e["obs"]), 20), np.uint8),
        }
        for e in episodes()
    ]
    rows = {name: np.concatenate([e[name] for e in each]) for name in each[0]}
    for worker, letters in enumerate(("ZYXWV", "EDCBA")):
        for number, first in enumerate(range(0, 12, size)):
            chunk = {name: array[first : first + size] for name, array in rows.items()}
            name = f"20240101T00000{worker}F0-{letters[number] * 22}-{letters[number + 1] * 22}"
            np.savez_compressed(folder / f"{name}-{len(chunk['reward'])}.npz", **chunk)
            np.savez_compressed(folder / f"{name}-1.npz", **{key: array[:1] for key, array in chunk.items()})
    expected = {name: np.concatenate([array, array]) for name, array in steps().items()}
    imported(folder, "dreamerv3", expected | {"stepid": np.ones((18, 20), np.uint8)})
    assert mr.open(next(tmp_path.glob("*.buffer")), "r")["replay"].episodes()["lengths"].tolist() == [
        3,
        4,
        3,
        4,
    ]


def tuples(order="obs actions rewards next_obs terminals"):
    return list(zip(*(steps()[name] for name in order.split()), strict=True))


LISTS = {
    "tuples": tuples,
    "deque in an object": lambda: types.SimpleNamespace(memory=collections.deque(tuples(), 99), losses=[0.1]),
    "named tuples": lambda: [Transition(*step) for step in tuples("obs actions next_obs rewards terminals")],
    "both flags": lambda: tuples("obs next_obs actions rewards terminals truncations"),
    "episodes of tuples": lambda: [tuples()[:3], tuples()[3:7], tuples()[7:]],
    "step dicts": lambda: (
        [dict(zip(["s", "a", "r", "s2", "done"], step, strict=True)) for step in tuples()] + [None]
    ),
    "episode dicts": lambda: [without(episode, "truncations") for episode in episodes()],
    "one flag each": lambda: [
        without(e, "truncations") | {"terminals": e["terminals"][-1]} for e in episodes()
    ],
    "done before the successor": lambda: tuples("obs actions rewards terminals next_obs"),
    "ragged arrays": lambda: {name: [episode[name] for episode in episodes()] for name in episodes()[0]},
    "a flag that stays set": lambda: [
        e | {"terminals": e["terminals"] | np.roll(e["terminals"], -1)} for e in episodes()
    ],
    "tensors": lambda: [tuple(map(extra("torch").tensor, step)) for step in tuples()],
}


@pytest.mark.parametrize("name", LISTS)
def test_lists(tmp_path, name):
    has_episodes = any(word in name for word in ("episode", "each", "ragged", "stays"))
    imported(dumped(tmp_path / "data.pkl", LISTS[name]()), "lists", steps(ended=has_episodes))


def test_lists_that_could_be_misread(tmp_path):
    each = [{"obs": np.arange(4.0) + i, "action": np.arange(3.0)} for i in range(8)]
    assert imported(dumped(tmp_path / "a.pkl", each), "lists")[0].steps == 8
    assert imported(tmp_path / "a.pkl", "lists", second_axis="steps")[0].steps == 24
    each = [step | {"reward": np.ones(1)} for step in each]
    assert imported(dumped(tmp_path / "b.pkl", each), "lists")[1]["obs"].shape == (8, 4)
    swapped = [(s, r, a[0], n, d) for s, a, r, n, d in tuples()]
    _, stored = imported(dumped(tmp_path / "c.pkl", swapped), "lists", map={"1": "rewards"})
    assert_same(stored, steps() | {"actions": steps()["actions"][:, 0]})
    masked = dumped(tmp_path / "d.pkl", [(*step[:4], not step[4]) for step in tuples()])
    assert imported(masked, "lists", steps())[0].layout["map"]["4"] == "not_done"
    imported(masked, "lists", steps(), map={"4": "not_done"})
    unsure = dumped(tmp_path / "e.pkl", [(s, r, int(-a[0]), n, d) for s, a, r, n, d in tuples()])
    with pytest.raises(mr.errors.FormatError, match="--map 2=actions"):
        import_data(unsure, tmp_path / "refused")
    assert (
        imported(unsure, "lists", map={"2": "actions"})[1]["rewards"].tolist() == steps()["rewards"].tolist()
    )


def test_a_first_state_of_integers(tmp_path):
    memory = [([0, 0], 1, 0, [0.5, 0.25], False), ([0.5, 0.25], 0, 0.5, [1.5, 1], True)]
    _, stored = imported(dumped(tmp_path / "data.pkl", memory), "lists")
    assert (stored["obs"].tolist(), stored["rewards"].tolist()) == ([[0, 0], [0.5, 0.25]], [0, 0.5])


@pytest.mark.parametrize("files", [[(0, 3), (3, 7), (7, 9)], [(0, 7), (7, 9)]], ids=["v2", "v3"])
def test_lerobot(tmp_path, files):
    arrow, parquet, image = extra("pyarrow"), extra("pyarrow.parquet"), extra("PIL.Image")
    flat, frames = steps(), np.arange(9, dtype=np.uint8)[:, None, None, None] + np.zeros((4, 5, 3), np.uint8)

    def png(frame):
        image.fromarray(frame).save(file := io.BytesIO(), "PNG")
        return {"bytes": file.getvalue(), "path": None}

    table = arrow.table(
        {
            "observation.state": list(flat["obs"]),
            "observation.images.top": list(map(png, frames)),
            "action": list(flat["actions"]),
            "next.reward": flat["rewards"],
            "episode_index": (numbers := np.repeat([0, 1, 2], [3, 4, 2])),
        }
    )
    (tmp_path / "robot/data/chunk-000").mkdir(parents=True)
    (tmp_path / "robot/meta").mkdir()
    (tmp_path / "robot/meta/info.json").write_text(json.dumps({"features": {"wrist": {"dtype": "video"}}}))
    for number, (first, last) in enumerate(files):
        parquet.write_table(table[first:last], tmp_path / f"robot/data/chunk-000/file-{number}.parquet")
    expected = {"obs": {"state": flat["obs"], "images.top": frames}, "actions": flat["actions"]}
    expected |= {"rewards": flat["rewards"], "episode_index": numbers, "terminals": np.zeros(9, bool)}
    done, _ = imported(
        tmp_path / "robot", "lerobot", expected | {"truncations": np.isin(np.arange(9), [2, 6, 8])}
    )
    assert done.skipped == {"wrist": "its video is missing"}
