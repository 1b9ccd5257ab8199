"""SIGKILL at a file operation of the call. In some rounds, the next opening and its purge are killed too."""

import random
from collections import Counter
from pathlib import Path

from campaigns import system
from campaigns.editing import company, promises
from campaigns.editing.cases import run_cases
from campaigns.editing.history import Round
from campaigns.system import Child, apart
from campaigns.workload import TASK

_RECOVERING_OPERATIONS = 300  # About so many are made by an opening and the beginning of a purge.


def run(directory: Path, rounds: int, rng: random.Random) -> Counter[str]:
    def play(round: Round, chosen: int) -> bool:
        with company.beside(round, rng):
            kill_call(round, chosen)
            if rng.random() < 0.3:
                with Child(_recover, round, rng.randrange(1, _RECOVERING_OPERATIONS)) as victim:
                    victim.wait()
        if rng.random() < 0.3:
            apart(promises.check_repair, round, directory / "repaired")
        return apart(promises.check_all, round)

    return run_cases(directory, rounds, rng, play)


def kill_call(round: Round, chosen: int) -> None:
    def call() -> None:
        _, call = round.prepare_call()
        system.arm(round.directory, system.KILL, chosen)
        call()

    with Child(call) as victim:
        victim.wait()


def _recover(round: Round, chosen: int) -> None:
    system.arm(round.directory, system.KILL, chosen)
    task = round.open()[TASK]
    if round.call == "purge" or round.has_keep:
        task.purge()
