"""No window or episode joins a step to one whose `next_obs` is not its `obs`."""

import threading

import numpy as np
import pytest

import mmreplay as mr
from mmreplay.errors import AmbiguityError, ArgumentError
from tests.helpers import assert_same, extra
from tests.sampling.test_roles import follow_advice

KINDS = {
    "plain": (mr.Field(3, "float32"), lambda x: np.full(3, x, np.float32)),
    "converted": (mr.Field(3, "float32"), lambda x: [x / 10] * 3),
    "compressed": (mr.Field(3, "int16", codec="zstd"), lambda x: np.full(3, x)),
    "deduplicated": (mr.Field(3, "uint8", dedupe=True), lambda x: np.full(3, x, np.uint8)),
    "mutable": (mr.Field(3, "float32", mutable=True), lambda x: np.full(3, x, np.float32)),
    "ragged": (mr.Field((None,), "int32"), lambda x: np.arange(x)),
    "text": (mr.Field((), str), lambda x: f"room {x}"),
    "jpeg": (mr.Field((16, 16, 3), "uint8", codec="jpeg"), lambda x: np.full((16, 16, 3), 8 * x, np.uint8)),
}


def windows(task, length=2):
    return task.read(view=mr.Sequence(length))["ids"].tolist()


@pytest.mark.parametrize("write", ["add", "extend"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_reset_without_a_flag_cuts_the_episode(buffer, kind, write):
    if kind == "jpeg":
        extra("simplejpeg")
    field, value = KINDS[kind]
    task = buffer.task("a", fields={"obs": field, "next_obs": field, "rewards": mr.Field((), "float32")})
    places = [1, 2, 3, 20, 21, 22]
    if write == "add":
        for x in places:
            task.add(obs=value(x), next_obs=value(x + 1), rewards=1)
    else:
        task.extend(obs=[value(x) for x in places], next_obs=[value(x + 1) for x in places], rewards=[1] * 6)
    assert windows(task) == [[0, 1], [1, 2], [3, 4], [4, 5]]
    batch = task.read([1], view=mr.NStep(3, 0.5))
    assert (batch["rewards"].tolist(), batch["discounts"].tolist()) == ([1.5], [0.25])


def test_one_part_of_a_group_is_enough(buffer):
    obs = {"same": np.zeros(4), "place": np.array([0, 1, 7, 8])}
    buffer.task("a").extend(obs=obs, next_obs=obs | {"place": obs["place"] + 1})
    assert windows(buffer["a"]) == [[0, 1], [2, 3]]


def test_equal_numbers_are_no_jump(buffer):
    task = buffer.task("a", fields={"obs": mr.Field(3, "float32"), "next_obs": mr.Field(3, "float64")})
    for zero in (0.0, -0.0, 0.0):
        task.add(obs=[np.nan, zero, 0.1], next_obs=[np.nan, zero, 0.1])
    assert windows(task, 3) == [[0, 1, 2]]


@pytest.mark.parametrize("other", ["complex64", "complex128", "float32"])
def test_complex_observations_are_compared_as_numbers(buffer, other):
    fields = {"obs": mr.Field(2, "complex128"), "next_obs": mr.Field(2, other)}
    obs = np.arange(12).reshape(6, 2) / 10 * (1 if other == "float32" else 1 + 2j)
    given = obs[:5].astype(complex)
    given[3, 1] += 1j  # This is the only jump.
    task = buffer.task("a", fields=fields)
    task.extend(obs=given, next_obs=obs[1:].astype(other))
    assert windows(task) == [[0, 1], [1, 2], [3, 4]]


def test_rows_of_several_environments_in_one_stream_are_refused(buffer):
    task, places = buffer.task("a"), 100 * np.arange(4)
    for step in range(10):
        task.extend(obs=places + step, next_obs=places + step + 1, rewards=np.ones(4))
    assert len(task.sample(8)["ids"]) == 8
    for call in (task.episodes, lambda: task.sample(8, view=mr.NStep(3, 0.9))):
        with pytest.raises(AmbiguityError, match=r"writer\(num_envs="):
            call()


def test_a_task_that_goes_wrong_later_is_refused_then(buffer):
    (task := buffer.task("a", capacity=100)).extend(obs=np.arange(100), next_obs=np.arange(100) + 1)
    task.sample(4, view=mr.Sequence(2))
    task.extend(obs=np.arange(80), next_obs=np.arange(80))
    with pytest.raises(AmbiguityError, match="in most steps"):
        task.sample(4, view=mr.Sequence(2))


def test_two_threads_on_one_stream_are_never_joined(buffer):
    task, turn = buffer.task("a"), threading.Barrier(2)
    task.add(obs=-1, next_obs=-1)

    def act(base):
        for step in range(400):
            task.add(obs=base + step, next_obs=base + step + 1)
            if step % 20 == 0:
                turn.wait()

    threads = [threading.Thread(target=act, args=(base,)) for base in (0, 1000)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    obs = task.read(view=mr.Sequence(3))["obs"]
    assert len(obs) and (np.diff(obs) == 1).all()


def test_noised_observations_can_be_allowed_before_or_afterwards(buffer):
    steps = {"obs": np.arange(8) + 0.01, "next_obs": np.arange(8) + 1.0, "terminals": np.arange(8) % 4 == 3}
    buffer.task("allowed", jumps="allow").extend(steps)
    assert buffer["allowed"].episodes()["lengths"].tolist() == [4, 4]
    buffer.task("a").extend(steps)
    with pytest.raises(ArgumentError, match=r"would stay so.*--jumps allow"):
        buffer.task("a", jumps="allow")
    with pytest.raises(AmbiguityError) as error:
        buffer["a"].episodes()
    with follow_advice(error) as repaired:
        assert repaired["a"].jumps == repaired["allowed"].jumps == "allow"
        assert_same(repaired["a"].episodes(), buffer["allowed"].episodes())


@pytest.mark.parametrize("kind", ["plain", "compressed", "text"])
def test_a_resumed_writer_compares_with_the_stored_step(buffer, kind):
    field, value = KINDS[kind]
    task = buffer.task("a", fields={"obs": field, "next_obs": field})
    with task.writer(2) as writer:
        writer.add(obs=[value(1), value(5)], next_obs=[value(2), value(6)])
        last_ids = writer.last_ids
    with task.writer(2, after=last_ids) as writer:
        writer.add(obs=[value(2), value(9)], next_obs=[value(3), value(10)])
    assert windows(task) == [[0, 2]]


def test_a_next_observation_that_is_added_later_must_fit_the_episodes(buffer):
    (task := buffer.task("a")).extend(obs=[0, 1, 7, 8])
    with pytest.raises(ArgumentError, match="step 2 is not the next_obs"):
        task.add_field("next_obs", mr.Field((), "int64"), [1, 2, 8, 9])
    assert list(task.fields) == ["obs"]


@pytest.mark.parametrize("codec", [None, "zstd"])
def test_the_default_of_a_new_next_obs_is_no_jump(buffer, codec):
    task = buffer.task("a", fields={"obs": mr.Field(2, "float32", codec=codec)})
    task.add(obs=[1, 1])
    task.add_field("next_obs", mr.Field(2, "float32", codec=codec, default=0))
    task.add(obs=[2, 2], next_obs=[3, 3])
    task.add(obs=[3, 3], next_obs=[4, 4])
    task.add(obs=[9, 9], next_obs=[9, 9])
    assert task.read(view=mr.Sequence(2))["ids"].tolist() == [[0, 1], [1, 2]]
