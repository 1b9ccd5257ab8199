"""A reading is tested against the data: the import is right, or it says why not."""

import contextlib
import importlib.util
import pickle

import numpy as np
import pytest

import mmreplay as mr
from mmreplay.errors import AmbiguityError, FormatError
from mmreplay.formats import import_data
from mmreplay.formats._containers import columns, pickles, scratch
from mmreplay.formats._importing import passes
from tests.formats.data import imported, without
from tests.formats.layouts import (
    SAVERS,
    assert_episodes,
    in_turns,
    joined,
    padded,
    random_episodes,
    refused,
    saved,
    taken,
)


@pytest.fixture(autouse=True)
def tiny_blocks(monkeypatch):
    for module in (columns, scratch, passes, pickles):
        monkeypatch.setattr(module, "BLOCK_BYTES", 200)
    if importlib.util.find_spec("pyarrow"):
        monkeypatch.setattr("mmreplay.formats._containers.arrow.BLOCK_BYTES", 200)


@pytest.fixture
def episodes():
    return random_episodes(np.random.default_rng(0), (5, 8, 4, 6))


@pytest.fixture
def equal():
    return random_episodes(np.random.default_rng(1), (6,) * 4)


def laid_out(rng):
    """(arrays, whole episodes, unfinished ones, whether only one reading can fit)."""
    envs, is_discrete = rng.choice([1, 1, 2, 5]), rng.random() < 0.2
    lengths = rng.integers(3, 12, (envs, rng.integers(2, 5)))
    episodes = random_episodes(rng, lengths.ravel(), *rng.integers(2, 13, 2), is_discrete)
    order = rng.choice(["turns", "runs", "ring", "shuffled", "padded"] if not is_discrete else ["turns"])
    streams = [joined(episodes[env * lengths.shape[1] :][: lengths.shape[1]]) for env in range(envs)]
    if order == "padded":
        streams = [joined([padded(episode, 14) for episode in episodes])]
    elif order == "turns":
        streams = [taken(stream, slice(lengths.sum(axis=1).min())) for stream in streams]
    elif rng.random() < 0.5:
        streams = [taken(stream, slice(-2)) for stream in streams]
    arrays = in_turns(streams, rng.integers(2, 6) if order == "runs" else 1)
    count = len(arrays["done"])
    if (order, envs) == ("ring", 1):  # It wraps inside an episode: otherwise its seam looks like a reset.
        arrays = taken(arrays, np.roll(np.arange(count), 1 + arrays["done"][[-2, -3]].argmin()))
    elif order in ("ring", "shuffled"):
        arrays = taken(arrays, rng.permutation(count))
    kept = [taken(episode, np.isin(episode["rewards"], arrays["rewards"])) for episode in episodes]
    if is_inverted := rng.random() < 0.25:
        arrays["done"] = 1.0 - arrays["done"]
    whole, tails = ([e for e in kept if len(e["done"]) and e["done"][-1] == ends] for ends in (True, False))
    return (
        arrays,
        whole,
        tails,
        not is_inverted or (order in ("turns", "padded") and not is_discrete and whole),
    )


@pytest.mark.parametrize("name", SAVERS)
@pytest.mark.slow
def test_no_combination_of_layouts_gives_a_wrong_task(tmp_path, name):
    for seed in range(8):
        arrays, whole, tails, is_plain = laid_out(np.random.default_rng([seed, *name.encode()]))
        with contextlib.nullcontext() if is_plain else contextlib.suppress(FormatError):
            assert_episodes(saved(tmp_path, arrays, name), whole, tails)


def test_environments_that_take_turns(tmp_path, equal):
    arrays = in_turns([joined(equal[:2]), joined(equal[2:])])
    assert assert_episodes(saved(tmp_path, arrays), equal).layout == {"envs": 2}
    assert (
        imported(saved(tmp_path, arrays), "flat", envs=1)[1]["rewards"].tolist() == arrays["rewards"].tolist()
    )
    blind = without(arrays, "next_obs")
    assert_episodes(saved(tmp_path, blind), equal, lacks=["next_obs"], envs=2)
    assert_episodes(saved(tmp_path, blind | {"env_id": np.arange(24) % 2}), equal, lacks=["next_obs"])
    numbered = without(blind, "done") | {"episode_id": (arrays["rewards"] - 1) // 6}
    assert_episodes(saved(tmp_path, numbered), equal, lacks=["next_obs"])


def test_turns_without_next_obs_are_noticed_if_the_motion_is_smooth(tmp_path):
    paths = np.random.default_rng(0).normal(size=(60, 3, 2)).cumsum(axis=0) + 50 * np.arange(3)[:, None]
    file = saved(tmp_path, {"obs": paths.reshape(-1, 2), "actions": np.ones(180), "rewards": np.ones(180)})
    refused(file, "--envs 3")
    np.testing.assert_equal(imported(file, "flat", envs=3)[1]["obs"][60:120], paths[:, 1])
    swinging = np.stack([np.arange(180) / 1000, np.arange(180) % 2], axis=1)
    assert imported(saved(tmp_path, {"obs": swinging, "actions": np.ones(180)}), "flat")[0].steps == 180


def test_transitions_of_several_steps_are_not_taken_for_environments(tmp_path):
    episodes = random_episodes(np.random.default_rng(0), (20, 30, 25))
    for episode in episodes:
        ahead = np.minimum(np.arange(count := len(episode["done"])) + 2, count - 1)
        episode |= {"next_obs": episode["next_obs"][ahead], "done": episode["done"][ahead]}
    refused(saved(tmp_path, joined(episodes)), "transitions of 3 steps")


def test_a_sample_of_transitions(tmp_path):
    rng = np.random.default_rng(0)
    arrays = taken(joined(random_episodes(rng, (200, 200))), rng.permutation(400)[:30])
    file = saved(tmp_path, arrays)
    assert "--shuffled" in str(import_data(file, tmp_path / "untold").notes)
    with mr.open(tmp_path / "untold", "r") as untold, pytest.raises(AmbiguityError, match="--shuffled"):
        assert sorted(untold["a"].read()["rewards"]) == sorted(arrays["rewards"])
        untold["a"].sample(1, view=mr.NStep(3, 1.0))
    import_data(file, tmp_path / "buffer", shuffled=True)
    batch = mr.open(tmp_path / "buffer", "r")["a"].read(view=mr.NStep(3, 1.0))
    assert (batch["rewards"] == arrays["rewards"]).all() and (batch["next_obs"] == arrays["next_obs"]).all()


def test_episodes_whose_next_obs_is_something_else(tmp_path, episodes):
    (file := tmp_path / "a.pkl").write_bytes(pickle.dumps([e | {"next_obs": -e["obs"]} for e in episodes]))
    assert "of 19 steps inside episodes, 19 have" in str(import_data(file, tmp_path / "untold").notes)
    with pytest.raises(AmbiguityError, match="--jumps allow"):
        mr.open(tmp_path / "untold", "r")["a"].episodes()
    assert imported(file, "lists", envs=1)[0].episodes == 4


def test_flags_that_mean_something_else(tmp_path, episodes):
    arrays = joined(episodes)
    inverted = arrays | {"done": ~arrays["done"]}
    assert assert_episodes(saved(tmp_path, inverted), episodes).layout == {"map": {"done": "not_done"}}
    assert imported(saved(tmp_path, inverted), "flat", map={"done": "done"})[0].terminated == 19
    refused(blind := saved(tmp_path, without(inverted, "next_obs")), "--map done=not_done")
    assert_episodes(blind, episodes, lacks=["next_obs"], map={"done": "not_done"})
    late = arrays | {"done": np.roll(arrays["done"], 1) & (np.arange(23) > 0)}
    assert_episodes(saved(tmp_path, late), episodes[:3], episodes[3:])


def test_a_terminal_that_only_marks_the_goal(tmp_path, episodes):
    arrays = joined(episodes)
    near = np.concatenate([np.arange(len(episode["done"]))[::-1] < 3 for episode in episodes])
    maze = without(arrays, "done") | {"terminals": near, "timeouts": arrays["done"]}
    assert assert_episodes(file := saved(tmp_path, maze), episodes).terminated == 0
    assert (imported(file, "flat")[1]["at_goal"] == near).all()
    refused(blind := saved(tmp_path, without(maze, "next_obs")), "--map terminals=at_goal")
    assert_episodes(blind, episodes, lacks=["next_obs"], map={"terminals": "at_goal"})


def test_a_few_repeated_rows_are_no_padding(tmp_path):
    episodes = random_episodes(np.random.default_rng(0), range(5, 15))
    arrays = without(joined([padded(episodes[0], 6), *episodes[1:]]), "next_obs")
    assert imported(saved(tmp_path, arrays), "flat")[0].steps == 96


def test_episodes_of_one_step(tmp_path):
    bandit = random_episodes(np.random.default_rng(0), [1] * 20)
    refused(file := saved(tmp_path, joined(bandit)), "20 of the 20 episodes .* one step")
    assert_episodes(file, bandit, envs=1)
    assert_episodes(file, bandit, map={"done": "done"})


@pytest.mark.parametrize("contexts", [1, 1000])
@pytest.mark.parametrize("lacks", [(), ("next_obs",), ("rewards",)])
def test_a_bandit_whose_observation_stays_is_no_padding(tmp_path, contexts, lacks):
    obs = np.resize(np.random.default_rng(0).random((contexts, 3)), (1000, 3))
    arrays = {"obs": obs, "actions": np.arange(1000) % 2, "rewards": np.zeros(1000), "next_obs": obs}
    file = saved(tmp_path, without(arrays, *lacks) | {"done": np.ones(1000, bool)})
    with pytest.raises(FormatError, match="one step") as refusal:
        import_data(file, tmp_path / "refused")
    remedy = {"envs": 1} if "--envs 1" in str(refusal.value) else {"map": {"done": "done"}}
    done, _ = imported(file, "flat", **remedy)
    assert (done.steps, done.terminated) == (1000, 1000)


@pytest.mark.parametrize("own", ["obs", "rewards"])
def test_short_episodes_with_values_of_their_own_are_no_padding(tmp_path, own):
    episodes = random_episodes(np.random.default_rng(0), (5, 1) * 2)
    for before, short in zip(episodes[::2], episodes[1::2], strict=True):
        short["obs"] = short["obs"] if own == "obs" else before["obs"][-1:]
        short |= {"next_obs": short["obs"], "rewards": short["rewards"] * (own == "rewards")}
    assert imported(saved(tmp_path, joined(episodes)), "flat")[0].steps == 12


def test_a_constant_observation_shows_no_run_that_goes_on(tmp_path):
    arrays = {name: np.ones(100) for name in ("obs", "actions", "rewards", "next_obs", "terminals")}
    file = saved(tmp_path, arrays | {"timeouts": np.arange(100) % 50 == 49})
    refused(file, "--map terminals=terminals")
    assert imported(file, "flat", map={"terminals": "terminals"})[0].terminated == 100


@pytest.mark.parametrize("is_open", [False, True])
def test_one_more_row_for_each_episode(tmp_path, episodes, is_open):
    episodes[-1]["done"][-1] = not is_open
    longer = np.concatenate([np.vstack([episode["obs"], episode["next_obs"][-1:]]) for episode in episodes])
    file = saved(tmp_path, without(joined(episodes), "next_obs") | {"obs": longer, "qpos": -longer})
    assert_episodes(file, episodes[: 4 - is_open], episodes[4 - is_open :])
    np.testing.assert_equal(imported(file, "flat")[1]["next_qpos"], -joined(episodes)["next_obs"])


def test_two_leading_axes(tmp_path, equal, episodes):
    by_episode = joined(equal, np.stack)
    by_env = {name: array.swapaxes(0, 1) for name, array in by_episode.items()}
    longer = np.concatenate([by_episode["obs"], by_episode["next_obs"][:, -1:]], axis=1)
    for arrays in (
        by_episode,
        by_env,
        without(by_episode, "done"),
        without(by_episode, "next_obs") | {"obs": longer},
        by_episode | {"done": np.ones(4, bool)},
        joined([padded(episode, 9) for episode in equal], np.stack),
    ):
        assert_episodes(saved(tmp_path, arrays), equal)
    streams = joined([taken(joined(episodes[:2]), slice(9)), taken(joined(episodes[2:]), slice(9))], np.stack)
    assert_episodes(
        saved(tmp_path, streams), episodes[::2], [taken(episodes[1], slice(4)), taken(episodes[3], slice(5))]
    )
    refused(file := saved(tmp_path, without(by_episode, "rewards", "next_obs", "done")), "--second-axis")
    assert imported(file, "flat", second_axis="steps")[0].episodes == 4
    assert imported(file, "flat", second_axis="values")[1]["obs"].shape == (4, 6, 3)


def test_agents_with_one_flag_keep_their_axis(tmp_path, episodes):
    arrays = {name: np.stack([a, -a], 1) if name != "done" else a for name, a in joined(episodes).items()}
    assert imported(saved(tmp_path, arrays), "flat")[1]["rewards"].shape == (23, 2)


def test_lists_of_steps(tmp_path, episodes):
    def dumped(value):
        (file := tmp_path / "a.pkl").write_bytes(pickle.dumps(value))
        return file

    steps = list(zip(*joined(episodes).values(), strict=True))
    ring = dumped({"memory": steps[-3:] + steps[:-3], "position": 3})
    assert imported(ring, "lists")[1]["rewards"].tolist() == joined(episodes)["rewards"].tolist()
    assert_episodes(dumped(steps[:-2]), episodes[:3], [taken(episodes[3], slice(4))])
    assert_episodes(dumped([step[:4] for step in steps]), episodes[:3], episodes[3:])
    for episode in episodes:
        episode["next_obs"][-1] = episode["obs"][-1]
    assert (
        assert_episodes(dumped([(s, a, None if d else n, r) for s, a, r, n, d in steps]), episodes).terminated
        == 4
    )
    named = [{"s": s, "a": a, "r": r, "s2": None if d else n, "d": d} for s, a, r, n, d in steps]
    assert_episodes(dumped(named), episodes)


def test_what_deriving_next_obs_loses_is_said_in_figures(tmp_path, episodes):
    arrays = without(joined(episodes), "next_obs")
    done, _ = imported(
        saved(tmp_path, arrays | {"rewards": 2.5 * arrays["done"]}), "flat", derive_next_obs=True
    )
    assert "4 steps, 4 of them terminal, with rewards of 10 out of 10" in done.notes[-1]


def walks(flag, offset):
    """Twenty smooth episodes of 30 steps. A step's action is the number of its episode."""
    rng = np.random.default_rng(0)
    obs = np.arange(20)[:, None, None] + rng.normal(0, 0.01, (20, 30, 3)).cumsum(axis=1)
    marks = np.isin(np.arange(600), np.arange(29, 590, 30) + offset)
    return {"obs": obs.reshape(600, 3), "actions": np.arange(600) // 30, "rewards": np.ones(600), flag: marks}


@pytest.mark.parametrize("flag", ["timeouts", "done"])
@pytest.mark.parametrize("offset", [-1, 0, 1])
def test_flags_that_are_one_row_off_the_resets(tmp_path, flag, offset):
    file = saved(tmp_path, walks(flag, offset))
    shift = {"shift": {flag: -offset}} if offset else {}
    if (flag, offset) == ("done", -1):  # The row after it may be a step, or only the last observation.
        refused(file, "before the observation leaps, 19 times from row 29 on.*--shift done=1 --last-obs row")
        done, stored = imported(file, "flat", **shift, last_obs="row")
        assert (done.steps, done.terminated) == (580, 19)
    else:
        assert imported(file, "flat")[0].layout.get("shift") == shift.get("shift")
    _, stored = imported(file, "flat", derive_next_obs=True, **shift)
    assert np.abs(stored["next_obs"] - stored["obs"]).max() < 0.1
    _, stored = imported(file, "flat", **shift)
    assert np.flatnonzero(stored["terminals"] | stored["truncations"]).tolist() == [*range(29, 590, 30)]


def test_derived_transitions_that_leap_are_counted(tmp_path):
    for arrays, chosen in (
        (walks("timeouts", 1), {"timeouts": "truncations"}),
        (without(walks("timeouts", 0), "timeouts"), {}),
    ):
        done, _ = imported(saved(tmp_path, arrays), "flat", derive_next_obs=True, map=chosen)
        assert any(note.startswith("in 19 steps, obs moves") for note in done.notes)


def test_a_flag_that_may_be_inverted_among_rows_in_no_order(tmp_path):
    rng = np.random.default_rng(0)
    arrays = taken(joined(random_episodes(rng, (4,) * 100)), rng.permutation(400)[:40])
    refused(file := saved(tmp_path, arrays | {"done": ~arrays["done"]}), "most rows.*--map done=not_done")
    assert import_data(file, tmp_path / "told", map={"done": "not_done"}).terminated == arrays["done"].sum()
