"""Wide updates that say which call made them, a ledger of those calls, and the checks on both.

One process at a time updates a buffer, so that the calls have one order and each has a serial number.
"""

import mmap
from pathlib import Path

import numpy as np

import mmreplay as mr
from campaigns.system import require
from campaigns.workload import TASK

WIDTH = 600  # A value lies on two or three pages.
FIELDS = {
    "wide": mr.Field(WIDTH, "int64", default=0, mutable=True),
    "serial": mr.Field((), "int64", default=0, mutable=True),
}
RING = 65536

forgets_journals = False  # To show that the campaigns notice a torn step.


class UpdateLedger:
    """For each id, the last call that began and the last that returned. Forked processes share it."""

    def __init__(self) -> None:
        memory = np.frombuffer(mmap.mmap(-1, 8 * (1 + 6 * RING)), np.int64)
        self.serial = memory[:1]
        # Each has three rings by id: the id, the call that began, and the call that returned.
        self.now, self.committed = memory[1:].reshape(2, 3, RING)

    def flush(self, buffer: mr.Buffer) -> None:
        buffer.flush()
        self.committed[:] = self.now


def calls_of(rings: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Return (begun, returned) for those steps."""
    rows = rings[:, ids % RING]
    return rows[1:] * (rows[0] == ids)


def add_fields(task: mr.Task) -> None:
    if "state" not in task.fields:
        task.add_field("state", FIELDS)


def values(serials: np.ndarray, counts: np.ndarray) -> dict[str, np.ndarray]:
    """Every element depends on the call and on the step. The serial number 0 gives the defaults."""
    return {"wide": serials[..., None] * (counts[..., None] + np.arange(WIDTH)), "serial": serials}


def write(task: mr.Task, ledger: UpdateLedger, calls: int) -> None:
    """Update some steps again and again. Much of the time passes inside `update`, so a fault falls there."""
    steps = task.sample(48, fields=["count"])
    ids, unit = steps["ids"], values(np.ones_like(steps["ids"]), steps["count"])
    places, rows = ids % RING, values(np.zeros_like(ids), steps["count"])
    ledger.now[1:, places] = calls_of(ledger.now, ids)
    ledger.now[0, places] = ids
    for _ in range(calls):
        ledger.serial += 1
        for name, array in rows.items():
            np.multiply(unit[name], ledger.serial[0], out=array)
        ledger.now[1, places] = ledger.serial[0]
        task.update(ids, state=rows)
        ledger.now[2, places] = ledger.serial[0]


def are_whole(batch: dict) -> np.ndarray:
    state = batch["state"]
    return (state["wide"] == values(state["serial"], batch["count"])["wide"]).all(axis=-1)


def check_batch(batch: dict | None) -> None:
    if batch and "state" in batch:
        require(are_whole(batch).all(), "a step's update is seen wholly or not at all")


def _stored(buffer: mr.Buffer) -> dict | None:
    if TASK not in buffer or "state" not in buffer[TASK].fields:
        return None
    return buffer[TASK].read(np.arange(buffer[TASK].start, buffer[TASK].stop), fields=["count", "state"])


def check_copy(path: Path) -> None:
    with mr.open(path, "r") as buffer:
        check_batch(_stored(buffer))


def check_after_a_kill(path: Path, ledger: UpdateLedger, mode: str) -> None:
    if not ledger.serial[0]:
        return
    for journal in path.rglob("updates-*.journal") if forgets_journals else ():
        journal.unlink()
    with mr.open(path, mode) as buffer:
        check_batch(steps := _stored(buffer))
    begun, returned = calls_of(ledger.now, steps["ids"])
    require((returned <= steps["state"]["serial"]).all(), "an update that returned is there")
    require((steps["state"]["serial"] <= begun).all(), "an update changes only its own steps")


def check_after_a_power_cut(path: Path, ledger: UpdateLedger) -> int:
    """Return how many steps `verify` names. They are mended, so that later checks can expect no damage."""
    with mr.open(path, "r") as buffer:
        if (steps := _stored(buffer)) is None:
            require(not ledger.committed.any(), "a field with committed updates is there")
            return 0
        damages = [
            damage for damage in buffer.verify() if damage.task == TASK and "mutable" in damage.problem
        ]
    ids, is_named = steps["ids"], np.isin(steps["ids"], [id for damage in damages for id in damage.steps])
    require((are_whole(steps) | is_named).all(), "a step's update is whole, or verify names the step")
    begun, returned = calls_of(ledger.committed, ids)
    require((returned <= steps["state"]["serial"]).all(), "a committed update is there")
    is_uncommitted = calls_of(ledger.now, ids)[0] > begun
    require(is_uncommitted[is_named].all(), "only an uncommitted update can be torn")
    if is_named.any():
        with mr.open(path) as buffer:
            counts = steps["count"][is_named]
            buffer[TASK].update(ids[is_named], state=values(np.ones_like(counts), counts))
    return int(is_named.sum())
