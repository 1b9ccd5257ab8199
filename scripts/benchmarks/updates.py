"""`update`, and what mutable fields cost the other calls, on a million steps that fit in memory.

To compare with another release, build its kernel in place and name its directory in `MMREPLAY_BASELINE`.
Each release runs in a process of its own, and they take turns.
"""

import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

import mmreplay as mr
from benchmarks.harness import STEPS, fields_of, race, require_free, states
from benchmarks.report import Report, duration

NARROW = "`update` of 256 floats"
TURNS = 3
WIDE = 4096


def run(directory: Path, report: Report, steps: int = STEPS) -> None:
    require_free(directory, 1)
    releases = [Path(mr.__file__).parents[1]]
    if "MMREPLAY_BASELINE" in os.environ:
        releases.append(Path(os.environ["MMREPLAY_BASELINE"]).resolve())
    turns = [[in_a_process(release, directory, steps) for release in releases] for _ in range(TURNS)]
    rows = []
    for work in turns[0][0]:
        times = [statistics.median(each[work] for each in own) for own in zip(*turns, strict=True)]
        rows.append([work, *map(duration, times)])
        if len(times) > 1:
            ratio = times[0] / times[1]
            rows[-1].append(report.at_most(ratio, 2) if work == NARROW else f"{ratio:.2f}×")
    report.table(["work", "time", "baseline", "ratio"][: len(rows[0])], rows)


def in_a_process(release: Path, directory: Path, steps: int) -> dict[str, float]:
    scripts = Path(__file__).parents[1]
    command = [sys.executable, "-m", "benchmarks.updates", release, directory.resolve(), str(steps)]
    environment = os.environ | {"PYTHONPATH": str(release)}
    return json.loads(subprocess.check_output(command, cwd=scripts, env=environment))


def updater(task: mr.Task, **values: np.ndarray) -> Callable[[], object]:
    """Each call has other ids, so that its rows are not in the processor's cache."""
    batches = itertools.cycle(np.random.default_rng(0).integers(len(task), size=(4096, 256)))
    return lambda: task.update(next(batches), values)


def measure(directory: Path, count: int) -> dict[str, float]:
    steps = states(count) | {"value": np.zeros(count, np.float32)}
    steps["next_obs"] = np.roll(steps["obs"], -1, axis=0)
    scalar, wide = (mr.Field(shape, "float32", default=0, mutable=True) for shape in ((), WIDE))
    ones, view = np.ones(256, np.float32), mr.NStep(3, gamma=0.99)
    with mr.open(directory / "updates.zarr", seed=0, sync_every=None) as buffer:
        fields = fields_of(steps) | {"value": scalar}
        one, growing = (buffer.task(name, capacity=count, fields=fields) for name in "ab")
        two = buffer.task("c", capacity=count, fields=fields | {"rewards": scalar})
        recurrent = buffer.task("d", fields={"x": scalar, "state": wide})
        one.extend(steps)
        two.extend(steps)
        recurrent.extend(x=np.zeros(max(count // 200, 256), np.float32))
        buffer.flush()
        step = {name: array[0] for name, array in steps.items()} | {"next_obs": steps["obs"][0]}
        calls = {
            NARROW: updater(one, value=ones),
            "the same, of one of two mutable fields": updater(two, value=ones),
            "the same, of both": updater(two, value=ones, rewards=ones),
            "`update` of 256 rows of 16 kB": updater(recurrent, x=ones, state=np.ones((256, WIDE), "f4")),
            "`add` with a mutable field": lambda: growing.add(step),
            "`sample(256)` with a mutable field": lambda: one.sample(256),
            "the same with `NStep(3)`": lambda: one.sample(256, view=view),
            "the same with mutable rewards too": lambda: two.sample(256, view=view),
        }
        return race(calls, rounds=31 if count >= STEPS else 3)


if __name__ == "__main__":
    if Path(mr.__file__).parents[1] != Path(sys.argv[1]):
        raise SystemExit(f"{sys.argv[1]} has no package mmreplay")
    with tempfile.TemporaryDirectory(dir=sys.argv[2]) as folder:
        print(json.dumps(measure(Path(folder), int(sys.argv[3]))))
