"""What each view must give, worked out from the list-based model."""

import numpy as np
import pytest
from hypothesis import strategies as st

import mmreplay as mr
from mmreplay._util.trees import flatten, nest
from tests.helpers import assert_same
from tests.model import is_terminal


@st.composite
def sequences(draw):
    length = draw(st.integers(1, 6))
    overhangs = st.integers(0, length - 1)
    pad = draw(st.booleans() | st.tuples(overhangs, overhangs))
    cross = isinstance(pad, bool) and draw(st.booleans())
    stride = draw(st.sampled_from([1, 1, 2, 3]))
    return mr.Sequence(length, pad=pad, stride=stride, cross_episodes=cross, mask=draw(st.booleans()))


views = st.one_of(
    st.builds(mr.NStep, st.integers(1, 5), st.sampled_from([0, 0.5, 1])),
    st.builds(mr.History, st.integers(1, 5)),
    st.builds(mr.Episode, st.none() | st.integers(1, 6)),
    sequences(),
    sequences(),
)


def shares_priorities(view):
    """Whether several of its windows begin with one step, so that `Prioritized` refuses it."""
    return isinstance(view, mr.Sequence) and isinstance(view.pad, tuple) and view.pad[0] >= view.stride


def stacked(steps, fields):
    """None stands for a step of zeros."""
    flat = [step and flatten(step) for step in steps]
    return nest(
        (path, np.array([s[path] if s else np.zeros(f.shape) for s in flat], f.dtype).reshape(-1, *f.shape))
        for path, f in flatten(fields).items()
    )


def rows_of(model, fields, ids):
    ids = np.array(ids, np.int64)
    rows = flatten(stacked([model.steps[id] if id >= 0 else None for id in ids.ravel()], fields))
    return {
        **nest((path, array.reshape(ids.shape + array.shape[1:])) for path, array in rows.items()),
        "ids": ids,
    }


def padded(windows, length):
    return np.array([(ids + [-1] * length)[:length] for ids in windows], np.int64).reshape(-1, length)


def by_agent(model, view, windows, agents):
    """What `NStep` takes from each agent's own last step."""
    found = {"terminals": {}, "truncations": {}, "agent_discounts": {}}
    for agent in agents:
        rows = []
        for ids in windows:
            flags = [[model.steps[id][name][agent] for name in ("terminals", "truncations")] for id in ids]
            k = next((k for k, own in enumerate(flags) if any(own)), len(ids) - 1)
            rows.append([*flags[k], 0 if flags[k][0] else view.gamma ** (k + 1)])
        for name, column in zip(found, np.array(rows, np.float32).reshape(-1, 3).T, strict=True):
            found[name][agent] = column if name == "agent_discounts" else column != 0
    return found


def every_window(model, view, rows):
    """The batch that holds each window once, in any order."""
    if isinstance(view, mr.NStep):
        windows = model.n_step_windows(view.n)
        first, last = rows([ids[0] for ids in windows]), rows([ids[-1] for ids in windows])
        sums = [
            sum(view.gamma**k * model.steps[id]["rewards"] for k, id in enumerate(ids)) for ids in windows
        ]
        discounts = [0 if is_terminal(model.steps[ids[-1]]) else view.gamma ** len(ids) for ids in windows]
        return {
            **first,
            **{name: last[name] for name in ("next_obs", "terminals", "truncations")},
            "rewards": np.array(sums, np.float32),
            "discounts": np.array(discounts, np.float32),
            **(
                by_agent(model, view, windows, last["terminals"])
                if isinstance(last["terminals"], dict)
                else {}
            ),
        }
    if isinstance(view, mr.History):
        ids = range(model.start, model.stop)
        histories = model.histories(view.k)
        earlier = padded([histories[id] for id in ids], view.k)
        return {**rows(ids), "history": {**rows(earlier), "mask": earlier >= 0}}
    if isinstance(view, mr.Episode):
        episodes = model.whole_episodes()
        ids = padded(episodes, view.max_length or max(map(len, episodes), default=1))
        return {**rows(ids), "mask": ids >= 0, "lengths": (ids >= 0).sum(axis=1)}
    windows = model.sequences(view.length, view.pad, view.stride, view.cross_episodes)
    ids, shown = (padded([window[i] for window in windows], view.length) for i in (0, 1))
    firsts = [id for id, position in model.positions().items() if position == 0]
    return {
        **rows(shown),
        "ids": ids,
        **({"mask": ids >= 0} if view.mask or view.pad is True else {}),
        **({"is_first": np.isin(ids, firsts)} if view.cross_episodes else {}),
    }


def keys(batch):
    """A name for each row's window."""
    rows = (batch["ids"] + 1)[:, None] if batch["ids"].ndim == 1 else batch["ids"] + 1
    lengths = ((rows > 0) * np.arange(1, rows.shape[1] + 1)).max(axis=1, initial=0)
    return [tuple(row[:length]) for row, length in zip(rows.tolist(), lengths.tolist(), strict=True)]


def assert_rows_among(batch, everything):
    index = {key: row for row, key in enumerate(keys(everything))}
    rows = [index[key] for key in keys(batch)]
    expected = {path: array[rows] for path, array in flatten(everything).items()}
    if "lengths" in batch and batch["ids"].shape != expected["ids",].shape:
        longest = expected["lengths",].max()
        expected = {
            path: array if path == ("lengths",) else array[:, :longest] for path, array in expected.items()
        }
    assert_same(
        {name: batch[name] for name in batch if name not in ("weights", "task_ids")}, nest(expected.items())
    )


def check_view(task, model, view, rows):
    everything = every_window(model, view, rows)
    count = len(everything["ids"])
    found = task.read(view=view)
    assert sorted(keys(found)) == sorted(keys(everything))
    if count == 0:
        for pick in (None, mr.Shuffled(), mr.Recent(5)):
            with pytest.raises(mr.errors.EmptyError):
                task.sample(4, view=view, pick=pick)
        return everything
    assert_rows_among(found, everything)
    assert_rows_among(task.sample(20, view=view), everything)
    one_pass = task.sample(count, view=view, pick=mr.Shuffled())
    assert sorted(keys(one_pass)) == sorted(keys(everything))
    assert_rows_among(one_pass, everything)
    return everything
