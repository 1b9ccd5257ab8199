"""DreamerV3: chains of npz files, one for each worker. A row's action follows its observation."""

import re
from collections.abc import Iterator

import numpy as np

from mmreplay.errors import FormatError
from mmreplay.formats._containers.columns import DataColumns, join_columns, take_rows
from mmreplay.formats._datasets import drq
from mmreplay.formats._reading.context import ImportContext, Segment
from mmreplay.formats._reading.normalize import count_steps, fold_final_rows, read_flags

_NAME = re.compile(r"(?:.*/)?\d{8}T\w+-(?P<uuid>\w{22})-(?P<successor>\w{22})-(?P<length>\d+)\.npz", re.ASCII)


def recognises(context: ImportContext) -> bool:
    tree = context.first_content()
    return drq.has_its_keys(tree) and (
        "stepid" in tree or bool(_NAME.fullmatch(context.source.data_files()[0]))
    )


def _chains(context: ImportContext) -> Iterator[list[str]]:
    """A file that is saved again while it fills keeps its uuid."""
    files: dict[str, tuple[int, str, str]] = {}
    for file in context.source.data_files():
        if match := _NAME.fullmatch(file):
            entry = (int(match["length"]), match["successor"], file)
            files[match["uuid"]] = max(entry, files.get(match["uuid"], entry))
        else:
            context.note("some files do not name their successor, so episodes are cut at their ends")
            yield [file]
    successors = {successor for _, successor, _ in files.values()}
    for uuid in sorted(files, key=lambda uuid: uuid in successors):
        chain = []
        while uuid in files:
            _, uuid, file = files.pop(uuid)
            chain.append(file)
        if chain:
            yield chain


def _columns(context: ImportContext, file: str) -> DataColumns:
    columns = drq.named(context, context.content(file), where := context.source.name_of(file))
    count = count_steps(columns, where)
    if match := _NAME.fullmatch(file):
        count = min(count, int(match["length"]))  # Older versions saved the unwritten rows too.
    return {path: take_rows(column, range(count)) for path, column in columns.items()}


def read(context: ImportContext) -> Iterator[Segment]:
    for chain in _chains(context):
        goes_on = False
        for number, file in enumerate(chain):
            columns, where = _columns(context, file), context.source.name_of(file)
            if chain[number + 1 :]:
                # Its last step ends in the next file.
                following = _columns(context, chain[number + 1])
                if following.keys() != columns.keys():
                    raise FormatError(f"{where} and its successor hold different arrays")
                columns = {
                    path: join_columns(column, take_rows(following[path], range(1)))
                    for path, column in columns.items()
                }
            if drq.STARTS not in columns:
                raise FormatError(f"{where} has no is_first, so it is not DreamerV3's")
            cut = np.append(read_flags(columns.pop(drq.STARTS), "is_first")[1:], False)
            final = read_flags(columns.pop(drq.ENDS), "is_last") if drq.ENDS in columns else cut
            steps = fold_final_rows(columns, final, ("rewards", "terminals", "discount"), cut)
            yield Segment(steps, where, continues=goes_on)
            goes_on = not cut[-2:-1].any()
