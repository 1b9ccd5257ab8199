"""One file operation of the call fails. The handle that has met the failure is then used further."""

import errno
import random
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import mmreplay as mr
from campaigns import system
from campaigns.checkpoints import cases, promises
from campaigns.checkpoints.history import Round
from campaigns.system import apart, require
from mmreplay._remote import files as remote_files


def run(directory: Path, rounds: int, rng: random.Random, action: int = system.FAIL_ONCE) -> Counter[str]:
    remote_files._RETRY_DELAYS_S = (0,)
    tally: Counter[str] = Counter()
    # Every operation can fail with EIO, but only some with ENOSPC.
    codes = [errno.EIO] if cases.every_operation_of else [errno.EIO, errno.ENOSPC]
    for code in codes:

        def play(round: Round, chosen: int, code: int = code) -> bool:
            return apart(_scenario, round, action, chosen, code)

        (place := directory / errno.errorcode[code]).mkdir()
        tally += cases.run_cases(place, -(-rounds // len(codes)), rng, play, errno=code)
    return tally


def attempt(call: Callable[[], None], code: int) -> None:
    try:
        call()
    except mr.Error as error:
        require(
            isinstance(error, OSError) and error.errno == code, f"the failure is told as it is: {error!r}"
        )


def _scenario(round: Round, action: int, chosen: int, code: int) -> bool:
    buffer, call = round.prepare_call()
    system.arm(round.directory, action, chosen, code)
    attempt(call, code)
    system.disarm()
    has_happened = promises.check_outcome(round)
    promises.check_every_checkpoint(round, buffer)
    buffer.close()
    return has_happened
