"""Proposing which value is which field where no name tells: in tuples, and in the columns of a matrix.

A value's *follower* is one that comes again as that value in the following step, as `next_obs` does for
`obs`. A *reading* gives values their names. None is offered on position alone: shapes or followers must fit.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mmreplay._util.arrays import squeezed
from mmreplay._util.trees import Path
from mmreplay.formats._containers.columns import block_rows, field_of, is_numeric, with_zeros
from mmreplay.formats._reading.observations import hash_rows
from mmreplay.formats._reading.segment_columns import SegmentColumns, is_binary
from mmreplay.formats._refusals import RefusalError, Remedy

_SAMPLE_ROWS = 500
_MOST_COMPARED = 1000  # Followers are looked for among this many values.
_NEXT_OBS_POSITIONS = (3, 2, 4)  # Where no follower shows, it is the first of these with the form of `obs`.


class _Sample:
    """The first rows of each top-level value, by its key."""

    def __init__(self, leaves: Mapping[Path, Any]) -> None:
        values: dict[str, SegmentColumns] = {}
        for path, leaf in leaves.items():
            if is_numeric(column := with_zeros(leaf)) or field_of(column):
                values.setdefault(path[0], SegmentColumns())[path[1:]] = column
        lengths = [length for value in values.values() for length in value.lengths]
        self.keys = list(values) if len(values) > 1 and np.ptp(lengths) <= 1 < min(lengths) else []
        self.forms = {
            key: {path: (squeezed(c.shape[1:]), c.dtype.hasobject) for path, c in values[key].items()}
            for key in self.keys
        }
        count = min([*lengths, _SAMPLE_ROWS])
        plain = (key for key in self.keys if is_numeric(values[key].get(())))
        self.arrays = {key: values[key][()][: min(count, block_rows(values[key][()]))] for key in plain}
        self.numbers = {key: array for key, array in self.arrays.items() if array.size == len(array)}
        hashes = np.array([hash_rows(values[key].values(), count) for key in self.keys[:_MOST_COMPARED]])
        self.followers: dict[str, str] = {}
        for position, own in enumerate(hashes[:-1]):
            changes = own[1:] != own[:-1]
            matches = ((hashes[position + 1 :, :-1] == own[1:]) & changes).sum(axis=1)
            key, follower = self.keys[position], self.keys[position + 1 + matches.argmax()]
            # Two values that are mostly zero are equal in half of the rows where one of them changes.
            least = max(changes.sum() * (0.9 if len(set(own)) < 4 else 0.5), 1)
            if matches.max() > least and self.forms[key] == self.forms[follower]:
                self.followers[key] = follower


def propose(leaves: Mapping[Path, Any], chosen: Mapping[str, str], where: str) -> dict[str, str]:
    """Return entries for `map`, if the values are a usual tuple such as (s, a, r, s', done).

    Otherwise refuse them, with any likely readings as remedies, unless the user has named `obs` or `actions`.
    """
    sample = _Sample(leaves)
    keys = sample.keys
    are_numbers = len(sample.numbers) == len(keys)
    is_tuple = keys and (not are_numbers or (len(keys) < 8 and len(sample.followers) < 2))
    # Names that mean nothing to us are still evidence against the usual order.
    has_order = len(keys) == 2 or "".join(keys).isdigit() or sample.followers
    readings = _read_tuple(sample) if is_tuple and has_order else []
    is_usual = 4 <= len(keys) <= 7 and "".join(keys).isdigit() and chosen.keys() <= set(keys)
    if is_usual and readings and list(readings[0]) == keys and "next_obs" in readings[0].values():
        if len(readings) == 1 or {"actions", "rewards"} & set(chosen.values()):
            order = readings[0]
            for key, name in chosen.items():  # Swap, so that each name stays in the order exactly once.
                order = {other: order[key] if ours == name else ours for other, ours in order.items()}
                order[key] = name
            return order
        cause = f"the tuples in {where} have a float and then a whole number, and either could be the action"
    elif {"obs", "actions"} & {ours.partition("/")[0] for ours in chosen.values()}:
        return {}
    else:
        found = list(dict.fromkeys(path[0] for path in leaves))
        cause = f"nothing in {where} is named like observations or actions: it has {found[:20]!s:.400}"
        readings = readings or (_read_matrix(sample) if keys and are_numbers else [])
        if found[2:] and found[-1].isdigit() and list(sample.numbers) == found[:-1]:  # The last is a word.
            readings = readings or [{f"0:{found[-1]}": "obs", found[-1]: "actions"}]
    remedies = [Remedy(f"If the values are {', '.join(each.values())}", map=each) for each in readings]
    if readings and "next_obs" in readings[0].values() and not sample.followers:
        remedies.append(Remedy(f"{remedies[0].condition}, in no order", map=readings[0], shuffled=True))
    raise RefusalError(cause, *remedies)


def _read_tuple(sample: _Sample) -> list[dict[str, str]]:
    """Return the likely readings of values that are a field each. The action comes before the reward."""
    keys, forms, followers = sample.keys, sample.forms, sample.followers
    arrays, numbers = sample.arrays, sample.numbers
    obs = next(iter(followers), keys[0]) if keys[0] in numbers else keys[0]
    usual = [keys[i] for i in _NEXT_OBS_POSITIONS if i < len(keys) and forms[keys[i]] == forms[obs]]
    is_state = obs not in numbers or (numbers[obs].dtype.kind in "iu" and len(keys) > 4)
    if obs not in followers and not (is_state or (len(keys) == 2 and obs == "0")):
        return []
    reading = {obs: "obs"} | dict.fromkeys([followers[obs]] if obs in followers else usual[:1], "next_obs")
    rest = [key for key in keys[keys.index(obs) :] if key not in reading]
    if rest and rest[0] in followers:  # As in SARSA.
        reading[followers[rest[0]]] = "next_actions"
    # A flag is one number, or has the reward's shape, with a value for each environment.
    others = [key for key in rest[1:] if key in arrays and (key in numbers or forms[key] == forms[rest[1]])]
    flags = [key for key in others if key not in reading and is_binary(arrays[key])]
    if flags and flags[0] == rest[1] and (len(flags) > 1 or arrays[flags[0]].dtype != bool):
        del flags[0]  # It is a reward.
    reading |= zip(flags, ["done"] if len(flags) == 1 else ["terminals", "truncations"], strict=False)
    pair = [key for key in rest if key not in reading][:2]
    if keys[-1] not in (*reading, *pair) and () not in forms[keys[-1]]:
        reading[keys[-1]] = "infos"
    has_evidence = obs in followers or (usual and obs in arrays.keys() - numbers.keys() and obs.isdigit())
    if not pair or (not has_evidence and len(reading) + len(pair) < len(keys)):
        return []
    orders = [pair]
    if len(pair) == 2 and pair[0] in numbers:
        first, second = numbers[pair[0]], numbers.get(pair[1])
        if second is None or first.ndim < second.ndim:
            orders = [pair[::-1]]
        elif first.ndim == second.ndim and first.dtype.kind == "f" and second.dtype.kind in "iu":
            # Dtypes cannot decide, since a reward may be an integer and an action a fraction.
            is_discrete = second.min() >= 0 and (_are_whole(first) or len(np.unique(second)) > 2)
            orders = [pair[::-1], pair] if is_discrete else orders
    readings = (reading | dict(zip(order, ("actions", "rewards"), strict=False)) for order in orders)
    return [{key: each[key] for key in keys if key in each} for each in readings]


def _read_matrix(sample: _Sample) -> list[dict[str, str]]:
    """Return the likely reading of single numbers, of which several make the observation."""
    keys, last = sample.keys, sample.numbers[sample.keys[-1]]

    def span(start: int, stop: int) -> str:
        return f"{start}:{stop}" if "".join(keys).isdigit() else ",".join(keys[start:stop])

    if not sample.followers:
        is_choice = _are_whole(last) and not any(_are_whole(sample.numbers[key]) for key in keys[:-1])
        return [{span(0, len(keys) - 1): "obs", keys[-1]: "actions"}] if is_choice else []
    lags = {
        keys.index(key): keys.index(follower) - keys.index(key) for key, follower in sample.followers.items()
    }
    lag = max(lags.values(), key=list(lags.values()).count)
    positions = [position for position in lags if lags[position] == lag]
    start, stop = positions[0], positions[-1] + 1
    rest = keys[stop : start + lag] + keys[stop + lag :]
    reading = {span(start, stop): "obs", span(start + lag, stop + lag): "next_obs"}
    if len(rest) > 2 and rest[-1] == keys[-1] and is_binary(last):
        reading[rest.pop()] = "done"
    if len(rest) > 1:
        reading[rest.pop()] = "rewards"
    return [reading | {",".join(rest): "actions"}] if rest else []


def _are_whole(values: Any) -> bool:
    return bool((values == np.round(values)).all())
