"""A reader that checks each of its batches, and a writer. Both run beside the call, and outlive its fault."""

import random
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import mmreplay as mr
from campaigns import system
from campaigns.editing import promises
from campaigns.editing.history import BESIDE, UPDATED, Round
from campaigns.system import Child, require
from campaigns.workload import TASK


@contextmanager
def beside(round: Round, rng: random.Random, is_power_cut: bool = False) -> Iterator[Child | None]:
    """Run a reader, and in half the rounds a writer, which is yielded. Both must get on after the block.

    A writer recovers the task. So only without one do the later checks meet what the fault has left.
    In some rounds the reader takes snapshots too. Before a power cut it does not, since that would commit,
    and nobody updates, since the cut may tear an update.
    """
    ledger = round.ledger
    with ExitStack() as children:
        writer = None
        if rng.random() < 0.5:
            own = random.Random(rng.random())
            writer = children.enter_context(Child(_write, round, own, not is_power_cut))
            _await(writer, lambda: ledger["has_writer"])
        reader = children.enter_context(Child(_read, round, rng.random() < 0.3 and not is_power_cut))
        _await(reader, lambda: ledger["passes"])
        yield writer
        ledger["is_over"] = True
        if writer:
            writer.wait()
        passes = int(ledger["passes"])
        _await(reader, lambda: ledger["passes"] >= passes + 2)


def _await(child: Child, condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + system.PATIENCE_S
    while not condition():
        require(not child.has_ended() and time.monotonic() < deadline, f"{child.name} goes on")
        time.sleep(0.001)


def _read(round: Round, takes_snapshots: bool) -> None:
    task, had_happened = (buffer := mr.open(round.path, "r"))[TASK], False
    while True:
        _, has_happened = promises.check_task(round, task)
        require(has_happened >= had_happened, "what a reader has seen done stays done")
        had_happened = has_happened
        if takes_snapshots and round.ledger["call"] and not round.ledger["is_over"]:
            promises.check_new_snapshot(round, buffer)
        round.ledger["passes"] += 1


def _write(round: Round, rng: random.Random, updates: bool) -> None:
    """It keeps its last episode for after the fault, and ends without closing."""
    ledger, task = round.ledger, round.open()[TASK]

    def pause() -> None:
        if updates and not round.has_keep:
            task.update(ids := round.ids_of([UPDATED]), updates=[ledger["updates"] + 1] * len(ids))
            ledger["updates"] += 1
        if not ledger["is_over"]:
            time.sleep(rng.random() * slowness_s)

    slowness_s = rng.choice((0.001, 0.004, 0.015))
    ledger["has_writer"] = True
    while not (ledger["call"] or ledger["is_over"]):
        time.sleep(0.001)
    for episode in BESIDE:
        while episode == BESIDE[-1] and not ledger["is_over"]:
            pause()
        round.write(task, episode, pause=pause)
        if ledger["is_over"]:
            return
