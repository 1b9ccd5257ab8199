"""The cases of every cluster on the stand-in for Ray, and what is quick to arrange only there."""

import pickle

import numpy as np
import pytest

import mmreplay as mr
from mmreplay import errors
from mmreplay._sharding.checkpoints.rounds import ShardedBackup
from tests.sharding.cases import *  # noqa: F403
from tests.sharding.cases import filled
from tests.sharding.checkpoint_cases import *  # noqa: F403
from tests.sharding.editing_cases import *  # noqa: F403
from tests.sharding.local_cluster import open_sharded


@pytest.fixture(scope="module")
def sharded():
    return open_sharded


@pytest.fixture
def buffer(path):
    with open_sharded(path, seed=0) as opened:
        yield opened


@pytest.fixture
def restart():
    return lambda buffer, shard: buffer._cluster.restart(shard)


@pytest.mark.parametrize("pick", [None, mr.Recent(6), mr.Shuffled()], ids=repr)
def test_draws_go_on_without_a_missing_shard(buffer, pick):
    task = filled(buffer, "a")
    buffer._cluster.lose(2)
    with pytest.warns(errors.StorageWarning, match="shard 2 of .* the others go on"):
        assert set(buffer.locate(task.sample(200, pick=pick)["ids"])[0]) == {0, 1}
    for call in (task.read, task.episodes, task.clear):
        with pytest.raises(errors.ShardError, match="shard 2 of"):
            call()
    buffer._cluster.start(2)
    assert len(task) == 63


def test_a_strict_writer_keeps_its_steps_for_a_shard_that_comes_back(path):
    with open_sharded(path, if_missing="fail") as buffer:
        writer = buffer.task("a").writer(shard=1)
        writer.extend(x=[0, 1])
        buffer._cluster.lose(1)
        with pytest.raises(errors.ShardError, match="its 1 steps are kept"):
            writer.extend(x=[2])
        buffer._cluster.start(1)
        writer.extend(x=[3])
        assert buffer["a"].read(writer.end_episode())["x"] == 3
        assert buffer["a"].read(view=mr.Episode())["x"].tolist() == [[0, 1, 2, 3]]


def test_a_writer_whose_shard_is_gone_begins_new_episodes_on_another(buffer):
    writer = buffer.task("a").writer(shard=1)
    writer.extend(x=[0, 1])
    buffer._cluster.lose(1)
    writer.extend(x=[2, 3])
    buffer._cluster.start(1)
    assert writer.shard != 1
    assert sorted(buffer["a"].read(view=mr.Sequence(2))["x"].tolist()) == [[0, 1], [2, 3]]


def test_transitions_of_tasks_whose_roles_differ_do_not_share_a_batch(buffer):
    for name, roles in {"a": {"next_obs": "later"}, "b": {"next_obs": None}}.items():
        x = np.arange(5.0)
        buffer.task(name, roles=roles).extend(obs=x, later=x + 1, rewards=x, terminals=x == 4)
    assert buffer.sample(50)["later"].max() == 5
    for pick in (None, mr.Shuffled()):
        with pytest.raises(errors.ArgumentError, match="transitions mean different things"):
            buffer.sample(50, view=mr.NStep(2, 0.5), pick=pick)


def test_no_shard_is_edited_while_one_is_missing(buffer):
    task = filled(buffer, "a")
    ids, saved = task.read()["ids"], buffer.checkpoint()
    task.discard(ids[0])
    buffer._cluster.lose(2)
    with pytest.raises(errors.ShardError, match="shard 2 of"):
        task.purge(drop_checkpoints=True)
    with pytest.raises(errors.ShardError, match="shard 2 of"), pytest.warns(errors.StorageWarning):
        task.rewrite(ids, x=-1)
    buffer._cluster.start(2)
    assert buffer.checkpoints() == [saved] and task.read(ids)["x"].min() == 0


def test_a_publication_of_shards_shares_its_url_with_nothing_private(buffer, tmp_path):
    filled(buffer, "a")
    buffer.checkpoint(backup=tmp_path / "private")
    with mr.open(tmp_path / "local") as local:
        local.backup(tmp_path / "plain")
        for taken in ("private", "plain"):
            with pytest.raises(errors.ArgumentError, match="published along"):
                ShardedBackup(tmp_path / taken, None).claim_for_publication(3)
        for _ in range(2):
            ShardedBackup(tmp_path / "public", None).claim_for_publication(3)
        for call in (local.backup, lambda url: buffer.checkpoint(backup=url)):
            with pytest.raises(errors.ArgumentError, match="holds a publication"):
                call(tmp_path / "public")


def test_a_write_that_is_sent_again_is_found_behind_erased_steps(buffer, monkeypatch):
    task = filled(buffer, "a")
    task.discard(task.read()["ids"][-2])
    task.purge()
    cluster, call = buffer._cluster, buffer._cluster.call

    def crash_and_retry(calls, retry=None, patient=False):
        if any("write" in each[:3] for each in calls.values()):
            monkeypatch.undo()
            call(calls)
            cluster.restart(2)
            retry()
        return call(calls)

    with task.writer(shard=2) as writer:
        monkeypatch.setattr(cluster, "call", crash_and_retry)
        writer.extend(x=[-1], rewards=[0], terminals=[True])
    assert cluster.call == call and (task.read()["x"] == -1).sum() == 1


def test_a_copy_that_is_closed_leaves_the_shards_running(buffer):
    task = filled(buffer, "a")
    copy = pickle.loads(pickle.dumps(buffer))
    copy.close()
    with pytest.raises(errors.ClosedError):
        copy["a"].sample(1)
    assert len(task) == 63
