"""`purge` takes the bytes of discarded steps out of every file, and changes nothing else."""

import os

import numpy as np
import pytest
import zarr

import mmreplay as mr
from mmreplay._engine.durability.chunk_edits import ChunkEdit
from mmreplay._engine.editing import erasing
from mmreplay.errors import ArgumentError, IdError, ReadOnlyError, StorageError
from mmreplay.types import Purge
from tests.engine.editing import secrets
from tests.engine.editing.secrets import LENGTH, assert_recorded, episodes_in, purge, record, traces
from tests.helpers import assert_frequencies, contents, die, eventually, finish, flip, noise, numbered, start
from tests.mounts import small_file_system


@pytest.fixture
def task(buffer, tiny_chunks):
    return buffer.task("robot", 10_000, fields=secrets.fields())


@pytest.mark.parametrize("streams", [1, 3])
@pytest.mark.parametrize("private", [0, 4, 8])
def test_no_file_has_a_byte_of_a_purged_episode(buffer, task, streams, private):
    ids = record(task, range(9), streams)
    task.update(ids[private], mutable=task.read(ids[private])["mutable"])  # This fills the update journal.
    assert traces(buffer.path, private) == set(secrets.stored_bytes(private))
    before = task.read()

    assert purge(task, ids[private][2]) == Purge(LENGTH)

    assert traces(buffer.path, private) == set()
    assert episodes_in(task) == [episode for episode in range(9) if episode != private]
    assert task.read()["ids"].tolist() == [id for id in before["ids"] if id not in ids[private]]
    assert task.episodes(all=True)["operator"].tolist() == [
        f"the operator of <{n}>" for n in episodes_in(task)
    ]
    assert buffer.verify() == [] and task.purge().steps == 0
    record(task, [9])
    assert episodes_in(task)[-1] == 9 and buffer.verify() == []


def test_text_and_frames_that_other_steps_share_go_with_the_last_of_them(buffer):
    task = buffer.task(
        "shared", fields={"text": mr.Field((), str), "obs": mr.Field(64, "uint8", dedupe=True)}
    )
    frame = secrets.noise(0, size=64)
    for _ in range(3):
        task.extend(text=["the same words"] * 2, obs=[frame] * 2)
        task.end_episode()
    for first_id in (0, 2):
        purge(task, first_id)
        assert task.read()["text"].tolist() == ["the same words"] * len(task)
        assert (task.read()["obs"] == frame).all() and buffer.verify() == []
    purge(task, 4)
    assert b"the same words" not in secrets.all_bytes(buffer.path)
    assert frame.tobytes() not in secrets.all_bytes(buffer.path)

    task.add(text="the same words", obs=frame)  # The writer must not refer to what it remembers.
    assert (task.read()["obs"] == frame).all() and task.read()["text"].tolist() == ["the same words"]


def test_the_disk_comes_back(buffer):
    task = buffer.task("wide")
    task.extend(noise(2000, seed=0, width=5000) | {"terminals": np.arange(2000) % 20 == 19})
    before = task.disk_bytes()
    purge(task, np.arange(60, 2000))
    assert before > 40e6 and task.disk_bytes() < 5e6


def test_only_the_chunks_of_the_episode_are_replaced(buffer, tiny_chunks):
    task = buffer.task("numbers", 3000)
    task.extend(numbered(0, 3000) | {"terminals": np.arange(3000) % 10 == 9})
    buffer.flush()
    folder = os.path.join(buffer.path, "numbers", "obs")
    before = {name: os.stat(f"{folder}/{name}") for name in os.listdir(folder) if name.startswith("c.")}
    purge(task, 1500)
    replaced = [
        name for name, status in before.items() if os.stat(f"{folder}/{name}").st_ino != status.st_ino
    ]
    assert len(before) > 20 and 1 <= len(replaced) <= 2
    assert all(int(os.stat(f"{folder}/{name}").st_mtime) > before[name].st_mtime for name in replaced)


def test_no_call_gives_or_takes_an_erased_step(buffer, task):
    ids = record(task, range(2))
    with task.writer() as writer:  # One stream, so that a sequence can cross from episode to episode.
        for episode in (2, 3, 4):
            ids[episode] = [writer.add(secrets.step(episode, position)) for position in range(LENGTH)]
    task.prioritize()
    selection = task.select(lambda steps: np.array([text[-2] for text in steps["instruction"]]) != "0")
    purge(task, [ids[0][0], ids[3][0]])

    crossing = mr.Sequence(3, cross_episodes=True)
    for read in (task.read, task.priorities, lambda _: task.read(ids[2][-1], view=crossing)):
        with pytest.raises(IdError, match="erased"):
            read(ids[3][0])
    with pytest.raises(IdError, match="cannot come back"):
        task.label(ids[3][1], discarded=False)
    assert set(task.sample(500, view=crossing)["where"][..., 0].ravel().tolist()) == {1, 2, 4}
    assert episodes_in(selection) == [1, 2, 4]
    assert task.stats("rewards")["min"] == 1 and sum(map(len, task.split(0.5))) == 3 * LENGTH
    with task.consumer("learner") as queue:
        assert_recorded(queue.take(queue.pending))

    task.update(ids[3], mutable=[secrets.step(3, position)["mutable"] for position in range(LENGTH)])
    task.update_priorities(ids[3], 1e6)
    task.label(ids[3][0], operator="the operator of <3>")
    assert task.rewrite(ids[3], instruction="the secret of episode <3>") == 0
    assert traces(buffer.path, 3) == set()
    drawn = task.sample(3000, pick=mr.Prioritized(), fields="rewards")["ids"]
    assert_frequencies(drawn.tolist(), dict.fromkeys(ids[1] + ids[2] + ids[4], 1))


def test_an_open_episode_stays_discarded_and_the_next_purge_takes_its_rest(buffer, task):
    record(task, [0])
    first = [task.add(secrets.step(1, position)) for position in range(3)]
    assert purge(task, first[0]).steps == 3
    later = [task.add(secrets.step(1, position)) for position in range(3, LENGTH)]
    assert episodes_in(task) == [0] and buffer.verify() == []
    with pytest.raises(IdError, match="cannot come back"):
        task.label(later[0], discarded=False)
    with pytest.raises(IdError, match="erased"):
        task.read(later[0], view=mr.History(2))
    assert task.purge().steps == LENGTH - 3 and traces(buffer.path, 1) == set()


def test_the_rest_of_a_purged_episode_stays_discarded_under_a_new_writer(buffer, task):
    with task.writer() as writer:
        last_id = writer.add(secrets.step(0, 0))
    purge(task, last_id)
    with task.writer(after=last_id) as writer:
        for position in range(1, LENGTH):
            writer.add(secrets.step(0, position))
        writer.add(secrets.step(1, 0))
    assert episodes_in(task) == [1]
    assert task.purge().steps == LENGTH - 1 and traces(buffer.path, 0) == set() and buffer.verify() == []


@pytest.mark.parametrize("evicted", [3, LENGTH])
def test_what_is_left_of_an_evicted_episode_goes_too(buffer, evicted):
    task = buffer.task("robot", 4 * LENGTH - evicted, fields=secrets.fields())
    task.discard(record(task, [0])[0][0])
    record(task, [1, 2, 3])
    assert traces(buffer.path, 0)
    assert task.purge().steps == LENGTH - evicted
    assert traces(buffer.path, 0) == set() and episodes_in(task) == [1, 2, 3] and buffer.verify() == []


def test_fields_and_priorities_can_be_added_and_dropped_afterwards(buffer, task):
    ids = record(task, range(3))
    purge(task, ids[1][0])
    notes = [f"a note on step {id}." for id in range(task.stop)]
    task.add_field("note", mr.Field((), str), notes)
    task.add_field("value", mr.Field((), "float32", default=1, mutable=True))
    task.drop_field("packed")
    task.prioritize()
    assert task.read()["note"].tolist() == [notes[id] for id in ids[0] + ids[2]]
    assert notes[ids[1][0]].encode() not in secrets.all_bytes(buffer.path) and buffer.verify() == []


# Copies


def test_stock_zarr_reads_the_steps_that_are_left(buffer):
    fields = {
        "text": mr.Field((), str),
        "packed": mr.Field((), "int64", codec="zstd"),
        "terminals": mr.Field((), bool),
    }
    task = buffer.task("words", fields=fields)
    task.extend(text=list("abcdef"), packed=np.arange(6), terminals=[0, 1] * 3)
    purge(task, 2)
    group = zarr.open_group(buffer.path, mode="r", use_consolidated=False)["words"]
    runs = group[f"_index/erased-{group.attrs['layout']['erased']['number']}"][:]
    assert {id for run in runs for id in range(*run)} == {2, 3}
    assert group["text"][:].tolist() == ["a", "b", "", "", "e", "f"]
    assert group["packed"][:].tolist() == [0, 1, 0, 0, 4, 5]


def test_a_damaged_list_of_erased_steps_is_named_and_brings_no_step_back(buffer, task, tmp_path):
    purge(task, record(task, range(3))[1][0])
    buffer.flush()
    (file,) = (tmp_path / "replay.zarr").glob("robot/_index/erased-*/c.0.0")
    flip(file, 16)
    (damage,) = buffer.verify()
    assert damage.files == (str(file.relative_to(buffer.path)),)
    assert "erased steps" in str(mr.repair(buffer.path, tmp_path / "repaired")[0])
    with mr.open(tmp_path / "repaired") as repaired:
        assert episodes_in(repaired["robot"]) == [0, 2]


# Faults, and other processes


@pytest.mark.parametrize("chunks_done", [0, 5])
def test_a_rerun_finishes_a_purge_that_was_killed(path, tiny_chunks, chunks_done):
    def work():
        with mr.open(path) as buffer:
            task = buffer.task("robot", 10_000, fields=secrets.fields())
            task.discard(record(task, range(5))[2][0])
            write, countdown = ChunkEdit.write, iter(range(chunks_done))
            ChunkEdit.write = lambda *arguments: (write(*arguments), next(countdown, None) is None and die())
            task.purge()

    finish(start(work), -9)
    assert traces(path, 2)
    for mode in ("r", "a"):
        with mr.open(path, mode) as buffer:
            assert episodes_in(buffer["robot"]) == [0, 1, 3, 4] and buffer.verify() == []
    with mr.open(path) as buffer:
        assert buffer["robot"].purge().steps == 0
        assert traces(path, 2) == set() and buffer.verify() == []


def test_a_reader_that_is_overtaken_gets_an_error_and_never_zeros(buffer, task, before):
    ids = record(task, range(3))
    task.discard(ids[1][0])
    with mr.open(buffer.path, "r") as other:
        reader = other["robot"]
        before(mr._sampling.request.SampleRequest, "plan", task.purge)
        with pytest.raises(IdError, match="erased"):
            reader.read(ids[1])
        with pytest.raises(ReadOnlyError):
            reader.purge()


def test_a_reader_that_has_not_seen_the_discard_does_not_count_the_steps(buffer, task, before):
    ids = record(task, range(3))
    with mr.open(buffer.path, "r") as other:
        reader = other["robot"]
        before(mr._engine.live.log.TaskLog, "undiscarded", lambda: purge(task, ids[1][0]))
        assert len(reader) == 2 * LENGTH


@pytest.mark.slow
def test_a_writer_in_another_process_goes_on_in_the_new_files(buffer, task):
    record(task, range(40))

    def write():
        with mr.open(buffer.path) as other:
            record(other["robot"], range(40, 60), streams=2)
            assert_recorded(other["robot"].sample(50))

    writer = start(write)
    for episode in range(0, 40, 5):
        purge(task, episode * LENGTH)
    finish(writer)
    assert episodes_in(task) == [n for n in range(60) if n >= 40 or n % 5] and buffer.verify() == []


def test_an_idle_reader_lets_go_of_the_old_files(buffer, task):
    ids = record(task, range(3))
    with mr.open(buffer.path, "r") as other:
        task.discard(ids[1][0])
        mr._api.selection.handle_of(task).change(erasing.mark_erased, True)
        other["robot"].read()
        task.purge()

        def has_let_go():
            with open("/proc/self/maps") as maps:
                return not any(buffer.path in line and "(deleted)" in line for line in maps)

        eventually(has_let_go)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["tmpfs", "ext4"])
def test_it_needs_room_for_only_one_chunk(tmp_path, kind):
    with small_file_system(tmp_path, kind) as place, mr.open(place / "replay.zarr") as buffer:
        task = buffer.task("wide", 1500)  # A chunk has 32 steps, which take 640 kB.
        steps = noise(1400, seed=0, width=5000) | {"terminals": np.arange(1400) % 4 == 3}
        task.extend(steps)
        task.discard(np.arange(0, 1400, 32))  # Each chunk loses an eighth, so its copy is nearly as large.
        buffer.flush()
        with mr.open(buffer.path, "r") as other:
            other["wide"].read()
            with (
                pytest.raises(OSError, match="No space"),
                open(place / "filler", "wb", buffering=0) as filler,
            ):
                while True:
                    filler.write(bytes(4096))
            with pytest.raises(StorageError, match="No space"):
                task.purge()
            os.truncate(place / "filler", os.path.getsize(place / "filler") - 700_000)
            task.purge()
        assert steps["obs"][32].tobytes() not in secrets.all_bytes(buffer.path)
        assert (task.read()["obs"] == steps["obs"][np.arange(1400) % 32 >= 4]).all() and buffer.verify() == []


def test_a_short_chunk_does_not_stop_it_and_stays_damaged(buffer, task, tmp_path):
    ids = record(task, range(6))
    buffer.flush()
    rows = mr._api.internal.handle_of(task).log().layout.stored["plain",].array.chunk_rows
    os.truncate(tmp_path / f"replay.zarr/robot/plain/c.{ids[2][0] // rows}.0", 60)
    assert purge(task, [ids[2][0], ids[4][0]]).steps == 2 * LENGTH
    assert traces(buffer.path, 2) == traces(buffer.path, 4) == set()
    assert {file.split("/")[1] for damage in buffer.verify() for file in damage.files} == {"plain"}


def test_reading_a_whole_task_fills_no_holes(tmp_path):
    with small_file_system(tmp_path, "tmpfs") as place, mr.open(place / "replay.zarr") as buffer:
        task = buffer.task("t", fields={"x": mr.Field(4096, "uint8"), "terminals": mr.Field((), bool)})
        task.extend(x=np.ones((1500, 4096), np.uint8), terminals=np.arange(1500) % 500 == 499)
        purge(task, 600)
        size_bytes = task.disk_bytes()
        assert mr._api.internal.handle_of(task).log().with_frozen_bounds(lambda log: log.check(0, 1500)).all()
        assert task.disk_bytes() == size_bytes


def test_a_task_without_steps_or_discards_is_left_as_it_is(buffer):
    assert buffer.task("empty").purge().steps == 0
    buffer.task("numbers").extend(numbered(0, 10))
    buffer.flush()
    before = contents(buffer.path)
    assert buffer["numbers"].purge().steps == 0 and contents(buffer.path) == before
    with pytest.raises(ArgumentError, match="True or False"):
        buffer["numbers"].purge(drop_checkpoints="no")
