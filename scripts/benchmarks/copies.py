"""A snapshot of 10 GB beside a plain copy, and a second backup beside the first."""

import os
import shutil
import subprocess
from pathlib import Path

import mmreplay as mr
from benchmarks.harness import STEPS, Report, disk_bytes, require_free, seconds, states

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

        os.sync()
        times = {"snapshot": seconds(lambda: buffer.snapshot(directory / "snapshot")), "cp -r": seconds(copy)}
        times["cp -r and sync"] = times["cp -r"] + seconds(os.sync)
        shutil.rmtree(directory / "copy")
        report.times(f"A flushed buffer of {size / 1e9:.1f} GB", times)
        report.at_most("snapshot's time over cp -r's", times["snapshot"] / times["cp -r"], 0.1)
        report.at_most("its disk, beyond the buffer's", 100 * (disk_bytes(directory) / size - 1), 5, "%")

        done = []
        times = {"first": seconds(lambda: done.append(buffer.backup(directory / "backup")))}
        extend(MILLIONS * STEPS // 100)
        times["after 1% more steps"] = seconds(lambda: done.append(buffer.backup(directory / "backup")))
        report.times("Backups to the same disk", times)
        report.figure("objects", len(os.listdir(directory / "backup/objects")))
        report.at_most(
            "bytes of the second over the first's", 100 * done[1].sent_bytes / done[0].sent_bytes, 10, "%"
        )
