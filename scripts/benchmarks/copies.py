"""A snapshot of 10 GB beside a plain copy, and a second backup beside the first.

Steps this narrow are the hard case, since 8 of their 190 bytes are mutable and must be copied. The snapshot
and the copy are medians of three turns, and each backup is one run.
"""

import os
import shutil
import statistics
import subprocess
from pathlib import Path

import mmreplay as mr
from benchmarks.harness import STEPS, disk_bytes, require_free, seconds, states
from benchmarks.report import Report, duration

MILLIONS = 54  # Of steps with priorities, 190 bytes each: the narrower they are, the more there is to copy.


def run(directory: Path, report: Report) -> None:
    require_free(directory, 25)
    steps = states(STEPS)
    with mr.open(path := directory / "replay.zarr") as buffer:
        task = buffer.task("a")
        task.prioritize()

        def extend(count: int) -> None:
            for name in ("obs", "next_obs", "actions", "rewards"):
                steps[name] += 1  # Or a backup would find its pieces alike.
            task.extend({name: array[:count] for name, array in steps.items()})

        for _ in range(MILLIONS):
            extend(STEPS)
        buffer.flush()
        size = disk_bytes(path)

        def copy() -> None:
            subprocess.run(["cp", "-r", "--reflink=never", path, directory / "copy"], check=True)

        runs = []
        for _ in range(3):
            shutil.rmtree(directory / "snapshot", ignore_errors=True)
            os.sync()
            runs.append((seconds(lambda: buffer.snapshot(directory / "snapshot")), seconds(copy)))
            shutil.rmtree(directory / "copy")
        snapshot_s, copy_s = map(statistics.median, zip(*runs, strict=True))
        more_disk = 100 * (disk_bytes(directory) / size - 1)

        done = []
        first_s = seconds(lambda: done.append(buffer.backup(directory / "backup")))
        extend(MILLIONS * STEPS // 100)
        second_s = seconds(lambda: done.append(buffer.backup(directory / "backup")))
    sent = 100 * done[1].sent_bytes / done[0].sent_bytes
    rows = [
        ["a snapshot, synced", duration(snapshot_s), ""],
        ["`cp -r`, unsynced", duration(copy_s), f"the snapshot: {report.at_most(snapshot_s / copy_s, 0.1)}"],
        ["the snapshot's disk beyond the buffer's", "", report.at_most(more_disk, 5, "%")],
        ["a first backup, to the same disk", duration(first_s), ""],
        ["another after 1% more steps", duration(second_s), report.at_most(sent, 10, "% of the bytes")],
    ]
    report.table([f"{size / 1e9:.1f} GB", "time", "share"], rows)
