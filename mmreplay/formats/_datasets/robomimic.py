"""robomimic, LIBERO and Isaac Lab: HDF5 with a group data/demo_N for each episode."""

from collections.abc import Iterator, Mapping
from typing import Any

from mmreplay.errors import FormatError
from mmreplay.formats._containers.source import natural_sort_key
from mmreplay.formats._reading.context import ImportContext, Segment, as_mapping, keys_by_role, roles_in


def _demos(content: Any) -> Mapping[str, Any]:
    """Any groups will do, if they have actions."""
    tree = as_mapping(content)
    groups = as_mapping(tree["data"]) if "data" in tree else tree
    first = next(iter(groups), None)
    numbered = isinstance(first, str) and first[-1:].isdigit()
    return groups if numbered and first and "actions" in roles_in(groups[first]) else {}


def recognises(context: ImportContext) -> bool:
    return bool(_demos(context.first_content()))


def read(context: ImportContext) -> Iterator[Segment]:
    for where, content in context.contents():
        if not (demos := _demos(content)):
            raise FormatError(f"{where} has no groups such as data/demo_0")
        for name in sorted(demos, key=natural_sort_key):
            demo = as_mapping(demos[name])
            fixed: dict[tuple[str, ...], tuple[str, ...]] = {}
            if (key := keys_by_role(demo).get("done")) and "data" in as_mapping(content):
                context.note(
                    "dones means success here, and is kept as it is; each group is a truncated episode"
                )
                fixed[key,] = ("dones",)
            yield Segment(
                context.name_columns(demo, fixed), f"{where}, {name}", ends_episode=True, is_one_episode=True
            )
