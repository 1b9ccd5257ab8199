"""Random episodes, written in a random layout as someone's own code might."""

import json
import pickle
from dataclasses import dataclass

import numpy as np

from tests.formats.layouts import cells, in_turns, joined, taken, wide
from tests.helpers import extra

SPELLINGS = [
    {"obs": "obs", "actions": "actions", "rewards": "rewards", "next_obs": "next_obs"},
    {"obs": "state", "actions": "action", "rewards": "reward", "next_obs": "next_state"},
    {"obs": "observations", "actions": "acts", "rewards": "rews", "next_obs": "next_observations"},
    {"obs": "state_before", "actions": "action_taken", "rewards": "step_reward", "next_obs": "state_after"},
]
ROW_MARKS = ["done", "not_done", "two flags", "inverted", "numbers", "counter", "first", "done and numbers"]
LISTED_MARKS = ["starts", "ends", "lengths"]
GROUPINGS = ["files", "groups", "names", "list", "list of steps", "dict of lists", "rows", "json", "two axes"]
ARRAY_FILES = ["npz", "h5", "pkl", "folder"]
ROW_FILES = ["tuples", "dicts", "csv", "jsonl", "parquet"]


@dataclass
class Case:
    source: object
    episodes: list  # Each has `done` at its last step, unless it is unfinished.
    about: dict


def smooth_episodes(rng, lengths):
    """The first element of an action numbers the step. Each episode begins far from the one before."""
    found, first, width = [], 1, rng.integers(2, 7)
    for length in lengths:
        obs = np.round(rng.normal(0, 9, width) + rng.normal(0, 0.05, (length + 1, width)).cumsum(0), 4)
        actions = np.stack([first + np.arange(length) + 0.5, np.round(rng.random(length), 3)], 1)
        steps = {"obs": obs[:-1], "actions": actions, "rewards": rng.integers(-8, 9, length) / 4}
        found.append(steps | {"next_obs": obs[1:], "done": np.arange(length) == length - 1})
        first += length
    return found


def write_case(folder, rng):
    about = {"next_obs": rng.choice(["own", "none", "longer"])}
    about["grouping"] = rng.choice(GROUPINGS) if rng.random() < 0.4 else None
    count, longest = rng.integers(3, 9), rng.choice([9, 30, 120])
    lengths = rng.integers(4, longest, 1 if about["grouping"] == "two axes" or rng.random() < 0.2 else count)
    episodes = smooth_episodes(rng, np.resize(lengths, count))
    write = _write_grouped if about["grouping"] else _write_flat
    source = write(folder, rng, episodes, SPELLINGS[rng.integers(len(SPELLINGS))], about)
    return Case(source, episodes, about)


def _renamed(arrays, names, about):
    kept = {name: array for name, array in arrays.items() if name != "next_obs" or about["next_obs"] == "own"}
    return {names.get(name, name): array for name, array in kept.items()}


def _with_last(episode):
    return np.vstack([episode["obs"], episode["next_obs"][-1:]])


def _save_arrays(folder, kind, arrays):
    if kind == "npz":
        np.savez(folder / "a.npz", **arrays)
    elif kind == "h5":
        with extra("h5py").File(folder / "a.h5", "w") as file:
            file.update(arrays)
    elif kind == "folder":
        (folder / "a.folder").mkdir()
        for name, array in arrays.items():
            np.save(folder / "a.folder" / name, array)
    else:
        (folder / f"a.{kind}").write_bytes(pickle.dumps(arrays))
    return folder / f"a.{kind}"


def _steps(arrays):
    return [dict(zip(arrays, row, strict=True)) for row in zip(*arrays.values(), strict=True)]


def _as_json(value):
    return json.dumps(value, default=lambda array: array.tolist())


def _marks(kind, episode, number):
    done, count = episode["done"], len(episode["done"])
    return {
        "done": {"done": done},
        "not_done": {"not_done": 1.0 - done},
        "inverted": {"dones": ~done},
        "two flags": {"terminated": done & (number % 2 == 0), "truncated": done & (number % 2 == 1)},
        "numbers": {"episode": np.full(count, 7 + number)},
        "done and numbers": {"done": done, "episode_id": np.full(count, number)},
        "counter": {"step": np.arange(count)},
        "first": {"episode_starts": np.arange(count) == 0},
    }.get(kind, {})


def _write_flat(folder, rng, episodes, names, about):
    about["file"] = file = rng.choice(ARRAY_FILES + ROW_FILES)
    has_arrays = file in ARRAY_FILES
    about["marks"] = marks = rng.choice(ROW_MARKS + LISTED_MARKS * has_arrays) if file != "tuples" else "done"
    orders = ["plain"]
    if about["next_obs"] == "longer" and not has_arrays:
        about["next_obs"] = "own"
    if marks in ROW_MARKS[:4] and about["next_obs"] != "longer":
        orders += ["unfinished", "turns", *["room", "ring"] * has_arrays]
    about["order"] = order = rng.choice(orders)
    if marks == "first" or order == "unfinished":  # Nothing ends the last episode then.
        episodes[-1] = taken(episodes[-1], slice(-1))
    each = [
        {name: array for name, array in episode.items() if name != "done"} | _marks(marks, episode, number)
        for number, episode in enumerate(episodes)
    ]
    arrays, numbers = joined(each), {}
    total, lengths = len(arrays["obs"]), np.array([len(episode["obs"]) for episode in episodes])
    if order == "turns":
        streams = [joined(each[env::2]) for env in range(2)]
        rounds = min(len(stream["obs"]) for stream in streams)
        turns = in_turns([taken(stream, slice(rounds)) | {"done": np.zeros(rounds)} for stream in streams])
        rows = np.searchsorted(arrays["actions"][:, 0], turns["actions"][:, 0])
        arrays = taken(arrays, rows)
        kept = [taken(e, np.isin(e["actions"][:, 0], arrays["actions"][:, 0])) for e in episodes]
        episodes[:] = [episode for episode in kept if len(episode["obs"])]
    elif order == "room":
        arrays = {name: np.concatenate([a, np.zeros_like(a)]) for name, a in arrays.items()}
        numbers = [{}, {"ptr": total}, {"n_written": total}, {"size": total}][rng.integers(4)]
    elif order == "ring":
        numbers = {"position": int(rng.integers(1, total))}
        arrays = taken(arrays, np.roll(np.arange(total), numbers["position"]))
    if about["next_obs"] == "longer":
        arrays["obs"] = np.concatenate([_with_last(episode) for episode in episodes])
    listed = {"starts": lengths.cumsum() - lengths, "ends": lengths.cumsum(), "lengths": lengths}
    arrays = _renamed(arrays, names, about) | ({f"episode_{marks}": listed[marks]} if marks in listed else {})
    if has_arrays:
        return _save_arrays(folder, file, arrays | numbers)
    if file in ("tuples", "dicts"):
        steps = _steps(arrays)
        return _save_arrays(
            folder, "pkl", steps if file == "dicts" else [(*step.values(),) for step in steps]
        )
    table = wide(arrays) if rng.random() < 0.5 and names is not SPELLINGS[3] else cells(arrays)
    path = folder / f"a.{file}"
    if file == "jsonl":
        table.to_json(path, orient="records", lines=True)
    else:
        getattr(table, f"to_{file}")(path, index=False)
    return path


def _write_grouped(folder, rng, episodes, names, about):
    grouping, each = about["grouping"], []
    about["flags"] = rng.random() < 0.5
    if about["next_obs"] == "longer" and grouping in ("list of steps", "json"):
        about["next_obs"] = "none"
    for episode in episodes:
        arrays = {name: array for name, array in episode.items() if name != "done" or about["flags"]}
        arrays |= {"obs": _with_last(episode)} if about["next_obs"] == "longer" else {}
        each.append(_renamed(arrays, names, about))
    if grouping == "files":
        (folder / "runs").mkdir()
        for number, arrays in enumerate(each):
            np.savez(folder / "runs" / f"{number}.npz", **arrays)
        return folder / "runs"
    if grouping in ("groups", "names"):
        pattern = "runs/trial_{1}/{0}" if grouping == "groups" else "{0}_{1}"
        named = {pattern.format(name, n): a for n, arrays in enumerate(each) for name, a in arrays.items()}
        return _save_arrays(folder, "h5", named)
    if grouping == "rows":
        rows = [{name: array.tolist() for name, array in arrays.items()} for arrays in each]
        extra("pandas").DataFrame(rows).to_parquet(folder / "a.parquet")
        return folder / "a.parquet"
    if grouping == "json":
        runs = [{"seed": number, "steps": _steps(arrays)} for number, arrays in enumerate(each)]
        (folder / "a.json").write_text(_as_json({"env": "maze", "episodes": runs}))
        return folder / "a.json"
    if grouping == "two axes":
        return _save_arrays(folder, "npz", joined(each, np.stack))
    if grouping == "dict of lists":
        return _save_arrays(folder, "pkl", {name: [arrays[name] for arrays in each] for name in each[0]})
    return _save_arrays(folder, "pkl", each if grouping == "list" else list(map(_steps, each)))
