"""The formats that can be imported, and running a format's reader."""

from collections.abc import Iterator
from types import ModuleType

from mmreplay.errors import ArgumentError, FormatError
from mmreplay.formats._containers.file_io import reading_as
from mmreplay.formats._datasets import (
    d3rlpy,
    diffusion_policy,
    dopamine,
    dreamer,
    drq,
    flat,
    imitation,
    lerobot,
    lists,
    minari,
    ogbench,
    rlds,
    robomimic,
    sb3,
    tianshou,
    torchrl,
)
from mmreplay.formats._importing.order_check import check_segment
from mmreplay.formats._reading.context import ImportContext, Segment, as_mapping
from mmreplay.formats._reading.normalize import normalize_segment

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
    "lists": lists,
    "flat": flat,
}
# Other names that `format` accepts.
ALIASES = {
    **dict.fromkeys(["d4rl", "d3rlpy", "hdf5", "npz", "zarr", "csv", "jsonl", "parquet", "rllib"], "flat"),
    **dict.fromkeys(["drqv2", "exorl", "dreamerv2"], "drq"),
    **dict.fromkeys(["libero", "isaac-lab"], "robomimic"),
    "umi": "diffusion-policy",
}


def detect_format(context: ImportContext, given: str | None) -> str:
    """Return the name in `READERS` of the given format, or else of the first that fits the source.

    Raise `FormatError` if none fits.
    """
    source = context.source
    with reading_as(source.name, "a data set"):
        if given == "d3rlpy" and d3rlpy.recognises(context):
            return "d3rlpy2"  # The files of d3rlpy 1 are flat arrays.
        if given:
            return ALIASES.get(given, given)
        for name, reader in READERS.items():
            if reader.recognises(context):
                return name
        keys = list(as_mapping(context.first_content()))
        held = f"the keys {keys[:20]!s:.400}" if keys else "no named arrays"
        file = source.data_files[0]
        if file in source.files and source.kind_of(file) in ("CSV", "TSV"):
            held += "; a table needs one row of headings, and as many cells in each row"
    raise FormatError(
        f"{source.name} is no data set of a known format: it has {held}. If those are steps, "
        "name them with --map THEIRS=obs and so on"
    )


def read_segments(context: ImportContext) -> Iterator[Segment]:
    """Yield the source's segments, checked and normalised. Those without steps are left out."""
    format = context.format
    if format != "flat" and (context.rows or (context.second_axis and format != "lists")):
        raise ArgumentError(
            f"--rows and --second-axis are for flat arrays, and {context.source.name} is {format}"
        )
    with reading_as(context.source.name, f"a data set of the format {format}"):
        for number, as_read in enumerate(READERS[format].read(context)):
            for stream, checked in enumerate(check_segment(context, as_read, number)):
                segment = normalize_segment(context, checked, (number, stream))
                if any(segment.columns.lengths):
                    yield segment
