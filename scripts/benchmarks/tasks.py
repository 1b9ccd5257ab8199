"""Buffers with thousands of tasks, beside one with a hundred.

An idle handle that has used no task still reads each one's cursor every `sync_every` seconds, to commit what
a dead writer has left.
"""

import statistics
import time
from itertools import count
from pathlib import Path

import mmreplay as mr
from benchmarks.harness import fields_of, race, require_free, seconds, states
from benchmarks.report import Report, duration

FEW, SAMPLED, MOST = 100, 2000, 10_000
IDLE_S = 20


def run(directory: Path, report: Report) -> None:
    require_free(directory, 4)
    steps, numbers, rows = states(100), count(), []

    def create(buffer: mr.Buffer) -> mr.Task:
        return buffer.task(f"task-{next(numbers)}", capacity=100, fields=fields_of(steps))

    def row(work: str, many: float, few: float, target: float) -> None:
        rows.append([work, duration(many), duration(few), report.at_most(many / few, target)])

    with mr.open(directory / "many", seed=0) as many:
        with mr.open(directory / "few", seed=0) as few:
            for buffer, size in ((few, FEW), (many, SAMPLED)):
                for _ in range(size):
                    create(buffer).extend(steps)
                buffer.flush()
            times = race({"many": lambda: many.sample(256), "few": lambda: few.sample(256)})
            row(f"`buffer.sample(256)` across {SAMPLED:,} tasks", *times.values(), 3)
            for _ in range(MOST - SAMPLED):
                create(many)
            many.flush()
            runs = [[seconds(lambda: create(buffer)) for buffer in (many, few)] for _ in range(51)]  # noqa: B023
            row(f"creating a task among {MOST:,}", *map(statistics.median, zip(*runs, strict=True)), 2)
        many.flush()
        shares = [idle_share()]
    with mr.open(directory / "many"):
        shares.append(idle_share())
    report.table(["work", "time", f"with {FEW} tasks", "ratio"], rows)
    report.table(
        [f"an idle buffer with {MOST:,} tasks", "that has used them all", "that has used none"],
        [["CPU time, of one core", *(report.at_most(100 * share, 1, "%") for share in shares)]],
    )


def idle_share() -> float:
    time.sleep(3)
    began = time.process_time()
    time.sleep(IDLE_S)
    return (time.process_time() - began) / IDLE_S
