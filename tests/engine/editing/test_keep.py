"""A task with a `keep` holds exactly the best, or an even sample, of what it was offered."""

import itertools
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mmreplay as mr
import mmreplay.formats
from mmreplay._api import offer_writer, offering
from mmreplay._engine.editing import erasing
from mmreplay._engine.live import ranking
from mmreplay._engine.live.log import TaskLog
from mmreplay.errors import AmbiguityError, ArgumentError, DataWarning, EmptyError, IdError, StorageError
from tests.engine.editing import secrets
from tests.engine.editing.secrets import LENGTH, episodes_in, traces
from tests.helpers import FORK, PATIENCE_S, assert_frequencies, die, finish, start


@pytest.fixture(autouse=True)
def _erase_early(monkeypatch, tiny_chunks):
    monkeypatch.setattr(offering, "_LEAST_ERASED_BYTES", 1)


def episode(number, length=2, reward=0.0):
    return {
        "number": np.full(length, number),
        "rewards": np.append(np.zeros(length - 1), reward),
        "terminals": np.arange(length) == length - 1,
    }


def held(source):
    """The numbers of the episodes, after checking that all their steps are there."""
    episodes, numbers = source.episodes(), source.read()["number"]
    assert episodes["lengths"].sum() == len(source) == len(numbers)
    return source.read(episodes["first_ids"])["number"].tolist()


def best_by_a_sort(offers, capacity):
    """`offers` has (score, length). The best that fit, up to the first that does not."""
    order = sorted(range(len(offers)), key=lambda number: -offers[number][0])
    totals = itertools.accumulate(offers[number][1] for number in order)
    return sorted(number for number, total in zip(order, totals, strict=True) if total <= capacity)


@settings(max_examples=20)
@given(
    offers=st.lists(st.tuples(st.integers(-3, 12), st.integers(1, 6)), min_size=8, max_size=30),
    capacity=st.integers(6, 20),
    lowest=st.booleans(),
    at_once=st.integers(1, 7),
    small_heap=st.sampled_from([0, 2, 256]),
)
def test_best_holds_what_a_sort_gives(tmp_path_factory, offers, capacity, lowest, at_once, small_heap):
    path = tmp_path_factory.mktemp("best")
    with pytest.MonkeyPatch.context() as patch, mr.open(path) as buffer, mr.open(path, "r") as reader:
        patch.setattr(ranking, "_SMALL_HEAP", small_heap)
        task = buffer.task("best", capacity, keep=mr.Best("returns", lowest=lowest))
        for first in range(0, len(offers), at_once):
            some = offers[first : first + at_once]
            parts = [
                episode(first + n, length, -score if lowest else score)
                for n, (score, length) in enumerate(some)
            ]
            ids = task.writer().extend(
                {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
            )
            expected = best_by_a_sort(offers[: first + at_once], capacity)
            assert held(task) == held(reader["best"]) == expected
            numbers = np.concatenate([part["number"] for part in parts])
            assert task.read(ids[ids >= 0])["number"].tolist() == [n for n in numbers if n in expected]
        assert task.offered == len(offers) and buffer.verify() == []


@pytest.mark.slow
def test_a_reservoir_gives_each_episode_the_same_chance(path, monkeypatch):
    """The episodes come from two writers, over three runs. Algorithm R gives each a chance of 4 in 12."""
    monkeypatch.undo()
    names, drawn = [f"{number}" for number in range(60)], []
    for run in range(3):
        with mr.open(path, seed=0, sync_every=None) as one, mr.open(path, seed=0, sync_every=None) as other:
            for name in names:
                tasks = [each.task(name, 8, keep=mr.Reservoir()) for each in (one, other)]
                for number in range(4 * run, 4 * run + 4):
                    tasks[number % 2].extend(episode(number))
                drawn += held(tasks[0]) if run == 2 else []
    assert len(drawn) == 4 * len(names)
    assert_frequencies(drawn, dict.fromkeys(range(12), 1))


@pytest.mark.slow
@pytest.mark.parametrize("unit", ["episode", "step"])
def test_a_reservoir_stays_even_through_writers_restarts_and_kills(path, monkeypatch, unit):
    """Each quarter of each run's offers must have its share. The count of offers tells what a kill took."""
    writers, runs, each = 2, 3, 1000
    monkeypatch.setattr(offering, "_LEAST_ERASED_BYTES", 20_000)
    done = FORK.Array("q", writers * runs, lock=False)

    def write(index):
        with mr.open(path, seed=0) as buffer:
            task = buffer.task("memory", 600, keep=mr.Reservoir(unit=unit))
            for count in range(each):
                task.add(number=index * each + count, terminals=True)
                done[index] = count + 1
            die()

    for run in range(runs):
        for process in [start(write, run * writers + writer) for writer in range(writers)]:
            finish(process, -9)
    with mr.open(path) as buffer:
        task = buffer["memory"]
        numbers = task.read()["number"]
        assert task.offered == sum(done) == 6000 and len(set(numbers)) == len(numbers) == 600
        assert_frequencies((numbers // (each // 4)).tolist(), dict.fromkeys(range(4 * writers * runs), 1))
        assert task.stop < 600 * (1 + np.log(10)) * 1.15 and buffer.verify() == []


def test_a_seed_and_a_checkpoint_repeat_the_sample(tmp_path):
    def offer(task, numbers):
        for number in numbers:
            task.extend(episode(number))
        return held(task)

    samples = []
    for name, seed in (("one", 1), ("same", 1), ("other", 2)):
        with mr.open(tmp_path / name, seed=seed) as buffer:
            task = buffer.task("memory", 10, keep=mr.Reservoir())
            halfway = offer(task, range(30))
            buffer.checkpoint()
            samples.append(offer(task, range(30, 60)))
            task.add(number=-1, rewards=0, terminals=False)
            buffer.rewind()
            task.add(number=-1, rewards=0, terminals=True)  # Its episode has lost its beginning.
            assert (held(task), task.offered) == (halfway, 30)
            assert offer(task, range(30, 60)) == samples[-1]
    assert samples[0] == samples[1] != samples[2]


@pytest.mark.slow
def test_every_kind_of_field_is_kept_and_the_displaced_are_erased(buffer, tmp_path):
    task = buffer.task("robot", 3 * LENGTH, keep=mr.Best(), fields=secrets.fields())
    order = [3, 0, 5, 1, 8, 2, 7, 4, 6]
    writers = [task.writer() for _ in range(3)]
    for first in range(0, 9, 3):
        for position in range(LENGTH):
            for writer, number in zip(writers, order[first:], strict=False):
                task.label(writer.add(secrets.step(number, position)), operator=f"the operator of <{number}>")
    assert episodes_in(task) == [6, 7, 8] and len(task.episodes(all=True)["operator"]) == 3
    task.purge()
    assert not any(traces(buffer.path, number) for number in range(6))

    buffer.snapshot(tmp_path / "snapshot")
    buffer.backup(tmp_path / "backups")
    mr.restore(tmp_path / "backups", tmp_path / "restored")
    assert mr.repair(buffer.path, tmp_path / "repaired") == []
    for name in ("snapshot", "restored", "repaired"):
        with mr.open(tmp_path / name) as copy:
            assert (copy["robot"].keep, copy["robot"].capacity, copy["robot"].offered) == (mr.Best(), 21, 9)
            for number in (5, 9):
                for position in range(LENGTH):
                    copy["robot"].add(secrets.step(number, position))
            assert episodes_in(copy["robot"]) == [7, 8, 9] and copy.verify() == []


def test_a_vector_writer_offers_each_episode_whole(buffer):
    task = buffer.task("best", 7, keep=mr.Best("lengths"))
    writer = task.writer(num_envs=3)
    ends = np.array([[0, 0, 1], [0, 1, 0], [1, 0, 0], [0, 0, 0]])
    ids = writer.extend(number=np.tile([10, 11, 12], (4, 1)), terminals=ends)
    assert ids.T.tolist() == [[3, 4, 5, -1], [1, 2, -1, -1], [0, -1, -1, -1]]
    assert writer.add(number=[0, 0, 12], terminals=[0, 0, 1], where=[False, False, True]).tolist() == [
        -1,
        -1,
        9,
    ]
    assert (held(task), task.episodes()["lengths"].tolist()) == ([10, 12], [3, 4])
    writer.add(number=[13, 11, 14], terminals=[0, 0, 0])
    writer.end_episode([False, True, False])  # Its three steps tie with those of an older episode.
    writer.close()
    assert (held(task), task.offered) == ([10, 12], 5)
    windows = task.sample(100, view=mr.Sequence(2, cross_episodes=True))["number"]
    assert (windows[:, 0] == windows[:, 1]).all()


def test_priorities_selections_splits_and_consumers_follow(buffer):
    task = buffer.task("best", 8, keep=mr.Best())
    task.extend(episode(0))
    task.prioritize(1.0)
    with mr.open(buffer.path, "r") as other:
        reader = pickle.loads(pickle.dumps(other["best"]))
        odd, top = (
            reader.select(lambda s: s["number"] % 2 == 1),
            reader.select(episodes=lambda e: e["returns"] >= np.median(e["returns"])),
        )
        train, val = reader.split(0.5)
        sides = {}
        for number in range(1, 12):
            ids = task.extend(episode(number, reward=number))
            task.update_priorities(ids, 1 + number % 2)
            expected = list(range(max(number - 3, 0), number + 1))
            assert held(odd) == [n for n in expected if n % 2]
            assert held(top) == expected[len(expected) // 2 :]
            assert sorted(held(train) + held(val)) == expected
            assert all(sides.setdefault(n, n in held(val)) == (n in held(val)) for n in expected)
            assert set(other.sample(64)["number"].tolist()) == set(expected)
        assert set(odd.episodes()) == set(task.episodes())
        drawn = reader.sample(3000, pick=mr.Prioritized())["number"]
        assert_frequencies(drawn.tolist(), {8: 1, 9: 2, 10: 1, 11: 2})
    with pytest.raises(IdError, match=r"evicted|erased"):
        task.read(ids - 8)
    with task.consumer("learner") as queue:
        assert queue.take(queue.pending)["number"][::2].tolist() == [8, 9, 10, 11]


def test_single_steps_by_a_field(buffer):
    task = buffer.task("surprising", 3, keep=mr.Best("info/error", unit="step"))
    errors = [1, np.nan, 5, 3, 2, 4, 3]
    ids = [task.add(info={"error": float(error)}, terminals=True) for error in errors]
    assert task.read()["info"]["error"].tolist() == [5, 3, 4] and ids[-1] == -1
    assert len(task.episodes()["lengths"]) == 0
    with pytest.raises(ArgumentError, match="no windows"):
        task.sample(1, view=mr.History(2))
    task.discard(ids[2])
    task.purge()
    assert task.read()["info"]["error"].tolist() == [3, 4]


def test_resize_clear_and_purge_make_room(buffer):
    best = buffer.task("best", 6, keep=mr.Best())
    for number in range(6):
        best.extend(episode(number, reward=number))
    best.resize(4)
    assert (held(best), best.capacity) == ([4, 5], 4)
    best.resize(6)
    best.extend(episode(6, reward=-1))
    best.discard(best.episodes()["first_ids"][0])
    best.extend(episode(7, reward=-2))  # A discarded episode keeps its room until it is purged.
    assert held(best) == [5, 6]
    best.purge()
    best.extend(episode(8, reward=-3))
    assert held(best) == [5, 6, 8]
    best.clear()
    best.extend(episode(9, reward=-9))
    assert held(best) == [9] and buffer.verify() == []

    memory = buffer.task("memory", 50, keep=mr.Reservoir(unit="step"))
    memory.extend(number=np.arange(5000))
    memory.resize(500)
    memory.extend(number=np.arange(5000, 10_000))  # The new steps must have no better chance than the old.
    assert 25 < (memory.read()["number"] >= 5000).sum() < 80 and len(memory) < 130


def test_a_reader_that_attaches_during_an_erasure_gets_no_displaced_episode(buffer, before):
    """The last offer makes the oldest the cutoff. Without that one, the third would fit again."""
    task, seen = buffer.task("best", 7, keep=mr.Best()), []
    has_attached, may_go_on = threading.Event(), threading.Event()
    for number, (length, reward) in enumerate([(4, 2), (1, 9), (2, 1)]):
        task.extend(episode(number, length, reward))
    with mr.open(buffer.path, "r") as reader:
        thread = threading.Thread(target=lambda: seen.extend(reader["best"].read()["number"].tolist()))

        def attach():
            before(TaskLog, "undiscarded", lambda: (has_attached.set(), may_go_on.wait(PATIENCE_S)))
            thread.start()
            assert has_attached.wait(PATIENCE_S)

        before(erasing.edit_records, "store_erased", attach)
        before(erasing, "commit", lambda: (may_go_on.set(), thread.join()))  # The start has just moved.
        task.extend(episode(3, length=3, reward=3))
    assert seen == [1, 3, 3, 3] and task.start == 4


def test_end_episode_returns_the_id_that_labels_the_episode(buffer):
    for task in (buffer.task("plain"), buffer.task("best", 2, keep=mr.Best())):
        task.extend(number=[0, 0], rewards=[1.0, 1.0])
        task.label(task.end_episode(), operator="me")
        assert task.episodes()["operator"].tolist() == ["me"]
        writer = task.writer(3)
        writer.add(number=[1, 2, 3], rewards=[0.0, 5.0, 9.0])
        assert writer.end_episode([True, True, False]).tolist() == ([-1, 3, -1] if task.keep else [2, 3, -1])


def test_it_says_why_it_has_taken_nothing(buffer):
    source, task = buffer.task("source"), buffer.task("memory", 10, keep=mr.Reservoir())
    source.extend(episode(0, length=4))
    with pytest.warns(DataWarning, match="join=True"):
        assert task.extend_from(source.select("episode_positions >= 1")) == 0
    with pytest.raises(EmptyError, match="when their episode ends"):
        task.sample(1)


def test_best_scores_only_what_follows_a_jump(buffer):
    task = buffer.task("best", 10, keep=mr.Best())
    ids = task.extend(
        obs=[0, 1, 7, 8, 9], next_obs=[1, 2, 8, 9, 10], rewards=np.ones(5), terminals=[0, 0, 0, 0, 1]
    )
    assert ids.tolist() == [-1, -1, 0, 1, 2] and task.episodes()["returns"].tolist() == [3]
    with pytest.raises(AmbiguityError, match='jumps="allow"'):
        task.extend(obs=[0, 0, 0, 0], next_obs=[1, 1, 1, 1], rewards=np.ones(4), terminals=[0, 0, 0, 1])
    memory = buffer.task("memory", 10, keep=mr.Reservoir())
    memory.extend(obs=[0, 1, 7, 8], next_obs=[1, 2, 8, 9], terminals=[0, 0, 0, 1])
    assert (len(memory), memory.episodes()["lengths"].tolist()) == (4, [2])


def test_an_open_episode_outlasts_a_failed_write_and_a_new_field(buffer, monkeypatch):
    task = buffer.task("best", 10, keep=mr.Best())
    for _ in range(2):
        task.add(rewards=1.0, terminals=False)
    task.add_field("value", mr.Field((), "float32", default=7))

    def fail(*_):
        raise StorageError(5, "Input/output error")

    with monkeypatch.context() as patch:
        patch.setattr(offer_writer, "append_offers", fail)
        for _ in range(2):  # The second takes the fast path.
            with pytest.raises(StorageError):
                task.add(rewards=1.0, terminals=True, value=8)
    assert task.add(rewards=1.0, terminals=True, value=8) == 2
    assert task.read()["value"].tolist() == [7, 7, 8]


@pytest.mark.parametrize("is_stored", [False, True])
def test_ctrl_c_leaves_a_call_done_or_not_done(buffer, monkeypatch, is_stored):
    task = buffer.task("best", 10, keep=mr.Best())
    task.add(number=0, rewards=0.0, terminals=False)
    steps = {"number": [0, 1], "rewards": [0, 0], "terminals": [True, False]}
    append = offer_writer.append_offers

    def interrupt(*arguments):
        if is_stored:
            append(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(offer_writer, "append_offers", interrupt)
        task.extend(steps)
    if not is_stored:
        task.extend(steps)
    task.end_episode()
    assert task.read()["number"].tolist() == [0, 0, 1] and held(task) == [0, 1]


def test_threads_that_share_a_stream_mix_no_episodes(buffer):
    task = buffer.task("memory", 10**6, keep=mr.Reservoir())
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(lambda number: task.extend(episode(number, length=500)), range(9)))
    finally:
        sys.setswitchinterval(interval)
    assert sorted(held(task)) == list(range(9)) and not np.diff(task.read()["number"].reshape(9, -1)).any()


def test_an_erasure_that_fails_is_reported_by_the_next_call_and_repeats_no_episode(buffer, monkeypatch):
    task = buffer.task("best", 2, keep=mr.Best())
    task.extend(episode(0))

    def fail(*_):
        raise StorageError(5, "Input/output error")

    monkeypatch.setattr(offering, "erase_displaced", fail)
    assert task.extend(episode(1, reward=1)).tolist() == [2, 3]
    with pytest.raises(StorageError, match="Input/output"):
        len(task)
    assert held(task) == [1]


def test_an_episode_that_no_longer_fits_displaces_no_other(buffer):
    task = buffer.task("best", 20, keep=mr.Best())
    for number, length in enumerate((2, 12, 2)):
        task.extend(episode(number, length, reward=length))
    task.extend(number=np.full(11, 3), rewards=np.ones(11), terminals=np.zeros(11))
    task.resize(10)
    task.end_episode()
    task.extend(episode(4))
    assert held(task) == [0, 2, 4]


def test_a_displaced_episode_does_not_return_when_the_cutoff_no_longer_fits(buffer):
    task = buffer.task("best", 20, keep=mr.Best())
    for number, (length, reward) in enumerate([(2, 1), (16, 2), (5, 100)]):
        task.extend(episode(number, length, reward=reward))
    assert held(task) == [2]
    task.resize(10)
    assert held(task) == [2]


def test_long_ragged_values_are_erased_in_time(buffer, monkeypatch):
    monkeypatch.undo()
    task = buffer.task(
        "best",
        4,
        keep=mr.Best("x", unit="step"),
        fields={"x": mr.Field((), int), "tokens": mr.Field((None,), "uint8")},
    )
    for number in range(40):
        task.add(x=number, tokens=np.full(500_000, number, np.uint8))
    assert task.disk_bytes() < 6e6


@pytest.mark.parametrize("keep", [mr.Best(), mr.Best("rewards", unit="step")])
def test_extend_from_offers_whole_episodes_with_their_labels_and_sides(buffer, keep):
    source = buffer.task("all")
    for number in range(8):
        source.label(source.extend(episode(number, reward=number % 5))[0], name=f"n{number}")
    source.add(number=8, rewards=-1, terminals=False)
    task = buffer.task("best", 4 if keep.unit == "episode" else 2, keep=keep)
    task.extend_from(source)
    assert sorted(set(task.read()["number"].tolist())) == [3, 4]
    for seed in range(4):
        sides = [set(each.split(0.5, seed)[1].read()["number"].tolist()) & {3, 4} for each in (source, task)]
        assert sides[0] == sides[1]
    if keep.unit == "episode":
        assert task.episodes()["name"].tolist() == ["n3", "n4"]
    assert buffer.task("back").extend_from(task) == len(task) and buffer.verify() == []
    with pytest.raises(ArgumentError, match="only_new cannot work"):
        task.extend_from(source, only_new=True)


def test_what_cannot_work_is_refused_by_name(buffer, tmp_path):
    best = buffer.task("best", 3, keep=mr.Best("score"))
    best.extend(obs=[1.0], score=[1.0], terminals=[True])
    buffer.task("plain", 3)
    np.savez(
        tmp_path / "steps.npz",
        obs=np.ones(2, np.float32),
        score=np.ones(2, np.float32),
        terminals=[False, True],
    )
    vector = {"rewards": mr.Field(2, "float32")}
    for call, message in [
        (lambda: buffer.task("new", keep=mr.Reservoir()), "needs a capacity"),
        (lambda: buffer.task("new", 3, keep="best"), "keep must be"),
        (lambda: buffer.task("new", 3, keep=mr.Best(), fields=vector), "one real return"),
        (lambda: buffer.task("new", 3, keep=mr.Best("rewards"), fields=vector), "one real number"),
        (lambda: buffer.task("late", 3, keep=mr.Best("success")).add(rewards=1.0), "A label comes too late"),
        (lambda: buffer.task("best", keep=mr.Reservoir()), "but stored as Best"),
        (lambda: buffer.task("plain", keep=mr.Reservoir()), "but stored as None"),
        (lambda: mr.Reservoir(unit="steps"), "unit must be"),
        (lambda: best.resize(None), "needs a capacity"),
        (lambda: best.drop_field("score"), "needs a field score"),
        (lambda: best.extend(obs=np.ones(4), score=np.ones(4), terminals=np.zeros(4)), "more steps than"),
        (lambda: best.writer(after=0), "no open episode"),
        (
            lambda: mr.formats.import_data(tmp_path / "steps.npz", buffer.path, task="best", append=True),
            "keep=",
        ),
    ]:
        with pytest.raises(ArgumentError, match=message):
            call()
    assert "new" not in buffer and buffer.task("best").keep == mr.Best("score") and len(best) == 1


@pytest.mark.slow
def test_the_disk_stays_near_the_live_bytes(buffer, monkeypatch):
    monkeypatch.undo()
    task, most = buffer.task("memory", 200, keep=mr.Reservoir()), 0
    steps = {"obs": np.ones((10, 5000), np.float32), "terminals": np.arange(10) == 9}
    for _ in range(2000):
        if task.extend(steps)[0] >= 0:
            most = max(most, task.disk_bytes())
    assert len(task) == 200 and task.stop > 800 and most < 2 * 200 * 20_000
