"""`Mix`, batches of any shape, passes that ranks share, and the views `Offsets` and `Future`."""

import pickle

import numpy as np
import pytest

import mmreplay as mr
from mmreplay import errors
from tests.helpers import assert_frequencies, assert_numbered, assert_same, extra, import_torchrl, numbered
from tests.sampling.test_selections import episodic


@pytest.fixture
def task(buffer):
    (task := buffer.task("a")).extend(episodic(0, 100))
    return task


@pytest.fixture
def other(tmp_path):
    with mr.open(tmp_path / "other") as opened:
        yield opened.task("a")


def test_a_mix_tells_apart_tasks_of_one_name(task, other):
    other.extend(episodic(0, 10) | {"more": np.arange(10)})
    with pytest.raises(
        errors.ArgumentError, match=r"source 0 \(task 'a'\), but absent in the Mix's source 1"
    ):
        mr.Mix({other: 1, task: 1}).sample(4)


def test_shares_hold_along_the_last_axis(buffer, task, other):
    other.extend(episodic(0, 10))
    buffer.task("b").extend(episodic(0, 10))
    for key, batch in (
        ("sources", mr.Mix({task: 1, other: 2}).sample((50, 20, 4))),
        ("task_ids", buffer.sample((50, 20, 4), mix={"a": 1, "b": 2})),
    ):
        assert_numbered(batch)
        assert (np.diff(batch[key]) >= 0).all() and (batch["ids"][batch[key] == 1] < 10).all()
        assert_frequencies(batch[key].sum(axis=-1), {2: 1, 3: 2})


@pytest.mark.parametrize("n", [(), (0,), (3, 0), (0, 3), [2, 2]])
def test_odd_shapes(buffer, task, n):
    task.prioritize()
    for source in (task, buffer, mr.Mix({task: 1, task.select([4]): 1}), task.select([4])):
        batch = source.sample(n, view=mr.NStep(1, 1), pick=mr.Prioritized())
        assert_numbered(batch)
        assert batch["ids"].shape == batch["weights"].shape == tuple(n)


def test_out_and_batches_take_a_shape(task):
    out = task.sample((2, 5))
    assert task.sample((2, 5), out=out) is out
    with task.batches((2, 5)) as batches:
        assert (next(batches)["obs"].shape, batches.sampled) == ((2, 5, 3), 10)


@pytest.mark.parametrize("view", [None, mr.NStep(2, 0.5), mr.History(2), mr.Sequence(3)], ids=str)
def test_a_mix_has_the_first_sources_dtypes(task, other, view):
    other.extend({name: array.astype(float) for name, array in reversed(episodic(0, 100).items())})
    batch = mr.Mix({task: 1, other: 3}).sample((2, 8), view=view)
    first_ids = batch["ids"].reshape(2, 8, -1)[..., 0].copy()
    assert_same(
        {name: each for name, each in batch.items() if name != "sources"}, task.read(first_ids, view=view)
    )
    assert mr.Mix({other: 1, task: 1}).sample(2)["actions"].dtype == float


def test_a_mix_refuses_what_it_cannot_give_exactly(buffer, task, other):
    other.extend(episodic(0, 10) | {"actions": np.full(10, 0.5), "obs": np.zeros((10, 4))})
    mix = mr.Mix({task: 1, other: 1})
    for call, message in [
        (lambda: mix.sample(2), r"obs is float32 \(3,\) in the Mix's source 0 .*, but float64 \(4,\)"),
        (lambda: mix.sample(2, fields="actions"), "holds 0.5, which int64 cannot hold"),
        (lambda: mr.Mix({task: 1, buffer.task("empty"): 1}).sample(2), "'empty' is empty"),
        (lambda: mr.Mix({task: 1, task.select([]): 1}).sample(2), "0 of its 100 steps are selected"),
        (lambda: mr.Mix({task: 0}), "above zero"),
        (lambda: mr.Mix({task: -1}), "the share of"),
        (lambda: mr.Mix({buffer: 1}), "of tasks and selections"),
        (lambda: mr.Mix([task]), "a dict of shares"),
        (lambda: mix.update_priorities(task.sample(2), 1), '"sources"'),
        (lambda: mix.update_priorities({"ids": [0], "sources": [2]}, 1), "not from this mix"),
    ]:
        with pytest.raises(mr.Error, match=message):
            call()


def test_a_refused_priority_changes_no_source(task, other):
    other.extend(episodic(0, 10))
    task.prioritize(1), other.prioritize(1)
    with pytest.raises(errors.ArgumentError, match="must be finite"):
        mr.Mix({task: 1, other: 1}).update_priorities({"ids": [3, 3], "sources": [0, 1]}, [5, -1])
    assert task.priorities([3]) == 1


def test_a_buffer_and_its_snapshot_have_passes_of_their_own(buffer, task, tmp_path):
    buffer.snapshot(tmp_path / "copy")
    with mr.open(tmp_path / "copy") as copy:
        mix, pick = mr.Mix({task: 1, copy["a"]: 1}), mr.Shuffled()
        ids = np.concatenate([mix.sample(20, pick=pick)["ids"].reshape(2, 10) for _ in range(10)], axis=1)
    assert (np.sort(ids) == np.arange(100)).all()


@pytest.mark.parametrize("view", [None, mr.Sequence(4)], ids=str)
def test_ranks_share_out_each_pass(path, task, view):
    task.discard(50)
    wanted = task.read(view=view)["ids"].reshape(-1, 4 if view else 1)[:, 0].tolist()
    drawn = []
    for rank, sizes in enumerate(
        [[len(wanted) * 2 // 3], [1] * (len(wanted) * 2 // 3), [len(wanted) // 3] * 2]
    ):
        with mr.open(path, "r") as own:
            pick, parts = mr.Shuffled(seed=5, rank=rank, world_size=3), []
            for size in sizes:
                parts.append(own["a"].sample(size, view=view, pick=pick)["ids"].reshape(size, -1)[:, 0])
                pick = pickle.loads(pickle.dumps(pick))
            drawn.append(np.concatenate(parts).reshape(2, -1))
    first, second = np.concatenate(drawn, axis=1).tolist()
    assert sorted(first) == sorted(second) == wanted and first != second


@pytest.mark.parametrize("arguments", [(None, 0, 2), (0, 2, 2), (0, -1, 2), (-1,), (0, 0, 0)])
def test_wrong_ranks(arguments):
    with pytest.raises(errors.ArgumentError):
        mr.Shuffled(*arguments)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_the_workers_of_ranks_share_out_each_epoch(task):
    torch = extra("torch")
    from mmreplay.integrations.torch import ReplayDataset

    datasets = [ReplayDataset(task, 5, pick=mr.Shuffled(1, rank, 2), length=10) for rank in range(2)]
    loaders = [
        torch.utils.data.DataLoader(each, None, num_workers=2, multiprocessing_context="fork")
        for each in datasets
    ]
    first, second = (
        [id for loader in loaders for batch in loader for id in batch["ids"].tolist()] for _ in range(2)
    )
    assert sorted(first) == sorted(second) == list(range(100)) and first != second


@pytest.mark.parametrize("gamma", [0, 0.5, 1])
def test_the_future_is_geometric_over_what_exists(buffer, gamma):
    with (task := buffer.task("a")).writer(2) as writer:
        writer.extend(x=np.arange(10).reshape(5, 2), terminals=np.zeros((5, 2), bool))
    batch = task.sample(20_000, view=mr.Future(gamma))
    assert (batch["future"]["x"] == batch["x"] + 2 * batch["offsets"]).all()
    chances = {
        (id, k): gamma ** (k - 1) / sum(gamma**i for i in range(4 - id // 2))
        for id in range(8)
        for k in range(1, 5 - id // 2)
    }
    assert_frequencies(
        batch["ids"] * 10 + batch["offsets"], {id * 10 + k: p for (id, k), p in chances.items()}
    )


def test_offsets_wait_for_what_is_being_written_and_decode_only_what_they_name(buffer, monkeypatch):
    fields = {
        "obs": mr.Field(3, "float32", codec="zstd"),
        "actions": mr.Field((), "int64"),
        "rewards": mr.Field((), "float32"),
    }
    (task := buffer.task("a", capacity=8, fields=fields)).extend(numbered(0, 10))
    view = mr.Offsets({"obs": [-1, 0], "actions": range(4)})
    batch = task.read(view=view)
    assert batch["ids"].tolist() == [2, 3, 4, 5, 6] and batch["rewards"].shape == (5,)
    assert batch["obs"][:2, :, 0].tolist() == [[2, 2], [2, 3]] and batch["masks"]["obs"][0].tolist() == [
        False,
        True,
    ]
    task.end_episode()
    codec, decoded = type(task._handle.log().layout.stored["obs",].array.codec), []
    decode = codec.decode
    monkeypatch.setattr(
        codec,
        "decode",
        lambda self, data, edges, size: decoded.append(len(edges) - 1) or decode(self, data, edges, size),
    )
    batch = task.read([8], view=view)
    assert (batch["actions"].tolist(), batch["masks"]["actions"].tolist()) == (
        [[8, 9, 9, 9]],
        [[True, True, False, False]],
    )
    assert decoded == [2] and list(task.read([8], view=view, fields="actions")["masks"]) == ["actions"]
    task.prioritize()
    assert task.sample(3, view=mr.Offsets({"rewards": [0, 1]}), pick=mr.Prioritized())["weights"].shape == (
        3,
        1,
    )


@pytest.mark.parametrize(
    "offsets",
    [
        {},
        [1],
        {"obs": 3},
        {"obs": []},
        {"obs": [0.5]},
        {"obs": range(10**12)},
        {"obs": [0], ("obs", "x"): [1]},
        {"absent": [0]},
    ],
    ids=str,
)
def test_wrong_offsets(task, offsets):
    with pytest.raises(errors.ArgumentError):
        task.sample(1, view=mr.Offsets(offsets))


def test_the_other_bridges_honour_selections_and_discards(task, other, tmp_path):
    import_torchrl(), extra("stable_baselines3")
    from gymnasium.spaces import Box

    from mmreplay.integrations.sb3 import DiskReplayBuffer
    from mmreplay.integrations.torchrl import replay_buffer

    other.extend(episodic(0, 10))
    task.prioritize(1), other.prioritize(1)
    task.discard(0)
    assert replay_buffer(task)[:2]["index"].tolist() == [10, 11] and len(replay_buffer(task)) == 90
    replay = replay_buffer(task.select(episodes=[55]), 50, view=mr.Future(0.5))
    assert set(replay.sample()["future", "index"].tolist()) <= set(range(51, 60)) and len(replay) == 10
    with pytest.raises(errors.ArgumentError, match="cannot be written to"):
        replay.extend(replay[:2])
    replay = replay_buffer(
        mr.Mix({task.select([20]): 1, other.select([3]): 1}), 2, view=mr.Sequence(2), pick=mr.Prioritized()
    )
    batch = replay.sample()
    batch["td_error"] = batch["action"] * 1.0
    replay.update_tensordict_priority(batch)
    assert (task.priorities([20]), other.priorities([3])) == (21, 4)

    sb3 = DiskReplayBuffer(9, Box(0, 9, (1,)), Box(0, 1, (1,)), "cpu", path=tmp_path / "sb3")
    for x in range(4):
        sb3.add(np.full((1, 1), x), np.full((1, 1), x), np.ones((1, 1)), [1], [True], [{}])
    sb3.task.discard([0, 2])
    assert set(sb3.sample(100).observations.ravel().tolist()) == {1, 3}
    sb3.close()


@pytest.mark.parametrize("change", ["add", "discard"])
def test_ranks_refuse_steps_that_change_during_their_pass(task, change):
    task.sample(10, pick=(pick := mr.Shuffled(0, 1, 2)))
    if change == "add":
        task.extend({name: values for name, values in task.read([0]).items() if name != "ids"})
    else:
        task.discard(50)
    with pytest.raises(errors.ArgumentError, match="changed during a pass that 2 ranks share"):
        task.sample(10, pick=pick)
    assert len(task.sample(10, pick=mr.Shuffled(0, 1, 2))["ids"]) == 10
