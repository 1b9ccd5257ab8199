"""robomimic, LIBERO and Isaac Lab: HDF5 with a group data/demo_N for each episode."""

from collections.abc import Iterator, Mapping
from typing import Any

from mmreplay.errors import FormatError
from mmreplay.formats._containers.source import natural_sort_key
from mmreplay.formats._conversion.reading import Part, Reading, attributes, keys_by_role, roles


def _demos(content: Any) -> Mapping[str, Any]:
    """Any groups will do, if they have actions."""
    tree = attributes(content)
    groups = attributes(tree["data"]) if "data" in tree else tree
    first = next(iter(groups), None)
    numbered = isinstance(first, str) and first[-1:].isdigit()
    return groups if numbered and first and "actions" in roles(groups[first]) else {}


def recognises(reading: Reading) -> bool:
    return bool(_demos(reading.first()))


def read(reading: Reading) -> Iterator[Part]:
    for where, content in reading.contents():
        if not (demos := _demos(content)):
            raise FormatError(f"{where} has no groups such as data/demo_0")
        for name in sorted(demos, key=natural_sort_key):
            demo = attributes(demos[name])
            fixed: dict[tuple[str, ...], tuple[str, ...]] = {}
            if (key := keys_by_role(demo).get("done")) and "data" in attributes(content):
                reading.note(
                    "dones means success here, and is kept as it is; each group is a truncated episode"
                )
                fixed[key,] = ("dones",)
            yield Part(reading.named(demo, fixed), f"{where}, {name}", ends_episode=True, is_one_episode=True)
