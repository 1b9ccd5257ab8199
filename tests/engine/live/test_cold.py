"""Data that is not in memory. These count reads and faults; scripts/bench.py measures the time."""

import os
import resource

import numpy as np
import pytest

import mmreplay as mr
from mmreplay._kernel import core
from tests.helpers import linux_only

ROW_BYTES, STEPS = 8192, 8000

pytestmark = linux_only


def usage():
    figures = resource.getrusage(resource.RUSAGE_SELF)
    return np.array([figures.ru_inblock * 512, figures.ru_majflt])


def make_cold(task, path):
    task._handle.log().release()
    for file in path.rglob("c.*"):
        with open(file, "rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@pytest.mark.parametrize("options", [{}, {"dedupe": True}, {"codec": "zstd"}])
@pytest.mark.parametrize("view", [None, mr.NStep(3, 1), mr.Sequence(2)])
@pytest.mark.slow
def test_cold_batches_are_announced_and_warm_ones_are_not(buffer, path, options, view):
    rows = np.random.default_rng(0).integers(0, 256, (STEPS, ROW_BYTES), np.uint8)
    task = buffer.task(
        "a", fields={"obs": mr.Field(ROW_BYTES, "uint8", **options), "rewards": mr.Field((), "float32")}
    )
    task.extend(obs=rows, rewards=np.ones(STEPS))
    buffer.flush()
    cursor = task._handle.log().cursor
    for _ in range(5):
        task.sample(64, view=view)
    assert cursor.cold_batches == 0

    make_cold(task, path)
    before = usage()
    task.sample(64, view=view)
    if not (usage() - before).all():
        pytest.skip("this file system does not drop its cache, or does not count reads")
    before = usage()
    for _ in range(5):
        task.add(obs=rows[0], rewards=1)
        batch = task.sample(64, view=view)
        assert (batch["obs"] == rows[batch["ids"] * (batch["ids"] < STEPS)]).all()
    read_bytes, faults = usage() - before
    assert read_bytes < 3 * 5 * batch["obs"].nbytes + (4 << 20)
    if core.IS_PORTABLE:  # On macOS an announcement would wait for the disk, and dirty the pages.
        assert cursor.cold_batches == 0
    else:
        assert cursor.cold_batches > 0 and faults < 64

    task.read()
    for _ in range(20):
        task.sample(64, view=view)
    assert cursor.cold_batches == 0
