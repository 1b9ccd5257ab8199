"""What holds steps or ids across calls, while another process rewinds and gives the ids to other steps."""

import pickle

import numpy as np
import pytest

import mmreplay as mr
from mmreplay import errors
from mmreplay._cli.info import _poll_tasks
from mmreplay._engine.copies.steps import copier, source
from mmreplay.formats import export_data, import_data, write_report
from tests.helpers import FORK, assert_holds, finish, start
from tests.timelines import ABANDONED, add_episodes, assert_not_abandoned, rewind_elsewhere, with_a_future


@pytest.fixture
def task(buffer):
    return with_a_future(buffer)


@pytest.fixture(params=["r", "r+"])
def reader(task, path, request):
    with mr.open(path, request.param, seed=1) as opened:
        yield opened


def once(function):
    """A callback that calls the function the first time."""
    calls = [function]
    return lambda *_: calls.pop()() if calls else None


# Drawing


def test_every_way_to_draw_follows(reader, path):
    task = reader["a"]
    chosen, (train, _) = task.select("rewards >= 50", episodes="returns > 0"), task.split(0.2)
    mix, picks = mr.Mix({task: 1, chosen: 1}), [mr.Shuffled(), mr.Shuffled()]
    draws = [
        lambda: task.sample(64, pick=mr.Prioritized()),
        lambda: task.sample(20, pick=picks[0]),
        lambda: task.sample(64, view=mr.Sequence(10, stride=1000)),
        lambda: chosen.sample(64),
        lambda: train.read(),
        lambda: mix.sample(20, pick=picks[1]),
        lambda: reader.sample(64),
        lambda: reader.sample_tasks(2, 32),
    ]
    assert all(draw()["obs"].max() >= ABANDONED for draw in draws)
    rewind_elsewhere(path)
    for draw in draws:
        assert assert_not_abandoned(draw()).max() >= 100
    assert task.stats("rewards")["max"] == 149


def test_a_pass_from_the_abandoned_future_gives_each_step_once(task, path):
    pick = mr.Shuffled()
    before = task.sample(50, pick=pick)["ids"]
    rewind_elsewhere(path)
    before = before[before < 150]
    rest = assert_not_abandoned(task.sample(150 - len(before), pick=pick))
    assert sorted([*before, *rest]) == sorted(task.sample(150, pick=pick)["ids"]) == list(range(150))


def test_rare_windows_are_looked_for_again(buffer, path):
    task = buffer.task("a")
    task.extend(obs=np.zeros(3000), terminals=np.ones(3000, bool))
    buffer.checkpoint()

    def add_a_long_episode(task, at):
        task.extend(obs=np.zeros(20), terminals=(np.arange(20) < at) | (np.arange(20) >= at + 4))

    add_a_long_episode(task, 2)
    assert set(task.sample(64, view=mr.Sequence(5))["ids"][:, 0]) == {3002}
    rewind_elsewhere(path, lambda task: add_a_long_episode(task, 9))
    assert set(task.sample(64, view=mr.Sequence(5))["ids"][:, 0]) == {3009}


def test_ids_select_the_steps_that_had_them(task, buffer, path):
    steps, episodes = task.select([5, 99, 100, 120, 199]), task.select(episodes=[5, 125])
    pickled = pickle.dumps((steps, episodes))
    rewind_elsewhere(path)
    for each, of_episodes in ((steps, episodes), pickle.loads(pickled)):
        assert each.read()["ids"].tolist() == [5, 99]
        assert each.select([5, 100]).read()["ids"].tolist() == [5]
        assert of_episodes.read()["ids"].tolist() == list(range(10))
    later = task.select([5, 120])
    assert len(later) == 2
    buffer.rewind(buffer.checkpoints()[-1])  # This is the undo.
    assert (len(steps), len(episodes), later.read()["ids"].tolist()) == (5, 20, [5])


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["r", "r+"])
def test_no_batch_mixes_two_timelines(buffer, path, mode):
    tasks = [buffer.task(name) for name in "ab"]
    saved = []
    for number in range(2):
        for task in tasks:
            task.clear()
            task.extend(obs=np.full(50, number))
        saved.append(buffer.checkpoint())
        if not number:  # The tasks have other ids in the second checkpoint.
            buffer.drop("a"), buffer.drop("b")
            tasks = [buffer.task(name) for name in "ba"]

    def go_to_and_fro():
        with mr.open(path) as other:
            for turn in range(25):
                other.rewind(saved[turn % 2].id)

    with mr.open(path, mode) as reader, reader.batches(16) as batches:
        mix, rewinder = mr.Mix({reader[name]: 1 for name in "ab"}), start(go_to_and_fro)
        while rewinder.is_alive():
            drawn = reader.sample(16), reader.sample_tasks(["a", "b"], 8), mix.sample(16), next(batches)
            assert [len(np.unique(batch["obs"])) for batch in drawn] == [1] * 4
    finish(rewinder)


def test_a_wait_counts_the_steps_after_the_rewind(task, path):
    is_waiting = FORK.Event()

    def wait():
        is_waiting.set()
        task.wait(210)
        assert_holds(task, 0, 210)

    waiter = start(wait)
    is_waiting.wait()
    rewind_elsewhere(path, lambda task: add_episodes(task, 100, 210))
    finish(waiter)


def test_watching_shows_no_rate_across_a_rewind(reader, path):
    polls = _poll_tasks(reader, 0)
    assert [next(polls)[0]["steps_per_second"] for _ in range(2)] == [None, 0]
    rewind_elsewhere(path)
    shown = [next(polls)[0] for _ in range(2)]
    assert [(each["stop"], each["steps_per_second"]) for each in shown] == [(150, None), (150, 0)]


# Calls of many reads or writes


@pytest.fixture
def after_first_block(monkeypatch):
    """Call a function once a copy has stored its first block, which has 25 steps."""
    store = copier.StepCopier.store
    monkeypatch.setattr(source, "_block_rows", lambda log: 25)

    def arrange(function):
        call = once(function)
        monkeypatch.setattr(copier.StepCopier, "store", lambda *arguments: (store(*arguments), call())[0])

    return arrange


@pytest.mark.parametrize("only_new", [False, True])
def test_a_copy_stops_when_its_source_is_rewound(reader, path, tmp_path, after_first_block, only_new):
    with mr.open(tmp_path / "other") as other:
        copy = other.task("a")
        after_first_block(lambda: rewind_elsewhere(path))
        with pytest.raises(errors.RewoundError, match=r"replay\.zarr was rewound .* during the copy"):
            copy.extend_from(reader["a"], only_new=only_new)
        assert_holds(copy, 0, 25)
        assert copy.extend_from(reader["a"], only_new=True) == 125
        assert_holds(copy, 0, 150)
        assert copy.episodes()["lengths"].tolist() == [10] * 15


@pytest.mark.parametrize("has_labels", [False, True])
def test_a_copy_stops_when_its_destination_is_rewound(task, path, tmp_path, after_first_block, has_labels):
    with mr.open(tmp_path / "other") as other:
        add_episodes(origin := other.task("a"), 500, 600)
        if has_labels:
            origin.label(np.arange(100), good=True)
        after_first_block(lambda: rewind_elsewhere(path))
        with pytest.raises(errors.RewoundError, match=r"replay\.zarr was rewound"):
            task.extend_from(origin)
    assert_holds(task, 0, 150)
    assert "good" not in task.episodes()


@pytest.mark.slow
@pytest.mark.parametrize("dest", ["out.npz", "out.zarr", "memory://out.zarr"])
@pytest.mark.parametrize("stop", [150, 200])
def test_an_export_stops_and_leaves_nothing(task, path, tmp_path, dest, stop):
    dest = dest.replace("//", f"/{tmp_path}/") if "://" in dest else tmp_path / dest
    rewind = once(lambda: rewind_elsewhere(path, lambda task: add_episodes(task, 100, stop)))
    with pytest.raises(errors.RewoundError, match="during the export"):
        export_data(path, dest, progress=rewind)
    assert [each.name for each in tmp_path.iterdir()] == [path.name]
    assert export_data(path, dest).steps == stop


@pytest.mark.slow
def test_a_report_stops_and_writes_no_page(task, path, tmp_path):
    with pytest.raises(errors.RewoundError, match="during the report"):
        write_report(task, tmp_path / "page.html", progress=once(lambda: rewind_elsewhere(path)))
    assert not (tmp_path / "page.html").exists()


@pytest.mark.slow
def test_an_import_does_not_count_on_a_source_that_was_rewound_away(path, tmp_path):
    files = [tmp_path / f"{number}.npz" for number in range(3)]
    for number, file in enumerate(files):
        np.savez(file, obs=np.full((4, 2), number), actions=np.arange(4), terminals=np.arange(4) == 3)
    import_data(files[0], path, task="a")
    with mr.open(path) as buffer:
        buffer.checkpoint()
    import_data(files[1], path, append=True)
    with pytest.raises(errors.RewoundError, match="during the import"):
        import_data(files, path, append=True, progress=once(lambda: rewind_elsewhere(path, lambda _: None)))
    assert import_data(files, path, append=True).steps == 8
    with mr.open(path) as buffer:
        assert buffer["a"].read()["obs"][::4, 0].tolist() == [0, 1, 2]
