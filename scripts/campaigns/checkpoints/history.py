"""A buffer with checkpoints and an undo, the calls that a fault may meet, and a ledger of its states."""

import hashlib
import pickle
import shutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

import mmreplay as mr
from campaigns import workload
from campaigns.system import apart
from campaigns.workload import TASK
from mmreplay._format import chunking
from mmreplay._format.names import CHECKPOINTS
from mmreplay._util.trees import flatten

CAPACITY, KEEP = 40, 2
CHECKPOINT_CALLS = ("first-checkpoint", "checkpoint", "checkpoint-and-send")
CALLS = (*CHECKPOINT_CALLS, "rewind", "undo", "fetch")
_UNCOMMITTED_STEPS = 10
_MEMORY = mr.Field(32, "int64", default=0, mutable=True)
_CHUNK_BYTES = (
    8192  # The wide fields then have two or three chunks. More would only repeat the same operations.
)

State = dict[tuple[str, str], object]
"""All that a buffer holds, by the task's name and the part. An array is there as its digest."""


def state_of(buffer: mr.Buffer) -> State:
    state: State = {}
    for name in buffer:
        task = buffer[name]
        parts = {"range": (task.start, task.stop, task.capacity), "attrs": task.attrs, "alpha": task.alpha}
        parts["consumers"] = dict(task._handle.log().consumers.now())
        if task.stop:
            ids = np.arange(task.start, task.stop)
            arrays = {"steps": task.read(ids)}
            if name == TASK:
                workload.check_batch(arrays["steps"])
                arrays["episodes"] = dict(task.episodes(all=True))
            if task.alpha is not None:
                arrays["priorities"] = task.priorities(ids)
            parts |= {"/".join(path): _digest(array) for path, array in flatten(arrays).items()}
        state |= {(name, part): value for part, value in parts.items()}
    return state


def _digest(array: np.ndarray) -> str:
    content = array.tobytes() if array.dtype.kind in "biuf" else repr(array.tolist()).encode()
    return hashlib.sha1(content).hexdigest()


def files_of(serial: int) -> dict[str, bytes]:
    """Return the user's files of a checkpoint. No byte is zero, so a lost page shows."""
    return {"step.txt": b"%d" % serial, "model/weights.bin": bytes([serial]) * 10_000}


@dataclass
class Round:
    """One round's directory and its ledger. Each process that adds to the ledger saves it for the next.

    Attributes:
        directory: It holds the buffer and its backup. The faults strike only below it.
        ledger_file: It lies where no fault strikes.
        saved: Each checkpoint's state, and the serial number of its files or None for an undo, oldest first.
        local: The ids in the buffer before the call. Those at the backup are `remote`.
        before: The state just before the call. At the last commit before that, it was `committed`.
        returned: The id that the call has returned, if it has.
        is_thorough: Whether the checks rewind to each checkpoint. `verify` reads them all in any case.
    """

    directory: Path
    ledger_file: Path
    kind: str
    call: str = "checkpoint"
    saved: dict[str, tuple[State, int | None]] = field(default_factory=dict)
    local: list[str] = field(default_factory=list)
    remote: list[str] = field(default_factory=list)
    before: State = field(default_factory=dict)
    committed: State = field(default_factory=dict)
    returned: str | None = None
    is_thorough: bool = True

    @property
    def path(self) -> Path:
        return self.directory / "replay.zarr"

    @property
    def backup(self) -> Path:
        return self.directory / "backup"

    @property
    def serial(self) -> int:
        """The serial number for the files of the next checkpoint."""
        return len(self.saved) + 1

    @property
    def target(self) -> str:
        """The id that the round's rewind goes to."""
        if self.call == "fetch":
            return self.remote[-1]
        return next(id for id in self.local if id.endswith("-undo") == (self.call == "undo"))

    def save(self) -> None:
        self.ledger_file.write_bytes(pickle.dumps(self))

    def load(self) -> "Round":
        return pickle.loads(self.ledger_file.read_bytes())

    def copy_to(self, directory: Path, call: str) -> "Round":
        """Begin a round in that directory, with a copy of this one's files."""
        round = self.load()
        round.directory, round.ledger_file, round.call = directory, self.ledger_file.with_name("ledger"), call
        shutil.rmtree(directory, ignore_errors=True)
        subprocess.run(["cp", "-a", self.directory, directory], check=True)
        if call in ("first-checkpoint", "fetch"):
            shutil.rmtree(round.path if call == "fetch" else round.path / CHECKPOINTS)
            round.local = []
        round.save()
        return round

    def prepare_call(self) -> tuple[mr.Buffer, Callable[[], None]]:
        """Open the buffer and leave some steps uncommitted. Return it, and a function for the call."""
        buffer = mr.open(self.path, sync_every=3600)
        task = workload.create(buffer, self.kind, CAPACITY)
        buffer.flush()
        self.committed = state_of(buffer)
        if self.call != "fetch":
            # They are one call and evict nothing, so a power cut leaves one of two states.
            workload.Stream(task, None, 100).write(_UNCOMMITTED_STEPS)
        self.before = state_of(buffer)
        self.save()

        def call() -> None:
            if self.call in CHECKPOINT_CALLS:
                backup = self.backup if self.call == "checkpoint-and-send" else None
                self.returned = _take_checkpoint(buffer, self.serial, backup).id
            elif self.call == "fetch":
                self.returned = buffer.rewind(backup=self.backup).id
            else:
                self.returned = buffer.rewind(self.target).id
            self.save()

        return buffer, call


def _take_checkpoint(buffer: mr.Buffer, serial: int, backup: Path | None) -> mr.types.Checkpoint:
    text, weights = files_of(serial).values()
    files = {"step.txt": text, "model/weights.bin": lambda file: file.write(weights)}
    return buffer.checkpoint(files, keep=KEEP, backup=backup)


def make_original(directory: Path, kind: str) -> Round:
    """Build the round that all others of a kind are copies of."""
    original = Round(directory / f"original-{kind}", directory / f"original-{kind}.ledger", kind)
    apart(_build, original)
    return original


def _build(round: Round) -> None:
    """Leave two checkpoints with an undo between them. No two of the states have the same tasks."""

    def checkpoint() -> None:
        state, serial = state_of(buffer), round.serial
        round.saved[_take_checkpoint(buffer, serial, round.backup).id] = state, serial

    chunking._SMALLEST_CHUNK_BYTES = _CHUNK_BYTES
    with mr.open(round.path, seed=0) as buffer:
        task = workload.create(buffer, round.kind, CAPACITY)
        buffer.task("dropped", capacity=20)
        _move_on(buffer, 1)
        if round.kind != "plain":
            task.add_field("memory", _MEMORY)
        checkpoint()

        buffer.task("abandoned", capacity=20)
        _move_on(buffer, 2)
        state = state_of(buffer)
        buffer.rewind()
        round.saved[buffer.checkpoints()[-1].id] = state, None

        buffer.task("created", capacity=20)  # It gets the id that the undo has for "abandoned".
        _move_on(buffer, 3)
        checkpoint()

        buffer.drop("dropped")
        _move_on(buffer, 4)
        task.resize(CAPACITY + _UNCOMMITTED_STEPS)
        round.local = list(round.saved)
        round.remote = [id for id in round.saved if not id.endswith("-undo")]
    round.save()


def _move_on(buffer: mr.Buffer, number: int) -> None:
    """Change every part of the state."""
    task = buffer[TASK]
    stream = workload.Stream(task, ledger := workload.Ledger(), number)
    stream.write(CAPACITY - 10)
    ledger.noted[0] = number
    with task.consumer("learner") as consumer:
        workload.take_notes(task, stream, consumer)
    if "memory" in task.fields:
        task.update([task.stop - 2, task.stop - 1], memory=np.full((2, 32), number))
    if task.alpha is not None:
        task.update_priorities(np.arange(task.start, task.stop, 2), number + 1)
    for name in set(buffer) - {TASK}:
        buffer[name].extend(number=100 * number + np.arange(15))
