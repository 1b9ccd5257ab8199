"""A PyTorch learner that is killed again and again ends with the weights of one that was left alone."""

import shutil
from statistics import median_low

import numpy as np
import pytest

from tests.api.resuming.kills import OF_A_REWIND, Journal, Kill, choose_kill
from tests.helpers import require

require("torch")
pytestmark = pytest.mark.slow

STEPS = 350
# Where each kill strikes, and whether the local disk is wiped after it.
FIRST_KILLS = [("taking", False), ("sending", True), ("sending", False)]  # None has a checkpoint behind it.
LATER_KILLS = [
    *[("learning", True), ("fetching", False), ("taking", False), ("rewind", True), ("sending", True)],
    *[("swapping", False), ("learning", False), ("taking", True), ("rewind", False), ("sending", False)],
    *[("swapping", True), ("learning", True), ("fetching", True), ("taking", True), ("sending", True)],
    *[("learning", False), ("sending", False)],
]


@pytest.fixture(scope="module")
def train(run_learner):
    def train(folder, steps, kill=None, **options):
        run_learner("train_alone", folder, steps, kill, **options).result()
        return None if kill else (folder / "weights").read_bytes()

    return train


@pytest.fixture(scope="module")
def undisturbed(train, tmp_path_factory):
    """The weights of a run that takes no checkpoint at all."""
    folder = tmp_path_factory.mktemp("undisturbed")
    weights = train(folder, STEPS, saves=False)
    assert np.isfinite(np.frombuffer(weights, np.float32)).all() and Journal(folder)["evicted"][0] > 0
    return weights


def rehearse(train, folder):
    """Return the journal of a short run that gets through every phase."""
    train(folder, 15)
    train(folder, 30)
    shutil.rmtree(folder / "local")
    train(folder, 45)
    return Journal(folder)


def test_twenty_kills_change_no_bit_of_the_weights(train, undisturbed, tmp_path):
    rehearsal, rng = rehearse(train, tmp_path / "rehearsal"), np.random.default_rng(0)
    folder = tmp_path / "run"
    journal = Journal(folder)
    kills = FIRST_KILLS + LATER_KILLS
    assert (len(kills), sum(wipes for _, wipes in kills)) == (20, 10)

    for number, (phase, wipes) in enumerate(kills):
        calls = rehearsal[f"calls in {phase}"]
        if number < len(FIRST_KILLS) or phase in OF_A_REWIND:
            survives = 0
        else:  # By then, the process has sent a checkpoint of its own.
            survives = int(rng.integers(15, 28)) if phase == "learning" else 2
        kill = choose_kill(rng, phase, survives, calls[0] if number < len(FIRST_KILLS) else median_low(calls))
        train(folder, STEPS, kill)
        assert journal["killed inside"] == [phase for phase, _ in kills[: number + 1]]
        assert max(journal["reached"], default=0) < STEPS
        if wipes:
            shutil.rmtree(folder / "local")

    assert train(folder, STEPS) == undisturbed
    # Each process that got as far as training has left a later checkpoint than the one that it began at.
    starts = journal["began at"][len(FIRST_KILLS) :]
    assert len(starts) == 1 + sum(phase not in OF_A_REWIND for phase, _ in LATER_KILLS)
    assert starts[0] == 0 and (np.diff(starts) > 0).all() and starts[-1] < STEPS
    assert len(journal["reached"]) > STEPS, "some steps should have been lost, and made again"


def test_without_the_rewind_one_kill_changes_them(train, undisturbed, tmp_path):
    for name, rewinds in (("with", True), ("without", False)):
        train(tmp_path / name, STEPS, Kill("learning", survives=24, calls=1))
        found = train(tmp_path / name, STEPS, saves=False, rewinds=rewinds)
        assert Journal(tmp_path / name)["began at"] == [0, 21]
        assert (found == undisturbed) == rewinds
