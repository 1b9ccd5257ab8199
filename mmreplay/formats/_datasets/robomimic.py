"""robomimic, LIBERO and Isaac Lab: an HDF5 file with a group such as `data/demo_0` for each episode."""

from collections.abc import Iterator, Mapping
from typing import Any

from mmreplay.errors import FormatError
from mmreplay.formats._containers.source import natural_sort_key
from mmreplay.formats._reading.context import ImportContext, Segment, keys_by_role
from mmreplay.formats._reading.names import EPISODE_FILE
from mmreplay.formats._reading.selecting import as_mapping


def recognises(context: ImportContext) -> bool:
    return bool(_find_demos(context.first_content()))


def read(context: ImportContext) -> Iterator[Segment]:
    for where, content in context.contents():
        demos = _find_demos(content)
        if not demos:
            raise FormatError(f"{where} has no groups such as data/demo_0")
        for name in sorted(demos, key=natural_sort_key):
            demo = as_mapping(demos[name])
            done_key = keys_by_role(demo).get("done")
            renames: dict[tuple[str, ...], tuple[str, ...]] = {}
            if done_key and "data" in as_mapping(content):
                context.note(
                    "dones means success here, and is kept as it is; each group is a truncated episode"
                )
                renames[done_key,] = ("dones",)
            columns = context.name_columns(demo, renames)
            # A group such as `seed_0` may hold a whole run, whose flags then end its episodes.
            is_named_so = "data" in as_mapping(content) or name.isdigit() or EPISODE_FILE.search(name)
            is_one_episode = bool(is_named_so) and "flags" not in context.layout.episodes
            yield Segment(columns, f"{where}, {name}", ends_episode=True, is_one_episode=is_one_episode)


def _find_demos(content: Any) -> Mapping[str, Any]:
    """Return the episodes' groups, if there are any. Any names that end in a digit will do."""
    tree = as_mapping(content)
    groups = as_mapping(tree["data"]) if "data" in tree else tree
    first = next(iter(groups), None)
    if not isinstance(first, str) or not first[-1:].isdigit():
        return {}
    actions = as_mapping(groups[first]).get(keys_by_role(groups[first]).get("actions"))
    is_step = isinstance(content, dict) and not getattr(actions, "shape", None)
    return {} if actions is None or is_step else groups
