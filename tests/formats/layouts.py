"""Random episodes, and the ways in which people lay them out and save them."""

import pickle

import numpy as np
import pytest

import mmreplay as mr
from mmreplay.errors import FormatError
from mmreplay.formats import import_data
from tests.helpers import extra

NAMES = ("obs", "actions", "rewards", "next_obs", "done")


def random_episodes(rng, lengths, obs_size=3, action_size=2, is_discrete=False):
    """Each step has a reward of its own, by which it is known."""
    found, first = [], 1
    for length in lengths:
        shape = (length + 1, obs_size)
        obs = rng.integers(1, 5, shape) if is_discrete else rng.integers(1, 1 << 20, shape) / 1024
        found.append(
            {
                "obs": obs[:-1].astype(np.float32),
                "actions": (rng.integers(1, 99, (length, action_size)) / 8).astype(np.float32),
                "rewards": first + np.arange(length) + 0.5,
                "next_obs": obs[1:].astype(np.float32),
                "done": np.arange(length) == length - 1,
            }
        )
        first += length
    return found


def joined(episodes, how=np.concatenate):
    return {name: how([episode[name] for episode in episodes]) for name in episodes[0]}


def taken(arrays, rows):
    return {name: array[rows] for name, array in arrays.items()}


def in_turns(streams, run=1):
    """Each gives `run` rows, and then the next."""
    turns = np.concatenate([np.arange(len(stream["done"])) // run for stream in streams])
    return taken(joined(streams), np.argsort(turns, kind="stable"))


def padded(episode, length):
    count = len(episode["done"])
    rows = taken(episode, np.minimum(np.arange(length), count - 1))
    return rows | {"rewards": rows["rewards"] * (np.arange(length) < count)}


def wide(arrays):
    """A column for each number, in the alphabet's order."""
    columns = {}
    for name, array in arrays.items():
        columns |= {f"{name}_{i}": own for i, own in enumerate(array.T)} if array.ndim == 2 else {name: array}
    return extra("pandas").DataFrame(dict(sorted(columns.items())))


def cells(arrays):
    return extra("pandas").DataFrame({name: array.tolist() for name, array in arrays.items()})


def _dump(file, value):
    file.write_bytes(pickle.dumps(value))


def _hdf5(file, arrays):
    with extra("h5py").File(file, "w") as opened:
        opened.update(arrays)


def _tensors(file, arrays, **options):
    torch = extra("torch")
    torch.save({name: torch.tensor(array) for name, array in arrays.items()}, file, **options)


def _records(arrays):
    dtype = [(name, array.dtype, array.shape[1:]) for name, array in arrays.items()]
    return np.array(list(zip(*arrays.values(), strict=True)), dtype)


SAVERS = {
    "a.npz": lambda file, arrays: np.savez_compressed(file, **arrays),
    "fortran.npz": lambda file, arrays: np.savez(
        file, **{k: np.asfortranarray(v) for k, v in arrays.items()}
    ),
    "records.npz": lambda file, arrays: np.savez(file, steps=_records(arrays)),
    "a.h5": _hdf5,
    "a.pt": _tensors,
    "old.pt": lambda file, arrays: _tensors(file, arrays, _use_new_zipfile_serialization=False),
    "dicts.pkl": lambda file, arrays: _dump(file, [taken(arrays, row) for row in range(len(arrays["obs"]))]),
    "tuples.pkl": lambda file, arrays: _dump(file, list(zip(*arrays.values(), strict=True))),
    "wide.parquet": lambda file, arrays: wide(arrays).to_parquet(file, row_group_size=7),
    "cells.parquet": lambda file, arrays: cells(arrays).to_parquet(file),
    "wide.csv": lambda file, arrays: wide(arrays).to_csv(file),
    "cells.tsv": lambda file, arrays: cells(arrays).to_csv(file, sep="\t", index=False),
    "cells.jsonl.gz": lambda file, arrays: cells(arrays).to_json(file, orient="records", lines=True),
    "wide.pkl": lambda file, arrays: wide(arrays).to_pickle(file),
    "cells.pkl": lambda file, arrays: cells(arrays).to_pickle(file),
    "cells.arrow": lambda file, arrays: cells(arrays).to_feather(file, chunksize=5),
}


def saved(folder, arrays, name="a.npz"):
    (folder := folder / str(len(list(folder.iterdir())))).mkdir()
    if name.startswith(("wide", "cells")):
        extra("pyarrow"), extra("duckdb")
    SAVERS[name](folder / name, arrays)
    return folder / name


def assert_episodes(source, episodes, /, tails=(), lacks=(), **options):
    """The task has just these whole episodes, in any order, and the steps of the tails in none."""
    path = source.with_name(f"{len(list(source.parent.iterdir()))}.buffer")
    done = import_data(source, path, **options)
    with mr.open(path, "r") as buffer:
        task = buffer[done.task]
        stored, wanted = task.read(), joined([*episodes, *tails])
        order, wanted = np.argsort(stored["rewards"]), taken(wanted, np.argsort(wanted["rewards"]))
        for name in {*NAMES[:4]} - {*lacks}:
            np.testing.assert_allclose(stored[name][order], wanted[name], rtol=1e-7, err_msg=name)
        whole = task.read(view=mr.Episode()) if episodes else {"rewards": [], "mask": []}
        found = sorted(row[mask].tolist() for row, mask in zip(whole["rewards"], whole["mask"], strict=True))
        assert found == sorted(episode["rewards"].tolist() for episode in episodes)
        if len(task) > len(episodes) + len(tails):
            assert (np.diff(task.read(view=mr.Sequence(2))["rewards"]) == 1).all()
    assert (done.steps, done.episodes) == (len(order), len(episodes))
    return done


def refused(source, message, **options):
    with pytest.raises(FormatError, match=f"(?s){message}"):
        import_data(source, source.with_name("refused"), **options)
    assert not source.with_name("refused").exists()
