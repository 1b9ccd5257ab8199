"""Which of a task's fields are its observations, actions, rewards and flags.

A role goes to the field that the user named for it. Failing that, it goes to the field that has the role's
own name, and failing that, to the only field whose name is a usual spelling of the role.

Flags decide where episodes end as steps are appended. So a task chooses its flags once, when it gets its
fields, and stores the choice. The other roles are worked out from the fields whenever they are needed.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

import numpy as np

from mmreplay._schema import flags, spellings
from mmreplay._schema.fields import Field, is_plain
from mmreplay._schema.flags import END_FLAGS
from mmreplay._schema.semantics import ROLES, TaskSemantics
from mmreplay._util.arrays import Array, Ids, Mask, squeezed
from mmreplay._util.trees import Path, format_path, path_as_name, resolve_path
from mmreplay.errors import ArgumentError

Take = Callable[[Path, Ids], Array]
"""A function that returns one field's values for some steps."""


class Roles:
    """Says which of a task's fields have which role. It never changes.

    Attributes:
        names: For each role that is filled, the path of the field or group that has it.
        flags: The path of each flag's field, keyed by the path that it would have under the standard names.
        rewards: The paths of the fields that hold rewards.
        is_done: Whether the terminals are a `done` flag beside truncations. Such a flag is set at a time
            limit too, where it does not count as a terminal.
    """

    def __init__(self, fields: Mapping[Path, Field], semantics: TaskSemantics) -> None:
        self.fields, self.semantics = fields, semantics
        self.names = _assign_roles(fields, semantics)
        self.flags = {(role, *rest): path for role in END_FLAGS for rest, path in self.parts(role).items()}
        self.rewards = list(self.parts("rewards").values())
        has_both_flags = all(role in self.names for role in END_FLAGS)
        self.is_done = has_both_flags and spellings.is_done(self.names["terminals"])

    def parts(self, role: str) -> dict[Path, Path]:
        """Return the paths of the fields that have a role, keyed by their paths inside the role's group."""
        prefix = self.names.get(role)
        if prefix is None:
            return {}
        return {path[len(prefix) :]: path for path in fields_under(self.fields, prefix)}

    def shown(self) -> dict[str, str | Path | None]:
        """Return what `task.roles` shows: for each role, its field's name as users write it, or None."""
        paths = {role: self.names.get(role) for role in ROLES}
        if not self.fields:
            paths.update(self.semantics.given)
        return {role: path_as_name(path) for role, path in paths.items()}

    def locate(self, path: Path) -> tuple[str | None, Path]:
        """Return a field's role or None, and the field's path inside its group."""
        for role, prefix in self.names.items():
            if path[: len(prefix)] == prefix:
                return role, path[len(prefix) :]
        return None, path[1:]

    def has_role(self, prefix: Path) -> bool:
        """Whether a field or group has a role, lies in a group that has one, or holds a field that has."""
        return any(_overlap(prefix, holder) for holder in self.names.values())

    def successions(self) -> dict[Path, Path]:
        """Map each field of `obs` to its counterpart in `next_obs`, if the two have the same shape.

        Such a pair is a *succession*: unless there is a jump, a step's `obs` repeats the last `next_obs`.
        """
        following = self.parts("next_obs")
        return {
            path: following[rest]
            for rest, path in self.parts("obs").items()
            if rest in following
            and squeezed(self.fields[path].shape) == squeezed(self.fields[following[rest]].shape)
        }

    def cutting_successions(self) -> dict[Path, Path]:
        """Return the successions in which a jump cuts the episode: all, unless the task allows jumps."""
        return {} if self.semantics.jumps == "allow" else self.successions()

    def outcomes(self) -> set[Path]:
        """Return the fields that a transition over several steps takes from its last step.

        Those are `next_obs`, the flags, and other fields whose names say that they describe what followed.
        """
        prefixes: list[Path] = [(name,) for name in spellings.successors(self.fields)]
        if "next_obs" in self.semantics.given:
            prefixes = [path for path in prefixes if not spellings.spells_next_obs(path[0])]
        if self.semantics.given.get("terminals", True):  # Unless the user said that there are no terminals.
            markers = spellings.find_markers(self.fields)
            prefixes += [mark.path for mark in markers if mark.is_sure and mark.kind != "episode_starts"]
        paths = {path for prefix in prefixes for path in fields_under(self.fields, prefix)}
        paths |= {path for path in self.fields if spellings.is_of_next_step(path[0])}
        paths -= {path for role in ("obs", "actions", "rewards") for path in self.parts(role).values()}
        return paths | {*self.parts("next_obs").values(), *self.flags.values()}

    def ending_rule(self) -> set[tuple[Path, Path, flags.FlagRule | None]]:
        """Return a value that is equal for two `Roles` if they end the same episodes, whatever the steps."""
        pairs = set()
        for terminals, truncations, rule in flags.pair_flags(self.flags, self.semantics.ends):
            paths = self.flags[terminals], self.flags[truncations]
            has_several_elements = any(squeezed(self.fields[path].shape) for path in paths)
            does_rule_matter = has_several_elements or flags.is_agent_flag(terminals)
            pairs.add((min(paths), max(paths), rule if does_rule_matter else None))
        return pairs

    def read_flags(self, take: Take, ids: Ids, only: Collection[Path] | None = None) -> dict[Path, Mask]:
        """Return which flags are set in those steps, keyed as `self.flags` is.

        `only` chooses some of those keys. With `is_done`, a terminal flag is cleared at a time limit.
        """
        wanted = self.flags if only is None else only
        needed = self.flags if self.is_done else wanted
        rows = {flag: flags.is_set(take(self.flags[flag], ids)) for flag in needed}
        if self.is_done:
            for flag in [flag for flag in rows if flag[0] == "terminals"]:
                rows[flag] &= ~_time_limits(rows, flag, ids.ndim)
        return {flag: rows[flag] for flag in wanted}

    def ended(self, take: Take, ids: Ids) -> Mask:
        """Return whether the flags of each of those steps end its episode."""
        return flags.ended(self.read_flags(take, ids), len(ids), self.semantics.ends)


def _time_limits(rows: Mapping[Path, Mask], flag: Path, leading: int) -> Mask:
    """Return where a terminal flag's agent is truncated, in a shape that broadcasts against the flag.

    That goes by the agent's own truncation flag, or else by that of the whole episode.
    `leading` is the number of axes that count steps.
    """
    shape = rows[flag].shape
    for other in (("truncations", *flag[1:]), ("truncations",), ("truncations", "__all__")):
        if other in rows and rows[other].size == rows[flag].size:
            return rows[other].reshape(shape)
        if other in rows:
            is_reached = rows[other].any(axis=tuple(range(leading, rows[other].ndim)))
            return np.reshape(is_reached, shape[:leading] + (1,) * (len(shape) - leading))
    return np.zeros(shape, bool)


def with_usual_flags(fields: Mapping[Path, Field], semantics: TaskSemantics) -> TaskSemantics:
    """Choose a new task's flags by their names, and return `semantics` with that choice as `taken`."""
    roles = Roles(fields, replace(semantics, taken={}))
    by_kind: dict[str, list[Path]] = {}  # The fields that could be flags, by what their names say.
    for path, kind, is_sure in spellings.find_markers(fields):
        if is_sure and not roles.has_role(path) and not _obstacle(fields, "terminals", path):
            by_kind.setdefault(kind, []).append(path)
    taken = {}
    open_roles = [role for role in END_FLAGS if role not in roles.names and role not in semantics.given]
    if "terminals" in open_roles:
        terminals = by_kind.get("terminals") or by_kind.pop("done", [])
        if len(terminals) == 1:
            taken["terminals"] = terminals[0]
    truncations = by_kind.get("truncations", [])
    if not truncations and ("terminals" in taken or "terminals" in roles.names):
        # A field that marks every end can serve: each end without a terminal is then a time limit.
        truncations = by_kind.get("done", []) + by_kind.get("episode_ends", [])
    if len(truncations) == 1 and "truncations" in open_roles:
        taken["truncations"] = truncations[0]
    return replace(semantics, taken=taken)


def require_roles_fit(fields: Mapping[Path, Field], semantics: TaskSemantics, roles: Collection[str]) -> None:
    """Raise an error if one of those roles is given to a field that cannot have it."""
    names = Roles(fields, semantics).names
    for role in roles:
        path = semantics.given[role]
        if path is not None and role not in names:
            reason = why_unfit(fields, role, path)
            raise ArgumentError(f"roles names {format_path(path)} as {role}, but {reason}")


def why_unfit(fields: Mapping[Path, Field], role: str, prefix: Path) -> str:
    """Return why a field or group that was given a role does not have it."""
    return _obstacle(fields, role, prefix) or "it overlaps a field that has another role"


def _obstacle(fields: Mapping[Path, Field], role: str, prefix: Path) -> str | None:
    """Return why a field or group cannot have a role, or None if it can."""
    paths = fields_under(fields, prefix)
    name = format_path(prefix)
    if not paths:
        return f"there is no field {name}; the fields are {', '.join(map(format_path, fields))}"
    if role in ("rewards", *END_FLAGS) and not all(is_plain(fields[path]) for path in paths):
        return f"{name} must be plain numbers for that: no codec or dedupe, no text, and not ragged"
    if role in END_FLAGS and prefix in fields and fields[prefix].mutable:
        return f"{name} is mutable, and the ends of episodes cannot move"
    return None


def _assign_roles(fields: Mapping[Path, Field], semantics: TaskSemantics) -> dict[str, Path]:
    """Return the field or group that has each role, by the preferences in the module's docstring."""
    names: dict[str, Path] = {}

    def offer(role: str, candidates: list[Path]) -> None:
        """Fill the role if it is still open, and exactly one candidate is free and able to have it."""
        free = [path for path in candidates if not any(_overlap(path, held) for held in names.values())]
        if role not in names and len(free) == 1 and not _obstacle(fields, role, free[0]):
            names[role] = free[0]

    for role, path in semantics.given.items():
        offer(role, [resolve_path(fields, path)] if path else [])
    unmentioned = [role for role in ROLES if role not in semantics.given]
    for role in unmentioned:
        offer(role, [semantics.taken.get(role, (role,))])
    for role in [role for role in unmentioned if role not in END_FLAGS and role not in names]:
        offer(role, spellings.usual_spellings(fields, role, names.get("obs")))
    return names


def fields_under(fields: Mapping[Path, Field], prefix: Path) -> list[Path]:
    """Return the field at `prefix`, or the fields of the group there."""
    return [path for path in fields if path[: len(prefix)] == prefix]


def _overlap(one: Path, other: Path) -> bool:
    """Whether two paths are equal, or one lies inside the other."""
    return one[: len(other)] == other[: len(one)]
