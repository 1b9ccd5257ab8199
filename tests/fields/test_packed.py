"""Compressed and deduplicated fields."""

import json
import os
import random
import shutil
import threading
from unittest import mock

import numcodecs
import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import mmreplay as mr
from mmreplay import errors
from mmreplay._fields import packs
from mmreplay._format.documents import seal
from tests.engine.durability.test_commit import Spy, record
from tests.helpers import assert_same, extra, finish, flip, run_and_die, start

CODECS = [None, "zstd", "lz4", numcodecs.GZip(2), numcodecs.Blosc("zstd"), numcodecs.Zstd(5, checksum=True)]


def frames(numbers, shape=(1, 32, 32)):
    """Incompressible, and different for each number; zeros for -1."""
    made = [
        np.random.default_rng(n).integers(0, 256, shape, np.uint8) if n >= 0 else np.zeros(shape, np.uint8)
        for n in numbers
    ]
    return np.array(made).reshape(-1, *shape)


def episode(length, base=0, stack=4, axis=0, shape=(1, 32, 32), zero_padded=False):
    numbers = [-1 if zero_padded else base] * (stack - 1) + list(range(base, base + length + 1))
    all_frames = frames(numbers, shape)
    stacks = np.array([np.concatenate(all_frames[i : i + stack], axis) for i in range(length + 1)])
    return {"obs": stacks[:-1], "next_obs": stacks[1:], "truncations": np.arange(length) == length - 1}


def image_task(buffer, name="a", capacity=None, shape=(4, 32, 32), **options):
    options = {"dedupe": True, "stack": 4, **options}
    fields = {"obs": mr.Field(shape, "uint8", **options), "next_obs": mr.Field(shape, "uint8")}
    return buffer.task(name, capacity=capacity, fields={**fields, "truncations": mr.Field((), bool)})


def stored_frames(path, name="a"):
    """How many frames the shards hold."""
    (frames_array,) = (path / name / "_index").glob("frames-*")
    entries = json.loads((frames_array / "zarr.json").read_text())["chunk_grid"]["configuration"][
        "chunk_shape"
    ][0]
    return sum(
        (np.fromfile(shard, np.int64, 2 * entries)[::2] >= 0).sum() for shard in frames_array.glob("c.*")
    )


def values(task):
    return {name: array for name, array in task.read().items() if name != "ids"}


@pytest.mark.parametrize("codec", [None, "zstd"])
@pytest.mark.parametrize(
    ("shape", "axis", "zero_padded"),
    [
        ((1, 32, 32), 0, False),
        ((32, 32, 1), -1, True),
        ((32, 32, 3), 2, True),
        ((3, 32, 32), 0, True),
        ((5, 2, 7), 1, False),
    ],
)
def test_every_stacker_is_exact_and_each_frame_stored_once(buffer, path, shape, axis, zero_padded, codec):
    parts = [episode(length, base, 4, axis, shape, zero_padded) for length, base in ((5, 0), (70, 100))]
    steps = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    task = image_task(buffer, shape=steps["obs"].shape[1:], stack_axis=axis, codec=codec)
    for i in range(20):
        task.add({name: np.asfortranarray(array[i]) for name, array in steps.items()})
    task.extend({name: array[20:] for name, array in steps.items()})
    assert_same(values(task), steps)
    batch = task.sample(500)
    assert_same(batch, {**{name: array[batch["ids"]] for name, array in steps.items()}, "ids": batch["ids"]})
    assert stored_frames(path) == 6 + 71 + 2 * zero_padded
    assert task.fields["next_obs"] == task.fields["obs"] and buffer.verify() == []


def test_any_input_comes_back_bit_for_bit(buffer):
    # Few distinct frames, so that they overlap by chance in every way. Equal floats need not be equal bits.
    alphabet = np.array([0.0, -0.0, np.nan, 1.5], np.float32)
    names = iter(range(10**6))

    @settings(max_examples=60)
    @given(
        st.sampled_from(CODECS),
        st.integers(1, 3),
        st.integers(0, 1),
        st.integers(1, 3),
        st.randoms(use_true_random=True),
    )
    def check(codec, stack, axis, envs, seeded):
        rng = np.random.default_rng(seeded.getrandbits(32))
        field = mr.Field((stack, stack), "float32", dedupe=True, stack=stack, stack_axis=axis, codec=codec)
        task = buffer.task(
            str(next(names)), capacity=30, fields={"obs": {"x": field}, "next_obs": {"x": field}}
        )
        writer, given_steps = task.writer(envs), []
        for count in rng.integers(1, 30, 4):
            given_steps.append(alphabet[rng.integers(0, 4 // stack + 1, (2, count, envs, stack, stack)) % 4])
            writer.extend(obs={"x": given_steps[-1][0]}, next_obs={"x": given_steps[-1][1]})
        expected = np.concatenate(given_steps, axis=1).reshape(2, -1, stack, stack)[:, -30:]
        found = task.read()
        assert np.stack([found["obs"]["x"], found["next_obs"]["x"]]).tobytes() == expected.tobytes()
        buffer.drop(task.name)

    check()


def test_interleaved_environments_share_their_own_frames(buffer, path):
    task = image_task(buffer)
    parts = [episode(10, 100 * env) for env in range(50)]
    steps = {name: np.stack([part[name] for part in parts], axis=1) for name in parts[0]}
    writer = task.writer(50)
    for i in range(10):
        writer.add({name: array[i] for name, array in steps.items()})
    assert_same(values(task), {name: array.reshape(500, *array.shape[2:]) for name, array in steps.items()})
    assert stored_frames(path) == 50 * 11


def test_a_frame_is_stored_again_before_it_could_be_evicted(buffer):
    task = image_task(buffer, capacity=100)
    still = {name: array[0] for name, array in episode(2).items()}
    idle = task.writer()
    idle.add(still)
    for _ in range(1000):
        task.add(still)
    buffer.flush()
    idle.add(still)
    task.clear()
    task.add(still)
    assert_same(values(task), {name: array[None] for name, array in still.items()})
    assert buffer.verify() == [] and task.disk_bytes() < 300_000


@pytest.mark.parametrize("codec", CODECS)
def test_stock_readers(buffer, path, codec):
    steps = episode(400, axis=2, shape=(8, 8, 2))
    task = image_task(buffer, capacity=150, shape=(8, 8, 8), stack_axis=2, codec=codec)
    task.add_field("depth", mr.Field((5, 3), "float32", codec=codec or "zstd"))
    depth = np.random.default_rng(0).random((400, 5, 3), np.float32)
    task.extend(steps, depth=depth)
    buffer.flush()
    group = zarr.open_group(path, mode="r", use_consolidated=False)["a"]
    assert_same(group["depth"][250:400], depth[250:])
    references = group["next_obs"]
    frames_array = group[references.attrs["frames"]]
    stacks = [frames_array.oindex[column] for column in references[250:400].T]
    assert_same(np.concatenate(stacks, 1 + references.attrs["stack_axis"]), steps["next_obs"][250:])

    def opened(name):
        spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(path / "a" / name)}}
        return extra("tensorstore").open(spec, read=True).result()

    assert_same(opened("depth")[250:400].read().result(), depth[250:])
    assert_same(opened(references.attrs["frames"])[references[250:400][:, 3]].read().result(), stacks[3])


@pytest.mark.parametrize("codec", ["zstd", "lz4", "zstd row by row"])
def test_large_batches_decode_on_several_threads(buffer, monkeypatch, codec):
    threads = set()
    real = packs._decode_frames
    monkeypatch.setattr(packs, "_decode_frames", lambda *a: (threads.add(threading.get_ident()), real(*a))[1])
    monkeypatch.setenv("MMREPLAY_NUM_THREADS", "3")
    if " " in codec:
        monkeypatch.setattr("zstandard.backend_features", set())
    task = buffer.task("a", fields={"x": mr.Field(1000, "int64", codec=codec.split()[0])})
    task.extend(x=np.arange(5000).repeat(1000).reshape(5000, 1000))

    def check():
        batch = task.sample(6000)
        assert (batch["x"] == batch["ids"][:, None]).all()

    check()
    finish(start(check))
    assert len(threads) > 1 and task.disk_bytes() < 8_000_000


def test_views_mixes_and_changes_of_fields(buffer, path):
    steps = episode(200)
    plain, packed = (
        image_task(buffer, "plain", 150, dedupe=False, stack=1),
        image_task(buffer, "a", 150, codec="lz4"),
    )
    for task in (plain, packed):
        task.extend(steps)
        task.add_field("rewards", mr.Field((), "float32", default=1))
    for view in (mr.NStep(3, 0.5), mr.History(2), mr.Sequence(3, pad=True), mr.Sequence(3, pad=(1, 2))):
        assert_same(packed.read(view=view), plain.read(view=view))
    for batch in (buffer.sample(50), buffer.sample_tasks(4, 5), buffer.sample(9, mix={"a": 1, "plain": 2})):
        assert_same(batch["next_obs"], steps["next_obs"][batch["ids"]])
    assert_same(packed.stats("obs"), plain.stats("obs"))

    packed.drop_field("obs")
    packed.add_field("again", mr.Field((4, 32, 32), "uint8", dedupe=True, stack=4), steps["obs"][50:])
    packed.add_field("small", mr.Field(3, "int8", default=2, codec="zstd"))
    packed.add(next_obs=steps["obs"][0], again=steps["obs"][1], truncations=False)
    found = packed.read(range(51, 200))
    assert_same([found["again"], found["next_obs"]], np.array([steps["obs"][51:], steps["next_obs"][51:]]))
    assert (packed.read()["small"] == 2).all() and buffer.verify() == []
    packed.drop_field("next_obs")
    assert len(list((path / "a/_index").glob("frames-*"))) == 1 and buffer.verify() == []


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: mr.Field(4, "uint8", stack=2), "pass dedupe=True too"),
        (lambda: mr.Field((3, 4), "uint8", dedupe=True, stack=2), "cannot be 2 frames"),
        (
            lambda: mr.Field((4, 4), "uint8", dedupe=True, stack=2, stack_axis=2),
            "stack_axis .* must be at most 1",
        ),
        (lambda: mr.Field(4, "uint8", codec="zstd", mutable=True), "a mutable field is overwritten"),
        (lambda: mr.Field(4, "uint8", codec="pickle"), "codec must be .* not 'pickle'"),
        (lambda: mr.Field(4, "uint8", codec=numcodecs.Pickle()), "codec must be .* not Pickle"),
        (lambda: mr.Field(4, "uint8", codec=numcodecs.LZ4()), "codec must be .* not LZ4"),
        (lambda: {"rewards": mr.Field(4, "float32", codec="zstd")}, "rewards is read step by step"),
        (
            lambda: {"obs": mr.Field(4, "uint8", dedupe=True), "next_obs": mr.Field(4, "uint8", codec="lz4")},
            "next_obs shares its frames",
        ),
    ],
)
def test_refusals(buffer, make, message):
    with pytest.raises(errors.ArgumentError, match=message):
        buffer.task("a", fields=make())


@pytest.fixture(params=[None, "zstd", "lz4"])
def stored(path, request):
    with mr.open(path) as buffer:
        image_task(buffer, capacity=1000, codec=request.param).extend(episode(150))
    return path


def test_a_stored_codec_name_chooses_no_code(stored):
    document = json.loads((stored / "a/zarr.json").read_text())
    del document["attributes"]["checksum"]
    document["attributes"]["layout"]["fields"][0]["codec"] = {"id": "pickle"}
    (stored / "a/zarr.json").write_text(json.dumps({**document, "attributes": seal(document["attributes"])}))
    with mr.open(stored, "r") as buffer, pytest.raises(errors.DamagedError, match="codec must be"):
        buffer["a"]


@pytest.mark.parametrize(
    "fate", [os.remove, lambda file: os.truncate(file, 100), lambda file: os.truncate(file, 20_000)]
)
def test_a_missing_or_short_shard_is_named(stored, fate):
    name = "a/_index/frames-0/c.2.0.0.0"
    fate(stored / name)
    with mr.open(stored) as buffer:
        for call in (
            buffer["a"].read,
            lambda: buffer["a"].sample(2000),
            lambda: buffer["a"].extend(episode(1)),
        ):
            with pytest.raises(errors.DamagedError, match=name):
                call()
        (damage,) = buffer.verify()
        assert name in damage.files and damage.steps.stop == 150


def test_verify_names_every_step_that_shows_an_altered_frame(stored):
    shard = stored / "a/_index/frames-0/c.0.0.0.0"
    flip(shard, int(np.fromfile(shard, np.int64, 512 * 2)[2 * 8 * 20]) + 500)
    with mr.open(stored, "r") as buffer:
        assert [damage.steps for damage in buffer.verify()] == [range(20, 25)]


def test_altered_shards_and_references_crash_nothing(stored, tmp_path):
    def main():
        rng = random.Random(0)
        for _ in range(60):
            copy = shutil.copytree(stored, tmp_path / "copy")
            file = copy / rng.choice(["a/_index/frames-0/c.0.0.0.0", "a/obs/c.0.0"])
            with open(file, "r+b") as opened:
                opened.seek(
                    rng.choice([rng.randrange(16) + 128 * rng.randrange(30), 8192 + rng.randrange(24)])
                )
                opened.write(rng.choice([rng.randbytes(1), rng.randbytes(8), b"\xff" * 8]))
            with mr.open(copy, "r") as buffer:
                try:
                    same = (buffer["a"].read()["obs"] == expected["obs"]).all()
                except errors.DamagedError:
                    same = False
                assert same or buffer.verify()
            shutil.rmtree(copy)

    expected = episode(150)
    finish(start(main))


@pytest.mark.parametrize("codec", [None, "zstd"])
def test_recovery_keeps_the_steps_whose_frames_are_whole(path, codec):
    steps = episode(30)

    def work(buffer):
        task = image_task(buffer, capacity=1000, codec=codec)
        for i in range(30):
            task.add({name: array[i] for name, array in steps.items()})
            if i == 9:
                buffer.flush()

    run_and_die(path, work)
    shard = path / "a/_index/frames-0/c.0.0.0.0"
    os.truncate(shard, int(np.fromfile(shard, np.int64, 512 * 2)[2 * 8 * 20]) + 500)
    for mode in ("r", "a"):
        with mr.open(path, mode) as buffer:
            assert_same(values(buffer["a"]), {name: array[:20] for name, array in steps.items()})
    with mr.open(path) as buffer:
        buffer["a"].extend({name: array[20:] for name, array in steps.items()})
        assert_same(values(buffer["a"]), steps)


def test_a_failed_sync_is_made_good(buffer, path, monkeypatch):
    task = image_task(buffer, codec="zstd")
    task.extend(steps := episode(10))
    spy = Spy(buffer)
    spy.failing = True
    with pytest.raises(errors.StorageError, match=r"Errno 5\]"):
        buffer.flush()
    # The page cache gives the right values in any case. They reach the disk only if they are written again.
    os.utime(references := path / "a/obs/c.0.0", (1, 1))
    monkeypatch.setattr(os, "pwrite", pwrite := mock.Mock(wraps=os.pwrite))
    spy.failing = False
    buffer.flush()
    written = b"".join(call.args[1] for call in pwrite.call_args_list)
    assert all(frame.tobytes() in written for frame in frames(range(11)))  # They do not compress.
    assert references.stat().st_mtime > 1 and record(path)["synced"] == 10
    assert_same(values(task), steps)


def test_a_short_shard_is_not_papered_over_after_steps_without_frames(buffer, path):
    task = buffer.task("a", fields={"obs": mr.Field(128, "uint8", dedupe=True)})
    task.extend(obs=np.repeat([1, 2] + [3] * 600, 128).reshape(-1, 128))
    buffer.flush()
    shard = path / "a/_index/frames-0/c.0.0"
    os.truncate(shard, shard.stat().st_size - 128)
    with pytest.raises(errors.DamagedError, match=r"frames-0/c\.0\.0 has the wrong size"):
        task.add(obs=np.full(128, 8))


def test_a_successor_that_is_added_later_is_deduplicated_too(buffer):
    task = buffer.task("a", fields={"obs": mr.Field(8, "uint8", dedupe=True, stack=2)})
    task.add_field("next_obs", mr.Field(8, "uint8"))
    assert task.fields["next_obs"].stack == 2 and buffer.task("a", fields=task.fields) is task


def test_more_environments_than_the_reach_get_a_warning(buffer):
    image_task(buffer, "large", capacity=10**6).writer(4096)
    with pytest.warns(errors.StorageWarning, match="up to 80 environments, not 256"):
        image_task(buffer, capacity=10_000).writer(256)
