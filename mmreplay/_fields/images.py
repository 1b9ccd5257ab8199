"""Fields whose entries are JPEG or PNG files. They lie as compressed and deduplicated ones do.

A step's checksum covers the files, so nothing but a batch needs them decoded, and no copy encodes them again.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from mmreplay._fields import threads
from mmreplay._fields.base import EncodedSteps, NewSteps
from mmreplay._fields.columns import Columns
from mmreplay._fields.compressed import Compressed
from mmreplay._fields.deduplicated import Deduplicated, references_of
from mmreplay._fields.packs import encode_entry, pack_write, read_entries
from mmreplay._format.arrays import ArraySpec
from mmreplay._kernel import core
from mmreplay._schema.encoded import split_frames
from mmreplay._schema.fields import Field, image_codec
from mmreplay._schema.forms import object_array
from mmreplay._util.arrays import Array, Ids

_FEATURE = "images"


def _files(array: ArraySpec, frames: list[Any], are_files: list[bool]) -> list[bytes]:
    """Of frames that are each the bytes of the pixels, or a file already."""
    files, wanted = list(frames), [number for number, is_file in enumerate(are_files) if not is_file]

    def work(start: int, stop: int) -> None:
        for number in wanted[start:stop]:
            files[number] = encode_entry(array, frames[number])

    threads.share(work, len(wanted), len(wanted) * array.field.row_bytes)
    return files


class Images(Compressed):
    feature, stores_encoded = _FEATURE, True

    @classmethod
    def accepts(cls, field: Field) -> bool:
        return not field.dedupe and image_codec(field) is not None

    @classmethod
    def encode(cls, sharers: Sequence[Self], columns: Columns, new: NewSteps, memory: Any) -> EncodedSteps:
        array, values = sharers[0].array, new.values[sharers[0].path]
        files = (
            values[:, 0].tolist()
            if values.dtype.hasobject
            else _files(array, list(values), [False] * len(values))
        )
        return EncodedSteps(
            pack=pack_write(columns[array], files), entries={sharers[0].path: object_array(files)[:, None]}
        )

    def entries(self, columns: Columns, ids: Ids, stop: int = -1) -> Array:
        return object_array(read_entries(columns, self.array, ids, stop))[:, None]


class _Known(NamedTuple):
    """A frame of a stream's last step."""

    given: bytes  # Its pixels, or its file if it came as one.
    is_file: bool
    number: int  # Among the frames of the call under way.
    reference: int  # As `PackWrite` has it.


@dataclass(frozen=True)
class DeduplicatedImages(Deduplicated):
    feature, stores_encoded = _FEATURE, True

    @classmethod
    def accepts(cls, field: Field) -> bool:
        return field.dedupe and image_codec(field) is not None

    @classmethod
    def encode(cls, sharers: Sequence[Self], columns: Columns, new: NewSteps, memory: Any) -> EncodedSteps:
        """A frame that equals one of its stream's last step is neither encoded nor stored again.

        The memory is, by stream, (given, is_file, file, reference) for each of those.
        """
        array, field, count = sharers[0].data, sharers[0].field, len(new.streams)
        lanes, memory = array.lanes, memory or {}
        frames: list[tuple[bytes, bool]] = []  # The files of earlier calls, and what is new.
        fresh: list[int] = []  # The numbers of the latter.
        references, numbers = np.empty((2, len(sharers), count, field.stack), np.int64)
        sizes, last = np.full((count, lanes), -1), dict[int, list[_Known]]()
        for step, stream in enumerate(new.streams.tolist()):
            if stream not in last:
                kept = memory.get(stream, ())
                last[stream] = [_Known(own[0], own[1], len(frames) + i, own[3]) for i, own in enumerate(kept)]
                frames += [(own[2], True) for own in kept]
            oldest = (step - array.rows_kept_behind) * lanes
            known = [k for k in last[stream] if _place(k.reference, new.first_id * lanes) >= oldest]
            used, lane = dict[int, _Known](), 0
            for sharer, stored in enumerate(sharers):
                is_file = (value := new.values[stored.path][step]).dtype.hasobject
                for position, frame in enumerate(value if is_file else split_frames(field, value)):
                    given: Any = frame if is_file else frame.tobytes()
                    found = next((k for k in known if k.given == given and k.is_file == is_file), None)
                    if found is None:
                        known.append(found := _Known(given, is_file, len(frames), -1 - (step * lanes + lane)))
                        fresh.append(len(frames))
                        frames.append((given, is_file))
                        sizes[step, lane], lane = 0, lane + 1
                    used[found.number] = found
                    references[sharer, step, position], numbers[sharer, step, position] = (
                        found.reference,
                        found.number,
                    )
            last[stream] = list(used.values())
        files = object_array(_files(array, *map(list, zip(*frames, strict=True))))
        sizes[sizes == 0] = [len(file) for file in files[fresh]]
        pack = core.PackWrite(columns[array], b"".join(files[fresh]), sizes, references)

        def remember() -> Any:
            first = pack.start * lanes
            return memory | {
                stream: [
                    (k.given, k.is_file, files[k.number], first + _place(k.reference, first)) for k in own
                ]
                for stream, own in last.items()
            }

        rows = {stored.path: own for stored, own in zip(sharers, references, strict=True)}
        entries = {stored.path: files[own] for stored, own in zip(sharers, numbers, strict=True)}
        return EncodedSteps(rows, pack, remember, entries)

    def entries(self, columns: Columns, ids: Ids, stop: int = -1) -> Array:
        if stop < 0:
            references = references_of(columns, self.array, ids)
        else:
            references = self._run_of_references(columns, stop - len(ids), stop)
        return object_array(read_entries(columns, self.data, references.ravel(), stop)).reshape(
            references.shape
        )


def _place(reference: int, first: int) -> int:
    """Counted from the first entry of a write, which is `first`."""
    return reference - first if reference >= 0 else -1 - reference
