"""What `fuzz.py` feeds. Each function takes a scratch folder, and gives some good inputs and their reader."""

import collections
import io
import json
import pickle
import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import mmreplay as mr
from campaigns import workload
from mmreplay._conditions.columns import EpisodeColumns
from mmreplay._conditions.filters import parse_filter
from mmreplay._fields.registry import KINDS
from mmreplay._format import chunking, task_metadata
from mmreplay._format.catalog import Catalog
from mmreplay._format.documents import parsing, seal
from mmreplay._format.manifest import Manifest
from mmreplay._format.record import TaskRecord
from mmreplay._schema.labels import Label
from mmreplay.formats._containers import pickles as pickle_files
from mmreplay.formats._containers import tfrecords as tfrecord_files
from mmreplay.formats._containers.file_io import reading_as

Target = tuple[list[bytes], Callable[[bytes], None]]


@contextmanager
def refusals() -> Iterator[None]:
    """Our errors are right, unless they stand for a lack of memory: no input is large."""
    try:
        yield
    except mr.Error as error:
        if isinstance(error.__cause__, MemoryError):
            raise


def _buffer(scratch: Path) -> Path:
    vars(chunking).update(_SMALLEST_CHUNK_BYTES=1024, _LEAST_REACH_ENVS=4, _SMALLEST_PACK_ROWS=16)
    with mr.open(path := scratch / "replay.zarr") as buffer:
        for kind in workload.KINDS:
            task = workload.create(buffer, kind, 40, kind)
            stream = workload.Stream(task, workload.Ledger(), 1)
            workload.take_notes(task, stream, task.consumer("learner"))
            task.label(0, score=float("nan"))
    return path


def _resealed(content: bytes, *keys: str) -> bytes:
    """With a fitting checksum, or nearly every input would stop at that."""
    with suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):
        ours = document = json.loads(content)
        for key in keys:
            ours = ours[key]
        ours.update(seal({name: value for name, value in ours.items() if name != "checksum"}))
        return json.dumps(document).encode()
    return content


def pickles(scratch: Path) -> Target:
    values = [
        {"obs": np.arange(6.0).reshape(2, 3), "done": np.bool_(1), "text": np.array(["a", "bc"])},
        collections.deque([(np.ones(2, ">i2"), 1.5, None, b"x", {1, 2})], 5),
        SimpleNamespace(
            a=collections.OrderedDict(b=np.array([[], {}], object)), c=np.ones((2, 2), order="F")
        ),
        collections.defaultdict(list, a=[bytearray(3), 1 << 70, frozenset("a"), 2j]),
    ]
    seeds = [pickle.dumps(value, protocol) for value in values for protocol in (0, 2, 4, 5)]
    for value in (np.eye(2), np.array(values[0], object)):
        np.save(file := io.BytesIO(), value)
        seeds.append(file.getvalue())

    def parse(content: bytes) -> None:
        with refusals(), reading_as("input", "a pickle"):
            pickle_files.read(io.BufferedReader(io.BytesIO(content)), "input")

    return seeds, parse


def packs(scratch: Path) -> Target:
    """The first byte chooses a file, and the rest takes the place of its beginning."""
    path = _buffer(scratch)
    shards = (
        file.parent for file in sorted(path.rglob("zarr.json")) if b"sharding_indexed" in file.read_bytes()
    )
    files = [(file, file.read_bytes()) for folder in shards for file in sorted(folder.glob("c.0*"))]
    buffer = mr.open(path, "r")

    def parse(content: bytes) -> None:
        file, whole = files[content[0] % len(files) if content else 0]
        task = buffer[file.relative_to(path).parts[0]]
        with open(file, "r+b", 0) as opened:
            opened.write(content[1 : len(whole) + 1])
            for call in (task.read, lambda: task.sample(8, view=mr.History(2))):
                with refusals():
                    call()
            opened.seek(0)
            opened.write(whole)

    return [bytes([number]) + whole[:8000] for number, (_, whole) in enumerate(files)], parse


def records(scratch: Path) -> Target:
    """And catalogs."""
    path = _buffer(scratch)

    def parse(content: bytes) -> None:
        with refusals():
            record = TaskRecord.decode(_resealed(content, "attributes"), "input", KINDS)
            for array in record.layout.arrays if record.layout else ():
                array.document(record.stop)
            record.encode()
        with refusals():
            Catalog.decode(_resealed(content, "attributes", "mmreplay"), "input").encode()

    return [file.read_bytes() for file in (path / "zarr.json", *path.glob("[a-z]*/zarr.json"))], parse


def manifests(scratch: Path) -> Target:
    with mr.open(scratch / "replay.zarr") as buffer:
        buffer.task("a").add(obs=1)
        buffer.backup(scratch / "backup")

    def parse(content: bytes) -> None:
        with refusals():
            manifest = Manifest.decode(_resealed(content), "input")
            assert Manifest.decode(manifest.encode(), "again") == manifest
            assert all((scratch / name).is_relative_to(scratch) for name in manifest.files)

    return [file.read_bytes() for file in scratch.glob("backup/manifests/*")], parse


def notes(scratch: Path) -> Target:
    """The documents of release 2, and the headers and entries of journals."""
    kinds = task_metadata.METADATA_KINDS
    path = _buffer(scratch)
    journals = [(path / task_metadata.journal_name("plain", kind)).read_bytes() for kind in kinds]
    entries = [task_metadata.decode_entries(journal[task_metadata.HEADER_BYTES :])[0] for journal in journals]
    states = [kind.apply_entries({}, own) for kind, own in zip(kinds, entries, strict=True)]
    seeds = [journal[: task_metadata.HEADER_BYTES] for journal in journals]
    for kind, state in zip(kinds, states, strict=True):
        seeds += [
            task_metadata.encode_legacy_document(kind, state, bytes(8)),
            json.dumps(kind.to_entry(state)).encode(),
        ]

    def parse(content: bytes) -> None:
        journal = struct.pack("<II", len(content), zlib.crc32(content)) + content + content
        with refusals(), parsing("input"):
            task_metadata.JournalHeader.decode(content)
        for kind, state in zip(kinds, states, strict=True):
            with refusals(), parsing("input"):
                entry = task_metadata.decode_legacy_document(_resealed(content, "attributes", "mmreplay"))[0]
                kind.to_entry(kind.apply_entries({}, [entry]))
            with refusals(), parsing("input"):
                kind.without_steps_from(
                    kind.apply_entries(state, task_metadata.decode_entries(journal)[0]), 5
                )

    return seeds, parse


def tfrecords(scratch: Path) -> Target:
    def field(number: int, content: bytes) -> bytes:
        return bytes([number << 3 | 2, len(content)]) + content

    values = (field(1, b"text"), field(1, struct.pack("<2f", 1, 2)), field(1, b"\x01\xff\xff\x03"))
    entries = (field(1, field(1, b"name") + field(2, field(n, value))) for n, value in enumerate(values, 1))

    def parse(content: bytes) -> None:
        with refusals(), reading_as("input", "a record"):
            tfrecord_files.parse_example(memoryview(content))
        with refusals(), reading_as("input", "records"):
            list(tfrecord_files.read_records(io.BytesIO(content), len(content)))

    return [field(1, b"".join(entries))], parse


def filters(scratch: Path) -> Target:
    first_ids = np.arange(3)
    labels = {"ok": np.ones(2, bool), "by": np.array([*"ab"], object), "tries": np.arange(2)}
    table = EpisodeColumns(
        {"first_ids": first_ids, "lengths": np.arange(3), "returns": np.eye(3)},
        {name: Label(first_ids[:2], values) for name, values in labels.items()},
    )

    def parse(content: bytes) -> None:
        with suppress(mr.errors.ArgumentError):
            mask = parse_filter(content.decode(errors="surrogateescape")).evaluate(table.for_filter).true
            assert (mask.dtype, mask.shape) == (bool, (3,))

    return [
        b"returns >= 1e3 and not (ok or by in (a, 'b c'))",
        b'lengths != -2 or by < "x" or ok = true',
        b"0 < returns[1] <= 2 & ~ok | tries is not missing or tries between 1 and 2",
    ], parse
