"""Power cuts. A copy of a mounted image holds what has reached the disk, and nothing of the page cache."""

import itertools
import os
import random
import signal
import subprocess
import time
from collections import Counter
from pathlib import Path

import mmreplay as mr
from campaigns import roles, system, updates, workload
from campaigns.roles import LEAST_STEPS, ROLES, World
from campaigns.system import Child, apart, make_image, mounted, require

ROUNDS_AN_IMAGE = 10
_ROLES = [role for role in ROLES if role not in (roles.read, roles.mirror)] + [
    roles.write,
    roles.commit,
    roles.annotate,
    roles.update,
] * 3


def run(directory: Path, rounds: int, rng: random.Random) -> Counter[str]:
    tally: Counter[str] = Counter()
    numbers, kinds = itertools.count(1), itertools.cycle(workload.KINDS)
    while tally["rounds"] < rounds:
        image = make_image(directory / "image", 192)
        with mounted(image, directory / "live", "-o", "loop,commit=600") as live:
            world = World(live, next(kinds), workload.Ledger())
            apart(world.prepare, next(numbers))
            for _ in range(min(ROUNDS_AN_IMAGE, rounds - tally["rounds"])):
                has_lost, has_torn = _round(world, image, rng, next(numbers))
                tally["with uncommitted steps lost"] += has_lost
                tally["with torn updates that verify named"] += has_torn
                tally["rounds"] += 1
    return tally


def _round(world: World, image: Path, rng: random.Random, number: int) -> tuple[bool, bool]:
    def work(role: object, seed: float, chosen: int) -> None:
        own = random.Random(seed)
        roles.write(world, own, number + (1 << 19))
        if "state" in (task := world.open()[1]).fields:
            updates.write(task, world.updates, 2)
        system.arm(world.directory, system.STOP, chosen)
        for turn in itertools.count():
            role(world, own, number + (turn << 20))

    role, directory = rng.choice(_ROLES), image.parent
    # An update makes no file operation, so it is stopped by the clock.
    chosen = 0 if role is roles.update and rng.random() < 0.7 else rng.randrange(1, ROLES[role])
    awaited = int(world.updates.serial[0]) + rng.randrange(4, 100)
    with Child(work, role, rng.random(), chosen) as child:
        if not chosen:
            deadline = time.monotonic() + system.PATIENCE_S
            while world.updates.serial[0] < awaited:
                require(time.monotonic() < deadline, "the updater goes on")
                time.sleep(0.0005)
            os.kill(child.pid, signal.SIGSTOP)
        child.wait(or_stopped=True)
        committed, cut = world.ledger.committed, cut_power(image, world.path, rng)
    with mounted(cut, directory / "after", "-o", "loop") as after:
        apart(_check, World(after, world.kind, world.ledger, world.updates), committed)
        stop, torn = map(int, (after / "outcome").read_text().split())
        return stop < world.ledger.acknowledged, torn > 0


def cut_power(image: Path, folder: Path, rng: random.Random) -> Path:
    """Sync a random part of the files in a folder of the mounted image, and return a copy of the image."""
    share = rng.choice((0, 0.3, 0.8, 0.95))
    for file in sorted(folder.rglob("*")):
        # The live cursor is what runs ahead of the data, so it is favoured.
        if rng.random() < share or (file.name.startswith("cursor") and rng.random() < 0.7):
            fd = os.open(file, os.O_RDONLY)
            os.fdatasync(fd)
            os.close(fd)
    cut = image.with_name("cut")
    cut.unlink(missing_ok=True)  # As in `make_image`.
    subprocess.run(["cp", "--sparse=always", image, cut], check=True)
    return cut


def _check(world: World, committed: int) -> None:
    torn = updates.check_after_a_power_cut(world.path, world.updates)
    # Uncommitted steps may have evicted some that do not come back.
    stop = workload.check_path(world.path, world.ledger, committed, LEAST_STEPS)
    (world.directory / "outcome").write_text(f"{stop} {torn}")
    workload.check_promised_notes(world.path, world.ledger.noted_and_committed)
    world.check_copies(world.directory / "scratch")
    workload.check_writable(world.path, world.kind, LEAST_STEPS)
    mr.open(world.path, "r").close()
