"""A checkpoint's id, and its record: the document with what it holds beside the buffer's own files.

An id is a time in UTC, to the millisecond, and four random digits. Each new one is above those that the
buffer knows of, whatever the clock says, so ids sort from oldest to newest. That of an *undo*, which holds
what a rewind has left, ends in "-undo".
"""

import json
import os
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple, Self

from mmreplay._format.documents import parsing, seal, unseal
from mmreplay._format.names import CHECKPOINT
from mmreplay._util.arguments import whole_number
from mmreplay.errors import FormatError

CHECKPOINT_VERSION = 1
CHECKPOINT_ID = re.compile(r"\d{8}-\d{9}-[0-9a-f]{4}(-undo)?", re.ASCII)
USER_FILES = f"{CHECKPOINT}/files"
_TIME_FORMAT = "%Y%m%d-%H%M%S%f"


def new_id(known: Iterable[str], *, is_undo: bool = False) -> str:
    """Return an id that sorts after the known ones."""
    time = datetime.now(UTC)
    if newest := max(known, default=None):
        with parsing(newest):
            time = max(
                time,
                datetime.strptime(newest[:18], _TIME_FORMAT).replace(tzinfo=UTC) + timedelta(milliseconds=1),
            )
    return f"{time.strftime(_TIME_FORMAT)[:-3]}-{os.urandom(2).hex()}{'-undo' if is_undo else ''}"


def is_undo(checkpoint_id: str) -> bool:
    return checkpoint_id.endswith("-undo")


def checked_id(text: str) -> str:
    """Return the text, or raise `ValueError` if it is no id. So it is safe as a folder's name."""
    if not CHECKPOINT_ID.fullmatch(text):
        raise ValueError(f"{text!r:.60} is no id of a checkpoint")
    return text


def displaced(ids: Iterable[str], keep: int) -> list[str]:
    """Return the checkpoints that have `keep` later ones. An undo displaces only other undos."""
    newest_first = sorted(ids, reverse=True)
    saved = [id for id in newest_first if not is_undo(id)]
    return saved[keep:] + [id for id in newest_first[keep:] if is_undo(id)]


def record_name(checkpoint_id: str) -> str:
    """Return the name of the record's file, from the checkpoint's root."""
    return f"{CHECKPOINT}/{checkpoint_id}.json"


def id_among(names: Iterable[str]) -> str | None:
    """Return the id of the checkpoint whose record is among these files, if one is."""
    prefix = f"{CHECKPOINT}/"
    ids = (name.removeprefix(prefix).removesuffix(".json") for name in names if name.startswith(prefix))
    return next(filter(CHECKPOINT_ID.fullmatch, ids), None)


def is_relative_name(name: str) -> bool:
    """Return whether a name, whose parts are joined by "/", stays inside its folder."""
    return "\0" not in name and {"", ".", ".."}.isdisjoint(name.split("/"))


class SavedWriter(NamedTuple):
    """Where one of a handle's writers stood. `kind` tells a task's own stream from writers of each size."""

    task: str
    kind: str
    last_ids: list[int]


@dataclass(frozen=True)
class HandleState:
    """What a checkpoint holds of the handle that took it.

    Attributes:
        rng_state: The value of `Buffer.rng_state`.
        picks: The position of each pick that the caller has named, as text.
        writers: The handle's open writers, in order of creation.
        rewound_to: The checkpoint that the handle has rewound to since it last took one, if it has.
    """

    rng_state: dict[str, Any]
    picks: dict[str, str] = field(default_factory=dict)
    writers: list[SavedWriter] = field(default_factory=list)
    rewound_to: str | None = None


@dataclass(frozen=True)
class UserFiles:
    """The user's files in a checkpoint. All names count from the folder `USER_FILES`.

    Attributes:
        names: The names that the user gave, of files and of folders.
        folders: All folders that the user's folders consist of, since some may be empty.
        contents: The size and the CRC-32 of each file.
    """

    names: list[str] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)
    contents: dict[str, tuple[int, int]] = field(default_factory=dict)


@dataclass(frozen=True)
class CheckpointRecord:
    """The description of one checkpoint.

    Attributes:
        buffer_uid: The uid of the buffer that it belongs to.
        taken_ns: When it was taken, in nanoseconds since 1970.
        keep: How many checkpoints its maker wanted to keep. A rewind prunes old undos by that.
        bounds: Each task's `start` and `stop`, by name.
        has_steps: Whether it holds the buffer. That of a read-only handle has only the state and the files.
    """

    id: str
    buffer_uid: str
    taken_ns: int
    keep: int
    bounds: dict[str, tuple[int, int]]
    state: HandleState
    files: UserFiles = field(default_factory=UserFiles)
    has_steps: bool = True

    @property
    def spared(self) -> str | None:
        """An older checkpoint that this one must not displace, whatever came in between.

        A framework notes an id only after the checkpoint is taken. If it is killed in between again and
        again, it keeps coming back to the same id.
        """
        return self.state.rewound_to if self.keep > 1 else None

    def encode(self) -> bytes:
        # The checksum covers keys in sorted order, so the order of the tasks is kept by a list.
        ours = asdict(self) | {"bounds": [[name, *bounds] for name, bounds in self.bounds.items()]}
        return json.dumps(seal({"format": CHECKPOINT_VERSION, "checkpoint": ours})).encode() + b"\n"

    @classmethod
    def decode(cls, content: bytes, checkpoint_id: str, path: str) -> Self:
        """Parse the record at `path`. Raise `FormatError` if it is newer, and `DamagedError` for damage."""
        with parsing(path):
            document = unseal(json.loads(content), ("format", "checkpoint"))
        if document["format"] != CHECKPOINT_VERSION:
            raise FormatError(f"{path} has format version {document['format']!r:.20}; upgrade mmreplay")
        with parsing(path):
            ours = document["checkpoint"]
            if ours["id"] != checkpoint_id:
                raise ValueError("it describes another checkpoint")
            return cls(
                checkpoint_id,
                str(ours["buffer_uid"]),
                whole_number("taken", ours["taken_ns"], 0, 2**63),
                whole_number("keep", ours["keep"], 1),
                {str(name): (int(start), int(stop)) for name, start, stop in ours["bounds"]},
                _decode_state(ours["state"]),
                _decode_files(ours["files"]),
                bool(ours["has_steps"]),
            )


def _decode_state(state: dict[str, Any]) -> HandleState:
    writers = [
        SavedWriter(str(task), str(kind), [whole_number("an id", id, -1) for id in ids])
        for task, kind, ids in state["writers"]
    ]
    picks = {name: str(position) for name, position in state["picks"].items()}
    return HandleState(
        dict(state["rng_state"]), picks, writers, state["rewound_to"] and checked_id(state["rewound_to"])
    )


def _decode_files(files: dict[str, Any]) -> UserFiles:
    contents = {name: (int(size), int(crc)) for name, (size, crc) in files["contents"].items()}
    if not all(map(is_relative_name, [*files["names"], *files["folders"], *contents])):
        raise ValueError("a file's name leaves its folder")
    return UserFiles(list(files["names"]), list(files["folders"]), contents)
