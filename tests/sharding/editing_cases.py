"""`purge` and `rewrite` on any cluster. They need the fixtures that `cases.py` names."""

from pathlib import Path

import numpy as np
import pytest

import mmreplay as mr
from mmreplay import errors
from mmreplay.types import Purge
from tests.engine.editing.secrets import all_bytes
from tests.helpers import assert_same
from tests.sharding.cases import filled


def test_a_purge_erases_on_all_shards_and_drops_whole_checkpoints(sharded, tmp_path):
    with sharded(tmp_path / "run", 3) as buffer:
        task = buffer.task("a")

        def add_episode(shard, text):
            with task.writer(shard=shard) as writer:
                return writer.extend(text=[text] * 2, terminals=[False, True])

        kept = [add_episode(shard, f"public {shard}") for shard in range(3)]
        clean = buffer.checkpoint()
        first = add_episode(1, "secret one")
        holder = buffer.checkpoint()  # Only shard 1's part of it has a secret.
        task.discard([first[0], add_episode(2, "secret two")[0]])
        assert task.purge(dry_run=True, drop_checkpoints=True) == Purge(4, (), (holder.id,))
        assert b"secret two" in all_bytes(tmp_path) and len(buffer.checkpoints()) == 2
        assert task.purge() == Purge(4, (holder.id,))
        assert b"secret two" not in all_bytes(tmp_path) and b"secret one" in all_bytes(tmp_path)
        assert task.purge(drop_checkpoints=True) == Purge(0, (), (holder.id,))
        assert b"secret" not in all_bytes(tmp_path) and not list(Path(tmp_path).rglob(holder.id))
        assert task.read()["ids"].tolist() == np.concatenate(kept).tolist()
        with pytest.raises(errors.IdError, match="erased"):
            task.read(first)
        assert buffer.rewind().id == clean.id and len(task) == 6


def test_draws_and_selections_follow_a_purge_and_a_rewrite(buffer):
    task = filled(buffer, "edited", (14, 14, 14))
    task.prioritize()
    before = task.read()
    ids, x = before["ids"], before["x"]
    negative = task.select("x < 0")
    best = task.select(episodes=lambda episodes: episodes["returns"] == episodes["returns"].max())
    picks = [None, mr.Prioritized(), mr.Recent(100), mr.Shuffled()]
    for pick in picks:
        task.sample(5, pick=pick)
    assert len(negative) == 0 and best.read()["x"].tolist() == list(range(207, 214))
    is_gone = (x % 100 >= 7) & (x > 100)
    task.discard(ids[is_gone])
    assert task.purge().steps == 14
    assert best.read()["x"].tolist() == list(range(200, 207))
    assert task.rewrite(ids[[0, 14, 27]], x=[-1, -2, -3], rewards=1000) == 2
    assert negative.read()["x"].tolist() == [-1, -2] and best.read()["ids"].tolist() == ids[14:21].tolist()
    for pick in picks:
        assert set(task.sample(1500, pick=pick)["x"].tolist()) == {-1, -2, *x[~is_gone].tolist()} - {0, 100}
    buffer.drop("edited")


def test_a_rewrite_takes_one_value_for_all_and_changes_no_shard_if_it_is_refused(buffer):
    fields = {"text": mr.Field((), str), "tokens": mr.Field((None,), "int64"), "pose": mr.Field(3, "int64")}
    fields |= {name: mr.Field((), "int64") for name in ("obs", "next_obs")}
    task = buffer.task("rewritten", fields=fields | {"terminals": mr.Field((), "bool")})
    for shard in range(2):
        with task.writer(shard=shard) as writer:
            for x in range(3):
                writer.add(text="old", tokens=[x], pose=[x] * 3, obs=x, next_obs=x + 1, terminals=x == 2)
    before = task.read()
    ids = before["ids"]
    for wrong_ids, values, message in [
        ([ids[0], ids[-1] + 1], {"text": "new"}, "does not exist"),
        (ids[[0, 4]], {"obs": 7}, "would not be the"),  # Only the second shard's step has one before it.
        (ids, {"terminals": True}, "ends the episodes"),
        (ids, {"pose": np.zeros((5, 3))}, "pose"),
        (ids, {"_receipt": 0}, "has no field"),
    ]:
        with pytest.raises((errors.ArgumentError, errors.IdError), match=message):
            task.rewrite(wrong_ids, values)
        assert_same(task.read(), before)
    # Each shard gets three ids, and these single values have three elements.
    assert task.rewrite(ids.reshape(2, 3), text="new", tokens=[7, 8, 9], pose=[4, 5, 6]) == 6
    assert task.rewrite([ids[5], -1, ids[0]], text=["last", "padding", "first"]) == 2
    assert task.rewrite(ids, obs=before["obs"] + 10, next_obs=before["next_obs"] + 10) == 6
    after = task.read()
    assert after["text"].tolist() == ["first", *["new"] * 4, "last"] and after["obs"].min() == 10
    assert after["tokens"]["values"].tolist() == [[7, 8, 9]] * 6 and after["pose"].tolist() == [[4, 5, 6]] * 6
    buffer.drop("rewritten")


def test_a_writer_goes_on_after_its_last_step_is_erased_and_its_shard_restarts(buffer, restart):
    task = buffer.task("resumed")
    with task.writer(shard=1) as writer:
        ids = writer.extend(obs=[0, 1], next_obs=[1, 2], terminals=[False, True])
        task.discard(ids[0])
        assert task.purge().steps == 2
        restart(buffer, 1)
        writer.extend(obs=[2, 3], next_obs=[3, 4], terminals=[False, True])
    assert task.read()["obs"].tolist() == [2, 3]
    buffer.drop("resumed")
