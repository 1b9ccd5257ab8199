"""Pickled lists: of episodes, or of steps, as dicts or as tuples, and perhaps inside some object."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from mmreplay._base.jumps import differing_rows
from mmreplay.errors import FormatError
from mmreplay.formats._containers.columns import is_numeric, leaves, stacked
from mmreplay.formats._containers.unpickling import Record
from mmreplay.formats._conversion.reading import Part, Reading, attributes, keys_by_role, roles

_FLAGS = {4: [], 5: ["done"], 6: ["terminals", "truncations"], 7: ["terminals", "truncations", "infos"]}


def _items(value: Any) -> list[Any]:
    """Of a list, or of what stands for one. A list that was made at its full size ends in None."""
    if isinstance(value, Record):
        value = value.items
    if isinstance(value, np.ndarray) and value.dtype.hasobject and value.ndim:
        value = value.tolist()
    return [item for item in value if item is not None] if isinstance(value, (list, tuple)) else []


def _plain(item: Any) -> Any:
    """A named tuple is its values, and another object its attributes."""
    if isinstance(item, Record):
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
    return _is_tuple(first) or len(roles(first)) > 1 or _holds_steps(_items(first), depth + 1)


def _found(content: Any, prefix: str = "", depth: int = 0) -> dict[str, list[Any]]:
    """The lists of steps in a file, by the key that leads to each."""
    if _holds_steps(items := _items(content)):
        return {prefix: items}
    if episodes := _transposed(content):
        return {prefix: episodes}
    if len(roles(content)) > 1 or depth == 3 or not isinstance(content, (Record, dict)):
        return {}
    inner = attributes(content).items()
    return {k: v for key, value in inner for k, v in _found(value, f"{prefix}/{key}", depth + 1).items()}


def _transposed(content: Any) -> list[Any]:
    """The episodes of a dict that has a list of arrays, of several lengths, under each name."""
    keys, tree = keys_by_role(content), attributes(content)
    arrays = _items(tree[keys["actions"]]) if "actions" in keys else []
    sized = (each for each in arrays[:1000] if isinstance(each, list) or is_numeric(each))
    if len(set(map(len, sized))) < 2:
        return []
    lists = {key: items for key in tree if len(items := _items(tree[key])) == len(arrays)}
    return [{key: items[number] for key, items in lists.items()} for number in range(len(arrays))]


def recognises(reading: Reading) -> bool:
    return bool(_found(reading.first()))


def read(reading: Reading) -> Iterator[Part]:
    for where, content in reading.contents():
        found = _found(content) or {"": _items(content)}
        if len(found) > 1:
            raise FormatError(
                f"{where} has lists of steps under {[k[1:] for k in found][:9]}; choose with --key"
            )
        (items,) = (list(map(_plain, items)) for items in found.values())
        if not items:
            raise FormatError(f"{where} holds no list of steps or episodes")
        if _is_tuple(items[0]) or (reading.second_axis != "steps" and _are_steps(reading, items[:100])):
            yield Part(
                _columns(reading, items, [items], where), where, ends_episode=True, may_hide_resets=True
            )
            continue
        episodes = [each if isinstance(each, Mapping) else list(map(_plain, _items(each))) for each in items]
        for number, episode in enumerate(episodes):
            name = f"{where}, episode {number}"
            if isinstance(episode, Mapping):
                yield Part(_episode(reading, episode), name, ends_episode=True)
            elif episode:
                yield Part(_columns(reading, episode, episodes, name), name, ends_episode=True)


def _are_steps(reading: Reading, items: list[Any]) -> bool:
    """Of dicts: whether each has a single reward or flag, or without those the shapes of a step."""
    if not all(isinstance(item, Mapping) for item in items):
        return False
    keys = keys_by_role(items[0])
    if key := keys.get("rewards") or keys.get("done") or keys.get("terminals"):
        values = [item.get(key) for item in items]
        return all(map(_is_number, values)) and (len(items) > 1 or not getattr(values[0], "ndim", 0))
    trees = [leaves({key: item.get(key) for key in keys.values()}) for item in items]
    shapes = {tuple(getattr(value, "shape", ()) for value in tree.values()) for tree in trees}
    if len(shapes) > 1:
        return False
    lengths = [shape[0] if shape else 0 for shape in next(iter(shapes))]
    are_steps = min(lengths) < 2 or max(lengths) - min(lengths) > 1 or max(map(len, shapes.pop())) < 2
    if are_steps:
        reading.note("each dict is taken as a step; if it is an episode: --second-axis steps")
    return are_steps


def _episode(reading: Reading, episode: Mapping[Any, Any]) -> Any:
    """One flag for a whole episode belongs to its last step."""
    tree = dict(episode)
    spelled = keys_by_role(tree)
    for key in (spelled.get(role) for role in ("terminals", "truncations", "done")):
        if isinstance(tree.get(key), (bool, np.bool_)) and "actions" in spelled:
            count = len(next(iter(leaves({"": tree[spelled["actions"]]}).values())))
            tree[key] = (np.arange(count) == count - 1) & tree[key]
    return reading.named(tree)


def _columns(reading: Reading, steps: list[Any], everything: list[Any], where: str) -> Any:
    if all(isinstance(step, Mapping) for step in steps):
        return reading.named(stacked(steps))
    if not all(isinstance(step, (tuple, list)) and len(step) == len(steps[0]) for step in steps):
        raise FormatError(f"the steps in {where} are not all tuples of one length")
    tree = {str(place): stacked(values) for place, values in enumerate(zip(*steps, strict=True))}
    if set(reading.chosen_names) >= tree.keys():
        return reading.named(tree)
    if len(order := reading.tuple_order) != len(tree):
        reading.tuple_order = order = _order(
            [step for episode in everything[:100] for step in episode[:1000]], where
        )
        for place, name in reading.chosen_names.items():
            if place in tree and name in order:  # The two change places.
                order[order.index(name)], order[int(place)] = order[int(place)], name
            elif place in tree:
                order[int(place)] = name
        _check_flag(tree, order, reading.chosen_names, where)
        reading.note(f"each tuple is taken as ({', '.join(order)}); --map 0=obs and so on decide otherwise")
    return reading.named(tree, {(place,): (name,) for place, name in zip(tree, order, strict=True)})


def _check_flag(tree: dict[str, Any], order: list[str], chosen: Mapping[str, str], where: str) -> None:
    """One that is set while the episode plainly goes on is a mask."""
    if "done" in order and (place := str(order.index("done"))) not in chosen:
        obs, reached, flag = (tree[str(order.index(name))] for name in ("obs", "next_obs", "done"))
        if all(map(is_numeric, (obs, reached, flag))) and flag.size == len(obs) > 3:
            goes_on = ~differing_rows(obs[1:], reached[:-1])
            if (goes_on & (flag.ravel()[:-1] != 0)).mean() > 0.5:
                raise FormatError(
                    f"the flag in {where} is mostly set while episodes go on; say what it means, with --map "
                    f"{place}=not_done or {place}=done"
                )


def _order(steps: list[Any], where: str) -> list[str]:
    """The first is the observation, and its successor is what the following step begins with."""
    values = [leaves({"": stacked(values)}) for values in zip(*steps, strict=False)]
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
    if len(shapes[reward].get(("",), [0])) > len(shapes[action].get(("",), [0])):
        action, reward = reward, action
    last = _FLAGS[len(values)] if len(values) != 6 or ("",) in shapes[5] else ["done", "infos"]
    order = {0: "obs", successor: "next_obs", action: "actions", reward: "rewards"}
    return [(order | dict(zip(rest, last, strict=True)))[place] for place in range(len(values))]
