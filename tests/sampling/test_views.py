import itertools
import pickle
import signal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mmreplay as mr
from mmreplay import errors
from mmreplay._sampling.picks import independent
from tests.helpers import FORK, assert_frequencies, assert_same, die, finish, start
from tests.model import Model
from tests.sampling.expected import assert_rows_among, check_view, keys, rows_of, shares_priorities, views

FIELDS = {
    "obs": {"arm": {"q": mr.Field(2, "int32")}},
    "rewards": mr.Field((), "float32"),
    "next_obs": {"arm": {"q": mr.Field(2, "int32")}},
    "terminals": mr.Field((), "bool"),
    "truncations": mr.Field((), "bool"),
}

events = st.sampled_from(
    ["step"] * 8 + ["round"] * 4 + ["burst"] * 2 + ["terminals", "truncations", "end", "close"]
)


def play(task, model, script):
    """Three writers, in rounds (a constant stride), in bursts and in any order."""
    writers = [(task.writer(), model.stream()) for _ in range(3)]

    def add(number, ending=None):
        n = model.stop
        step = {
            "obs": {"arm": {"q": [n, number]}},
            "rewards": float(n % 5),
            "next_obs": {"arm": {"q": [n, -1]}},
        }
        step |= {flag: ending == flag for flag in ("terminals", "truncations")}
        assert writers[number][0].add(step) == model.add(writers[number][1], step)

    for event, number in script:
        writer, stream = writers[number]
        if event == "end":
            writer.end_episode()
            model.end_episode(stream)
        elif event == "close":
            writer.close()
            stream.alive = False
            writers[number] = (task.writer(), model.stream())
        else:
            for each in {"round": [0, 1, 2], "burst": [number] * 7}.get(event, [number]):
                add(each, event)
    return writers


@pytest.mark.parametrize("impatient", [False, True])
def test_each_view_equals_the_model_under_each_pick(path, tiny_chunks, monkeypatch, impatient):
    if impatient:
        # Straight on to the shortlists, which small tasks would never need.
        monkeypatch.setattr(independent, "PATIENCE", 1)
        monkeypatch.setattr(independent, "RAREST", 1)
    names = map(str, itertools.count())
    scripts = st.lists(st.tuples(events, st.integers(0, 2)), min_size=3, max_size=25)

    @settings(max_examples=60)
    @given(st.none() | st.integers(1, 60), scripts, scripts, st.lists(views, min_size=3, max_size=5))
    def check(capacity, first_script, second_script, some_views):
        task = buffer.task(next(names), capacity=capacity, fields=FIELDS, jumps="allow")
        task.prioritize()
        model = Model(capacity)
        writers = []
        for script in (first_script, second_script):
            writers += play(task, model, script)
            for view in some_views:
                everything = check_view(task, model, view, lambda ids: rows_of(model, FIELDS, ids))
                firsts = {key: next(id for id in key if id) - 1 for key in keys(everything)}
                for pick, oldest in ((None, 0), (mr.Prioritized(), 0), (mr.Recent(6), model.stop - 6)):
                    if pick == mr.Prioritized() and shares_priorities(view):
                        continue
                    if wanted := {key for key, id in firsts.items() if id >= oldest}:
                        batch = buffer.sample(20 * len(wanted), mix={task.name: 1}, view=view, pick=pick)
                        assert set(keys(batch)) == wanted
                        assert_rows_among(batch, everything)
        buffer.drop(task.name)

    with mr.open(path, seed=0, sync_every=None) as buffer:
        check()


def episodes_of(task, *lengths, flag="terminals"):
    for length in lengths:
        task.extend(
            {"rewards": np.ones(length), "terminals": np.zeros(length), flag: np.arange(length) == length - 1}
        )


def test_no_window_joins_the_runs_before_and_after_a_reopening(path):
    with mr.open(path) as buffer:
        buffer.task("a").extend(rewards=np.ones(3), terminals=np.zeros(3))
    with mr.open(path) as buffer:
        episodes_of(buffer["a"], 7)
        assert buffer["a"].read(view=mr.Sequence(4, cross_episodes=True))["ids"][:, 0].tolist() == [
            3,
            4,
            5,
            6,
        ]
        assert buffer["a"].read(1, view=mr.NStep(3, 1))["rewards"] == 2


def test_windows_are_equally_likely_after_eviction(buffer):
    task = buffer.task("a", capacity=10)
    episodes_of(task, 7, 7)
    assert_frequencies(task.sample(8000, view=mr.Sequence(4))["ids"][:, 0], dict.fromkeys([7, 8, 9, 10], 1))


def test_overhanging_windows_are_as_likely_as_the_others(buffer):
    task = buffer.task("a")
    episodes_of(task, 4, 1)
    ids = task.sample(20_000, view=mr.Sequence(3, pad=(2, 1)))["ids"]
    windows = [[-1, -1, 0], [-1, 0, 1], [0, 1, 2], [1, 2, 3], [2, 3, -1], [-1, -1, 4], [-1, 4, -1]]
    assert_frequencies(ids @ [100, 10, 1], dict.fromkeys((np.array(windows) @ [100, 10, 1]).tolist(), 1))


@pytest.mark.parametrize("pick", [None, mr.Prioritized(), mr.Shuffled(), mr.Recent(50)], ids=str)
@pytest.mark.parametrize("close", ["end_episode", "close"])
def test_a_padded_window_is_not_drawn_while_it_is_being_written(buffer, pick, close):
    task, view = buffer.task("a"), mr.Sequence(80, stride=40, pad=True)
    task.prioritize()
    writer = task.writer()
    writer.extend(rewards=np.ones(79), terminals=np.zeros(79))
    with pytest.raises(errors.EmptyError, match="no episode with 80 stored steps from a multiple of 40, and"):
        task.sample(1, view=view, pick=pick)
    writer.extend(rewards=np.ones(22), terminals=np.arange(22) == 20)
    assert set(task.sample(200, view=view, pick=pick)["ids"][:, 0]) <= {0, 40, 80}
    assert task.read(view=view)["mask"].sum(axis=1).tolist() == [80, 60, 20]
    assert task.read(100, view=view)["mask"].sum() == 1
    getattr(writer, close)()
    assert 100 in task.sample(200, view=view, pick=pick)["ids"][:, 0]


def test_windows_that_would_share_a_priority_are_refused(buffer):
    task = buffer.task("a")
    task.prioritize(alpha=1)
    episodes_of(task, 12)
    for draw in (task.sample, task.batches, buffer.sample, mr.Mix({task: 1}).sample):
        with pytest.raises(errors.ArgumentError, match=r"Prioritized cannot draw .* 2 windows .*\(3, 7\)"):
            draw(8, view=mr.Sequence(12, stride=4, pad=(4, 7)), pick=mr.Prioritized())
    view = mr.Sequence(12, stride=4, pad=(3, 7))
    task.update_priorities(task.read(view=view)["ids"], [1, 3])
    assert_frequencies(task.sample(4000, view=view, pick=mr.Prioritized())["ids"][:, 0], {0: 1, 4: 3})


@pytest.mark.parametrize(
    ("view", "id", "reason"),
    [
        (mr.NStep(3, 1), 5, "its episode is still being written, and has 2 of the window's 3 steps"),
        (mr.Sequence(3), 2, "its episode has 2 of the 3 steps that the window needs"),
        (mr.Sequence(6, cross_episodes=True), 2, "its stream has 5 of the 6 steps"),
        (mr.Sequence(2, stride=2, pad=True), 5, "its position in its episode, 1, is not a multiple of 2"),
        (mr.Future(0.5), 3, "its episode has 1 of the 2 steps"),
        (mr.Episode(), 1, "it is at position 1 of its episode"),
        (mr.Episode(), 4, "its episode has not ended"),
    ],
    ids=str,
)
def test_read_says_why_a_step_cannot_start_a_window(buffer, view, id, reason):
    task = buffer.task("a")
    task.extend(rewards=np.ones(7), terminals=np.arange(7) == 3)
    with pytest.raises(errors.IdError, match=f"step {id} of task 'a' cannot start .*: {reason}"):
        task.read([0, id], view=view)


def test_episodes_are_equally_likely_whatever_their_length(buffer):
    task = buffer.task("a")
    episodes_of(task, 1, 500, 20)
    assert_frequencies(task.sample(3000, view=mr.Episode(2))["ids"][:, 0], {0: 1, 1: 1, 501: 1})


@pytest.mark.parametrize(("flag", "discount"), [("truncations", 0.25), ("terminals", 0)])
def test_n_step_at_an_episodes_end(buffer, flag, discount):
    task = buffer.task("a")
    episodes_of(task, 2, 5, flag=flag)
    batch = task.read([0], view=mr.NStep(3, gamma=0.5))
    assert (batch["rewards"].tolist(), batch["discounts"].tolist(), batch[flag].tolist()) == (
        [1.5],
        [discount],
        [1],
    )


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "i8", "u2"])
@pytest.mark.parametrize("shape", [(), (1,), (2, 3)])
def test_n_step_sums_rewards_of_any_kind_and_discounts_broadcast(buffer, dtype, shape):
    task = buffer.task("a", fields={"rewards": mr.Field(shape, dtype), "x": mr.Field((), int)})
    sign = 1 if dtype == "u2" else -1
    task.extend(rewards=[np.full(shape, sign * 3), np.full(shape, 100)], x=[0, 0])
    task.prioritize()
    batch = task.sample(5, view=mr.NStep(2, 0.5), pick=mr.Prioritized())
    assert_same(batch["rewards"], np.full((5, *shape), sign * 3 + 50, "f8" if dtype == "f8" else "f4"))
    assert batch["discounts"].shape == batch["weights"].shape == (5, *[1] * len(shape))
    assert list(task.sample(1, view=mr.NStep(2, 0.5), fields="x")) == ["discounts", "ids", "x"]


def test_n_step_sums_each_part_of_nested_rewards(buffer):
    task = buffer.task("a")
    task.extend(rewards={"task": [1, 2], "bonus": [10, 20]})
    assert task.read(0, view=mr.NStep(2, 1))["rewards"] == {"task": 3, "bonus": 30}


def test_a_window_is_held_back_until_its_writer_dies(buffer, path):
    task = buffer.task("a")
    written = FORK.Event()

    def main():
        task.extend(rewards=[1, 1])
        written.set()
        signal.pause()
        die()

    writer = start(main)
    written.wait()
    with mr.open(path, "r") as reader:
        with pytest.raises(errors.EmptyError, match="no step whose 3-step window is complete yet"):
            reader["a"].sample(1, view=mr.NStep(3, 0.5))
        writer.kill()
        finish(writer, -signal.SIGKILL)
        assert reader["a"].read(view=mr.NStep(3, 0.5))["discounts"].tolist() == [0.25, 0.5]


def test_the_history_of_an_episodes_first_step_is_all_padding(buffer):
    task = buffer.task("a")
    episodes_of(task, 3, 3)
    history = task.read([3, 4], view=mr.History(2))["history"]
    assert history["mask"].tolist() == [[False, False], [False, True]]
    assert history["rewards"].tolist() == [[0, 0], [0, 1]]


@pytest.mark.parametrize("pick", [None, mr.Recent(2_500_000), mr.Shuffled(), mr.Prioritized()])
def test_one_long_episode_among_a_million_short_ones(buffer, pick):
    task = buffer.task("a")
    task.prioritize()
    short = np.arange(1_500_000) % 3 == 2
    task.extend(terminals=np.concatenate([short, np.arange(70) == 69, short]))
    firsts = np.concatenate(
        [task.sample(14, view=mr.Sequence(64), pick=pick)["ids"][:, 0] for _ in range(50)]
    )
    assert_frequencies(firsts, dict.fromkeys(range(1_500_000, 1_500_007), 1))
    with pytest.raises(errors.EmptyError, match="task 'a' has no episode with 71 stored steps"):
        task.sample(1, view=mr.Sequence(71), pick=pick)


@pytest.mark.parametrize("view", [mr.Episode(), mr.Sequence(300), mr.Sequence(5, stride=100)])
def test_draws_depend_on_the_random_state_and_not_on_earlier_calls(buffer, path, view):
    task = buffer.task("a", capacity=20_000)
    for _ in range(6):
        episodes_of(task, *[290, 301] * 10)
        task.sample(4, view=view)
    with mr.open(path, "r") as fresh:
        fresh.rng_state = buffer.rng_state
        assert_same(fresh["a"].sample(30, view=view), task.sample(30, view=view))


@pytest.mark.parametrize("view", [mr.NStep(2, 1), mr.History(2), mr.Sequence(2, pad=True), mr.Episode(3)])
def test_views_pickle_fill_out_and_take_any_shape_of_ids(buffer, view):
    task = buffer.task("a")
    episodes_of(task, 3, 3, 2)
    assert pickle.loads(pickle.dumps(view)) == view
    out = task.sample(6, view=view)
    rewards = out["rewards"]
    assert task.sample(6, view=view, out=out)["rewards"] is rewards
    assert_same(out, task.read(out["ids"].reshape(6, -1)[:, 0], view=view))
    assert task.read([[0, 3]], view=view)["rewards"].shape == (1, 2, *rewards.shape[1:])
    assert task.sample(0, view=view)["rewards"].shape == (0, *rewards.shape[1:])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda task: mr.NStep(0, 0.9), "n must be at least 1"),
        (lambda task: mr.NStep(3, 1.1), "gamma must be from 0 to 1"),
        (lambda task: mr.History(-1), "k must be"),
        (lambda task: mr.Episode(0), "max_length must be"),
        (lambda task: mr.Recent(0), "k must be"),
        (lambda task: mr.Prioritized(-1), "beta must be"),
        (lambda task: mr.Sequence(4, pad=2), "pad must be"),
        (lambda task: mr.Sequence(4, pad=(4, 0)), "must be at most 3"),
        (lambda task: mr.Sequence(4, pad=(1, 1), cross_episodes=True), "cross_episodes has none"),
        (lambda task: task.sample(1, view=mr.Recent(1)), "view must be"),
        (lambda task: task.sample(1, view=[mr.NStep(1, 1), mr.History(1)]), "view must be one view"),
        (lambda task: task.sample(1, pick=mr.Shuffled), "pick must be"),
        (lambda task: task.sample(1, pick=mr.Prioritized()), r"call task.prioritize\(\)"),
        (lambda task: task.sample(1, view=mr.NStep(1, 1)), "no real-valued field 'rewards'"),
        (lambda task: task.sample(1, view=mr.Sequence(2, pad=True)), "adds 'mask'"),
        (lambda task: task.read([2], view=mr.Sequence(2)), "step 2 of task 'a' cannot start Sequence"),
    ],
)
def test_what_has_no_meaning_is_refused_with_the_reason(buffer, call, message):
    task = buffer.task("a")
    task.extend(mask=[1, 1, 1], x=[1, 2, 3])
    with pytest.raises(mr.Error, match=message):
        call(task)
    assert task.sample(1, view=mr.Sequence(2, pad=True), fields="x")["mask"].dtype == bool


def test_windows_stay_whole_while_writers_turn_the_task_over(path):
    def write(who):
        rng = np.random.default_rng(who)
        writer = mr.open(path, sync_every=0.01)["a"].writer(2)
        for count in itertools.count():
            writer.add(
                who=[2 * who, 2 * who + 1], count=[count] * 2, rewards=[1, 1], terminals=rng.random(2) < 0.05
            )

    with mr.open(path) as buffer:
        task = buffer.task("a", capacity=5000)
        task.prioritize()
        writers = [start(write, who) for who in range(2)]
        try:
            task.wait(5000)
            some_views = [mr.Sequence(8), mr.Sequence(35), mr.Episode(), mr.Sequence(8, pad=(0, 3))]
            combinations = [
                *itertools.product(some_views, [None, mr.Shuffled(), mr.Prioritized(), mr.Recent(3000)]),
                *itertools.product([mr.Sequence(8, pad=(3, 3))], [None, mr.Shuffled(), mr.Recent(3000)]),
            ]
            for view, pick in itertools.cycle(combinations):
                batch = task.sample(16, view=view, pick=pick)
                real = (batch["ids"][:, 1:] >= 0) & (batch["ids"][:, :-1] >= 0)
                assert (np.diff(batch["count"])[real] == 1).all() and not np.diff(batch["who"])[real].any()
                assert not batch["terminals"][:, :-1][real].any()
                steps = task.sample(16, view=mr.NStep(4, 1), pick=pick)
                assert (steps["terminals"] | (steps["rewards"] == 4)).all()
                if task.stop > 200_000:
                    break
        finally:
            for writer in writers:
                writer.kill()
                writer.join()
    assert [writer.exitcode for writer in writers] == [-signal.SIGKILL] * 2


def test_a_tiny_task_under_a_fast_writer_still_gives_large_batches(buffer):
    def write():
        while True:
            task.extend(rewards=np.ones(10), terminals=np.arange(10) == 9)

    task = buffer.task("a", capacity=50)
    task.prioritize()
    writer = start(write)
    try:
        task.wait(50)
        for view in (None, mr.NStep(3, 1), mr.History(3), mr.Sequence(3), mr.Episode()):
            for pick in (None, mr.Shuffled(), mr.Prioritized()):
                for _ in range(5):
                    assert task.sample(2000, view=view, pick=pick)["rewards"].min() >= 1
    finally:
        writer.kill()
        writer.join()
    assert writer.exitcode == -signal.SIGKILL
