"""The formats that can be imported, and running a format's reader."""

from collections.abc import Iterator
from functools import partial
from types import ModuleType

import numpy as np

from mmreplay._schema.flags import END_FLAGS
from mmreplay.formats._containers.file_io import reading_as
from mmreplay.formats._datasets import (
    d3rlpy,
    diffusion_policy,
    dopamine,
    dreamer,
    drq,
    homemade,
    imitation,
    lerobot,
    minari,
    ogbench,
    rlds,
    robomimic,
    sb3,
    tianshou,
    torchrl,
)
from mmreplay.formats._importing.checks import check_order
from mmreplay.formats._proposing import episodes, extent
from mmreplay.formats._reading.context import ImportContext, Segment
from mmreplay.formats._reading.finishing import Finisher
from mmreplay.formats._reading.flattening import FlatRows
from mmreplay.formats._reading.layout import EPISODE, SourceLayout
from mmreplay.formats._reading.names import TERMINALS
from mmreplay.formats._reading.observations import ObservationIndex
from mmreplay.formats._reading.ordering import StepPlan

# Each module has `recognises(context)` and `read(context)`. They are tried in this order.
READERS: dict[str, ModuleType] = {
    "rlds": rlds,
    "dopamine": dopamine,
    "torchrl": torchrl,
    "lerobot": lerobot,
    "minari": minari,
    "diffusion-policy": diffusion_policy,
    "d3rlpy2": d3rlpy,
    "robomimic": robomimic,
    "sb3": sb3,
    "tianshou": tianshou,
    "imitation": imitation,
    "dreamerv3": dreamer,
    "drq": drq,
    "ogbench": ogbench,
    "flat": homemade,
    "lists": homemade,
}
# Other names that `format` accepts.
ALIASES = {
    **dict.fromkeys(["d4rl", "d3rlpy", "hdf5", "npz", "zarr", "csv", "jsonl", "parquet", "rllib"], "flat"),
    **dict.fromkeys(["drqv2", "exorl", "dreamerv2"], "drq"),
    **dict.fromkeys(["libero", "isaac-lab"], "robomimic"),
    "umi": "diffusion-policy",
}


def detect_format(context: ImportContext) -> str:
    """Return the name in `READERS` of the format that the user has given, or else of the first that fits."""
    layout = context.layout
    with reading_as(context.source.name, "a data set"):
        if layout.format == "d3rlpy" and d3rlpy.recognises(context):
            return "d3rlpy2"  # The files of d3rlpy 1 are flat arrays.
        if layout.format:
            return ALIASES.get(layout.format, layout.format)
        if any(EPISODE in name for name in [layout.key or "", *layout.map]):
            return "flat"
        return next(name for name, reader in READERS.items() if reader.recognises(context))


def read_segments(context: ImportContext) -> Iterator[Segment]:
    """Yield the source's segments as they are stored. Those without steps are left out.

    The first pass settles each segment's layout. The second only carries it out again.
    """
    rows, open_end = 0, None
    with reading_as(context.source.name, f"a data set of the format {context.format}"):
        for number, segment in enumerate(READERS[context.format].read(context)):
            if context.is_export:
                segment.flag_names = END_FLAGS
            propose = partial(extent.propose, context, segment, segment.layout or context.layout)
            layout = context.memoize((number, "extent"), propose)
            flat = FlatRows(context, segment, layout)
            finished = Finisher(flat, context.memoize(number, partial(_plan, flat, layout))).run()
            if any(finished.columns.lengths):
                if segment.holds == "file" and context.has_several_files and not context.is_export:
                    link = partial(_link, finished, open_end)
                    finished.continues, open_end = context.memoize((number, "link"), link)
                yield finished
            rows += flat.count
            if rows >= context.most_rows(flat.columns):
                context.is_cut_short = True
                return


def _link(segment: Segment, open_end: int | None) -> tuple[bool, int | None]:
    """Return whether a file goes on with the episode that the file before it left open, and its own open end.

    An open end is the hash of the last `next_obs`. Whole numbers give none, since they may match by chance.
    """
    count = segment.columns[TERMINALS].shape[0]
    has_ended = any(segment.columns[flag,][count - 1 :][0] for flag in END_FLAGS)
    if has_ended and open_end is None:
        return False, None
    index = ObservationIndex(segment.columns.select("obs", "next_obs").take(np.array([0, count - 1])), 2)
    if not index.pairs or index.is_discrete or index.is_constant:
        return False, None
    return int(index.obs_hashes[0]) == open_end, None if has_ended else int(index.next_obs_hashes[1])


def _plan(flat: FlatRows, layout: SourceLayout) -> StepPlan:
    order = episodes.settle(flat, layout)
    check_order(order)
    return order.plan()
