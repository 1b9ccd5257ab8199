"""A batch depends only on the stored steps, the random state and the call's meaning."""

import copy

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mmreplay as mr
from mmreplay._util.trees import flatten
from tests.helpers import assert_same
from tests.sampling.expected import views

KINDS = {
    "plain": {},
    "zstd": {"codec": "zstd"},
    "dedupe": {"dedupe": True, "stack": 2},
    "mutable": {"mutable": True},
}


def distance(achieved, desired):
    return np.abs(achieved - desired).sum(axis=1)


all_views = (
    st.none() | views | st.builds(mr.Hindsight, st.just(distance), st.sampled_from(["future", "final"]))
)
picks = st.sampled_from([lambda: None, lambda: mr.Recent(25), mr.Shuffled, mr.Prioritized])


@pytest.fixture(
    scope="module", params=[(kind, is_open) for kind in KINDS for is_open in (True, False)], ids=str
)
def handles(request, tmp_path_factory):
    """A writing and a reading buffer. Both tasks have evicted some steps of four environments."""
    (kind, is_open), random = request.param, np.random.default_rng(0)
    goals = dict.fromkeys(["achieved_goal", "desired_goal"], mr.Field(2, "float32", **KINDS[kind]))
    flag, number = mr.Field((), "bool"), mr.Field((), "float32")
    fields = {"next_obs": goals, "actions": number, "obs": goals, "terminals": flag, "rewards": number}
    with mr.open(path := tmp_path_factory.mktemp("steps")) as buffer, mr.open(path, "r") as reader:
        writers = [buffer.task(name, capacity=60, fields=fields).writer(4) for name in "ab"]
        for name, writer in zip("ab", writers, strict=True):
            obs = {key: random.random((21, 4, 2)) for key in goals}
            writer.extend(
                obs={key: array[:-1] for key, array in obs.items()},
                next_obs={key: array[1:] for key, array in obs.items()},
                actions=random.random((20, 4)),
                rewards=random.random((20, 4)),
                terminals=random.random((20, 4)) < 0.15,
            )
            buffer[name].prioritize()
            buffer[name].update_priorities(np.arange(80), random.integers(0, 4, 80))
            is_open or writer.close()
        yield buffer, reader


@settings(max_examples=60)
@given(
    all_views,
    picks,
    st.integers(0, 999),
    st.sampled_from([1, 7, 64]),
    st.sampled_from([None, {}, {"a": 1, "b": 2}]),
)
@pytest.mark.slow
def test_every_way_to_ask_gives_the_same_batch(handles, view, make_pick, seed, count, mix):
    def draw(buffer, **options):
        """The leaves in their order, and the random state afterwards."""
        buffer.rng_state = np.random.PCG64(seed).state
        source = buffer["a"] if mix is None else buffer
        batch = source.sample(count, view=view, pick=make_pick(), **options, **({"mix": mix} if mix else {}))
        return batch, buffer.rng_state

    buffer, reader = handles
    try:
        expected, state = draw(buffer)
    except mr.errors.EmptyError:
        with pytest.raises(mr.errors.EmptyError):
            draw(reader, fields=["rewards"])
        return
    for array in flatten(out := copy.deepcopy(expected)).values():
        array[...] = 1
    with mr.open(buffer.path, "r") as fresh:
        found = [
            draw(fresh),
            draw(reader),
            draw(buffer, fields=list(buffer["a"].fields)),
            draw(reader, out=out),
        ]
    for batch, state_after in found:
        assert_same(batch, expected)
        assert (list(flatten(batch)), state_after) == (list(flatten(expected)), state)
    for names in ([], ["actions"], [("obs", "desired_goal"), "rewards"]):
        part, state_after = draw(buffer, fields=names)
        whole = flatten(expected)
        assert_same(flatten(part), {path: whole[path] for path in flatten(part)})
        assert (list(flatten(part)), state_after) == (
            [path for path in whole if path in flatten(part)],
            state,
        )


def test_the_keys_keep_their_order_from_batch_to_batch(handles):
    assert len({tuple(flatten(handles[0]["a"].sample(4, view=mr.NStep(3, 0.9)))) for _ in range(200)}) == 1


def test_out_must_not_hold_an_array_twice(handles):
    out = handles[0]["a"].sample(4)
    with pytest.raises(mr.errors.ArgumentError, match="one array under two names"):
        handles[0]["a"].sample(4, out=out | {"rewards": out["actions"]})
