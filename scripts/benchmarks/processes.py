"""Readers side by side, the delays that a writer meets, and the time to import.

Each `add` is timed for 20 seconds, on a full buffer, while another process samples without a pause. The
imports are timed inside fresh interpreters, with compiled files cached.
"""

import multiprocessing
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

import mmreplay as mr
from benchmarks.harness import STEPS, numpy_sampler, require_free, states
from benchmarks.report import Report, duration, number

SPAWN = multiprocessing.get_context("spawn")
READING_S, ROUNDS = 0.5, 15
WRITING_S = 20


def run(directory: Path, report: Report) -> None:
    require_free(directory, 2)
    with mr.open(path := directory / "shared.zarr") as buffer:
        buffer.task("states", capacity=STEPS).extend(states(STEPS))
    os.sync()
    readers(path, report)
    delays(path, report)
    importing(directory, report)


def serve(path: Path, pipe: Any) -> None:
    """Draw for as long as is asked, from the buffer or from arrays of its own, and send the rate back."""
    task, take = mr.open(path, "r")["states"], numpy_sampler(states(STEPS), None)
    while request := pipe.recv():
        draw = take if request[0] == "NumPy" else lambda: task.sample(256)
        count, began = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - began) < request[1]:
            draw()
            count += 1
        pipe.send(count / elapsed)


def started(path: Path) -> Any:
    ours, theirs = SPAWN.Pipe()
    SPAWN.Process(target=serve, args=(path, theirs), daemon=True).start()
    rate([ours], "mmreplay", READING_S)
    return ours


def rate(pipes: list[Any], kind: str, seconds: float) -> float:
    for pipe in pipes:
        pipe.send((kind, seconds))
    return sum(pipe.recv() for pipe in pipes)


def readers(path: Path, report: Report) -> None:
    pipes, rows = [started(path), started(path)], []
    for kind in ("mmreplay", "NumPy"):
        runs = [[rate(pipes[:count], kind, READING_S) for count in (1, 2)] for _ in range(ROUNDS)]
        one, two = np.median(runs, axis=0)
        ratio = report.at_least(two / one, 1.8) if kind == "mmreplay" else f"{number(two / one)}×"
        rows.append(
            [kind if kind == "mmreplay" else "NumPy, each its own copy", number(one), number(two), ratio]
        )
    for pipe in pipes:
        pipe.send(None)
    report.table(["batches of 256 a second", "one process", "two", "ratio"], rows)


def delays(path: Path, report: Report) -> None:
    reader, rows = started(path), []
    step = {name: array[0] for name, array in states(1).items()}
    with mr.open(path) as buffer:
        task, now = buffer["states"], time.perf_counter
        for name, gap_s in (("10,000 steps a second", 1e-4), ("as fast as it can", 0)):
            reader.send(("mmreplay", WRITING_S))
            times, count, end = np.zeros(WRITING_S * 10**6), 0, now() + WRITING_S
            while (began := now()) < end and count < len(times):
                task.add(step)
                times[count] = now() - began
                count += 1
                while now() < began + gap_s:  # An environment, in Python.
                    pass
            reader.recv()
            median, rare, longest = np.quantile(times[:count], [0.5, 0.999, 1])
            rows.append([name, duration(median), report.at_most(rare * 1e6, 1000, " µs"), duration(longest)])
    reader.send(None)
    report.table(["`add`, beside commits and a reader", "median", "99.9% within", "longest"], rows)


def importing(directory: Path, report: Report) -> None:
    # Compiled files are cached, as they are after an installation.
    environment = {
        **os.environ,
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONPYCACHEPREFIX": str(directory / "cache"),
    }

    def seconds(module: str) -> float:
        program = f"import time; t = time.perf_counter(); import {module}; print(time.perf_counter() - t)"
        return float(subprocess.check_output([sys.executable, "-c", program], env=environment, cwd=directory))

    runs = [[seconds(module) for module in ("mmreplay", "numpy")] for _ in range(22)]
    ours, theirs = (statistics.median(column) for column in zip(*runs[1:], strict=True))
    report.table(
        ["`import mmreplay`, with NumPy", "`import numpy`", "ratio"],
        [[duration(ours), duration(theirs), report.at_most(ours / theirs, 2)]],
    )
