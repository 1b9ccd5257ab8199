"""`update`, and what mutable fields cost the other calls, on a million steps that fit in memory.

`releases.py` has the method.
"""

import itertools
from collections.abc import Callable
from pathlib import Path

import numpy as np

import mmreplay as mr
from benchmarks.harness import STEPS, fields_of, require_free, states
from benchmarks.releases import compare
from benchmarks.report import Report

NARROW = "`update` of 256 floats"
WIDE = 4096


def run(directory: Path, report: Report, steps: int = STEPS) -> None:
    require_free(directory, 3)
    compare("updates", directory, report, steps, {NARROW: 2})


def updater(task: mr.Task, **values: np.ndarray) -> Callable[[], object]:
    """Each call has other ids, so that its rows are not in the processor's cache."""
    batches = itertools.cycle(np.random.default_rng(0).integers(len(task), size=(4096, 256)))
    return lambda: task.update(next(batches), values)


def calls(buffer: mr.Buffer, count: int) -> dict[str, Callable[[], object]]:
    steps = states(count) | {"value": np.zeros(count, np.float32)}
    scalar, wide = (mr.Field(shape, "float32", default=0, mutable=True) for shape in ((), WIDE))
    ones, view = np.ones(256, np.float32), mr.NStep(3, gamma=0.99)
    fields = fields_of(steps) | {"value": scalar}
    one, growing = (buffer.task(name, capacity=count, fields=fields) for name in "ab")
    two = buffer.task("c", capacity=count, fields=fields | {"rewards": scalar})
    recurrent = buffer.task("d", fields={"x": scalar, "state": wide})
    one.extend(steps)
    two.extend(steps)
    recurrent.extend(x=np.zeros(max(count // 200, 256), np.float32))
    step = {name: array[0] for name, array in steps.items()} | {"next_obs": steps["obs"][0]}
    return {
        NARROW: updater(one, value=ones),
        "the same, of one of two mutable fields": updater(two, value=ones),
        "the same, of both": updater(two, value=ones, rewards=ones),
        "`update` of 256 rows of 16 kB": updater(recurrent, x=ones, state=np.ones((256, WIDE), "f4")),
        "`add` with a mutable field": lambda: growing.add(step),
        "`sample(256)` with a mutable field": lambda: one.sample(256),
        "the same with `NStep(3)`": lambda: one.sample(256, view=view),
        "the same with mutable rewards too": lambda: two.sample(256, view=view),
    }
