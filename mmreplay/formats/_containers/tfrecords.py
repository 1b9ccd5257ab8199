"""TFRecord files of `tf.train.Example` messages, without TensorFlow."""

import struct
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from mmreplay._files.checksum import checksum
from mmreplay._util.arrays import Array

_BYTES, _FLOATS = 1, 2


def records(file: IO[bytes], size_bytes: int) -> Iterator[memoryview]:
    """Each has its length, that one's checksum, its content, and the checksum of this."""
    while head := file.read(12):
        length, head_sum = struct.unpack("<QI", head)
        if _masked(head[:8]) != head_sum or length > size_bytes:
            raise ValueError("a record's length is damaged")
        content = file.read(length)
        if _masked(content) != struct.unpack("<I", file.read(4))[0]:
            raise ValueError("a record does not match its checksum")
        yield memoryview(content)


def _masked(content: bytes) -> int:
    value = checksum(content)
    return ((value >> 15 | value << 17) + 0xA282EAD8) & 0xFFFFFFFF


def example(record: memoryview) -> dict[str, Any]:
    """By name: a list of bytes, or a flat array of float32 or int64."""
    found: dict[str, Any] = {}
    for _, features in _fields(record):
        for _, entry in _fields(features):
            parts = dict(_fields(entry))
            kind, values = next(_fields(parts.get(2, record[:0])), (_BYTES, record[:0]))
            items = [bytes(item) for _, item in _fields(values)]
            found[bytes(parts[1]).decode()] = (
                items
                if kind == _BYTES
                else np.frombuffer(b"".join(items), "<f4")
                if kind == _FLOATS
                else _integers(b"".join(items))
            )
    return found


def _fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    """(number, bytes) of a protocol buffer's fields. A number that is not packed comes as its own bytes."""
    place = 0
    while place < len(message):
        tag, start = _varint(message, place)
        if tag & 7 == 2:
            length, start = _varint(message, start)
            place = start + length
        else:
            place = _varint(message, start)[1] if tag & 7 == 0 else start + {1: 8, 5: 4}[tag & 7]
        if place > len(message):
            raise EOFError("a message ends early")
        yield tag >> 3, message[start:place]


def _varint(message: memoryview, place: int) -> tuple[int, int]:
    value = 0
    for size, byte in enumerate(message[place : place + 10]):
        value |= (byte & 127) << 7 * size
        if byte < 128:
            return value, place + size + 1
    raise EOFError("a number ends early")


def _integers(content: bytes) -> Array:
    data = np.frombuffer(content, np.uint8)
    stops = np.flatnonzero(data < 128) + 1
    starts = np.append(0, stops)[:-1]
    values, numbers = np.zeros(len(stops), np.uint64), np.arange(len(stops))
    for size in range(10):
        numbers = numbers[starts[numbers] + size < stops[numbers]]
        values[numbers] |= (data[starts[numbers] + size] & 127).astype(np.uint64) << np.uint64(7 * size)
    return values.view(np.int64)
