"""The memory that importing takes in each container that is streamed, and batches from a backup at a URL.

The peak counts the interpreter, its libraries and mapped pages of the new task. Below it, a backup that is
open at a URL, with every chunk in the cache; medians of seven turns.
"""

import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import torch
import zarr
from pyarrow import csv, parquet

import mmreplay as mr
from benchmarks.harness import require_free, seconds
from benchmarks.report import Report, duration

USUAL_STEPS = 200_000
EPISODE_STEPS = 1000
_IMPORT = """
import sys
from mmreplay.formats import import_data
assert import_data(*sys.argv[1:3]).episodes == int(sys.argv[3])
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def _steps(count: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    obs = rng.random((count // EPISODE_STEPS, EPISODE_STEPS + 1, 17), np.float32)
    return {
        "obs": obs[:, :-1].reshape(count, -1),
        "next_obs": obs[:, 1:].reshape(count, -1),
        "actions": rng.random((count, 6), np.float32),
        "rewards": rng.random(count, np.float32),
        "dones": np.arange(count) % EPISODE_STEPS == EPISODE_STEPS - 1,
    }


def _table(steps: dict[str, np.ndarray]) -> pa.Table:
    lists = pa.FixedSizeListArray.from_arrays
    return pa.table({k: lists(v.ravel(), v.shape[1]) if v.ndim > 1 else v for k, v in steps.items()})


def _hdf5(file: Path, steps: dict[str, np.ndarray]) -> None:
    with h5py.File(file, "w") as opened:
        opened.update(steps)


def _in_turns(file: Path, steps: dict[str, np.ndarray]) -> None:
    _hdf5(file, {k: v.reshape(8, -1, *v.shape[1:]).swapaxes(0, 1).reshape(v.shape) for k, v in steps.items()})


def _zarr(file: Path, steps: dict[str, np.ndarray]) -> None:
    for name, array in steps.items():
        zarr.open_group(file).create_array(name, data=array, chunks=(1 << 15, *array.shape[1:]))


def _arrow(file: Path, steps: dict[str, np.ndarray]) -> None:
    with pa.ipc.new_stream(file, (table := _table(steps)).schema) as writer:
        writer.write_table(table, 1000)


def _csv(file: Path, steps: dict[str, np.ndarray]) -> None:
    wide = {f"{k}_{i}": own for k, v in steps.items() if v.ndim > 1 for i, own in enumerate(v.T)}
    csv.write_csv(pa.table(wide | {k: v for k, v in steps.items() if v.ndim == 1}), file)


def _json_lines(file: Path, steps: dict[str, np.ndarray]) -> None:
    with open(file, "w") as opened:
        for batch in _table(steps).to_batches(20_000):
            opened.write(batch.to_pandas().to_json(orient="records", lines=True, double_precision=7))


WRITERS = {
    "HDF5": ("a.h5", _hdf5),
    "HDF5, 8 environments in turns": ("a.h5", _in_turns),
    "npz": ("a.npz", lambda file, steps: np.savez(file, **steps)),
    "npz, Fortran order": (
        "a.npz",
        lambda file, s: np.savez(file, **{k: np.asfortranarray(s[k]) for k in s}),
    ),
    "Zarr": ("a.zarr", _zarr),
    "`torch.save`": ("a.pt", lambda file, s: torch.save({k: torch.from_numpy(s[k]) for k in s}, file)),
    "Parquet": ("a.parquet", lambda file, steps: parquet.write_table(_table(steps), file)),
    "Arrow stream": ("a.arrow", _arrow),
    "CSV": ("a.csv", _csv),
    "JSON Lines": ("a.jsonl", _json_lines),
}


def _imported(directory: Path, name: str, steps: dict[str, np.ndarray]) -> tuple[float, float]:
    """(seconds, peak resident MB)."""
    (folder := directory / "import").mkdir()
    WRITERS[name][1](file := folder / WRITERS[name][0], steps)
    command, output = [sys.executable, "-c", _IMPORT, file, folder / "b", str(steps["dones"].sum())], []
    elapsed_s = seconds(lambda: output.append(subprocess.check_output(command)))
    shutil.rmtree(folder)
    return elapsed_s, int(output[0]) / 1000


def run(directory: Path, report: Report) -> None:
    require_free(directory, 4)
    usual, large, rows = _steps(USUAL_STEPS), _steps(10 * USUAL_STEPS), []
    for name in WRITERS:
        (_, small_mb), (large_s, large_mb) = (_imported(directory, name, steps) for steps in (usual, large))
        rows.append([name, f"{small_mb:.0f} MB", f"{large_mb:.0f} MB", duration(large_s)])
    report.table(["source", "peak resident, 200,000 steps", "2 million steps", "time for those"], rows)

    with mr.open(directory / "buffer") as buffer:
        (near := buffer.task("a")).extend(large)
        buffer.backup(directory / "backup")
        with mr.open(f"file://{directory}/backup", "r", cache_dir=directory / "cache") as published:
            tasks = (published["a"], near)
            times = [
                [seconds(lambda t=t: [t.sample(256) for _ in range(2000)]) for t in tasks] for _ in range(9)
            ]
    far_s, near_s = np.median(times[2:], axis=0) / 2000
    report.table(
        ["warm `sample(256)` from a backup's cache", "from the buffer", "ratio"],
        [[duration(far_s), duration(near_s), report.at_most(far_s / near_s, 1.1)]],
    )
