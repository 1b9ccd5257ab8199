"""A power cut at a file operation of the call, or just after the call has returned."""

import os
import random
import signal
import subprocess
from collections import Counter
from dataclasses import replace
from pathlib import Path

from campaigns.checkpoints.power import call_and_stop
from campaigns.editing import company, promises
from campaigns.editing.cases import run_cases
from campaigns.editing.history import Round
from campaigns.power import cut_power
from campaigns.system import Child, apart, make_image, mounted

# By default, ext4 writes a file out when it is renamed over another, which would hide a missing sync.
_OPTIONS = "loop,commit=600,noauto_da_alloc"


def run(directory: Path, rounds: int, rng: random.Random) -> Counter[str]:
    image = make_image(directory / "image", 64)

    def play(round: Round, chosen: int) -> bool:
        subprocess.run(["sync", "--file-system", round.directory], check=True)
        with (
            company.beside(round, rng, is_power_cut=True) as writer,
            Child(call_and_stop, round, chosen) as child,
        ):
            child.wait(or_stopped=True)
            if writer:
                os.kill(writer.pid, signal.SIGSTOP)
                writer.wait(or_stopped=True)
            cut, ledger = cut_power(image, round.directory, rng), round.ledger.copy()
            if writer:
                os.kill(writer.pid, signal.SIGCONT)
        with mounted(cut, directory / "after", "-o", "loop") as after:
            round = replace(round, directory=after / "world", ledger=ledger)
            if rng.random() < 0.3:
                apart(promises.check_repair, round, directory / "repaired")
            return apart(promises.check_all, round, True)

    with mounted(image, directory / "live", "-o", _OPTIONS) as live:
        return run_cases(directory, rounds, rng, play, live)
