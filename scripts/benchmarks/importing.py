"""Importing 5 GB of HDF5, beside copying the file.

Medians of three turns.
"""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import h5py
import numpy as np

from benchmarks.harness import STEPS, require_free, seconds, states
from benchmarks.report import Report, duration

MILLIONS = 30
NAMES = {"obs": "observations", "next_obs": "next_observations", "truncations": "timeouts"}


def _peak_anonymous_bytes(command: list[object]) -> int:
    peak = 0
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
            peak = max([peak, *(int(line.split()[1]) << 10 for line in lines if line.startswith("RssAnon"))])
            time.sleep(0.02)
    if process.returncode:
        raise SystemExit("the import failed")
    return peak


def run(directory: Path, report: Report) -> None:
    require_free(directory, 12)
    steps = states(STEPS)
    with h5py.File(source := directory / "data.hdf5", "w") as file:
        for name, array in steps.items():
            dataset = file.create_dataset(
                NAMES.get(name, name), (MILLIONS * STEPS, *array.shape[1:]), array.dtype
            )
            for million in range(MILLIONS):
                dataset[million * STEPS : (million + 1) * STEPS] = array

    peaks, target = [], directory / "target"
    calls = {
        "cp and sync": lambda: (
            subprocess.run(["cp", "--reflink=never", source, target], check=True),
            os.sync(),
        ),
        "mmreplay import": lambda: peaks.append(
            _peak_anonymous_bytes([sys.executable, "-m", "mmreplay", "import", source, target])
        ),
    }
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(3):
        for name, call in calls.items():
            os.sync()
            times[name].append(seconds(call))
            shutil.rmtree(target) if target.is_dir() else target.unlink()
    copy_s, import_s = (float(np.median(values)) for values in times.values())
    judged = report.at_least(copy_s / import_s, 0.5), report.at_most(max(peaks) / 1e6, 300, " MB")
    report.table(
        ["HDF5 file", "`mmreplay import`", "`cp` and `sync`", "speed against that", "peak anonymous memory"],
        [[f"{source.stat().st_size / 1e9:.1f} GB", duration(import_s), duration(copy_s), *judged]],
    )
