"""A call that another process keeps getting in the way of still ends."""

import numpy as np
import pytest

import mmreplay as mr
from mmreplay import errors
from mmreplay._engine.live.log import TaskLog
from mmreplay._engine.live.selector import Selector
from mmreplay._util import retries
from mmreplay._util.retries import StaleRead
from mmreplay.formats import export_data
from tests.helpers import assert_numbered, numbered, numbered_fields

CAPACITY = 60


def episodes_of_ten(first, last):
    return numbered(first, last) | {"terminals": np.arange(first, last) % 10 == 9}


@pytest.fixture(params=[{}, {"dedupe": True, "codec": "zstd"}], ids=["plain", "packed"])
def outrun(request, buffer, path, tiny_chunks, monkeypatch):
    """A task that turns over wholly, with its files deleted, each time that a call has read its window."""
    fields = numbered_fields(**request.param) | {"terminals": mr.Field((), "bool")}
    (task := buffer.task("a", capacity=CAPACITY, fields=fields)).extend(episodes_of_ten(0, CAPACITY))

    def turning_over(real):
        def call(log, *arguments, **options):
            if log.appender is None and not busy:
                busy.append(True)
                task.extend(episodes_of_ten(task.stop, task.stop + 2 * CAPACITY))
                buffer.flush()
                reader["a"]._handle.log().release()
                busy.clear()
            return real(log, *arguments, **options)

        return call

    busy = []
    with mr.open(path, "r") as reader:
        for name in ("read", "link_rows"):
            monkeypatch.setattr(TaskLog, name, turning_over(getattr(TaskLog, name)))
        monkeypatch.setattr(TaskLog, "links", property(turning_over(vars(TaskLog)["links"].__get__)), False)
        yield reader["a"]


@pytest.mark.parametrize(
    ("view", "count"), [(None, 60), (mr.History(2), 60), (mr.Sequence(3), 48), (mr.Episode(), 6)], ids=repr
)
def test_reading_everything_gives_one_whole_window(outrun, view, count):
    batch = outrun.read(view=view)
    assert_numbered(batch)
    assert (len(batch["ids"]), len(np.unique(batch["ids"]))) == (count, CAPACITY)
    if "history" in batch:
        assert batch["history"]["mask"].sum() == 6 * 17


def test_so_do_episodes_and_statistics(outrun):
    episodes = outrun.episodes()
    assert episodes["returns"].tolist() == (10 * episodes["first_ids"] + 45).tolist()
    assert episodes["lengths"].tolist() == [10] * 6
    stats = outrun.stats("obs")
    assert (stats["max"] - stats["min"]).tolist() == [CAPACITY - 1] * 3


def exported_steps(source, folder):
    export_data(source, folder / "out.npz")
    with np.load(folder / "out.npz") as file:
        return len(file["actions"])


@pytest.mark.parametrize(
    "count",
    [
        lambda source, _: len(source),
        lambda source, _: len(source.read()["ids"]),
        lambda source, _: len(source[:]["ids"]),
        lambda source, _: len(np.unique(source.sample(5000)["ids"])),
        lambda source, _: len(np.unique(source.sample(500, view=mr.Episode())["ids"])),
        lambda source, _: len(np.unique(source.sample(50, pick=mr.Shuffled())["ids"])),
        lambda source, _: len(np.unique(mr.Mix({source: 1}).sample(5000)["ids"])),
        lambda source, _: (stats := source.stats("actions"))["max"] - stats["min"] + 1,
        exported_steps,
    ],
    ids=["len", "read", "slice", "sample", "episode", "shuffled", "mix", "stats", "export"],
)
@pytest.mark.parametrize("is_selected", [False, True], ids=["discards", "selection"])
def test_members_that_are_evicted_once_they_are_found_are_found_again(
    buffer, tmp_path, monkeypatch, count, is_selected
):
    def turn_over():
        task.discard(task.extend(episodes_of_ten(task.stop, task.stop + CAPACITY))[0])

    def members(selector, log):
        found = real(selector, log)
        if turns and turns.pop():
            turn_over()
        return found

    task, real = buffer.task("a", capacity=CAPACITY), Selector.members
    turn_over()
    source = task.select(episodes=True) if is_selected else task
    monkeypatch.setattr(Selector, "members", members)
    turns = []
    # After each of the look-ups that the call makes, in turn.
    for earlier in range(3):
        turns[:] = [True] + [False] * earlier
        (folder := tmp_path / str(earlier)).mkdir()
        assert count(source, folder) == CAPACITY - 10


def test_what_never_succeeds_is_given_up(buffer, monkeypatch):
    def check(*_):
        made.append(None)
        raise StaleRead

    made = []
    buffer.task("a").extend(numbered(0, 10))
    monkeypatch.setattr(TaskLog, "check", check)
    monkeypatch.setattr(retries, "_PATIENCE_S", 0)  # As if each attempt took long.
    with pytest.raises(errors.StorageError, match="verify a snapshot"):
        buffer.verify()
    assert len(made) == 5
