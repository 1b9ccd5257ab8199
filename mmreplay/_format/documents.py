"""Zarr v3 documents (the `zarr.json` files), and the checksum that guards our attributes in them.

To *seal* attributes is to add the key `checksum`, which is the CRC-32 of the others as canonical JSON.
"""

import json
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from mmreplay._codecs import RAW
from mmreplay.errors import DamagedError

MAX_DOCUMENT_BYTES = 64 << 20
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, RecursionError, OverflowError)
"""What parsing a damaged document, or looking into the result, can raise."""

_FILL_VALUES = {"bool": False, "float": 0.0, "complex": [0.0, 0.0], "string": "", "bytes": ""}


def group_document(attributes: dict[str, Any] | None = None) -> bytes:
    """Return the document of a Zarr group."""
    return _encode({"zarr_format": 3, "node_type": "group", "attributes": attributes or {}})


def array_document(
    axes: Sequence[str],
    shape: Sequence[int],
    data_type: str,
    chunk_rows: int,
    value_codecs: list[dict[str, Any]] | None = None,
    attributes: dict[str, Any] | None = None,
) -> bytes:
    """Return the document of a Zarr array.

    Its chunks are plain C arrays. With `value_codecs` they are packs, in which those codecs encode each row.
    """
    codecs: list[dict[str, Any]] = [RAW]
    if value_codecs is not None:
        # With an index at its start and no checksum on that, a pack stays valid while it is appended to.
        pack = {"chunk_shape": [1, *shape[1:]], "codecs": value_codecs, "index_codecs": codecs}
        codecs = [{"name": "sharding_indexed", "configuration": {**pack, "index_location": "start"}}]
    return _encode(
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
    """Return whether this is the document of a group or an array as mmreplay makes them inside a task."""
    with suppress(*MALFORMED):
        document = json.loads(content)
        if document["node_type"] == "group":
            return bool(document == json.loads(group_document()))
        # `ArraySpec` and `Erasure` give the first axis one of these names.
        return bool(re.fullmatch(r"step(_lane_\d+|_run)?", document["dimension_names"][0]))
    return False


def seal(attributes: dict[str, Any]) -> dict[str, Any]:
    """Return the attributes with their checksum."""
    return {**attributes, "checksum": _checksum(attributes)}


def unseal(attributes: dict[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    """Return the attributes that `keys` names. Raise `ValueError` if they do not match their checksum.

    Further keys are ignored, since anyone may have added them.
    """
    ours = {key: attributes[key] for key in keys}
    if attributes["checksum"] != _checksum(ours):
        raise ValueError("its content does not match its checksum")
    return ours


def sealed_group_document(attributes: dict[str, Any], long_key: str, long_json: bytes) -> bytes:
    """Return the document of a group that has sealed attributes under the key `mmreplay`.

    One more attribute, `long_key`, has a value that is slow to encode. The caller gives that as canonical
    JSON, and it is pasted in where a placeholder stood.
    """

    def encode(tree: dict[str, Any]) -> bytes:
        placeholder = canonical_json({long_key: 0})[1:-1]
        # Quotes inside text are escaped, so only the key itself can match.
        return canonical_json(tree).replace(placeholder, placeholder.removesuffix(b"0") + long_json, 1)

    ours = attributes | {long_key: 0}
    ours["checksum"] = zlib.crc32(encode(ours))
    return encode(json.loads(group_document({"mmreplay": ours}))) + b"\n"


def canonical_json(value: Any) -> bytes:
    """Return the value as the JSON that checksums cover, which has sorted keys and no white space."""
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()


@contextmanager
def parsing(path: str) -> Iterator[None]:
    """Turn whatever goes wrong in parsing a document into a `DamagedError` that names its file."""
    try:
        yield
    except MALFORMED as error:
        reason = f"{error} is missing" if type(error) is KeyError else str(error)
        raise DamagedError(f"{path} is damaged ({reason}); restore it from a copy") from error


def _checksum(attributes: dict[str, Any]) -> int:
    return zlib.crc32(canonical_json(attributes))


def _encode(document: dict[str, Any]) -> bytes:
    return json.dumps(document, allow_nan=False).encode() + b"\n"
