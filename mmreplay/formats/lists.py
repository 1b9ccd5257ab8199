"""Pickled lists: of episodes, or of steps, as dicts or as tuples, and perhaps inside some object."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from mmreplay.errors import FormatError
from mmreplay.formats import names
from mmreplay.formats.columns import is_numeric, leaves, stacked
from mmreplay.formats.containers.unpickling import Record
from mmreplay.formats.reading import Part, Reading, attributes, roles

_FLAGS = {4: [], 5: ["done"], 6: ["terminals", "truncations"]}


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
    if len(roles(content)) > 1 or depth == 3 or not isinstance(content, (Record, dict)):
        return {}
    inner = attributes(content).items()
    return {k: v for key, value in inner for k, v in _found(value, f"{prefix}/{key}", depth + 1).items()}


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
        if _is_tuple(items[0]) or _is_step(items[0]):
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


def _is_step(item: Any) -> bool:
    """A dict whose reward or flag is a single number."""
    if not isinstance(item, Mapping):
        return False
    spelled = {
        role: item[key] for key in item if isinstance(key, str) for role in names.standard([key]).values()
    }
    value = spelled.get("rewards", spelled.get("done", spelled.get("terminals")))
    return _is_number(value) and not getattr(value, "ndim", 0)


def _episode(reading: Reading, episode: Mapping[Any, Any]) -> Any:
    """One flag for a whole episode belongs to its last step."""
    tree = dict(episode)
    spelled = {role: key for key in tree if isinstance(key, str) for role in names.standard([key]).values()}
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
    if "0" not in reading.mapping:
        order = _order([step for episode in everything[:100] for step in episode[:1000]], where)
        reading.note(f"each tuple is taken as ({', '.join(order)}); --map 0=obs and so on decide otherwise")
    else:
        order = [reading.mapping.get(place, "").partition("/")[0] or place for place in tree]
    return reading.named(tree, {(place,): (name,) for place, name in zip(tree, order, strict=True)})


def _order(steps: list[Any], where: str) -> list[str]:
    """The first is the observation, and its successor is what the following step begins with."""
    values = [leaves({"": stacked(values)}) for values in zip(*steps, strict=False)]
    shapes = [
        {p: [n for n in v.shape if n != 1] for p, v in each.items() if is_numeric(v)} for each in values
    ]

    def follows(place: int) -> float:
        pairs = ((obs[1:], values[place][path][:-1]) for path, obs in values[0].items() if is_numeric(obs))
        return min((np.isclose(a.ravel(), b.ravel()).mean() for a, b in pairs if a.size), default=0)

    alike = [place for place in (3, 2, 1) if len(values) > place and shapes[place] == shapes[0]]
    if len(values) not in _FLAGS or not shapes[0] or not alike:
        raise FormatError(
            f"the tuples in {where} are not like (s, a, r, s', done), with numbers throughout; name each "
            "place with --map 0=obs, --map 1=actions and so on"
        )
    successor = max(alike, key=lambda place: follows(place) > 0.5 and follows(place))
    action, reward = (place for place in (1, 2, 3) if place != successor)
    if len(shapes[reward].get(("",), ())) > len(shapes[action].get(("",), ())):
        action, reward = reward, action
    order = {0: "obs", successor: "next_obs", action: "actions", reward: "rewards"}
    last = _FLAGS[len(values)] if len(values) < 6 or ("",) in shapes[5] else ["done", "infos"]
    return [order[place] for place in range(4)] + last
