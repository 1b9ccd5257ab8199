"""Killing a learner's process at a chosen moment, which is counted in function calls and not in time."""

import json
import signal
import sys
from functools import partial
from typing import NamedTuple

import mmreplay as mr
from mmreplay._engine.copies.checkpoints import remote, rewinding, taking
from tests.helpers import die, finish, start

PHASES = {
    "taking": (taking, "take_checkpoint"),
    "sending": (remote, "send_checkpoint"),
    "rewind": (mr.Buffer, "rewind"),
    "fetching": (remote, "fetch_checkpoint"),
    "swapping": (rewinding, "swap_in"),
}
OF_A_REWIND = ("rewind", "fetching", "swapping")


class Kill(NamedTuple):
    """The process gets through `phase` `survives` times, and then dies after `calls` calls inside it."""

    phase: str
    survives: int
    calls: int


class Journal:
    """What a run's processes have done, in a file that outlasts them."""

    def __init__(self, folder):
        folder.mkdir(exist_ok=True)
        self.file = folder / "journal"
        self.file.touch()

    def add(self, event, value):
        with open(self.file, "a") as opened:
            opened.write(json.dumps([event, value]) + "\n")

    def __getitem__(self, event):
        """Return the values of one kind of event, oldest first."""
        lines = self.file.read_text().split("\n")[:-1]
        return [value for each, value in map(json.loads, lines) if each == event]


def watch(journal, kill, phases):
    """From now on, write down how many calls each pass through a phase makes, and carry out the kill."""
    for phase, (owner, name) in phases.items():
        own_kill = kill if kill and kill.phase == phase else None
        setattr(owner, name, _watched(getattr(owner, name), phase, journal, own_kill))


def _watched(function, phase, journal, kill):
    passes = 0

    def watched(*arguments, **options):
        nonlocal passes
        fatal = kill.calls if kill and passes >= kill.survives else None
        passes, calls, count_outer = passes + 1, 0, sys.getprofile()

        def count(frame, event, argument):
            nonlocal calls
            if count_outer:
                count_outer(frame, event, argument)
            calls += 1
            if calls == fatal:
                journal.add("killed inside", phase)
                die()

        sys.setprofile(count)
        try:
            return function(*arguments, **options)
        finally:
            sys.setprofile(count_outer)
            journal.add(f"calls in {phase}", calls)

    return watched


def choose_kill(rng, phase, survives, rehearsed_calls):
    """Return a kill at a random point of a phase that has made that many calls before."""
    return Kill(phase, survives, int(rng.uniform(0.05, 0.9) * rehearsed_calls))


def run_in_fork(name, folder, steps, kill=None, **options):
    """Call that function of `learner.py` in a forked child, which must end by the kill if there is one."""
    from tests.api.resuming import learner

    finish(
        start(partial(getattr(learner, name), folder, steps, kill, **options)), -signal.SIGKILL if kill else 0
    )
