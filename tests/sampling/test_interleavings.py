"""Wherever a writer or another thread comes in, a call answers for the steps before that, or for those after.

Real threads and processes hit most of these places once in thousands of runs. Here a tracer stops the call
before each of its lines in turn, and lets the other party act.
"""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import mmreplay as mr
from mmreplay import errors
from mmreplay._api.selection import handle_of, step_set_of
from mmreplay._engine.live.log import TaskLog
from mmreplay._engine.live.selector import SelectedSteps, Selector
from tests.tracing import Tracer

LENGTH = 100  # So few steps begin an episode that a pick falls back on its shortlist.
TRACED = [
    *("_api/handles", "_api/selection", "_engine/query/boundaries", "_engine/query/statistics"),
    *(f"_engine/live/{name}" for name in ("selector", "episodes", "log", "metadata_reader")),
    *(f"_sampling/{name}" for name in ("batches", "request", "task_group", "slots", "reading")),
    *(f"_sampling/picks/{name}" for name in ("pick", "independent", "prioritized")),
]
TRACER = Tracer(TRACED)


def is_oldest(episodes):
    return episodes["first_ids"] == episodes["first_ids"].min(initial=2**62)


def is_newest(episodes):
    return episodes["first_ids"] == episodes["first_ids"].max(initial=0)


def is_odd(ids):
    return ids // LENGTH % 2 == 1


# For each: the task's capacity, how the source is made, and its steps among the stored ones.
SOURCES = {
    "task": (190, lambda task: task, lambda ids: ids),
    "discards": (390, lambda task: task, lambda ids: ids[is_odd(ids)]),
    "labelled": (
        390,
        lambda task: task.select(episodes={"odd": True}),
        lambda ids: ids[90:][is_odd(ids[90:])],
    ),
    "oldest": (390, lambda task: task.select(episodes=is_oldest), lambda ids: ids[90:190]),
    "newest": (390, lambda task: task.select(episodes=is_newest), lambda ids: ids[-LENGTH:]),
    "steps": (390, lambda task: task.select(lambda s: s["id"] % 300 < 100), lambda ids: ids[ids % 300 < 100]),
}


def firsts(ids):
    return ids[ids % LENGTH == 0]


def extremes_of(source):
    found = source.stats("id", quantiles=(0, 1))
    assert found["quantiles"].tolist() == [found["min"], found["max"]]
    return found["quantiles"]


def drawn(**options):
    return lambda source: source.sample(4, **options)["ids"].reshape(4, -1)[:, 0]


def is_drawn(found, before, after):
    return np.isin(found, [*before, *after]).all()


def is_either(part=lambda ids: ids):
    return lambda found, *moments: any(np.array_equal(found, part(ids)) for ids in moments)


def ends(ids):
    return ids[[0, -1]]


# For each: the call, and whether its result is right for the source's steps before and after.
CALLS = {
    "len": (len, is_either(len)),
    "sample": (drawn(), is_drawn),
    "episode": (drawn(view=mr.Episode()), is_drawn),
    "prioritized": (drawn(view=mr.Episode(), pick=mr.Prioritized()), is_drawn),
    "shuffled": (lambda source: drawn(view=mr.Episode(), pick=mr.Shuffled())(source), is_drawn),
    "read": (lambda source: source.read()["ids"], is_either()),
    "windows": (lambda source: source.read(view=mr.Episode())["ids"][:, 0], is_either(firsts)),
    "episodes": (lambda source: source.episodes()["first_ids"], is_either(firsts)),
    "priorities": (lambda source: len(source.priorities()), is_either(len)),
    "positions": (lambda source: source[[0, -1]]["ids"], is_either(ends)),
    "stats": (extremes_of, is_either(ends)),
}


def everywhere(prepare, call, act):
    """Yield the call's result for each line that `act` can come before."""
    for place in itertools.count():
        prepare()
        result, has_acted = TRACER.interrupted(call, place, lambda _: act())
        yield result
        if not has_acted:
            return


def is_catching_up(frame):
    """Return whether it may hold the lock that another thread would wait for."""
    return frame is not None and (
        frame.f_code in (Selector.members.__code__, SelectedSteps.settled.__code__)
        or is_catching_up(frame.f_back)
    )


def check(path, buffer, source_name, call_name, intrusion):
    (capacity, make, among), (call, is_right) = SOURCES[source_name], CALLS[call_name]
    with mr.open(path) as other, ThreadPoolExecutor(1) as pool:
        writer = other.task("a", capacity=capacity)

        def write(episodes):
            ids = writer.stop + np.arange(episodes * LENGTH)
            writer.extend(id=ids, terminals=ids % LENGTH == LENGTH - 1)
            begun = firsts(ids[ids >= writer.start])
            writer.label(begun, odd=is_odd(begun))
            if source_name == "discards":
                writer.discard(begun[~is_odd(begun)])

        def act(frame):
            for _ in range(4 if intrusion == "turnover" else 1):
                write(1)
            if intrusion == "turnover":
                other.flush()  # That drops the labels of evicted episodes.
            if intrusion == "thread" and not is_catching_up(frame):
                pool.submit(len, source).result()

        def wanted():
            return among(np.arange(writer.start, writer.stop))

        for _ in range(4):
            write(1)
        writer.prioritize()
        source = make(buffer["a"])
        for place in itertools.count():
            for _ in range(place % 2 + 2):  # So there is always an odd episode to catch up with.
                write(1)
            before = wanted()
            found, has_acted = TRACER.interrupted(lambda: call(source), place, act)
            assert is_right(found, before, wanted()), place
            assert len(source) == len(wanted()), place
            if not has_acted:
                assert place > 0
                return


@pytest.mark.parametrize(
    ("source", "call", "intrusion"),
    [
        ("labelled", "len", "turnover"),
        ("discards", "priorities", "turnover"),
        ("oldest", "episode", "eviction"),
        ("newest", "episode", "thread"),
        ("newest", "episodes", "thread"),
        ("steps", "stats", "thread"),
    ],
)
@pytest.mark.slow
def test_a_call_is_right_whoever_comes_in_at_any_line(path, buffer, source, call, intrusion):
    check(path, buffer, source, call, intrusion)


@pytest.mark.slow
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("source", SOURCES)
def test_so_is_every_call_on_every_source(path, buffer, source, call):
    """Each call and each source meets every intrusion. All triples would take four minutes."""
    turn = [*SOURCES].index(source) + [*CALLS].index(call)
    check(path, buffer, source, call, ["eviction", "turnover", "thread"][turn % 3])


@pytest.mark.slow
@pytest.mark.parametrize("source", ["discards", "labelled"])
def test_so_it_is_when_the_evicted_chunks_are_deleted(tiny_chunks, path, buffer, source):
    check(path, buffer, source, "episode", "turnover")


@pytest.mark.parametrize("has_discards", [False, True])
def test_a_rare_window_that_is_replaced_during_the_call_is_not_taken_for_none(buffer, has_discards):
    task, view = buffer.task("a", capacity=1000), mr.Sequence(5)
    buffer.task("b").extend(terminals=np.ones(3, bool))

    def write():
        """Add one long episode, which evicts the other."""
        ids = task.extend(terminals=np.arange(10) >= 4)
        if has_discards:
            task.discard(ids[-1])

    def prepare():
        write()
        task.extend(terminals=np.ones(990, bool))

    for source in (task, buffer):
        batches = everywhere(prepare, partial(source.sample, 1, view=view), write)
        assert {batch["terminals"].tolist() == [[False] * 4 + [True]] for batch in batches} == {True}

    def outrun(frame):
        """Replace the window before the draw's scan, and before the one that is to confirm it."""
        if frame.f_code is TaskLog.window_ends.__code__ and len(scans) < 2:
            scans.append(prepare())

    scans = []
    while not scans:  # A draw often finds the window without a scan.
        prepare()
        assert TRACER.traced(partial(task.sample, 1, view=view), outrun)["ids"][0, 0] == task.start
    assert len(scans) == 2


def test_an_episode_that_is_discarded_once_the_next_is_stored_leaves_no_gap(buffer):
    task, view = buffer.task("a"), mr.Sequence(5)
    buffer.task("b").add(terminals=True)
    task.extend(terminals=np.arange(5) == 4)

    def replace():
        task.discard(task.extend(terminals=np.arange(5) == 4)[0] - 5)

    assert set(everywhere(replace, partial(len, task), replace)) <= {5, 10}
    for call in (task.read, partial(task.sample, 1, view=view), partial(buffer.sample, 1, view=view)):
        assert {batch["ids"].size for batch in everywhere(replace, call, replace)} <= {5, 10}


def test_a_discarded_step_is_not_drawn_though_its_discard_goes_during_the_call(buffer):
    task = buffer.task("a", capacity=200)
    buffer.task("b").add(is_bad=False, terminals=True)

    def write(is_bad):
        return task.extend(is_bad=np.full(100, is_bad), terminals=np.ones(100, bool))

    def turn_over():
        for _ in range(4):
            write(False)
        buffer.flush()

    for source in (task, buffer):
        batches = everywhere(lambda: task.discard(write(True)), partial(source.sample, 50), turn_over)
        assert not any(batch["is_bad"].any() for batch in batches)


@pytest.mark.parametrize("lack", ["window", "selected window", "member", "priority", "undiscarded step"])
def test_evictions_during_every_attempt_do_not_hide_that_there_is_nothing_to_draw(buffer, lack):
    task, count = buffer.task("a", capacity=20_000), 20_000
    task.extend(is_old=np.ones(count, bool), terminals=np.full(count, ends := lack != "undiscarded step"))
    task.prioritize()
    task.update_priorities(np.arange(count), np.zeros(count))
    old = task.select({"is_old": True})
    if not ends:
        task.discard(0)
    sample = {
        "window": partial(task.sample, view=mr.Sequence(3)),
        "selected window": partial(old.sample, view=mr.Sequence(3)),
        "member": task.select(episodes={"odd": True}).sample,
        "priority": partial(old.sample, pick=mr.Prioritized()),
        "undiscarded step": buffer.sample,
    }[lack]

    def act(frame):
        task.add(is_old=False, terminals=ends)
        if not is_catching_up(frame):
            len(old)  # As another thread would.

    with pytest.raises(errors.EmptyError):
        TRACER.traced(partial(sample, 1), act)
    assert 0 < task.start < 2000  # That is the lines of one attempt.


def test_a_writer_that_labels_without_a_pause_does_not_starve_a_call(buffer):
    (task := buffer.task("a")).extend(terminals=np.ones(10, bool))
    task.label(np.arange(10), odd=np.arange(10) % 2 == 1)
    odd = task.select(episodes={"odd": True})
    assert TRACER.traced(partial(len, odd), lambda _: task.label(0, version=time.monotonic_ns())) == 5


def test_priorities_that_are_evicted_twice_in_a_call_are_not_taken_for_zeros(buffer):
    (task := buffer.task("a", capacity=50)).extend(x=np.arange(50))
    task.prioritize()

    def turn_over(frame):
        if frame.f_code.co_name in ("by_priority", "every") and task.stop < 5000:
            task.extend(x=np.arange(50))

    batch = TRACER.traced(partial(task.sample, 1, pick=mr.Prioritized()), turn_over)
    assert batch["ids"][0] >= task.start


def test_an_interrupt_in_a_catch_up_that_changes_nothing_leaves_the_selection_usable(buffer):
    (task := buffer.task("a")).extend(terminals=np.ones(10, bool))
    ended = task.select(episodes=True)
    members = handle_of(ended).run_read(step_set_of(ended))

    def interrupt(_):
        if members.is_half_updated:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        TRACER.traced(partial(members.catch_up, members.log()), interrupt)
    with pytest.raises(errors.EmptyError):
        ended.sample(1, view=mr.Sequence(2))
