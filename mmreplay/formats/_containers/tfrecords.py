"""Reading TFRecord files of `tf.train.Example` messages, without TensorFlow."""

import struct
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from mmreplay._files.checksum import checksum
from mmreplay._util.arrays import Array

_BYTES_LIST, _FLOAT_LIST = 1, 2  # These are field numbers of `tf.train.Feature`. The third is of integers.
_VARINT, _LENGTH_DELIMITED = 0, 2  # These are wire types of protocol buffers.
_FIXED_SIZES = {1: 8, 5: 4}  # The other wire types have these sizes in bytes.


def read_records(file: IO[bytes], size_bytes: int) -> Iterator[memoryview]:
    """Yield each record's content. In the file, a checksum follows its length, and another its content."""
    while head := file.read(12):
        length, length_checksum = struct.unpack("<QI", head)
        if _masked_checksum(head[:8]) != length_checksum or length > size_bytes:
            raise ValueError("a record's length is damaged")
        content = file.read(length)
        if _masked_checksum(content) != struct.unpack("<I", file.read(4))[0]:
            raise ValueError("a record does not match its checksum")
        yield memoryview(content)


def _masked_checksum(content: bytes) -> int:
    """Return the checksum as TFRecord stores it: rotated by 15 bits, with a constant added."""
    value = checksum(content)
    return ((value >> 15 | value << 17) + 0xA282EAD8) & 0xFFFFFFFF


def parse_example(record: memoryview) -> dict[str, Any]:
    """Return an example's features by name. Each is a list of bytes, or a flat array of float32 or int64."""
    example: dict[str, Any] = {}
    empty = record[:0]
    for _, features in _iter_fields(record):
        for _, entry in _iter_fields(features):
            parts = dict(_iter_fields(entry))  # Field 1 is the name, and field 2 is the feature.
            kind, values = next(_iter_fields(parts.get(2, empty)), (_BYTES_LIST, empty))
            feature: Any = [bytes(item) for _, item in _iter_fields(values)]
            if kind == _FLOAT_LIST:
                feature = np.frombuffer(b"".join(feature), "<f4")
            elif kind != _BYTES_LIST:
                feature = _decode_varints(b"".join(feature))
            example[bytes(parts[1]).decode()] = feature
    return example


def _iter_fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    """Yield the number and the bytes of each field in a protocol buffer. Numbers are left encoded."""
    offset = 0
    while offset < len(message):
        tag, start = _read_varint(message, offset)
        wire_type = tag & 7
        if wire_type == _LENGTH_DELIMITED:
            length, start = _read_varint(message, start)
            offset = start + length
        elif wire_type == _VARINT:
            _, offset = _read_varint(message, start)
        else:
            offset = start + _FIXED_SIZES[wire_type]
        if offset > len(message):
            raise EOFError("a message ends early")
        yield tag >> 3, message[start:offset]


def _read_varint(message: memoryview, offset: int) -> tuple[int, int]:
    """Return the integer at an offset, and the offset after it."""
    value = 0
    for size, byte in enumerate(message[offset : offset + 10]):
        value |= (byte & 127) << 7 * size
        if byte < 128:
            return value, offset + size + 1
    raise EOFError("a number ends early")


def _decode_varints(content: bytes) -> Array:
    """Decode many integers at once: first the lowest seven bits of them all, then the next, and so on."""
    data = np.frombuffer(content, np.uint8)
    stops = np.flatnonzero(data < 128) + 1
    starts = np.append(0, stops)[:-1]
    values = np.zeros(len(stops), np.uint64)
    pending = np.arange(len(stops))
    for size in range(10):
        pending = pending[starts[pending] + size < stops[pending]]
        values[pending] |= (data[starts[pending] + size] & 127).astype(np.uint64) << np.uint64(7 * size)
    return values.view(np.int64)
