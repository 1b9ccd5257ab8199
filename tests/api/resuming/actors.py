"""Actors that number their steps, and checks for any step or link that a rewind should have removed."""

import itertools
from typing import NamedTuple

import gymnasium as gym
import numpy as np

import mmreplay as mr
from tests.helpers import PATIENCE_S, eventually

FIELDS = {
    "obs": mr.Field(4, "float32"),
    "actions": mr.Field((), "int64"),
    "rewards": mr.Field((), "float32"),
    "next_obs": mr.Field(4, "float32"),
    "terminals": mr.Field((), "bool"),
    "truncations": mr.Field((), "bool"),
    "last_target": mr.Field((), "float32", default=0, mutable=True),
}
NUMBERS = {"actor": mr.Field((), "int8"), "serial": mr.Field((), "int64")}
MOST_ACTORS = 8


class Rewind(NamedTuple):
    """What the learner has noted round one rewind."""

    stop: int  # The checkpoint's.
    newest: list  # Each actor's newest serial shortly before the rewind, or -1.
    unseen: int  # How many more steps the actors have added between that look and the rewind.


def attach(buffer):
    # If jumps cut episodes, they would hide a rewind that had failed to.
    task = buffer.task("cart", fields=FIELDS | NUMBERS, jumps="allow")
    task.prioritize(0.6)
    return task


def act(path, name):
    """Add steps without a pause, for ever. An even-numbered actor uses `task.add`, an odd one a writer."""
    task, env, rng = attach(mr.open(path)), gym.make("CartPole-v1"), np.random.default_rng(name)
    stream, obs = task.writer() if name % 2 else task, env.reset(seed=name)[0]
    for serial in itertools.count():
        action = rng.integers(2)
        next_obs, reward, terminal, truncation, _ = env.step(action)
        step = dict(zip(FIELDS, (obs, action, reward, next_obs, terminal, truncation), strict=False))
        stream.add(step, actor=name, serial=serial)
        obs = env.reset()[0] if terminal or truncation else next_obs


def newest_serials(steps):
    return [int(steps["serial"][steps["actor"] == name].max(initial=-1)) for name in range(MOST_ACTORS)]


def wait_for_steps(task, names):
    """Wait until each of those actors has added several more episodes."""
    first = task.stop

    def have_all_added():
        authors = task.read(np.arange(first, task.stop), fields=["actor"])["actor"]
        return (np.bincount(authors, minlength=MOST_ACTORS)[names] > 200).all()

    eventually(have_all_added, PATIENCE_S)


def assert_each_step_is_in_one_place(task, rewind, names):
    """The actors' first steps after a rewind are the first that its undo lacks: none is in both, or lost."""
    later = task.read(np.arange(rewind.stop, task.stop), fields=list(NUMBERS))
    skipped = [later["serial"][later["actor"] == name][0] - rewind.newest[name] - 1 for name in names]
    assert min(skipped) >= 0 and sum(skipped) == rewind.unseen


def assert_none_abandoned(batch, rewinds):
    for stop, newest, _ in rewinds:
        is_later = batch["ids"] >= stop
        assert (batch["serial"][is_later] > np.array(newest)[batch["actor"][is_later]]).all()


def assert_unbroken(windows, rewinds):
    """Each row has consecutive steps of one actor, which lie on one side of each rewind."""
    assert_none_abandoned(windows, rewinds)
    ids = windows["ids"]
    is_linked = (ids[:, :-1] >= 0) & (ids[:, 1:] >= 0)
    assert is_linked.any()
    assert (np.diff(windows["serial"])[is_linked] == 1).all()
    assert not np.diff(windows["actor"])[is_linked].any()
    for stop, _, _ in rewinds:
        assert not np.diff(ids >= stop)[is_linked].any()


def check_draws(source, rewinds):
    for view, pick in ((mr.Episode(), mr.Prioritized()), (mr.Sequence(8, cross_episodes=True), None)):
        assert_unbroken(source.sample(32, view=view, pick=pick, fields=list(NUMBERS)), rewinds)


def check_all(task, rewinds):
    """Check every link between two steps, and every episode that has ended."""
    for view in (mr.Sequence(2, cross_episodes=True), mr.Episode()):
        assert_unbroken(task.read(view=view, fields=list(NUMBERS)), rewinds)
