"""Which of a task's fields are its observations, actions, rewards and flags.

A role goes to the field that the user gave it, or else to the field with the role's own name, or else to the
one field with a usual spelling of that name. Flags decide where episodes end as steps are appended, so a task
takes those once, with its fields, and stores the choice. The other roles follow from the fields at any time.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

import numpy as np

from mmreplay._schema import flags, near_misses
from mmreplay._schema.fields import Field, is_plain
from mmreplay._schema.flags import END_FLAGS
from mmreplay._schema.meaning import ROLES, Meaning
from mmreplay._util.arrays import Array, Ids, Mask, squeezed
from mmreplay._util.trees import Path, format_path, path_as_name, resolve_path
from mmreplay.errors import ArgumentError

Take = Callable[[Path, Ids], Array]


class Roles:
    """The roles of some fields under a meaning. It never changes."""

    def __init__(self, fields: Mapping[Path, Field], meaning: Meaning) -> None:
        self.fields, self.meaning = fields, meaning
        self.names = _resolve(fields, meaning)  # The field or group that has each role, if one has.
        # Each flag's field, by the path that it would have under the standard names.
        self.flags = {(role, *rest): path for role in END_FLAGS for rest, path in self.parts(role).items()}
        self.rewards = list(self.parts("rewards").values())
        terminals = self.names.get("terminals")
        # A `done` is set at a time limit too, and is no terminal there.
        self.is_done = (
            terminals is not None and "truncations" in self.names and near_misses.is_done(terminals)
        )

    def parts(self, role: str) -> dict[Path, Path]:
        """Return the fields that have a role, by their paths inside its group."""
        prefix = self.names.get(role)
        if prefix is None:
            return {}
        return {path[len(prefix) :]: path for path in fields_under(self.fields, prefix)}

    def shown(self) -> dict[str, str | Path | None]:
        """Return each role's name as users write it, or None."""
        found = {role: self.names.get(role) for role in ROLES}
        if not self.fields:
            found.update(self.meaning.given)
        return {role: path_as_name(path) for role, path in found.items()}

    def locate(self, path: Path) -> tuple[str | None, Path]:
        """Return a field's role, if it has one, and its path inside its group."""
        for role, prefix in self.names.items():
            if path[: len(prefix)] == prefix:
                return role, path[len(prefix) :]
        return None, path[1:]

    def has_role(self, prefix: Path) -> bool:
        """Whether a field or group has a role, lies in a group that has one, or holds a field that has."""
        return any(_overlap(prefix, own) for own in self.names.values())

    def successions(self) -> dict[Path, Path]:
        """Return the part of `next_obs` that each part of `obs` must go on from."""
        following = self.parts("next_obs")
        return {
            path: following[rest]
            for rest, path in self.parts("obs").items()
            if rest in following
            and squeezed(self.fields[path].shape) == squeezed(self.fields[following[rest]].shape)
        }

    def cutting_successions(self) -> dict[Path, Path]:
        """Return the successions at whose jumps the task cuts its episodes."""
        return {} if self.meaning.jumps == "allow" else self.successions()

    def outcomes(self) -> set[Path]:
        """Return the fields that a transition over several steps takes from its last one."""
        prefixes: list[Path] = [(name,) for name in near_misses.successors(self.fields)]
        if "next_obs" in self.meaning.given:
            prefixes = [path for path in prefixes if not near_misses.spells_next_obs(path[0])]
        if self.meaning.given.get("terminals", True):
            marks = near_misses.find_markers(self.fields)
            prefixes += [mark.path for mark in marks if mark.is_sure and mark.kind != "episode_starts"]
        found = {path for prefix in prefixes for path in fields_under(self.fields, prefix)}
        found |= {path for path in self.fields if near_misses.is_of_next_step(path[0])}
        found -= {path for role in ("obs", "actions", "rewards") for path in self.parts(role).values()}
        return found | {*self.parts("next_obs").values(), *self.flags.values()}

    def ending_rule(self) -> set[tuple[Path, Path, flags.FlagRule | None]]:
        """Return what is equal for two sets of roles which end the same episodes, whatever the steps are."""
        rule = set()
        for one, other, role in flags.pair_flags(self.flags, self.meaning.ends):
            paths = self.flags[one], self.flags[other]
            is_single = not flags.is_agent_flag(one) and not any(
                squeezed(self.fields[p].shape) for p in paths
            )
            rule.add((min(paths), max(paths), None if is_single else role))
        return rule

    def read_flags(self, take: Take, ids: Ids, only: Collection[Path] | None = None) -> dict[Path, Mask]:
        """Return which flags are set in those steps, by their paths under the standard names."""
        wanted = self.flags if only is None else only
        rows = {
            flag: flags.is_set(take(self.flags[flag], ids))
            for flag in (self.flags if self.is_done else wanted)
        }
        if self.is_done:
            for flag in [flag for flag in rows if flag[0] == "terminals"]:
                rows[flag] &= ~_time_limits(rows, flag, ids.ndim)
        return {flag: rows[flag] for flag in wanted}

    def ended(self, take: Take, ids: Ids) -> Mask:
        """Return whether the flags of each of those steps end its episode."""
        return flags.ended(self.read_flags(take, ids), len(ids), self.meaning.ends)


def _time_limits(rows: Mapping[Path, Mask], flag: Path, leading: int) -> Mask:
    """Return where a time limit is set for the owner of a flag, in a shape that broadcasts against it."""
    shape = rows[flag].shape
    for other in (("truncations", *flag[1:]), ("truncations",), ("truncations", "__all__")):
        if other in rows and rows[other].size == rows[flag].size:
            return rows[other].reshape(shape)
        if other in rows:
            is_reached = rows[other].any(axis=tuple(range(leading, rows[other].ndim)))
            return np.reshape(is_reached, shape[:leading] + (1,) * (len(shape) - leading))
    return np.zeros(shape, bool)


def with_usual_flags(fields: Mapping[Path, Field], meaning: Meaning) -> Meaning:
    """Return the meaning with the flags that a new task with those fields takes by their spellings."""
    roles = Roles(fields, replace(meaning, taken={}))
    found: dict[str, list[Path]] = {}
    for mark in near_misses.find_markers(fields):
        if mark.is_sure and not roles.has_role(mark.path) and not unfit(fields, "terminals", mark.path):
            found.setdefault(mark.kind, []).append(mark.path)
    taken = {}
    free = [role for role in END_FLAGS if role not in roles.names and role not in meaning.given]
    terminals = found.get("terminals") or found.pop("done", []) if "terminals" in free else []
    if len(terminals) == 1:
        taken["terminals"] = terminals[0]
    truncations = found.get("truncations", [])
    if not truncations and ("terminals" in taken or "terminals" in roles.names):
        # Beside the terminals, a mark of every end adds the time limits.
        truncations = found.get("done", []) + found.get("episode_ends", [])
    if len(truncations) == 1 and "truncations" in free:
        taken["truncations"] = truncations[0]
    return replace(meaning, taken=taken)


def require_roles_fit(fields: Mapping[Path, Field], meaning: Meaning, roles: Collection[str]) -> None:
    """Refuse a meaning if one of those roles is given to a field that cannot have it."""
    names = Roles(fields, meaning).names
    for role in roles:
        path = meaning.given[role]
        if path is not None and role not in names:
            raise ArgumentError(
                f"roles names {format_path(path)} as {role}, but {why_unfit(fields, role, path)}"
            )


def why_unfit(fields: Mapping[Path, Field], role: str, prefix: Path) -> str:
    """Return why a field or group that was given a role does not have it."""
    return unfit(fields, role, prefix) or "it overlaps a field that has another role"


def unfit(fields: Mapping[Path, Field], role: str, prefix: Path) -> str | None:
    """Return why a field or group cannot have a role, or None if it can."""
    paths = fields_under(fields, prefix)
    if not paths:
        return (
            f"there is no field {format_path(prefix)}; the fields are {', '.join(map(format_path, fields))}"
        )
    if role in ("rewards", *END_FLAGS) and not all(is_plain(fields[path]) for path in paths):
        name = format_path(prefix)
        return f"{name} must be plain numbers for that: no codec or dedupe, no text, and not ragged"
    if role in END_FLAGS and prefix in fields and fields[prefix].mutable:
        return f"{format_path(prefix)} is mutable, and the ends of episodes cannot move"
    return None


def _resolve(fields: Mapping[Path, Field], meaning: Meaning) -> dict[str, Path]:
    names: dict[str, Path] = {}

    def offer(role: str, candidates: list[Path]) -> None:
        free = [path for path in candidates if not any(_overlap(path, own) for own in names.values())]
        if role not in names and len(free) == 1 and not unfit(fields, role, free[0]):
            names[role] = free[0]

    for role, path in meaning.given.items():
        offer(role, [resolve_path(fields, path)] if path else [])
    left = [role for role in ROLES if role not in meaning.given]
    for role in left:
        offer(role, [meaning.taken.get(role, (role,))])
    for role in [role for role in left if role not in END_FLAGS and role not in names]:
        offer(role, near_misses.usual_spellings(fields, role, names.get("obs")))
    return names


def fields_under(fields: Mapping[Path, Field], prefix: Path) -> list[Path]:
    return [path for path in fields if path[: len(prefix)] == prefix]


def _overlap(one: Path, other: Path) -> bool:
    return one[: len(other)] == other[: len(one)]
