"""What people save with their own code, and flat arrays such as D4RL's: the formats "flat" and "lists".

This reader is tried last, and takes anything that a layout can describe. It reads our own flat exports too.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from mmreplay._schema.fields import Field
from mmreplay._schema.spellings import is_spelled
from mmreplay._util.trees import Path
from mmreplay.formats._containers.columns import DataTable, column_of_cells
from mmreplay.formats._containers.image_files import KEEP
from mmreplay.formats._containers.values import ObjectState, as_plain, flatten_tree
from mmreplay.formats._proposing import positions, roles, structure
from mmreplay.formats._reading import names
from mmreplay.formats._reading.cells import settle_cells
from mmreplay.formats._reading.context import ImportContext, Segment, keys_by_role
from mmreplay.formats._reading.layout import EPISODE, SourceLayout
from mmreplay.formats._reading.parts import SourcePart, as_list, as_tree, find_parts
from mmreplay.formats._reading.selecting import children, find_nodes, gather_leaves, length_of
from mmreplay.formats._refusals import RefusalError

_LEFT_OUT: dict[Path, Path] = {("metadata",): (), ("meta",): ()}
_INSTRUCTIONS = ("instruction", "languageinstruction", "mission", "prompt")


def recognises(context: ImportContext) -> bool:
    return True


def read(context: ImportContext) -> Iterator[Segment]:
    source = context.source
    files = {file.removeprefix(f"{source.root}/"): file for file in source.data_files}
    if source.is_folder and (joined := _files_of_fields(context, list(files))):
        context.has_several_files = False
        context.skipped |= dict.fromkeys(files.keys() - joined.keys(), "it lies beside the steps")
        with ExitStack() as closing:
            trees = as_plain(
                {name: source.open_own_tree(files[name], closing) for name in joined}, source.name
            )
            # A table's columns make one vector.
            keys = {name: f"{name}/*" if isinstance(trees[name], DataTable) else name for name in joined}
            layout = context.layout.updated(map={keys[name]: role for name, role in joined.items() if role})
            yield from _read_tree(context, trees, layout, source.name)
        return
    for file in files.values():
        where, content = source.name_of(file), source.open_tree(file)
        exported_names = None if context.layout.key else context.read_description_of(content)
        if exported_names is None:
            yield from _read_tree(context, source.plain_tree(file), context.layout, where)
        else:
            yield _read_export(context, content, exported_names, where)


def _files_of_fields(context: ImportContext, files: list[str]) -> dict[str, str | None]:
    """Return the files of a folder that each hold fields of the same steps, as states.pt and actions.pt do.

    With each comes the role that its name proposes, or None if the user has named it.
    """
    chosen = {name.partition("/")[0] for entry in context.layout.map for name in entry.split(",")}
    stems = {name.partition(".")[0]: name for name in files if name not in chosen and name.find(".") > 1}
    spelled = names.standard_names(stems, context.layout.map.values())
    found = {stems[stem]: role for stem, role in spelled.items()} | dict.fromkeys(chosen & set(files))
    return found if {"obs", "actions"} <= set(found.values()) or None in found.values() else {}


def _read_tree(context: ImportContext, root: Any, layout: SourceLayout, where: str) -> Iterator[Segment]:
    """Yield a segment for each part of one file."""
    layout = context.memoize((where, "structure"), partial(structure.propose, context, root, layout, where))
    context.used.add("--key")
    key = layout.key or ""
    if not context.layout.key and (top := key.partition("/")[0]) in children(root):
        context.skipped |= dict.fromkeys(children(root).keys() - {top}, "it lies beside the steps")
    above = key.partition(EPISODE)[0].rpartition("/")[0]
    ((_, parent),) = context.find_key(root, above, where)
    sample = partial(_sample_of_steps, context, root, layout, where)
    if EPISODE in (pattern := key[len(above) :].strip("/").partition("/")[0]) and pattern != EPISODE:
        others = (name for name in children(parent) if not any(find_nodes({name: {}}, pattern, where)))
        context.skipped |= dict.fromkeys(others, f"it is not named like {pattern}")
    for part in find_parts(context, root, layout, where):
        node, is_group = part.node, part.is_group
        is_row_of_lists = is_group and layout.second_axis and not hasattr(root, "row")
        if is_row_of_lists or isinstance(node, (list, tuple)) or isinstance(parent, (list, tuple)):
            context.format = "lists"
        if is_group and _is_empty(node):
            continue
        segment = _read_part(context, part, layout, sample)
        segment.holds, segment.may_hide_resets = "group" if is_group else "file", True
        if not is_group:  # A list's cursor lies beside it.
            segment.numbers = _whole_numbers_in(node if isinstance(node, Mapping) else parent)
        yield segment


def _whole_numbers_in(node: Any) -> dict[str, int]:
    """Return the single whole numbers among a group's values and attributes."""
    values = {**getattr(node, "attrs", {}), **children(node)} if isinstance(node, Mapping) else {}
    return {
        key: int(value) for key, value in values.items() if isinstance(value, (int, np.integer, np.bool_))
    }


def _is_empty(node: Any) -> bool:
    """Return whether a group has no steps, as a recording's last may."""
    actions = keys_by_role(node).get("actions")
    return length_of(node if actions is None else node[actions]) == 0


def _read_export(context: ImportContext, tree: Any, exported: Mapping[Path, Path], where: str) -> Segment:
    """Read one of our own exports. `exported` says which field each array is."""
    if hasattr(tree, "ragged"):  # This is Parquet. Its column of episode numbers is left out.
        kept = [key for key in tree if (key,) in exported]
        tree = {key: tree.ragged(key) if key in context.ragged_groups else tree[key] for key in kept}
    return Segment(context.name_columns(tree, exported), where, holds="file")


def _sample_of_steps(context: ImportContext, root: Any, layout: SourceLayout, where: str) -> dict[Path, Any]:
    """Return the leaves of the file's first steps. In lists of steps, those may be of several episodes."""
    parts = islice(find_parts(context, root, layout, where), 100)
    nodes = [node for _, node, is_group, _ in parts if not (is_group and _is_empty(node))]
    steps = [step for node in nodes for step in as_list(node)[:1000]]
    are_lists = len(nodes) > 1 and isinstance(nodes[0], list) and len(set(map(length_of, steps))) == 1
    return flatten_tree(as_tree(steps if are_lists else nodes[0], layout, where))


def _read_part(context: ImportContext, part: SourcePart, layout: SourceLayout, sample: Any) -> Segment:
    """Name a part's columns, by what the user has said and else by what is proposed."""
    where, node, _, beside = part
    tree, given = as_tree(node, layout, where), context.layout
    chosen = {entry.partition("/")[0] for entry in layout.map}
    for key, value in tree.items():
        if isinstance(value, ObjectState) and key not in chosen and not names.role_of(key):
            tree[key] = "an object"  # It may be the environment or a network, with arrays of its own.
    leaves = flatten_tree(tree)
    proposed = roles.propose(gather_leaves(leaves, layout.map, where), layout.map, context.task_names, where)
    named = {ours.partition("/")[0] for ours in [*layout.map.values(), *proposed.values(), *tree]}
    if "".join(tree).isdigit() or named.isdisjoint(("obs", "actions")):
        proposed = context.memoize(("roles", *tree), lambda: positions.propose(sample(), given.map, where))
    layout = layout.updated(map={key: ours for key, ours in proposed.items() if key not in layout.map})
    if "compress_len" in tree and getattr(node, "attrs", {}).get("compress") and given.codec != KEEP:
        layout = layout.updated(bgr=("observations/images",))  # Mobile ALOHA gives RGB to OpenCV's encoder.
    leaves = gather_leaves(leaves, layout.map, where)
    renamed = names.rename_paths(leaves, layout.map, {}) if beside else {}
    has_flags = any(ours[0] in names.FLAGS for ours in renamed.values() if ours)
    for key, value in beside.items():
        # Beside flags for each step, an episode's own flag would be a second array of that name.
        if np.isscalar(value) and key not in tree and not (has_flags and names.role_of(key)):
            leaves[key,] = value
        else:
            context.skipped.setdefault(key, "it lies beside the steps")
    _spread_single_values(leaves, layout)
    columns, theirs = context.name_leaves(leaves, layout, _LEFT_OUT)
    if not columns.has("obs", "actions"):
        raise RefusalError(f"{where} has neither observations nor actions that can be stored")
    segment = Segment(columns, where, layout=layout, theirs=theirs)
    settle_cells(context, segment)
    return segment


def _spread_single_values(leaves: dict[Path, Any], layout: SourceLayout) -> None:
    """Give each step an episode's one instruction, and give its one flag to its last step."""
    ours = names.rename_paths(leaves, layout.map, {})
    count = next((length_of(leaves[path]) for path in leaves if ours[path][:1] == ("actions",)), None) or 0
    for path, value in leaves.items() if count else ():
        text = value.decode(errors="replace") if isinstance(value, bytes) else value
        if isinstance(text, str) and (layout.map.get("/".join(path)) or is_spelled(path[-1], _INSTRUCTIONS)):
            leaves[path] = column_of_cells([str(text)] * count, Field((), str))
        elif isinstance(value, (bool, np.bool_)) and "/".join(ours[path]) in names.ENDING:
            leaves[path] = (np.arange(count) == count - 1) & value
