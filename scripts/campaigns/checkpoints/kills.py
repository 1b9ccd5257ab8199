"""SIGKILL at a file operation of the call. In some rounds, the next opening is killed too."""

import random
from collections import Counter
from pathlib import Path

import mmreplay as mr
from campaigns import system
from campaigns.checkpoints import promises
from campaigns.checkpoints.cases import run_cases
from campaigns.checkpoints.history import Round
from campaigns.system import Child, apart

_OPENING_OPERATIONS = 120  # About so many are made by an opening that finishes a rewind.


def run(directory: Path, rounds: int, rng: random.Random) -> Counter[str]:
    def play(round: Round, chosen: int) -> bool:
        with Child(_call, round, chosen) as victim:
            victim.wait()
        if round.is_thorough and rng.random() < 0.4:
            with Child(_open, round, rng.randrange(1, _OPENING_OPERATIONS)) as victim:
                victim.wait()
        return apart(promises.check_all, round.load())

    return run_cases(directory, rounds, rng, play)


def _call(round: Round, chosen: int) -> None:
    _, call = round.prepare_call()
    system.arm(round.directory, system.KILL, chosen)
    call()


def _open(round: Round, chosen: int) -> None:
    system.arm(round.directory, system.KILL, chosen)
    mr.open(round.path, "r+").close()
