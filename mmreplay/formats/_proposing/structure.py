"""Proposing where the steps lie in a home-made file: `key`, patterns in `map`, and what a row of lists is."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from mmreplay.formats._containers.columns import DataTable
from mmreplay.formats._reading import names
from mmreplay.formats._reading.context import ImportContext
from mmreplay.formats._reading.layout import EPISODE, SourceLayout
from mmreplay.formats._reading.parts import are_arrays, as_list, likely_keys, row_lengths, template_of
from mmreplay.formats._reading.selecting import children, length_of
from mmreplay.formats._reading.words import likely_role
from mmreplay.formats._refusals import RefusalError, Remedy

_MOST_LEVELS = 5
_MOST_CHILDREN = 200  # Only so many differently named children of a group are searched.
_MOST_AGENTS = 32  # Lists that are longer than this, and go together, are an episode's and not one step's.
_NUMBER_IN_NAME = re.compile(rf"[_-]*{names.EPISODE_WORD}?[_-]*{re.escape(EPISODE)}[_-]*", re.IGNORECASE)


def propose(context: ImportContext, root: Any, layout: SourceLayout, where: str) -> SourceLayout:
    """Return the layout with the place of the steps in the file."""
    if any(EPISODE in name for name in layout.map):
        return layout
    found = _search(context.find_key(root, layout.key, where)[0][1], layout.key or "", layout, _MOST_LEVELS)
    sure = [key for key, is_sure in found.items() if is_sure]
    if len(sure) > 1:
        levels = zip(*(key.split("/") for key in sure), strict=False)
        pattern = "/".join(EPISODE if len(set(level)) > 1 else level[0] for level in levels)
        remedies = [Remedy(f"For the steps under {key}", key=key) for key in sure[:3]]
        remedies.insert(0 if len(sure) > 3 else 3, Remedy("If each is an episode", key=pattern))
        raise RefusalError(f"{where} has steps under {sure[:9]}", *remedies)
    if len(keys := sure or list(found)) == 1:
        layout = layout.updated(key=keys[0] or None)
    node = context.find_key(root, layout.key, where)[0][1]
    if patterns := _find_patterns(node):
        return layout.updated(map=patterns)
    if layout.second_axis is None and EPISODE not in (layout.key or ""):
        return layout.updated(second_axis=_kind_of_rows(node, layout))
    return layout


def _search(node: Any, key: str, layout: SourceLayout, levels: int) -> dict[str, bool]:
    """Return the keys at or under a node that may hold steps, each with whether its names make that sure."""
    items, named = as_list(node), children(node) if isinstance(node, Mapping) else {}
    roles = [name for name in likely_keys(named, layout).values() if not np.isscalar(named[name])]
    roles = [
        name
        for name in roles
        if not any(len(likely_keys(item, layout)) > 1 for item in as_list(named[name])[:1])
    ]
    if len(roles) > 1 or isinstance(node, DataTable) or _find_patterns(node):
        return {key: True}
    if are_arrays(items):
        return {key: False}
    if items and (layout.second_axis in ("steps", "envs", "values") or _are_steps(items[:100], layout)):
        is_tuple = isinstance(items[0], (list, tuple)) and len(items[0]) > 3
        return {key: is_tuple or len(likely_keys(items[0], layout)) > 1}
    # Of siblings that differ only in a number, the first stands for all.
    siblings: dict[str, list[str]] = {}
    for name in named:
        siblings.setdefault(template_of(name), []).append(name)
    inner = {} if named else {EPISODE: next((item for item in items if length_of(item) != 0), None)}
    for template, members in list(siblings.items())[:_MOST_CHILDREN]:
        inner[template if len(members) > 1 else members[0]] = named[members[0]]
    found: dict[str, bool] = {}
    for name, child in inner.items() if levels else ():
        path = f"{key}/{name}" if key else name
        is_matrix = len(inner) == 1 and len(getattr(child, "shape", ())) in (2, 3)
        found |= {path: False} if is_matrix else _search(child, path, layout, levels - 1)
    return {key: False} if roles and not any(found.values()) else found


def _are_steps(items: list[Any], layout: SourceLayout) -> bool:
    """Return whether the items of a list are steps, as opposed to episodes or anything else."""
    first = items[0]
    if all(isinstance(item, Mapping) for item in items):
        roles = likely_keys(first, layout)
        for inner in (value[0] for value in first.values() if isinstance(value, list) and value):
            if len(likely_keys(inner, layout)) > 1 or (isinstance(inner, tuple) and len(roles) < 2):
                return False  # The steps lie further in.
        keys = [roles[role] for role in ("obs", "actions", "rewards") if role in roles] or list(first)
        values = [[item.get(key) for key in keys] for item in items]
        outcomes = [first[roles[role]] for role in ("rewards", "done", "terminals") if role in roles][:1]
    elif all(isinstance(item, (list, tuple)) and len(item) == len(first) > 1 for item in items):
        sizes = {len(value) if isinstance(value, (list, tuple, dict)) else 0 for value in first}
        are_alike = len(sizes) == 1 and min(sizes) > 1 and (len(first) > 2 or isinstance(first[0], tuple))
        if are_alike or all("actions" in likely_keys(value, layout) for value in first):
            return False  # These are episodes of one length.
        values, outcomes = items, [value for value in first if length_of(value) is None][:1]
    else:
        return all(isinstance(item, np.ndarray) and item.shape == np.shape(first)[:1] for item in items)
    # An episode's lists have about one length. So may a step's, with an entry for each agent or environment.
    lengths = np.array([[length_of(value) or 0 for value in each] for each in values])
    lengths = lengths[:, lengths.max(axis=0, initial=0) > 1]
    go_together = lengths.shape[1] > 1 and (np.ptp(lengths, axis=1) <= 1).all()
    if go_together and np.ptp(lengths, axis=0).all():
        return False
    if len(items) > 1 and _leads_to(items[0], items[1]):
        return True
    if outcomes:  # A step has one reward or flag.
        return (length_of(outcomes[0]) or 1) == 1 and not (go_together and lengths.max() > _MOST_AGENTS)
    lists = [value for value in values[0] if isinstance(value, (list, np.ndarray)) and length_of(value)]
    return not (go_together and any(length_of(value[0]) for value in lists))


def _leads_to(item: Any, following: Any) -> bool:
    """Return whether a matrix in one item comes again, under another name, in the following item."""
    these, those = (children(each).items() for each in (item, following))
    matrices = [(key, value) for key, value in these if isinstance(value, np.ndarray) and value.ndim > 1]
    return any(key != other and np.array_equal(one, two) for key, one in matrices for other, two in those)


def _find_patterns(node: Any) -> dict[str, str]:
    """Return entries for `map`, such as `states_{episode}`, if a group has numbered arrays for each role."""
    named = children(node) if isinstance(node, Mapping) and not isinstance(node, DataTable) else {}
    numbers: dict[str, set[str]] = {}  # It has the numbers that occur in each template.
    for key in named:
        inner = children(named[key]) if names.role_of(key) and isinstance(named[key], Mapping) else {}
        is_numbered = inner and all(_NUMBER_IN_NAME.fullmatch(template_of(name)) for name in inner)
        for name in [f"{key}/{name}" for name in inner] if is_numbered else [key]:
            numbers.setdefault(template_of(name), set()).update(re.findall(r"\d+", name)[:1])
    stems = {template: _NUMBER_IN_NAME.sub("", template).strip("/") for template in numbers}
    roles = {template: likely_role(stem) for template, stem in stems.items()}
    episodes = [numbers[template] for template, role in roles.items() if role]
    if not {"obs", "actions"} <= set(roles.values()) or not all(
        each and each == episodes[0] for each in episodes
    ):
        return {}
    ours = {
        stems[template]: role for template, role in roles.items() if list(roles.values()).count(role) == 1
    }
    ours |= names.standard_names(list(stems.values()))
    return {
        name: ours.get(stem) or stem for name, stem in stems.items() if stem and numbers[name] == episodes[0]
    }


def _kind_of_rows(tree: Any, layout: SourceLayout) -> str | None:
    """Return "steps" if the lists in each row are an episode's, or "batches" if they are RLlib's.

    Lists of numbers that all have one length are left for `axes`, since they make arrays with two axes.
    """
    obs, actions, rewards = (row_lengths(tree, role, layout) for role in ("obs", "actions", "rewards"))
    lengths = actions if rewards is None else rewards
    if lengths is None:
        return None
    if hasattr(tree, "list_lengths"):
        numbers = [tree.list_lengths(name) for name in tree if names.numbers_episodes(name)]
        if len(lengths) == 1 or any(each is not None for each in numbers):
            return "batches"
    obs_rows = as_list(children(tree).get(likely_keys(tree, layout).get("obs", "")))
    are_no_arrays = obs_rows and any(isinstance(value, (str, Mapping)) for value in as_list(obs_rows[0]))
    if len(np.unique(lengths[lengths > 0])) < 2 and not are_no_arrays:
        return None
    # Actions of varying length may be tokens. They are an episode's if the observations go with them.
    go_together = obs is not None and obs.shape == lengths.shape and np.ptp(obs - lengths) == 0
    return "steps" if go_together or rewards is not None else None
