"""A learner that is killed beside two busy actors always finds its model and the buffer of one moment.

The learner checks that itself at each start, and checks each of its batches (see `learner.py`).
"""

import shutil
import signal
from contextlib import ExitStack

import numpy as np
import pytest

import mmreplay as mr
from tests.api.resuming import actors
from tests.api.resuming.kills import OF_A_REWIND, Journal, choose_kill
from tests.helpers import PATIENCE_S, eventually, finish, require, start

require("torch")
pytestmark = pytest.mark.slow

# For each machine, where its learners are killed. None is one that ends by itself.
MACHINES = [
    [None, None, "learning", "swapping", "taking", "sending"],
    ["learning", "rewind", "sending"],
    [None],
]


def kill_actor(process):
    process.kill()
    finish(process, -signal.SIGKILL)  # Any other status would be that of a crash.


def test_the_model_and_the_buffer_stay_a_pair(run_learner, tmp_path):
    path, journal, rng = tmp_path / "local/replay.zarr", Journal(tmp_path), np.random.default_rng(0)

    def start_learner(phase, names):
        kill = None
        if phase:
            survives = 0 if phase in OF_A_REWIND else 17 if phase == "learning" else 2
            # The first two learners have got through every phase, and later passes only have more to do.
            kill = choose_kill(rng, phase, survives, journal[f"calls in {phase}"][:2][-1])
        return run_learner("train_beside_actors", tmp_path, 100 if kill else 10, kill, names=names)

    def run_machine(phases, names, stack):
        starts = len(journal["began at"])
        learner = start_learner(phases[0], names)
        # On a new machine, the learner must fetch the buffer before any step is added.
        eventually(lambda: len(journal["began at"]) > starts or learner.done(), PATIENCE_S)
        processes = [start(actors.act, path, name) for name in names]
        for process in processes:
            stack.callback(kill_actor, process)
        reader = stack.enter_context(mr.open(path, "r"))["cart"]  # It stays open through the rewinds.
        for number, phase in enumerate(phases):
            (start_learner(phase, names) if number else learner).result()
            actors.wait_for_steps(reader, names)
            actors.check_draws(reader, journal["rewinds"][-1])
        assert all(process.is_alive() for process in processes)

    for machine, phases in enumerate(MACHINES):
        if machine:
            shutil.rmtree(path.parent)
        with ExitStack() as stack:
            run_machine(phases, [2 * machine, 2 * machine + 1], stack)
        with mr.open(path) as buffer:
            rewinds = journal["rewinds"][-1]
            actors.check_all(buffer["cart"], rewinds)
            terminals = buffer["cart"].read(fields=["terminals"])["terminals"]
            assert buffer.verify() == []

    assert journal["killed inside"] == [phase for phases in MACHINES for phase in phases if phase]
    assert (np.diff(journal["began at"]) > 0).all()
    assert not all(journal["was a pair already"]), "the rewinds should have had something to take back"
    assert not all(terminals[stop - 1] for stop, _, _ in rewinds), "some rewind should have cut an episode"
