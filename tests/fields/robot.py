"""Steps with a field of each kind that is not numbers of a fixed shape. All follow from the step's number."""

import numpy as np

import mmreplay as mr
from mmreplay._util.trees import flatten
from tests.helpers import extra

SHAPE = (16, 24, 3)


def fields():
    extra("simplejpeg"), extra("imagecodecs")
    obs = {
        "camera": mr.Field(SHAPE, "uint8", codec="jpeg", dedupe=True),
        "points": mr.Field((None, 2), "float32"),
    }
    return {
        "x": mr.Field((), "int64"),
        "obs": obs,
        "next_obs": obs,
        "depth": mr.Field((8, 6), "uint16", codec="png"),
        "instruction": mr.Field((), str),
        "tokens": mr.Field((None,), "int32"),
        "rewards": mr.Field((), "float32"),
        "terminals": mr.Field((), "bool"),
    }


def camera(x):
    """A flat grey, which JPEG keeps exactly."""
    return np.full(SHAPE, x % 200 + 1, np.uint8)


def points(x):
    return np.full((x % 3, 2), x / 2, np.float32)


def step(x):
    """Episodes have 7."""
    return {
        "x": x,
        "obs": {"camera": camera(x), "points": points(x)},
        "next_obs": {"camera": camera(x + 1), "points": points(x + 1)},
        "depth": np.arange(48, dtype=np.uint16).reshape(8, 6) * 1000 + x,
        "instruction": f"füge Teil {x // 7} ein 🙂" * (x // 7 % 3),
        "tokens": np.arange(x, x + x % 11),
        "rewards": 1.0,
        "terminals": x % 7 == 6,
    }


def stacked(steps):
    """As lists."""
    first = steps[0]
    return (
        {key: stacked([each[key] for each in steps]) for key in first} if isinstance(first, dict) else steps
    )


def steps(first, last):
    return stacked([step(x) for x in range(first, last)])


def assert_right(batch, later=None):
    """`later` is the number of the step that `next_obs` is from, if that is another."""
    found, numbers = (
        {path: np.asarray(value) for path, value in flatten(batch).items()},
        np.asarray(batch["x"]),
    )
    is_real = found.get(("mask",), np.ones(numbers.shape, bool))
    for at in np.ndindex(numbers.shape):
        wanted = step(int(numbers[at]))
        wanted["next_obs"] = step(int((numbers if later is None else later)[at]))["next_obs"]
        for path, value in flatten(wanted).items():
            if (*path, "values") in found:
                length, row = found[*path, "lengths"][at], found[*path, "values"][at]
                assert length == len(value) * is_real[at] and not row[length:].any()
                assert (row[:length] == value[:length]).all()
            elif path[0] not in ("rewards", "terminals"):
                assert np.all(
                    found[path][at]
                    == (value if is_real[at] else type(value)() if isinstance(value, str) else 0)
                ), path
    for path in (path[:-1] for path in found if path[-1] == "values"):
        assert found[*path, "values"].shape[found[*path, "lengths"].ndim] == found[*path, "lengths"].max(
            initial=0
        )
    assert found["instruction",].dtype.kind == "T" and found["tokens", "values"].dtype == np.int32


VIEWS = [
    None,
    mr.NStep(3, 1),
    mr.History(3),
    mr.Sequence(9, pad=True),
    mr.Sequence(3, pad=(1, 1)),
    mr.Episode(),
    mr.Future(0.5),
]


def assert_view_is_right(batch, view):
    later = np.asarray(batch["x"]) + np.asarray(batch["rewards"]).astype(int) - 1
    assert_right(batch, later if isinstance(view, mr.NStep) else None)
    for group in view.groups if view else ():
        assert_right(batch[group])
