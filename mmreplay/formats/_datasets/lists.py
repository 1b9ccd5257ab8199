"""Pickled lists of episodes or of steps, as home-made replay buffers and Decision Transformer save them.

A step is a dict or a tuple. An episode is a list of steps, or a dict of arrays. The list may lie inside
other dicts or objects.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from mmreplay._util.arrays import Array
from mmreplay._util.trees import Path
from mmreplay.errors import FormatError
from mmreplay.formats._containers.columns import flatten_tree, group_by_key, is_numeric
from mmreplay.formats._containers.unpickling import PickledObject
from mmreplay.formats._reading import empty_cells, names
from mmreplay.formats._reading.context import ImportContext, Segment, as_mapping, keys_by_role, roles_in
from mmreplay.formats._reading.segment_columns import SegmentColumns

# By the length of a step's tuple, these are the names of its values besides obs, actions, rewards and
# next_obs.
_OTHER_NAMES = {4: [], 5: ["done"], 6: ["terminals", "truncations"], 7: ["terminals", "truncations", "infos"]}


def recognises(context: ImportContext) -> bool:
    return bool(_find_lists(context.first_content()))


def read(context: ImportContext) -> Iterator[Segment]:
    for where, content in context.contents():
        found = _find_lists(content) or {"": (_list_items(content), 0)}
        if len(found) > 1:
            keys = [key.removeprefix("/") for key in found]
            raise FormatError(f"{where} has lists of steps under {keys[:9]}; choose with --key")
        ((items, cursor),) = found.values()
        items = list(map(_unwrap, items))
        if not items:
            raise FormatError(f"{where} holds no list of steps or episodes")
        if oldest := cursor % len(items):
            context.note(f"the list is taken as a ring whose oldest item is {oldest}")
            items = items[oldest:] + items[:oldest]
        if _is_step_tuple(items[0]) or (context.second_axis != "steps" and _are_steps(context, items[:100])):
            columns = _step_columns(context, items, [items], where)
            marks = (mark[:] for mark in columns.select(*names.ENDING, names.LACKS_SUCCESSOR).values())
            is_episode_file = context.has_several_files and not any(map(np.any, marks))
            yield Segment(columns, where, ends_episode=is_episode_file, may_hide_resets=True)
        else:
            yield from _read_episodes(context, items, where)


def _read_episodes(context: ImportContext, items: list[Any], where: str) -> Iterator[Segment]:
    episodes = [
        item if isinstance(item, Mapping) else list(map(_unwrap, _list_items(item))) for item in items
    ]
    for number, episode in enumerate(episodes):
        name = f"{where}, episode {number}"
        if isinstance(episode, Mapping):
            columns = episode_columns(context, empty_cells.fill_next_obs(context, episode, name))
            yield Segment(columns, name, ends_episode=True)
        elif episode:
            yield Segment(_step_columns(context, episode, episodes, name), name, ends_episode=True)


def episode_columns(context: ImportContext, episode: Mapping[Any, Any]) -> SegmentColumns:
    """Give an episode's arrays our names. A single flag for the whole episode goes to its last step."""
    tree = dict(episode)
    keys = keys_by_role(tree)
    for key in map(keys.get, names.ENDING):
        if isinstance(tree.get(key), (bool, np.bool_)) and "actions" in keys:
            count = len(next(iter(flatten_tree({"": tree[keys["actions"]]}).values())))
            tree[key] = (np.arange(count) == count - 1) & tree[key]
    return context.name_columns(tree)


# Finding the list, and telling steps from episodes


def _find_lists(content: Any, prefix: str = "", depth: int = 0) -> dict[str, tuple[list[Any], int]]:
    """Return each list of steps or episodes in the content, by a key such as "/agent/memory".

    With each list comes the cursor of a ring that is stored directly beside it, or 0 if there is none.
    """
    items = _list_items(content)
    if _holds_steps(items):
        return {prefix: (items, 0)}
    if episodes := _transpose_episodes(content):
        return {prefix: (episodes, 0)}
    if len(roles_in(content)) > 1 or depth == 3 or not isinstance(content, (PickledObject, dict)):
        return {}
    attributes = as_mapping(content)
    cursor = names.find_stated_number(attributes, names.CURSORS, 1 << 62) or 0  # Any size will do.
    found: dict[str, tuple[list[Any], int]] = {}
    for key, value in attributes.items():
        name = f"{prefix}/{key}"
        inner = _find_lists(value, name, depth + 1)
        if name in inner:  # The value is itself a list, so the cursor at this level belongs to it.
            inner[name] = (inner[name][0], cursor)
        found |= inner
    return found


def _list_items(value: Any) -> list[Any]:
    """Return the items of anything like a list. None is left out, since it fills a preallocated list."""
    if isinstance(value, PickledObject):
        value = value.items
    if isinstance(value, np.ndarray) and value.dtype.hasobject and value.ndim:
        value = value.tolist()
    return [item for item in value if item is not None] if isinstance(value, (list, tuple)) else []


def _unwrap(item: Any) -> Any:
    """Return a pickled object's content: a list's items, an object's attributes or a named tuple's values."""
    if isinstance(item, PickledObject):
        return item.items or item.attributes or item.arguments
    return item


def _is_step_tuple(item: Any) -> bool:
    """Return whether an item is the tuple of one step. Unlike a short episode, a step holds a scalar."""
    item = _unwrap(item)
    return isinstance(item, (tuple, list)) and len(item) in _OTHER_NAMES and any(map(_is_number, item))


def _is_number(value: Any) -> bool:
    return isinstance(value, (int, float)) or getattr(value, "size", 0) == 1


def _holds_steps(items: list[Any], depth: int = 0) -> bool:
    """Return whether a list's first item is a step or an episode."""
    if not items or depth > 1:
        return False
    first = _unwrap(items[0])
    return _is_step_tuple(first) or len(roles_in(first)) > 1 or _holds_steps(_list_items(first), depth + 1)


def _transpose_episodes(content: Any) -> list[Any]:
    """Turn a dict that has, under each name, an array for each episode into a list of episodes.

    Return an empty list if the episodes all have one length, since `flat` reads those as two leading axes.
    """
    keys, tree = keys_by_role(content), as_mapping(content)
    actions = _list_items(tree[keys["actions"]]) if "actions" in keys else []
    if len({len(each) for each in actions[:1000] if isinstance(each, list) or is_numeric(each)}) < 2:
        return []
    lists = {key: _list_items(tree[key]) for key in tree}
    lists = {key: items for key, items in lists.items() if len(items) == len(actions)}
    return [{key: items[number] for key, items in lists.items()} for number in range(len(actions))]


def _are_steps(context: ImportContext, items: list[Any]) -> bool:
    """Return whether the items are dicts of steps, as opposed to episodes.

    A step has a single reward or flag. If the dicts have neither, the shapes of their values decide.
    """
    if not all(isinstance(item, Mapping) for item in items):
        return False
    keys = keys_by_role(items[0])
    if key := keys.get("rewards") or keys.get("done") or keys.get("terminals"):
        values = [item.get(key) for item in items]
        return all(map(_is_number, values)) and (len(items) > 1 or not getattr(values[0], "ndim", 0))
    trees = [flatten_tree({key: item.get(key) for key in keys.values()}) for item in items]
    layouts = {tuple(getattr(value, "shape", ()) for value in tree.values()) for tree in trees}
    if len(layouts) > 1:
        return False
    # An episode's arrays have about the same number of rows, at least two, and one of them has a second axis.
    shapes = layouts.pop()
    lengths = [shape[0] if shape else 0 for shape in shapes]
    are_steps = min(lengths) < 2 or max(lengths) - min(lengths) > 1 or max(map(len, shapes)) < 2
    if are_steps:
        context.note("each dict is taken as a step; if it is an episode: --second-axis steps")
    return are_steps


# From a list of steps to columns


def _step_columns(
    context: ImportContext, steps: list[Any], episodes: list[Any], where: str
) -> SegmentColumns:
    """Turn dicts or tuples into columns. A tuple's order is guessed from all of the file's `episodes`."""
    if all(isinstance(step, Mapping) for step in steps):
        return context.name_columns(empty_cells.fill_next_obs(context, group_by_key(steps), where))
    if not all(isinstance(step, (tuple, list)) and len(step) == len(steps[0]) for step in steps):
        raise FormatError(f"the steps in {where} are not all tuples of one length")
    tree = {str(index): list(values) for index, values in enumerate(zip(*steps, strict=True))}
    if set(context.chosen_names) >= tree.keys():
        return context.name_columns(empty_cells.fill_next_obs(context, tree, where))
    order = context.tuple_order
    if len(order) != len(tree):
        sample = [step for episode in episodes[:100] for step in episode[:1000]]
        is_told = context.has_chosen("actions") or context.has_chosen("rewards")
        context.tuple_order = order = _guess_tuple_order(sample, where, is_told)
        for key, name in context.chosen_names.items():
            if key in tree:
                if name in order:  # Swap, so that each name stays in the order exactly once.
                    order[order.index(name)] = order[int(key)]
                order[int(key)] = name
        context.note(f"each tuple is taken as ({', '.join(order)}); --map 0=obs and so on decide otherwise")
    renames: dict[Path, Path] = {(key,): (name,) for key, name in zip(tree, order, strict=True)}
    if {"obs", "next_obs"} <= set(order):
        obs, next_obs = str(order.index("obs")), str(order.index("next_obs"))
        tree[next_obs], mark = empty_cells.fill_next_obs_in_lists(tree[obs], tree[next_obs])
        tree |= mark
    return context.name_columns(tree, renames)


def _guess_tuple_order(steps: list[Any], where: str, is_told: bool) -> list[str]:
    """Return the standard name of each value in the steps' tuples.

    The first value is `obs`. `next_obs` has the same shapes, and mostly equals the following step's `obs`.
    The first two of the other values are the action and the reward. `is_told` says that the user has named
    one of those two, so that doubt about them is no error.
    """
    lists = list(zip(*steps, strict=False))
    # For each index in the tuple, `values` has a flat tree. A value that is not nested has the path ("",).
    values = [flatten_tree({"": empty_cells.fill_next_obs_in_lists(lists[0], each)[0]}) for each in lists]
    shapes = [
        {path: [size for size in leaf.shape if size != 1] for path, leaf in tree.items() if is_numeric(leaf)}
        for tree in values
    ]

    def share_followed(index: int) -> float:
        """Return how much of that value equals the following step's `obs`, or 0 if it is not over half."""
        pairs = ((obs[1:], values[index][path][:-1]) for path, obs in values[0].items() if is_numeric(obs))
        share = min((np.isclose(a.ravel(), b.ravel()).mean() for a, b in pairs if a.size), default=0)
        return share if share > 0.5 else 0

    # The usual index of next_obs comes first, and wins a tie.
    like_obs = [index for index in (3, 2, 1, 4) if len(values) > index and shapes[index] == shapes[0]]
    if len(values) not in _OTHER_NAMES or not shapes[0] or not like_obs:
        raise FormatError(
            f"the tuples in {where} are not like (s, a, r, s', done), with numbers throughout; name each "
            "place with --map 0=obs, --map 1=actions and so on"
        )
    next_obs = max(like_obs, key=share_followed)
    action, reward, *rest = (index for index in range(1, len(values)) if index != next_obs)

    # The action is taken to come before the reward, unless their shapes say otherwise. Dtypes cannot decide
    # that, since a reward may be an integer and an action a fraction.
    first, second = (values[index].get(("",), np.zeros(0)) for index in (action, reward))
    if len(shapes[reward].get(("",), [0])) > len(shapes[action].get(("",), [0])):
        action, reward = reward, action
    elif is_numeric(first) and is_numeric(second) and first.size == second.size == len(steps):
        if first.ndim < second.ndim:
            action, reward = reward, action
        elif not is_told and first.ndim == second.ndim and _could_be_reward_and_action(first, second):
            raise FormatError(
                f"the tuples in {where} have a float and then a whole number, and either could be the "
                f"action; say which, with --map {action}=actions or --map {reward}=actions"
            )
    # A sixth value that is not a number makes the tuple end in (done, infos), not in the two flags.
    ends_in_infos = len(values) == 6 and ("",) not in shapes[5]
    order = {0: "obs", next_obs: "next_obs", action: "actions", reward: "rewards"}
    order |= zip(rest, ["done", "infos"] if ends_in_infos else _OTHER_NAMES[len(values)], strict=True)
    return [order[index] for index in range(len(values))]


def _could_be_reward_and_action(first: Array, second: Array) -> bool:
    """Return whether two columns of single numbers look like float rewards and discrete actions."""
    if first.dtype.kind != "f" or second.dtype.kind not in "iu" or second.min() < 0:
        return False
    return bool((first == np.round(first)).all()) or len(np.unique(second)) > 2
