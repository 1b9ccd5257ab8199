"""Pickled lists: of episodes, or of steps, as dicts or as tuples, and perhaps inside some object."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from mmreplay._schema.flags import END_FLAGS
from mmreplay._util.arrays import Array
from mmreplay._util.trees import Path
from mmreplay.errors import FormatError
from mmreplay.formats._containers.columns import DataColumns, flatten_tree, group_by_key, is_numeric
from mmreplay.formats._containers.unpickling import PickledObject
from mmreplay.formats._reading import empty_cells, names
from mmreplay.formats._reading.context import ImportContext, Segment, as_mapping, keys_by_role, roles_in

_FLAGS = {4: [], 5: ["done"], 6: ["terminals", "truncations"], 7: ["terminals", "truncations", "infos"]}


def _items(value: Any) -> list[Any]:
    """Of a list, or of what stands for one. A list that was made at its full size ends in None."""
    if isinstance(value, PickledObject):
        value = value.items
    if isinstance(value, np.ndarray) and value.dtype.hasobject and value.ndim:
        value = value.tolist()
    return [item for item in value if item is not None] if isinstance(value, (list, tuple)) else []


def _plain(item: Any) -> Any:
    """A named tuple is its values, and another object its attributes."""
    if isinstance(item, PickledObject):
        return item.items or item.attributes or item.arguments
    return item


def _is_tuple(item: Any) -> bool:
    """Whether it is one step, and not a short episode."""
    item = _plain(item)
    return isinstance(item, (tuple, list)) and len(item) in _FLAGS and any(map(_is_number, item))


def _is_number(value: Any) -> bool:
    return isinstance(value, (int, float)) or getattr(value, "size", 0) == 1


def _holds_steps(items: list[Any], depth: int = 0) -> bool:
    if not items or depth > 1:
        return False
    first = _plain(items[0])
    return _is_tuple(first) or len(roles_in(first)) > 1 or _holds_steps(_items(first), depth + 1)


def _found(content: Any, prefix: str = "", depth: int = 0) -> dict[str, tuple[list[Any], int]]:
    """The lists of steps in a file, by the key that leads to each, with any position that is beside it."""
    if _holds_steps(items := _items(content)):
        return {prefix: (items, 0)}
    if episodes := _transposed(content):
        return {prefix: (episodes, 0)}
    if len(roles_in(content)) > 1 or depth == 3 or not isinstance(content, (PickledObject, dict)):
        return {}
    inner = as_mapping(content)
    position = names.find_stated_number(inner, names.CURSORS, 1 << 62) or 0
    return {
        name: (items, own or position * (name == f"{prefix}/{key}"))
        for key, value in inner.items()
        for name, (items, own) in _found(value, f"{prefix}/{key}", depth + 1).items()
    }


def _transposed(content: Any) -> list[Any]:
    """The episodes of a dict that has a list of arrays, of several lengths, under each name."""
    keys, tree = keys_by_role(content), as_mapping(content)
    arrays = _items(tree[keys["actions"]]) if "actions" in keys else []
    sized = (each for each in arrays[:1000] if isinstance(each, list) or is_numeric(each))
    if len(set(map(len, sized))) < 2:
        return []
    lists = {key: items for key in tree if len(items := _items(tree[key])) == len(arrays)}
    return [{key: items[number] for key, items in lists.items()} for number in range(len(arrays))]


def recognises(context: ImportContext) -> bool:
    return bool(_found(context.first_content()))


def read(context: ImportContext) -> Iterator[Segment]:
    for where, content in context.contents():
        found = _found(content) or {"": (_items(content), 0)}
        if len(found) > 1:
            raise FormatError(
                f"{where} has lists of steps under {[k[1:] for k in found][:9]}; choose with --key"
            )
        ((items, position),) = found.values()
        if not (items := list(map(_plain, items))):
            raise FormatError(f"{where} holds no list of steps or episodes")
        if oldest := position % len(items):
            context.note(f"the list is taken as a ring whose oldest item is {oldest}")
            items = items[oldest:] + items[:oldest]
        if _is_tuple(items[0]) or (context.second_axis != "steps" and _are_steps(context, items[:100])):
            columns = _columns(context, items, [items], where)
            marks = (
                column[:]
                for path, column in columns.items()
                if path[0] in (*END_FLAGS, "done", names.LACKS_SUCCESSOR)
            )
            is_whole = context.has_several_files and not any(map(np.any, marks))
            yield Segment(columns, where, ends_episode=is_whole, may_hide_resets=True)
            continue
        episodes = [each if isinstance(each, Mapping) else list(map(_plain, _items(each))) for each in items]
        for number, episode in enumerate(episodes):
            name = f"{where}, episode {number}"
            if isinstance(episode, Mapping):
                yield Segment(
                    episode_columns(context, empty_cells.fill_next_obs(context, episode, name)),
                    name,
                    ends_episode=True,
                )
            elif episode:
                yield Segment(_columns(context, episode, episodes, name), name, ends_episode=True)


def _are_steps(context: ImportContext, items: list[Any]) -> bool:
    """Of dicts: whether each has a single reward or flag, or without those the shapes of a step."""
    if not all(isinstance(item, Mapping) for item in items):
        return False
    keys = keys_by_role(items[0])
    if key := keys.get("rewards") or keys.get("done") or keys.get("terminals"):
        values = [item.get(key) for item in items]
        return all(map(_is_number, values)) and (len(items) > 1 or not getattr(values[0], "ndim", 0))
    trees = [flatten_tree({key: item.get(key) for key in keys.values()}) for item in items]
    shapes = {tuple(getattr(value, "shape", ()) for value in tree.values()) for tree in trees}
    if len(shapes) > 1:
        return False
    lengths = [shape[0] if shape else 0 for shape in next(iter(shapes))]
    are_steps = min(lengths) < 2 or max(lengths) - min(lengths) > 1 or max(map(len, shapes.pop())) < 2
    if are_steps:
        context.note("each dict is taken as a step; if it is an episode: --second-axis steps")
    return are_steps


def episode_columns(context: ImportContext, episode: Mapping[Any, Any]) -> DataColumns:
    """One flag for a whole episode belongs to its last step."""
    tree = dict(episode)
    spelled = keys_by_role(tree)
    for key in (spelled.get(role) for role in ("terminals", "truncations", "done")):
        if isinstance(tree.get(key), (bool, np.bool_)) and "actions" in spelled:
            count = len(next(iter(flatten_tree({"": tree[spelled["actions"]]}).values())))
            tree[key] = (np.arange(count) == count - 1) & tree[key]
    return context.name_columns(tree)


def _columns(context: ImportContext, steps: list[Any], everything: list[Any], where: str) -> DataColumns:
    if all(isinstance(step, Mapping) for step in steps):
        return context.name_columns(empty_cells.fill_next_obs(context, group_by_key(steps), where))
    if not all(isinstance(step, (tuple, list)) and len(step) == len(steps[0]) for step in steps):
        raise FormatError(f"the steps in {where} are not all tuples of one length")
    tree = {str(place): list(values) for place, values in enumerate(zip(*steps, strict=True))}
    if set(context.chosen_names) >= tree.keys():
        return context.name_columns(empty_cells.fill_next_obs(context, tree, where))
    if len(order := context.tuple_order) != len(tree):
        sample = [step for episode in everything[:100] for step in episode[:1000]]
        context.tuple_order = order = _order(
            sample, where, context.has_chosen("actions") or context.has_chosen("rewards")
        )
        for place, name in context.chosen_names.items():
            if place in tree and name in order:  # The two change places.
                order[order.index(name)], order[int(place)] = order[int(place)], name
            elif place in tree:
                order[int(place)] = name
        context.note(f"each tuple is taken as ({', '.join(order)}); --map 0=obs and so on decide otherwise")
    fixed: dict[Path, Path] = {(place,): (name,) for place, name in zip(tree, order, strict=True)}
    if {"obs", "next_obs"} <= set(order):
        obs, reached = str(order.index("obs")), str(order.index("next_obs"))
        tree[reached], mark = empty_cells.fill_next_obs_in_lists(tree[obs], tree[reached])
        tree |= mark
    return context.name_columns(tree, fixed)


def _order(steps: list[Any], where: str, is_told: bool) -> list[str]:
    """The first is the observation, and its successor is what the following step begins with."""
    places = list(zip(*steps, strict=False))
    values = [flatten_tree({"": empty_cells.fill_next_obs_in_lists(places[0], own)[0]}) for own in places]
    shapes = [
        {p: [n for n in v.shape if n != 1] for p, v in each.items() if is_numeric(v)} for each in values
    ]

    def follows(place: int) -> float:
        pairs = ((obs[1:], values[place][path][:-1]) for path, obs in values[0].items() if is_numeric(obs))
        return min((np.isclose(a.ravel(), b.ravel()).mean() for a, b in pairs if a.size), default=0)

    alike = [place for place in (3, 2, 1, 4) if len(values) > place and shapes[place] == shapes[0]]
    if len(values) not in _FLAGS or not shapes[0] or not alike:
        raise FormatError(
            f"the tuples in {where} are not like (s, a, r, s', done), with numbers throughout; name each "
            "place with --map 0=obs, --map 1=actions and so on"
        )
    successor = max(alike, key=lambda place: follows(place) > 0.5 and follows(place))
    action, reward, *rest = (place for place in range(1, len(values)) if place != successor)

    # Only a shape tells: a reward may be an integer, and an action a fraction.
    first, second = (values[place].get(("",), np.zeros(0)) for place in (action, reward))
    if len(shapes[reward].get(("",), [0])) > len(shapes[action].get(("",), [0])):
        action, reward = reward, action
    elif is_numeric(first) and is_numeric(second) and first.size == second.size == len(steps):
        if first.ndim < second.ndim:
            action, reward = reward, action
        elif not is_told and first.ndim == second.ndim and _is_like_reward_and_action(first, second):
            raise FormatError(
                f"the tuples in {where} have a float and then a whole number, and either could be the "
                f"action; say which, with --map {action}=actions or --map {reward}=actions"
            )
    last = _FLAGS[len(values)] if len(values) != 6 or ("",) in shapes[5] else ["done", "infos"]
    order = {0: "obs", successor: "next_obs", action: "actions", reward: "rewards"}
    return [(order | dict(zip(rest, last, strict=True)))[place] for place in range(len(values))]


def _is_like_reward_and_action(first: Array, second: Array) -> bool:
    if first.dtype.kind != "f" or second.dtype.kind not in "iu" or second.min() < 0:
        return False
    return bool((first == np.round(first)).all()) or len(np.unique(second)) > 2
