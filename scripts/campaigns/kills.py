"""SIGKILL, at a random moment or at a random file operation, beside writers and an updater that go on."""

import itertools
import random
import shutil
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from campaigns import roles, system, updates, workload
from campaigns.roles import LEAST_STEPS, ROLES, World
from campaigns.system import Child, apart, require

ROUNDS_A_BUFFER = len(ROLES)


def run(directory: Path, rounds: int, rng: random.Random) -> Counter[str]:
    tally: Counter[str] = Counter()
    numbers = itertools.count(1)
    kinds = itertools.cycle(workload.KINDS)
    while tally["rounds"] < rounds:
        world = World(directory / "world", next(kinds), workload.Ledger())
        # The first round of each buffer kills its creation.
        for step in range(min(ROUNDS_A_BUFFER + 1, rounds - tally["rounds"])):
            role = list(ROLES)[step - 1] if step else roles.write
            _round(
                world,
                role,
                ROLES[role] if step else 100,
                rng,
                numbers,
                company=bool(step) and role is not roles.recover,
            )
            apart(_check, world, step == ROUNDS_A_BUFFER)
            if not step:
                apart(world.prepare, next(numbers))
            tally["rounds"] += 1
        shutil.rmtree(world.directory)
    return tally


def _round(
    world: World,
    role: Callable[..., None],
    operations: int,
    rng: random.Random,
    numbers: itertools.count,
    company: bool,
) -> None:
    def victim(seed: int, number: int, chosen: int) -> None:
        system.arm(world.directory, system.KILL, chosen)
        own = random.Random(seed)
        for turn in itertools.count():
            role(world, own, number + (turn << 20))

    def companion(seed: int, number: int) -> None:
        stream, own = workload.Stream(world.open()[1], world.ledger, number), random.Random(seed)
        while True:
            stream.write(own.choice((1, 1, 5, 40)))
            time.sleep(own.random() * 0.001)

    def updater() -> None:
        """It is killed at the end of the round, often in the middle of a step."""
        task = world.open()[1]
        while "state" in task.fields:
            updates.write(task, world.updates, 20)

    if role is roles.recover:
        apart(roles.write, world, random.Random(rng.random()), next(numbers))  # It ends without closing.
    with ExitStack() as children:
        others = [
            children.enter_context(Child(companion, rng.random(), next(numbers))) for _ in range(2 * company)
        ]
        if company and role is not roles.update:
            children.enter_context(Child(updater))
        chosen = rng.randrange(1, operations) if rng.random() < 0.6 else 0
        with Child(victim, rng.random(), next(numbers), chosen) as child:
            child.wait() if chosen else time.sleep(rng.uniform(0.005, 0.08))
        before, deadline = world.ledger.acknowledged, time.monotonic() + system.PATIENCE_S
        while others and world.ledger.acknowledged == before:
            require(time.monotonic() < deadline, "other processes go on")
            time.sleep(0.002)


def _check(world: World, copies: bool) -> None:
    updates.check_after_a_kill(world.path, world.updates, "r")
    workload.check_path(world.path, world.ledger, world.ledger.acknowledged, LEAST_STEPS)
    updates.check_after_a_kill(world.path, world.updates, "r+")
    workload.check_promised_notes(world.path, world.ledger.noted)
    if copies:
        world.check_copies(world.directory / "scratch")
