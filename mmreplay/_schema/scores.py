"""Computes the scores by which `Reservoir` and `Best` compare offers. Higher is better."""

from collections.abc import Callable, Mapping
from functools import lru_cache

import numpy as np

from mmreplay._schema import flags
from mmreplay._schema.keep import Best
from mmreplay._schema.roles import Roles
from mmreplay._util.arrays import Array, splitmix64, squeezed
from mmreplay._util.trees import Path, field_path, format_path, resolve_path
from mmreplay.errors import ArgumentError

Scorer = Callable[[Mapping[Path, Array]], Array]
"""Takes the values of an episode, and returns its score. Or it takes single steps, and returns each one's."""

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_BLOCK = 1024


def random_scores(salt: int, first: int, count: int) -> Array:
    """Return a reservoir's scores for `count` offers from the number `first` on, evenly in [0, 1)."""
    numbers = np.arange(first + 1, first + count + 1, dtype=np.uint64)
    return np.asarray((splitmix64(np.uint64(salt) + numbers * _GOLDEN) >> np.uint64(11)) / 2**53)


def random_score(salt: int, number: int) -> float:
    """Return one of `random_scores`, more quickly."""
    return _block_of_scores(salt, number // _BLOCK)[number % _BLOCK]


@lru_cache(maxsize=64)
def _block_of_scores(salt: int, block: int) -> list[float]:
    return list(random_scores(salt, block * _BLOCK, _BLOCK).tolist())


def scorer_for(best: Best, roles: Roles) -> Scorer:
    """Return what scores offers that have these fields. Raise `ArgumentError` if they give no such score."""
    column = _COLUMNS.get(best.by) if best.unit == "episode" else None
    score = column(roles) if column else _by_field(best, roles)
    return (lambda values: -score(values)) if best.lowest else score


def _by_field(best: Best, roles: Roles) -> Scorer:
    path = resolve_path(roles.fields, field_path(best.by))
    field = roles.fields.get(path)
    if field is None:
        columns = f"{', '.join(map(repr, _COLUMNS))} or " if best.unit == "episode" else ""
        raise ArgumentError(
            f"{best} needs a field {format_path(path)}. It can go by {columns}one of the fields "
            f"{', '.join(map(format_path, roles.fields))}. A label comes too late, so store it as a field"
        )
    if squeezed(field.shape) or field.dtype.kind not in "biuf":
        raise ArgumentError(f"{best} needs one real number in each step, and {format_path(path)} is {field}")
    rows = slice(-1 if best.unit == "episode" else 0, None)
    return lambda values: values[path][rows].astype(np.float64).ravel()


def _by_returns(roles: Roles) -> Scorer:
    rewards = roles.parts("rewards")
    if not rewards:
        raise ArgumentError(
            'Best("returns") needs rewards, and no field has that role; pass roles={"rewards": name}, or '
            "name a field to go by"
        )
    is_vector = () in rewards and squeezed(roles.fields[rewards[()]].shape)
    if is_vector or any(roles.fields[path].dtype.kind == "c" for path in rewards.values()):
        raise ArgumentError(
            'Best("returns") needs one real return for each episode, and these rewards give several numbers; '
            "store the episode's score in a field of its last step, and go by that"
        )
    return lambda values: np.array([sum(values[path].sum(dtype=np.float64) for path in rewards.values())])


def _by_lengths(roles: Roles) -> Scorer:
    return lambda values: np.array([len(next(iter(values.values())))], np.float64)


def _by_terminated(roles: Roles) -> Scorer:
    terminals = [flag for flag in roles.flags if flag[0] == "terminals"]

    def score(values: Mapping[Path, Array]) -> Array:
        last = roles.read_flags(lambda path, rows: values[path][rows], np.array([-1]), terminals)
        return flags.terminated(last, 1, roles.semantics.ends).astype(np.float64)

    return score


_COLUMNS: dict[object, Callable[[Roles], Scorer]] = {
    "returns": _by_returns,
    "lengths": _by_lengths,
    "terminated": _by_terminated,
}
