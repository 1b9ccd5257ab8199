"""`extend_from` joins what a selection leaves of episodes, and passes episodes through a function."""

import json
import signal
import tracemalloc

import numpy as np
import pytest

import mmreplay as mr
from mmreplay import errors
from mmreplay._api import episode_transfer
from mmreplay._api.selection import handle_of
from mmreplay._engine.live.writes import WriterStreams
from mmreplay.formats import export_data
from tests.api.test_transfer import table, write_streams
from tests.helpers import assert_same, die, every_kind, extra, finish, start

WAYS = {"join": {"join": True}, "transform": {"transform": dict}, "both": {"join": True, "transform": dict}}
each_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


def record(task, episodes=2, length=12, next_obs=False):
    """Three interleaved streams. `obs` is 100 times the episode's number, plus the step's position."""
    with task.writer(3) as writer:
        for first in range(0, 3 * episodes, 3):
            for position in range(length):
                obs = 100 * (first + np.arange(3)) + position
                step = {"obs": obs, "rewards": np.ones(3), "terminals": np.full(3, position == length - 1)}
                writer.add(step | ({"next_obs": obs + 1} if next_obs else {}))
    first_ids = task.episodes()["first_ids"]
    task.label(first_ids, number=task.read(first_ids)["obs"] // 100)
    return task


@pytest.fixture
def source(buffer):
    return record(buffer.task("source", attrs={"fps": 30, "robot": "arm"}))


def at(task, positions):
    return task.select(f"episode_positions in ({', '.join(map(str, positions))})")


def episodes_of(task, name="obs"):
    """The values of each whole episode, found by following its links."""
    first_ids = task.episodes()["first_ids"]
    if not len(first_ids):
        return []
    batch = task.read(first_ids, view=mr.Episode())
    return [row[ids >= 0].tolist() for row, ids in zip(batch[name], batch["ids"], strict=True)]


def sliced(tree, index):
    return {key: sliced(item, index) if isinstance(item, dict) else item[index] for key, item in tree.items()}


def files(task, *path):
    return handle_of(task).log().take_as_stored(path, np.arange(task.start, task.stop)).tolist()


@pytest.mark.parametrize("kept", [[2, 3, 4], [0, 1, 2, 7, 8, 11], [5]])
def test_what_is_left_of_an_episode_becomes_one(buffer, source, kept):
    copy = buffer.task("copy")
    assert copy.extend_from(at(source, kept), join=True) == 6 * len(kept)
    assert episodes_of(copy) == [[100 * number + position for position in kept] for number in range(6)]
    assert copy.episodes()["number"].tolist() == [*range(6)]
    assert copy.episodes()["terminated"].tolist() == [11 in kept] * 6
    assert copy.attrs["robot"] == "arm" and buffer.verify() == []


@each_way
def test_an_episode_keeps_its_side_of_a_split(buffer, source, way):
    (copy := buffer.task("copy")).extend_from(source, **way)
    for seed in range(5):
        ours, theirs = (task.split(0.5, seed)[1].episodes()["number"].tolist() for task in (copy, source))
        assert ours == theirs


@each_way
def test_only_whole_episodes_come_out_whole(buffer, way):
    source = write_streams(buffer.task("source", capacity=130))
    (copy := buffer.task("copy")).extend_from(source, **way)
    assert source.start > 0 and sorted(copy.read()["x"]) == sorted(source.read()["x"])
    assert episodes_of(copy, "x") == episodes_of(source, "x")
    np.testing.assert_equal(table(copy), table(source))

    (thinned := buffer.task("thinned")).extend_from(source.select("episode_positions != 1"), **way)
    whole = [steps for steps in episodes_of(source, "x") if "join" in way or len(steps) == 1]
    assert episodes_of(thinned, "x") == [steps[:1] + steps[2:] for steps in whole]


def test_an_episode_that_ends_or_loses_its_beginning_during_the_copy_is_not_joined(buffer):
    source = buffer.task("source", capacity=10)
    source.extend(x=np.arange(10), terminals=np.isin(np.arange(10), [1, 6]))

    def write_meanwhile(episode):
        if source.stop == 10:
            source.extend(x=[10, 11, 12], terminals=[False, False, True])
        return episode

    (copy := buffer.task("copy")).extend_from(source, join=True, transform=write_meanwhile)
    assert episodes_of(copy, "x") == [[0, 1]] and copy.read()["x"].tolist() == [0, 1, *range(3, 10)]


@each_way
def test_every_kind_of_field(buffer, way):
    every_kind(buffer)
    source = buffer["all"]
    source.add_field("text", mr.Field((), str), [f"step {id}" for id in range(len(source))])
    source.add_field(
        "items", mr.Field((None, 2), "int8"), [np.ones((id % 3, 2)) for id in range(len(source))]
    )
    source.add_field("id", mr.Field((), int), source.read()["ids"])
    (copy := buffer.task("copy")).extend_from(source, **way)
    assert copy.fields == source.fields and len(copy) == len(source) and buffer.verify() == []
    assert_same(copy.read() | {"ids": 0}, source.read(copy.read()["id"]) | {"ids": 0})


def test_jumps_are_refused_until_they_are_allowed_or_mended(buffer, tmp_path):
    source = record(buffer.task("source"), next_obs=True)
    assert buffer.task("trimmed").extend_from(at(source, [3, 4, 5]), join=True) == 18
    copy, thinned = buffer.task("copy"), at(source, [0, 2, 4])
    with pytest.raises(errors.ArgumentError, match=r'at step 0 .*jumps="allow"'):
        copy.extend_from(thinned, join=True)
    with pytest.raises(errors.ArgumentError, match="next_obs of the step before"):
        copy.extend_from(source, transform=lambda episode: sliced(episode, np.s_[::2]))
    assert not copy.fields
    copy.extend_from(thinned, join=True, transform=lambda episode: episode | {"next_obs": episode["obs"] + 2})
    buffer.task("allowed", jumps="allow").extend_from(thinned, join=True)
    for name in ("trimmed", "copy", "allowed"):
        assert export_data(buffer[name], tmp_path / f"{name}.npz").episodes == 6
        assert np.load(tmp_path / f"{name}.npz")["timeouts"].tolist() == [False, False, True] * 6


@pytest.mark.parametrize("by_transform", [False, True])
@pytest.mark.parametrize(
    ("kept", "fps"),
    [
        ([3, 4, 5, 6], 30),
        ([0, 1, 2, 7, 8, 9], 30),
        ([0, 2, 4, 6, 8, 10], 15),
        ([0, 2, 4, 9, 11], 15),
        ([0, 4, 8], 7.5),
        ([0, 1, 3, 4, 6, 7, 9, 10], 20),
        ([0, 2, 5, 11], None),
    ],
)
def test_the_rate_follows_the_steps(buffer, source, kept, fps, by_transform):
    def copy_into(task):
        if by_transform:
            return task.extend_from(source, transform=lambda episode: sliced(episode, kept))
        return task.extend_from(at(source, kept), join=True)

    copy_into(new := buffer.task("new"))
    assert new.attrs.get("fps") == fps
    assert copy_into(buffer.task("told", attrs={"fps": fps or 9})) == 6 * len(kept)
    if fps is not None:
        with pytest.raises(errors.ArgumentError, match=f"fps={fps}"):
            copy_into(buffer.task("wrong", attrs={"fps": 15 if fps == 30 else 30}))
        assert len(buffer["wrong"]) == 0


@pytest.mark.parametrize(
    ("change", "fps"),
    [
        (lambda e: {"obs": e["obs"][::2], "frame": np.arange(30)}, 15),
        (lambda e: {"obs": np.radians(e["obs"][::2] + 0.5), "frame": np.arange(30)}, None),
        (lambda e: {"obs": e["obs"][::3] * 2}, None),
        (lambda e: {"obs": e["obs"][::2], "other": e["obs"][:30]}, None),
    ],
)
def test_a_new_value_that_looks_like_an_old_one_gives_no_wrong_rate(buffer, change, fps):
    source, copy = buffer.task("raw", attrs={"fps": 30}), buffer.task("copy")
    source.extend(frame=np.arange(60), obs=np.arange(60, dtype="f"), terminals=np.arange(60) == 59)
    copy.extend_from(source, transform=change)
    assert copy.attrs.get("fps") == fps


@pytest.mark.parametrize(
    ("where", "fps"),
    [
        (lambda steps: (steps["episode_positions"] % 3 == 0) | steps["terminals"], 10),
        (lambda steps: (steps["episode_positions"] % 2 == 0) | steps["terminals"], 15),
        (lambda steps: steps["obs"] > 0.45, None),
    ],
)
def test_the_last_step_does_not_hide_the_rate_and_a_random_half_has_none(buffer, where, fps):
    source, copy = buffer.task("raw", attrs={"fps": 30}), buffer.task("copy")
    source.extend(obs=np.random.default_rng(0).random(240), terminals=np.arange(240) % 60 == 59)
    copy.extend_from(source.select(where), join=True)
    assert copy.attrs.get("fps") == fps


@pytest.mark.parametrize("order", [slice(None, None, -1), [1, 2, 0]])
def test_the_names_of_elements_follow_a_transform(buffer, order):
    names = np.array(list("abc"))
    source = buffer.task("raw", fields={"obs": mr.Field(3, "float32", names=names)})
    source.extend(obs=[[0, 0, 0], [1, 2, 3], [6, 4, 5]])
    copy = buffer.task("copy")
    for _ in range(2):
        assert copy.extend_from(source, transform=lambda e: {"obs": e["obs"][:, order]}) == 3
    assert copy.fields["obs"].names == tuple(names[order])
    with pytest.raises(errors.ArgumentError, match="the same, in another order"):
        copy.extend_from(source, transform=lambda e: e)


def test_a_lerobot_export_has_the_lower_rate(buffer, source, tmp_path):
    extra("av")
    parquet = extra("pyarrow.parquet")
    (copy := buffer.task("copy")).extend_from(at(source, [0, 2, 4]), join=True)
    export_data(copy, tmp_path / "out", format="lerobot")
    assert json.loads((tmp_path / "out/meta/info.json").read_text())["fps"] == 15
    times = parquet.read_table(tmp_path / "out/data/chunk-000/file-000.parquet")["timestamp"]
    np.testing.assert_allclose(times, [0, 2 / 30, 4 / 30] * 6, rtol=1e-6)


@pytest.fixture(params=[False, True], ids=["plain", "dedupe"])
def filmed(buffer, request):
    extra("imagecodecs")
    image = mr.Field((16, 16, 3), "uint8", codec="jpeg:50", dedupe=request.param)
    task = buffer.task("filmed", fields={"obs": image, "next_obs": image})
    frames = np.random.default_rng(0).integers(0, 256, (7, 16, 16, 3), np.uint8)
    task.extend(obs=frames[:-1], next_obs=frames[1:])
    task.end_episode()
    return task


def test_images_keep_their_files(buffer, filmed):
    originals = files(filmed, "obs")
    buffer.task("joined", jumps="allow").extend_from(at(filmed, [1, 3]), join=True)
    assert files(buffer["joined"], "obs") == originals[1:4:2]
    with pytest.raises(errors.ArgumentError, match="next_obs of the step before"):
        buffer.task("refused").extend_from(at(filmed, [1, 3]), join=True)

    def rename(episode):
        return {"top": episode["obs"][[0, 5]], "small": episode["obs"][:2, ::2, ::2]}

    (copy := buffer.task("renamed")).extend_from(filmed, transform=rename)
    assert copy.fields == {"top": filmed.fields["obs"], "small": mr.Field((8, 8, 3), "uint8")}
    assert files(copy, "top") == originals[::5]

    def halve(episode):
        return {"obs": episode["obs"][::2], "next_obs": episode["next_obs"][1::2]}

    buffer.task("halved").extend_from(filmed, transform=halve)
    assert files(buffer["halved"], "next_obs")[:2] == originals[2::2]


def test_an_image_that_is_changed_in_place_is_encoded_again(buffer, filmed):
    def blank(episode):
        episode["obs"][0] = 0
        return episode

    (copy := buffer.task("copy")).extend_from(filmed, transform=blank)
    assert not copy[0]["obs"].any() and files(copy, "obs")[1:] == files(filmed, "obs")[1:]


def test_a_transform_renames_adds_resizes_and_leaves_out(buffer, source):
    def change(episode):
        assert list(episode) == ["obs", "rewards", "terminals"]
        if episode["obs"][0] == 100:
            return None
        if episode["obs"][0] == 200:
            return sliced(episode, np.s_[:0])
        return {"x": np.repeat(episode["obs"], 2), "note": ["hello"] * 24}

    copy = buffer.task("copy")
    assert [copy.extend_from(source, transform=change, only_new=True) for _ in range(2)] == [4 * 24, 0]
    assert episodes_of(copy, "x")[1] == np.repeat(300 + np.arange(12), 2).tolist()
    assert copy.episodes()["number"].tolist() == [0, 3, 4, 5] and "fps" not in copy.attrs
    (other := buffer.task("other")).extend(y=[7, 8], terminals=[False, True])
    copy.extend_from(other, transform=lambda episode: {"x": episode["y"], "note": ["a", "b"]})
    assert episodes_of(copy, "x")[-1] == [7, 8]


def test_fields_and_roles_follow_a_new_name(buffer):
    fields = {
        "state": mr.Field(4, "float32", codec="zstd"),
        "items": mr.Field((None,), "int8", default=[1]),
        "over": mr.Field((), bool),
    }
    source = buffer.task("source", fields=fields, roles={"terminals": "over"})
    source.extend(state=np.eye(4), items=[[1], [], [2, 3], []], over=[False, False, False, True])
    names = {"state": "joints", "items": "contacts", "over": "halted"}
    (copy := buffer.task("copy")).extend_from(source, transform=lambda e: {names[key]: e[key] for key in e})
    assert copy.fields == {names[key]: field for key, field in fields.items()}
    assert copy.roles["terminals"] == "halted" and copy.episodes()["terminated"].tolist() == [True]
    assert_same(copy.read()["contacts"], source.read()["items"])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda e: e["speed"], r"raised KeyError\('speed'\); the fields are obs"),
        (lambda e: [e], "must return a dict"),
        (lambda e: {}, "no values"),
        (lambda e: e | {"obs": e["obs"][1:]}, "leading axes"),
        (lambda e: e | {"more": e["obs"]}, "has no field more"),
        (lambda e: sliced(e, np.s_[::-1]), "a flag ends it at step 0"),
    ],
)
def test_an_error_names_the_episode_and_leaves_the_earlier_ones(buffer, source, spoil, message):
    copy = buffer.task("copy")
    with pytest.raises(errors.ArgumentError, match=f"begins at step 2 of task 'source'.*{message}"):
        copy.extend_from(source, transform=lambda e: spoil(e) if e["obs"][0] == 200 else e)
    assert episodes_of(copy) == episodes_of(source)[:2] and len(copy) == 24
    assert copy.extend_from(source, transform=dict, only_new=True) == 48
    assert episodes_of(copy) == episodes_of(source)


def test_refusals(buffer, source):
    copy = buffer.task("copy")
    (unended := buffer.task("unended")).extend(x=[1, 2])
    for task, options, message in (
        (source, {"transform": "f"}, "must be a function"),
        (source, {"join": "yes"}, "join"),
        (copy, {"join": True}, "from itself"),
        (source, {"transform": lambda e: {"ids": e["obs"]}}, "reserved"),
        (unended, {"transform": lambda e: e | {"truncations": [False, True]}}, "do not reach an end"),
    ):
        with pytest.raises(errors.ArgumentError, match=message):
            copy.extend_from(task, **options)
    assert not copy.fields and not copy.attrs
    (unclear := buffer.task("unclear")).extend(x=[1, 2, 3], is_first=[True, False, True])
    with pytest.raises(errors.AmbiguityError):
        copy.extend_from(unclear, join=True)


@each_way
def test_a_damaged_step_is_not_copied(buffer, path, source, way):
    buffer.flush()
    with open(path / "source/obs/c.0", "r+b") as file:
        file.seek(8 * 7)
        file.write(b"\xff")
    with pytest.raises(errors.DamagedError, match="step 7 "):
        buffer.task("copy").extend_from(source, **way)
    assert len(buffer["copy"]) == 12


@each_way
def test_following_a_source_waits_for_open_episodes(buffer, way):
    source, copy = buffer.task("source", capacity=8), buffer.task("copy")
    with source.writer() as writer:
        writer.add(x=-1, terminals=False)
    for x in range(20):
        source.add(x=x, terminals=x % 5 == 4)
        copy.extend_from(source, only_new=True, **way)
    assert episodes_of(copy, "x") == np.arange(20).reshape(4, 5).tolist()
    assert copy.read()["x"].tolist() == [*range(-1, 20)]


@each_way
def test_what_the_task_has_evicted_is_not_copied_again(buffer, source, way):
    copy = buffer.task("copy", capacity=30)
    assert [copy.extend_from(source, only_new=True, **way) for _ in range(2)] == [72, 0]


def test_transformed_steps_are_not_taken_for_their_originals_or_for_each_other(buffer, source):
    merged = buffer.task("merged")
    merged.extend_from(source)
    for name in ("one", "two"):
        buffer.task(name).extend_from(source, transform=dict)
        assert [merged.extend_from(buffer[name], only_new=True) for _ in range(2)] == [72, 0]


@each_way
@pytest.mark.parametrize("is_stored", [False, True])
def test_a_killed_copy_is_finished_by_the_same_call(source, path, tmp_path, way, is_stored):
    def copy():
        with mr.open(path, "r") as buffer, mr.open(tmp_path / "other") as other:
            chosen = buffer["source"].select(lambda steps: steps["episode_positions"] < 4)
            return other.task("copy").extend_from(chosen, only_new=True, **way)

    def killed():
        append, calls = WriterStreams.append, iter(range(9))

        def append_or_die(*arguments):  # The labels have been written by now.
            if next(calls) < 2:
                return append(*arguments)
            if is_stored:
                append(*arguments)
            return die()

        WriterStreams.append = append_or_die
        copy()

    finish(start(killed), -signal.SIGKILL)
    assert [copy(), copy()] == [4 * (4 - is_stored), 0]
    with mr.open(tmp_path / "other", "r") as other:
        assert other["copy"].read()["obs"].tolist() == [100 * n + p for n in range(6) for p in range(4)]
        assert other["copy"].episodes()["number"].tolist() == ([*range(6)] if "join" in way else [])
        assert other.verify() == []


def test_a_rewind_stops_the_copy(buffer, source, tmp_path, monkeypatch):
    checkpoint, store = buffer.checkpoint(), episode_transfer.store_episode
    monkeypatch.setattr(episode_transfer, "store_episode", lambda *a: [store(*a), buffer.rewind(checkpoint)])
    with mr.open(tmp_path / "other") as other:
        with pytest.raises(errors.RewoundError):
            other.task("copy").extend_from(source, join=True)
        assert len(other["copy"]) == 12


def test_memory_is_that_of_a_few_episodes(buffer):
    source = buffer.task("source")
    source.extend(x=np.zeros((400, 1 << 14), np.uint8), terminals=np.arange(400) % 10 == 9)
    tracemalloc.start()
    try:
        assert buffer.task("copy").extend_from(source, transform=dict) == 400
        assert tracemalloc.get_traced_memory()[1] < 100 << 14
    finally:
        tracemalloc.stop()


def test_a_field_comes_before_the_column_of_positions(buffer):
    (task := buffer.task("a")).extend(episode_positions=[5, 0, 7])
    assert task.select("episode_positions = 0").read()["ids"].tolist() == [1]
