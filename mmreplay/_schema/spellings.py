"""The names that people use for the fields that have a meaning."""

import re
from collections.abc import Collection
from functools import lru_cache

# The spellings of each standard name, normalized and in ranks. A later rank counts only where no field has a
# spelling of an earlier one.
_RANKS = {
    "obs": ["obs observation ob obst observ observationvector", "state statefeature", "o s"],
    "actions": ["action act ac", "a"],
    "rewards": ["reward rew", "r"],
    "terminals": ["terminal terminated termination term isterminal isterminated"],
    "truncations": ["truncation truncated trunc timeout timelimittruncated istruncated istimeout"],
    # The rest are no roles. They mark where episodes begin or end, and an import does not store them.
    "done": ["done isdone", "donesfloat", "d"],
    "not_done": ["notdone nonterminal notterminal"],
    "episode_starts": ["episodestart isfirst first start newepisode epstart isstart"],
    "episode_ends": ["episodeterminal episodeend islast last"],
}
SPELLINGS = {role: [rank.split() for rank in ranks] for role, ranks in _RANKS.items()}
# How a field is named that holds the next value of the field `{}`.
SUCCESSOR_PATTERNS = ("next{}", "{}next", "{}snext", "new{}", "{}2", "{}tp1", "{}prime", "{}sprime")


@lru_cache(1024)
def normalize_name(name: str) -> str:
    """Drop case, separators and endings such as "_buf". A final prime or "_" becomes "prime"."""
    name = re.sub(r"(?<=[a-z])[_']$", "prime", name.lower().strip())
    return re.sub(r"[\W_]", "", re.sub(r"_(buf|buffer|memory)$", "", name))


def is_spelled(name: str, spellings: Collection[str]) -> bool:
    """Whether a name, or its singular, is one of some normalized spellings."""
    return any(normalize_name(name).removesuffix(ending) in spellings for ending in ("", "s", "es"))
