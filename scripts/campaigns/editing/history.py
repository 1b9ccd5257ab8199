"""A buffer that has been edited and copied before, the calls that a fault may meet, and the ledger."""

import mmap
import shutil
import subprocess
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

import mmreplay as mr
from campaigns.editing import steps
from campaigns.editing.steps import LONGEST, label_of, length_of
from campaigns.system import apart, require
from campaigns.workload import TASK
from mmreplay._api import offering
from mmreplay._format.names import CHECKPOINTS
from mmreplay._schema.scores import random_score

# Each call has a buffer of its own. That of "first-rewrite" has never been edited, and lacks the amends.
CALLS = ("purge", "rewrite", "best", "purge-and-drop", "first-rewrite", "reservoir")
KEEPS = {"best": mr.Best("returns"), "reservoir": mr.Reservoir()}
CAPACITY, KEPT_CAPACITY = 105, 24

# The numbers of the episodes that are written before the round, by the call, beside it, and after it.
OLD, OF_THE_CALL, BESIDE, LATER = range(24), range(30, 54), range(60, 68), range(70, 76)
PURGED_BEFORE, REWRITTEN_BEFORE = 13, 16
DISCARDED = (6, 14, 19, 23)  # The writer beside the call evicts the first. The last is in the open chunks.
REWRITTEN = (12, 16, 22)
UPDATED = 18  # Its steps alternate with those of a discarded episode.
BEGUN, RETURNED, COMMITTED = 1, 2, 3

_LEDGER = np.dtype(
    [
        ("ids", np.int64, (LATER.stop, LONGEST)),  # Each step's id plus 1, once its call has returned.
        ("stages", np.int64, LATER.stop),  # How far each episode has come.
        ("scores", np.float64, LATER.stop),
        *((name, np.int64) for name in ("call", "updates", "passes", "has_writer", "is_over")),
    ]
)

Rows = dict[int, tuple[int, int, int]]
"""(episode, position, version) by id."""


def new_ledger() -> np.ndarray:
    """It is in memory that forked processes share, and that outlasts them."""
    return np.frombuffer(mmap.mmap(-1, _LEDGER.itemsize), _LEDGER).reshape(())


@dataclass
class Round:
    """One round's directory and its ledger.

    Attributes:
        directory: It holds the buffer and its snapshot. The faults strike only below it.
        copies: What the snapshot and each checkpoint hold, by their paths in the directory, oldest first.
    """

    directory: Path
    kind: str
    call: str
    ledger: np.ndarray = field(default_factory=new_ledger)
    copies: dict[str, Rows] = field(default_factory=dict)

    @property
    def path(self) -> Path:
        return self.directory / "replay.zarr"

    @property
    def has_keep(self) -> bool:
        return self.call in KEEPS

    def ids_of(self, episodes: Iterable[int]) -> np.ndarray:
        return np.concatenate([self.ledger["ids"][each, : length_of(each)] - 1 for each in episodes])

    def old_version(self, episode: int) -> int:
        return int(episode == REWRITTEN_BEFORE and self.call not in ("first-rewrite", *KEEPS))

    def read(self, task: mr.Task, ids: np.ndarray | None = None) -> Rows:
        """Read some steps or all that count, and check their values."""
        batch = task.read(ids)
        steps.check_batch(self.kind, batch)
        return dict(zip(batch["ids"].tolist(), map(tuple, batch["where"].tolist()), strict=True))

    def copy_to(self, directory: Path) -> "Round":
        """Begin a round in that directory, with a copy of this one's files. Those stay linked together."""
        round = replace(self, directory=directory, ledger=new_ledger())
        round.ledger[...] = self.ledger
        shutil.rmtree(directory, ignore_errors=True)
        subprocess.run(["cp", "-a", self.directory, directory], check=True)
        return round

    def open(self) -> mr.Buffer:
        offering._LEAST_ERASED_BYTES = 1
        return mr.open(self.path, seed=0, sync_every=3600)

    def write(self, task: mr.Task, *episodes: int, pause: Callable[[], object] = lambda: None) -> None:
        """Write or offer the episodes, with their steps in turn."""
        writers = {episode: task.writer() for episode in episodes}
        for position in range(LONGEST):
            for episode in (each for each in episodes if position < length_of(each)):
                self._begin(episode)
                id = writers[episode].add(steps.step(self.kind, episode, position))
                self.ledger["ids"][episode, position] = id + 1
                if position == length_of(episode) - 1:
                    self.ledger["stages"][episode] = RETURNED
                pause()

    def _begin(self, episode: int) -> None:
        """A reservoir's score depends on how the writers interleave, so it is noted when it is drawn."""

        def draw_and_note(salt: int, number: int) -> float:
            self.ledger["scores"][episode] = score = random_score(salt, number)
            return score

        offering.random_score = draw_and_note
        if self.call == "best":
            self.ledger["scores"][episode] = steps.return_of(episode)
        self.ledger["stages"][episode] = BEGUN

    def flush(self, buffer: mr.Buffer) -> None:
        has_returned = self.ledger["stages"] == RETURNED
        buffer.flush()
        self.ledger["stages"][has_returned] = COMMITTED

    def rewrite(self, task: mr.Task, episodes: tuple[int, ...], version: int) -> None:
        count = task.rewrite(ids := self.ids_of(episodes), steps.corrections(self.kind, episodes, version))
        require(count == len(ids), "a rewrite counts its steps")

    def prepare_call(self) -> tuple[mr.Buffer, Callable[[], None]]:
        """Open the buffer and leave an episode uncommitted. Return it, and a function for the call."""
        buffer = self.open()
        task = buffer[TASK]
        if not self.has_keep:
            # This changes no value, but leaves those of a discarded episode in the update journal.
            ids = self.ids_of(DISCARDED[1:2])
            task.update(ids, mutable=task.read(ids)["mutable"])
            self.flush(buffer)
        self.write(task, OF_THE_CALL[0])

        def call() -> None:
            self.ledger["call"] = BEGUN
            if self.has_keep:
                for episode in OF_THE_CALL[1:]:
                    self.write(task, episode)
                    if episode % 9 == 0:
                        self.flush(buffer)
            elif "rewrite" in self.call:
                self.rewrite(task, REWRITTEN, 2)
            else:
                task.purge(drop_checkpoints=self.call == "purge-and-drop")
            self.ledger["call"] = RETURNED

        return buffer, call


def make_original(directory: Path, kind: str, call: str) -> Round:
    """Build the round that all others of a kind and a call are copies of."""
    original = Round(directory / f"original-{kind}-{call}", kind, call)
    original.copies = apart(_build, original)
    for episode in (*OLD, *OF_THE_CALL, *BESIDE, *LATER):  # Each forked process inherits the caches.
        steps.stored_bytes(kind, episode)
    return original


def _build(round: Round) -> dict[str, Rows]:
    """Leave a checkpoint from just before the first discarded episode, a later one, and a snapshot."""
    copies = {}

    def checkpoint() -> None:
        copies[f"{round.path.name}/{CHECKPOINTS}/{buffer.checkpoint().id}"] = round.read(task)

    with round.open() as buffer:
        capacity = KEPT_CAPACITY if round.has_keep else CAPACITY
        task = buffer.task(TASK, capacity, fields=steps.KINDS[round.kind], keep=KEEPS.get(round.call))
        task.prioritize(1)
        for pair in zip(OLD[::2], OLD[1::2], strict=True):
            if DISCARDED[0] in pair:
                checkpoint()
            round.write(task, *pair)
            for episode in pair:
                task.label(round.ids_of([episode])[-1], operator=label_of(episode))
        if not round.has_keep:
            task.discard(round.ids_of([PURGED_BEFORE]))
            if round.old_version(REWRITTEN_BEFORE):
                task.purge()
                round.rewrite(task, (REWRITTEN_BEFORE,), 1)
        checkpoint()
        buffer.snapshot(round.directory / "snapshot")
        copies["snapshot"] = round.read(task)
        if not round.has_keep:
            task.discard(round.ids_of(DISCARDED))
        round.flush(buffer)
        for episode in DISCARDED if not round.has_keep else [copies["snapshot"][max(copies["snapshot"])][0]]:
            values = steps.stored_bytes(round.kind, episode)
            found = {name for _, name in steps.files_with(round.path / TASK, values)}
            require(found == {name for name, _ in values}, "the search finds each field of a stored episode")
    return copies
