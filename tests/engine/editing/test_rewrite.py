"""`rewrite` corrects stored values of any kind, wholly or not at all."""

import os

import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import mmreplay as mr
from mmreplay._engine.durability import edit_records
from mmreplay._engine.durability.chunk_edits import ChunkEdit
from mmreplay._engine.editing import rewriting
from mmreplay._sampling.request import SampleRequest
from mmreplay.errors import ArgumentError, IdError, ReadOnlyError, StorageError
from tests.engine.editing import secrets
from tests.engine.editing.secrets import LENGTH, assert_recorded, episodes_in, record, traces
from tests.fields.robot import stacked
from tests.helpers import assert_same, contents, die, finish, flip, start


@pytest.fixture
def task(buffer, tiny_chunks):
    return buffer.task("robot", 10_000, fields=secrets.fields())


def turn_into(task, ids, episode):
    """Give the steps of a stored episode all the values of another."""
    steps = stacked([secrets.step(episode, position) for position in range(LENGTH)])
    del steps["terminals"]
    return task.rewrite(ids, steps)


@pytest.mark.parametrize("streams", [1, 3])
@pytest.mark.parametrize("wrong", [0, 4, 8])
def test_every_kind_of_field_gets_its_new_values_and_loses_the_old_bytes(buffer, task, streams, wrong):
    ids = record(task, range(9), streams)
    task.update(ids[wrong], mutable=task.read(ids[wrong])["mutable"])
    assert turn_into(task, ids[wrong], 99) == LENGTH
    assert task.read(ids[wrong])["where"][:, 0].tolist() == [99] * LENGTH
    assert episodes_in(task) == [n for n in range(9) if n != wrong] + [99]
    assert traces(buffer.path, wrong) == {"label"} and buffer.verify() == []
    assert 99 * LENGTH in task.episodes()["returns"]
    record(task, [9])
    assert len(episodes_in(task)) == 10 and buffer.verify() == []


@settings(max_examples=25)
@given(st.data())
@pytest.mark.slow
def test_shared_frames_stay_right_whichever_steps_are_rewritten(tmp_path_factory, data):
    """With three kinds of frame, most are shared: within a stack, with `next_obs`, and between steps."""
    stacks = st.lists(st.integers(0, 2), min_size=3, max_size=3)
    count = data.draw(st.integers(1, 12))
    known = {
        name: np.array([data.draw(stacks) for _ in range(count)], np.uint8) for name in ("obs", "next_obs")
    }
    field = mr.Field(3, "uint8", dedupe=True, stack=3, codec=data.draw(st.sampled_from([None, "zstd"])))
    with mr.open(tmp_path_factory.mktemp("frames"), sync_every=None) as buffer:
        task = buffer.task("frames", fields={"obs": field, "next_obs": field}, jumps="allow")
        task.extend(known)
        if data.draw(st.booleans()):
            task.drop_field("next_obs")
            del known["next_obs"]
        for _ in range(3):
            ids = data.draw(st.lists(st.integers(0, count - 1), min_size=1, max_size=4))
            names = data.draw(st.sets(st.sampled_from(sorted(known)), min_size=1))
            new = {name: np.array([data.draw(stacks) for _ in ids], np.uint8) for name in sorted(names)}
            assert task.rewrite(ids, new) == len(set(ids))
            for name, values in new.items():
                known[name][ids] = values
            assert_same(task.read(), known | {"ids": np.arange(count)})
        assert buffer.verify() == []


def test_one_value_goes_to_all_ids_and_a_writer_does_not_share_the_new_text(buffer):
    task = buffer.task("words", 4)
    for number in range(5):
        task.add(instruction="left", goal=[number, 0, 0])
    assert task.rewrite([[0, -1], [3, 4]], instruction="lift", goal=[7, 8, 9]) == 2
    task.add(instruction="left", goal=[5, 0, 0])  # It has the size of the text that step 4 has now.
    assert task.read()["instruction"].tolist() == ["left", "lift", "lift", "left"]
    assert task.read()["goal"][:, 0].tolist() == [2, 7, 7, 5] and buffer.verify() == []


def test_selections_in_other_handles_follow(buffer, task):
    ids = record(task, range(3))
    with mr.open(buffer.path, "r") as other:
        by_text = other["robot"].select({"instruction": "put it back"})
        by_return = other["robot"].select(episodes="returns > 50")
        assert len(by_text) == len(by_return) == 0
        task.rewrite(ids[1], instruction="put it back", rewards=10)
        assert by_text.read()["ids"].tolist() == by_return.read()["ids"].tolist() == ids[1]


def test_what_cannot_be_rewritten_is_refused_and_changes_nothing(buffer, task):
    ids = record(task, range(2))
    open_id = task.add(secrets.step(2, 0))
    turn_into(task, ids[1], 1)
    buffer.flush()
    before, other = contents(buffer.path), secrets.observation(5, 5)
    for where, values, message in [
        (ids[0], {"terminals": False}, "their ends cannot move"),
        (ids[0], {"instructions": "x"}, "has no field instructions"),
        (ids[0], {"obs": 1}, "is a group"),
        (ids[0], {"rewards": [1, 2]}, "leading axes"),
        (ids[0], {}, "no value was given"),
        (ids[0][3], {"obs": other}, "obs of step 3 .* would not be the next_obs of step 2"),
        (ids[0][3], {"next_obs": other}, "obs of step 4 .* would not be the next_obs of step 3"),
        (open_id, {"next_obs": other}, "last of an open episode"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            task.rewrite(where, values)
    with pytest.raises(IdError):
        task.rewrite(task.stop, rewards=1)
    with mr.open(buffer.path, "r") as reader, pytest.raises(ReadOnlyError):
        reader["robot"].rewrite(0, rewards=1)
    assert contents(buffer.path) == before

    buffer.task("robot", jumps="allow").rewrite(ids[0][3], obs=other)
    assert_same(task.read(ids[0][3])["obs"], other)


def test_copies_keep_the_old_values_and_the_next_ones_have_the_new(buffer, task, tmp_path):
    ids = record(task, range(6))
    buffer.snapshot(tmp_path / "before")
    buffer.backup(tmp_path / "backups")
    first = buffer.checkpoint().id
    snapshot = contents(tmp_path / "before")
    turn_into(task, ids[2], 99)
    assert contents(tmp_path / "before") == snapshot

    second = buffer.checkpoint().id
    buffer.backup(tmp_path / "backups")
    mr.restore(tmp_path / "backups", tmp_path / "restored")
    assert mr.repair(buffer.path, tmp_path / "repaired") == []
    for name in ("restored", "repaired"):
        with mr.open(tmp_path / name) as copy:
            assert episodes_in(copy["robot"]) == [0, 1, 3, 4, 5, 99] and copy.verify() == []
    for checkpoint_id, episodes in ((first, [0, 1, 2, 3, 4, 5]), (second, [0, 1, 3, 4, 5, 99])):
        buffer.rewind(checkpoint_id)
        assert episodes_in(task) == episodes and buffer.verify() == []


def test_stock_zarr_reads_the_new_values(buffer):
    task = buffer.task(
        "words", fields={"text": mr.Field((), str), "packed": mr.Field((), "int64", codec="zstd")}
    )
    task.extend(text=list("abc"), packed=np.arange(3))
    task.rewrite(1, text="longer", packed=7)
    group = zarr.open_group(buffer.path, mode="r", use_consolidated=False)["words"]
    assert group["text"][:].tolist() == ["a", "longer", "c"] and group["packed"][:].tolist() == [0, 7, 2]


def test_verify_finds_damage_in_a_rewritten_step_and_a_rewrite_hides_none(buffer):
    task = buffer.task("numbers")
    task.extend(a=np.arange(4), b=np.arange(4))
    task.rewrite(1, a=10)
    flip(f"{buffer.path}/numbers/a/c.0", 8)
    flip(f"{buffer.path}/numbers/b/c.0", 3 * 8)
    task.rewrite(3, a=30)
    assert [damage.steps for damage in buffer.verify()] == [range(1, 2), range(3, 4)]


def die_after_renaming_one(root, log):
    log.cursor.begin_change()
    name = edit_records.staged_chunks(root, log)[0]
    root.directory.rename([name], [name.removesuffix(".new")])
    die()


@pytest.mark.parametrize(
    ("owner", "name", "instead", "is_done"),
    [
        (edit_records, "store_edited", lambda *_: die(), False),
        (rewriting.chunk_edits, "wipe_update_journal", lambda *_: die(), True),
        (edit_records, "rename_staged_chunks", die_after_renaming_one, True),
    ],
)
def test_a_kill_leaves_it_done_or_not_done_for_every_reader(
    path, tmp_path, tiny_chunks, owner, name, instead, is_done
):
    def work():
        with mr.open(path) as buffer:
            task = buffer.task("robot", 10_000, fields=secrets.fields())
            ids = record(task, range(3))
            setattr(owner, name, instead)
            turn_into(task, ids[1], 99)

    finish(start(work), -9)
    expected = [0, 2, 99] if is_done else [0, 1, 2]
    assert list(path.rglob("*.new"))
    with mr.open(path, "r") as reader:
        assert episodes_in(reader["robot"]) == expected and reader.verify() == []
        reader.snapshot(tmp_path / "snapshot")
        assert mr.repair(path, tmp_path / "repaired") == []
        for place in (tmp_path / "snapshot", tmp_path / "repaired", path):
            with mr.open(place) as buffer:
                record(buffer["robot"], [3])
                assert episodes_in(buffer["robot"]) == sorted([*expected, 3]) and buffer.verify() == []
        assert episodes_in(reader["robot"]) == sorted([*expected, 3])
    with mr.open(path) as buffer:  # What was staged and never committed must not come with a later rewrite.
        buffer["robot"].rewrite(0, rewards=0)
        assert episodes_in(buffer["robot"]) == sorted([*expected, 3]) and not list(path.rglob("*.new"))


@pytest.mark.parametrize("name", ["plain", "mutable"])
def test_repair_goes_on_past_a_staged_chunk_that_is_cut_short(path, tmp_path, tiny_chunks, name):
    def work():
        with mr.open(path) as buffer:
            task = buffer.task("robot", 10_000, fields=secrets.fields())
            ids = record(task, range(3))
            edit_records.rename_staged_chunks = lambda *_: die()
            turn_into(task, ids[1], 99)

    finish(start(work), -9)
    (file,) = path.glob(f"robot/{name}/*.new")
    os.truncate(file, (2 * LENGTH + 1) * secrets.fields()[name].row_bytes)
    assert {step for loss in mr.repair(path, tmp_path / "repaired") for step in loss.steps} == set(
        range(15, 21)
    )
    with mr.open(tmp_path / "repaired") as repaired:
        assert_recorded(batch := repaired["robot"].read(np.arange(15)))
        assert batch["where"][LENGTH, 0] == 99 and repaired.verify() == []


def test_a_failure_leaves_no_staged_file(buffer, task, monkeypatch):
    ids = record(task, range(3))
    write, countdown = ChunkEdit.write, iter(range(3))

    def fail_later(*arguments):
        write(*arguments)
        if next(countdown, None) is None:
            raise StorageError(28, "No space left on device")

    monkeypatch.setattr(ChunkEdit, "write", fail_later)
    with pytest.raises(StorageError):
        turn_into(task, ids[1], 99)
    assert episodes_in(task) == [0, 1, 2] and traces(buffer.path, 99) == set()


@pytest.mark.parametrize("trusts_cursor", [True, False])
def test_a_reader_that_is_overtaken_gets_no_mixture(path, tiny_chunks, before, trusts_cursor):
    with mr.open(path) as buffer:
        ids = record(buffer.task("robot", 10_000, fields=secrets.fields()), range(3))
    if not trusts_cursor:
        os.remove(path / "_runtime" / "cursor-0")

    def rewrite():
        with mr.open(path) as buffer:
            turn_into(buffer["robot"], ids[1], 99)

    with mr.open(path, "r") as reader:
        reader["robot"].read(fields=["where", "instruction"])  # Only these fields are mapped.
        before(SampleRequest, "plan", rewrite)
        batch = reader["robot"].read(ids[1])
        assert_recorded(batch)
        assert batch["where"][0, 0] == 99


def test_readers_in_other_processes_get_old_or_new_steps(buffer, task):
    ids = record(task, range(4))

    def read(mode):
        with mr.open(buffer.path, mode) as other:
            while not other["robot"].attrs:
                assert_recorded(other["robot"].sample(4))
                assert len(set(other["robot"].read(ids[1])["where"][:, 0])) == 1

    readers = [start(read, mode) for mode in ("r", "a")]
    for episode in range(100, 110):
        turn_into(task, ids[1], episode)
    task.update_attrs(is_over=True)
    for reader in readers:
        finish(reader)
