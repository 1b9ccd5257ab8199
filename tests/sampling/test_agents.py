"""`ends=`, and n-step transitions by agent against a plain list."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mmreplay as mr
from mmreplay.errors import ArgumentError
from tests.helpers import assert_same, extra, run_and_die

FLAGS = np.array([[0, 0], [1, 0], [1, 1], [0, 0], [0, 1], [1, 1]], bool)
LENGTHS = {"any": [2, 1, 2, 1], "all": [3, 3]}


@pytest.mark.parametrize("ends", LENGTHS)
@pytest.mark.parametrize("flags", [FLAGS, {"a": FLAGS[:, 0], "b": FLAGS[:, 1]}], ids=["array", "dict"])
def test_the_rule_is_obeyed_in_silence_by_every_copy(path, tmp_path, flags, ends):
    from mmreplay.formats import export_data, import_data

    run_and_die(path, lambda buffer: buffer.task("a", ends=ends))
    with mr.open(path) as buffer:
        buffer["a"].extend(obs=np.arange(6.0), actions=np.ones(6), terminals=flags)
        buffer.task("copy").extend_from(buffer["a"])
        buffer.snapshot(tmp_path / "snapshot")
        buffer.backup(tmp_path / "backup")
        assert buffer["copy"].ends == ends and buffer.task("plain").ends is None
    mr.restore(tmp_path / "backup", tmp_path / "restored").close()
    assert mr.repair(path, tmp_path / "repaired") == []
    for place in (path, *(tmp_path / name for name in ("snapshot", "restored", "repaired"))):
        with mr.open(place) as buffer:
            (task := buffer.task("a", ends=ends)).extend(
                obs=np.arange(6.0), actions=np.ones(6), terminals=flags
            )
            assert task.episodes()["lengths"].tolist() == LENGTHS[ends] * 2
            assert task.episodes()["terminated"].all()
    export_data(path, tmp_path / "out.npz", format="npz", task="copy")
    import_data(tmp_path / "out.npz", path, task="imported")
    with mr.open(path) as buffer:
        assert buffer["imported"].episodes()["lengths"].tolist() == LENGTHS[ends]


def test_a_rule_that_contradicts_the_stored_steps_is_refused(buffer):
    (task := buffer.task("a")).extend(rewards=FLAGS * 1.0, terminals=FLAGS)
    with pytest.raises(ArgumentError, match=r"would not end its episode.*mmreplay repair"):
        buffer.task("a", ends="all")
    assert buffer.task("a", ends="any").ends == "any"
    with pytest.raises(ArgumentError, match="stored as 'any'"):
        buffer.task("a", ends="all")
    for odd in ("ALL", True, ["any"]):
        with pytest.raises(ArgumentError, match='"any" or "all"'):
            buffer.task("new", ends=odd)
    (other := buffer.task("b", ends="all")).extend(rewards=FLAGS * 1.0, terminals=FLAGS)
    with pytest.raises(ArgumentError, match="differ in roles, ends or jumps"):
        other.extend_from(task)
    with pytest.raises(ArgumentError, match="sample them apart"):
        mr.Mix({task: 1, other: 1}).sample(4, view=mr.NStep(2, 0.5))
    assert (buffer.tasks, len(other)) == (["a", "b"], 6)


def transition(steps, first, agent, n, gamma):
    """(sum, the last step's number, discount) for an agent, or with None for the team."""
    total, weight = 0.0, 1.0
    for number in range(first, min(first + n, len(steps["rewards"]))):
        total, weight = total + weight * steps["rewards"][number, agent or 0], weight * gamma
        agents = slice(None) if agent is None else agent
        if (steps["terminals"] | steps["truncations"])[number, agents].all():
            break
    return total, number, weight * (not steps["terminals"][number, agents].all())


@settings(max_examples=40)
@given(st.integers(0, 99), st.sampled_from([1, 2, 5, 1000]), st.sampled_from(["dict", "array", "column"]))
def test_each_agents_sum_stops_at_its_end(tmp_path_factory, seed, n, form):
    rng = np.random.default_rng(seed)
    steps = {name: rng.random((40, 3)) < 0.3 for name in ("terminals", "truncations")}
    steps |= {"rewards": rng.integers(9, size=(40, 3)) * 1.0, "next_obs": rng.random((40, 3, 2), np.float32)}
    steps["terminals"][-1] = True

    def stored(array):
        if form == "dict":
            return {name: array[:, agent] for agent, name in enumerate("abc")}
        return array[..., None] if form == "column" else array

    def joined(values):
        return (
            np.stack([*values.values()], 1)
            if form == "dict"
            else values[..., 0]
            if form == "column"
            else values
        )

    with mr.open(tmp_path_factory.mktemp("agents"), sync_every=None) as buffer:
        task, view = buffer.task("a", ends="all"), mr.NStep(n, 0.5)
        task.extend(
            {name: stored(array) for name, array in steps.items()}, next_state=np.arange(120).reshape(40, 3)
        )
        batch = task.read(view=view)
        assert_same(task.read(np.arange(40).reshape(4, 10), view=view)["ids"], batch["ids"].reshape(4, 10))
        assert_same(task.read(view=view, fields="rewards")["rewards"], batch["rewards"])
        assert task.sample(0, view=view).keys() == batch.keys()
    for first in range(40):
        _, last, discount = transition(steps, first, None, n, 0.5)
        assert (batch["next_state"][first, 0], batch["discounts"][first].item()) == (3 * last, discount)
        for agent in range(3):
            total, last, discount = transition(steps, first, agent, n, 0.5)
            assert joined(batch["rewards"])[first, agent] == total
            assert joined(batch["agent_discounts"])[first, agent] == discount
            for name in ("next_obs", "terminals", "truncations"):
                assert_same(joined(batch[name])[first, agent], steps[name][last, agent])


@pytest.mark.parametrize("resident", [False, True])
def test_through_out_a_mix_and_a_device(buffer, resident):
    extra("torch")
    from mmreplay.integrations.torch import OnDevice

    for name in "ab":
        buffer.task(name, ends="all").extend(
            rewards=np.ones((6, 2)), next_obs=FLAGS.cumsum(0), terminals=FLAGS
        )
    view, task = mr.NStep(3, 0.5), buffer["a"]
    whole = task.read(view=view)
    assert whole["agent_discounts"].tolist() == [[0, 0]] * 6 and whole["rewards"][0].tolist() == [1.5, 1.75]
    batches = [
        task.sample(9, view=view, out=task.sample(9, view=view)),
        mr.Mix({task: 1, buffer["b"]: 2}).sample(9, view=view),
        {k: v.numpy() for k, v in OnDevice(task, "cpu", resident=resident).sample(9, view=view).items()},
    ]
    for batch in batches:
        assert_same(
            {name: batch[name] for name in whole}, {name: whole[name][batch["ids"]] for name in whole}
        )


@pytest.mark.parametrize(
    "flags",
    [
        {
            "terminals": {"a": [0, 0], "b": [0, 0], "__all__": [0, 1]},
            "truncations": {"a": [1, 1], "b": [0, 0]},
        },
        {"terminals": [0, 1], "truncations": {"a": [1, 1], "b": [0, 0]}},
    ],
)
def test_a_terminal_of_all_is_one_for_each_agent_that_is_left(buffer, flags):
    (task := buffer.task("a")).extend(flags, rewards=dict.fromkeys("ab", np.ones((2, 1))))
    batch = task.read([0], view=mr.NStep(3, 0.5), fields="rewards")
    assert {name: own.tolist() for name, own in batch["agent_discounts"].items()} == {
        "a": [[0.5]],
        "b": [[0]],
    }


def test_a_copy_that_is_refused_sets_no_rule_and_exported_flags_are_asked_about(buffer):
    (source := buffer.task("a", ends="all")).extend(terminals=FLAGS)
    other = buffer.task("b", fields={"rewards": mr.Field((), "f4"), "agent_terminals": mr.Field(2, "?")})
    with pytest.raises(ArgumentError):
        other.extend_from(source)
    other.add(rewards=1, agent_terminals=[True, False]), other.end_episode()
    with pytest.raises(mr.errors.AmbiguityError, match="would stop no agent's sum"):
        other.sample(1, view=mr.NStep(2, 1))
    assert other.ends is None
