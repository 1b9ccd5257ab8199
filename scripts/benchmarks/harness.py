"""Timing, and the common workload."""

import ctypes
import mmap
import os
import platform
import shutil
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib import metadata
from pathlib import Path

import numpy as np

import mmreplay as mr

OBS, ACTIONS = 17, 6
WIDE = (160, 61)  # A humanoid's: 32,768 steps are 50 MB.
STEPS = 1_000_000
EPISODE_STEPS = 1000


def states(count: int, seed: int = 0, widths: tuple[int, int] = (OBS, ACTIONS)) -> dict[str, np.ndarray]:
    """Steps of a locomotion task: 166 bytes each, with the usual widths of observations and actions."""
    rng = np.random.default_rng(seed)
    obs = rng.standard_normal((count, widths[0]), np.float32)
    return {
        "obs": obs,
        "actions": rng.standard_normal((count, widths[1]), np.float32),
        "rewards": rng.standard_normal(count, np.float32),
        "next_obs": np.roll(obs, -1, axis=0),
        "terminals": np.zeros(count, bool),
        "truncations": np.arange(count) % EPISODE_STEPS == EPISODE_STEPS - 1,
    }


def numpy_sampler(steps: Mapping[str, np.ndarray], seed: int | None, n: int = 256) -> Callable[[], object]:
    """Batches from arrays, by `take`."""
    rng, count = np.random.default_rng(seed), len(steps["obs"])

    def take() -> object:
        ids = rng.integers(count, size=n)
        return {name: array.take(ids, axis=0) for name, array in steps.items()}

    return take


def race(
    calls: Mapping[str, Callable[[], object]], rounds: int = 31, round_s: float = 0.05
) -> dict[str, float]:
    """The median seconds a call. The contenders take turns, so that they meet the same noise."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds + 1):
        for name, call in calls.items():
            times[name].append(turn(call, round_s))
    return {name: statistics.median(values[1:]) for name, values in times.items()}


def turn(call: Callable[[], object], round_s: float) -> float:
    """The mean seconds a call, over about that long."""
    count, began = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - began) < round_s:
        for _ in range(10):
            call()
        count += 10
    return elapsed / count


def seconds(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


@contextmanager
def in_memory(directory: Path) -> Iterator[None]:
    """Hold its files in the page cache, if the limits allow: some virtual machines drop idle pages."""
    libc = ctypes.CDLL(None)
    with ExitStack() as maps:
        for file in (file for file in directory.rglob("c.*") if file.stat().st_size):
            with open(file, "rb") as opened:
                mapped = maps.enter_context(mmap.mmap(opened.fileno(), 0, prot=mmap.PROT_READ))
            address = np.frombuffer(mapped, np.uint8).ctypes.data
            libc.mlock(ctypes.c_void_p(address), ctypes.c_size_t(len(mapped)))
        yield


def require_free(directory: Path, gigabytes: float) -> None:
    free = shutil.disk_usage(directory).free / 1e9
    if free < gigabytes:
        raise SystemExit(f"this needs {gigabytes:.0f} GB in {directory}, which has {free:.0f}; see --dir")


def require_memory(gigabytes: float) -> None:
    lines = Path("/proc/meminfo").read_text().splitlines()
    free = next(int(line.split()[1]) for line in lines if line.startswith("MemAvailable")) * 1024 / 1e9
    if free < gigabytes:
        raise SystemExit(f"this needs {gigabytes:.0f} GB of memory, and {free:.0f} are free")


def fields_of(steps: Mapping[str, np.ndarray], **obs_options: object) -> dict[str, mr.Field]:
    return {
        name: mr.Field(array.shape[1:], array.dtype, **(obs_options if name == "obs" else {}))
        for name, array in steps.items()
    }


def disk_bytes(path: Path) -> int:
    return int(subprocess.check_output(["du", "-sk", path]).split()[0]) * 1024


def memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def anonymous_bytes() -> int:
    """Memory that only swap could free, unlike the mapped file pages in RSS."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("RssAnon"))


def processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    name = next((line.split(": ")[1] for line in lines if line.startswith("model name")), platform.machine())
    return name.replace("(R)", "").removesuffix(" Processor")


def machine(directory: Path) -> str:
    virtual = " (a virtual machine)" * (" hypervisor" in Path("/proc/cpuinfo").read_text())
    file_system = subprocess.check_output(["df", "--output=fstype", directory], text=True).split()[-1]
    installed = {each.name.replace("_", "-"): each.version for each in metadata.distributions()}
    peers = ("numpy", "cpprb", "stable-baselines3", "torchrl", "flashbax", "ray")
    return (
        f"{os.cpu_count()} cores{virtual}, {memory_bytes() / 2**30:.0f} GiB, {file_system}, "
        f"Linux {platform.release().split('-')[0]}, Python {platform.python_version()}; "
        f"{', '.join(f'{name} {installed[name]}' for name in peers if name in installed)}."
    )
