"""The document that says which objects make up each file of a backed-up buffer."""

import json
import re
from dataclasses import dataclass
from typing import Any, Self

from mmreplay._format.documents import parsing, seal, unseal
from mmreplay._format.names import RUNTIME
from mmreplay._util.arguments import whole_number
from mmreplay.errors import FormatError

FORMAT_VERSION = 1
DIGEST = re.compile(r"[0-9a-f]{64}")
LARGEST_PIECE_BYTES = 16 << 20

Piece = tuple[str, int]
"""An object's SHA-256 in hex, and its size."""


@dataclass(frozen=True)
class Manifest:
    buffer_uid: str
    taken_ns: int  # When the buffer stood so, since 1970.
    files: dict[str, tuple[int, list[Piece]]]  # By name: the size, and the pieces that it begins with.

    @property
    def pieces(self) -> set[Piece]:
        return {piece for _, pieces in self.files.values() for piece in pieces}

    def encode(self) -> bytes:
        files = {name: {"size": size, "pieces": pieces} for name, (size, pieces) in self.files.items()}
        document = seal(
            {"format": FORMAT_VERSION, "buffer": self.buffer_uid, "taken": self.taken_ns, "files": files}
        )
        return json.dumps(document, separators=(",", ":")).encode() + b"\n"

    @classmethod
    def decode(cls, content: bytes, where: str) -> Self:
        with parsing(where):
            document = json.loads(content)
            version = whole_number("format", document["format"], 1)
        if version != FORMAT_VERSION:
            raise FormatError(f"{where} has format version {version}, which is newer; upgrade mmreplay")
        with parsing(where):
            ours = unseal(document, ("format", "buffer", "taken", "files"))
            return cls(
                str(ours["buffer"]),
                whole_number("taken", ours["taken"], 0),
                {_name(name): _file(file) for name, file in ours["files"].items()},
            )


def _name(name: str) -> str:
    parts = name.split("/")
    if "\0" in name or parts[0] == RUNTIME or not {"", ".", ".."}.isdisjoint(parts):
        raise ValueError(f"{name!r:.60} is no file of a buffer")
    return name


def _file(file: dict[str, Any]) -> tuple[int, list[Piece]]:
    pieces = [
        (digest, whole_number("a piece", size, 1, LARGEST_PIECE_BYTES)) for digest, size in file["pieces"]
    ]
    if not all(DIGEST.fullmatch(digest) for digest, _ in pieces):
        raise ValueError("an object's name is no digest")
    return whole_number("a file's size", file["size"], sum(size for _, size in pieces), 1 << 40), pieces
