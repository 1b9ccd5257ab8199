"""The manifest of a backup: the document that says which pieces make up each file of the buffer.

Each piece is stored as an object that is named by its SHA-256, so backups share the pieces that are equal.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Self

from mmreplay._format.checkpoint import id_among, is_relative_name
from mmreplay._format.documents import parsing, seal, unseal
from mmreplay._format.names import RUNTIME, ZARR_JSON
from mmreplay._util.arguments import whole_number
from mmreplay.errors import FormatError

MANIFEST_VERSION = 1
DIGEST = re.compile(r"[0-9a-f]{64}")
LARGEST_PIECE_BYTES = 16 << 20
MAX_FILE_BYTES = 1 << 40
PUBLISHED = "+published"
"""What follows the buffer's uid in the manifest and the file `owner` of a publication.

An older release takes it for another buffer's, and so sends no backup there either.
"""

Piece = tuple[str, int]
"""A piece of a file: its SHA-256 in hex, and its size in bytes."""
Files = dict[str, tuple[int, list[Piece]]]
"""The size and the pieces of each file, by its name. Zeros follow the pieces up to the size."""


@dataclass(frozen=True)
class Manifest:
    """The content of one backup.

    Attributes:
        buffer_uid: The uid of the buffer that was backed up. In a publication, `PUBLISHED` follows it.
        taken_ns: When the buffer was captured, in nanoseconds since 1970.
        files: The buffer's files, and for a checkpoint also its own.
    """

    buffer_uid: str
    taken_ns: int
    files: Files

    @property
    def pieces(self) -> set[Piece]:
        return {piece for _, pieces in self.files.values() for piece in pieces}

    @property
    def checkpoint_id(self) -> str | None:
        """The id of the checkpoint that this backup is, or None for a plain backup."""
        return id_among(self.files)

    @property
    def has_steps(self) -> bool:
        """Whether it holds a buffer. The checkpoint of a read-only handle does not."""
        return ZARR_JSON in self.files

    def encode(self) -> bytes:
        files = {name: {"size": size, "pieces": pieces} for name, (size, pieces) in self.files.items()}
        ours = {"format": MANIFEST_VERSION, "buffer": self.buffer_uid, "taken": self.taken_ns, "files": files}
        return json.dumps(seal(ours), separators=(",", ":")).encode() + b"\n"

    @classmethod
    def decode(cls, content: bytes, path: str) -> Self:
        """Parse the manifest at `path`. Raise `FormatError` if it is newer, and `DamagedError` for damage."""
        with parsing(path):
            document = json.loads(content)
            version = whole_number("format", document["format"], 1)
        if version != MANIFEST_VERSION:
            raise FormatError(f"{path} has format version {version}, which is newer; upgrade mmreplay")
        with parsing(path):
            ours = unseal(document, ("format", "buffer", "taken", "files"))
            taken_ns = whole_number("taken", ours["taken"], 0)
            files = {_checked_file_name(name): _decode_file(file) for name, file in ours["files"].items()}
            return cls(str(ours["buffer"]), taken_ns, files)


def is_published(owner: str | None) -> bool:
    """Return whether the `buffer_uid` of a manifest, or the owner of a repository, is a publication's."""
    return owner is not None and owner.endswith(PUBLISHED)


def with_offsets(pieces: list[Piece]) -> Iterator[tuple[int, Piece]]:
    """Return the pieces of a file, each with the offset at which it begins."""
    return zip(accumulate((size for _, size in pieces), initial=0), pieces, strict=False)


def _checked_file_name(name: str) -> str:
    """Return the name, unless a restore would write it outside the buffer or among the runtime files."""
    if name.partition("/")[0] == RUNTIME or not is_relative_name(name):
        raise ValueError(f"{name!r:.60} is no file of a buffer")
    return name


def _decode_file(file: dict[str, Any]) -> tuple[int, list[Piece]]:
    """Check a file's item in a manifest, and return its size and its pieces."""
    pieces = [
        (digest, whole_number("a piece", size, 1, LARGEST_PIECE_BYTES)) for digest, size in file["pieces"]
    ]
    if not all(DIGEST.fullmatch(digest) for digest, _ in pieces):
        raise ValueError("an object's name is no digest")
    return whole_number(
        "a file's size", file["size"], sum(size for _, size in pieces), MAX_FILE_BYTES
    ), pieces
