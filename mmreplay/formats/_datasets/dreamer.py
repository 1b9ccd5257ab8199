"""DreamerV3: a chain of npz files for each worker, in which each file's name has the uuid of the next.

A row's action follows its observation. The reward and the flags of that step are in the next row.
"""

import re
from collections.abc import Iterator
from itertools import zip_longest

from mmreplay.errors import FormatError
from mmreplay.formats._containers.columns import join_columns
from mmreplay.formats._datasets import drq
from mmreplay.formats._reading.context import ImportContext, Segment
from mmreplay.formats._reading.segment_columns import SegmentColumns, in_next_row, read_flags

# A file is named TIME-UUID-SUCCESSOR-LENGTH.npz, where SUCCESSOR is the next file's uuid.
_NAME = re.compile(r"(?:.*/)?\d{8}T\w+-(?P<uuid>\w{22})-(?P<successor>\w{22})-(?P<length>\d+)\.npz", re.ASCII)
# A step starts from one row's observation, and has these values in the following row.
_IN_NEXT_ROW = ("rewards", "terminals", "discount")


def recognises(context: ImportContext) -> bool:
    tree = context.first_content()
    if not drq.has_dreamer_keys(tree):
        return False
    return "stepid" in tree or bool(_NAME.fullmatch(context.source.data_files[0]))


def read(context: ImportContext) -> Iterator[Segment]:
    for chain in _find_chains(context):
        continues = False
        for file, next_file in zip_longest(chain, chain[1:]):
            where = context.source.name_of(file)
            columns = _read_columns(context, file)
            if next_file:  # The file's last step ends in the first row of the next file.
                following = _read_columns(context, next_file).take(range(1))
                if following.keys() != columns.keys():
                    raise FormatError(f"{where} and its successor hold different arrays")
                columns |= {path: join_columns(column, following[path]) for path, column in columns.items()}
            if drq.STARTS not in columns:
                raise FormatError(f"{where} has no is_first, so it is not DreamerV3's")
            before_reset = in_next_row(read_flags(columns.pop(drq.STARTS), "is_first"))
            final = read_flags(columns.pop(drq.ENDS), "is_last") if drq.ENDS in columns else before_reset
            steps = columns.to_transitions(final, _IN_NEXT_ROW, before_reset)
            yield Segment(steps, where, continues=continues)
            continues = not before_reset[-2:-1].any()


def _find_chains(context: ImportContext) -> Iterator[list[str]]:
    """Yield the files of each chain in their order."""
    # A file that is saved again while it fills keeps its uuid. Only its longest version is used.
    files: dict[str, tuple[int, str, str]] = {}  # It has the length, the successor and the path, by uuid.
    for file in context.source.data_files:
        if match := _NAME.fullmatch(file):
            version = (int(match["length"]), match["successor"], file)
            files[match["uuid"]] = max(version, files.get(match["uuid"], version))
        else:
            context.note("some files do not name their successor, so episodes are cut at their ends")
            yield [file]
    successors = {successor for _, successor, _ in files.values()}
    for uuid in sorted(files, key=lambda uuid: uuid in successors):  # The heads of the chains come first.
        chain = []
        while uuid in files:
            _, uuid, file = files.pop(uuid)
            chain.append(file)
        if chain:
            yield chain


def _read_columns(context: ImportContext, file: str) -> SegmentColumns:
    where = context.source.name_of(file)
    columns = drq.name_dreamer_columns(context, context.content(file), where)
    count = columns.count_steps(where)
    if match := _NAME.fullmatch(file):
        count = min(count, int(match["length"]))  # Older versions saved the unwritten rows too.
    return columns.take(range(count))
