"""A power cut at a file operation of the call, or just after the call has returned."""

import os
import random
import signal
import subprocess
from collections import Counter
from dataclasses import replace
from pathlib import Path

from campaigns import system
from campaigns.checkpoints import promises
from campaigns.checkpoints.cases import run_cases
from campaigns.checkpoints.history import Round
from campaigns.power import cut_power
from campaigns.system import Child, apart, make_image, mounted


def run(directory: Path, rounds: int, rng: random.Random) -> Counter[str]:
    image = make_image(directory / "image", 64)

    def play(round: Round, chosen: int) -> bool:
        subprocess.run(["sync", "--file-system", round.directory], check=True)
        with Child(call_and_stop, round, chosen) as child:
            child.wait(or_stopped=True)
            cut = cut_power(image, round.directory, rng)
        with mounted(cut, directory / "after", "-o", "loop") as after:
            return apart(promises.check_all, replace(round.load(), directory=after / "world"), True)

    with mounted(image, directory / "live", "-o", "loop,commit=600") as live:
        return run_cases(directory, rounds, rng, play, live)


def call_and_stop(round: Round, chosen: int) -> None:
    _, call = round.prepare_call()
    system.arm(round.directory, system.STOP, chosen)
    call()
    os.kill(os.getpid(), signal.SIGSTOP)
