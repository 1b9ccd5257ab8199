"""The list of a task's erased steps: a small Zarr array of runs of ids, which the task's record names.

Each erasure writes the array anew, under a new number. Its last rows repeat the *recent* runs, which are
those whose bytes may be in the chunks until the record says that the erasure is finished.
"""

import zlib
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from mmreplay._format.documents import array_document
from mmreplay._format.names import INDEX, ZARR_JSON
from mmreplay._util.arguments import checked_flag, whole_number
from mmreplay._util.id_runs import NO_RUNS, IdRuns

_RUN_BYTES = 16


class ErasedSteps(NamedTuple):
    """The content of the list."""

    listed: IdRuns = NO_RUNS  # It has evicted steps too, for as long as a checkpoint may hold them.
    recent: IdRuns = NO_RUNS

    def encode(self) -> bytes:
        """Return the content of the array's only chunk. It begins with an empty run, so that it has a row."""
        return bytes(_RUN_BYTES) + self.listed.runs.tobytes() + self.recent.runs.tobytes()


@dataclass(frozen=True)
class Erasure:
    """What a task's record says about its last erasure.

    Attributes:
        number: The number in the name of the list.
        rows: How many rows the list has.
        recent_rows: How many of those are the recent runs.
        crc: The CRC-32 of the list.
        below: The task's `start` then. The rows below it are erased too, without being listed.
        is_finished: Whether the bytes have left the chunks.
    """

    number: int
    rows: int
    recent_rows: int
    crc: int
    below: int
    is_finished: bool

    @classmethod
    def of(cls, steps: ErasedSteps, number: int, below: int) -> Self:
        """Describe an erasure that is about to begin."""
        content = steps.encode()
        return cls(
            number, len(content) // _RUN_BYTES, len(steps.recent.runs), zlib.crc32(content), below, False
        )

    def encode(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def decode(cls, document: dict[str, Any]) -> Self:
        counts = {
            key: whole_number(key, document[key], 0) for key in ("number", "recent_rows", "crc", "below")
        }
        rows = whole_number("rows", document["rows"], counts["recent_rows"] + 1, 2**40)
        return cls(rows=rows, is_finished=checked_flag("is_finished", document["is_finished"]), **counts)

    @property
    def size_bytes(self) -> int:
        return self.rows * _RUN_BYTES

    def directory(self, task_directory: str) -> str:
        return f"{task_directory}/{INDEX}/erased-{self.number}"

    def chunk_name(self, task_directory: str) -> str:
        return f"{self.directory(task_directory)}/c.0.0"

    def documents(self, task_directory: str) -> dict[str, bytes]:
        """Return the array's Zarr document, by its name."""
        document = array_document(["step_run", "edge"], [self.rows, 2], "int64", self.rows)
        return {f"{self.directory(task_directory)}/{ZARR_JSON}": document}

    def parse(self, content: bytes, stop: int) -> ErasedSteps:
        """Parse the chunk, for a task whose record has that `stop`. Raise `ValueError` if it is damaged."""
        if len(content) != self.size_bytes or zlib.crc32(content) != self.crc:
            raise ValueError("it does not match its checksum")
        runs = np.frombuffer(content, np.int64).reshape(-1, 2).clip(0, stop)
        return ErasedSteps(IdRuns(runs), IdRuns(runs[self.rows - self.recent_rows :]))
