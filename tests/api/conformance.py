"""What every source and sink must do. To check one, subclass a suite and give it its fixture."""

import pickle

import numpy as np
import pytest

import mmreplay as mr
from mmreplay import errors
from mmreplay._util.trees import flatten
from mmreplay.types import Sink, Source
from tests.helpers import assert_frequencies, extra, import_torchrl

COUNT = 42
VIEWS = [None, mr.NStep(3, 0.5), mr.History(2), mr.Sequence(3), mr.Sequence(9, pad=True), mr.Episode()]


def steps(first=0, last=COUNT):
    """Episodes of 7, in which each field tells the step's number."""
    x = np.arange(first, last)
    return {
        "obs": {"x": x, "wide": np.repeat(x[:, None], 3, 1) / 2},
        "rewards": x / 4,
        "terminals": x % 7 == 6,
    }


def assert_whole(batch):
    assert (batch["obs"]["wide"] == batch["obs"]["x"][..., None] / 2).all()


class Sources:
    """`source` holds `steps()`, and has priorities with an alpha of 1."""

    def test_it_is_one(self, source):
        assert isinstance(source, Source)

    def test_draws_are_uniform_and_whole(self, source):
        batch = source.sample(4000)
        assert_whole(batch)
        assert_frequencies(batch["obs"]["x"], dict.fromkeys(range(COUNT), 1))
        assert (batch["ids"].dtype, batch["ids"].shape) == (np.int64, (4000,))
        assert len(set(zip(batch["ids"].tolist(), batch["obs"]["x"].tolist(), strict=True))) == COUNT

    @pytest.mark.parametrize("pick", [None, mr.Prioritized(), mr.Shuffled(), mr.Recent(COUNT)], ids=repr)
    def test_views(self, source, pick):
        x = (batch := source.sample(50, view=mr.NStep(2, 0.5), pick=pick))["obs"]["x"]
        assert (batch["rewards"] == x / 4 + (x % 7 < 6) * (x + 1) / 8).all()
        assert (batch["discounts"] == np.where(x % 7 < 5, 0.25, 0)).all()
        x = (batch := source.sample(50, view=mr.History(1), pick=pick))["obs"]["x"]
        assert (batch["history"]["obs"]["x"][:, 0] == np.where(x % 7, x - 1, 0)).all()
        x = source.sample(50, view=mr.Sequence(3), pick=pick)["obs"]["x"]
        assert (x == x[:, :1] + np.arange(3)).all() and (x[:, 0] % 7 < 5).all()
        x = source.sample(50, view=mr.Episode(), pick=pick)["obs"]["x"]
        assert (x == x[:, :1] // 7 * 7 + np.arange(7)).all()

    def test_a_shuffled_pass_has_each_step_once(self, source):
        pick = mr.Shuffled()
        drawn = [source.sample(7, pick=pick)["obs"]["x"] for _ in range(COUNT // 7)]
        assert sorted(np.concatenate(drawn)) == list(range(COUNT))

    def test_priorities_go_back_with_their_batch(self, source):
        batch = source.sample(COUNT, pick=mr.Shuffled())
        source.update_priorities(batch, batch["obs"]["x"] % 3)
        x = (batch := source.sample(4000, pick=mr.Prioritized(1)))["obs"]["x"]
        assert_frequencies(x, {number: number % 3 for number in range(COUNT)})
        scales, sources = batch["weights"] * (x % 3), batch.get("sources", np.zeros(4000))
        assert scales.max() == pytest.approx(1)
        for number in set(sources.tolist()):  # Those of a mix each have their own.
            np.testing.assert_allclose(scales[sources == number], scales[sources == number][0], rtol=1e-6)

    @pytest.mark.parametrize("view", [*VIEWS, mr.Future(0.5), mr.Offsets({"obs": [-1, 2]})], ids=str)
    def test_any_leading_shape(self, source, view):
        batch, one = (source.sample(n, view=view, pick=mr.Prioritized()) for n in ((2, 3, 40), 240))
        assert_whole(batch)
        for path, array in flatten(one).items():
            assert flatten(batch)[path].shape == (2, 3, 40, *array.shape[1:])
        assert (batch["weights"].reshape(6, 40).max(axis=1) == 1).all()
        assert len({row.tobytes() for row in batch["ids"].reshape(6, -1)}) == 6

    def test_the_future_and_offsets(self, source):
        x = (batch := source.sample(200, view=mr.Future(0.9)))["obs"]["x"]
        later = batch["future"]["obs"]["x"]
        assert (later == x + batch["offsets"]).all() and (later // 7 == x // 7).all() and (later > x).all()
        assert (batch["future"]["ids"] == batch["ids"] + batch["offsets"]).all()
        batch = source.sample(200, view=mr.Offsets({("obs", "x"): [-1, 2]}))
        x = (batch["rewards"] * 4).astype(int)[:, None]
        assert (batch["obs"]["x"] == np.clip(x + np.array([-1, 2]), x // 7 * 7, x // 7 * 7 + 6)).all()
        assert (batch["masks"]["obs"]["x"] == (batch["obs"]["x"] == x + np.array([-1, 2]))).all()

    def test_fields(self, source):
        batch = source.sample(5, fields=[("obs", "x"), "rewards"])
        assert list(batch["obs"]) == ["x"] and "terminals" not in batch
        assert (batch["rewards"] == batch["obs"]["x"] / 4).all()

    @pytest.mark.parametrize("view", VIEWS, ids=str)
    def test_out_is_filled_again(self, source, view):
        out = source.sample(200, view=view)
        array, before = out["obs"]["wide"], out["obs"]["wide"].copy()
        assert source.sample(200, view=view, out=out)["obs"]["wide"] is array
        assert_whole(out)
        assert (array != before).any()

    def test_batches(self, source):
        with source.batches(30, view=mr.Sequence(2), fields="obs") as batches:
            drawn = [next(batches) for _ in range(20)]
        for batch in drawn:
            assert_whole(batch)
            assert batch["ids"].shape == (30, 2)
        assert len({batch["ids"].tobytes() for batch in drawn}) == 20 and batches.sampled == 600

    @pytest.mark.parametrize(
        ("n", "options", "error", "message"),
        [
            (-1, {}, errors.ArgumentError, "n must be at least"),
            (1.5, {}, errors.ArgumentTypeError, "n must be a whole number"),
            (1, {"view": mr.Recent(1)}, errors.ArgumentTypeError, "view must be"),
            (1, {"pick": "recent"}, errors.ArgumentTypeError, "pick must be"),
            (1, {"fields": "absent"}, errors.ArgumentError, "no field absent"),
            (1, {"out": {}}, errors.ArgumentError, "out must hold|out= fills"),
            (1, {"view": mr.Sequence(8)}, errors.EmptyError, "no episode with 8 stored steps"),
        ],
    )
    def test_refusals(self, source, n, options, error, message):
        with pytest.raises(error, match=message):
            source.sample(n, **options)

    @pytest.mark.parametrize("call", ["sample", "batches"])
    def test_only_a_buffer_takes_mix(self, source, call):
        is_buffer = hasattr(getattr(source, "source", source), "tasks")
        message = "some task a share above zero" if is_buffer else "mix= shares a batch among the tasks of a"
        with pytest.raises(errors.ArgumentError, match=message):
            getattr(source, call)(4, mix={"a": 0})

    def test_it_pickles(self, source):
        batch = pickle.loads(pickle.dumps(source)).sample(2000)
        assert_whole(batch)
        assert set(batch["obs"]["x"].tolist()) == set(range(COUNT))

    @pytest.mark.parametrize("rank", ["0", "1"])
    def test_a_dataset_takes_it(self, source, rank, monkeypatch):
        extra("torch")
        from mmreplay.integrations.torch import ReplayDataset

        monkeypatch.setenv("RANK", rank)
        batches = list(ReplayDataset(source, 7, pick=mr.Shuffled(), length=COUNT // 7))
        assert sorted(x for batch in batches for x in batch["obs"]["x"].tolist()) == list(range(COUNT))


class Sinks:
    """`sink` is an empty task."""

    def test_it_is_one(self, sink):
        assert isinstance(sink, Sink) and (len(sink), bool(sink), sink.fields) == (0, True, {})
        with pytest.raises(errors.EmptyError):
            sink.sample(1)

    def test_one_stream(self, sink):
        ids = sink.extend(steps(0, 9))
        sink.add({"obs": {"x": 9, "wide": [4.5] * 3}}, rewards=2.25, terminals=False)
        sink.end_episode()
        assert sink.fields["obs"]["wide"] == mr.Field(3, "float64")
        assert sink.read(ids.reshape(3, 3))["obs"]["x"].tolist() == [[0, 1, 2], [3, 4, 5], [6, 7, 8]]
        assert sink.read()["obs"]["x"].tolist() == list(range(10))
        assert sink.read(ids[:0])["obs"]["wide"].shape == (0, 3)
        episodes = sink.episodes()
        assert (episodes["lengths"].tolist(), episodes["terminated"].tolist()) == ([7, 3], [True, False])
        sink.wait(10, timeout=0)
        with pytest.raises(errors.WaitTimeoutError):
            sink.wait(11, timeout=0)
        sink.clear()
        with pytest.raises(errors.IdError, match="was evicted"):
            sink.read(ids)

    def test_a_writer_keeps_its_streams_apart(self, sink):
        with sink.writer(2, cut_on_jump=True) as writer:
            writer.extend(obs=[[0, 10], [1, 11]], next_obs=[[1, 11], [2, 12]])
            writer.add(obs=[2, 50], next_obs=[3, 51])
            writer.add(obs=[3, 0], next_obs=[4, 0], where=[True, False])
        assert sorted(sink.read(view=mr.Sequence(2))["obs"].tolist()) == [[0, 1], [1, 2], [2, 3], [10, 11]]
        with pytest.raises(errors.ClosedError):
            writer.add(obs=[0, 0], next_obs=[0, 0])

    def test_a_bad_step_stores_nothing(self, sink):
        sink.extend(x=[1, 2])
        for values, message in [({"x": [3, 0.5]}, "cannot hold"), ({"y": [3]}, "no field y")]:
            with pytest.raises(errors.ArgumentError, match=message):
                sink.extend(values)
        assert sink.read()["x"].tolist() == [1, 2]

    def test_gymnasium_records_into_it(self, sink):
        gymnasium = extra("gymnasium")
        from mmreplay.integrations.gymnasium import Record, VectorRecord

        env = Record(gymnasium.make("CartPole-v1"), sink)
        first, _ = env.reset(seed=0)
        env.step(1)
        env.close()
        assert sink.fields["actions"].dtype == np.int64 and (sink.read()["obs"] == first).all()
        envs = VectorRecord(gymnasium.make_vec("CartPole-v1", 3, vectorization_mode="sync"), sink)
        envs.reset(seed=0)
        for _ in range(4):
            envs.step([0, 1, 0])
        envs.close()
        windows = sink.read(view=mr.Sequence(4))
        assert len(windows["ids"]) == 3 and (windows["obs"][:, 1:] == windows["next_obs"][:, :-1]).all()

    def test_torchrl_takes_it(self, sink):
        import_torchrl()
        import torch
        from tensordict import TensorDict

        from mmreplay.integrations.torchrl import replay_buffer

        replay, x = replay_buffer(sink, 100, pick=mr.Prioritized()), torch.arange(6.0).reshape(2, 3, 1)
        ids = replay.extend(TensorDict({"observation": x, ("next", "observation"): x + 1}, [2, 3]))
        replay.update_priority(ids, (x[..., 0] == 4) * 1e12)
        batch = replay.sample()
        assert len(replay) == 6 and set(batch["next", "observation"].ravel().tolist()) == {5}
        assert replay[ids[1]]["observation"].ravel().tolist() == [3, 4, 5]
        assert replay.storage.state_dict()["stop"] == 6
