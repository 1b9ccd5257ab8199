"""Zarr v3 metadata documents, and the checksum that guards our attributes in them."""

import json
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from mmreplay._codecs.base import RAW
from mmreplay.errors import DamagedError

MAX_DOCUMENT_BYTES = 64 << 20
_FILL_VALUES = {"bool": False, "float": 0.0, "complex": [0.0, 0.0], "string": "", "bytes": ""}


def group_document(attributes: dict[str, Any] | None = None) -> bytes:
    return _encoded({"zarr_format": 3, "node_type": "group", "attributes": attributes or {}})


def array_document(
    axes: Sequence[str],
    shape: Sequence[int],
    data_type: str,
    chunk_rows: int,
    entry_codecs: list[dict[str, Any]] | None = None,
    attributes: dict[str, Any] | None = None,
) -> bytes:
    """An array whose chunk files are raw C arrays; with `entry_codecs`, packs of single rows."""
    codecs: list[dict[str, Any]] = [RAW]
    if entry_codecs is not None:
        # With an index at its start and no checksum on that, a pack stays valid while it is appended to.
        pack = {"chunk_shape": [1, *shape[1:]], "codecs": entry_codecs, "index_codecs": codecs}
        codecs = [{"name": "sharding_indexed", "configuration": {**pack, "index_location": "start"}}]
    return _encoded(
        {
            "zarr_format": 3,
            "node_type": "array",
            "shape": shape,
            "data_type": data_type,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [chunk_rows, *shape[1:]]}},
            # With ".", all chunks of an array lie in one directory, which one fsync covers.
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "fill_value": _FILL_VALUES.get(data_type.rstrip("0123456789"), 0),
            "codecs": codecs,
            "dimension_names": axes,
            "attributes": attributes or {},
        }
    )


def is_our_node(content: bytes) -> bool:
    """Whether it is the document of a group or array as we make them inside a task."""
    with suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):
        document = json.loads(content)
        if document["node_type"] == "group":
            return bool(document == json.loads(group_document()))
        return bool(re.fullmatch(r"step(_lane_\d+)?", document["dimension_names"][0]))
    return False


def seal(attributes: dict[str, Any]) -> dict[str, Any]:
    return {**attributes, "checksum": _checksum(attributes)}


def sealed_group_document(name: str, attributes: dict[str, Any], key: str, value: bytes) -> bytes:
    """A group with sealed attributes under `name`. That of `key` is long, and comes `compact` already."""

    def filled_in(tree: dict[str, Any]) -> bytes:
        # Quotes inside text are escaped, so only the key itself can match.
        before, entry, after = compact(tree).partition(compact({key: 0})[1:-1])
        return b"".join([before, entry[:-1], value, after])

    ours = attributes | {key: 0}
    ours["checksum"] = zlib.crc32(filled_in(ours))
    return filled_in(json.loads(group_document({name: ours}))) + b"\n"


def compact(value: Any) -> bytes:
    """As checksums cover it."""
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()


def unseal(attributes: dict[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    """The attributes named in `keys`, if they match their checksum. Others may have been added by anyone."""
    ours = {key: attributes[key] for key in keys}
    if attributes["checksum"] != _checksum(ours):
        raise ValueError("its content does not match its checksum")
    return ours


@contextmanager
def parsing(path: str) -> Iterator[None]:
    """Whatever goes wrong in reading a document means that the file is damaged."""
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError, OverflowError) as error:
        reason = f"{error} is missing" if type(error) is KeyError else str(error)
        raise DamagedError(f"{path} is damaged ({reason}); restore it from a copy") from error


def _checksum(attributes: dict[str, Any]) -> int:
    return zlib.crc32(compact(attributes))


def _encoded(document: dict[str, Any]) -> bytes:
    return json.dumps(document, allow_nan=False).encode() + b"\n"
