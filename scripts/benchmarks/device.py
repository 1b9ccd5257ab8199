"""Until a batch is on the GPU, beside buffers that live there. Without one, it judges nothing.

TorchRL's memmap storage has the better of one thread and all. Flashbax takes part if JAX has the device (`pip
install "jax[cuda12]"`).
"""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torchrl.data import LazyTensorStorage

import mmreplay as mr
from benchmarks import peers
from benchmarks.atari import play
from benchmarks.harness import (
    ACTIONS,
    OBS,
    STEPS,
    WIDE,
    fields_of,
    race,
    require_free,
    require_memory,
    states,
)
from benchmarks.jax_peer import flashbax_sampler
from benchmarks.report import Report, duration, number
from mmreplay.integrations.torch import OnDevice

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCHES = {"256": (256, (OBS, ACTIONS)), "4,096": (4096, (OBS, ACTIONS)), "32,768 wide steps": (32768, WIDE)}
TARGETS = {
    ("resident", "TorchRL on the device"): (1, 1, 2),
    ("resident, `NStep(3)`", "eager 3-step code on the device"): (1, 1.5, 3),
    ("streamed", "TorchRL memmap and `.to`"): (0.4, 0.5, 0.4),
}
GAMMA = 0.99
STACKS = 512


def run(directory: Path, report: Report) -> None:
    require_free(directory, 6)
    require_memory(6 if DEVICE == "cuda" else 16)
    columns = [compare(directory / str(n), n, states(STEPS, widths=widths)) for n, widths in BATCHES.values()]
    name = torch.cuda.get_device_name() if DEVICE == "cuda" else "the CPU, for want of a GPU"
    rows = [
        [work, *(duration(times[work]) for times in columns)]
        for work in columns[0]
        if all(work in times for times in columns)
    ]
    report.table([f"until a batch is on {name}", *BATCHES], rows)
    rows = [
        [
            f"{ours}, against {theirs}",
            *(judged(report, t[ours] / t[theirs], most) for t, most in zip(columns, targets, strict=True)),
        ]
        for (ours, theirs), targets in TARGETS.items()
    ]
    report.table(["ratio of times", *BATCHES], rows)
    pixels(directory / "pixels", report)


def judged(report: Report, ratio: float, target: float) -> str:
    return report.at_most(ratio, target) if DEVICE == "cuda" else f"{number(ratio)}×"


def finished(call: Callable[[], object]) -> Callable[[], object]:
    return (lambda: (call(), torch.cuda.synchronize())) if DEVICE == "cuda" else call


def on_threads(call: Callable[[], object], threads: int) -> Callable[[], object]:
    def run() -> object:
        torch.set_num_threads(threads)
        return call()

    return run


def compare(directory: Path, n: int, steps: dict[str, np.ndarray]) -> dict[str, float]:
    tensors = {name: torch.from_numpy(array).to(DEVICE) for name, array in steps.items()}
    stored = peers.ReplayBuffer(storage=LazyTensorStorage(STEPS, device=DEVICE))
    stored.extend(peers.tensors(steps))
    mapped = peers.torchrl_buffer(steps, directory / "torchrl")

    def indexed() -> object:
        ids = torch.randint(STEPS, (n,), device=DEVICE)
        return {name: tensor[ids] for name, tensor in tensors.items()}

    with mr.open(directory / "ours", seed=0) as buffer:
        (task := buffer.task("states", capacity=STEPS)).extend(steps)
        buffer.flush()
        resident, streamed = OnDevice(task, DEVICE, resident=True), OnDevice(task, DEVICE)
        calls = {
            "resident": partial(resident.sample, n),
            "resident, `NStep(3)`": partial(resident.sample, n, view=mr.NStep(3, GAMMA)),
            "streamed": partial(streamed.sample, n),
            "TorchRL on the device": partial(stored.sample, n),
            "plain tensors on the device": indexed,
            "eager 3-step code on the device": three_steps(tensors, n),
        }
        calls = {name: finished(call) for name, call in calls.items()}
        try:
            calls["Flashbax on the device"] = flashbax_sampler(steps, n, DEVICE)
        except RuntimeError as error:
            print(f"Flashbax is left out: {error}")
        times = race(calls, rounds=11)
        # It has the better of one thread and all, in turns with its rival.
        moved = finished(lambda: mapped.sample(n).to(DEVICE))
        rivals = {str(count): on_threads(moved, count) for count in {1, len(os.sched_getaffinity(0))}}
        others = race({"streamed": calls["streamed"], **rivals}, rounds=11)
        torch.set_num_threads(1)
    return times | {"streamed": others.pop("streamed"), "TorchRL memmap and `.to`": min(others.values())}


def three_steps(tensors: dict[str, torch.Tensor], n: int) -> Callable[[], object]:
    offsets = torch.arange(3, device=DEVICE)
    powers, ends = GAMMA ** offsets.float(), tensors["terminals"] | tensors["truncations"]

    def sample() -> object:
        ids = torch.randint(STEPS - 2, (n,), device=DEVICE)
        windows = ids[:, None] + offsets
        ended = ends[windows].int()
        counts = (is_in := ended.cumsum(1) == ended).sum(1)
        last = ids + counts - 1
        batch = {name: tensors[name][ids] for name in ("obs", "actions")}
        batch |= {name: tensors[name][last] for name in ("next_obs", "terminals", "truncations")}
        rewards = (tensors["rewards"][windows] * powers * is_in).sum(1)
        return batch | {"rewards": rewards, "discounts": GAMMA**counts * ~batch["terminals"]}

    return sample


def pixels(path: Path, report: Report) -> None:
    steps = play("Pong", 5000)
    size_bytes = STACKS * (steps["obs"][0].nbytes + steps["next_obs"][0].nbytes)
    pinned = torch.ones(size_bytes, dtype=torch.uint8, pin_memory=DEVICE == "cuda")
    with mr.open(path, seed=0) as buffer:
        for name, codec in (("plain", None), ("zstd", "zstd")):
            task = buffer.task(
                name, capacity=50_000, fields=fields_of(steps, dedupe=True, stack=4, codec=codec)
            )
            while task.stop < 50_000:
                task.extend(steps)
        buffer.flush()
        calls = {name: partial(OnDevice(buffer[name], DEVICE).sample, STACKS) for name in buffer.tasks}
        calls["copy"] = lambda: pinned.to(DEVICE, non_blocking=True, copy=True)
        calls["host"] = partial(buffer["zstd"].sample, STACKS)
        times = race({name: finished(call) for name, call in calls.items()}, rounds=11)
    rows = [
        [
            work,
            duration(times[ours]),
            other,
            duration(times[theirs]),
            judged(report, times[ours] / times[theirs], most),
        ]
        for work, ours, other, theirs, most in (
            ("deduplicated", "plain", "one pinned copy of the stacks", "copy", 3),
            ("with zstd", "zstd", "`sample` on the host", "host", 1.3),
        )
    ]
    report.table([f"{STACKS} Atari steps, streamed", "time", "beside", "time", "ratio"], rows)
