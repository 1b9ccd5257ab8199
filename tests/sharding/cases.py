"""What a sharded buffer must do on any cluster. `test_local_cluster.py` and the cases for Ray import these.

They need three fixtures: `sharded(path, shards, **options)` opens a buffer, `buffer` is one with three
shards, and `restart(buffer, shard)` makes a shard's process begin anew.
"""

import copy
import pickle

import numpy as np
import pytest

import mmreplay as mr
from mmreplay import errors
from mmreplay._codecs import parse_codec
from tests.api.conformance import Sinks, Sources, steps
from tests.api.test_conformance import is_small
from tests.engine.live import test_updates as updates
from tests.fields import robot
from tests.helpers import assert_frequencies, assert_same, eventually, extra, import_torchrl


def filled(buffer, name, sizes=(3, 10, 50), **options):
    """x counts up from 100 times the shard, in episodes of 7."""
    task = buffer.task(name, **options)
    for shard, size in enumerate(sizes):
        x = 100 * shard + np.arange(size)
        with task.writer(shard=shard) as writer:
            writer.extend(x=x, rewards=x / 2, terminals=np.arange(size) % 7 == 6)
    return task


@pytest.fixture(scope="class")
def own_buffer(sharded, tmp_path_factory):
    with sharded(tmp_path_factory.mktemp("own"), 2, seed=0) as opened:
        yield opened


def spread(task, *edges):
    for shard in range(2):
        with task.writer(shard=shard) as writer:
            writer.extend(steps(*edges[shard : shard + 2]))
    task.prioritize(1)
    return task


class TestTask(Sources):
    @pytest.fixture(scope="class")
    @classmethod
    def filled_once(cls, own_buffer):
        return spread(own_buffer.task("a"), 0, 14, 42)

    @pytest.fixture
    def source(self, filled_once):
        filled_once.update_priorities(filled_once.read(), 1)
        return filled_once


class TestBuffer(Sources):
    @pytest.fixture
    def source(self, own_buffer):
        if not own_buffer.tasks:
            spread(own_buffer.task("a"), 0, 7, 14), spread(own_buffer.task("b"), 14, 35, 42)
        for name in own_buffer:
            own_buffer[name].update_priorities(own_buffer[name].read(), 1)
        return own_buffer


class TestSelection(Sources):
    @pytest.fixture(scope="class")
    @classmethod
    def selected_once(cls, own_buffer):
        task = spread(own_buffer.task("a"), 0, 14, 42)
        for shard in range(2):
            with task.writer(shard=shard) as writer:
                ids = writer.extend(steps(70 + 21 * shard, 91 + 21 * shard))
            task.discard(ids[0])
        return task.select(episodes=lambda e: e["returns"] < e["returns"].max()).select(is_small)

    @pytest.fixture
    def source(self, selected_once):
        selected_once.update_priorities(selected_once.read(), 1)
        return selected_once

    def test_it_pickles(self, source):
        import cloudpickle

        assert sorted(pickle.loads(cloudpickle.dumps(source)).read()["obs"]["x"]) == list(range(42))


def test_a_shard_serves_whole_steps_after_an_updater_was_killed(sharded, tmp_path):
    with sharded(tmp_path, 2) as buffer:
        task = buffer.task("a", fields=updates.FIELDS)
        with task.writer(shard=0) as writer:
            writer.extend(updates.first_steps())
        buffer.flush()
        (shard,) = tmp_path.rglob("shard-0-of-2")
        updates.kill_halfway(shard)
        assert not any(updates.torn(task.sample(500, view=view)) for view in updates.VIEWS)
        task.update(task.read()["ids"], updates.version(-1))
        steps = task.read()
        assert not updates.torn(steps) and (steps["rewards"] == -1).all()


def test_images_text_and_ragged_values(buffer):
    task = buffer.task("robot", fields=robot.fields())
    for shard, count in enumerate((7, 0, 24)):
        with task.writer(shard=shard, cut_on_jump=True) as writer:
            for x in range(70 * shard, 70 * shard + count):
                step = robot.step(x)
                if x % 2:  # One write has both pixels and files.
                    step["depth"] = parse_codec("png").encode(step["depth"])
                writer.add(step)
            writer.end_episode()
    for view in robot.VIEWS:
        robot.assert_view_is_right(task.sample(9, view=view), view)
        robot.assert_view_is_right(task.read(view=view), view)
        with task.batches(2, view=view, prefetch=8) as batches:
            for _ in range(8):
                robot.assert_view_is_right(next(batches), view)
    robot.assert_right(task.read([]))
    robot.assert_right(task.sample(9, out=task.sample(9)))
    assert set(task.select({"instruction": robot.step(140)["instruction"]}).read()["x"]) == {*range(140, 147)}


def test_labels_discards_selections_and_splits(buffer):
    task = filled(buffer, "chosen", (14, 0, 49), attrs={"stage": 1})
    ids = dict(zip((batch := task.read())["x"].tolist(), batch["ids"].tolist(), strict=True))
    best = task.select(episodes=lambda e: e["returns"] == e["returns"].max())
    assert best.read()["x"].tolist() == list(range(242, 249))
    task.label([ids[3], ids[209]], operator=["left", "right"])
    task.label(ids[0], score=0.5)
    task.discard(ids[245])
    with pytest.raises(errors.ArgumentTypeError, match="is float, not text"):
        task.label(ids[200], score="high")
    assert (len(task), task.sizes(), len(best), best.read()["x"][0]) == (56, {0: 14, 1: 0, 2: 42}, 7, 235)
    table = task.episodes(all=True)
    assert (
        table["operator"].tolist() == ["left", "", "", "right", *[""] * 5] and table["discarded"].sum() == 1
    )
    assert table["score"][0] == 0.5 and np.isnan(table["score"][1:]).all()
    assert_frequencies(task.sample(3000)["x"], dict.fromkeys([*range(14), *range(200, 242)], 1))
    assert sorted(task.sample(56, pick=mr.Shuffled())["x"]) == [*range(14), *range(200, 242)]
    assert set(task.select(lambda s: s["x"] % 7 == 0).sample(300, pick=mr.Recent(4))["x"]) == {
        7,
        224,
        231,
        238,
    }
    assert task.select(episodes={"operator": "right"}).read()["x"].tolist() == list(range(207, 214))
    assert task.select([ids[5], ids[230]], episodes=[ids[229]]).read()["x"].tolist() == [230]
    for size in (0.5, 3):
        train, val = (side.read()["x"].tolist() for side in task.split(size))
        assert sorted(train + val) == task.read()["x"].tolist() and len(val) % 7 == 0 and train and val
    assert len(val) == 21
    with pytest.raises(errors.EmptyError, match="among those selected by where="):
        task.select({"x": -1}).sample(1)
    task.update_attrs(stage=2)
    assert (
        buffer.task("chosen", attrs={"stage": 1}).attrs
        == buffer.task("chosen", attrs={"stage": 2}).attrs
        == {"stage": 2}
    )
    for call in (
        lambda: task[0],
        lambda: best.stats("x"),
        task.priorities,
        lambda: task.consumer("c"),
        lambda: task.extend_from(task, only_new=True),
        lambda: mr.Mix({best: 1}),
    ):
        with pytest.raises(errors.ArgumentError, match=r"cannot be sharded|cannot draw from shards"):
            call()
    buffer.drop("chosen")


class TestSink(Sinks):
    @pytest.fixture
    def sink(self, own_buffer, request):
        return own_buffer.task(request.node.name)

    def test_a_device_takes_it_streamed(self, own_buffer, sink):
        extra("torch")
        from mmreplay.integrations.torch import OnDevice
        from tests.integrations.devices import Bus, assert_identical, tensors_of

        with Bus() as bus:
            on_device, tensors = OnDevice(sink, "meta"), tensors_of(steps(), "meta")
            ids, _, fetched = bus.count(lambda: on_device.extend(tensors))
            batch, sent, _ = bus.count(lambda: on_device.read(ids, view=mr.History(2)))
            assert_identical(batch, sink.read(ids, view=mr.History(2)), "meta")
        assert (len(fetched), len(sent)) == (1, 1)
        with OnDevice(sink, "cpu").batches(9) as batches:
            assert_identical(batch := next(batches), sink.read(batch["ids"]))
        with pytest.raises(errors.ArgumentError, match="for a sharded one, leave it out"):
            OnDevice(own_buffer, "cpu", resident=True)

    def test_what_needs_an_order_is_refused(self, sink):
        import_torchrl()
        import gymnasium

        from mmreplay.integrations.gymnasium import VectorRecord
        from mmreplay.integrations.torchrl import replay_buffer

        with pytest.raises(errors.ArgumentError, match="until= counts a local task's steps"):
            VectorRecord(gymnasium.make_vec("CartPole-v1", 2), sink, until=5)
        with pytest.raises(errors.ArgumentError, match="sharded task have no order"):
            replay_buffer(sink)[:2]


def test_running_shards_must_commit_as_often_as_asked(buffer, sharded):
    buffer.task("used")
    with pytest.raises(errors.ArgumentError, match=r"Pass sync_every=5\.0"):
        sharded(buffer.path, sync_every=1)
    for sync_every in (60, None):
        assert "used" in sharded(buffer.path, sync_every=sync_every)


def test_agents_and_warnings_about_data(buffer):
    task = buffer.task("agents")
    for shard in range(3):
        with task.writer(shard=shard) as writer:
            steps = {"rewards": {"a": [1, 1], "b": [2, 2]}, "terminals": {"a": [1, 1], "b": [0, 1]}}
            writer.extend(steps, time=[0.5, 0.5], obs=[1, 2], obs_next=[2, 3])
    assert task.episodes()["returns"].tolist() == [6] * 3
    assert task.sample(9, view=mr.Sequence(3, pad=(1, 0), mask=True))["mask"].tolist() == [[0, 1, 1]] * 9
    batch = task.sample(30, view=mr.NStep(2, 0.5))
    assert set(batch["discounts"]) == {0} and task.roles["next_obs"] == "obs_next"
    assert set(batch["obs_next"].tolist()) == {3}
    task.extend(steps, time=[2e9 + 1] * 2, obs=[1, 2], obs_next=[2, 3])
    assert task.read()["time"].max() == 2e9 + 1
    buffer.drop("agents")


def test_arrays_of_agents_that_all_end(buffer):
    task = buffer.task("team", ends="all")
    task.extend(rewards=np.ones((3, 2)), terminals=[[False, False], [True, False], [True, True]])
    assert (task.ends, task.episodes()["lengths"].tolist()) == ("all", [3])
    batch = task.read(view=mr.NStep(2, 0.5))
    assert batch["agent_discounts"].tolist() == [[0, 0.25], [0, 0], [0, 0]]
    assert_same(task.sample(50, view=mr.NStep(2, 0.5))["rewards"].min(0), batch["rewards"].min(0))
    with pytest.raises(errors.ArgumentError, match="stored as 'all'"):
        buffer.task("team", ends="any")
    buffer.drop("team")


def test_tasks(buffer):
    task = filled(buffer, "tasks", capacity=31, attrs={"a": 1})
    assert (task.sizes(), task.capacity, task.attrs) == ({0: 3, 1: 10, 2: 10}, 31, {"a": 1})
    assert list(task.fields) == ["x", "rewards", "terminals"]
    steps = task.read()
    shards, ids = buffer.locate(steps["ids"])
    assert (steps["x"] == 100 * shards + ids).all()
    assert task.read(steps["ids"][[[22, 0], [4, 0]]])["x"].tolist() == [[249, 0], [101, 0]]
    assert task.read(task.episodes()["first_ids"])["x"].tolist() == [100, 242]
    for error, call in [
        (errors.ArgumentError, lambda: buffer.task("tasks", capacity=30)),
        (errors.ArgumentError, lambda: task.add(x=[1, 2], rewards=0, terminals=0)),
        (errors.IdError, lambda: task.read([2 << 48])),
        (errors.IdError, lambda: task.read([9 << 48])),
        (errors.EmptyError, lambda: task.sample(1, view=mr.Sequence(8))),
        (errors.EmptyError, lambda: buffer.task("empty").sample(1)),
        (errors.ArgumentError, lambda: task.sample(1, pick=mr.Prioritized())),
        (errors.UnknownTaskError, lambda: buffer["absent"]),
    ]:
        with pytest.raises(error):
            call()
    task.clear()
    assert len(task) == 0
    buffer.drop("tasks")
    assert "tasks" not in buffer


@pytest.mark.parametrize(
    "view",
    [
        None,
        mr.NStep(3, 0.5),
        mr.History(2),
        mr.Sequence(4, pad=(1, 2)),
        mr.Sequence(4, pad=True),
        mr.Episode(),
    ],
    ids=str,
)
def test_views_are_those_of_the_shards(buffer, view):
    task = buffer["views"] if "views" in buffer else filled(buffer, "views")
    batch = task.sample(200, view=view)
    with mr.open(f"{buffer.path}/shard-2-of-3", "r") as shard:
        every = shard["views"].read(view=view, fields=["x", "rewards", "terminals"])
    rows = np.flatnonzero(batch["ids"].reshape(200, -1).max(axis=1) >> 48 == 2)
    known = {ids.tobytes(): row for row, ids in enumerate(every["ids"])}
    same = [known[ids.tobytes()] for ids in buffer.locate(batch["ids"][rows])[1]]
    assert batch.keys() == every.keys() and len(rows) > 100
    for name in every.keys() - {"ids", "history"}:
        assert_same(batch[name][rows], every[name][same])
    if "history" in batch:
        mask = batch["history"]["mask"][:, -1]
        assert (batch["history"]["ids"][:, -1] == np.where(mask, batch["ids"] - 1, -1)).all()


def test_a_stale_idea_of_the_sizes_gives_no_bias(buffer):
    task = filled(buffer, "stale", (1, 1, 1))
    task.sample(10)
    pickle.loads(pickle.dumps(task)).writer(shard=0).extend(
        x=np.zeros(97, int), rewards=np.zeros(97), terminals=np.zeros(97)
    )
    assert_frequencies(task.sample(5000)["x"], {0: 98, 100: 1, 200: 1})


def test_picks(buffer):
    task, pick = filled(buffer, "picks", (10, 20, 50)), mr.Shuffled()
    assert sorted(np.concatenate([task.sample(20, pick=pick)["ids"] for _ in range(4)])) == list(
        task.read()["ids"]
    )
    episodes = task.sample(10, view=mr.Episode(), pick=mr.Shuffled())
    assert sorted(episodes["ids"][:, 0]) == list(task.episodes()["first_ids"])
    assert set(task.sample(500, pick=mr.Recent(8))["x"]) == {9, 118, 119, *range(245, 250)}
    task.prioritize(1)
    task.update_priorities(task.read()["ids"], np.append(40, np.zeros(79)))
    task.sample(1, pick=mr.Prioritized())
    task.sample(1, pick=mr.Prioritized())
    task.writer(shard=2).extend(
        x=[999], rewards=[0], terminals=[0]
    )  # It gets the cluster's largest priority.
    assert_frequencies(task.sample(2000, pick=mr.Prioritized())["x"], {0: 1, 999: 1})


def test_a_pass_goes_on_from_the_first_batch_not_delivered(buffer):
    task, pick = filled(buffer, "resumed pass", (10, 20, 50)), mr.Shuffled()
    with task.batches(5, pick=pick, prefetch=4) as batches:
        ids = [next(batches)["ids"] for _ in range(6)]
        eventually(lambda: batches._producer.ready.qsize() == 4)
        saved = pickle.loads(pickle.dumps(pick))
    assert sorted(np.concatenate([*ids, task.sample(50, pick=saved)["ids"]])) == list(task.read()["ids"])


def test_mixes_and_batches(buffer):
    small, large = filled(buffer, "small", (1, 0, 2)), filled(buffer, "large")
    for task in (small, large):
        task.prioritize(1)
    with buffer.batches(64, mix={"small": 1, "large": 3}, pick=mr.Prioritized(), prefetch=4) as batches:
        drawn = [next(batches) for _ in range(9)]
    assert all(batch["task_ids"].tolist() == [small.id] * 16 + [large.id] * 48 for batch in drawn)
    assert len({batch["ids"].tobytes() for batch in drawn}) == 9
    buffer.update_priorities(drawn[0], drawn[0]["x"] != 0)
    assert 0 not in small.sample(100, pick=mr.Prioritized())["x"]
    batch = buffer.sample_tasks(["large", "small"], 30)
    assert batch["x"].shape == (2, 30) and set(batch["x"][1]) == {0, 200, 201}
    counts = {buffer[name].id: len(buffer[name]) for name in buffer}
    assert_frequencies(buffer.sample(5000, fields="x")["task_ids"], counts)
    with large.batches(63, replay_ratio=2, prefetch=1) as batches:
        next(batches), next(batches)
        assert batches._producer.drawn == 126


def test_a_write_whose_answer_was_lost_is_stored_once(buffer, restart, monkeypatch):
    task, cluster = buffer.task("once"), buffer._cluster
    writer, call = task.writer(shard=1), cluster.call
    writer.extend(x=[0, 1])

    def store_and_die(*arguments, **options):
        call(*arguments, **options)
        restart(buffer, 1)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(cluster, "call", store_and_die)
        writer.extend(x=[2, 3])
    writer.extend(x=[4])
    writer.end_episode()
    assert task.read(view=mr.Episode())["x"].tolist() == [[0, 1, 2, 3, 4]]


def test_a_first_copy_that_arrives_after_its_retry_is_not_stored(buffer, restart, monkeypatch):
    task, cluster, first_copies = buffer.task("late"), buffer._cluster, []
    writer, call = task.writer(shard=1), cluster.call
    writer.extend(x=[0, 1])

    def hold_back_and_die(calls, *arguments, **options):
        first_copies.append(copy.deepcopy(calls))
        restart(buffer, 1)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(cluster, "call", hold_back_and_die)
        writer.extend(x=[2, 3])
    for later in (writer.flush, lambda: writer.extend(x=[4]), writer.end_episode, writer.close):
        later()
        assert call(first_copies[0])
    assert task.read(view=mr.Episode())["x"].tolist() == [[0, 1, 2, 3, 4]] and len(task) == 5
    buffer.drop("late")


@pytest.mark.filterwarnings("ignore::mmreplay.errors.StorageWarning")  # If the timer sends it first.
def test_a_loss_reaches_its_writer_whoever_flushes_first(buffer):
    writer = buffer.task("lost").writer()
    writer.extend(x=[0])
    assert buffer["lost"].read(view=mr.History(1))["x"].tolist() == [0]
    other = pickle.loads(pickle.dumps(buffer))
    other.drop("lost")
    other.task("lost")
    writer.add(x=1)
    for call in (buffer.flush, writer.flush):
        with pytest.raises(KeyError, match="was dropped"):
            call()
    buffer.flush()
    assert len(buffer.task("lost")) == 0


@pytest.mark.filterwarnings("ignore::mmreplay.errors.StorageWarning")
def test_a_collector_that_only_adds_is_stopped_by_a_refusal(buffer):
    writer = buffer.task("refused").writer()
    writer.extend(x=[0])
    pickle.loads(pickle.dumps(buffer)).drop("refused")
    with pytest.raises(KeyError, match="has no task 'refused'"):
        for x in range(2000):
            writer.add(x=x)
    buffer.task("refused")
