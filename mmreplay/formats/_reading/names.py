"""Finding the standard names of a source's arrays, from the names that people use."""

import re
from collections.abc import Collection, Mapping
from functools import lru_cache

from mmreplay._schema.spellings import SPELLINGS, SUCCESSOR_PATTERNS, is_spelled, normalize_name
from mmreplay._util.trees import Path
from mmreplay.formats._refusals import RefusalError, Remedy

MARKS = ("done", "not_done", "episode_starts", "episode_ends")
"""These arrays say where episodes end. An import turns them into the two flags, and does not store them."""
FLAGS = ("terminals", "truncations", *MARKS)
"""The two flags and the marks."""
ENDING = ("terminals", "truncations", "done")
"""The two flags and the most usual mark. Each is set at an episode's last step."""
CORE = ("obs", "actions", "rewards", "next_obs", *FLAGS)
"""All standard names. Such an array is never left out silently: if it does not fit, the import fails."""
CORE_BUT_OBS = CORE[1:]
"""These have exactly one row a step, while `obs` may have one more."""
GAPS = "\0gaps"
"""The group of the columns that mark the empty cells of others, by their row numbers. It is not stored."""

# The paths of the columns that are used most.
TERMINALS, TRUNCATIONS, REWARDS = ("terminals",), ("truncations",), ("rewards",)
LACKS_NEXT_OBS = ("\0lacks",)  # This is a mask of the rows in which `next_obs` is only a stand-in.


EPISODE_NUMBERS: tuple[str, ...] = ("episode", "episodeno")
EPISODE_NUMBERS += ("episodeid", "episodeidx", "episodeindex", "episodenum", "episodenumber")
EPISODE_NUMBERS += ("epid", "epidx", "epsid", "trajid", "trajidx", "trajectoryid")
STEP_COUNTERS = ("t", "step", "timestep", "stepid", "stepidx", "stepindex", "stepnum", "episodestep")
EPISODE_WORD = r"(?:ep|episode|traj|trajectory|demo|rollout|game)"
EPISODE_FILE = re.compile(rf"(?<![a-z]){EPISODE_WORD}[_-]?\d+[^/]*$", re.IGNORECASE)  # Such as "ep_3.npz".


def numbers_episodes(name: str) -> bool:
    """Return whether a name says that the array holds each row's episode number."""
    return is_spelled(name, EPISODE_NUMBERS)


def next_path(path: Path) -> Path:
    """Return the path of a field's value after the step, such as `next_obs["image"]` for `obs["image"]`."""
    return (f"next_{path[0]}", *path[1:])


def standard_names(names: Collection[str], taken: Collection[str] = ()) -> dict[str, str]:
    """Map each name that is a known spelling to its standard name, as in `{"acts": "actions"}`.

    The standard names in `taken` are not given out. Refuse two names that fit one equally well.
    """
    return dict(_standard_names(tuple(names), frozenset(taken)))


@lru_cache(4096)
def _standard_names(names: tuple[str, ...], taken: frozenset[str]) -> dict[str, str]:
    found: dict[str, str] = {}

    def assign(role: str, ranks: list[list[str]]) -> None:
        present = _present_ranks(names, ranks)
        if not present or role in taken:
            return
        name, *rivals = [name for name in names if is_spelled(name, present[0])]
        if rivals:
            remedies = (Remedy(f"If {each} is {role}", map={each: role}) for each in (name, *rivals))
            raise RefusalError(f"both {name!r} and {rivals[0]!r} could be {role}", *remedies)
        found[name] = role

    for role, ranks in SPELLINGS.items():
        assign(role, ranks)
    # If there are both "observations" and "states", "next_states" belongs to "states" and is not `next_obs`.
    present = _present_ranks(names, SPELLINGS["obs"])
    obs_ranks = present[:1] if len(present) > 1 else SPELLINGS["obs"]
    next_obs_ranks = [[form.format(obs) for obs in rank for form in SUCCESSOR_PATTERNS] for rank in obs_ranks]
    assign("next_obs", next_obs_ranks)
    if any(normalize_name(name) == "donesfloat" for name in found):
        assign("not_done", [["mask"]])  # As in jaxrl.
    return found


def role_of(name: str) -> str | None:
    """Return the standard name that a name spells by itself, or None if it spells none."""
    return standard_names([name]).get(name)


def _present_ranks(names: Collection[str], ranks: list[list[str]]) -> list[list[str]]:
    """Return the ranks that hold one of the names. A *rank* is a list of equally good spellings."""
    return [rank for rank in ranks if any(is_spelled(name, rank) for name in names)]


def rename_paths(
    paths: Collection[Path], chosen: Mapping[str, str], format_renames: Mapping[Path, Path]
) -> dict[Path, Path]:
    """Return the new path of each array. An empty new path leaves the array out.

    The names that the user has `chosen` come first, then `format_renames`, and then the usual spellings. The
    user may rename an array or a group, and writes "/" between the levels.
    """
    choices = {tuple(old.split("/")): tuple(filter(None, new.split("/"))) for old, new in chosen.items()}
    renamed = _apply_rules(paths, choices, set())
    rest = [path for path in paths if path not in renamed]
    renamed |= _apply_rules(rest, format_renames, _core_names_in(renamed.values()))
    rest = [path for path in paths if path not in renamed]
    taken = _core_names_in(renamed.values())
    # The spelling of the array that was taken for `obs` decides which one may be `next_obs`.
    obs_names = [old[0] for old, new in renamed.items() if new[:1] == ("obs",) and old[1:] == new[1:]]
    standard = standard_names(dict.fromkeys([*obs_names, *(path[0] for path in rest)]), taken)
    for name, *inner in rest:
        # An array cannot keep a name that another has been given, nor "ids", which is a key of every batch.
        fallback = f"source_{name}" if name == "ids" or name in taken else name
        renamed[name, *inner] = (standard.get(name, fallback), *inner)
    return renamed


def _core_names_in(paths: Collection[Path]) -> set[str]:
    return {path[0] for path in paths if path and path[0] in CORE}


def _apply_rules(paths: Collection[Path], rules: Mapping[Path, Path], taken: set[str]) -> dict[Path, Path]:
    """Rename each path by the rule for its longest prefix, but give out none of the names that are `taken`.

    A rule may also spell the prefix as one name with dots.
    """
    renamed = {}
    for path in paths:
        for size in range(len(path), 0, -1):
            new = rules.get(path[:size], rules.get((".".join(path[:size]),)))
            if new is not None and not (new and new[0] in taken):
                renamed[path] = new + path[size:] if new else ()
                break
    return renamed
