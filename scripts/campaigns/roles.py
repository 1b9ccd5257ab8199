"""What a process may be doing when a fault strikes. Each call is one round of it, from opening on."""

import random
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

import mmreplay as mr
from campaigns import updates
from campaigns.updates import UpdateLedger
from campaigns.workload import (
    CAPACITY,
    FIELD_ROLES,
    IMPORTED,
    IMPORTED_FIELDS,
    SOURCE_STEPS,
    TASK,
    Ledger,
    Stream,
    check_batch,
    check_path,
    create,
    sample,
    steps,
    take_notes,
)
from mmreplay._util.trees import flatten, nest
from mmreplay.formats import import_data

try:
    from mmreplay.integrations.torch import OnDevice, _mirror

    _mirror.WIDE_BYTES = 64  # So that these small frames are mirrored as frames.
except ImportError:
    OnDevice = None

LEAST_STEPS = CAPACITY // 2


@dataclass
class World:
    directory: Path
    kind: str
    ledger: Ledger
    updates: UpdateLedger = field(default_factory=UpdateLedger)

    @property
    def path(self) -> Path:
        return self.directory / "replay.zarr"

    def open(self) -> tuple[mr.Buffer, mr.Task]:
        buffer = mr.open(self.path, sync_every=3600)
        return buffer, create(buffer, self.kind)

    def prepare(self, number: int) -> None:
        """Some steps, with a snapshot and a backup of them, and a restored copy."""
        buffer, task = self.open()
        with buffer:
            (stream := Stream(task, self.ledger, number)).write(CAPACITY + 30)
            if number % 2:  # In the others, a fault may meet the first notes.
                take_notes(task, stream, task.consumer("learner"))
            if self.kind != "plain":  # There, a fault may meet the first update.
                updates.add_fields(task)
                updates.write(task, self.updates, 1)
            self.ledger.flush(buffer)
            buffer.snapshot(self.directory / "first")
            buffer.backup(self.directory / "backup")
        mr.restore(self.directory / "first", self.directory / "restored").close()

    def check_copies(self, scratch: Path) -> None:
        """Each is whole, or for a new one absent."""
        mr.restore(self.directory / "backup", scratch, replace=True).close()
        snapshots = self.directory.glob("snapshot-*")
        for path in (scratch, self.directory / "first", self.directory / "restored", *snapshots):
            check_path(path, self.ledger, CAPACITY + 30, LEAST_STEPS)
            updates.check_copy(path)


def write(world: World, rng: random.Random, number: int) -> None:
    stream = Stream(world.open()[1], world.ledger, number)
    for _ in range(30):
        stream.write(rng.choice((1, 1, 1, 7, 60)))


def commit(world: World, rng: random.Random, number: int) -> None:
    buffer, task = world.open()
    stream = Stream(task, world.ledger, number)
    for _ in range(2):
        stream.write(rng.randrange(1, 150))
        world.ledger.flush(buffer)
    stream.write(20)


def recover(world: World, rng: random.Random, number: int) -> None:
    world.open()[0].close()


def read(world: World, rng: random.Random, number: int) -> None:
    task = mr.open(world.path, "r")[TASK]
    for _ in range(10):
        updates.check_batch(sample(task))


def mirror(world: World, rng: random.Random, number: int) -> None:
    """Fills a mirror, and draws from it while it and others write. Without PyTorch, from the task."""
    stream = Stream(task := world.open()[1], world.ledger, number)
    source = task if OnDevice is None else OnDevice(task, "cpu", resident=True)
    for _ in range(10):
        stream.write(rng.choice((1, 30)))
        for batch in (source.sample(32), source.sample(8, view=mr.Sequence(3))):
            check_batch(arrays := nest((path, np.asarray(value)) for path, value in flatten(batch).items()))
            updates.check_batch(arrays)
            world.ledger.compare({name: arrays[name].ravel() for name in ("ids", "writer", "count")})


def update(world: World, rng: random.Random, number: int) -> None:
    buffer, task = world.open()
    updates.add_fields(task)
    for _ in range(5):
        if batch := sample(task):
            updates.check_batch(batch)
            updates.write(task, world.updates, 10)
            if task.alpha is not None:
                task.update_priorities(batch["ids"], batch["count"] % 5 + 1)
        if rng.random() < 0.2:
            world.updates.flush(buffer)


def annotate(world: World, rng: random.Random, number: int) -> None:
    buffer, task = world.open()
    stream = Stream(task, world.ledger, number)
    with task.consumer("learner") as consumer:
        for _ in range(8):
            take_notes(task, stream, consumer)
            if rng.random() < 0.2:
                world.ledger.flush(buffer)


def copy_a_selection(world: World, rng: random.Random, number: int) -> None:
    buffer, task = world.open()
    if "copy" in buffer:
        buffer.drop("copy")
    (copy := buffer.task("copy")).extend_from(task.select(episodes=lambda each: each["first_ids"] % 2 == 0))
    with suppress(mr.errors.EmptyError):
        check_batch(copy.sample(8, view=mr.Sequence(3)))


def append_a_source(world: World, rng: random.Random, number: int) -> None:
    buffer, task = world.open()
    file = world.directory.with_name(f"source-{number % 7}.npz")
    if IMPORTED in buffer and len(buffer[IMPORTED].attrs.get("imported_sources", ())) >= 7:
        buffer.drop(IMPORTED)
    fields = {name: task.fields[name] for name in IMPORTED_FIELDS}
    buffer.task(IMPORTED, capacity=3 * SOURCE_STEPS, fields=fields, roles=FIELD_ROLES)
    rows = steps(np.full(SOURCE_STEPS, 1 + number % 7), 1 + np.arange(SOURCE_STEPS))
    np.savez(file, **{name: rows[name] for name in IMPORTED_FIELDS})
    # The task has no field in which an episode that ends by a jump could be marked as truncated.
    import_data(file, world.path, task=IMPORTED, append=True, map={"is_over": "terminals"}, episodes="flags")


def resize(world: World, rng: random.Random, number: int) -> None:
    world.open()[1].resize(rng.randrange(LEAST_STEPS, 2 * CAPACITY))


def change_fields(world: World, rng: random.Random, number: int) -> None:
    task = world.open()[1]
    if "extra" in task.fields:
        task.drop_field("extra")
    task.add_field("extra", mr.Field(3, "int16", default=7, codec=rng.choice((None, "zstd"))))


def create_and_drop(world: World, rng: random.Random, number: int) -> None:
    buffer = world.open()[0]
    if "other" in buffer:
        buffer.drop("other")
    Stream(create(buffer, world.kind, name="other"), Ledger(), number).write(30)


def snapshot(world: World, rng: random.Random, number: int) -> None:
    world.open()[0].snapshot(world.directory / f"snapshot-{number}")


def backup(world: World, rng: random.Random, number: int) -> None:
    world.open()[0].backup(world.directory / "backup", keep=1)


def restore(world: World, rng: random.Random, number: int) -> None:
    source = world.directory / rng.choice(("first", "backup"))
    mr.restore(source, world.directory / "restored", replace=True).close()


# With about as many file operations as each makes, so that a fault falls anywhere in it.
ROLES = {
    write: 250,
    commit: 400,
    recover: 80,
    read: 200,
    mirror: 300,
    update: 400,
    annotate: 600,
    copy_a_selection: 400,
    append_a_source: 700,
    resize: 200,
    change_fields: 500,
    create_and_drop: 400,
    snapshot: 700,
    backup: 900,
    restore: 700,
}
