"""Run by test_ray.py. The cases share one cluster, and all but the last few one buffer."""

import os
import signal

import pytest

import mmreplay as mr
from mmreplay import errors
from scripts.campaigns import ray_cluster
from tests.engine.editing.secrets import all_bytes
from tests.helpers import ROOT, eventually
from tests.sharding.cases import *  # noqa: F403
from tests.sharding.cases import filled
from tests.sharding.checkpoint_cases import *  # noqa: F403
from tests.sharding.editing_cases import *  # noqa: F403
from tests.test_docs import examples

pytestmark = pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::FutureWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)


@pytest.fixture(scope="module")
def nodes():
    with ray_cluster.running(3) as started:
        yield started


@pytest.fixture(scope="module")
def sharded(nodes):
    from mmreplay.integrations.ray import ShardedBuffer

    return lambda path, shards=None, **options: ShardedBuffer(
        path, shards=shards, **{"nodes": nodes.ids, **options}
    )


@pytest.fixture(scope="module")
def buffer(sharded, tmp_path_factory):
    with sharded(tmp_path_factory.mktemp("shared"), seed=0) as opened:
        yield opened


@pytest.fixture
def restart():
    return lambda buffer, shard: os.kill(ray_cluster.shard_pids(buffer.path)[shard], signal.SIGKILL)


def test_all_shards_are_published_without_what_is_discarded(sharded, nodes, tmp_path):
    url = tmp_path / "public"
    with sharded(tmp_path / "run", 2) as buffer:
        task = buffer.task("a")
        for shard in range(2):
            with task.writer(shard=shard) as writer:
                ids = writer.extend(text=[f"secret {shard}", f"public {shard}"], terminals=[True, True])
            task.discard(ids[0])
        assert len(buffer.publish(url)) == 2
        assert b"secret" not in all_bytes(url) and b"public 1" in all_bytes(url)
        with pytest.raises(errors.ArgumentError, match="holds a publication"):
            buffer.backup(url)
        with type(buffer).restore(url, tmp_path / "again", nodes=nodes.ids) as again:
            assert again["a"].read()["text"].tolist() == ["public 0", "public 1"]
            assert again["a"].read()["ids"].tolist() == task.read()["ids"].tolist()


def test_a_restore_looks_for_all_shards_on_a_server(nodes, sftp, tmp_path):
    from mmreplay.integrations.ray import ShardedBuffer

    sftp.write("notes.txt", b"")
    with pytest.raises(errors.NotFoundError, match=r"no backup of all shards, but \['notes.txt'\]"):
        ShardedBuffer.restore(sftp.url, tmp_path / "new", nodes=nodes.ids, storage_options=sftp.options)
    eventually(lambda: not sftp.relay.clients)


def test_streams_stay_on_their_own_nodes_shard(buffer):
    import ray

    def collect(task, first):
        writer = task.writer(2, cut_on_jump=True)
        for obs in (0, 1, 2, 7, 8):
            writer.add(
                obs=[first + obs, 50 + obs], next_obs=[first + obs + 1, 51 + obs], where=[True, obs != 8]
            )
        return writer.num_envs  # No flush: they are sent all the same.

    task = buffer.task("streams")
    ray.get([ray.remote(collect).options(resources={f"node-{n}": 1}).remote(task, 100 * n) for n in (1, 2)])
    task.wait(18, 20)
    assert task.sizes() == {0: 0, 1: 9, 2: 9}
    pairs = task.read(view=mr.Sequence(2))["obs"]
    assert pairs[:5].tolist() == [[100, 101], [50, 51], [101, 102], [51, 52], [107, 108]]


def test_a_restore_passes_over_a_checkpoint_that_is_not_whole(sharded, nodes, tmp_path):
    from mmreplay.integrations.ray import ShardedBuffer

    with sharded(tmp_path / "old", 2) as buffer:
        task = filled(buffer, "a", (3, 4))
        buffer.checkpoint(backup=tmp_path / "backup")
        task.clear()
        buffer.checkpoint(backup=tmp_path / "backup")
    max((tmp_path / "backup/shard-1-of-2/manifests").iterdir()).unlink()
    with ShardedBuffer.restore(tmp_path / "backup", tmp_path / "new", nodes=nodes.ids) as restored:
        assert restored["a"].sizes() == {0: 3, 1: 4}


def test_the_docs(nodes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for example in examples(ROOT / "docs/ray.md"):
        exec(compile(example, "ray.md", "exec"), names)


def test_missing_shards(sharded, nodes, tmp_path):
    fields = {
        "x": mr.Field((), "int64"),
        "rewards": mr.Field((), "float32"),
        "terminals": mr.Field((), "bool"),
    }
    fields["score"] = mr.Field((), "float32", default=0, mutable=True)
    with sharded(tmp_path / "b") as buffer:
        filled(buffer, "a", fields=fields)
    with pytest.raises(FileNotFoundError):
        sharded(tmp_path / "typo", mode="r+")
    with pytest.raises(ValueError, match="has 3 shards"):
        sharded(tmp_path / "b", 2)
    os.rename(tmp_path / "b/shard-1-of-3", tmp_path / "aside")
    with pytest.raises(errors.ShardError, match="shard 1 of"):
        sharded(tmp_path / "b", if_missing="fail")
    assert not (tmp_path / "b/shard-1-of-3").exists()
    os.rename(tmp_path / "aside", tmp_path / "b/shard-1-of-3")

    strict, lenient = sharded(tmp_path / "b", if_missing="fail"), sharded(tmp_path / "b")
    task, lost = strict["a"], 0
    (writer := task.writer(shard=lost)).extend(x=[1], rewards=[0], terminals=[0])
    assert len(lenient["a"]) == 64 and "score" in lenient["a"].fields
    nodes.kill(node := nodes.ids.index(strict.nodes[lost]))
    eventually(
        lambda: lost not in ray_cluster.shard_pids(tmp_path / "b"), 60
    )  # It outlives its raylet a little.
    for call in (lambda: task.sample(5), lambda: writer.extend(x=[2], rewards=[0], terminals=[0])):
        with pytest.raises(errors.ShardError, match=f"shard {lost} of"):
            call()
    with pytest.warns(errors.StorageWarning, match="the others go on"):
        assert lost not in strict.locate(lenient["a"].sample(200)["ids"])[0]
    for call in (lenient["a"].read, lenient["a"].episodes, lambda: lenient["a"].update([0], score=[1])):
        with pytest.raises(errors.ShardError, match=f"shard {lost} of"):
            call()
    nodes.start(node)
    eventually(lambda: None not in strict.nodes, 60)
    writer.flush()
    assert len(task) == 65
    strict.close()
