"""What sharded checkpoints and rewinds must do on any cluster. The fixtures are as in `cases.py`."""

import itertools
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import mmreplay as mr
from mmreplay import errors
from tests.helpers import assert_frequencies, assert_same, eventually


def write(task, first, count=3):
    """Each of two shards gets an episode of `count` steps. x counts up from `first`."""
    for shard in range(2):
        x = first + count * shard + np.arange(count)
        with task.writer(shard=shard) as writer:
            writer.extend(x=x, terminals=x == x[-1])
    return task


def xs(task):
    return sorted(task.read()["x"].tolist())


def other_client(buffer):
    return pickle.loads(pickle.dumps(buffer))


def part(buffer, shard, checkpoint=None):
    """The folder of a shard's checkpoints, or of its part of one."""
    return Path(buffer.path, f"shard-{shard}-of-2", ".checkpoints", checkpoint.id if checkpoint else "")


def ids_on(buffer, shard):
    return sorted(each.name for each in part(buffer, shard).glob("2*"))


class Killed(BaseException):
    """It ends a client's call as a kill would, with no cleaning up on the shards."""


def kill_when(client, is_fatal):
    """The client's calls go to one shard after another, and it dies before the first fatal one."""
    call = client._cluster.call

    def call_or_die(calls, *arguments, **options):
        answers = {}
        for shard, each in calls.items():
            if is_fatal(shard, each):
                raise Killed
            answers |= call({shard: each}, *arguments, **options)
        return answers

    client._cluster.call = call_or_die
    return client


def rewind_only_shard_0(buffer, *arguments, **options):
    with pytest.raises(Killed):
        kill_when(other_client(buffer), lambda shard, call: call[0] == "follow").rewind(*arguments, **options)


@pytest.fixture(scope="module")
def two_shards(sharded, tmp_path_factory):
    with sharded(tmp_path_factory.mktemp("checkpoints"), 2, seed=0) as opened:
        yield opened


@pytest.fixture
def pair(two_shards):
    """A new client of a buffer with two shards, which has no tasks and no checkpoints."""
    for name in two_shards.tasks:
        two_shards.drop(name)
    for shard in range(2):
        for checkpoint_id in ids_on(two_shards, shard):
            shutil.rmtree(part(two_shards, shard) / checkpoint_id)
    with other_client(two_shards) as client:
        yield client


def test_a_rewind_brings_back_all_shards_and_the_files_and_can_be_undone(pair, tmp_path):
    assert pair.rewind() is None and pair.checkpoints() == []
    task = write(pair.task("a"), 0)
    task.add(x=6, terminals=True)  # It is still waiting in the client.
    (tmp_path / "logs/empty").mkdir(parents=True)
    (tmp_path / "logs/none.txt").touch()
    model = np.random.default_rng(0).bytes(9 << 20)  # It takes two calls.
    saved = pair.checkpoint({"nets/model": lambda file: file.write(model), "logs": tmp_path / "logs"})
    write(task, 100), write(pair.task("later"), 0)
    back = pair.rewind()
    assert (back, back.stop, xs(task), pair.tasks) == (saved, {"a": 7}, list(range(7)), ["a"])
    for each in (saved, back, pair.checkpoints()[0]):
        assert each.files["nets/model"].read_bytes() == model
        assert sorted(os.listdir(each.files["logs"])) == ["empty", "none.txt"]
    with pytest.raises(errors.UnknownTaskError, match="rewound to a checkpoint that has no task 'later'"):
        pair["later"]
    _, undo = pair.checkpoints()
    assert undo.is_undo and undo.stop == {"a": 13, "later": 6}
    pair.rewind(undo.id)
    assert (len(task), len(pair["later"])) == (13, 6)
    assert pair.rewind() == saved and len(task) == 7
    for error, call in [
        (errors.ArgumentError, lambda: pair.checkpoint({"../model": b""})),
        (errors.ArgumentError, lambda: pair.checkpoint(storage_options={})),
        (errors.ArgumentTypeError, lambda: pair.rewind(3)),
        (errors.NotFoundError, lambda: pair.rewind("../other")),
    ]:
        with pytest.raises(error):
            call()


def test_a_checkpoint_that_one_shard_lacks_counts_for_nothing(pair):
    task = write(pair.task("a"), 0)
    first, second = pair.checkpoint(keep=2), pair.checkpoint(keep=2)
    write(task, 100)
    for _ in range(2):
        with pytest.raises(Killed):
            kill_when(other_client(pair), lambda shard, call: shard == 1 and "take" in call).checkpoint(
                keep=1
            )
    eventually(lambda: len(ids_on(pair, 0)) == 4)
    assert pair.checkpoints() == [first, second]
    with pytest.raises(errors.NotFoundError, match="not every shard"):
        pair.rewind(ids_on(pair, 0)[-1])
    assert pair.rewind() == second and xs(task) == list(range(6))
    third = pair.checkpoint(keep=2)
    assert [each for each in pair.checkpoints() if not each.is_undo] == [second, third]
    fourth = pair.checkpoint(keep=2)
    assert ids_on(pair, 0) == ids_on(pair, 1) == [third.id, fourth.id]
    shutil.rmtree(part(pair, 1, fourth))
    assert pair.checkpoints() == [third] and pair.rewind() == third


def test_a_damaged_part_stops_the_rewind_of_all_unless_the_backup_has_it(pair, tmp_path):
    task = write(pair.task("a"), 0)
    pair.checkpoint()
    saved = pair.checkpoint({"model": b"weights"}, backup=tmp_path)
    write(task, 100)
    shutil.rmtree(part(pair, 1, saved) / "a/x")
    with pytest.raises(errors.DamagedError, match="shard-1-of-2"):
        pair.rewind()
    assert len(task) == 12 and len(pair.checkpoints()) == 2
    (part(pair, 0, saved) / ".checkpoint/files/model").write_bytes(b"altered")
    with pytest.raises(errors.DamagedError, match="altered"):
        pair.checkpoints()[-1].files["model"]
    assert saved.files["model"].read_bytes() == b"weights"
    assert pair.rewind(backup=tmp_path).files["model"].read_bytes() == b"weights" and len(task) == 6


@pytest.mark.parametrize("restarted", [(), (0, 1)], ids=["client", "everything"])
def test_an_interrupted_rewind_is_finished_by_the_next_call(pair, restart, restarted):
    task = write(pair.task("a"), 0)
    pair.checkpoint()
    write(task, 100)
    with pytest.raises(Killed):
        kill_when(other_client(pair), lambda shard, call: "rewinder.decide" in call).rewind()
    assert len(task) == 12  # All have voted, but nothing is decided.
    rewind_only_shard_0(pair)
    for shard in restarted:
        restart(pair, shard)
    assert set(task.sample(300)["x"]) == set(range(6))
    pair.rewind(pair.checkpoints()[-1])
    assert len(task) == 12


def test_a_rewind_that_cannot_be_finished_serves_nothing_and_can_be_replaced(pair, restart, sharded):
    task = write(pair.task("a"), 0)
    first = pair.checkpoint()
    write(task, 100)
    second = pair.checkpoint()
    write(task, 200)
    rewind_only_shard_0(pair)
    shutil.rmtree(part(pair, 1, second) / "a/x")
    restart(pair, 1)
    for client in (pair, sharded(pair.path, 2)):
        with pytest.raises(errors.DamagedError, match="Other shards have been rewound"):
            client["a"].sample(1)
    pair.rewind(first)
    assert xs(task) == list(range(6))
    assert pair.checkpoints() == [first, second]  # The undo would be a mixture.


def test_a_checkpoint_that_a_rewind_cuts_through_is_not_kept(pair):
    task = write(pair.task("a"), 0)
    saved = pair.checkpoint()
    write(task, 100)
    rewinds = [saved]

    def rewind_between_the_shards(shard, call):
        if shard == 1 and "take" in call and rewinds:
            eventually(lambda: len(ids_on(pair, 0)) == 2)
            pair.rewind(rewinds.pop())

    with pytest.raises(errors.RewoundError, match="another client has rewound"):
        kill_when(other_client(pair), rewind_between_the_shards).checkpoint()
    assert [each for each in pair.checkpoints() if not each.is_undo] == [saved]


def test_of_two_rewinds_at_once_the_later_holds_on_all_shards(pair):
    task = write(pair.task("a"), 0)
    first = pair.checkpoint()
    write(task, 100)
    rivals = [pair.checkpoint()]

    def let_a_rival_decide_first(shard, call):
        if "rewinder.decide" in call and rivals:
            rewind_only_shard_0(pair, rivals.pop())

    kill_when(other_client(pair), let_a_rival_decide_first).rewind(first)
    assert xs(task) == list(range(6)) and not rivals


def test_files_are_sent_again_to_a_shard_that_has_restarted(pair, restart):
    restarts = [0]

    def restart_before_taking(shard, call):
        if "take" in call and restarts:
            restart(pair, restarts.pop())

    kill_when(other_client(pair), restart_before_taking).checkpoint({"model": b"weights"})
    assert pair.rewind().files["model"].read_bytes() == b"weights" and not restarts


def test_other_readers_give_nothing_of_the_abandoned_future(pair, restart):
    task = write(pair.task("a"), 0)
    task.prioritize(1)
    pair.checkpoint()
    write(task, 100, 20)
    reader, learner, late_learner = (other_client(pair)["a"] for _ in range(3))
    old = reader.read()
    reader.update_priorities(old, np.where(old["x"] < 100, 1, 1000))
    reader.sample(1, pick=mr.Prioritized())
    odd, longest = (
        reader.select(lambda s: s["x"] % 2 == 1),
        reader.select(episodes=lambda e: e["lengths"] == e["lengths"].max()),
    )
    assert (len(odd), len(longest)) == (23, 40)
    with reader.batches(50, prefetch=4) as batches:
        eventually(lambda: batches._producer.ready.qsize() == 4)
        pair.rewind()
        assert {x for _ in range(6) for x in next(batches)["x"]} == set(range(6))
    restart(pair, 1)
    assert len(learner) == 6
    learner.update_priorities(old, 1)  # Most of these ids mean no step now.
    reader.sample(1, pick=mr.Prioritized())
    write(task, 201, 2)
    late_learner.update_priorities(old, np.where(old["x"] < 100, 1, 0))  # Some mean other steps now.
    assert (xs(odd), xs(longest)) == ([1, 3, 5, 201, 203], list(range(6)))
    assert_frequencies(task.sample(2000, pick=mr.Prioritized())["x"], dict.fromkeys(xs(task), 1))


def test_a_selection_by_ids_does_not_take_the_steps_that_get_them_again(pair):
    task = write(pair.task("a"), 0)
    pair.checkpoint()
    ids = write(task, 100).read()["ids"][[0, 3, 6, 9]]
    steps, episodes = task.select(ids), task.select(episodes=ids).select("x != 2")
    assert (xs(steps), len(episodes)) == ([0, 3, 100, 103], 11)
    pair.rewind()
    write(task, 200)
    assert (xs(steps), xs(other_client(episodes))) == ([0, 3], [0, 1, 3, 4, 5])
    assert xs(task.select(ids)) == [0, 3, 200, 203]


def test_a_draw_that_a_rewind_cuts_through_begins_again(pair):
    task = write(pair.task("a"), 0)
    rewinds = [pair.checkpoint()]
    write(task, 100)

    def rewind_between_the_shards(shard, call):
        if shard == 1 and "rows" in call and rewinds:
            pair.rewind(rewinds.pop())

    reader = kill_when(other_client(pair), rewind_between_the_shards)["a"]
    assert set(reader.sample(12, pick=mr.Shuffled())["x"]) == set(range(6)) and not rewinds


def test_other_writers_drop_what_they_held_back_and_begin_new_episodes(pair):
    task = pair.task("a")
    adder, extender = (other_client(pair)["a"].writer(shard=shard) for shard in range(2))
    adder.extend(x=[0, 1]), extender.extend(x=[10, 11])
    pair.checkpoint()
    adder.extend(x=[2]), extender.extend(x=[12])
    with adder._lock, extender._lock:  # Their timers cannot send.
        adder.add(x=3), extender.add(x=13)
        pair.rewind()
        adder.add(x=4), adder.add(x=5)
        assert pair.locate(extender.extend(x=[14, 15]))[1].tolist() == [2, 3]
    adder.close(), extender.close()
    assert task.read(view=mr.Sequence(2))["x"].tolist() == [[0, 1], [4, 5], [10, 11], [14, 15]]
    assert len(task) == 8


def test_a_writer_brings_back_a_task_that_the_rewind_has_removed(pair):
    pair.checkpoint()
    task = pair.task("a", capacity=11, attrs={"seed": 1}, roles={"terminals": "last"})
    task.prioritize(0.5)
    writers = [other_client(pair)["a"].writer(shard=shard) for shard in range(2)]
    for writer in writers:
        writer.extend(x=[0], last=[False])
    pair.rewind()
    pair.task("takes the id")
    assert "a" not in pair
    for writer in writers:
        writer.extend(x=[1], last=[True])
    assert (xs(task), task.capacity, task.attrs, task.alpha) == ([1, 1], 11, {"seed": 1}, 0.5)
    assert len(task.episodes()["lengths"]) == 2 and task.id != pair["takes the id"].id


@pytest.mark.parametrize(
    ("continue_episodes", "obs", "length"), [(True, 2, 3), (False, 2, 1), (None, 2, 3), (None, 7, 1)]
)
def test_own_episodes_go_on_in_a_new_client(pair, continue_episodes, obs, length):
    task = pair.task("a")
    task.extend(obs=[0.0, 1.0], next_obs=[1.0, 2.0], terminals=[False, False])
    pair.checkpoint()
    with other_client(pair) as resumed:
        resumed.rewind(continue_episodes=continue_episodes)
        resumed["a"].add(obs=float(obs), next_obs=9.0, terminals=True)
    assert task.episodes()["lengths"].tolist() == [length]


def train(buffer, stop):
    """Resume, and return the batches of the rounds up to `stop`. Each even round begins with a checkpoint."""
    picks, drawn = {"pass": mr.Shuffled()}, {}
    saved = buffer.rewind(picks=picks, continue_episodes=True)
    first = int(saved.files["round"].read_text())
    task = buffer["a"]
    writer = task.writer(shard=1)
    with buffer["fixed"].batches(4, prefetch=3) as batches:
        for number in range(first, stop):
            if number % 2 == 0 and number > first:
                buffer.checkpoint({"round": b"%d" % number}, picks=picks)
            ahead = [next(batches) for _ in range(2)]
            writer.extend(x=10 * number + np.arange(3), terminals=[False, number == 3, False])
            batch = task.sample(8, view=mr.Sequence(3), pick=mr.Prioritized())
            task.update_priorities(batch["ids"][:, 0], batch["x"][:, 0] + number)
            drawn[number] = [*ahead, batch, task.sample(3, pick=picks["pass"])]
    return drawn


@pytest.mark.slow
def test_a_client_that_is_killed_and_rewinds_draws_what_an_undisturbed_one_does(pair):
    write(pair.task("a"), 100).prioritize(1), write(pair.task("fixed"), 0, 50)
    start = pair.checkpoint({"round": b"0"}, keep=9)
    undisturbed = train(other_client(pair), 6)
    for shard, each in itertools.product(range(2), pair.checkpoints()):
        if each != start:
            shutil.rmtree(part(pair, shard, each))
    for stop in (3, 5, 6):
        for number, batches in train(other_client(pair), stop).items():
            for batch, expected in zip(batches, undisturbed[number], strict=True):
                assert_same(batch, expected)


@pytest.mark.slow
def test_a_new_cluster_resumes_from_the_backup(pair, sharded, tmp_path):
    url, task = tmp_path / "backup", write(pair.task("a"), 0)
    pair.checkpoint(backup=url, keep=2)
    older = pair.checkpoint(backup=url, keep=2)
    saved = pair.checkpoint({"model": b"weights"}, backup=url, keep=2, wait=False)
    saved.wait()
    write(task, 100)
    (url / "shard-1-of-2").rename(tmp_path / "aside")
    (url / "shard-1-of-2").touch()  # Shard 1 cannot send its parts.
    with pytest.raises(errors.StorageError, match="saved on the shards, but has not reached"):
        pair.checkpoint(backup=url, keep=1)
    (url / "shard-1-of-2").unlink()
    (tmp_path / "aside").rename(url / "shard-1-of-2")
    with sharded(tmp_path / "one", 1) as wrong, pytest.raises(errors.ArgumentError, match="with shards=2"):
        wrong.rewind(backup=url)
    with sharded(tmp_path / "new", 2) as new:
        with pytest.raises(errors.NotFoundError, match="pass backup="):
            new.rewind(saved)
        listed = new.checkpoints(url)
        assert listed == [older, saved] and listed[1].files["model"].read_bytes() == b"weights"
        writer = new.task("a", fields={"x": mr.Field((), "int64")}).writer(shard=1)
        rewind_only_shard_0(new, backup=url)
        writer.extend(x=[-1])  # Shard 1 is no longer empty when it comes to follow.
        assert xs(new["a"]) == list(range(6))
        assert new.rewind(backup=url).files["model"].read_bytes() == b"weights"
        newest = new.checkpoint(backup=url, keep=1)
        assert new.checkpoints(url) == [newest]
        assert [len(os.listdir(url / f"shard-{n}-of-2/manifests")) for n in range(2)] == [1, 1]
    assert pair.rewind(newest.id, backup=url) == newest and xs(task) == list(range(6))
