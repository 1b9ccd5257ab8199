"""Timing, reporting and the common workload."""

import os
import platform
import shutil
import statistics
import subprocess
import time
from collections.abc import Callable, Mapping
from importlib import metadata
from pathlib import Path

import numpy as np

OBS, ACTIONS = 17, 6
STEPS = 1_000_000
EPISODE_STEPS = 1000


def states(count: int, seed: int = 0) -> dict[str, np.ndarray]:
    """Steps of a locomotion task: 166 bytes each."""
    rng = np.random.default_rng(seed)
    return {
        "obs": rng.standard_normal((count, OBS), np.float32),
        "actions": rng.standard_normal((count, ACTIONS), np.float32),
        "rewards": rng.standard_normal(count, np.float32),
        "next_obs": rng.standard_normal((count, OBS), np.float32),
        "terminals": np.zeros(count, bool),
        "truncations": np.arange(count) % EPISODE_STEPS == EPISODE_STEPS - 1,
    }


def race(
    calls: Mapping[str, Callable[[], object]], rounds: int = 9, round_s: float = 0.15
) -> dict[str, float]:
    """The median seconds a call. The contenders take turns, so that they meet the same noise."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds + 1):
        for name, call in calls.items():
            count, began = 0, time.perf_counter()
            while (elapsed := time.perf_counter() - began) < round_s:
                for _ in range(10):
                    call()
                count += 10
            times[name].append(elapsed / count)
    return {name: statistics.median(values[1:]) for name, values in times.items()}


def seconds(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def require_free(directory: Path, gigabytes: float) -> None:
    free = shutil.disk_usage(directory).free / 1e9
    if free < gigabytes:
        raise SystemExit(f"this needs {gigabytes:.0f} GB in {directory}, which has {free:.0f}; see --dir")


def disk_bytes(path: Path) -> int:
    return int(subprocess.check_output(["du", "-sk", path]).split()[0]) * 1024


def memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def anonymous_bytes() -> int:
    """Memory that only swap could free, unlike the mapped file pages in RSS."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("RssAnon"))


def machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    cpu = next((line.split(": ")[1] for line in lines if line.startswith("model name")), platform.machine())
    memory = memory_bytes() / 2**30
    versions = [
        f"{name} {metadata.version(name)}" for name in ("numpy", "cpprb", "stable-baselines3", "torchrl")
    ]
    return (
        f"{cpu}, {os.cpu_count()} cores, {memory:.0f} GiB, Linux {platform.release()}, "
        f"Python {platform.python_version()}, {', '.join(versions)}"
    )


class Report:
    def __init__(self) -> None:
        self.met = self.missed = 0

    def times(self, title: str, times: Mapping[str, float]) -> None:
        print(f"\n{title}")
        for name, value in times.items():
            shown = f"{value * 1e6:10.2f} us" if value < 0.01 else f"{value * 1e3:10.2f} ms"
            print(f"  {name:<44}{shown}", flush=True)

    def figure(self, name: str, value: float, unit: str = "") -> None:
        print(f"  {name:<44}{value:10.2f} {unit}", flush=True)

    def at_least(self, name: str, value: float, target: float, unit: str = "x") -> None:
        self._judge(name, value, unit, f"at least {target:g}", value >= target)

    def at_most(self, name: str, value: float, target: float, unit: str = "x") -> None:
        self._judge(name, value, unit, f"at most {target:g}", value <= target)

    def _judge(self, name: str, value: float, unit: str, target: str, met: bool) -> None:
        self.met += met
        self.missed += not met
        print(
            f"  {name:<44}{value:10.2f} {unit:<3} target {target}: {'met' if met else 'MISSED'}", flush=True
        )
