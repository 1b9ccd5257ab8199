"""Power cuts. A copy of a mounted image holds what has reached the disk, and nothing of the page cache."""

import itertools
import os
import random
import subprocess
from collections import Counter
from pathlib import Path

import mmreplay as mr
from campaigns import roles, system, workload
from campaigns.roles import LEAST_STEPS, ROLES, World
from campaigns.system import Child, apart, make_image, mounted

ROUNDS_AN_IMAGE = 10
_ROLES = [role for role in ROLES if role not in (roles.read, roles.mirror)] + [
    roles.write,
    roles.commit,
    roles.annotate,
] * 3


def run(directory: Path, rounds: int, rng: random.Random) -> Counter[str]:
    tally: Counter[str] = Counter()
    numbers, kinds = itertools.count(1), itertools.cycle(workload.KINDS)
    while tally["rounds"] < rounds:
        image = make_image(directory / "image", 64)
        with mounted(image, directory / "live", "-o", "loop,commit=600") as live:
            world = World(live, next(kinds), workload.Ledger())
            apart(world.prepare, next(numbers))
            for _ in range(min(ROUNDS_AN_IMAGE, rounds - tally["rounds"])):
                tally["with uncommitted steps lost"] += _round(world, image, rng, next(numbers))
                tally["rounds"] += 1
    return tally


def _round(world: World, image: Path, rng: random.Random, number: int) -> bool:
    def work(role: object, seed: float, chosen: int) -> None:
        own = random.Random(seed)
        roles.write(world, own, number + (1 << 19))
        system.arm(world.directory, system.STOP, chosen)
        for turn in itertools.count():
            role(world, own, number + (turn << 20))

    role, directory = rng.choice(_ROLES), image.parent
    with Child(work, role, rng.random(), rng.randrange(1, ROLES[role])) as child:
        child.wait(or_stopped=True)
        committed, share = world.ledger.committed, rng.choice((0, 0.3, 0.8, 0.95))
        for file in sorted(world.path.rglob("*")):
            # The live cursor is what runs ahead of the data, so it is favoured.
            if rng.random() < share or (file.name.startswith("cursor") and rng.random() < 0.7):
                fd = os.open(file, os.O_RDONLY)
                os.fdatasync(fd)
                os.close(fd)
        subprocess.run(["cp", "--sparse=always", image, directory / "cut"], check=True)
    with mounted(directory / "cut", directory / "after", "-o", "loop") as after:
        apart(_check, World(after, world.kind, world.ledger), committed)
        return int((after / "stop").read_text()) < world.ledger.acknowledged


def _check(world: World, committed: int) -> None:
    # Uncommitted steps may have evicted some that do not come back.
    stop = workload.check_path(world.path, world.ledger, committed, LEAST_STEPS)
    (world.directory / "stop").write_text(str(stop))
    workload.check_promised_notes(world.path, world.ledger.noted_and_committed)
    world.check_copies(world.directory / "scratch")
    workload.check_writable(world.path, world.kind, LEAST_STEPS)
    mr.open(world.path, "r").close()
