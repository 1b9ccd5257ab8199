"""One file operation of the call fails. The handle that has met the failure is then used further."""

import errno
import random
from collections import Counter
from pathlib import Path

from campaigns import system
from campaigns.checkpoints.failures import attempt
from campaigns.editing import company, promises
from campaigns.editing.cases import run_cases
from campaigns.editing.history import Round
from campaigns.system import apart


def run(directory: Path, rounds: int, rng: random.Random, action: int = system.FAIL_ONCE) -> Counter[str]:
    tally: Counter[str] = Counter()
    for code in (errno.EIO, errno.ENOSPC):

        def play(round: Round, chosen: int, code: int = code) -> bool:
            return apart(_scenario, round, action, chosen, code, random.Random(rng.random()))

        (place := directory / errno.errorcode[code]).mkdir()
        tally += run_cases(place, -(-rounds // 2), rng, play, errno=code)
    return tally


def _scenario(round: Round, action: int, chosen: int, code: int, rng: random.Random) -> bool:
    with company.beside(round, rng):
        buffer, call = round.prepare_call()
        system.arm(round.directory, action, chosen, code)
        attempt(call, code)
        system.disarm()
    return promises.check_all(round, buffer=buffer)
