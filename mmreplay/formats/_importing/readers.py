"""The formats that can be imported, and running a format's reader."""

from collections.abc import Iterator
from functools import partial
from types import ModuleType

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
from mmreplay.formats._reading.layout import EPISODE, Layout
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
    rows = 0
    with reading_as(context.source.name, f"a data set of the format {context.format}"):
        for number, segment in enumerate(READERS[context.format].read(context)):
            if context.is_export:
                segment.flag_names = END_FLAGS
            propose = partial(extent.propose, context, segment, segment.layout or context.layout)
            layout = context.memoize((number, "extent"), propose)
            flat = FlatRows(context, segment, layout)
            finished = Finisher(flat, context.memoize(number, partial(_plan, flat, layout))).run()
            if any(finished.columns.lengths):
                yield finished
            rows += flat.count
            if rows >= context.most_rows(flat.columns):
                context.is_cut_short = True
                return


def _plan(flat: FlatRows, layout: Layout) -> StepPlan:
    order = episodes.settle(flat, layout)
    check_order(order)
    return order.plan()
