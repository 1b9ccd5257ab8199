"""Proposing which array is which field, by the words in their names."""

from collections.abc import Mapping
from typing import Any

from mmreplay._schema.spellings import is_spelled
from mmreplay._util.trees import Path
from mmreplay.formats._containers.columns import NotAColumn, is_numeric, with_zeros
from mmreplay.formats._reading import names
from mmreplay.formats._reading.segment_columns import is_binary
from mmreplay.formats._reading.selecting import length_of
from mmreplay.formats._reading.words import OBS_WORDS, is_about, phase_of, stem_of
from mmreplay.formats._refusals import RefusalError, Remedy

_BOOKKEEPING = {"action", "act", "reward", "done", "time", "timestamp", "step", "episode", "info", "q"}
_DONE = ("gameover", "isgameover", "episodedone", "episodeover", "doneflag", "finished", "isfinished")


def propose(
    leaves: Mapping[Path, Any], chosen: Mapping[str, str], kept: set[str], where: str
) -> dict[str, str]:
    """Return entries for `map`, for the arrays that the user has not `chosen`.

    The usual spellings come first. Other names count only for a role that none of those has, and never if
    they are in `kept`.
    """
    arrays = {
        path: with_zeros(leaf)
        for path, leaf in leaves.items()
        if isinstance(leaf, NotAColumn) or length_of(leaf)
    }
    renamed = names.rename_paths(arrays, chosen, {})
    taken = {ours[0] for ours in renamed.values() if ours}
    named = {entry.partition("/")[0] for entry in chosen}
    found = {path[0]: ours[0] for path, ours in renamed.items() if ours and path[0] not in named}
    proposed = {key: ours for key, ours in found.items() if ours != key}
    lengths = {path[0]: leaf.shape[0] for path, leaf in arrays.items() if hasattr(leaf, "shape")}
    count = max(lengths.values(), key=list(lengths.values()).count, default=0)
    free = [
        key
        for key in found.keys() - kept
        if found[key] not in names.CORE and lengths.get(key, -2) >= count - 1
    ]
    free.sort(key=list(found).index)
    scalars = {key for key in free if is_numeric(leaves.get((key,))) and len(leaves[key,].shape) == 1}

    def assign(keys: list[str], role: str) -> dict[str, str]:
        """Give a role to one array, to a vector of several single numbers, or to a group."""
        if len(keys) == 1 or (keys and scalars.issuperset(keys)):
            return {",".join(keys): role}
        inner = ("_".join(word for word in stem_of(key) if word not in OBS_WORDS) for key in keys)
        return {key: f"{role}/{name or key}" for key, name in zip(keys, inner, strict=True)}

    is_acted = {"actions", "rewards"} & taken or any(is_about(key, {"action", "reward"}) for key in free)
    before, after = ([], []) if "obs" in taken else _find_observations(free, bool(is_acted))
    proposed |= assign(before, "obs") | assign([] if "next_obs" in taken else after, "next_obs")
    obs = next((key for key, ours in found.items() if ours == "obs" and "next_obs" not in taken), "")
    for key in (key for key in free if obs and stem_of(key) == stem_of(obs) and phase_of(key)):
        if phase_of(key) < 0:
            raise RefusalError(
                f"both {key!r} and {obs!r} in {where} could be the observation before the action",
                Remedy(f"If the action led from {key} to {obs}", map={key: "obs", obs: "next_obs"}),
                Remedy(f"If it was taken in {obs}", map={obs: "obs"}),
            )
        proposed[key] = "next_obs"
    for role, word in (("actions", "action"), ("rewards", "reward")):
        keys = [key for key in free if is_about(key, {word}) and not phase_of(key) and key not in before]
        if role not in taken and (len(keys) == 1 or (role == "actions" and scalars.issuperset(keys))):
            proposed |= assign(keys, role)
    flags = [key for key in scalars if is_spelled(key, _DONE) and is_binary(arrays[key,][:1000])]
    return proposed | dict.fromkeys(
        flags if len(flags) == 1 and taken.isdisjoint(names.ENDING) else (), "done"
    )


def _find_observations(keys: list[str], is_acted: bool) -> tuple[list[str], list[str]]:
    """Return the names of the observation's parts, and those of their values after the step.

    A part is named like `obs_joint` or `current_state`, or has a successor, as `x` has in `next_x`. The
    latter counts only beside an action or a reward (`is_acted`), since `new_direction` could be the action.
    """
    by_stem: dict[tuple[str, ...], list[str]] = {}
    for key in keys:
        by_stem.setdefault(stem_of(key), []).append(key)
    groups = [sorted(group, key=phase_of) for group in by_stem.values()]
    pairs = [group for group in groups if phase_of(group[0]) < phase_of(group[-1])]
    named = [group for group in groups if is_about(group[0], OBS_WORDS) and phase_of(group[0]) <= 0]
    parts = named or [pair for pair in pairs if is_acted and not is_about(pair[0], _BOOKKEEPING)]
    are_paired = all(part in pairs for part in parts)
    return [part[0] for part in parts], [part[-1] for part in parts if are_paired]
